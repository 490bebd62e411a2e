"""Checkpoints: written whole or not at all, and read without running anything in them.

The state dict is a whole model, and holds only tensors.
"""

import io
import json
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch import Tensor

from lit_linreg.engine.files import replacing
from lit_linreg.engine.report.folder import CHECKPOINT
from lit_linreg.engine.terms.schema import Schema
from lit_linreg.errors import InputError
from lit_linreg.training.whitening import Coordinates

StateDict = Mapping[str, Tensor]
DESCRIPTION = "_extra_state"  # torch's key for what is not a parameter or a buffer


def pack_description(schema: Schema | None, trained_on: dict[str, Any]) -> Tensor:
    """The schema, and what recognises the training rows, as the bytes of JSON."""
    tree = None if schema is None else {**schema.to_dict(), "trained_on": trained_on}
    return torch.frombuffer(bytearray(json.dumps(tree).encode()), dtype=torch.uint8)


def unpack_description(packed: Tensor) -> tuple[Schema | None, dict[str, Any]]:
    tree = json.loads(packed.cpu().numpy().tobytes())
    if tree is None:
        return None, {}
    trained_on = tree.pop("trained_on", {})
    return Schema.from_dict(tree), trained_on


def same_weights(own: StateDict, given: StateDict) -> bool:
    """Whether loading `given` would leave the predictions as they are."""
    return all(
        name in own and own[name].cpu().equal(value.cpu())
        for name, value in _of_the_layer(given).items()
    )


def new_coordinates(own: StateDict, given: StateDict) -> Coordinates | None:
    """Those of a whole model in `given`, if the present layer has not the shape to take it."""
    own_shapes = {name: value.shape for name, value in _of_the_layer(own).items()}
    shapes = {name: value.shape for name, value in _of_the_layer(given).items()}
    if shapes == own_shapes or "scaling.gain" not in given:
        return None
    return Coordinates(
        centre=given["scaling.centre"],
        offset=given["scaling.offset"],
        gain=given["scaling.gain"],
        matrix=given.get("scaling.matrix"),
    )


def _of_the_layer(state: StateDict) -> StateDict:
    return {
        name: value for name, value in state.items() if name.startswith(("linear.", "scaling."))
    }


Checkpoint = dict[str, Any]
KEY = "lit_linreg"  # our entry among Lightning's
FORMAT = 2


def checkpoint_file(path: str | os.PathLike[str]) -> Path:
    """Of a path that names a checkpoint, or a run's folder."""
    file = Path(path).expanduser()
    if file.is_dir():
        file /= CHECKPOINT
    if not file.is_file():
        raise InputError(
            f"There is no checkpoint file {file}. Give --ckpt_path a run's folder or model.ckpt."
        )
    return file


def checked_source(source: str | os.PathLike[str] | IO[bytes]) -> Path | IO[bytes]:
    """A file or a stream, ready to be loaded, once it has proved to be a checkpoint of ours."""
    if isinstance(source, str | os.PathLike):
        file = checkpoint_file(source)
        read_checkpoint(file)
        return file
    read_checkpoint(source)
    source.seek(0)
    return source


def read_checkpoint(source: Path | IO[bytes]) -> Checkpoint:
    """One of ours, as the current format has it."""
    return migrate(_read_plain(source), name=str(source))


def write_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    content = io.BytesIO()  # torch would hide a full disk behind a RuntimeError
    torch.save(checkpoint, content)
    with replacing(path) as partial:
        partial.write_bytes(content.getbuffer())


def _read_plain(source: Path | IO[bytes]) -> Any:
    try:
        with zipfile.ZipFile(source) as archive:  # torch does not check the archive's checksums
            if archive.testzip() is not None:
                raise zipfile.BadZipFile
        if not isinstance(source, Path):
            source.seek(0)
        return torch.load(source, map_location="cpu", weights_only=True)
    except (MemoryError, PermissionError):
        raise
    except Exception:  # what torch raises depends on where the bytes go wrong
        raise InputError(
            f"{source} cannot be loaded: it is truncated or damaged, or is not a lit-linreg "
            "checkpoint, which holds only tensors and plain values."
        ) from None


def migrate(checkpoint: Any, name: str = "The file") -> Checkpoint:
    """Check a checkpoint of any released format, and bring it to the current one, in place."""
    entry = checkpoint.get(KEY) if isinstance(checkpoint, dict) else None
    if not isinstance(entry, dict) or not isinstance(entry.get("format"), int):
        raise InputError(f"{name} is not a lit-linreg checkpoint.")
    if entry["format"] > FORMAT:
        raise InputError(
            f"{name} has format {entry['format']}, from a newer lit-linreg than this one, which "
            f"reads up to format {FORMAT}. Upgrade lit-linreg."
        )
    if not is_plain(checkpoint.get("hyper_parameters", {})) or not is_plain(entry.get("options")):
        raise InputError(f"{name} names code to run, which no lit-linreg checkpoint does.")
    if entry["format"] == 1:
        _from_format_1(entry, checkpoint["state_dict"])
    entry["format"] = FORMAT
    migrated: Checkpoint = checkpoint
    return migrated


def _from_format_1(entry: dict[str, Any], state_dict: dict[str, Tensor]) -> None:
    trained_on = entry.pop("trained_on")
    trained_on["means"] = trained_on["means"].tolist()
    if "split" in trained_on:
        names = ("test_fraction", "val_fraction", "order", "seed")
        *values, trained_on["rows"] = trained_on["split"]
        trained_on["split"] = dict(zip(names, values, strict=True))
    schema, _ = unpack_description(state_dict[DESCRIPTION])
    state_dict[DESCRIPTION] = pack_description(schema, trained_on)
    if entry["uncertainty"] is not None:
        fit = entry["uncertainty"]["fit"]
        fit["value_at_centre"] = fit.pop("height")


def is_plain(value: object) -> bool:
    """Lightning imports what `_instantiator` names, and its parser what a `class_path` names."""
    if isinstance(value, dict):
        names_code = any(str(key).startswith("_") or key == "class_path" for key in value)
        return not names_code and all(map(is_plain, value.values()))
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    return value is None or type(value) in (str, int, float, bool)


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own write goes through the temporary folder, which may be another disk."""

    def save_checkpoint(
        self, checkpoint: Checkpoint, path: str | Path, storage_options: Any = None
    ) -> None:
        write_checkpoint(checkpoint, Path(path))

    def load_checkpoint(self, path: str | Path, *args: Any, **kwargs: Any) -> Checkpoint:
        """Spawned ranks send a bare state dict this way, so the model checks the rest."""
        loaded: Checkpoint = _read_plain(Path(path))
        return loaded
