"""`lit-linreg validate` and `lit-linreg test`: score a trained model, and print the scores."""

from collections.abc import Sequence

from lit_linreg.callbacks.printing import PrintScores
from lit_linreg.cli.launch import check_world_size
from lit_linreg.cli.lightning_cli import RegressionCLI, allow_local_imports
from lit_linreg.cli.trained_model import caveats, inference_trainer, load_trained_model
from lit_linreg.cli.trainer import TrainerOptions
from lit_linreg.engine.locations import locate
from lit_linreg.training.quiet import quiet


def validate(args: Sequence[str]) -> None:
    """Score a trained model on its validation rows, or on every row of `--data.path`."""
    _evaluate("validate", args)


def test(args: Sequence[str]) -> None:
    """Score a trained model on its test rows, or on every row of `--data.path`."""
    _evaluate("test", args)


@quiet()
@allow_local_imports()
def _evaluate(command: str, args: Sequence[str]) -> None:
    cli = RegressionCLI(command, args)
    output = (
        None if cli.config.output is None else locate(cli.config.output, "--output").expanduser()
    )
    load_trained_model(cli, output)
    options = TrainerOptions.from_cli(cli)
    accelerator, device_notes = options.choose_accelerator()
    print_scores = PrintScores(output, notes=[*caveats(cli), *device_notes])
    with inference_trainer(cli, options, accelerator, callback=print_scores) as trainer:
        check_world_size(trainer)
        if command == "test":
            trainer.test(cli.model, datamodule=cli.datamodule, verbose=False)
        else:
            trainer.validate(cli.model, datamodule=cli.datamodule, verbose=False)
