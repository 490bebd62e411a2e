"""A scikit-learn estimator on the same code. It needs the `sklearn` extra."""

import warnings
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from lit_linreg.api.solve import problem_of
from lit_linreg.engine.solvers.objective import LossName, Objective, Standardize, Strength
from lit_linreg.engine.solvers.problem import Fit, Problem, ReferenceSolution
from lit_linreg.engine.solvers.solve import solve_reference
from lit_linreg.engine.stats.inference.covariance import Kind, UndefinedError, estimate_covariance
from lit_linreg.engine.stats.inference.m_estimators import robust_covariance
from lit_linreg.engine.stats.notes import problem_notes
from lit_linreg.engine.store.matrices import Matrices
from lit_linreg.errors import InputError, python_errors, python_notes, warn_of


class LitRegressor(MultiOutputMixin, RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """Least squares, ridge, the lasso, Huber or a quantile. It writes and prints nothing.

    Args:
        solver: `analytic`, or `sgd` to train with Lightning.
        ridge: The `alpha` of `Ridge`, or `auto` to pick one for each target.
        fit_intercept: Whether to fit a bias.
        standardize_penalty: Penalise standardised coefficients. `auto` does so with a lasso.
        standard_errors: `classical`, `hc1`, `hc3`, or `cluster` with `fit(..., cluster=ids)`.
            Under `huber` and `quantile` the first two both give a sandwich.
        max_epochs: Of SGD.
        lasso: glmnet's lambda, or `auto` to pick one for each target by five folds.
        loss: `mse`, `huber` or `quantile`.
        quantile: Which one, for that loss.

    Attributes:
        coef_: (features,), or (targets, features) for a 2-D y. An aliased feature has 0.
        intercept_: A number, or (targets,).
        coef_se_: The analytic solution's standard errors, NaN where they are undefined.
        intercept_se_: Likewise.
        ridge_: The alpha used, for each target.
        lasso_: Likewise.
        scale_: Huber's, under that loss.
        aliased_: The places of the constant and collinear features.
    """

    def __init__(
        self,
        solver: str = "analytic",
        ridge: Strength = 0.0,
        fit_intercept: bool = True,
        standardize_penalty: Standardize = "auto",
        standard_errors: Kind = "classical",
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
        if self.solver not in ("analytic", "sgd"):
            raise InputError(f"solver must be 'analytic' or 'sgd', not {self.solver!r}.")
        kinds = ("classical", "hc1", "hc3") if cluster is None else ("cluster",)
        if self.standard_errors not in kinds:
            raise InputError(
                "standard_errors must be 'classical', 'hc1' or 'hc3', or be 'cluster' and go with "
                f"fit(..., cluster=ids); it is {self.standard_errors!r}."
            )
        if self.standard_errors == "hc3" and self.loss != "mse":
            raise InputError(f"standard_errors='hc3' is for least squares, not for {self.loss}.")
        objective = Objective(
            bias=self.fit_intercept,
            ridge=self.ridge,
            lasso=self.lasso,
            standardize_penalty=self.standardize_penalty,
            loss=self.loss,
            quantile=self.quantile,
        )
        x, targets = validate_data(self, X, y, multi_output=True, y_numeric=True)
        if sample_weight is not None:
            sample_weight = _check_sample_weight(sample_weight, x, dtype=np.float64)
        data = Matrices.of(x, targets, sample_weight, cluster)
        problem = problem_of(data, objective)
        analytic = solve_reference(problem, data.rows())
        warn_of(python_notes(problem_notes(problem, analytic, data.schema)), stacklevel=3)
        fit = analytic.fit
        if self.solver == "sgd" and self.lasso == "auto":
            fit = self._descend_each(data, objective, problem.lasso.tolist())
        elif self.solver == "sgd":
            fit = self._descend(data, objective)

        def shaped(values: torch.Tensor) -> Any:
            return values.numpy()[0] if targets.ndim == 1 else values.numpy()

        self.coef_, self.intercept_ = shaped(fit.weight), shaped(fit.bias)
        errors = self._errors(problem, data, analytic)
        self.coef_se_, self.intercept_se_ = shaped(errors[:, 1:]), shaped(errors[:, 0])
        self.ridge_, self.lasso_ = shaped(problem.ridge), shaped(problem.lasso)
        self.scale_ = None if analytic.scale is None else shaped(analytic.scale)
        self.aliased_ = np.flatnonzero(~problem.kept.numpy())
        return self

    def predict(self, X: ArrayLike) -> NDArray[np.float64]:
        check_is_fitted(self)
        predicted: NDArray[np.float64] = validate_data(self, X, reset=False) @ self.coef_.T
        return predicted + self.intercept_  # type: ignore[no-any-return]

    def _errors(
        self, problem: Problem, data: Matrices, analytic: ReferenceSolution
    ) -> torch.Tensor:
        """Of [bias, weight], for each target."""
        rows, fit, kind = data.rows(), analytic.fit, self.standard_errors
        try:
            if self.loss != "mse":
                return robust_covariance(problem, rows, analytic, kind, [data.cluster_codes]).errors
            squares = [block.weighted((block.y - fit(block.x)).square()).sum(0) for block in rows]
            mse = torch.stack(squares).sum(0) / problem.moments.total_weight
            return estimate_covariance(problem, rows, fit, mse, kind, [data.cluster_codes]).errors
        except UndefinedError:
            return torch.column_stack([fit.bias, fit.weight]) * torch.nan

    def _descend_each(self, data: Matrices, objective: Objective, alphas: list[float]) -> Fit:
        """A Trainer would choose the alphas again, by other folds. So it is given each target's."""
        fits = [
            self._descend(replace(data, y=data.y[:, [target]]), replace(objective, lasso=alpha))
            for target, alpha in enumerate(alphas)
        ]
        values = torch.cat([fit.value_at_centre for fit in fits])
        return Fit.about(fits[0].centre, values, torch.cat([fit.weight for fit in fits]))

    def _descend(self, data: Matrices, objective: Objective) -> Fit:
        from lit_linreg.data.arrays import Arrays  # these import Lightning, which is slow
        from lit_linreg.model import LinearRegression
        from lit_linreg.training.quiet import bare_trainer, quiet

        options = vars(objective).copy()
        if self.loss == "mse" and not self.lasso:
            options["tolerance"] = 1e-9  # scikit-learn's users compare predictions to 1e-7
        model = LinearRegression(**options)
        with quiet(), torch.random.fork_rng([]):
            trainer = bare_trainer(accelerator="cpu", devices=1, max_epochs=self.max_epochs)
            trainer.fit(model, Arrays(data.x, data.y, data.weight, test_fraction=0))
        if model.record.unconverged:
            warnings.warn(
                "SGD has not converged: raise max_epochs.", ConvergenceWarning, stacklevel=4
            )
        return model.current_fit()
