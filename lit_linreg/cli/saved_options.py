"""The flags that a checkpoint stores, and how they become the defaults of a later command.

This is why `test --ckpt_path RUN` needs no `--data.*` flags. A checkpoint may come from anyone, so
no class is ever imported just because a checkpoint names it. A class from outside this package is
stored as text, and the command is refused until the user names that class again.
"""

import inspect
import os
import pkgutil
from collections.abc import Sequence
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from lit_linreg.engine.config import Flags, config_tree, is_npy
from lit_linreg.errors import InputError
from lit_linreg.training.checkpoint import ENTRY, Checkpoint, is_plain
from lit_linreg.training.options import OPTION_NAMES
from lit_linreg.training.user_optimizer import class_name

BUILT_IN_DATA = ("Synthetic", "Boston", "Table")
# The Trainer's other options are not stored, because they name classes or describe the machine.
_SAVED_TRAINER_OPTIONS = (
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


def options_to_save(flags: Flags) -> Flags:
    """Return the flags of a fit that its checkpoint should store."""
    saved = {flag: value for flag, value in flags.items() if _is_saved(flag) and is_plain(value)}
    return saved | {"data": _stored_class_name(flags["data"])}


def saved_options(checkpoint: Checkpoint) -> Flags:
    """Return the flags of the fit that wrote a checkpoint, including its `--model.*` flags."""
    entry = checkpoint[ENTRY]
    saved = {flag: value for flag, value in entry.get("options", {}).items() if _is_saved(flag)}
    hparams = {f"model.{name}": value for name, value in checkpoint["hyper_parameters"].items()}
    model = _stored_class_name(entry.get("model", "LinearRegression"))
    if model == "LinearRegression":
        return saved | {
            flag: hparams[flag] for flag in hparams if _option_name(flag) in OPTION_NAMES
        }
    # A subclass may transform its arguments before it saves them as hyperparameters, so the flags
    # that it was given are preferred. A fit from Python has no such flags.
    if not _flags_in_group(saved, "model"):
        saved |= hparams
    return saved | {"model": model}


def default_config(command: str, given: Flags, saved: Flags) -> dict[str, Any]:
    """Return the config that is parsed before the user's own flags, which therefore override it.

    Args:
        command: The name of the command.
        given: The flags that the user set.
        saved: The flags from `--ckpt_path`, or an empty dict if there is no checkpoint.
    """
    defaults = _data_defaults(command, given, saved) | _model_defaults(command, given, saved)
    if command == "fit":
        defaults |= _flags_in_group(saved, "trainer") | _flags_in_group(saved, "analytic")
    if "seed_everything" in saved:
        defaults["seed_everything"] = saved["seed_everything"]
    return config_tree(defaults)


def _data_defaults(command: str, given: Flags, saved: Flags) -> Flags:
    """Choose the DataModule's class, and reuse the saved `--data.*` if the class is the same."""
    data = given.get("data") or ("Table" if "data.path" in given else saved.get("data"))
    if data is None:
        raise InputError(
            "Name the data: --data.path FILE --data.target COLUMN, --data Boston or "
            "--data Synthetic. See lit-linreg --help."
        )
    data = _stored_class_name(str(data))
    if data not in BUILT_IN_DATA and "data" not in given:
        raise _class_not_named_error("data", data)
    defaults = _flags_in_group(saved, "data") if data == saved.get("data") else {}
    if data not in BUILT_IN_DATA:
        return {"data": data} | _safe_arguments(data, saved=defaults, given=given)
    if data == "Table" and "data.path" not in given | defaults:
        opening = "This run was fitted on a frame, so name" if defaults else "Name"
        raise InputError(f"{opening} the table to use with --data.path.")
    if command != "fit" and "data.path" in given and is_npy(defaults.get("data.target")):
        del defaults["data.target"]  # That file holds the training rows' targets, not the new ones.
    for split in ("test", "val"):
        if data == "Table" and f"data.{split}_path" in given:
            defaults[f"data.{split}_fraction"] = 0.0
    if command == "fit" and "data.formula" in given:
        defaults.pop("data.target", None)
    return {"data": f"lit_linreg.{data}"} | defaults


def _model_defaults(command: str, given: Flags, saved: Flags) -> Flags:
    """Reuse the saved `--model.*`. A run of a subclass needs the user to name it again."""
    defaults = _flags_in_group(saved, "model")
    if "model" not in given:
        if "model" in saved:
            raise _class_not_named_error("model", saved["model"])
        return defaults
    trained = class_name(saved.get("model", "LinearRegression"))
    if command == "fit" and saved and class_name(given["model"]) != trained:
        raise InputError(f"--model cannot change on resume: the run has {trained}.")
    return {"model": given["model"]} | _safe_arguments(given["model"], saved=defaults, given=given)


def _class_not_named_error(group: str, name: object) -> InputError:
    return InputError(
        f"The run was fitted with --{group} {name}. For safety, a class is never imported just "
        f"because a checkpoint names it. Give --{group} {name} again."
    )


def _safe_arguments(class_path: str, saved: Flags, given: Flags) -> Flags:
    """Return the saved flags that a user's class accepts and that the user has not given again.

    Saved text is refused unless its parameter is annotated with a plain type. For a parameter that
    can take a class or a function, the parser would import whatever the text names.
    """
    parameters = _constructor_parameters(pkgutil.resolve_name(class_path))
    safe = {}
    for flag, value in saved.items():
        parameter = parameters.get(_option_name(flag))
        if parameter is None or flag in given or value == parameter.default:
            continue
        if _holds_text(value) and not _is_plain_type(parameter.annotation):
            raise InputError(
                f"The run has --{flag} {value}, which could name code to import, because "
                f"{class_name(class_path)} does not declare that option as text. To confirm the "
                f"value, give --{flag} again."
            )
        safe[flag] = value
    return safe


def _constructor_parameters(cls: type) -> dict[str, inspect.Parameter]:
    """Return the parameters of `cls.__init__`, and of each base that `**kwargs` is passed on to."""
    found: dict[str, inspect.Parameter] = {}
    for base in cls.__mro__:
        if "__init__" not in vars(base) or base is object:
            continue
        parameters = inspect.signature(vars(base)["__init__"], eval_str=True).parameters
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


def _is_saved(flag: str) -> bool:
    group, _, option = flag.partition(".")
    if group == "trainer":
        return option in _SAVED_TRAINER_OPTIONS
    if group in ("data", "model", "analytic"):
        return option.isidentifier() or flag == "data"
    return flag == "seed_everything"


def _stored_class_name(class_path: str) -> str:
    """Shorten this package's classes to their bare names, which survive a module being moved."""
    return class_name(class_path) if class_path.startswith("lit_linreg.") else class_path


def _option_name(flag: str) -> str:
    return flag.partition(".")[2]


def _flags_in_group(flags: Flags, group: str) -> Flags:
    return {flag: value for flag, value in flags.items() if flag.startswith(f"{group}.")}
