"""Absorbed fixed effects, by Frisch-Waugh-Lovell: take them out of every term and target, and the
rest of the fit goes on as if they were not there.

`sums` makes one pass over the rows. `schur` solves for the effects from those sums, `counting`
finds the degrees of freedom that they use, and `absorption` subtracts them from each block.
"""
