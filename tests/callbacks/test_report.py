"""What the `Report` and `MovingLine` callbacks, and the training loop, log to TensorBoard."""

import html
import io
import json
import time
from pathlib import Path

import fsspec
import numpy as np
import pytest
from lightning.pytorch.loggers import TensorBoardLogger
from markdown import markdown
from matplotlib.image import imread
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.custom_scalar.custom_scalars_plugin import CustomScalarsPlugin
from tensorboard.plugins.hparams import api_pb2
from tensorboard.plugins.hparams.hparams_plugin import HParamsPlugin
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data
from tensorboard.plugins.scalar.scalars_plugin import ScalarsPlugin
from werkzeug.test import Client

from lit_linreg import AnalyticSolution, LinearRegression, Synthetic
from lit_linreg.callbacks import Report
from tests.support import ROOT, close, houses, saved, trainer


class Board:
    """TensorBoard's own plugins, which answer as they would a browser, over a folder of runs."""

    def __init__(self, logdir):
        events = EventMultiplexer().AddRunsFromDirectory(logdir)
        events.Reload()
        plugins = {}
        provider = MultiplexerDataProvider(events, logdir)
        context = TBContext(data_provider=provider, plugin_name_to_instance=plugins)
        for plugin in (HParamsPlugin, ScalarsPlugin, CustomScalarsPlugin):
            plugins[plugin.plugin_name] = plugin(context)
        self._plugins = plugins

    def ask(self, plugin, route, **query):
        application = self._plugins[plugin].get_plugin_apps()[route]
        return Client(application).get(query_string=query).json

    def columns(self):
        """Return the descriptions of the HParams page's columns. It opens on the first five."""
        return self.ask("hparams", "/experiment", request="{}")["hparamInfos"]

    def rows(self):
        """Return the hyperparameters of each row of the HParams page, by the name of its run."""
        request = json.dumps({"allowedStatuses": api_pb2.Status.keys(), "sliceSize": 100})
        groups = self.ask("hparams", "/session_groups", request=request)["sessionGroups"]
        return {group["name"]: group["hparams"] for group in groups}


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


@pytest.mark.slow
def test_hparams_has_every_kind_of_run_with_the_same_columns(lit):
    lit("fit --data Boston --model.ridge auto --data.val_fraction 0.1 --run_dir converged")
    lit("fit --data Boston --model.solver analytic --run_dir analytic")
    lit("fit --data Boston --model.lr 5 --run_dir diverged", status=1)
    board = Board(".")
    runs = board.rows()
    chosen = runs["converged"]
    assert runs.keys() == {"converged", "analytic", "diverged"}
    for outcome, values in runs.items():
        assert (values["outcome"], {*values, "Test R2"}) == (outcome, chosen.keys())
        # The page would hide a run whose value has another type than the column.
        assert all(type(value) is type(chosen[name]) for name, value in values.items())
    results = saved("converged")
    assert chosen["chosen_lr"] == results["sgd"]["lr"]
    assert chosen["chosen_ridge"] == results["ridge"][0]
    assert (chosen["data"], chosen["devices"]) == ("Boston Housing", 1)
    assert runs["diverged"]["chosen_lr"] == 5
    metrics = board.ask("hparams", "/experiment", request="{}")["metricInfos"]
    assert "val/r2" in [metric["name"]["tag"] for metric in metrics]
    (logged,) = EventAccumulator("converged").Reload().Scalars("val/r2")
    close(logged.value, results["sgd"]["val"]["r2"], 1e-6)


@pytest.mark.slow
def test_hparams_opens_on_the_score_and_on_what_differs(lit):
    fit = "fit --data Boston --trainer.max_epochs 12"
    lit(f"{fit} --run_dir arrives")
    lit(f"{fit} --model.variance_reduction false --model.scaling standardize --run_dir crawls")
    board = Board(".")
    first = [column["name"] for column in board.columns()[:5]]
    assert first == ["Test R2", "chosen_lr", "outcome", "scaling", "variance_reduction"]
    for run, values in board.rows().items():
        assert values["Test R2"] == saved(run)["sgd"]["test"]["r2"][0]


@pytest.mark.slow
@pytest.mark.parametrize("in_store", [False, True])
def test_hparams_after_a_resume_has_the_last_outcome(lit, tmp_path, in_store):
    run = f"memory://{tmp_path.name}/long" if in_store else "long"

    def row():
        if in_store:
            fsspec.filesystem("memory").get(f"{run}/", "long", recursive=True)
        return Board(".").rows()["long"]

    lit(f"fit --data Boston --run_dir {run} --trainer.max_epochs 3")
    resume = f"fit --ckpt_path {run} --run_dir {run} --trainer.max_epochs 100"
    assert row()["outcome"] == "not converged"
    # TensorBoard sorts the event files by their names, which give the time only to the second.
    time.sleep(1 - time.time() % 1)
    lit(f"{resume} --model.lr 50", status=1)  # This keeps the earlier results.
    assert row()["outcome"] == "not converged"
    lit(f"{resume} --data.batch_size 64")
    values = row()
    sgd = saved("long")["sgd"]
    assert (values["outcome"], values["batch_size"]) == ("converged", 64)
    assert (values["chosen_lr"], values["Test R2"]) == (sgd["lr"], sgd["test"]["r2"][0])
    epochs = [event.step for event in EventAccumulator("long").Reload().Scalars("analytic/gap")]
    assert sorted(set(epochs)) == list(range(sgd["epochs"]))  # The earlier curve is still there.


@pytest.mark.filterwarnings("ignore::lit_linreg.FitWarning")
def test_hparams_of_a_users_own_logger_follow_a_second_fit():
    logger = TensorBoardLogger(".", name="", version="own")
    for epochs, outcome in [(1, "not converged"), (100, "converged")]:
        fitter = trainer(AnalyticSolution(), Report(), logger=logger, max_epochs=epochs)
        fitter.fit(LinearRegression(), Synthetic(rows=100, noise=1))
        assert Board(".").rows()["own"]["outcome"] == outcome


@pytest.mark.filterwarnings("ignore::lit_linreg.FitWarning")
def test_a_second_fit_deletes_nothing_that_the_user_logged():
    logger = TensorBoardLogger(".", name="", version="own")

    def fit():
        logger.log_hyperparams({"target": "outcome", "note": "my chosen_lr and chosen_ridge"})
        logger.experiment.flush()
        logged = {file: file.read_bytes() for file in Path("own").glob("events.*")}
        fitter = trainer(AnalyticSolution(), Report(), logger=logger, max_epochs=1)
        fitter.fit(LinearRegression(), Synthetic(rows=100, noise=1))
        return logged

    ((file, users_part),) = fit().items()
    assert file.read_bytes().startswith(users_part)
    cut_short = users_part[:20]  # A crash can leave a part of a record at the end of a file.
    file.write_bytes(file.read_bytes() + cut_short)
    assert b"not converged" in fit()[file]
    assert b"chosen_lasso" not in file.read_bytes()
    assert file.read_bytes().startswith(users_part)
    assert file.read_bytes().endswith(cut_short)


def test_custom_scalars_draw_only_their_own_curves_and_the_gap_is_explained(lit):
    lit("fit --data Synthetic --trainer.max_epochs 2 --trainer.log_every_n_steps 1 --run_dir run")
    board = Board(".")
    (category,) = board.ask("custom_scalars", "/layout")["category"]
    curves = [
        list(board.ask("custom_scalars", "/scalars", run="run", tag=pattern)["tag_to_events"])
        for chart in category["chart"]
        for pattern in chart["multiline"]["tag"]
    ]
    tags = board.ask("scalars", "/tags")["run"]
    assert "train/loss_by_step" in tags
    assert curves == [["train/loss"], ["analytic/loss"], ["analytic/log10_gap"]]

    gaps = [tags[tag]["description"] for tag in tags if "gap" in tag]
    assert len(gaps) == 6
    assert all("gap is" in description for description in gaps)
    (text,) = EventAccumulator("run").Reload().Tensors("what_the_gap_is/text_summary")
    assert b"how far SGD's loss is above the analytic minimum" in text.tensor_proto.string_val[0]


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


@pytest.mark.slow
@pytest.mark.figures
def test_the_lessons_line_shows_its_first_epoch_and_no_two_frames_alike(lit):
    lesson = ROOT / "configs" / "synthetic.yaml"
    lit("fit --run_dir run --config", str(lesson), "--trainer.max_epochs=150")
    log = EventAccumulator("run", {"images": 0, "scalars": 0}).Reload()
    epochs = [frame.step for frame in log.Images("by_epoch/fit")]
    assert (epochs[:3], epochs[-1]) == ([0, 1, 2], 150)
    slopes, biases = ([each.value for each in log.Scalars(tag)] for tag in ("weight/x", "bias"))
    ends = np.array([np.polyval([slopes[n - 1], biases[n - 1]], [0, 10]) for n in epochs[1:]])
    assert abs(np.diff(ends, axis=0)).max(axis=1).min() > 0.1  # That is about one pixel.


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
