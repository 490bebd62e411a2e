"""Makes .venv with the tested versions, then runs a fit or the tests. It needs only Python.

python scripts/start.py                       fit y = 2x + 1
python scripts/start.py test [PYTEST FLAGS]   run the tests
"""

import os
import platform
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYTHON = ROOT / ".venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
PINNED = ["--constraint", "constraints.txt"]
OLDEST_TORCH = "torch>=2.11"  # Keep this equal to the bound in pyproject.toml.


def module(*words: str) -> int:
    """Run `python -m WORDS` in .venv, and return its exit status."""
    return subprocess.call([str(PYTHON), "-m", *words], cwd=ROOT)


def installs(*words: str) -> bool:
    """Run `pip install WORDS`, and return whether it succeeded.

    Only wheels are allowed, because building torch or Arrow from source would fail after a long
    wait.
    """
    quiet = ["--quiet", "--disable-pip-version-check"]
    return module("pip", "install", *quiet, "--only-binary", ":all:", *words) == 0


def install(package: str) -> None:
    """Install `package` with the tested versions, or with others if those have no wheels here."""
    # torch goes first and by itself, so that no other package has a say in which build it is.
    if installs(*PINNED, "torch") and installs(*PINNED, "--editable", package):
        return
    machine = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    print(f"The tested versions did not install for {machine}. Trying others.", flush=True)
    if not installs(OLDEST_TORCH):
        sys.exit(
            f"pip found no {OLDEST_TORCH} for {machine}. If the network is up, then this machine "
            "is not supported: torch has no such wheels for Intel Macs, and is late for the newest "
            "Python. See https://pytorch.org/get-started/locally; delete .venv before you try "
            "another Python."
        )
    if not installs("--editable", package):
        sys.exit(f"A package that pip names above has no wheel for {machine}: it is not supported.")


def main(words: list[str]) -> int:
    """Set up .venv, run the first fit or the tests, and return the exit status."""
    if words[:1] not in ([], ["test"]):
        sys.exit(__doc__)
    if sys.version_info < (3, 11):  # noqa: UP036  Any Python may run this script.
        sys.exit("lit-linreg needs Python 3.11 or later.")
    print("Installing into .venv. The first time takes a few minutes.", flush=True)
    if not PYTHON.exists():
        venv.create(ROOT / ".venv", with_pip=True)
    install(".[dev]" if words else ".")
    if not words:
        return module("lit_linreg", "fit", "--data", "Synthetic")
    parallel = ["--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal"]
    return module("pytest", *parallel, *words[1:])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
