"""A program written against the released names and signatures keeps working."""

import inspect
import pkgutil
from functools import cached_property

import pytest

import lit_linreg
from tests.support import ROOT, saved

# This maps each released name to its parameters, in order and with their defaults. A star marks a
# keyword-only parameter. An exception class maps to None, and a property to "property".
RELEASED = saved(ROOT / "tests", "released_interface.json")


def spelled(parameter):
    """Return a parameter as released_interface.json writes it, such as "*seed=0"."""
    star = "*" if parameter.kind == parameter.KEYWORD_ONLY else ""
    default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
    return f"{star}{parameter.name}{default}"


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_signature_has_only_gained_options(name):
    found = pkgutil.resolve_name(name)
    if RELEASED[name] is None:
        assert issubclass(found, Exception)
        return
    if RELEASED[name] == "property":
        assert isinstance(found, property | cached_property)
        return
    now = [
        spelled(parameter)
        for parameter in inspect.signature(found).parameters.values()
        if parameter.name != "self" and "VAR" not in parameter.kind.name
    ]
    positional = [each for each in RELEASED[name] if not each.startswith("*")]
    assert now[: len(positional)] == positional
    assert set(RELEASED[name]) <= set(now)
    assert all("=" in each for each in set(now) - set(RELEASED[name]))


def test_a_star_import_gives_every_released_name():
    names = {name.partition(":")[2] for name in RELEASED if name.startswith("lit_linreg:")}
    assert {name for name in names if "." not in name} <= set(lit_linreg.__all__)
