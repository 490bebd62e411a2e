"""Which error each rank raises when one of them meets bad input."""

import pytest

from lit_linreg import InputError
from lit_linreg.engine.linalg.ranks import Ranks, collect_shares, raise_on_all_ranks


class AfterAFailedRank(Ranks):
    """Rank 1 of 2, where rank 0 has raised an error."""

    def collect(self, item):
        return [InputError("first"), item]


def succeed():
    return None


def fail():
    raise InputError("second")


@pytest.mark.parametrize(("work", "message"), [(succeed, r"first \(on rank 0\)"), (fail, "second")])
def test_a_rank_raises_its_own_error_or_names_the_rank_that_failed(work, message):
    with (
        pytest.raises(InputError, match=f"^{message}$"),
        raise_on_all_ranks(AfterAFailedRank(rank=1, size=2)),
    ):
        work()


@pytest.mark.parametrize("work", [succeed, fail])
def test_shares_of_one_input_all_raise_the_first_error(work):
    with pytest.raises(InputError, match=r"^first$"):
        collect_shares(AfterAFailedRank(rank=1, size=2), work)
