"""The objective, its exact solution, and what SGD needs to know about it. No Lightning."""
