"""Where formulas and filters meet a table: its names, its cells, and its passes."""
