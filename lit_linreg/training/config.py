"""A run's options in their two forms: by flag in a checkpoint, and as a tree in config.yaml."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from lit_linreg.engine.report.folder import CONFIG_HEADER

Flags = dict[str, Any]  # such as {"data": "Table", "data.path": "a.csv"}


class _Dumper(yaml.SafeDumper):
    """Quotes a name such as 1e3, which is text to PyYAML but a number to the parser."""


_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[\d_.]+[eE][-+]?\d+$"), list("-+.0123456789")
)


def flags_of(tree: Any) -> Flags:
    """{"data": {"class_path": c, "init_args": {"path": p}}} gives {"data": c, "data.path": p}."""
    return dict(_flattened(tree, prefix=""))


def _flattened(tree: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(tree, dict):
        yield prefix.removesuffix(".class_path"), tree
        return
    for key, value in tree.items():
        name = prefix if key == "init_args" else f"{prefix}.{key}".lstrip(".")
        yield from _flattened(value, name)


def config_tree(flags: Flags) -> dict[str, Any]:
    """The way back, for flags of at most two parts. A group that names a class has `init_args`."""
    tree: dict[str, Any] = {}
    for flag, value in flags.items():
        group, _, name = flag.partition(".")
        if not name:
            is_class = group in ("model", "data")
            tree[group] = tree.get(group, {}) | {"class_path": value} if is_class else value
        elif group in flags:
            tree.setdefault(group, {}).setdefault("init_args", {})[name] = value
        else:
            tree.setdefault(group, {})[name] = value
    return tree


def config_text(tree: dict[str, Any]) -> str:
    return CONFIG_HEADER + yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def from_anywhere(name: str, value: Any) -> Any:
    """The value of one of our data options, such that it means the same in any working folder."""
    is_file = name in ("path", "cache_dir") or (name == "target" and is_npy(value))
    if is_file and value and value != "-":
        return str(Path(value).expanduser().absolute())
    return value


def is_npy(target: Any) -> bool:
    return str(target).lower().endswith(".npy")
