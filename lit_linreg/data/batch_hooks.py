"""Runs a user's batch hooks outside Lightning's loops.

Lightning sends each batch through three hooks on its way to a step, and a DataModule or a module
may override them to change it. The moments, the analytic solution, the full gradient and the scores
come from passes of our own, which must see the same values as the steps. `BatchHooks.over` gives
them those values, and `hooked_rows.py` describes the result.

A pass does not cut the rows into the same batches as the steps do. So it can follow only hooks that
are *row-wise*: what they make of a row depends on that row alone, and not on chance, the epoch or
other rows.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from lightning import LightningDataModule, Trainer
from lightning.pytorch.trainer.states import RunningStage
from torch import Tensor, nn

from lit_linreg.data.ranks import ranks_of
from lit_linreg.engine.linalg.ranks import raise_on_all_ranks
from lit_linreg.engine.linalg.sparse_input import is_sparse_input
from lit_linreg.engine.tables.split import SplitName
from lit_linreg.errors import InputError

T = TypeVar("T")

HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
STAGES = {
    "train": RunningStage.TRAINING,
    "val": RunningStage.VALIDATING,
    "test": RunningStage.TESTING,
}
# Two results of the hooks agree if they differ by at most this share of a column's largest value.
ROUNDING = 1e-13
# A float32 matrix product rounds differently for another number of rows, so half a batch gets more.
FLOAT32_ROUNDING = 1e-5


def is_users_hook(owner: object, hook: str) -> bool:
    """Return whether `owner` has a version of `hook` that neither Lightning nor we wrote."""
    if owner is None:
        return False
    defined_in = getattr(getattr(owner, hook), "__module__", None) or ""
    return not defined_in.startswith(("lightning.", "lit_linreg."))


def name_hooks(trainer: Trainer, source: object) -> str:
    """Return the user's hooks that the batches of `source` go through, as `Class.method`, or "".

    `source` is a DataModule or a loader. A DataModule's hook takes the place of the module's.
    """
    datamodule = source if isinstance(source, LightningDataModule) else None
    names = []
    for hook in HOOKS:
        owner = datamodule if is_users_hook(datamodule, hook) else trainer.lightning_module
        if is_users_hook(owner, hook):
            names.append(f"{type(owner).__name__}.{hook}")
    return " with ".join(names)


class BatchHooks:
    """The batch hooks of one fit, of which the user has overridden at least one.

    Making it reads `batches`, the training batches before the hooks, to check that the hooks are
    row-wise. Every rank must do so.

    Attributes:
        name: The user's hooks, as `name_hooks` gives them.
        first_result: What they made of this rank's first batch at the start, or None.
        is_row_wise: Whether the hooks are row-wise, at least outside training.
        augments: Whether they are row-wise only outside training, as with random augmentation.
            Our passes then see the training rows as validation would.
    """

    def __init__(self, trainer: Trainer, source: object, batches: Iterable[Any]) -> None:
        self._trainer = trainer
        self._ranks = ranks_of(trainer)
        self._module = trainer.lightning_module
        is_first_hook_of_data = isinstance(source, LightningDataModule) and is_users_hook(
            source, "on_before_batch_transfer"
        )
        self._first_owner: Any = source if is_first_hook_of_data else self._module
        self.name = name_hooks(trainer, source)
        # A hook may use the module's buffers, which Lightning converts and moves after `setup`.
        trainer.precision_plugin.convert_module(self._module).to(self._ranks.device)

        in_training = self._are_row_wise(batches, stage="train")
        self.is_row_wise = in_training or self._are_row_wise(batches, stage="val")
        self.augments = self.is_row_wise and not in_training
        self._has_changed = False
        with same_random_state():
            self._probe = _copy(next(iter(batches), None))
        self.first_result = self._run_probe()

    def run(self, batch: Any, stage: SplitName) -> Any:
        """Return what a training, validation or test step would get for `batch`.

        The hooks work on a copy, because they may change their argument in place.
        """
        trainer = self._trainer
        with torch.no_grad(), self._in_stage(stage):
            batch = trainer.precision_plugin.convert_input(_copy(batch))
            batch = self._first_owner.on_before_batch_transfer(batch, 0)
            return trainer.strategy.batch_to_device(batch)  # This calls the other two hooks.

    def for_pass(self, batch: Any, split: SplitName) -> Any:
        """Return what our passes see of `batch`, whose rows belong to `split`."""
        return self.run(batch, stage="val" if self.augments and split == "train" else split)

    def over(self, batches: Iterable[Any], split: SplitName) -> Iterator[Any]:
        """Make one pass over the batches of `split`, through the hooks."""
        return (self.for_pass(batch, split) for batch in batches)

    def has_changed(self) -> bool:
        """Return whether the hooks' result for this rank's first batch has ever changed."""
        if not self._has_changed:
            self._has_changed = not agree(self._run_probe(), self.first_result)
        return self._has_changed

    def has_changed_on_any_rank(self) -> bool:
        """Return whether `has_changed` holds for any rank. Every rank must call this."""
        self._has_changed = any(self._ranks.collect(self.has_changed()))
        return self._has_changed

    def holds_for_all(self, batches: Iterable[Any], condition: Callable[[Any], bool]) -> bool:
        """Return whether every rank's batches all meet `condition`. Every rank must call this."""
        with raise_on_all_ranks(self._ranks, shared_input=True), same_random_state():
            holds = all(condition(batch) for batch in batches if count_rows(batch) != 0)
        return all(self._ranks.collect(holds))

    def _are_row_wise(self, batches: Iterable[Any], stage: SplitName) -> bool:
        def is_row_wise(batch: Any) -> bool:
            if any(map(is_sparse_input, _leaves(batch))):
                raise InputError(
                    f"A fit does not support {self.name} on sparse batches. Remove the hook, and "
                    "change the rows before the fit."
                )
            whole = self._try_run(batch, stage)
            if whole is None or not agree(self._try_run(batch, stage), whole):
                return False
            half = self._try_run(_first_half(batch), stage)
            return agree(half, whole, rounding=FLOAT32_ROUNDING)

        return self.holds_for_all(batches, is_row_wise)

    def _run_probe(self) -> Any:
        if self._probe is None:
            return None
        with same_random_state():
            return self._try_run(self._probe, stage="val" if self.augments else "train")

    def _try_run(self, batch: Any, stage: SplitName) -> Any:
        """Return what `run` does, or None if the hooks fail.

        A sound hook may need what only a real step has, such as the layer or the optimizer. A
        faulty one fails again in the first step, where the user gets its traceback.
        """
        try:
            return self.run(batch, stage)
        except Exception:
            return None

    @contextmanager
    def _in_stage(self, stage: SplitName) -> Iterator[None]:
        """Give the Trainer and the module the state that they have during a step of `stage`."""
        state = self._trainer.state
        actual_stage = state.stage
        actual_device = self._module.device
        state.stage = STAGES[stage]
        self._move_module(self._ranks.device)  # Lightning moves it to the CPU before `on_fit_end`.
        try:
            with nullcontext() if stage == "train" else eval_mode(self._module):
                yield
        finally:
            state.stage = actual_stage
            self._move_module(actual_device)

    def _move_module(self, device: torch.device) -> None:
        if self._module.device != device:
            self._module.to(device)


@dataclass(frozen=True)
class Copies(Generic[T]):
    """Yields a copy of each batch, so that a hook that works in place cannot change stored rows."""

    batches: Any

    def __iter__(self) -> Iterator[T]:
        yield from map(_copy, self.batches)

    def __len__(self) -> int:
        return len(self.batches)  # Lightning takes a TypeError to mean that the length is unknown.


@contextmanager
def eval_mode(module: nn.Module) -> Iterator[None]:
    """Put a module in eval mode, and afterwards give each submodule back the mode that it had."""
    modes = {submodule: submodule.training for submodule in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for submodule, training in modes.items():
            submodule.training = training


@contextmanager
def same_random_state() -> Iterator[None]:
    """Restore torch's random state afterwards, so that reading a loader leaves its next shuffle."""
    with torch.random.fork_rng(devices=[]):
        yield


# ---- Batches of any form: tensors in tuples, lists and dicts


def agree(part: Any, whole: Any, rounding: float = ROUNDING) -> bool:
    """Return whether each tensor of the batch `part` equals the first rows of that of `whole`."""
    ones = [leaf for leaf in _leaves(part) if isinstance(leaf, Tensor) and leaf.ndim]
    others = [leaf for leaf in _leaves(whole) if isinstance(leaf, Tensor) and leaf.ndim]
    return len(ones) == len(others) and all(
        _starts_with(other, one, rounding) for one, other in zip(ones, others, strict=True)
    )


def count_rows(batch: Any) -> int | None:
    """Return the number of rows of a batch, or None unless it holds only tensors of one length."""
    lengths = {
        len(leaf) if isinstance(leaf, Tensor) and leaf.ndim else None
        for leaf in _leaves(batch)
        if leaf is not None
    }
    return lengths.pop() if len(lengths) == 1 else None


def _starts_with(whole: Tensor, part: Tensor, rounding: float) -> bool:
    start = whole[: len(part)].double()
    if start.shape != part.shape:
        return False
    if not part.numel():
        return True
    allowed = rounding * start.nan_to_num(0, posinf=0, neginf=0).abs().amax(0)
    is_same = (start == part) | (start.isnan() & part.isnan())
    return bool((is_same | ((start - part).abs() <= allowed)).all())


def _first_half(batch: Any) -> Any:
    """Return the first half of a batch's rows, or the whole batch if we cannot tell its rows."""
    rows = count_rows(batch)
    if rows is None:
        return batch
    return _map_leaves(batch, lambda leaf: None if leaf is None else leaf[: (rows + 1) // 2])


def _copy(batch: Any) -> Any:
    # `copy.deepcopy` would copy the whole store of which a batch is a slice.
    return _map_leaves(
        batch, lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else copy.copy(leaf)
    )


def _leaves(batch: Any) -> list[Any]:
    leaves: list[Any] = []
    _map_leaves(batch, leaves.append)
    return leaves


def _map_leaves(batch: Any, change: Callable[[Any], Any]) -> Any:
    """Return a batch of the same form, with `change` applied to all that its containers hold."""
    if isinstance(batch, Mapping):
        changed: Any = copy.copy(batch)
        changed.update({key: _map_leaves(value, change) for key, value in batch.items()})
        return changed
    if not isinstance(batch, tuple | list):
        return change(batch)
    parts = [_map_leaves(part, change) for part in batch]
    return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
