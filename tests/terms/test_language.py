import contextlib
import random
import time

import pytest

from lit_linreg.engine.terms.language.compile_expression import compile_condition
from lit_linreg.engine.terms.language.compile_formula import parse_where
from lit_linreg.errors import InputError
from tests.terms.support import KINDS, drafted


def products(text, others=()):
    return " ".join(":".join(product) for product in drafted(text, others).products)


@pytest.mark.parametrize(
    ("right", "as_in_r"),
    [
        ("x * a", "x a x:a"),
        ("a:x + x", "x a:x"),
        ("x * z * a", "x z a x:z x:a z:a x:z:a"),
        ("(x + z):(a + b)", "x:a x:b z:a z:b"),
        ("(x + z + u)^2 - x:u", "x z u x:z z:u"),
        ("(x + z)^1000000", "x z x:z"),
        ("x + x + x:x", "x"),
        ("-x + x + z - z", "x"),
        ("x * (z - z + u)", "x u x:u"),
        (". - z + log(z)", "x a log(z)"),
        (".^2", "x z a x:z x:a z:a"),
    ],
)
def test_terms_multiply_out(right, as_in_r):
    assert products(f"y ~ {right}", others=["x", "z", "a"]) == as_in_r


@pytest.mark.parametrize(
    ("right", "named"),
    [
        ("x + x^2 + I(x ^ 2) + x**2", "x x^2"),
        ("log( x )^2 + x^-0.5 + (z)^3", "log(x)^2 x^-0.5 (z)^3"),
        (
            "ns(x, df = 4) + poly(z, degree=2) + poly(u, 2, raw=TRUE)",
            "ns(x,4) poly(z,2) poly(u,2,raw)",
        ),
        ("C(a, 'p') + x:a + C(z)", "a z a:x"),
        ("z + C(z)", "z C(z)"),
        ('I(x > 1 & !(a == "p"))', "I(x>1 and not (a=='p'))"),
        (
            "`sale price` + Sepal.Length + `a\\`b` + `and` + मूल्य",
            "sale price Sepal.Length a`b and मूल्य",
        ),
        ("x \u2212 1 +\n\xa0I(a == \u2018p\u2019)", "x I(a=='p')"),
    ],
)
def test_a_factor_has_one_name_however_it_is_typed(right, named):
    assert products(f"y ~ {right}") == named


@pytest.mark.parametrize(
    ("right", "bias"),
    [("x", True), ("0 + x", False), ("x - 1", False), ("-1 + x", False), ("0 + x + 1", True)],
)
def test_the_bias(right, bias):
    assert drafted(f"y ~ {right}").bias == bias


@pytest.mark.parametrize(
    ("text", "place", "advice"),
    [
        ("y + x", "»y + x«", "no '~'"),
        ("y = x", "y »=« x", "~ after"),
        ("~ x", "»~« x", "missing"),
        ("y ~ x +", "x +»«", "missing"),
        ("y ~ log(x + z", "log»(«x", "never closed"),
        ("y ~ x)", "x»)«", "never opened"),
        ("y ~ `x", "»`«x", "never closed"),
        ("y ~ sale price", "sale »price«", "backticks"),
        ("y ~ price$", "price»$«", "backticks"),
        ("y ~ x, z", "x»,« z", "join terms with +"),
        ("y ~ lgo(x)", "»lgo«", "Did you mean log?"),
        ("y ~ np.log(x)", "»np.log«", "Did you mean log?"),
        ("y ~ as.factor(a)", "»as.factor«", "factor(x)"),
        ("y ~ __import__('os')", "»__import__«", "no such function"),
        ("y ~ log(x, 10)", "»10«", "one argument"),
        ("y ~ x | a + b * c", "»b * c«", "columns to absorb"),
        ("y ~ x | a | b", "»b«", "columns to absorb"),
        ("y ~ 0 + x | a", "»0 + x«", "include a constant"),
        ("y ~ x + (1 | a)", "»1 | a«", "random"),
        ("y ~ x / z", "»x / z«", "I(a / b)"),
        ("y ~ 2 * x", "»2«", "I(...)"),
        ("y ~ 1 * x", "»1«", "I(...)"),
        ("y ~ x + 2019", "»2019«", "backticks"),
        ("y ~ x > 3", "»x > 3«", "I(...)"),
        ("y ~ 'x'", "»'x'«", "backticks"),
        ("y ~ (x + z)^0.5", "»(x + z)^0.5«", "I((x+z)^0.5)"),
        ("y ~ 0", "»0«", "no terms"),
        ("y ~ I(2)", "»I(2)«", "no column"),
        ("y ~ x + y", "»y«", "the target"),
        ("y + z ~ x", "»y + z«", "cbind"),
        ("cbind(y, y) ~ x", "»cbind(y, y)«", "twice"),
        ("a ~ x", "»a«", "I(a == 'yes')"),
        ("y ~ log(a)", "»a«", "holds labels"),
        ("y ~ a^2", "»a«", "holds labels"),
        ("y ~ month(x)", "»x«", "takes a date"),
        ("y ~ log(poly(x, 2))", "»poly(x, 2)«", "cannot be inside an expression"),
        ("y ~ poly(x)", "»poly(x)«", "degree"),
        ("y ~ poly(x, 1e9)", "»1e9«", "1 to 30"),
        ("y ~ ns(x, knots=3)", "»knots=3«", "ns(x, 4)"),
        ("y ~ C(a, 'p') + C(a, 'q')", "»C(a, 'q')«", "'p' already"),
        ("y ~ I(a < 'p')", "»a < 'p'«", "no order"),
        ("y ~ I(a == b)", "»b«", "quotes"),
        ("y ~ I(x == 'p')", "»'p'«", "compared with numbers"),
        ("y ~ I(x = 1)", "»x = 1«", "=="),
        ("y ~ I(t > 2024-01-31)", "»2024-01-31«", "in quotes"),
        ("y ~ I(t > '31/01/2024')", "»'31/01/2024'«", "2024-01-31"),
        ("y ~ I(weekday(t) < 5)", "»5«", "'Mon'"),
        ("y ~ I(x > 1 and z + 1)", "»z + 1«", "neither true nor false"),
        ("y ~ I(x * 1e999)", "»1e999«", "not finite"),
        ("y ~ `log(x)` + log(x)", "»log(x)«", "both be named"),
        ("y ~ x\x1b[2J", "x»\\x1b«", "no meaning"),
    ],
)
def test_a_mistake_is_pointed_at(text, place, advice):
    with pytest.raises(InputError, match=r"^--data\.formula") as refusal:
        drafted(text)
    assert place in str(refusal.value)
    assert advice in str(refusal.value)


TWELVE = f"({' + '.join(f'x{place}' for place in range(12))})^12"


@pytest.mark.parametrize(
    ("right", "why"),
    [
        ("x + " * 1_000_000, "at most 20,000"),
        ("(" * 9000 + "x" + ")" * 9000, "too deeply"),
        ("-" * 9000 + "x", "too deeply"),
        ("x^" * 9000 + "2", "too deeply"),
        ("x:" * 9000 + "z", "too deeply"),
        ("log(" * 3000 + "x" + ")" * 3000, "too deeply"),
        ("I(" + "not " * 3000 + "x)", "too deeply"),
        ("I(" + "0 < (" * 12 + "x + " * 50 + "x" + ") < 1" * 12 + ")", "too deeply"),
        (" * ".join(f"x{place}" for place in range(30)), "too many terms"),
        (f"{TWELVE}:{TWELVE}", "too many terms"),
        (" + ".join([TWELVE] * 200), "too many terms"),
    ],
    ids=lambda text: text[:20],
)
def test_a_huge_formula_is_refused_at_once(right, why):
    start = time.process_time()
    with pytest.raises(InputError, match=why) as refusal:
        drafted(f"y ~ {right}")
    assert time.process_time() - start < 2
    assert len(str(refusal.value)) < 300


def test_long_sums_are_not_deep():
    names = [f"x{place}" for place in range(1000)]
    assert products(f"y ~ {' + '.join(names)} + I({' - '.join(names)})").split()[:-1] == names


@pytest.mark.slow
def test_any_text_is_understood_or_refused():
    vocabulary = (
        "x z a b t y . 0 1 2 -1 0.5 1e400 'p' '2024-01-31' 'Sat' true `x` `` "
        "+ + - * : / ^ ( ) ) , ~ == < != = and or not in | df= raw= "
        "log( I( I( poly( ns( C( year( weekday( cbind( eval( ' ` \\ \0 é \ud800"
    )
    words = vocabulary.split()
    starts = [
        "log(y) ~ x * a + ns( z , 3 ) + C( b , 'p' ) : poly( x , 2 ) - 1",
        "y ~ ( . + x ^ 2 ) ^ 2 + I( x > 0 and a in ( 'p' , 2 ) or not t < '2024-01-31' )",
        "0 < log( x ) / 2 <= z and weekday( t ) != 'Sat' or a not in ( 'p' )",
    ]
    chance = random.Random(0)
    understood = 0
    for _ in range(4000):
        pieces = chance.choice(starts).split()
        for _ in range(chance.randint(1, 3)):
            place = chance.randrange(len(pieces))
            pieces[place : place + chance.randint(0, 2)] = chance.choices(
                words, k=chance.randint(0, 2)
            )
        text = " ".join(pieces)
        with contextlib.suppress(InputError):
            if "~" in text:
                drafted(text, others=["u", "c"])
            else:
                tree = parse_where(text)
                compile_condition(tree, dict.fromkeys(tree.names(), "number") | KINDS)
            understood += 1
    assert 100 < understood < 2000  # so the changes reach past the parser, and are not all harmless
