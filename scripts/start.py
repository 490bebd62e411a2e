"""Makes .venv with the tested versions, then runs Boston or the tests. It needs only Python.

python scripts/start.py                       fit Boston housing
python scripts/start.py test [PYTEST FLAGS]   run the tests
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYTHON = ROOT / ".venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def module(*words: str) -> None:
    if status := subprocess.call([str(PYTHON), "-m", *words], cwd=ROOT):
        sys.exit(status)


def install(package: list[str]) -> None:
    quiet = ["--quiet", "--disable-pip-version-check"]
    module("pip", "install", *quiet, "--constraint", "constraints.txt", *package)


def main(words: list[str]) -> None:
    if words[:1] not in ([], ["test"]):
        sys.exit(__doc__)
    if sys.version_info < (3, 11):  # noqa: UP036  this runs before anything has checked
        sys.exit("lit-linreg needs Python 3.11 or later.")
    print("Installing into .venv. The first time takes a few minutes.", flush=True)
    if not PYTHON.exists():
        venv.create(ROOT / ".venv", with_pip=True)
    install(["torch"])  # by itself, so that no other package has a say in which build it is
    install(["--editable", ".[dev]" if words else "."])
    if words:
        module("pytest", "--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal", *words[1:])
    else:
        module("lit_linreg", "fit", "--data", "Boston")


if __name__ == "__main__":
    main(sys.argv[1:])
