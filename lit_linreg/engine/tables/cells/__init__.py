"""What cells mean: numbers, dates and labels, however people write them."""
