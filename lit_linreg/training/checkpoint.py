"""The checkpoint file: its format, and how it is read, written and migrated.

A checkpoint is Lightning's usual dictionary with one entry of ours, `checkpoint[ENTRY]`. It holds
only tensors and plain values, so loading one never runs code. `write_checkpoint`, which the command
line and `model.save` use, writes it whole or not at all.
"""

from __future__ import annotations

import io
import json
import os
import zipfile
from pathlib import Path
from typing import IO, Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch import Tensor

from lit_linreg.engine.files import is_file, read_bytes, remove_file, replacing
from lit_linreg.engine.locations import Location, is_path, is_url, locate
from lit_linreg.engine.report.folder import CHECKPOINT
from lit_linreg.engine.terms.schema import Schema
from lit_linreg.errors import InputError

Checkpoint = dict[str, Any]

FORMAT = 3  # This is the newest format. A model that format 2 can hold is written in that.
ENTRY = "lit_linreg"
# torch keeps the result of a module's `get_extra_state` under this key of its state dict.
EXTRA_STATE = "_extra_state"
# The schema's fields that earlier checkpoints lack, with the values that they stand for there.
_LATER_FIELDS = {"separator": None, "is_exact": False}


# ---- Reading and writing


def checkpoint_file(path: str | os.PathLike[str] | Location) -> Location:
    """Return the checkpoint file that `path` names, either directly or as a run's folder."""
    file = locate(path, "--ckpt_path").expanduser()
    # A store may have no folders, and a web server answers for a folder as it does for a file.
    is_folder = file.is_dir() if isinstance(file, Path) else is_file(file / CHECKPOINT)
    if is_folder:
        file /= CHECKPOINT
    if not is_file(file):
        raise InputError(
            f"There is no checkpoint file {file}. Give --ckpt_path a run's folder or model.ckpt."
        )
    return file


def checked_source(source: Any) -> Path | IO[bytes]:
    """Check that `source` holds one of our checkpoints, and return it ready for Lightning to load.

    `source` is a path, a URL or a binary stream. A run's folder becomes the path of its checkpoint,
    a URL becomes a stream of its content, and a stream is rewound.
    """
    if is_path(source):
        source = checkpoint_file(source)
    content = _downloaded(source)
    migrate(_load_data_only(content, name=str(source)), name=str(source))
    if not isinstance(content, Path):
        content.seek(0)
    return content


def read_checkpoint(path: Location) -> Checkpoint:
    """Read one of our checkpoints onto the CPU, and migrate it to the current format."""
    return migrate(_load_data_only(_downloaded(path), name=str(path)), name=str(path))


def write_checkpoint(checkpoint: Checkpoint, path: Location) -> None:
    """Write a checkpoint atomically, so that a failure leaves any earlier file as it was."""
    # We serialise in memory first, because torch reports a full disk as an obscure RuntimeError.
    content = io.BytesIO()
    torch.save(checkpoint, content)
    with replacing(path) as partial:
        partial.write_bytes(content.getbuffer())


def _downloaded(source: Any) -> Path | IO[bytes]:
    """Return the content of a URL as a stream, and a local path or a stream as it is."""
    return io.BytesIO(read_bytes(source)) if is_url(source) else source


def _load_data_only(source: Path | IO[bytes], name: str) -> Any:
    try:
        # torch does not verify the archive's checksums, and would load damaged weights.
        with zipfile.ZipFile(source) as archive:
            if archive.testzip() is not None:
                raise zipfile.BadZipFile
        if not isinstance(source, Path):
            source.seek(0)
        return torch.load(source, map_location="cpu", weights_only=True)
    except (MemoryError, PermissionError):
        raise
    except Exception:  # What torch raises depends on where the bytes go wrong.
        raise InputError(
            f"{name} cannot be loaded: it is truncated or damaged, or is not a lit-linreg "
            "checkpoint. For safety, only tensors and plain values are loaded."
        ) from None


class AtomicCheckpointIO(TorchCheckpointIO):
    """The Trainer plugin that reads and writes checkpoints by the functions above.

    Lightning's own plugin writes through the temporary folder. That may be on another disk, and
    the final move is then not atomic.
    """

    def save_checkpoint(
        self, checkpoint: Checkpoint, path: str | Path, storage_options: Any = None
    ) -> None:
        write_checkpoint(checkpoint, locate(path))

    def load_checkpoint(self, path: str | Path, *args: Any, **kwargs: Any) -> Checkpoint:
        # Spawned ranks return a bare state dict this way, so the model checks the format.
        loaded: Checkpoint = _load_data_only(_downloaded(locate(path)), name=str(path))
        return loaded

    def remove_checkpoint(self, path: str | Path) -> None:
        remove_file(locate(path))  # Lightning's own method would take the path for a glob.


# ---- The format


def format_for(schema: Schema | None) -> int:
    """Return the lowest format that can hold a model with this schema."""
    return 3 if schema is not None and schema.needs_format_3 else 2


def pack_extra_state(schema: Schema | None, trained_on: dict[str, Any]) -> Tensor:
    """Encode the schema and the description of the training rows as a tensor of JSON bytes.

    A state dict then says how columns become terms, while it still holds nothing but tensors.
    """
    tree = None
    if schema is not None:
        tree = schema.to_dict()
        # Format 2 allows no further fields in the schema, but any in `trained_on`.
        tree["trained_on"] = {**trained_on, **{name: tree.pop(name) for name in _LATER_FIELDS}}
    return torch.frombuffer(bytearray(json.dumps(tree).encode()), dtype=torch.uint8)


def unpack_extra_state(packed: Tensor) -> tuple[Schema | None, dict[str, Any]]:
    """Decode the result of `pack_extra_state` into the schema and the `trained_on` dictionary."""
    tree = json.loads(packed.cpu().numpy().tobytes())
    if tree is None:
        return None, {}
    trained_on = tree.pop("trained_on", {})
    tree |= {name: trained_on.pop(name, default) for name, default in _LATER_FIELDS.items()}
    return Schema.from_dict(tree), trained_on


def is_plain(value: object) -> bool:
    """Return whether a value is plain data that cannot make Lightning import anything.

    Plain data is None, text, numbers and booleans, alone or in lists and dicts. A dict may not have
    the key `class_path`, or a key that starts with an underscore, because Lightning imports what
    `class_path` and `_instantiator` name.
    """
    if isinstance(value, dict):
        names_code = any(str(key).startswith("_") or key == "class_path" for key in value)
        return not names_code and all(map(is_plain, value.values()))
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    return value is None or type(value) in (str, int, float, bool)


def migrate(checkpoint: Any, name: str = "The file") -> Checkpoint:
    """Check a checkpoint of any released format, and bring it up to date in place.

    `name` is what an error message calls the checkpoint.
    """
    entry = checkpoint.get(ENTRY) if isinstance(checkpoint, dict) else None
    if not isinstance(entry, dict) or not isinstance(entry.get("format"), int):
        raise InputError(f"{name} is not a lit-linreg checkpoint.")
    if entry["format"] > FORMAT:
        raise InputError(
            f"{name} has format {entry['format']}, from a newer lit-linreg than this one, which "
            f"reads up to format {FORMAT}. Upgrade lit-linreg."
        )
    if not is_plain(checkpoint.get("hyper_parameters", {})) or not is_plain(entry.get("options")):
        raise InputError(
            f"{name} cannot be loaded: it names code to run, which a lit-linreg checkpoint never "
            "does."
        )
    if entry["format"] == 1:
        _migrate_format_1(entry, checkpoint["state_dict"])
        entry["format"] = 2
    migrated: Checkpoint = checkpoint
    return migrated


def _migrate_format_1(entry: dict[str, Any], state_dict: dict[str, Tensor]) -> None:
    """Move `trained_on` from our entry into the state dict, and rename the fields that changed."""
    trained_on = entry.pop("trained_on")
    trained_on["means"] = trained_on["means"].tolist()
    if "split" in trained_on:
        test_fraction, val_fraction, order, seed, rows = trained_on["split"]
        trained_on["rows"] = rows
        trained_on["split"] = {
            "test_fraction": test_fraction,
            "val_fraction": val_fraction,
            "order": order,
            "seed": seed,
        }
    schema, _ = unpack_extra_state(state_dict[EXTRA_STATE])
    state_dict[EXTRA_STATE] = pack_extra_state(schema, trained_on)
    if entry["uncertainty"] is not None:
        fit = entry["uncertainty"]["fit"]
        fit["value_at_centre"] = fit.pop("height")
