"""`LitRegressor`: the same solvers as a scikit-learn estimator. It needs the `sklearn` extra."""

import warnings
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from lit_linreg.api.solve import SolvedArrays, solve_arrays
from lit_linreg.engine.solvers.losses import LossName
from lit_linreg.engine.solvers.objective import Objective, Standardize, Strength
from lit_linreg.engine.solvers.problem import Fit
from lit_linreg.engine.stats.inference.covariance import covariance
from lit_linreg.engine.stats.inference.estimators import UndefinedError
from lit_linreg.engine.stats.inference.kinds import KINDS, KindName, find_kind
from lit_linreg.engine.store.matrices import Matrices
from lit_linreg.errors import InputError, alternatives, python_errors, warn_of

# SGD's tolerance for least squares and ridge. It is tighter than the model's default, because
# scikit-learn's users compare predictions to 1e-7.
SGD_TOLERANCE = 1e-9
# scikit-learn can check the values of these formats, and converts any other to the first.
SPARSE_FORMATS = ("csr", "csc", "coo")


class LitRegressor(MultiOutputMixin, RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """Least squares, ridge, lasso, Huber or quantile regression. It writes and prints nothing.

    Args:
        solver: `analytic`, or `sgd` to train with Lightning.
        ridge: The `alpha` of scikit-learn's `Ridge`, or `auto` to choose one for each target. Past
            5,000 features it is needed, and `auto` chooses one for all the targets.
        fit_intercept: Whether to fit an intercept.
        standardize_penalty: Whether to penalise standardised coefficients, so that the features'
            units do not matter. `auto` does so if there is a lasso.
        standard_errors: `classical`, `hc0` to `hc3`, or `cluster` with `fit(..., cluster=ids)`.
            Under the `huber` and `quantile` losses, the first two both give sandwich errors.
        max_epochs: The most epochs that SGD may train for.
        lasso: The strength of the lasso penalty (glmnet's lambda), or `auto` to choose one for each
            target by five-fold cross-validation.
        loss: `mse`, `huber` or `quantile`.
        quantile: The quantile to fit under the `quantile` loss.

    Attributes:
        coef_: The weights: (features,), or (targets, features) for a 2-D y. The features in
            `aliased_` have the weight 0.
        intercept_: The intercept: a number, or (targets,) for a 2-D y.
        coef_se_: The standard errors of the analytic solution's weights, NaN where undefined.
        intercept_se_: The standard error of its intercept, NaN where undefined.
        ridge_: The ridge alpha that was used for each target.
        lasso_: The lasso alpha that was used for each target.
        scale_: The fitted scale of Huber's loss, or None under the other losses.
        aliased_: The indices of the constant and collinear features.
    """

    def __init__(
        self,
        solver: str = "analytic",
        ridge: Strength = 0.0,
        fit_intercept: bool = True,
        standardize_penalty: Standardize = "auto",
        standard_errors: str = "classical",
        max_epochs: int = 100,
        lasso: Strength = 0.0,
        loss: LossName = "mse",
        quantile: float = 0.5,
    ) -> None:
        self.solver = solver
        self.ridge = ridge
        self.fit_intercept = fit_intercept
        self.standardize_penalty = standardize_penalty
        self.standard_errors = standard_errors
        self.max_epochs = max_epochs
        self.lasso = lasso
        self.loss = loss
        self.quantile = quantile

    @python_errors()
    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        cluster: ArrayLike | None = None,
    ) -> Self:
        """Fit `y`, which is (rows,) or (rows, targets), on the features `X`, and return self.

        `X` may be sparse. `sample_weight` gives each row a weight. `cluster` gives each row a group
        id, and goes with `standard_errors="cluster"`.
        """
        if self.solver not in ("analytic", "sgd"):
            raise InputError(f"solver must be 'analytic' or 'sgd', not {self.solver!r}.")
        kind = self._checked_kind(has_clusters=cluster is not None)
        objective = Objective(
            bias=self.fit_intercept,
            ridge=self.ridge,
            lasso=self.lasso,
            standardize_penalty=self.standardize_penalty,
            loss=self.loss,
            quantile=self.quantile,
        )
        x, targets = validate_data(
            self, X, y, accept_sparse=SPARSE_FORMATS, multi_output=True, y_numeric=True
        )
        if sample_weight is not None:
            sample_weight = _check_sample_weight(sample_weight, x, dtype=np.float64)
        data = Matrices.of(x, targets, sample_weight, cluster, allows_wide=objective.allows_wide)

        solved = solve_arrays(data, objective)
        warn_of(solved.notes, stacklevel=3)
        problem = solved.problem
        analytic = solved.analytic
        if self.solver == "analytic":
            fit = analytic.fit
        elif self.lasso == "auto":
            fit = self._train_each_target(data, objective, problem.lasso.tolist())
        elif data.schema.is_wide:  # The model would hold out other rows to choose an alpha.
            fit = self._train(data, replace(objective, ridge=float(problem.ridge[0])))
        else:
            fit = self._train(data, objective)
        errors = _standard_errors(data, solved, kind)

        def shaped_like_y(by_target: torch.Tensor) -> Any:
            return by_target.numpy()[0] if targets.ndim == 1 else by_target.numpy()

        self.coef_ = shaped_like_y(fit.weight)
        self.intercept_ = shaped_like_y(fit.bias)
        self.coef_se_ = shaped_like_y(errors[:, 1:])
        self.intercept_se_ = shaped_like_y(errors[:, 0])
        self.ridge_ = shaped_like_y(problem.ridge)
        self.lasso_ = shaped_like_y(problem.lasso)
        self.scale_ = None if analytic.scale is None else shaped_like_y(analytic.scale)
        self.aliased_ = np.flatnonzero(~problem.kept.numpy())
        return self

    def predict(self, X: ArrayLike) -> NDArray[np.float64]:
        """Return the predictions for `X`: (rows,), or (rows, targets) after a fit to a 2-D y."""
        check_is_fitted(self)
        x = validate_data(self, X, accept_sparse=SPARSE_FORMATS, reset=False)
        predicted: NDArray[np.float64] = x @ self.coef_.T + self.intercept_
        return predicted

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _checked_kind(self, has_clusters: bool) -> KindName:
        """Return the kind that `standard_errors` names, or refuse it if this fit cannot have it."""
        chosen = find_kind(self.standard_errors)
        if chosen in [name for name, kind in KINDS.items() if kind.needs_time]:
            raise InputError(
                f"standard_errors='{self.standard_errors}' needs each row's period, which "
                "LitRegressor is not given. Use lit_linreg.fit with a table and time=."
            )
        kinds = {name: kind for name, kind in KINDS.items() if not kind.needs_time}
        by_row = [name for name, kind in kinds.items() if not kind.needs_clusters]
        by_cluster = [name for name, kind in kinds.items() if kind.needs_clusters]
        allowed = by_cluster if has_clusters else by_row
        if chosen is None or chosen == "auto" or chosen not in allowed:
            raise InputError(
                f"standard_errors must be {alternatives(map(repr, by_row))} without clusters, and "
                f"{alternatives(map(repr, by_cluster))} with fit(..., cluster=ids). It is "
                f"{self.standard_errors!r}."
            )
        # The default, `classical`, is accepted with any loss, and then stands for the sandwich.
        is_default = chosen == "classical"
        needs_least_squares = KINDS[chosen].needs_least_squares and not is_default
        if needs_least_squares and self.loss != "mse":
            raise InputError(
                f"standard_errors='{self.standard_errors}' is for least squares, not for "
                f"{self.loss}."
            )
        return chosen

    def _train_each_target(self, data: Matrices, objective: Objective, alphas: list[float]) -> Fit:
        """Train each target by itself with its own lasso alpha, and join the fits.

        Given `lasso="auto"`, the model would choose the alphas again, and with other folds.
        """
        fits = [
            self._train(replace(data, y=data.y[:, [target]]), replace(objective, lasso=alpha))
            for target, alpha in enumerate(alphas)
        ]
        values_at_centre = torch.cat([fit.value_at_centre for fit in fits])
        weights = torch.cat([fit.weight for fit in fits])
        return Fit.about(fits[0].centre, values_at_centre, weights)

    def _train(self, data: Matrices, objective: Objective) -> Fit:
        """Return the weights that SGD reaches on the CPU, and warn if it has not converged.

        torch's random state is left as it was.
        """
        # These modules import Lightning, which is slow to import and is needed only here.
        from lit_linreg.data.arrays import Arrays
        from lit_linreg.model import LinearRegression
        from lit_linreg.training.quiet import bare_trainer, quiet

        options = vars(objective).copy()
        if objective.make_loss().is_quadratic and not self.lasso:
            options["tolerance"] = SGD_TOLERANCE
        model = LinearRegression(**options)
        with quiet(), torch.random.fork_rng([]):
            trainer = bare_trainer(accelerator="cpu", devices=1, max_epochs=self.max_epochs)
            trainer.fit(model, Arrays(data.x, data.y, data.weight, test_fraction=0))
        if model.record.unconverged:
            warnings.warn(
                "SGD has not converged. Increase max_epochs.", ConvergenceWarning, stacklevel=4
            )
        return model.current_fit()


def _standard_errors(data: Matrices, solved: SolvedArrays, kind: KindName) -> torch.Tensor:
    """Return the standard errors of [bias, weight] for each target, or NaN if undefined."""
    try:
        return covariance(
            solved.problem, data.rows(), solved.analytic, kind, cluster_counts=[data.cluster_count]
        ).errors
    except UndefinedError:
        fit = solved.analytic.fit
        return torch.column_stack([fit.bias, fit.weight]) * torch.nan
