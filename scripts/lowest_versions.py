"""Runs the quick tests with the lowest version of each dependency that pyproject.toml allows.

python scripts/lowest_versions.py [--venv FOLDER] [PYTEST FLAGS]

It needs uv (`pip install uv`), whose environment variables apply. For example,
UV_TORCH_BACKEND=cpu saves the download of CUDA, and UV_OVERRIDE names a file of requirements that
replace the project's own.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BOUNDED_EXTRAS = ["sklearn", "readstat"]


def uv(*words: str | Path) -> None:
    """Run `uv WORDS` in the checkout, and exit if it fails. uv has then printed the reason."""
    if status := subprocess.call(["uv", *words], cwd=ROOT):
        sys.exit(status)


def choose_python() -> str:
    """Return the lowest Python that the project allows if it is installed, or else this one."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    lowest = project["requires-python"].removeprefix(">=")
    found = subprocess.run(["uv", "python", "find", lowest], capture_output=True, text=True)
    if found.returncode == 0:
        return found.stdout.strip()
    print(f"Python {lowest} is not installed, so {sys.executable} is used.", flush=True)
    return sys.executable


def make_environment(folder: Path) -> Path:
    """Make a new virtual environment with the lowest versions, and return its Python.

    The tests' own tools have no lower bounds, so they are left out when the lowest versions are
    resolved. They then get the newest versions that agree with those.
    """
    if folder.exists() and any(folder.iterdir()) and not (folder / "pyvenv.cfg").exists():
        sys.exit(f"{folder} is not a virtual environment, so it is left alone. Use another --venv.")
    uv("venv", "--clear", "--python", choose_python(), folder)
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    pins = folder / "lowest.txt"
    common = ["--quiet", f"--python={python}", "--only-binary=:all:", "--no-binary=lit-linreg"]
    lowest = ["--resolution=lowest-direct", *(f"--extra={name}" for name in BOUNDED_EXTRAS)]
    uv("pip", "compile", *common, *lowest, "--output-file", pins, "pyproject.toml")
    uv("pip", "install", *common, "--constraints", pins, "--editable", ".[dev]")
    uv("pip", "list", f"--python={python}")
    return python


def main() -> int:
    """Make the environment, run the quick tests in it, and return their exit status."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument(
        "--venv",
        type=Path,
        default=ROOT / ".venv-lowest",
        metavar="FOLDER",
        help="where to make the environment, replacing an earlier one (default: .venv-lowest)",
    )
    options, pytest_flags = parser.parse_known_args()
    if shutil.which("uv") is None:
        sys.exit("This script needs uv to resolve the versions. Install it with: pip install uv")
    python = make_environment(options.venv.resolve())
    return subprocess.call([python, "-m", "pytest", "-m", "not slow", *pytest_flags], cwd=ROOT)


if __name__ == "__main__":
    sys.exit(main())
