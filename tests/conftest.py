import gc
import re
import sys

import pytest
import scipy.linalg  # noqa: F401  loads its own BLAS, to be limited below
import torch
from hypothesis import HealthCheck, settings
from threadpoolctl import threadpool_limits

from lit_linreg.cli import main
from lit_linreg.training.devices import cuda_fault
from tests import figures
from tests.pretend_gpu import pretend_gpus
from tests.support import COMMAND, Outcome

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=15,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Tests run side by side, where threads that spin while they wait for a core are very slow.
torch.set_num_threads(1)
threadpool_limits(1)


def pytest_collection_finish():
    # The imports have made a million lasting objects, which every full collection would search.
    gc.freeze()


def pytest_runtest_setup(item):
    if not item.get_closest_marker("gpu"):
        return
    fault = cuda_fault()
    if fault is None and torch.cuda.is_available():
        return
    asked_for = re.search(r"(?<!not )\bgpu\b", item.config.getoption("markexpr"))
    (pytest.fail if asked_for else pytest.skip)(fault or "no CUDA GPU was found")


@pytest.fixture(params=["pretend", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    """Each test runs on the pretend GPU, and on a real one. It gives the command that has two."""
    if request.param == "real":
        yield COMMAND
        return
    with pretend_gpus() as machine:
        yield [sys.executable, "-m", "tests.pretend_gpu"]
    assert machine.operations or request.node.get_closest_marker("slow"), "the GPU was not used"


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """Each test works in an empty folder."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def figures_only_where_needed(request, monkeypatch):
    """Skip the drawing of figures, except in tests/report/ and in tests marked `figures`."""
    if request.path.parent.name != "report" and not request.node.get_closest_marker("figures"):
        figures.skip_drawing(monkeypatch.setattr)
        monkeypatch.setenv(figures.SKIP_VARIABLE, "1")


@pytest.fixture
def lit(capsys):
    """Runs a command in this process: `lit("fit --data Boston")`, with further whole words."""

    def run(line, *words, status=0):
        capsys.readouterr()
        try:
            main([*line.split(), *words])
            code = 0
        except SystemExit as stop:
            code = stop.code
        outcome = Outcome(code, *capsys.readouterr())
        assert code == status, outcome
        return outcome

    return run


@pytest.fixture
def refused(lit):
    """Runs a command that must exit 2 with one line, and returns that line."""

    def run(line, *words):
        outcome = lit(line, *words, status=2)
        assert outcome.err.count("\n") == 1
        return outcome.err

    return run
