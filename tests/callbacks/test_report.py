"""What the `Report` and `MovingLine` callbacks, and the training loop, log to TensorBoard."""

import html
import io
from pathlib import Path

import numpy as np
import pytest
from markdown import markdown
from matplotlib.image import imread
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import (
    parse_experiment_plugin_data,
    parse_session_start_info_plugin_data,
)

from tests.support import close, houses, saved


@pytest.mark.slow
@pytest.mark.figures
def test_scalars_hyperparameters_and_figures(lit):
    lit("fit --data Boston --data.val_fraction 0.1 --run_dir run")
    log = EventAccumulator("run").Reload()
    results = saved()
    sgd = results["sgd"]
    best = results["analytic"]
    each_epoch = {
        "train/loss": sgd["train"]["mse"][0],
        "val/loss": sgd["val"]["mse"][0],
        "analytic/loss": best["train"]["mse"][0],
        "analytic/gap": results["gap"],
        "analytic/coefficient_gap": results["coefficient_gap"],
        "lr": sgd["lr"],
        "analytic/log10_gap": np.log10(results["gap"]),
        "1_progress/log10_gap": np.log10(results["gap"]),
        "1_progress/loss": sgd["train"]["mse"][0],
        "train/gradient_norm": results["gap"] ** 0.5,
        "bias": sgd["bias"][0],
        "weight/RM": sgd["weight"][0][5],
    }
    for tag, last in each_epoch.items():
        assert [event.step for event in log.Scalars(tag)] == list(range(sgd["epochs"]))
        close(log.Scalars(tag)[-1].value, last, 1e-6)  # TensorBoard keeps float32
    for name in ("mse", "rmse", "mae", "r2"):
        close([event.value for event in log.Scalars(f"test/{name}")], sgd["test"][name], 1e-6)
    assert log.Scalars("train/rows_per_second")[-1].value > 0
    assert min(log.Tags()["scalars"]).startswith("1_progress/")
    assert "train/loss_by_step" not in log.Tags()["scalars"]

    session = log.PluginTagToContent("hparams")["_hparams_/session_start_info"]
    assert parse_session_start_info_plugin_data(session).hparams["scaling"].string_value == "whiten"
    assert log.PluginTagToContent("custom_scalars")
    assert len(log.Tags()["images"]) == len(list(Path("run/figures").iterdir())) > 0
    for tag in log.Tags()["images"]:
        logged = imread(io.BytesIO(log.Images(tag)[0].encoded_image_string))
        assert np.array_equal(logged, imread(f"run/{tag}.png")[..., :3])


@pytest.mark.slow
def test_only_the_first_20_weights_are_logged(lit):
    lit("fit --data Synthetic --data.rows 200 --data.inputs 25 --run_dir run")
    tags = EventAccumulator("run").Reload().Tags()["scalars"]
    assert [tag for tag in tags if "weight" in tag] == [f"weight/x{n}" for n in range(20)]


def hparams(folder):
    """Return a run's hyperparameters and the names of its metrics, as the HParams page has them."""
    content = EventAccumulator(folder).Reload().PluginTagToContent("hparams")
    values = parse_session_start_info_plugin_data(content["_hparams_/session_start_info"]).hparams
    experiment = parse_experiment_plugin_data(content["_hparams_/experiment"])
    metrics = [each.name.tag for each in experiment.metric_infos]
    return {name: getattr(each, each.WhichOneof("kind")) for name, each in values.items()}, metrics


@pytest.mark.slow
def test_hparams_has_every_kind_of_run_with_the_same_columns(lit):
    lit("fit --data Boston --model.ridge auto --data.val_fraction 0.1 --run_dir converged")
    lit("fit --data Boston --model.solver analytic --run_dir analytic")
    lit("fit --data Boston --model.lr 5 --run_dir diverged", status=1)
    runs = {name: hparams(name) for name in ("converged", "analytic", "diverged")}
    chosen, metrics = runs["converged"]
    for outcome, (values, declared) in runs.items():
        assert (values["outcome"], values.keys(), declared) == (outcome, chosen.keys(), metrics)
    results = saved("converged")
    assert chosen["chosen_lr"] == results["sgd"]["lr"]
    assert chosen["chosen_ridge"] == results["ridge"][0]
    assert (chosen["data"], chosen["devices"]) == ("Boston Housing", 1)
    assert runs["diverged"][0]["chosen_lr"] == 5
    assert "val/r2" in metrics
    (logged,) = EventAccumulator("converged").Reload().Scalars("val/r2")
    close(logged.value, results["sgd"]["val"]["r2"], 1e-6)


def test_the_summary_is_logged_as_text_that_stays_text(lit):
    houses().rename(columns={"area": "<b>*area*"}).to_csv("t.csv", index=False)
    out = lit("fit --data.path t.csv --data.target price --model.solver analytic --run_dir run").out
    (event,) = EventAccumulator("run").Reload().Tensors("summary/text_summary")
    page = markdown(event.tensor_proto.string_val[0].decode())  # as TensorBoard does
    assert page.startswith("<pre><code>")
    assert "<b>" not in page
    assert out.splitlines()[1] in html.unescape(page)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", ["--data.target price --data.features area", "--data.formula price~ns(area,3)"]
)
@pytest.mark.figures
def test_the_fitted_line_moves(lit, model):
    houses().to_csv("t.csv", index=False)
    lit(f"fit --data.path t.csv {model} --model.lr 0.02 --trainer.max_epochs 30 --run_dir run")
    frames = EventAccumulator("run", {"images": 0}).Reload().Images("by_epoch/fit")
    epochs = [frame.step for frame in frames]
    assert (len(epochs), epochs[:2], epochs[-1]) == (10, [0, 1], 30)
    below_titles = {imread(io.BytesIO(each.encoded_image_string))[40:].tobytes() for each in frames}
    assert len(below_titles) == 10


@pytest.mark.parametrize(
    ("run_dir", "logdir"),
    [("", "runs/synthetic"), ("--run_dir tries/a", "tries"), ("--run_dir alone", "alone")],
)
def test_the_tensorboard_command_names_the_folder_of_the_runs_siblings(lit, run_dir, logdir):
    lines = lit(f"fit --data Synthetic {run_dir}").out.splitlines()
    assert lines[0] == f"To watch the training, run: tensorboard --logdir {Path(logdir)}"
    assert lines[-1].endswith(f" Curves: tensorboard --logdir {Path(logdir)}")


def test_the_tensorboard_command_is_printed_before_the_training_ends(lit):
    out = lit("fit --data Synthetic --model.lr 5 --run_dir tries/diverges", status=1).out
    assert out == "To watch the training, run: tensorboard --logdir tries\n"
