"""The parts of `lit_linreg.compare`, which sets finished runs side by side.

Read runs.py first: it loads each run. side_by_side.py builds the table, caveats.py warns of scores
that are not comparable, and gap_curves.py draws the figure. Nothing here imports torch, so
`lit-linreg compare` starts at once.
"""
