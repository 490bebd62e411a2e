"""The first lesson's notebook runs, gets the right answers, and is stored with its real output."""

import copy

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support import ROOT, close, same_text, saved

PATH = ROOT / "docs" / "lessons" / "first_lesson.ipynb"
STORED = nbformat.read(PATH, as_version=4)
# This cell is run after the notebook's own, to hand its results to the test.
SAVE_RESULTS = """
import json, pathlib
found = {{
    "line": line_check.solution.flatten().tolist(),
    "plain_gap": line_check.gaps[-1],
    "judged_gap": judge.results.gap,
    "plain_mse": boston_check.best_mse.item(),
    "exact_test_mse": nn.functional.mse_loss(exact, y).item(),
    "our_test_mse": float(boston.results.analytic.test.mse[0]),
    "our_mse": float(boston.results.analytic.train.mse[0]),
    "converged": [line.results.converged, boston.results.converged, judge.results.converged],
}}
pathlib.Path({file!r}).write_text(json.dumps(found))
"""


def outputs(cells):
    """Return every output of these cells."""
    return [output for cell in cells for output in cell.get("outputs", [])]


def printed(cells):
    """Return the text that these cells show, which for a picture is its size."""
    return "".join(output.get("text") or output.data["text/plain"] for output in outputs(cells))


@pytest.mark.slow
def test_the_notebook_runs_and_shows_what_it_gives(tmp_path):
    notebook = copy.deepcopy(STORED)
    last_cell = SAVE_RESULTS.format(file=str(tmp_path / "results.json"))
    notebook.cells.append(nbformat.v4.new_code_cell(last_cell))
    NotebookClient(notebook, timeout=240).execute(cwd=PATH.parent)

    found = saved(tmp_path)
    close(found["line"], [2, 1])
    close(found["plain_gap"], found["judged_gap"], 1e-9)
    close(found["plain_mse"], found["our_mse"], 1e-9)
    close(found["plain_mse"], 22.7784, 1e-5)
    close(found["exact_test_mse"], found["our_test_mse"], 1e-9)
    assert found["converged"] == [True, True, False]

    fresh = printed(notebook.cells[:-1])
    assert same_text(fresh, printed(STORED.cells)), fresh


def test_the_notebook_is_stored_with_its_pictures_and_no_warning():
    nbformat.validate(STORED)
    assert sum("image/png" in output.get("data", {}) for output in outputs(STORED.cells)) == 3
    assert [output for output in outputs(STORED.cells) if output.get("name") == "stderr"] == []


def test_the_first_part_is_about_100_lines_of_stock_lightning():
    second_part = next(i for i, cell in enumerate(STORED.cells) if "## Part 2" in cell.source)
    code = "\n".join(cell.source for cell in STORED.cells[:second_part] if cell.cell_type == "code")
    assert "lit_linreg" not in code
    assert len([line for line in code.splitlines() if line.strip()]) <= 110
