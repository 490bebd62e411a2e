"""What is known about a fit: scores, uncertainty, notes and the verdict. No Lightning."""
