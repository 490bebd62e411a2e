"""The settings and fixtures that apply to every test. conftest.py loads them as a plugin."""

import gc
import re
import sys

import pytest
import scipy.linalg  # noqa: F401  SciPy loads its own BLAS, whose threads are limited below.
import torch
from hypothesis import HealthCheck, settings
from threadpoolctl import threadpool_limits

from lit_linreg.cli import main
from lit_linreg.training.devices import cuda_fault
from tests import shortcuts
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
# Tests run in parallel. BLAS threads spin while they wait for a core, so each test gets only one.
torch.set_num_threads(1)
threadpool_limits(1)
shortcuts.reuse_parsers()


def pytest_collection_finish():
    """Exempt the million objects that the imports made from every later garbage collection."""
    gc.freeze()


def pytest_runtest_setup(item):
    """Skip a test marked `gpu` if there is no usable GPU, or fail it if `-m gpu` asked for it."""
    if not item.get_closest_marker("gpu"):
        return
    fault = cuda_fault()
    if fault is None and torch.cuda.is_available():
        return
    asked_for = re.search(r"(?<!not )\bgpu\b", item.config.getoption("markexpr"))
    (pytest.fail if asked_for else pytest.skip)(fault or "no CUDA GPU was found")


@pytest.fixture(params=["pretend", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    """Run the test twice: on the pretend GPU of pretend_gpu.py, and on a real one.

    The fixture's value is the command that starts lit-linreg on that kind of GPU in another
    process, where the pretend machine has two.
    """
    if request.param == "real":
        yield COMMAND
        return
    with pretend_gpus() as machine:
        yield [sys.executable, "-m", "tests.pretend_gpu"]
    assert machine.operations or request.node.get_closest_marker("slow"), "the GPU was not used"


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """Run each test in an empty working folder."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def figures_only_where_needed(request, monkeypatch):
    """Skip the drawing of figures, except in tests/report/ and in tests marked `figures`."""
    if request.path.parent.name != "report" and not request.node.get_closest_marker("figures"):
        shortcuts.skip_figures(monkeypatch.setattr)
        monkeypatch.setenv(shortcuts.SKIP_FIGURES_VARIABLE, "1")


@pytest.fixture
def lit(capsys):
    """Return a function that runs a command in this process, as in `lit("fit --data Boston")`.

    The function splits its first argument at spaces, and passes any further arguments as whole
    words. It asserts that the exit status is `status`, and returns the `Outcome`.
    """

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
    """Return a function like `lit` that expects status 2 and returns the one line of error."""

    def run(line, *words):
        outcome = lit(line, *words, status=2)
        assert outcome.err.count("\n") == 1
        return outcome.err

    return run
