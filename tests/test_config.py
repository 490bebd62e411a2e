"""The conversions between flat flags and the tree of config.yaml."""

import pytest

from lit_linreg.engine.config import config_tree, flags_of


@pytest.mark.parametrize("order", [list, reversed])
@pytest.mark.parametrize("group", ["data", "optimizer"])
def test_a_group_that_is_given_alone_and_with_options_names_a_class(group, order):
    flags = dict(order([(group, "Mine"), (f"{group}.size", 2), ("trainer.max_epochs", 3)]))
    tree = config_tree(flags | {"seed_everything": 0})
    assert tree == {
        group: {"class_path": "Mine", "init_args": {"size": 2}},
        "trainer": {"max_epochs": 3},
        "seed_everything": 0,
    }
    assert flags_of(tree) == flags | {"seed_everything": 0}
