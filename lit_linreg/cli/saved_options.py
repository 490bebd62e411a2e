"""The options that a checkpoint keeps, and the defaults that they make for a later command.

No class is imported on a checkpoint's word. One that is not ours is recorded as text, and the
command is refused until the user names it again.
"""

import inspect
import os
import pkgutil
from collections.abc import Sequence
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from lit_linreg.errors import InputError
from lit_linreg.training.checkpoint import KEY, Checkpoint, is_plain
from lit_linreg.training.config import Flags, config_tree, is_npy
from lit_linreg.training.options import NAMES
from lit_linreg.training.resume import class_name

OUR_DATA = ("Synthetic", "Boston", "Table")
# Only these of the Trainer's options are kept. Others name classes, or describe the machine.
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
_PLAIN_TYPES = (str, int, float, bool, type(None), Path, os.PathLike)


def short_name(class_path: str) -> str:
    """Our own classes go by their bare names, which do not change when a module moves."""
    return class_name(class_path) if class_path.startswith("lit_linreg.") else class_path


def kept_options(flags: Flags) -> Flags:
    """What a checkpoint keeps of a fit's options."""
    kept = {flag: value for flag, value in flags.items() if _is_kept(flag) and is_plain(value)}
    return kept | {"data": short_name(flags["data"])}


def saved_options(checkpoint: Checkpoint) -> Flags:
    entry = checkpoint[KEY]
    saved = {flag: value for flag, value in entry.get("options", {}).items() if _is_kept(flag)}
    hparams = {f"model.{name}": value for name, value in checkpoint["hyper_parameters"].items()}
    model = short_name(entry.get("model", "LinearRegression"))
    if model == "LinearRegression":
        return saved | {flag: hparams[flag] for flag in hparams if _option(flag) in NAMES}
    # A subclass's flags say what it was given, and its hparams may be what it made of that.
    given_flags = any(flag.startswith("model.") for flag in saved)
    return saved | ({} if given_flags else hparams) | {"model": model}


def _is_kept(flag: str) -> bool:
    group, _, name = flag.partition(".")
    if group == "trainer":
        return name in TRAINER_OPTIONS
    if group in ("data", "model", "analytic"):
        return name.isidentifier() or flag == "data"
    return flag == "seed_everything"


def _option(flag: str) -> str:
    return flag.partition(".")[2]


def _group(flags: Flags, group: str) -> Flags:
    return {flag: value for flag, value in flags.items() if flag.startswith(f"{group}.")}


def default_config(command: str, given: Flags, saved: Flags) -> dict[str, Any]:
    """A config to read before the user's own words, which therefore win."""
    defaults = _data_defaults(command, given, saved) | _model_defaults(command, given, saved)
    if command == "fit":
        defaults |= _group(saved, "trainer") | _group(saved, "analytic")
    if "seed_everything" in saved:
        defaults["seed_everything"] = saved["seed_everything"]
    return config_tree(defaults)


def _data_defaults(command: str, given: Flags, saved: Flags) -> Flags:
    data = given.get("data") or ("Table" if "data.path" in given else saved.get("data"))
    if data is None:
        raise InputError(
            "Name the data: --data.path FILE --data.target COLUMN, --data Boston or "
            "--data Synthetic. See lit-linreg --help."
        )
    data = short_name(str(data))
    if data not in OUR_DATA and "data" not in given:
        raise _give_again("data", data)
    defaults = _group(saved, "data") if data == saved.get("data") else {}
    if data not in OUR_DATA:
        return {"data": data} | _safe_arguments(data, defaults, given)
    if data == "Table" and "data.path" not in given | defaults:
        source = "This run was fitted on a frame, so name" if defaults else "Name"
        raise InputError(f"{source} the table to use with --data.path.")
    if command != "fit" and "data.path" in given and is_npy(defaults.get("data.target")):
        del defaults["data.target"]  # the targets of the training rows, not of these
    if command == "fit" and "data.formula" in given:
        defaults.pop("data.target", None)
    return {"data": f"lit_linreg.{data}"} | defaults


def _model_defaults(command: str, given: Flags, saved: Flags) -> Flags:
    defaults = _group(saved, "model")
    if "model" not in given:
        if "model" in saved:
            raise _give_again("model", saved["model"])
        return defaults
    trained = class_name(saved.get("model", "LinearRegression"))
    if command == "fit" and saved and class_name(given["model"]) != trained:
        raise InputError(f"--model cannot change on resume: the run has {trained}.")
    return {"model": given["model"]} | _safe_arguments(given["model"], defaults, given)


def _give_again(group: str, name: object) -> InputError:
    return InputError(
        f"The run was fitted with --{group} {name}, and no code is imported on a checkpoint's "
        f"word. Give --{group} {name} again."
    )


def _safe_arguments(class_path: str, saved: Flags, given: Flags) -> Flags:
    """Those that the user's class takes. Where it may take a class, text could name one."""
    parameters = _parameters(pkgutil.resolve_name(class_path))
    safe = {}
    for flag, value in saved.items():
        parameter = parameters.get(_option(flag))
        if parameter is None or flag in given or value == parameter.default:
            continue
        if _holds_text(value) and not _is_plain_type(parameter.annotation):
            raise InputError(
                f"The run has --{flag} {value}, and as {class_name(class_path)} does not declare "
                f"that as text, it could name code. Give --{flag} again."
            )
        safe[flag] = value
    return safe


def _parameters(cls: type) -> dict[str, inspect.Parameter]:
    """Those of `__init__`, and of its bases for as long as it passes on `**kwargs`."""
    found: dict[str, inspect.Parameter] = {}
    for each in cls.__mro__:
        if "__init__" not in vars(each) or each is object:
            continue
        parameters = inspect.signature(vars(each)["__init__"], eval_str=True).parameters
        found = {**parameters, **found}
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            break
    return found


def _holds_text(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_text, value))
    return isinstance(value, str | dict)


def _is_plain_type(annotation: Any) -> bool:
    origin = get_origin(annotation)
    if origin in (Union, UnionType, list, tuple, Sequence):
        return all(each is ... or _is_plain_type(each) for each in get_args(annotation))
    return origin is Literal or (origin or annotation) in _PLAIN_TYPES
