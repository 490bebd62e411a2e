"""Every option of the Trainer is honoured, or refused by name."""

import inspect
from pathlib import Path

import pandas as pd
import pytest
import torch
from lightning import Callback, Trainer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support import saved

# This fit takes 5 steps an epoch, for 3 epochs unless a case says otherwise.
FIT = (
    "fit --data Synthetic --data.rows 50 --data.noise 1 --data.val_fraction 0.2 "
    "--data.batch_size 8 --trainer.max_epochs 3"
)
SPY = "--trainer.callbacks+=tests.cli.test_trainer_options.Spy"


class Spy(Callback):
    """Records what the Trainer does. The instance that ran last is `Spy.seen`."""

    def setup(self, trainer, module, stage):
        Spy.seen = self
        self.trainer = trainer
        self.validations = 0
        self.loaders = set()

    def on_train_batch_start(self, trainer, *_):
        self.loaders.add(trainer.train_dataloader.__iter__)
        self.anomalies = torch.is_anomaly_enabled()
        self.deterministic = torch.are_deterministic_algorithms_enabled()

    def on_validation_start(self, *_):
        self.validations += 1

    def on_test_batch_start(self, *_):
        self.inference = torch.is_inference_mode_enabled()


def scalars(tag):
    """Return the steps at which the run logged `tag` to TensorBoard."""
    log = EventAccumulator("run").Reload()
    return [each.step for each in log.Scalars(tag)] if tag in log.Tags()["scalars"] else []


def steps():
    """Return the number of optimizer steps that the last run took."""
    return Spy.seen.trainer.global_step


def is_slowed():
    """Return whether the run has made almost no progress, as under heavy gradient clipping."""
    return saved()["gap"] > 0.9


# This maps each option to its value, with any further flags, and to a check of its effect.
HONOURED = {
    "accelerator": ("cpu", lambda out: saved()["ran_on"]["ranks"][0]["device"] == "cpu"),
    "max_epochs": ("2", lambda out: steps() == 10),
    "min_epochs": ("3 --model.tolerance 10", lambda out: steps() == 15),
    "max_steps": ("7", lambda out: steps() == 7 and "--trainer.max_steps" in out),
    "min_steps": ("7 --model.tolerance 10", lambda out: steps() == 7),
    "max_time": ("00:00:00:00", lambda out: steps() <= 1 and "--trainer.max_time" in out),
    "limit_train_batches": ("2", lambda out: steps() == 6),
    "limit_val_batches": ("0", lambda out: Spy.seen.validations == 0),
    "val_check_interval": ("2", lambda out: Spy.seen.validations == 6),
    "check_val_every_n_epoch": ("3", lambda out: Spy.seen.validations == 1),
    "num_sanity_val_steps": ("1", lambda out: Spy.seen.validations == 4),
    "accumulate_grad_batches": ("5", lambda out: steps() == 3),
    "gradient_clip_val": ("1e-6", lambda out: is_slowed()),
    "gradient_clip_algorithm": ("value --trainer.gradient_clip_val 1e-6", lambda out: is_slowed()),
    "log_every_n_steps": ("4", lambda out: scalars("train/loss_by_step") == [4, 8, 12]),
    "logger": ("false", lambda out: not list(Path("run").glob("events.*")) and "board" not in out),
    "callbacks": ("[]", lambda out: saved()["sgd"]["epochs"] == 3),
    "enable_checkpointing": ("false", lambda out: not Path("run/model.ckpt").exists()),
    "enable_progress_bar": ("false", lambda out: Spy.seen.trainer.progress_bar_callback is None),
    "enable_model_summary": ("true", lambda out: "Trainable params" in out),
    "enable_autolog_hparams": (
        "false",
        lambda out: "ridge" not in Path("run/hparams.yaml").read_text(),
    ),
    "profiler": ("simple", lambda out: "training_step" in Path("run/fit-profile.txt").read_text()),
    "detect_anomaly": ("true", lambda out: Spy.seen.anomalies),
    "deterministic": ("true", lambda out: Spy.seen.deterministic),
    "benchmark": ("true", lambda out: torch.backends.cudnn.benchmark),
    "reload_dataloaders_every_n_epochs": ("1", lambda out: len(Spy.seen.loaders) == 3),
    "plugins": (
        "lightning.pytorch.plugins.TorchCheckpointIO",
        lambda out: type(Spy.seen.trainer.strategy.checkpoint_io).__name__ == "TorchCheckpointIO",
    ),
    # These two leave our own batches and layer as they are, and reach those of a user.
    "use_distributed_sampler": (
        "false",
        lambda out: not Spy.seen.trainer._accelerator_connector.use_distributed_sampler,
    ),
    "sync_batchnorm": ("true", lambda out: Spy.seen.trainer._accelerator_connector._layer_sync),
}
REFUSED = {
    "precision": "16-mixed",
    "overfit_batches": "2",
    "barebones": "true",
    "model_registry": "somewhere",
    "limit_test_batches": "1",
    "limit_predict_batches": "1",
    "strategy": "fsdp",
}
TESTED_SEPARATELY = {"fast_dev_run", "default_root_dir", "inference_mode"}
IN_TEST_DEVICES = {"devices", "num_nodes"}


@pytest.fixture(autouse=True)
def restore_torch_settings():
    """Undo the global settings of torch that some Trainer options change."""
    yield
    torch.use_deterministic_algorithms(False)
    torch.backends.cudnn.benchmark = False


def test_no_option_is_left_out():
    covered = {*HONOURED, *REFUSED, *TESTED_SEPARATELY, *IN_TEST_DEVICES}
    assert covered == set(inspect.signature(Trainer).parameters)


@pytest.mark.slow
@pytest.mark.parametrize("name", HONOURED)
def test_it_is_honoured(lit, name):
    value, is_honoured = HONOURED[name]
    assert is_honoured(lit(f"{FIT} {SPY} --run_dir run --trainer.{name} {value}").prose)


@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused_by_name(refused, name):
    assert f"--trainer.{name}" in refused(f"{FIT} --trainer.{name} {REFUSED[name]}")
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    "flags",
    [
        *("strategy nonsense", "accelerator tpu", "accelerator mps", "devices 0", "max_time soon"),
        *("val_check_interval 99", "limit_train_batches 1.5", "accumulate_grad_batches 0"),
        *("gradient_clip_algorithm no", "profiler no", "max_epochs -5", "log_every_n_steps -1"),
    ],
)
def test_a_bad_value_gets_one_line(refused, flags):
    assert flags.split()[0] in refused(f"{FIT} --trainer.{flags}")


def test_a_trial_writes_nothing(lit):
    assert "Nothing was saved" in lit(f"{FIT} {SPY} --trainer.fast_dev_run true").out
    assert (steps(), list(Path().iterdir())) == (1, [])


@pytest.mark.slow
def test_the_root_folder_takes_the_place_of_runs(lit):
    lit(f"{FIT} --trainer.default_root_dir elsewhere")
    assert [path.name for path in Path().iterdir()] == ["elsewhere"]
    assert saved("elsewhere/synthetic/version_0")["sgd"]["epochs"] == 3


@pytest.mark.slow
def test_lightnings_callbacks_write_into_the_run(lit):
    callbacks = ("DeviceStatsMonitor", "LearningRateMonitor", "ModelCheckpoint")
    flags = " ".join(f"--trainer.callbacks+={name}" for name in callbacks)
    lit(f"{FIT} {flags} --trainer.log_every_n_steps 1")
    assert [path.name for path in Path().iterdir()] == ["runs"]
    run = Path("runs/synthetic/version_0")
    tags = " ".join(EventAccumulator(str(run)).Reload().Tags()["scalars"])
    assert "DeviceStatsMonitor" in tags
    assert "lr-SGD" in tags
    (kept,) = (run / "checkpoints").iterdir()
    lit(f"predict --ckpt_path {kept} --interval 0.9")
    assert "solver: sgd" in (run / "hparams.yaml").read_text()


@pytest.mark.slow
def test_another_logger_in_fit_and_in_test(lit):
    logger = "--trainer.logger CSVLogger --trainer.logger.save_dir logs"
    assert "tensorboard" not in lit(f"fit --data Boston {logger} --run_dir run").out
    lit(f"test --ckpt_path run {logger}")
    for version in (0, 1):
        logged = pd.read_csv(f"logs/lightning_logs/version_{version}/metrics.csv")["test/mse"]
        assert logged.dropna().tolist() == pytest.approx(saved()["sgd"]["test"]["mse"])


@pytest.mark.slow
def test_options_of_the_other_commands(lit, refused):
    lit("fit --data Boston --trainer.log_every_n_steps 9 --run_dir run")
    assert scalars("train/loss_by_step")[:2] == [9, 18]
    use = f"--ckpt_path run {SPY}"
    assert "--trainer.max_epochs is for fit" in refused(f"test {use} --trainer.max_epochs 5")
    assert "--trainer.logger" in refused(f"predict {use} --trainer.logger true")
    assert "--trainer.fast_dev_run" in refused(f"test {use} --trainer.fast_dev_run true")
    assert "nothing to do" in refused(f"test {use} --trainer.limit_test_batches 0")
    assert "may have been left out" in lit(f"test {use} --trainer.limit_test_batches 1").prose
    assert Spy.seen.inference
    flags = "--trainer.inference_mode false --trainer.profiler simple"
    lit(f"test --config run/config.yaml {use} {flags}")
    assert not Spy.seen.inference
    assert Path("run/test-profile.txt").exists()
