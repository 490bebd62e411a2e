"""A failure on one rank is reported, and ends every rank, under NCCL too."""

import pytest

from tests.support import finish, start
from tests.test_gpu import needs_two


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rank", "bad_input", "message"),
    [
        (0, False, "KeyError: 'a bug'"),
        (0, True, "Error: a part is gone"),
        (1, False, "KeyError: 'a bug'"),
        (1, True, "Error: a part is gone (on rank 1)"),
    ],
)
def test_a_failure_on_one_gpu_ends_both(gpu, rank, bad_input, message):
    needs_two(gpu)
    failing = (
        "--trainer.callbacks+=tests.cli.failing.FailOnRank "
        f"--trainer.callbacks.rank={rank} --trainer.callbacks.bad_input={bad_input}"
    )
    process = start(f"fit --data Boston --trainer.devices 2 {failing}", gpu)
    outcome = finish(process, status=None)  # This waits for every rank to close its output.
    assert outcome.status != 0
    assert outcome.err.count(message) == 1
    assert ("Traceback" in outcome.err) != bad_input
