"""The Boston housing table."""

from dataclasses import replace
from pathlib import Path

from lit_linreg.data.table import Table
from lit_linreg.engine.store.prepare import BatchSize, Loaded
from lit_linreg.engine.tables.readers.chunk import Names
from lit_linreg.engine.tables.split import Order


class Boston(Table):
    """Boston housing (Harrison and Rubinfeld, 1978): the first 404 rows train, the last 102 test.

    Column B encodes a racist assumption; `--data.drop B` leaves it out.

    Args:
        target: The column or columns to predict.
        features: The columns to use. By default, all the others.
        drop: Columns to leave out.
        categorical: Columns to read as labels.
        sample_weight: A column of precision weights.
        cluster: One or two columns of group ids, for clustered standard errors.
        test_fraction: The share of the rows held out to score the fit.
        val_fraction: The share held out to watch each epoch, and to choose an alpha.
        split: `ordered` holds out the last rows; or `random`, `group` or `time`.
        seed: Of the split and the shuffle.
        batch_size: Rows in a step, over all devices.
        formula: In R's notation, such as `log(MEDV) ~ RM + LSTAT`; instead of `target` and
            `features`.
        where: Only the rows of which this is true are fitted and scored, such as `MEDV < 50`.
        split_by: The column of groups or times, for those splits.
        folds: For cross-validation inside the training rows.
        absorb: Columns whose levels are fixed effects. There may be millions of levels.
    """

    def __init__(
        self,
        target: Names = "MEDV",
        features: Names = None,
        drop: Names = None,
        categorical: Names = None,
        sample_weight: str | None = None,
        cluster: Names = None,
        test_fraction: float = 0.2,
        val_fraction: float = 0.0,
        split: Order = "ordered",
        seed: int = 0,
        batch_size: BatchSize = "auto",
        formula: str | None = None,
        where: str | None = None,
        split_by: str | None = None,
        folds: int = 0,
        absorb: Names = None,
    ) -> None:
        path = Path(__file__).with_name("boston_data.csv")  # where a wheel has it
        if not path.exists():
            path = path.parents[2] / "data" / path.name
        super().__init__(
            path,
            None if formula is not None and target == "MEDV" else target,
            features,
            drop,
            categorical,
            sample_weight,
            cluster,
            test_fraction=test_fraction,
            val_fraction=val_fraction,
            split=split,
            seed=seed,
            batch_size=batch_size,
            formula=formula,
            where=where,
            split_by=split_by,
            folds=folds,
            absorb=absorb,
        )

    def load(self, streamed: bool) -> Loaded:
        loaded = super().load(streamed)
        return replace(loaded, provenance=replace(loaded.provenance, name="Boston Housing"))
