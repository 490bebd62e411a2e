"""Ridge regression with too many terms for a (terms, terms) matrix: up to ten million.

Read `problem.py` first: a `WideProblem` multiplies by X'X through the rows, without forming it.
`conjugate_gradients.py` finds and certifies the reference solution, `whitener.py` makes both that
and SGD converge quickly, and `alpha.py` chooses the strength of the penalty. For few dense rows,
`preconditioner.py` gives the reference solver the kernel, which reaches the minimum in one step.
"""
