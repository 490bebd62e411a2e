"""What a fit minimises, and the reference solution that SGD is compared with.

    Objective + Moments --build_problem--> Problem --solve_reference--> ReferenceSolution

Read `solve.py` first, then `least_squares.py` for the normal equation, and `problem.py` for the
types. The lasso is solved in `lasso.py`, and Huber and quantile regression in `robust/`. The
strength (alpha) of a penalty is chosen in `ridge_path.py` and `lasso.py`. No Lightning is used.

Shapes are written with n rows, p terms, k targets, r kept terms (those that are not aliased), and
m parameters (the kept terms and the bias). W is the sum of the row weights, and X' is the
transpose of X.
"""
