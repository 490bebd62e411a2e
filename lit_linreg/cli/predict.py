"""`lit-linreg predict`: write a trained model's predictions to a CSV or Parquet file."""

from collections.abc import Sequence

from lit_linreg.callbacks.predictions import PredictionWriter
from lit_linreg.cli.exits import process_rank
from lit_linreg.cli.launch import detect_launch
from lit_linreg.cli.lightning_cli import RegressionCLI, allow_local_imports
from lit_linreg.cli.trained_model import caveats, inference_trainer, load_trained_model
from lit_linreg.cli.trainer import TrainerOptions
from lit_linreg.data.table import Table
from lit_linreg.engine.locations import locate
from lit_linreg.engine.report.summary import note_lines
from lit_linreg.engine.tables.write import table_file
from lit_linreg.errors import InputError, counted, printable
from lit_linreg.serving.predict import PredictionColumns
from lit_linreg.training.quiet import quiet


@quiet()
@allow_local_imports()
def predict(args: Sequence[str]) -> None:
    """Run `lit-linreg predict`. Rows are written batch by batch, so memory use stays bounded."""
    if detect_launch() is not None and process_rank() != 0:
        return  # Under torchrun or srun, rank 0 predicts every row.
    cli = RegressionCLI("predict", args)
    model = cli.model
    datamodule = cli.datamodule
    output = locate(cli.config.output or "predictions.csv", "--output").expanduser()
    load_trained_model(cli, output)

    columns = PredictionColumns(
        model, level=cli.config.interval, interval_for=cli.config.interval_for
    )
    if isinstance(datamodule, Table):
        datamodule.keep = cli.config.keep
    elif cli.config.keep is not None:
        raise InputError("--keep copies columns of a table; name one with --data.path.")

    options = TrainerOptions.from_cli(cli)
    accelerator, device_notes = options.choose_accelerator()
    notes = [*caveats(cli), *device_notes]
    with table_file(output) as sink:
        writer = PredictionWriter(sink, columns)
        with inference_trainer(cli, options, accelerator, callback=writer) as trainer:
            trainer.predict(model, datamodule=datamodule, return_predictions=False)
    done = f"Wrote {counted(writer.rows, 'row')} to {printable(str(output))}."
    print(
        *note_lines([*model.evaluation.notes, *columns.notes, *notes]), done, sep="\n", flush=True
    )
