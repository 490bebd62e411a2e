"""The notation of other programs is named, and never answered with another model."""

import numpy as np
import pandas as pd
import pytest

import lit_linreg
from lit_linreg import InputError

FRAME = pd.DataFrame(np.arange(60).reshape(10, 6) % 7, columns=list("yxzabt"))


def refusal_of(right):
    with pytest.raises(InputError) as refusal:
        lit_linreg.fit(FRAME, f"y ~ {right}")
    return str(refusal.value)


@pytest.mark.parametrize(
    ("right", "named"),
    [
        *((f"{name}(x, 1)", "Leads are not") for name in ["f", "lead"]),
        ("F.x", "leads are not"),
        ("sw(x, z)", "Stepwise"),
        ("x | csw0(a, b)", "Stepwise"),
        ("sunab(a, t)", "Sun and Abraham"),
        ("x + offset(z)", "Offsets"),
        ("as.numeric(a)", "not converted"),
        ("cut(x, 3)", "Binning"),
        ("scale(x)", "scaling"),
        *((f"{name}(x)", "a different model") for name in ["bs", "s", "cr", "rcs"]),
        ("x + (1 | a)", "random effects"),
        ("x + (x || a)", "random effects"),
        ("z ~ t", "Instruments"),
        ("x | z ~ t | a", "Instruments"),
        ("x | a | (z ~ t) | b", "Instruments"),
        ("x + [z ~ t]", "Instruments"),
        ("x | a | 0 | b", "To cluster the standard errors"),
        ("C(a, Sum)", "treatment contrasts"),
        ("C(a, contr.poly(3))", "treatment contrasts"),
        ("C(a, levels=[1, 2])", "lists"),
        ("factor(a, 3)", "not allowed in factor(x)"),
        ("i(t, keep=1:3)", "keep= is not supported"),
        ("i(t, x, bin=2)", "bin= is not supported"),
        ("i(t, a, ref2=1)", "ref2= is not supported"),
        ("i(t, i.a)", "pairs of levels"),
        ("i(t, factor(a))", "pairs of levels"),
        ("i(t, ref=c(1, 2))", "a reference is one level"),
        ("i(t, ref=1:2)", "several reference levels"),
        ("i(t, ref=TRUE)", "Name the level"),
        ("ifelse(x > 0, x, NA)", "A missing value cannot be written"),
        ("x + EntityEffects", "after |"),
        (".[names]", ".[x] is not supported"),
        ("x[z > 0]", "cannot be indexed"),
        ("I(x %% 2)", "remainders"),
        ("o2.a", "choice of levels"),
        *(
            (f"{name}(x)", "The functions are log")
            for name in ["sinh", "asin", "logit", "day", "polym"]
        ),
    ],
)
def test_what_is_lacking_is_named_and_nothing_is_suggested(right, named):
    message = refusal_of(right)
    assert named in message
    assert "Did you mean" not in message


@pytest.mark.parametrize(
    ("right", "ours"),
    [
        ("as.factor(a)", "factor(x)"),
        ("relevel(a, ref=2)", "C(x, 'reference')"),
        ("C(a, Treatment(2))", "C(x, 'reference')"),
        ("ib2.a", "write C(a, 2)"),
        ("ibn.a", "write 0 + C(a)"),
        ("c.x#i.a", "a:b"),
        ("c.x##i.a", "a * b"),
        ("b %in% a", "a:b"),
        ("a/b", "a + a:b"),
        ("z | a[x]", "x:C(a), and keep a after |"),
        ("z | a[[x]]", "x:C(a). "),
        ("z | a^b[x, t]", "(x + t):C(a):C(b), and keep a^b after |"),
        ("np.log1p(x)", "Did you mean log1p?"),
        ("np.log10(x)", "I(log(x) / log(10))"),
        ("np.arcsinh(x)", "asinh(x)"),
        ("np.where(x > 0, 1, 2)", "ifelse(condition, a, b)"),
        ("expm1(x)", "I(exp(x) - 1)"),
        ("Q('x')", "backticks"),
        ("{x / z}", "I(...)"),
        ("splines::ns(x, 3)", "without its package"),
        ("a[T.2]", "I(a == '2')"),
        ("x | factor(a)", "only its name"),
        ("df$x", "without its table"),
        ("Log(x)", "Did you mean log?"),
    ],
)
def test_the_same_model_is_given_in_our_notation(right, ours):
    assert ours in refusal_of(right)
