"""Sparse matrices and tensors go wherever arrays go, and give what the dense arrays give."""

import copy

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from torch.utils.data import DataLoader

import lit_linreg
from lit_linreg.engine.linalg.conversion import as_matrix
from lit_linreg.errors import InputError
from lit_linreg.sklearn import LitRegressor
from lit_linreg.training.quiet import bare_trainer, quiet

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")

WIDE = 6000
# A duality gap of 1e-13 bounds the error of these weights and predictions by about this much.
CERTIFIED = 1e-5


def sparse_data(rows, width, entries=8):
    rng = np.random.default_rng(0)
    places = (np.arange(rows).repeat(entries), rng.integers(width, size=rows * entries))
    x = sp.csr_array((rng.normal(size=rows * entries), places), shape=(rows, width))
    return x, x @ rng.normal(size=width) + 3 + 0.1 * rng.normal(size=rows)


def direct_ridge(x, y, alpha):
    """Return the weights and the bias of ridge regression, by its dual form in NumPy."""
    dense = x.toarray()
    centred = dense - dense.mean(0)
    weight = centred.T @ np.linalg.solve(centred @ centred.T + alpha * np.eye(len(y)), y - y.mean())
    return weight, y.mean() - dense.mean(0) @ weight


def untidy(x):
    """Return x with each entry split in two, unsorted columns, explicit zeros and int64 indices."""
    rows = np.split(np.arange(x.nnz), x.indptr[1:-1])
    columns = np.concatenate([[*x.indices[row][::-1], 0, *x.indices[row]] for row in rows])
    values = np.concatenate([[*x.data[row][::-1] / 2, 0, *x.data[row] / 2] for row in rows])
    starts = 2 * x.indptr.astype(np.int64) + np.arange(len(rows) + 1)
    return sp.csr_array((values, columns.astype(np.int64), starts), shape=x.shape)


FORMS = {
    **{name: getattr(sp, f"{name}_array") for name in ("csr", "csc", "coo", "lil", "dok", "bsr")},
    "matrix": sp.csr_matrix,
    "untidy": untidy,
    "torch coo": lambda x: torch.tensor(x.toarray()).to_sparse(),
    "torch csr": lambda x: torch.tensor(x.toarray()).to_sparse_csr(),
    "torch csc": lambda x: torch.tensor(x.toarray()).to_sparse_csc(),
    "torch bsr": lambda x: torch.tensor(x.toarray()).to_sparse_bsr((2, 2)),
    "torch hybrid": lambda x: torch.tensor(x.toarray()).to_sparse(1),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_solves_as_the_dense_array_does(form):
    x, y = sparse_data(60, 12, entries=3)
    sparse = lit_linreg.solve(FORMS[form](x), y)
    assert torch.equal(sparse.weight, lit_linreg.solve(x.toarray(), y).weight)


def test_the_users_matrix_is_shared_if_tidy_and_never_changed():
    x, _ = sparse_data(20, 12)
    assert np.shares_memory(as_matrix(x, "x").values().numpy(), x.data)
    given = untidy(x)
    before = given.indices.copy()
    assert as_matrix(given, "x").to_dense().numpy() == pytest.approx(x.toarray())
    assert np.array_equal(given.indices, before)


@pytest.mark.parametrize("options", [{"solver": "sgd"}, {"lasso": 0.01}, {"folds": 3}])
def test_a_narrow_fit_is_that_of_the_dense_array(options):
    x, y = sparse_data(200, 12, entries=3)
    options = {"sample_weight": np.arange(200) % 4, "test_fraction": 0.2, **options}
    sparse = lit_linreg.fit(x, sp.csr_array(y[:, None]), **options)
    assert torch.equal(sparse.weight, lit_linreg.fit(x.toarray(), y, **options).weight)


@pytest.mark.parametrize("function", [lit_linreg.solve, lit_linreg.fit])
def test_wide_ridge_agrees_with_a_direct_solve(function):
    x, y = sparse_data(150, WIDE)
    weight, bias = direct_ridge(x, y, alpha=2.0)
    fitted = function(untidy(x), y, ridge=2.0)
    assert fitted.weight[0].numpy() == pytest.approx(weight, abs=CERTIFIED)
    assert float(fitted.bias) == pytest.approx(bias, abs=CERTIFIED)


@pytest.mark.parametrize("function", [lit_linreg.solve, lit_linreg.fit])
@pytest.mark.parametrize("width", [12, WIDE])
def test_a_bad_value_is_named_unless_its_row_has_no_weight(function, width):
    x, y = sparse_data(40, width)
    x = x.tolil()
    x[3, 2] = np.nan
    x[17, 9] = np.inf
    with pytest.raises(InputError, match=r"x\[17, 9\] is inf"):
        function(x, y, sample_weight=np.arange(40) != 3, ridge=1.0)


@pytest.mark.parametrize("function", [lit_linreg.solve, lit_linreg.fit])
def test_what_cannot_be_fitted_is_refused(function):
    x, y = sparse_data(40, WIDE)
    with pytest.raises(InputError, match=r"6,000 terms.*ridge"):
        function(x, y)
    with pytest.raises(InputError, match="at most 10,000,000"):
        function(sp.csr_array((40, 2**40)), y, ridge=1.0)
    with pytest.raises(InputError, match="real numbers, not complex"):
        function(x * 1j, y, ridge=1.0)
    x.indices[5] = WIDE
    with pytest.raises(InputError, match="not a well-formed sparse matrix"):
        function(x, y, ridge=1.0)


@pytest.mark.parametrize("width", [12, WIDE])
def test_a_model_takes_sparse_rows(width):
    x, y = sparse_data(50, width)
    model = lit_linreg.fit(x, y, ridge=1.0)
    weight, bias = direct_ridge(x, y, alpha=1.0)
    expected = pytest.approx(x @ weight + bias, abs=CERTIFIED)
    for form in ("csc", "untidy", "torch coo", "torch csr"):
        assert model(FORMS[form](x)).detach().numpy()[:, 0] == expected
        assert model.predict(FORMS[form](x))["predicted_y"].to_numpy() == expected
    assert model.predict(x.toarray())["predicted_y"].to_numpy() == expected
    assert len(model.predict(x[:0])) == 0
    with quiet():
        trainer = bare_trainer(accelerator="cpu")
        data = copy.deepcopy(lit_linreg.Arrays(x, y))
        assert torch.cat(trainer.predict(model, data)).numpy()[:, 0] == expected
        data.all_rows = True
        (scores,) = trainer.test(model, data, verbose=False)
    assert scores["test/mse"] == pytest.approx(np.mean((x @ weight + bias - y) ** 2), rel=1e-5)
    with pytest.raises(InputError, match=f"rows of {width} terms"):
        model.predict(x[:, 1:])


@pytest.mark.parametrize(("width", "solver"), [(12, "sgd"), (WIDE, "analytic"), (WIDE, "sgd")])
def test_a_users_loader_may_yield_sparse_batches(width, solver):
    x, y = sparse_data(64, width)

    def collate(rows):
        return FORMS["torch coo"](x[rows]), torch.tensor(y[rows])

    loader = DataLoader(range(64), batch_size=32, collate_fn=collate)
    model = lit_linreg.LinearRegression(solver, ridge=3.0)
    with quiet():
        trainer = bare_trainer(accelerator="cpu", max_epochs=100)
        trainer.fit(model, loader)
        predicted = torch.cat(trainer.predict(model, loader))
    weight, bias = direct_ridge(x, y, alpha=3.0)
    assert predicted.numpy()[:, 0] == pytest.approx(x @ weight + bias, abs=1e-4)


def test_a_batch_hook_on_sparse_batches_is_refused():
    class Doubled(lit_linreg.LinearRegression):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch._replace(y=2 * batch.y)

    with quiet(), pytest.raises(InputError, match="on_after_batch_transfer on sparse"):
        bare_trainer().fit(Doubled(ridge=1.0), lit_linreg.Arrays(*sparse_data(40, WIDE)))


@pytest.mark.filterwarnings("ignore:.*the best ridge alpha")
@pytest.mark.parametrize("solver", ["analytic", "sgd"])
def test_the_estimator_takes_wide_rows_and_chooses_alpha(solver):
    x, y = sparse_data(100, WIDE)
    estimator = LitRegressor(solver, ridge="auto").fit(sp.lil_matrix(x), y)
    weight, bias = direct_ridge(x, y, alpha=estimator.ridge_)
    assert estimator.predict(x) == pytest.approx(x @ weight + bias, abs=CERTIFIED)
    assert np.isnan(estimator.coef_se_).all()
