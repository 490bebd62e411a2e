"""Checkpoints: written whole or not at all, and read without running anything in them."""

import copy
import zipfile
from pathlib import Path
from typing import IO, Any

import torch
from lightning.fabric.utilities.types import _PATH
from lightning.pytorch.plugins.io import TorchCheckpointIO

from lit_linreg.errors import InputError
from lit_linreg.report.files import replacing

KEY = "lit_linreg"  # our entry among Lightning's
FORMAT = 2


def read_checkpoint(path: _PATH | IO[bytes]) -> dict[str, Any]:
    if isinstance(path, str | Path) and not Path(path).is_file():
        raise InputError(
            f"There is no checkpoint file {path}. Give --ckpt_path a run's model.ckpt."
        )
    try:
        with zipfile.ZipFile(path) as archive:  # torch does not check the archive's checksums
            whole = archive.testzip() is None
        if not isinstance(path, str | Path):
            path.seek(0)
        checkpoint = torch.load(path, map_location="cpu", weights_only=True) if whole else None
    except Exception:  # what torch raises depends on where the bytes go wrong
        whole = False
    if not whole:
        raise InputError(
            f"{path} cannot be loaded: it is truncated or damaged, or is not a lit-linreg "
            "checkpoint, which holds only tensors and plain values."
        )
    check_checkpoint(checkpoint, str(path))
    assert isinstance(checkpoint, dict)
    return checkpoint


def migrate(entry: dict[str, Any]) -> dict[str, Any]:
    """Our entry of a checkpoint of any released format, as the current format has it."""
    entry = copy.deepcopy(entry)
    if entry["format"] == 1:
        trained_on = entry["trained_on"]
        if "split" in trained_on:
            names = ("test_fraction", "val_fraction", "order", "seed")
            *values, trained_on["rows"] = trained_on["split"]
            trained_on["split"] = dict(zip(names, values, strict=True))
        if entry["uncertainty"] is not None:
            fit = entry["uncertainty"]["fit"]
            fit["value_at_centre"] = fit.pop("height")
    return entry | {"format": FORMAT}


def check_checkpoint(checkpoint: Any, name: str) -> None:
    ours = checkpoint.get(KEY) if isinstance(checkpoint, dict) else None
    if not isinstance(ours, dict) or not isinstance(ours.get("format"), int):
        raise InputError(f"{name} is not a lit-linreg checkpoint.")
    if ours["format"] > FORMAT:
        raise InputError(
            f"{name} has format {ours['format']}, from a newer lit-linreg than this one, which "
            f"reads up to format {FORMAT}. Upgrade lit-linreg."
        )
    # Lightning imports what `_instantiator` names, and its parser what a `class_path` names.
    options = {**checkpoint.get("hyper_parameters", {}), **ours.get("options", {})}
    if not all(_plain(value) and not str(key).startswith("_") for key, value in options.items()):
        raise InputError(f"{name} names code to run, which no lit-linreg checkpoint does.")


def _plain(value: object) -> bool:
    if isinstance(value, list):
        return all(map(_plain, value))
    return value is None or isinstance(value, str | int | float)


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own write goes through the temporary folder, which may be another disk."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: _PATH, storage_options: Any = None
    ) -> None:
        with replacing(Path(path)) as partial, partial.open("wb") as file:
            torch.save(checkpoint, file)

    def load_checkpoint(self, path: _PATH, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return read_checkpoint(path)
