"""One `Results` record, and the ways to show it: terminal, figures, JSON and CSV."""
