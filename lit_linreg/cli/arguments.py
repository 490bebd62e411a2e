"""What the user typed, and the defaults that it and a checkpoint imply."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from lit_linreg.errors import InputError
from lit_linreg.training.checkpoint import KEY
from lit_linreg.training.descent import Options

DATA_CLASSES = ("Synthetic", "Boston", "Table")
# Only these of the Trainer's options are kept in a checkpoint. Others name classes, or describe
# the machine and not the run.
TRAINER_OPTIONS = (
    "max_epochs",
    "min_epochs",
    "max_steps",
    "min_steps",
    "limit_train_batches",
    "check_val_every_n_epoch",
    "accumulate_grad_batches",
    "gradient_clip_val",
    "gradient_clip_algorithm",
)
_NAME_FLAGS = (
    "--keep",
    *(f"--data.{name}" for name in ("target", "features", "drop", "categorical", "columns")),
)
_PLAIN_NAMES = re.compile(r"|[^\W\d][\w,]*|.*\.npy|--.*", re.IGNORECASE)
_FILE = re.compile(r"[/\\]|\.(csv|tsv|parquet|xlsx|npy)$", re.IGNORECASE)


def with_names_quoted(words: Sequence[str]) -> list[str]:
    """The parser reads values as YAML, where `1e3`, `#1` and `a: b` are not text."""
    quoted = list(words)
    for place, word in enumerate(words):
        flag, equals, text = word.partition("=")
        flag = flag.replace(".init_args", "")
        text = text if equals else "".join(words[place + 1 : place + 2])
        if flag in _NAME_FLAGS and not _PLAIN_NAMES.fullmatch(text):
            value = json.dumps([text])  # a string by itself would be read as YAML again
        elif flag == "--data.separator" and text in ("#", "~"):
            value = "hash" if text == "#" else "tilde"
        else:
            continue
        quoted[place + (not equals)] = f"{flag}={value}" if equals else value
    return quoted


def flattened(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A config as flags: {"data": {"init_args": {"path": p}}} gives ("data.path", p)."""
    if not isinstance(tree, dict):
        yield prefix.removesuffix(".class_path"), tree
        return
    for key, value in tree.items():
        name = f"{prefix}.{key}".lstrip(".").replace(".init_args", "")
        yield from flattened(value, name)


def given_options(words: Sequence[str]) -> dict[str, Any]:
    """The options in these words and their config files, by flag and not yet parsed."""
    given: dict[str, Any] = {}
    for word, following in zip(words, [*words[1:], None], strict=False):
        flag, equals, value = word.partition("=")
        text = value if equals else following
        if flag in ("-c", "--config") and text:
            given.update(flattened(_config(text)))
        elif flag == "--data" and text and (text.endswith((".yaml", ".yml")) or text[0] == "{"):
            given.update(flattened(_config(text), "data"))
        elif flag.startswith("--"):
            given.update(flattened(text, flag[2:].replace(".init_args", "")))
    return {key: value for key, value in given.items() if value not in (None, "null")}


def _config(text: str) -> dict[str, Any]:
    try:
        tree = yaml.safe_load(text if text.startswith("{") else Path(text).read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read the config {text}: {' '.join(str(error).split())}") from None
    if not isinstance(tree, dict):
        raise InputError(f"The config {text} holds no options.")
    return tree


def kept_options(config: dict[str, Any]) -> dict[str, Any]:
    """What a checkpoint keeps of a fit's config, by flag."""
    flags = dict(flattened(config))
    name = str(flags["data"])
    ours = name.startswith("lit_linreg.") and name.rpartition(".")[2] in DATA_CLASSES
    kept = {
        k: v for k, v in flags.items() if _restorable(k) and (ours or not k.startswith("data."))
    }
    return kept | ({"data": name.rpartition(".")[2]} if ours else {})


def saved_options(checkpoint: dict[str, Any]) -> dict[str, Any]:
    saved = checkpoint[KEY].get("options", {})
    options = {key: value for key, value in saved.items() if _restorable(key)}
    if saved.get("data") in DATA_CLASSES:
        options["data"] = saved["data"]
    parameters = checkpoint["hyper_parameters"]
    return options | {
        f"model.{k}": parameters[k] for k in Options.__annotations__ if k in parameters
    }


def _restorable(flag: str) -> bool:
    group, _, name = flag.partition(".")
    if group == "trainer":
        return name in TRAINER_OPTIONS
    return (group in ("data", "analytic") and name.isidentifier()) or flag == "seed_everything"


def implied_words(command: str, given: dict[str, Any], saved: dict[str, Any]) -> list[str]:
    """Words to put before the user's own, which therefore win."""
    data = given.get("data") or ("Table" if "data.path" in given else saved.get("data"))
    if data is None:
        raise InputError(
            "Name the data: --data.path FILE --data.target COLUMN, --data Boston or "
            "--data Synthetic. See lit-linreg --help."
        )
    if data not in DATA_CLASSES and (Path(str(data)).exists() or _FILE.search(str(data))):
        raise InputError(f"--data takes Boston, Synthetic or Table. For a file: --data.path {data}")
    same = str(data).rpartition(".")[2] == saved.get("data")
    defaults = {
        k: v for k, v in saved.items() if k != "data" and (same or not k.startswith("data."))
    }
    if command != "fit":
        defaults = {k: v for k, v in defaults.items() if not k.startswith("analytic.")}
        if "data.path" in given and str(defaults.get("data.target")).lower().endswith(".npy"):
            del defaults["data.target"]  # the targets of the training rows, not of these
    tree = {
        "class_path": data,
        "init_args": {k[5:]: v for k, v in defaults.items() if k.startswith("data.")},
    }
    others = {k: v for k, v in defaults.items() if not k.startswith("data.")}
    return [f"--config={json.dumps({'data': tree} | others)}"]
