"""`lit-linreg check` passes when the ranks are sound, and fails for each kind of faulty rank."""

from pathlib import Path

import pytest

from tests.support import TORCHRUN, finish, free_port, saved, start

# One launch tries every fault in turn, on rank 1 of 3.
SCRIPT = """
import contextlib, io, json, os, time
from unittest import mock
from lit_linreg import LinearRegression
from lit_linreg.cli import main
from lit_linreg.engine.store.batches import Batches
from tests.process_group import process_group

step, share = LinearRegression.training_step, Batches._share

def spoil_after_averaging(self, optimizer):
    self.linear.weight.grad[0, 0] = 0

FAULTS = {
    "none": ("on_train_end", lambda self: None),
    "no_gradient": ("training_step", lambda *given: 0 * step(*given)),
    "averaged_badly": ("on_before_optimizer_step", spoil_after_averaging),
    "slow": ("training_step", lambda *given: time.sleep(0.1) or step(*given)),
    "short_shard": ("_share", lambda *given: share(*given)[:-1]),
}
with process_group():
    for fault, (name, replacement) in FAULTS.items():
        owner = Batches if name == "_share" else LinearRegression
        spoiled = mock.patch.object(owner, name, replacement)
        status = 0
        with spoiled if os.environ["RANK"] == "1" else contextlib.nullcontext():
            try:
                main(f"check --trainer.accelerator cpu --output {fault}.json".split())
            except SystemExit as stop:
                status = stop.code
        if os.environ["RANK"] == "0":
            print(f"{fault} exits {status}")
"""


def test_it_passes_and_writes_nothing(lit):
    out = lit("check --trainer.accelerator cpu").out
    assert out.splitlines()[1].split()[::2] == ["0", "cpu", "-"]
    assert "Passed" in out
    assert list(Path().iterdir()) == []


def test_too_few_gpus(lit, refused):
    outcome = lit("check --trainer.accelerator cpu --expect_gpus 1", status=1)
    assert "FAILED: The check ran on 0 GPUs, but --expect_gpus is 1" in outcome.out
    assert "expect_gpus" in refused("check --expect_gpus many")


@pytest.mark.slow
def test_it_can_fail():
    Path("faults.py").write_text(SCRIPT)
    group = f"--master-addr 127.0.0.1 --master-port {free_port()} --nproc-per-node 3"
    out = finish(start(f"{group} faults.py", TORCHRUN)).out
    for fault, failure in {
        "none": None,
        "slow": None,
        "no_gradient": "SGD differs from the known answer",
        "averaged_badly": "those of rank 1 are",
        "short_shard": "The analytic solution differs",
    }.items():
        found = saved(".", f"{fault}.json")
        assert f"{fault} exits {int(bool(failure))}" in out
        assert [each["rank"] for each in found["ranks"]] == [0, 1, 2]
        assert all(each["all_reduce_seconds"] > 0 for each in found["ranks"])
        assert failure in " ".join(found["failures"]) if failure else found["passed"]
    assert any("Rank 1" in note["message"] for note in saved(".", "slow.json")["notes"])
