"""The private names of Lightning's that we use exist, and only one file uses any."""

import ast
from operator import attrgetter

import pytest

from tests.support import ROOT, trainer

PACKAGE = ROOT / "lit_linreg"
INTERNALS = PACKAGE / "training" / "lightning_internals.py"
NAMES = [
    "fit_loop._data_source.instance",
    "fit_loop.epoch_loop.val_loop._data_source.is_defined",
    "fit_loop.epoch_loop._broadcast_sigterm_tensor",
    *(f"{stage}_loop._data_source.instance" for stage in ("validate", "test", "predict")),
    "_checkpoint_connector._user_managed",
    "_signal_connector.register_signal_handlers",
]
# These belong to named tuples, to `os` and to notebooks.
PUBLIC = {"_replace", "_asdict", "_fields", "_exit", "_repr_html_"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in PUBLIC


def private_names(path):
    """Those that it imports from Lightning, or reads on anything but `self` and `cls`."""
    found = set()
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") not in ("self", "cls"):
            found.add(node.attr)
        elif isinstance(node, ast.ImportFrom) and (node.module or "").startswith("lightning"):
            found |= {*node.module.split("."), *(each.name for each in node.names)}
    return set(filter(is_private, found))


@pytest.mark.parametrize("name", NAMES)
def test_it_exists(name):
    attrgetter(name)(trainer())


def test_the_list_is_whole():
    imported = {"_destroy_dist_connection"}  # The package would not import without it.
    read = set(filter(is_private, ".".join(NAMES).split(".")))
    assert private_names(INTERNALS) == imported | read


def test_no_other_file_that_knows_lightning_uses_a_private_name():
    files = [path for path in PACKAGE.rglob("*.py") if "from lightning" in path.read_text("utf-8")]
    found = {path.name: private_names(path) for path in files if path != INTERNALS}
    assert {name: names for name, names in found.items() if names} == {}
