"""Messages name options as flags, and the Python entry points respell them as keywords."""

import pytest

from lit_linreg.engine.solvers.losses import LOSSES
from lit_linreg.engine.stats.inference.kinds import KINDS
from lit_linreg.engine.tables.cells.numbers import AMBIGUOUS
from lit_linreg.errors import in_python


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        ("Try --model.ridge auto.", 'Try ridge="auto".'),
        ("See --data.drop and --data.features.", "See drop= and features=."),
        ("at --model.tolerance 5e-06; try", "at tolerance=5e-06; try"),
        ("--model.variance_reduction true", "variance_reduction=True"),
        (AMBIGUOUS.partition(" with ")[2], 'decimal="." or decimal=",".'),
        ("give --data.columns a,b,c.", 'give columns="a,b,c".'),
        ("--data.missing means nothing", "missing= means nothing"),
    ],
)
def test_flags_become_keywords(flags, keywords):
    assert in_python(flags) == keywords


@pytest.mark.parametrize("name", [*KINDS, *LOSSES])
def test_every_kind_of_error_and_every_loss_is_quoted_as_a_value(name):
    assert in_python(f"--model.option {name} is refused") == f'option="{name}" is refused'
