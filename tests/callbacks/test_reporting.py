"""What TensorBoard gets."""

import io
from pathlib import Path

import numpy as np
from matplotlib.image import imread
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

from tests.support import close, saved


def test_scalars_hyperparameters_and_figures(lit):
    lit("fit --data Boston --data.val_fraction 0.1 --run_dir run")
    log, results = EventAccumulator("run").Reload(), saved()
    sgd, best = results["sgd"], results["analytic"]
    each_epoch = {
        "train/loss": sgd["train"]["mse"][0],
        "val/loss": sgd["val"]["mse"][0],
        "analytic/loss": best["train"]["mse"][0],
        "analytic/gap": results["gap"],
        "analytic/coefficient_gap": results["coefficient_gap"],
        "lr": sgd["lr"],
        "weight/RM": sgd["weight"][0][5],
    }
    for tag, last in each_epoch.items():
        assert [event.step for event in log.Scalars(tag)] == list(range(sgd["epochs"]))
        close(log.Scalars(tag)[-1].value, last, 1e-6)  # TensorBoard keeps float32
    for name, values in sgd["test"].items():
        close([event.value for event in log.Scalars(f"test/{name}")], values, 1e-6)

    session = log.PluginTagToContent("hparams")["_hparams_/session_start_info"]
    assert parse_session_start_info_plugin_data(session).hparams["scaling"].string_value == "whiten"
    assert log.PluginTagToContent("custom_scalars")
    assert len(log.Tags()["images"]) == len(list(Path("run/figures").iterdir()))
    for tag in log.Tags()["images"]:
        logged = imread(io.BytesIO(log.Images(tag)[0].encoded_image_string))
        assert np.array_equal(logged, imread(f"run/{tag}.png")[..., :3])


def test_only_the_first_20_weights_are_logged(lit):
    lit("fit --data Synthetic --data.rows 200 --data.inputs 25 --run_dir run")
    tags = EventAccumulator("run").Reload().Tags()["scalars"]
    assert [tag for tag in tags if "weight" in tag] == [f"weight/x{n}" for n in range(20)]
