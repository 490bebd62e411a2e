"""The model's terms: what they are, and how they are computed from columns.

A *column* is in the user's table. A *term* is one column of the design matrix, and has one
coefficient. A *level* is one value of a column of labels (a categorical column).

Read `schema` first, then `formula` and `design_matrix`.

    schema              the columns that a model takes, as its checkpoint stores them
    formula             the factors and products that define the terms
    design_matrix       computes the terms of a batch of rows
    combinations        the combinations of levels that have terms in a wide model
    term_names          the names of a wide model's terms, made on demand
    language/           compiles the text of a formula or a filter
    tensor_expressions  evaluates an expression such as log(x) on tensors
    decisions           decides tests such as x <= 0.2, and the levels of C(x), from the cells
    bases               the numerical methods behind poly() and ns()
    derivatives         the exact slopes of expressions and bases, for marginal effects
    absent_levels       the weights of the levels that a cross-validation fold lacks
    fixed_effects       a fitted model's absorbed effects, which take the place of dummy terms
    ids                 the levels of absorbed and cluster columns, which may be millions
"""
