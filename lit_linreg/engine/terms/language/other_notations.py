"""What to tell a user who types the notation of R, fixest, lme4, Stata, patsy or formulaic.

An answer either gives our spelling of the very same model, or says that the notation is not built
in. It never offers a different model as a correction, because the user would take it for theirs.
"""

import re
from collections.abc import Callable, Sequence

INSTRUMENTS = (
    "Instruments come last and without brackets, as in y ~ x | e ~ z or y ~ x | firm | e ~ z, "
    "where z is the instrument for e. With no other term, write y ~ 1 | e ~ z."
)
RANDOM_EFFECTS = (
    "random effects are not supported. Fixed effects are a different model, and are written at the "
    "end of the formula, as in y ~ x | a + b."
)
_ADD_A_COLUMN = "Add the values to the table as a column."
_CONTRASTS = "Only treatment contrasts are supported, written C(x) or C(x, 'reference')."

# Our spelling of other programs' functions. Each key lists the functions that share an answer.
_EQUIVALENTS = {
    "as.factor as_factor categorical": "factor(x)",
    "relevel fct_relevel treatment contr.treatment": "C(x, 'reference')",
    "isna isnull isnan is.nan missing": "is.na(x)",
    "notna notnull": "I(not is.na(x))",
    "if_else fifelse where cond": "ifelse(condition, a, b)",
    "pmax maximum": "ifelse(a > b, a, b)",
    "pmin minimum": "ifelse(a < b, a, b)",
    "coalesce fillna": "ifelse(is.na(x), 0, x), with your value in place of 0",
    "arcsinh ihs": "asinh(x)",
    "ln": "log(x)",
    "log10": "I(log(x) / log(10))",
    "log2": "I(log(x) / log(2))",
    "expm1": "I(exp(x) - 1)",
    "power pow": "I(x^p)",
    "square": "I(x^2)",
    "between inrange": "I(low <= x <= high)",
    "inlist isin": "I(x in (1, 2))",
    "l shift": "lag(x, k), with the periods in --data.time",
    "d": "diff(x), with the periods in --data.time",
    "q": "`a name in backticks`",
}
_EXPLANATIONS = {
    "f lead": f"Leads are not supported. {_ADD_A_COLUMN}",
    "sw sw0 csw csw0 mvsw": (
        "Stepwise formulas are not supported. Fit each model, and set them side by side with "
        "compare."
    ),
    "sunab sunab_att": "Sun and Abraham's estimator for staggered treatment is not supported.",
    "bs cr cc cs s te ti t2 rcs lspline pspline lo": (
        "This kind of spline or smooth is not supported. You can use the natural cubic spline "
        "ns(x, df), but it is a different model."
    ),
    "cut cut2 qcut ntile bin": (
        "Binning is not supported. Add the bins to the table as a column of labels."
    ),
    "scale center standardize zscore": (
        "Centring and scaling are not supported. Write the mean and the standard deviation as "
        "numbers, as in I((x - 50) / 10)."
    ),
    "as.numeric as.integer as.double astype int float": (
        "Types are not converted. A column of numbers needs no function, and I(x > 0) is 1 or 0."
    ),
    "offset": (
        "Offsets are not supported. I(y - x) ~ ... gives the coefficients of a model with the "
        "offset x, but predicts y - x."
    ),
    "sum helmert contr.sum contr.helmert contr.poly contr.sas ordered": _CONTRASTS,
    "interaction": "For each combination of labels, write C(a):C(b), or a^b after |.",
    "c": (
        "R's vectors are not supported, so knots and the order of levels cannot be given, and a "
        "reference is one level. Write x in (1, 2) for a choice of values, cbind(y, z) for several "
        "targets, and C(x) for numbers as labels."
    ),
    "cluster": "To cluster the standard errors, use --data.cluster.",
    "weights": "To weight the rows, use --data.sample_weight.",
}
# Words that other programs know, and that would here be the names of columns.
_WORDS = {
    "NA NaN None NULL np.nan": (
        "A missing value cannot be written. Test for one with is.na(x), and leave rows out with "
        "--data.where."
    ),
    "T F": "Write true and false in full, and put a label in quotes.",
    "_cons Intercept": "The bias (the intercept) is in the model already, and is written 1.",
    "EntityEffects TimeEffects FixedEffects": (
        "Fixed effects are written after |, by the names of their columns: y ~ x | firm + year."
    ),
    "Treatment Sum Helmert Diff Poly sum helmert contr.treatment contr.sum contr.helmert "
    "contr.poly contr.SAS": _CONTRASTS,
}
_SIGNS = {
    "%in%": (
        "a choice of values is written like x in ('a', 'b'). Among terms, R's a %in% b is written "
        "a:b."
    ),
    "%": f"remainders and R's other % operators are not supported. {_ADD_A_COLUMN}",
    "::": "a function is written without its package, and fixest's a::b is written i(b, a).",
    "##": "Stata's a##b is written a * b, with C(a) for i.a and a for c.a.",
    "#": "Stata's a#b is written a:b, with C(a) for i.a and a for c.a.",
    "$": "write a column's name without its table. Put a name that contains '$' in `backticks`.",
    "{": "put arithmetic in I(...). Put a name that contains '{' in `backticks`.",
}

_STATA_OPERATOR = re.compile(
    r"(?:(?P<time>(?:[LFDS]\d*)+)|i?b(?P<base>\d+|n)|(?P<levels>i)|c|(?P<other>i?o\d*|i\d+))"
    r"\.(?P<column>.+)",
    re.IGNORECASE,
)
_INDEXED_NAME = re.compile(r"(?<![\w.^])(?!in$)[\w.^]+$")  # unit[year], but not x in[1, 2]
_INDEX = re.compile(r"\[+([^\]]*)")
_NAMES = re.compile(r"[^\W\d][\w.]*(?:\s*,\s*[^\W\d][\w.]*)*")
_LONGEST_NAME = 100


def advice_for_function(typed: str, functions: Sequence[str]) -> str:
    """Return the sentences that follow "there is no such function", given those that there are.

    A name is taken for a slip only if it has the very letters of one of the `functions`. A merely
    similar name is often another function: log2 is not log, and sinh is not asinh.
    """
    # A prefix may be a module, as in np.log, or a column, as in x.shift.
    for name in (typed.lower(), typed.lower().rpartition(".")[2]):
        if name in functions:
            return f"Did you mean {name}?"
        if equivalent := _look_up(name, _EQUIVALENTS):
            return f"Did you mean {equivalent}?"
        if explanation := _look_up(name, _EXPLANATIONS):
            return explanation
    for function in functions:
        if sorted(function.lower()) == sorted(typed.lower()):
            return f"Did you mean {function}?"
    return (
        f"The functions are {', '.join(functions)}. For any other, add its values to the table as "
        "a column. Put a name that contains brackets in `backticks`."
    )


def advice_for_name(unknown: str, is_column: Callable[[str], object]) -> str:
    """Return advice for a name that no column has, such as `L.x` or `NA`, or else ""."""
    match = _STATA_OPERATOR.fullmatch(unknown)
    if match is None:
        advice = _look_up(unknown, _WORDS)
        return advice and f"there is no such column. {advice}"
    column = match["column"]
    if not is_column(column):
        return advice_for_name(column, is_column)  # Operators can be chained, as in c.L.x.
    if match["time"]:
        return _advice_for_time_operators(match["time"].upper(), column)
    if match["other"]:
        return f"Stata's choice of levels is not supported. One level is I({column} == 1)."
    written = f"C({column})" if match["levels"] else column
    if match["base"]:
        has_base = match["base"].isdigit()
        written = f"C({column}, {match['base']})" if has_base else f"0 + C({column})"
    return f"this is Stata's notation. Here, write {written}."


def advice_for_sign(typed: str, position: int) -> str:
    """Return advice for the text at `position`, where no token of ours starts."""
    if typed[position] == "[":
        return _advice_for_bracket(typed, position)
    for sign, advice in _SIGNS.items():
        if typed.startswith(sign, position):
            return advice
    return f"'{typed[position]}' has no meaning here. Put a name that contains it in `backticks`."


def _advice_for_time_operators(operators: str, column: str) -> str:
    """Return our spelling of Stata's lags (L), differences (D) and seasonal differences (S)."""
    if "F" in operators:
        return f"Stata's leads are not supported. {_ADD_A_COLUMN}"
    written = column
    for operator, digits in reversed(re.findall(r"([LDS])(\d*)", operators)):
        count = digits or "1"
        if operator == "L":
            written = f"lag({written}, {count})"
        elif operator == "S":
            written = f"I({written} - lag({written}, {count}))"
        elif count in ("1", "2"):
            written = f"diff({written})" if count == "1" else f"diff(diff({written}))"
        else:
            return f"this is Stata's notation. Here, nest diff(x) {count} times."
        if len(written) > _LONGEST_NAME:
            return "this is Stata's notation. Here, write it with lag(x, k) and diff(x)."
    return f"this is Stata's notation. Here, write {written}, with the periods in --data.time."


def _advice_for_bracket(typed: str, position: int) -> str:
    before = typed[max(0, position - _LONGEST_NAME) : position]
    indexed = _INDEXED_NAME.search(before)
    index = _INDEX.findall(typed, position)[0].strip()
    if "~" in index:
        return f"this names instruments. {INSTRUMENTS}"
    if indexed is None and before.rstrip().endswith("in"):
        return "a choice of values is written like x in ('a', 'b')."
    if indexed is None:
        return "lists and indices are not supported. Put a name that contains '[' in `backticks`."
    name = indexed[0]
    if name.endswith("."):
        return "fixest's .[x] is not supported. Write the names of the columns out."
    if index.isdigit():
        return f"a name with square brackets goes in backticks: `{name}[{index}]`."
    if index.startswith("T."):
        return f"this is patsy's name for one level's term. Write I({name} == '{index[2:]}')."
    if index[:1] in "'\"":
        return "write only the column's name, in `backticks` if it contains symbols."
    if not _NAMES.fullmatch(index):
        return "a column cannot be indexed. To choose rows, use --data.where."
    slopes = " + ".join(each.strip() for each in index.split(","))
    factors = [f"({slopes})" if "," in index else slopes]
    factors += [f"C({column})" for column in name.split("^")]
    only_slopes = typed.startswith("[[", position)
    effects = "" if only_slopes else f", and keep {name} after |"
    return (
        f"fixest's varying slopes cannot be absorbed. For a slope of {index} in each {name}, add "
        f"the term {':'.join(factors)}{effects}. A column with such a name goes in `backticks`."
    )


def _look_up(name: str, answers: dict[str, str]) -> str:
    return next((answer for names, answer in answers.items() if name in names.split()), "")
