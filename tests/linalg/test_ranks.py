"""Which error each rank raises when one of them meets bad input."""

import json
from pathlib import Path

import pytest

from tests.support import TORCHRUN, finish, free_port, start

SCRIPT = """
import json, pathlib
import torch, torch.distributed as dist
from lit_linreg.engine.linalg.ranks import Ranks, collect_shares, raise_on_all_ranks
from lit_linreg.errors import InputError
from tests.process_group import process_group

def fail_on(*failing):
    if ranks.rank in failing:
        raise InputError(f"bad {ranks.rank}")

def before(collective):
    with raise_on_all_ranks(ranks), raise_on_all_ranks(Ranks()):
        fail_on(1)
        collective()

def own():
    with raise_on_all_ranks(ranks):
        fail_on(1, 2)

def inner():
    with raise_on_all_ranks(ranks):
        collect_shares(ranks, lambda: fail_on(2))
        ranks.sum(torch.ones(3))

def reworded():
    try:
        ranks.collect(1)
    except InputError as error:
        raise InputError(str(error)) from None

CASES = {
    "reworded": lambda: before(reworded),
    "own": own,
    "shared": lambda: collect_shares(ranks, lambda: fail_on(1, 2)),
    "inner": inner,
    "sum": lambda: before(lambda: ranks.sum(torch.ones(3))),
    "collect": lambda: before(lambda: ranks.collect(1)),
    "gather": lambda: before(lambda: ranks.gather(1)),
    "nested": lambda: before(lambda: collect_shares(ranks, int)),
}
with process_group():
    ranks = Ranks(rank=dist.get_rank(), size=3)
    messages = {}
    for name, case in CASES.items():
        try:
            case()
        except InputError as error:
            messages[name] = ranks.collect(str(error))  # The ranks are still in step.
    if ranks.rank == 0:
        pathlib.Path("messages.json").write_text(json.dumps(messages))
"""


@pytest.mark.slow
def test_every_rank_raises_wherever_one_fails():
    Path("ranks.py").write_text(SCRIPT)
    finish(start(f"--nproc-per-node 3 --master-port {free_port()} ranks.py", TORCHRUN))
    by_rank_1 = ["bad 1 (on rank 1)", "bad 1", "bad 1 (on rank 1)"]
    assert json.loads(Path("messages.json").read_text()) == {
        "own": ["bad 1 (on rank 1)", "bad 1", "bad 2"],
        "shared": ["bad 1"] * 3,
        "inner": ["bad 2"] * 3,
        **dict.fromkeys(["sum", "collect", "gather", "nested", "reworded"], by_rank_1),
    }
