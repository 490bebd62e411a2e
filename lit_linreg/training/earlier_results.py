"""The results of a run from an earlier release, whose checkpoint does not hold them.

They are read from the results.json beside the checkpoint. That file has no covariance, so the one
for tests is rebuilt from the `Uncertainty` that the checkpoint keeps for prediction intervals.
"""

from __future__ import annotations

import json
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from lit_linreg.engine.files import is_file, read_bytes
from lit_linreg.engine.locations import is_path
from lit_linreg.engine.report.folder import RESULTS
from lit_linreg.engine.report.frames import bias_and_weights, usable_errors
from lit_linreg.engine.report.results_fields import first_fault
from lit_linreg.engine.results import Results
from lit_linreg.engine.solvers.problem import Fit, Orthonormal
from lit_linreg.engine.stats.inference.combinations import Estimates
from lit_linreg.engine.stats.inference.covariance import Covariance
from lit_linreg.engine.stats.inference.infer import Uncertainty
from lit_linreg.engine.stats.plot_data import Traces
from lit_linreg.engine.stats.records import BIAS
from lit_linreg.errors import Note
from lit_linreg.training.checkpoint import checkpoint_file
from lit_linreg.training.stored_results import unpack_record

if TYPE_CHECKING:
    from lit_linreg.model import LinearRegression

# Two stored copies of a number count as the same if they differ by less than this fraction.
SAME = 1e-6
NOT_KEPT = "this run is from an earlier release, which did not keep its covariance"


def earlier_results(model: LinearRegression, source: Any) -> Results | None:
    """Return the results in the folder of the checkpoint that `model` was loaded from.

    This is None if `source` is a stream, or if the folder has no results.json, or a damaged one, or
    one about other weights. The model is whole without it.
    """
    if not is_path(source) or model.schema is None or model.schema.is_wide:
        return None
    try:
        file = checkpoint_file(source).with_name(RESULTS)
        if not is_file(file):
            return None
        return _from_json(json.loads(read_bytes(file)), model)
    except (OSError, ValueError, TypeError, AttributeError, RecursionError):
        return None  # The file is unreadable, or damaged in a field that `first_fault` skips.


def _from_json(stored: dict[str, Any], model: LinearRegression) -> Results | None:
    # A release that writes `llf` keeps the results in the checkpoint that they belong to.
    if first_fault(stored) is not None or "llf" in stored["analytic"]:
        return None
    results = unpack_record(Results, stored, schema=model.fitted_schema, traces=_traces(model))
    if not _describes(results, model):
        return None
    results = replace(results, estimates=_estimates(results, model.record.uncertainty))
    return replace(results, notes=[*results.notes, *_notes_on_what_it_lacks(results)])


def _traces(model: LinearRegression) -> Traces:
    """Return what the summary needs to choose the terms to show, as far as the checkpoint tells."""
    schema = model.fitted_schema
    support = model.record.support
    spread = np.ones(schema.width)
    if support is not None:  # The reach is a fixed multiple of the spread, which ranks alike.
        spread = support.reach.cpu().nan_to_num(posinf=0).numpy()
    return Traces.without_rows(
        schema,
        gaps=np.zeros(0),
        x_mean=np.full(schema.width, np.nan),
        x_spread=spread,
        is_weighted=schema.sample_weight is not None,
    )


def _describes(results: Results, model: LinearRegression) -> bool:
    """Return whether the results are about the model's terms, targets, epochs and weights."""
    schema = model.fitted_schema
    if results.terms != schema.terms or results.targets != list(schema.targets):
        return False
    if results.sgd is not None and results.sgd.epochs != model.epochs:
        return False
    fit = model.current_fit()
    saved = results.sgd or results.analytic
    coefficients = torch.column_stack([fit.bias, fit.weight]).numpy()
    tolerance = SAME**2 * np.abs(coefficients).max()
    return np.allclose(bias_and_weights(results, saved), coefficients, rtol=SAME, atol=tolerance)


def _estimates(results: Results, uncertainty: Uncertainty | None) -> Estimates:
    """Return the estimates, in which no combination may involve a term that is not identified."""
    undetermined = np.isin([BIAS, *results.terms], [*results.aliased, *results.unidentified])
    null = torch.eye(len(undetermined), dtype=torch.float64)[:, torch.from_numpy(undetermined)]
    if uncertainty is None:
        weight = torch.from_numpy(results.analytic.weight)
        bias = torch.from_numpy(results.analytic.bias)
        fit = Fit.about(torch.zeros_like(weight[0]), bias, weight)
        has_errors = results.analytic.standard_errors is not None
        reason = NOT_KEPT if has_errors else "the fit has no standard errors"
        return Estimates(fit, null, covariance=None, why_no_covariance=reason)
    fit = uncertainty.fit.to(torch.device("cpu"))
    if _is_substitute(results, uncertainty):
        return Estimates(fit, null, covariance=None, why_no_covariance=NOT_KEPT)
    return Estimates(fit, null, _covariance(results, uncertainty))


def _is_substitute(results: Results, uncertainty: Uncertainty) -> bool:
    """Return whether the stored root is not that of the covariance behind the standard errors.

    A sandwich that was too large was replaced by the classical covariance. The negative eigenvalues
    of a two-way one were clamped, which left columns of zeros.
    """
    is_two_way = uncertainty.clusters is not None and "," in (results.schema.cluster or "")
    if is_two_way and not uncertainty.root.any(1).all():
        return True
    of_root = replace(uncertainty, errors=None)
    stored = torch.column_stack([of_root.bias_se, of_root.weight_se]).cpu().numpy()
    reported = usable_errors(results)
    return bool((np.abs(stored - reported) > SAME * reported).any())


def _covariance(results: Results, uncertainty: Uncertainty) -> Covariance:
    fit = uncertainty.fit.to(torch.device("cpu"))
    root = uncertainty.root.cpu()
    kept = uncertainty.kept.cpu()
    residual_sd = uncertainty.residual_sd.cpu()
    errors = torch.from_numpy(usable_errors(results))
    basis = root[0]
    meat = None
    if uncertainty.kind != "classical":
        basis, meat = _basis_and_meat(root * uncertainty.scale.cpu()[:, None, None])
    # A robust error that the run withheld makes every combination with that term invalid.
    is_withheld = errors[residual_sd > 0].isnan().any(0) & kept
    return Covariance(
        kind=uncertainty.kind,
        fit=fit,
        coordinates=Orthonormal.with_basis(fit.centre, basis),
        estimated=kept,
        degrees_of_freedom=uncertainty.degrees_of_freedom,
        residual_sd=residual_sd,
        errors=errors,
        understated=is_withheld,
        rounding_floor=torch.zeros_like(residual_sd),
        meat=meat,
        clusters=uncertainty.clusters,
    )


def _basis_and_meat(root: Tensor) -> tuple[Tensor, Tensor]:
    """Split each target's root R (k, 1 + p, m), so that R R' = basis @ meat @ basis'.

    The orthonormal basis was not kept. This one only scales each coefficient, so the tests lose
    more digits on collinear terms, and take very collinear ones for a singular covariance.
    """
    lengths = root.norm(dim=2).amax(0)
    varies = lengths > 0
    scaled = root[:, varies] / lengths[varies, None]
    return lengths.diag()[:, varies], scaled @ scaled.mT


def _notes_on_what_it_lacks(results: Results) -> list[Note]:
    lacking = []
    is_plain = results.loss == "mse" and not results.ridge.any() and not results.lasso.any()
    if is_plain:
        lacking.append("the log-likelihood, AIC and BIC")
    if results.estimates.why_no_covariance == NOT_KEPT:
        lacking.append("the covariance that tests need")
    if not lacking:
        return []
    message = (
        f"This run is from an earlier release, and its files lack {', and '.join(lacking)}. Fit "
        "the model again to get complete results."
    )
    return [Note("earlier_release", message)]
