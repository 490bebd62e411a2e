"""Data is still recognised when another processor has rounded its last digits differently."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

from lit_linreg import Arrays, Synthetic
from tests.support import agree, close, finish, houses, rewrite_schema, saved, start

FORMULA = "price~ns(area,3)+poly(rooms,2)+district+C(street)"
TABLE = f"fit --data.path t.csv --data.formula {FORMULA} --data.missing mean"
SYNTHETIC = "fit --data Synthetic --data.rows 200 --data.inputs 20 --data.noise 1"
RESUME = "fit --ckpt_path run --run_dir run --trainer.max_epochs 100"
LEARNED = ("fill", "shares", "means", "centres", "scales", "knots", "pieces")


def nudged(tree, is_learned=False):
    """Return a schema in which every learned number is moved to the next float."""
    if isinstance(tree, dict):
        return {key: nudged(each, is_learned or key in LEARNED) for key, each in tree.items()}
    if isinstance(tree, list):
        return [nudged(each, is_learned) for each in tree]
    return float(np.nextafter(tree, np.inf)) if is_learned and tree is not None else tree


def round_targets_up(setattr):
    """Patch `Arrays` to move every target to the next float, as another processor might."""
    build = Arrays.__init__
    setattr(Arrays, "__init__", lambda self, x, y, **k: build(self, x, np.nextafter(y, 1e9), **k))


def test_a_formula_learned_elsewhere_resumes(lit, refused):
    houses().to_csv("t.csv", index=False)
    lit(f"{TABLE} --run_dir whole")
    lit(f"{TABLE} --run_dir run --trainer.max_epochs 1")
    rewrite_schema("run/model.ckpt", lambda schema: json.dumps(nudged(schema)))
    other_formula = FORMULA.replace("ns(area,3)", "ns(log(area),3)")
    for flag in (f"--data.formula {other_formula}", "--data.missing drop", "--data.seed 1"):
        assert "data has changed" in refused(f"{RESUME} {flag}")
    lit(RESUME)
    agree(saved("whole"), saved("run"))


def test_synthetic_rows_made_elsewhere_are_recognised(lit, refused, monkeypatch):
    lit(f"{SYNTHETIC} --data.test_fraction 0.2 --run_dir whole")
    lit(f"{SYNTHETIC} --data.test_fraction 0.2 --run_dir run --trainer.max_epochs 1")
    round_targets_up(monkeypatch.setattr)
    for flag in ("--data.noise 1.000001", "--data.bias 1.000001", "--data.weight 2"):
        assert "data has changed" in refused(f"{RESUME} {flag}")
    lit(RESUME)
    agree(saved("whole"), saved("run"))
    lit("test --ckpt_path whole --output scores.json")
    close(saved(".", "scores.json")["mse"], saved("whole")["sgd"]["test"]["mse"])


def test_synthetic_rows_differ_by_their_seed():
    one, other = (Synthetic(noise=1, seed=seed).prepare().provenance for seed in (0, 1))
    assert one.recipe != other.recipe


@pytest.mark.slow
def test_ranks_that_round_synthetic_rows_differently_fit_together(lit):
    Path("mixed.py").write_text(
        "import os\n"
        "from lit_linreg.cli import main\n"
        "from tests.cli.test_other_machines import round_targets_up\n"
        "if os.environ.get('LOCAL_RANK') == '1':\n"
        "    round_targets_up(setattr)\n"
        "main()\n"
    )
    line = f"{SYNTHETIC} --trainer.accelerator cpu"
    lit(f"{line} --run_dir one")
    finish(start(f"{line} --run_dir run --trainer.devices 2", [sys.executable, "mixed.py"]))
    agree(saved("one"), saved("run"))
