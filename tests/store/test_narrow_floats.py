"""Features of 16 or 32 bits are stored at that width, and give the results of float64 ones."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from lightning import Callback

from lit_linreg import Arrays, LinearRegression, Table
from tests.support import analytic, close, fitted, trainer

ROWS = 203
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(ROWS, 3))
Y = X @ [1.0, 2.0, 3.0] + RANDOM.normal(size=ROWS)

pytestmark = pytest.mark.filterwarnings("ignore::lit_linreg.FitWarning")


class SeenTypes(Callback):
    def __init__(self):
        self.dtypes = set()

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.dtypes.add(batch.x.dtype)


def stored(data):
    """Return the features in the store of a DataModule."""
    return data.prepare().loaders["train"].tensors.numbers


def sgd_weight(data):
    """Return the weights after two epochs, in which every batch must be float64."""
    seen = SeenTypes()
    model = LinearRegression()
    trainer(seen, max_epochs=2).fit(model, data)
    assert seen.dtypes == {torch.float64}
    return model.weight


def write_table(x, form, **options):
    """Write `x` and `Y` to files of this form, and return their `Table`."""
    name = f"{x.dtype}.{'npy' if form == 'npy' else 'parquet'}"
    if form == "npy":
        np.save(name, x)
        np.save("y.npy", Y)
        return Table(name, "y.npy", **options)
    columns = {f"x{index}": column for index, column in enumerate(x.T)}
    if form == "lists":
        columns = {"x": pa.FixedSizeListArray.from_arrays(x.ravel(), x.shape[1])}
    pq.write_table(pa.table(columns | {"y": Y}), name)
    return Table(name, "y", **options)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_arrays_keep_their_width_and_every_bit_of_the_results(dtype):
    x = torch.from_numpy(X).to(dtype)
    narrow = Arrays(x, Y)
    wide = Arrays(x.double(), Y)
    assert stored(narrow).dtype == dtype
    assert stored(narrow).nbytes == X.size * dtype.itemsize
    assert torch.equal(sgd_weight(narrow), sgd_weight(wide))
    assert torch.equal(*(fitted(each, solver="analytic").weight for each in (narrow, wide)))


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("form", ["npy", "columns", "lists"])
def test_files_keep_their_width_and_every_bit_of_the_results(form, dtype):
    x = X.astype(dtype)
    narrow = write_table(x, form)
    assert stored(narrow).nbytes == x.nbytes
    assert torch.equal(sgd_weight(narrow), sgd_weight(write_table(x.astype(np.float64), form)))


def test_the_cache_keeps_the_width():
    options = {"memory_mb": 0.001, "cache_dir": "cache"}
    x = X.astype(np.float16)
    built = stored(write_table(x, "npy", **options))
    (file,) = Path("cache").glob("*/numbers.npy")
    assert np.load(file).nbytes == x.nbytes
    assert torch.equal(stored(Table("float16.npy", "y.npy", **options)), built)


def test_a_formula_is_computed_in_float64():
    frame = pd.DataFrame({"a": X[:, 0].astype(np.float16), "g": np.arange(ROWS) % 2, "y": Y})
    data = Table(frame.astype({"g": "category"}), formula="y ~ exp(a) + g", test_fraction=0)
    design = np.column_stack([np.exp(frame.a.astype(float)), frame.g, np.ones(ROWS)])
    close(analytic(data).analytic.weight[0], np.linalg.lstsq(design, Y)[0][:2])
    assert stored(data).dtype == torch.float16


def test_the_store_is_as_wide_as_the_widest_feature():
    frame = pd.DataFrame({"a": X[:, 0].astype(np.float16), "b": X[:, 1], "y": Y})
    assert stored(Table(frame, "y")).dtype == torch.float64
    assert stored(Table(frame.astype({"b": np.float32}), "y")).dtype == torch.float32


def test_a_mean_that_fills_a_gap_is_not_rounded():
    frame = pd.DataFrame({"a": np.float16([np.nan, 1, 1, 2]), "y": [1.0, 2, 3, 4]})
    values = stored(Table(frame, "y", missing="mean", test_fraction=0))
    close(values.flatten().sort().values, [1, 1, 4 / 3, 2], 1e-15)
