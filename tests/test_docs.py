"""The manual's commands and snippets run and print what it shows, and its facts are current."""

import ast
import dataclasses
import io
import re
import shlex
import shutil
import sys
from contextlib import redirect_stdout

import numpy as np
import pandas as pd
import pytest
import yaml
from lightning.pytorch.accelerators import CUDAAccelerator, MPSAccelerator

from lit_linreg import Results
from lit_linreg.engine.stats.records import (
    AnalyticResult,
    ClassMetrics,
    CrossValidation,
    FTest,
    HuberMetrics,
    QuantileMetrics,
    RanOn,
    SgdResult,
)
from lit_linreg.errors import Note
from tests.support import ROOT, close, finish, same_text, start

MANUAL = sorted(page.relative_to(ROOT).as_posix() for page in ROOT.glob("docs/**/*.md"))
PAGES = ["README.md", "data/README.md", *MANUAL]
# Lines that start like this are not run here. .ci/run and test_install.py cover setting up, and
# cli/test_devices.py and cli/test_launch.py cover the launchers.
ELSEWHERE = (
    "python3 scripts/start.py",
    "source ",
    "pip install",
    "tensorboard",
    "torchrun",
    "srun",
)
# A newcomer repeats these pages' commands, so they must work where they have run before.
RUN_TWICE = ("README.md", "docs/lessons/README.md")
# These parts of a summary are times, numbers of runs, or rounding errors that depend on the CPU.
VARIES = re.compile(
    r"in \S+ s, at \S+ rows|version_\d+|Duality gap: \S+"
    r"|(?<=converged to the analytic solution) .*|(?<=train  SGD) +\S+e-[23]\d .*"
)
pytestmark = pytest.mark.filterwarnings("ignore:::(torch|lightning|onnx|copyreg)")


@pytest.fixture(autouse=True)
def files(monkeypatch):
    """Hide any GPU, and provide the files that the manual refers to."""
    # With several GPUs, a default Trainer would start its other ranks by running pytest again.
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for accelerator in (CUDAAccelerator, MPSAccelerator):
        monkeypatch.setattr(accelerator, "is_available", staticmethod(lambda: False))
    for folder in ("configs", "data"):
        shutil.copytree(ROOT / folder, folder)
    random = np.random.default_rng(0)
    x = random.normal(size=(300, 8))
    np.save("x.npy", x.astype(np.float16))
    y = x[:, :2] + random.normal(size=(300, 2))
    np.save("y.npy", y)
    parts = pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "part": np.arange(300) % 2, "y": y[:, 0]})
    parts.to_parquet("parts", partition_cols=["part"])


def text_of(page):
    """Return the Markdown of a page, given its path in the repository."""
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page):
    """Return the language and the text of each fenced code block of a page."""
    return re.findall(r"^```(\w+)\n(.*?)^```", text_of(page), re.MULTILINE | re.DOTALL)


def run_line(lit, line):
    """Run one shell line of the manual, and return what it prints.

    Scripts and multi-device runs get their own process.
    """
    program, *words = shlex.split(line, comments=True)
    if program == "python":
        return finish(start(" ".join(words[1:]), [sys.executable, ROOT / words[0]])).out
    if "multi_gpu" in line or "--trainer.devices" in line:
        return finish(start(" ".join(words))).out
    assert program == "lit-linreg"
    return lit("", *words, status=int("# exits 1" in line)).out


def assert_shows_real_lines(shown, printed):
    """Assert that the lines of a sample were printed in that order. A sample may skip lines."""
    real_lines = iter(VARIES.sub("", printed).splitlines())
    for line in VARIES.sub("", shown).splitlines():
        if line.strip() not in ("", "..."):
            assert any(same_text(line, real) for real in real_lines), f"{line}\n\n{printed}"


def run_page(lit, page):
    """Run a page's commands and snippets, and compare each `output` block with what they print."""
    names = {}
    printed = ""
    for language, text in blocks(page):
        assert language in ("python", "sh", "output", "text")
        if language == "python":
            with redirect_stdout(io.StringIO()) as out:
                exec(text, names)
            printed = out.getvalue()
        elif language == "sh":
            lines = text.replace("\\\n", " ").splitlines()
            printed = "".join(
                run_line(lit, line) for line in lines if not line.startswith(ELSEWHERE)
            )
        elif language == "output":
            assert_shows_real_lines(shown=text, printed=printed)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)])
def test_page_runs(lit, page):
    run_page(lit, page)
    if page in RUN_TWICE:
        run_page(lit, page)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((.+?)\)", text_of(page)):
        file, _, anchor = link.partition("#")
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", text_of(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--data.missing mean --model.ridge 1", "--model.bias false"])
def test_pandas_serves_model_json(lit, flags):
    rows = pd.read_csv("data/houses.csv")
    rows.loc[::9, "district"] = None
    rows.loc[::31, "sold"] = None
    rows.to_csv("train.csv", index=False)
    rows.astype(object).replace({"district": {"South": "Unseen"}}).fillna({"area": "NA"}).to_csv(
        "data/new_houses.csv", index=False
    )
    lit(f"fit --data.path train.csv --data.target price,rooms --run_dir runs/houses {flags}")
    lit("predict --ckpt_path runs/houses/model.ckpt --data.path data/new_houses.csv")
    names = {}
    exec(blocks("docs/guides/python.md")[-1][1], names)
    close(names["predicted"], pd.read_csv("predictions.csv"), 1e-9)


def test_every_option_is_in_the_manual(lit):
    listed = text_of("docs/reference/options.md")
    for data in ("Synthetic", "Table --data.path t.csv"):
        config = yaml.safe_load(lit(f"fit --data {data} --print_config").out)
        flags = [f"--data.{name}" for name in config["data"]["init_args"]]
        flags += [f"--{group}.{name}" for group in ("model", "analytic") for name in config[group]]
        assert [flag for flag in flags if f"`{flag}`" not in listed] == []


@pytest.mark.parametrize(
    ("module", "heading"), [("lightning_cli", "Runs"), ("compare", "compare"), ("check", "check")]
)
def test_each_commands_own_flags_are_in_the_manual(module, heading):
    source = text_of(f"lit_linreg/cli/{module}.py")
    flags = set(re.findall(r'add_argument\(\s*"(--[\w.]+)"', source))
    section = text_of("docs/reference/options.md").split(f"\n## {heading}\n")[1].split("\n## ")[0]
    assert flags
    assert flags - set(re.findall(r"^\| `(--[\w.]+)` \|", section, re.MULTILINE)) == set()


def note_codes():
    """Return the code of every note that the package can make."""
    # These expressions compute a code, or copy it from a note that was made elsewhere.
    computed = {
        "f'{penalty}_at_edge'": {"ridge_at_edge", "lasso_at_edge"},
        "note.code": set(),
        "each['code']": set(),
        "**note": set(),
    }
    codes = set()
    for path in (ROOT / "lit_linreg").rglob("*.py"):
        source = path.read_text("utf-8")
        for node in ast.walk(ast.parse(source)) if "Note(" in source else ():
            if isinstance(node, ast.Call) and ast.unparse(node.func).split(".")[-1] == "Note":
                code = [*node.args, *node.keywords][0]
                is_literal = isinstance(code, ast.Constant)
                codes |= {code.value} if is_literal else computed[ast.unparse(code)]
    return codes


def test_every_note_is_in_the_manual():
    warnings, others = (
        sorted(re.findall(r"^\| `(\w+)` \| .+ \| .+ \|$", part, re.MULTILINE))
        for part in text_of("docs/reference/notes.md").split("\n## Other notes\n")
    )
    codes = sorted(note_codes())
    assert warnings == [code for code in codes if Note(code, "").serious]
    assert others == [code for code in codes if not Note(code, "").serious]


def test_every_field_of_results_json_is_in_the_manual():
    records = (Results, AnalyticResult, SgdResult, CrossValidation, FTest, RanOn)
    scores = (ClassMetrics, HuberMetrics, QuantileMetrics)
    names = {
        field.name
        for record in (*records, *scores)
        for field in dataclasses.fields(record)
        if "json" not in field.metadata  # Such a field has no entry under its own name.
    }
    assert names - set(re.findall(r"`(\w+)`", text_of("docs/reference/files.md"))) == set()
