"""Each plot is a function that draws the findings on the axes that it is given."""
