"""A run's options in their two forms, and the conversions between them.

A checkpoint keeps the options as flat `Flags`, named as on the command line. `config.yaml` has them
as the nested tree that LightningCLI reads. These two say the same:

    {"data": "Table", "data.path": "a.csv"}
    {"data": {"class_path": "Table", "init_args": {"path": "a.csv"}}}
"""

import re
from collections.abc import Iterator
from typing import Any

import yaml

from lit_linreg.engine.locations import locate

Flags = dict[str, Any]

# Each of these --data.* options names a table.
TABLE_OPTIONS = ("path", "test_path", "val_path")
# The first line of every config.yaml that we write. It also marks a folder as one of our runs.
CONFIG_HEADER = "# Written by lit-linreg. `lit-linreg fit --config` runs it again.\n"


def flags_of(tree: Any) -> Flags:
    """Flatten a config tree into flags. `class_path` and `init_args` do not appear in the names."""
    return dict(_flatten(tree, prefix=""))


def _flatten(tree: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(tree, dict):
        yield prefix.removesuffix(".class_path"), tree
        return
    for key, value in tree.items():
        name = prefix if key == "init_args" else f"{prefix}.{key}".lstrip(".")
        yield from _flatten(value, prefix=name)


def config_tree(flags: Flags) -> dict[str, Any]:
    """Nest flags into a config tree. This undoes `flags_of` for names of at most two parts.

    A flag names a class if it is `model` or `data`, or if it has options of its own, as `optimizer`
    has `optimizer.lr`. Those options go under `init_args`.
    """
    classes = {"model", "data", *(flag.partition(".")[0] for flag in flags if "." in flag)}
    tree: dict[str, Any] = {}
    for flag, value in flags.items():
        group, _, name = flag.partition(".")
        if not name and group in classes:
            tree.setdefault(group, {})["class_path"] = value
        elif not name:
            tree[group] = value
        elif group in flags:
            tree.setdefault(group, {}).setdefault("init_args", {})[name] = value
        else:
            tree.setdefault(group, {})[name] = value
    return tree


def config_text(tree: dict[str, Any]) -> str:
    """Return the text of config.yaml for a config tree."""
    return CONFIG_HEADER + yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class _Dumper(yaml.SafeDumper):
    """A YAML dumper that quotes text such as `1e3`, which LightningCLI would read as a number."""


_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[\d_.]+[eE][-+]?\d+$"), list("-+.0123456789")
)


def absolute_if_path(name: str, value: Any) -> Any:
    """Return the value of the option `--data.<name>`, made absolute if it names a file or folder.

    A stored option then means the same from any working folder.
    """
    is_path = name in (*TABLE_OPTIONS, "cache_dir") or (name == "target" and is_npy(value))
    if is_path and value and value != "-":
        return str(locate(value, f"--data.{name}").expanduser().absolute())
    return value


def is_npy(target: Any) -> bool:
    """Return whether `--data.target` names a `.npy` file of targets instead of a column."""
    return str(target).lower().endswith(".npy")
