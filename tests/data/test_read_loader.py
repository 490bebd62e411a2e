"""`Arrays.from_loader` reads a loader once, and fits its rows as `Arrays` would."""

import copy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.linear_model import RidgeClassifier
from torch.utils.data import DataLoader, TensorDataset

from examples import linear_probe
from lit_linreg import Arrays, InputError
from lit_linreg.engine.store import array_storage
from tests.support import analytic, close, finish, fitted, free_port, start, trainer

GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(103, 3, generator=GENERATOR)
Y = X @ torch.tensor([1.0, 2.0, 3.0]) + torch.randn(103, generator=GENERATOR)
WEIGHT = torch.rand(103, generator=GENERATOR)


def loader_of(*tensors, **options):
    return DataLoader(TensorDataset(*tensors), batch_size=20, **options)


def slopes(x, y, weight=None):
    """Return the weighted least-squares slopes, by NumPy."""
    root = np.ones(len(x)) if weight is None else weight.double().sqrt().numpy()
    design = np.column_stack([x.double(), np.ones(len(x))]) * root[:, None]
    return np.linalg.lstsq(design, y.double().numpy() * root)[0][None, :-1]


def test_the_network_runs_once_for_each_batch_and_without_gradients():
    mixing = torch.tensor([[1.0, 0], [0, 1], [1, 1]], requires_grad=True)
    outputs = []

    def transform(batch):
        outputs.append(batch["input"] @ mixing)
        return outputs[-1], batch["target"]

    samples = [{"input": x, "target": y} for x, y in zip(X, Y, strict=True)]
    data = Arrays.from_loader(DataLoader(samples, batch_size=20), transform, test_fraction=0)
    model = fitted(data)
    assert [output.requires_grad for output in outputs] == [False] * 6
    close(model.weight, slopes(torch.cat(outputs), Y), 1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_many_rows_are_held_once_and_give_the_steps_of_a_store(dtype, monkeypatch):
    monkeypatch.setattr(array_storage, "MAX_SMALL_ENTRIES", 0)
    data = Arrays.from_loader(loader_of(X.to(dtype), Y))
    assert torch.equal(fitted(data).weight, fitted(Arrays(X.to(dtype), Y)).weight)
    held = data.prepare().loaders["train"].tensors.numbers
    assert held.dtype == dtype
    assert held.data_ptr() == data._data.x.data_ptr()


def test_weights_and_a_loader_that_reuses_its_memory():
    def batches():
        parts = [torch.empty(1, 3), torch.empty(1), torch.empty(1)]
        for row in zip(X, Y, WEIGHT, strict=True):
            yield [part.copy_(value) for part, value in zip(parts, row, strict=True)]

    data = copy.deepcopy(Arrays.from_loader(batches(), test_fraction=0))
    close(analytic(data).analytic.weight, slopes(X, Y, WEIGHT))


@pytest.mark.parametrize("convert", [torch.Tensor.numpy, torch.Tensor.to_sparse])
def test_arrays_and_sparse_batches(convert):
    data = Arrays.from_loader(loader_of(X, Y), lambda batch: (convert(batch[0]), batch[1].tolist()))
    close(analytic(data).analytic.weight, analytic(Arrays(X, Y)).analytic.weight)


@pytest.mark.parametrize("are_words", [False, True])
def test_classes_are_those_of_scikit_learn(are_words, monkeypatch):
    monkeypatch.setattr(array_storage, "MAX_SMALL_ENTRIES", 0)
    labels = [f"class {code}" if are_words else code for code in X.argmax(1).tolist()]
    loader = DataLoader(list(zip(X, labels, strict=True)), batch_size=20)
    data = Arrays.from_loader(loader, classes=not are_words, test_fraction=0)
    expected = RidgeClassifier(2.0).fit(X.double(), labels)
    model = fitted(data, solver="analytic", ridge=2.0)
    close(2 * model.weight, expected.coef_)
    new = Arrays.from_loader([(X[:30].flip(1), labels[:30])], classes=not are_words)
    (scores,) = trainer().test(model, new, verbose=False)
    close(scores["test/accuracy"], expected.score(X[:30].flip(1).double(), labels[:30]))


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "gave no rows"),
        ([{"x": X}], "Batch 1 of the loader: it is a dict. Give from_loader a transform"),
        ([({"hidden": X}, Y)], "x must be a tensor or an array, not a dict"),
        ([(X[:, None], Y)], r"shape \(103, 1, 3\). Pool it"),
        ([(X, Y), (X, Y[:5])], r"Batch 2 .* x has 103 rows, but y has shape \(5,\)"),
        ([(X, Y), (X[:, :2], Y)], r"Batch 2 .*\(rows, 2\).* earlier batches .*\(rows, 3\)"),
        ([(X, Y), (X.half(), Y)], "in torch.float16, .* earlier batches .* in torch.float32"),
        ([(X, Y), (X, Y, WEIGHT)], "a weight, but the earlier batches .* no weight"),
        ([(X[:2], [Y[:2], Y[:2]])], "y is a list of tensors"),
        ([(X, np.ma.masked_greater(Y.numpy(), 1))], "y has masked values"),
        (TensorDataset(X, 2 * X), "Put the Dataset in a DataLoader"),
        (None, "takes a loader of batches"),
    ],
)
def test_bad_batches_are_refused(batches, message):
    with pytest.raises(InputError, match=message):
        Arrays.from_loader(batches)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"test_fracton": 0.1}, "no option test_fracton="),
        ({"test_fraction": 2}, "test_fraction.* less than 1"),
        ({"cluster": np.arange(103)}, "cluster= depends on the order"),
        ({"split": "ordered"}, "shuffle=False"),
    ],
)
def test_bad_options_are_refused_before_the_network_runs(options, message):
    with pytest.raises(InputError, match=message):
        Arrays.from_loader(loader_of(X, Y, shuffle=True), pytest.fail, **options)


def test_a_transform_must_give_the_targets_and_weights_come_once():
    with pytest.raises(InputError, match=r"transform must return \(x, y\).* not a Tensor"):
        Arrays.from_loader(loader_of(X, Y), lambda batch: batch[0])
    with pytest.raises(InputError, match="weights already"):
        Arrays.from_loader(loader_of(X, Y, WEIGHT), sample_weight=WEIGHT)


def test_arrays_are_not_taken_for_a_loader_and_its_transform():
    with pytest.raises(InputError, match=r"use Arrays\(x, y\)"):
        Arrays.from_loader(X, Y)


def test_the_example(capsys):
    with torch.random.fork_rng([]):
        linear_probe.main()
    out = capsys.readouterr().out
    assert "The network ran 12 times, for 12 batches." in out
    assert float(out.split("Test accuracy: ")[1].split("%")[0]) > 95


ON_TWO_RANKS = """
import os
import torch
from torch.utils.data import DistributedSampler
from lit_linreg import Arrays, InputError, LinearRegression
from tests.data.test_read_loader import X, Y, loader_of, slopes
from tests.process_group import process_group
from tests.support import close, trainer

def refusal(run, model, data):
    try:
        run(model, data)
    except InputError as error:
        return str(error)

def two_ranks():
    return trainer(devices=2, strategy="ddp")

with process_group():
    model = LinearRegression(solver="analytic")
    two_ranks().fit(model, Arrays.from_loader(loader_of(X, Y), test_fraction=0))
    close(model.weight, slopes(X, Y))
    torch.manual_seed(int(os.environ["RANK"]))  # The fit may have given both ranks one seed.
    for data in [
        Arrays.from_loader(loader_of(X, Y, shuffle=True)),
        Arrays.from_loader(loader_of(X, Y, sampler=DistributedSampler(X, shuffle=False))),
        Arrays.from_loader(loader_of(X, Y), lambda b: (torch.nn.Dropout()(b[0]), b[1])),
    ]:
        assert "shuffle=False" in refusal(two_ranks().fit, LinearRegression(), data)
        assert "eval()" in refusal(two_ranks().test, model, data)
    print("checked")
"""


@pytest.mark.slow
def test_two_ranks_must_read_the_same_rows(monkeypatch):
    Path("ranks.py").write_text(ON_TWO_RANKS)
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", str(free_port()))
    monkeypatch.setenv("WORLD_SIZE", "2")
    ranks = []
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        monkeypatch.setenv("LOCAL_RANK", rank)
        ranks.append(start("ranks.py", [sys.executable]))
    assert all("checked" in finish(process).out for process in ranks)


def test_row_numbers_are_not_taken_for_weights():
    with pytest.raises(InputError, match="look like row numbers"):
        Arrays.from_loader(DataLoader(TensorDataset(X, Y, torch.arange(103)), batch_size=10))
