"""`Boston`: the Boston housing table, a classic first data set for regression.

The file `data/boston_data.csv` has one row for each of 506 census tracts. The target is MEDV, the
median value of a home in $1,000, and the other 13 columns are the features. `data/README.md`
explains each of them.

By default the rows are split in the file's order, and the last 20% are held out:

    rows   1 to 404    train
    rows 405 to 506    test (102 rows)

`Boston` only names the file and these defaults. `Table` reads the file, and `RowData` in `base.py`
serves its rows in batches.
"""

from dataclasses import replace
from pathlib import Path

from lit_linreg.data.table import Table
from lit_linreg.engine.store.batches import BatchSize
from lit_linreg.engine.store.storage import Storage
from lit_linreg.engine.tables.readers.header import Names
from lit_linreg.engine.tables.split import Order

FILE_NAME = "boston_data.csv"


class Boston(Table):
    """Boston housing (Harrison and Rubinfeld, 1978): the first 404 rows train, the last 102 test.

    Column B encodes a racist assumption; `--data.drop B` leaves it out.

    Args:
        target: The column or columns to predict.
        features: The columns to predict from. By default, all but the target.
        drop: Columns to leave out.
        categorical: Columns to treat as categories, although they hold numbers.
        sample_weight: A column of precision weights, or an expression such as `1 / LSTAT`.
        cluster: One or two columns of group ids, for clustered standard errors.
        test_fraction: The fraction of the rows that is held out to score the fit.
        val_fraction: The fraction that is held out to monitor each epoch and to choose a penalty.
        split: Which rows are held out: the last ones (`ordered`), `random` ones, whole groups
            (`group`) or the latest ones (`time`).
        seed: The random seed for the split and the shuffle.
        batch_size: The number of rows in a training step, over all devices.
        formula: The model in R's notation, such as `log(MEDV) ~ RM + LSTAT`. It replaces `target`
            and `features`.
        where: A condition, such as `MEDV < 50`. Only the rows that meet it are fitted and scored.
        split_by: The column of groups or times, for a split by `group` or `time`.
        folds: The number of folds for cross-validation within the training rows, or 0 for none.
        absorb: Columns to absorb as fixed effects, with one intercept for each level.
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
        if formula is not None and target == "MEDV":
            target = None  # A formula names its own target.
        super().__init__(
            path=_find_file(),
            target=target,
            features=features,
            drop=drop,
            categorical=categorical,
            sample_weight=sample_weight,
            cluster=cluster,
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

    def load(self, streamed: bool) -> Storage:
        """Read the file as `Table` does, and name the data "Boston Housing" in reports."""
        storage = super().load(streamed)
        return replace(storage, provenance=replace(storage.provenance, name="Boston Housing"))


def _find_file() -> Path:
    """Return the table's path: beside this module in a wheel, or in a clone's `data/` folder."""
    in_wheel = Path(__file__).with_name(FILE_NAME)
    in_clone = Path(__file__).parents[2] / "data" / FILE_NAME
    return in_wheel if in_wheel.exists() else in_clone
