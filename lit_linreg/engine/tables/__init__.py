"""From files to checked, encoded columns. No Lightning."""
