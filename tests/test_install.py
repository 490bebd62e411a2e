"""The package installs and fits Boston outside the checkout, and scripts/start.py falls back."""

import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest

from scripts import lowest_versions
from scripts import start as starter
from tests.support import ROOT, close, finish, saved, start

PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]
needs_git = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="not a git checkout")


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=needs_git)])
def test_boston_from(source, monkeypatch):
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", "dist", ROOT], check=True)
        (package,) = Path("dist").iterdir()
    subprocess.run([*PIP, "install", *OFFLINE, "--target", "site", package], check=True)
    monkeypatch.setenv("PYTHONPATH", str(Path("site").resolve()))  # It precedes the checkout.
    home = finish(start("", [sys.executable, "-c", "import lit_linreg as p; print(p.__file__)"]))
    assert Path(home.out.strip()).is_relative_to(Path("site").resolve())
    assert Path("site/lit_linreg/py.typed").exists()
    finish(start("fit --data Boston --run_dir run", ["site/bin/lit-linreg"]))
    close(saved()["analytic"]["test"]["mse"], 32.7998626802)


@needs_git
def test_boston_is_in_git_once():
    files = subprocess.check_output(["git", "ls-files", "*boston*.csv"], cwd=ROOT, text=True)
    assert files.split() == ["data/boston_data.csv"]


@pytest.mark.parametrize(
    ("has_wheel", "message"),
    [
        (lambda words: True, None),
        (lambda words: "--constraint" not in words, None),
        (lambda words: False, "not supported: torch has no such wheels"),
        (lambda words: "--editable" not in words, "has no wheel"),
    ],
)
def test_start_falls_back_where_the_pins_have_no_wheels(monkeypatch, has_wheel, message):
    installed = []
    monkeypatch.setattr(
        starter, "installs", lambda *words: has_wheel(words) and not installed.append(words)
    )
    with pytest.raises(SystemExit, match=message) if message else nullcontext():
        starter.install(".")
    if message is None:
        assert installed[-1][-2:] == ("--editable", ".")
        assert ("--constraint" in installed[-1]) == has_wheel(["--constraint"])


def test_the_check_of_lowest_versions_replaces_only_a_virtual_environment():
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("mine")
    with pytest.raises(SystemExit, match="not a virtual environment"):
        lowest_versions.make_environment(Path("mine"))
    assert Path("mine/notes.txt").exists()
