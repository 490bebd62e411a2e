"""Estimating absorbed fixed effects without making a dummy column for each level.

Let D be the dummies of all the absorbed columns. By the Frisch-Waugh-Lovell theorem, regressing y
on x and D gives the same slopes and residuals as regressing y on x after D has been partialled out
of both. That step is the within transformation. With one absorbed column it subtracts each level's
mean. After it, the rest of the fit goes on as if there were no effects.

Read `demean` first: its `absorb` calls the other modules.

    demean              the within transformation, applied to each block of rows
    level_sums          one pass over the rows that sums D's normal equations
    schur               solves those equations by conjugate gradients on a Schur complement
    degrees_of_freedom  counts the independent effects, the connected sets and the singletons
"""
