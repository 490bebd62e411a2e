"""The schema, and the terms that it makes of columns. No Lightning."""
