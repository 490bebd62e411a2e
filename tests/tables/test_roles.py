"""The table of column roles, and the checks that are derived from it."""

import inspect

import pytest

from lit_linreg import InputError, Table
from lit_linreg.engine.tables.roles import NAME_LIST_OPTIONS, OPTIONS_SETTLED_BY_FIT, Role
from tests.support import houses


def test_the_roles_name_only_options_that_a_table_has():
    options = {*NAME_LIST_OPTIONS, *OPTIONS_SETTLED_BY_FIT}
    for role in Role:
        rules = role.rules
        options |= {rules.option, *rules.clashes_with, *rules.clashes_without_formula}
    assert options <= set(inspect.signature(Table).parameters)


@pytest.mark.parametrize(
    "options",
    [
        {"target": "price", "features": "area,price"},
        {"target": "price", "sample_weight": "price"},
        {"target": "price", "cluster": "price"},
        {"target": "area", "sample_weight": "price", "cluster": "price"},
        {"target": "area", "sample_weight": "price", "features": "price"},
        {"formula": "price ~ area | price"},
    ],
)
def test_roles_that_clash_are_refused(options):
    with pytest.raises(InputError, match="'price' cannot be used for both"):
        Table(houses(), **options).prepare()


def test_a_formula_may_use_the_weight_as_a_feature():
    table = Table(houses(), formula="price ~ area + w", sample_weight="w")
    assert table.prepare().schema.terms == ["area", "w"]
