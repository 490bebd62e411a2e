"""The right answer to each case, found with NumPy, SciPy and scikit-learn."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from sklearn.linear_model import Lasso, QuantileRegressor, Ridge

from tests.pairs.choices import NPZ
from tests.pairs.commands import LAGS, QUANTILE, vectors

# ---- The rows


def with_lags(case, frame):
    """Return the table with each row's earlier `c`, without the rows that need one and lack it."""
    frame = frame.assign(earlier_c=frame.groupby("firm").c.shift())
    return frame.dropna(subset="earlier_c") if case["time"] and case["formula"] else frame


def terms(case, frame, train):
    """Return the design matrix of `frame` without a constant, under lit-linreg's names.

    A cross has a term for each combination in the training rows, `train`.
    """
    columns = _formula_terms(case, frame)
    if case["features"] == "crosses":
        cells = _cross_cells(frame)
        columns |= {cell: cells == cell for cell in _cross_cells(train)}
    if case["instruments"]:
        columns["e"] = frame.e
    x = pd.DataFrame(columns).astype(float)
    if "spark" in case["features"] or case["features"] in NPZ:
        entries = pd.DataFrame(vectors(case, frame), index=frame.index)
        x = x.join(entries.rename(columns="s[{}]".format))
    if case["features"] in NPZ:
        x.columns = [f"x{place}" for place in range(x.shape[1])]
    return x


def _formula_terms(case, frame):
    columns = {"a": frame.a}
    if case["formula"] == "products":
        columns |= {"log(b)": np.log(frame.b), "a:log(b)": frame.a * np.log(frame.b)}
    elif case["formula"] == "functions":
        columns |= {f"a:firm[{firm}]": frame.a * (frame.firm == firm) for firm in (1, 2)}
        levels = (0, 1, 2) if case["penalty"] else (1, 2)  # A penalty leaves no reference level.
        columns |= {f"k[{level}]": frame.k == level for level in levels}
        columns["asinh(b)"] = np.arcsinh(frame.b)
        columns["ifelse(u>0,u,0)"] = frame.u.clip(lower=0)
        columns["is.na(m)"] = frame.m.isna()
    else:
        columns["b"] = frame.b
    if case["time"] and case["formula"] == "products":
        return columns | {"diff(c)": frame.c - frame.earlier_c}
    if case["time"] and case["formula"] == "functions":
        return columns | {"lag(c)": frame.earlier_c}
    return columns | {"c": frame.c}


def _cross_cells(frame):
    cells = zip(frame.shop, frame.week, frame.buyer, strict=True)
    return pd.Series(["shop[{}]:week[{}]:buyer[{}]".format(*cell) for cell in cells], frame.index)


def targets(case, frame):
    """Return the targets, shaped (rows, targets). Classes become their indicators."""
    if case["target"] == "grade":
        return pd.get_dummies(frame.grade).to_numpy(float)
    return frame[case["target"].split(",")].to_numpy()


def sample_weights(case, frame):
    """Return the sample weight of each row."""
    return frame.eval(case["weights"]).to_numpy() if case["weights"] else np.ones(len(frame))


def constants(case, frame):
    """Return a dummy for each absorbed effect, or else the one column of ones."""
    if not case["absorb"]:
        return np.ones((len(frame), 1))
    levels = frame.town if case["absorb"] == "town" else 2 * frame.town + (frame.side == "east")
    return np.eye(4 if case["absorb"] == "town" else 8)[levels]


# ---- The fit


@dataclass(frozen=True)
class Training:
    """The training rows of a case, as arrays.

    Attributes:
        frame: The rows of the table.
        x: The terms.
        regressors: The terms, with an instrumented one replaced by its first stage's fitted values.
        constants: The result of `constants`.
        y: The targets.
        weight: The sample weights.
    """

    frame: pd.DataFrame
    x: np.ndarray
    regressors: np.ndarray
    constants: np.ndarray
    y: np.ndarray
    weight: np.ndarray

    @classmethod
    def of(cls, case, frame, x):
        """Return the training rows `frame`, whose terms are the DataFrame `x`."""
        weight = sample_weights(case, frame)
        dummies = constants(case, frame)
        regressors = x
        if case["instruments"]:
            exogenous = np.column_stack([dummies, x.drop(columns="e"), frame.u, frame.v])
            regressors = x.assign(e=exogenous @ least_squares(exogenous, x[["e"]], weight))
        y = targets(case, frame)
        return cls(frame, x.to_numpy(), regressors.to_numpy(), dummies, y, weight)

    def effects(self, values):
        """Return the weighted mean of each column of `values`, for each of the `constants`."""
        return least_squares(self.constants, values, self.weight)

    def demeaned(self, values):
        """Return `values` less their `effects`."""
        return values - self.constants @ self.effects(values)


def least_squares(x, y, weight):
    """Return the coefficients of weighted least squares, with a column for each target."""
    root = np.sqrt(weight)[:, None]
    return np.linalg.lstsq(root * x, root * y, rcond=None)[0]


def slopes(case, rows, alphas):
    """Return the weights, shaped (targets, terms), given the penalty's alpha for each target."""
    x = rows.demeaned(rows.regressors)
    y = rows.demeaned(rows.y)
    by_target = zip(y.T, alphas, strict=True)
    return np.array([_slopes(case, x, column, rows.weight, alpha) for column, alpha in by_target])


def _slopes(case, x, y, weight, alpha):
    if case["loss"] == "huber":
        return _huber(np.column_stack([np.ones(len(x)), x]), y, weight)
    if case["loss"] == "quantile":
        return QuantileRegressor(quantile=QUANTILE, alpha=0).fit(x, y, weight).coef_
    if case["penalty"] == "lasso":
        return Lasso(alpha, tol=1e-14, max_iter=10**6).fit(x, y, weight).coef_
    return Ridge(alpha).fit(x, y, weight).coef_


def _huber(x, y, weight):
    """Return the slopes of Huber regression with a fitted scale, found by SciPy's L-BFGS-B."""

    def objective(parameters):
        *coefficients, scale = parameters
        z = (y - x @ coefficients) / scale
        psi = z.clip(-1.35, 1.35)
        gradient = np.r_[-2 * (weight * psi) @ x, weight @ (1 - psi**2)]
        return scale * weight @ (1 + psi * (2 * z - psi)), gradient

    first = np.r_[np.linalg.lstsq(x, y, rcond=None)[0], 1]
    bounds = [(None, None)] * x.shape[1] + [(1e-3, None)]
    return minimize(objective, first, jac=True, bounds=bounds, tol=1e-15).x[1:-1]


# ---- Standard errors


def is_clustered(case):
    """Return whether a case's standard errors use its clusters, which a named kind ignores."""
    return case["errors"] == "auto" and bool(case["clusters"])


def covariance(case, rows, residual):
    """Return the covariance of [constants, terms] in least squares, given a target's residuals."""
    root = np.sqrt(rows.weight)
    x = root[:, None] * np.column_stack([rows.constants, rows.regressors])
    residual = root * residual
    count, parameters = x.shape
    if case["errors"] in ("auto", "classical") and not is_clustered(case):
        return np.linalg.inv(x.T @ x) * (residual @ residual) / (count - parameters)
    influence = np.linalg.pinv(x) * residual
    return influence @ _kernel(case, rows.frame, x) @ influence.T


def _kernel(case, frame, x):
    """Return how much a sandwich counts the product of each two rows, with its correction."""
    count, parameters = x.shape
    leverage = np.diag(x @ np.linalg.pinv(x))

    def same(column):
        return np.equal.outer(frame[column].to_numpy(), frame[column].to_numpy())

    if is_clustered(case):
        columns = case["clusters"].split(",")
        groups = frame[columns].nunique().min()
        correction = groups / (groups - 1) * (count - 1) / (count - parameters)
        return correction * np.any([same(column) for column in columns], axis=0)
    if case["errors"] == "hac":
        distance = abs(np.subtract.outer(frame.day.to_numpy(), frame.day.to_numpy()))
        bartlett = (1 - distance / (LAGS + 1)).clip(min=0)
        return count / (count - parameters) * bartlett * same("firm")
    by_row = {
        "hc0": 1,
        "hc1": count / (count - parameters),
        "hc2": 1 / (1 - leverage),
        "hc3": 1 / (1 - leverage) ** 2,
    }
    return np.eye(count) * by_row[case["errors"]]


def degrees_of_freedom(case, rows):
    """Return the degrees of freedom of a t test."""
    if is_clustered(case):
        return rows.frame[case["clusters"].split(",")].nunique().min() - 1
    return len(rows.x) - rows.x.shape[1] - rows.constants.shape[1]
