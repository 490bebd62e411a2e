# SHIM: use lit_linreg.engine.terms.learn_factors
from lit_linreg.engine.terms.learn_factors import Learner as Learner
from lit_linreg.engine.terms.learn_factors import canonical_label as canonical_label
from lit_linreg.engine.terms.learn_factors import learner_of as learner_of
from lit_linreg.engine.terms.learn_factors import level_hint as level_hint
from lit_linreg.engine.terms.learn_factors import with_column_levels as with_column_levels

meaning = canonical_label
