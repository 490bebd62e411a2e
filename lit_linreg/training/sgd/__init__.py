"""Steering SGD between its epochs, for each objective."""
