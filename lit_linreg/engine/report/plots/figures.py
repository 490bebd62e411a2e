"""Choosing the plots that suit a fit, and rendering them as images.

The plots draw a sample of the rows, so their cost does not grow with the data. Rendering does not
use pyplot, so it needs no display and leaves the user's own figures alone.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from numpy.typing import NDArray

from lit_linreg.engine.array_types import Floats
from lit_linreg.engine.report.plots import predictions, solution
from lit_linreg.engine.report.plots.axes import STYLE, scatter, shorten
from lit_linreg.engine.solvers.losses import LOSSES

if TYPE_CHECKING:
    from lit_linreg.engine.results import Results

Plot = Callable[[Axes, "Results"], None]
RgbImage = NDArray[np.uint8]  # (height, width, 3)


def draw_figures(results: Results) -> dict[str, RgbImage]:
    """Draw every figure that suits a fit, and return the images by their names in figures/."""
    images = {}
    with _plot_style():
        for name, plot in _choose_plots(results).items():
            figure = Figure((8, 4.8), dpi=100)
            canvas = FigureCanvasAgg(figure)
            axes = figure.add_axes((0.125, 0.12, 0.845, 0.78))
            plot(axes, results)
            canvas.draw()
            images[name] = _pixels(canvas)
    return images


def draw_frames(results: Results, lines: dict[int, Floats]) -> dict[int, RgbImage]:
    """Draw an animation of SGD's fitted line for a model of one column, and return it by epoch.

    Args:
        results: The results of the fit, which supply the rows and the analytic line.
        lines: For each epoch to draw, SGD's predictions at the points `results.traces.curve.x`.
    """
    sample = results.traces.train
    curve = results.traces.curve
    assert curve is not None
    frames = {}
    with _plot_style():
        figure = Figure((5, 3.2), dpi=100)
        canvas = FigureCanvasAgg(figure)
        axes = figure.add_axes((0.16, 0.16, 0.8, 0.74))
        scatter(axes, sample.x, sample.y[:, 0], color="green")
        axes.set_ylim(axes.get_ylim())  # Freeze the view on the rows, wherever the lines go.
        axes.plot(curve.x, curve.analytic, color="0.6", lw=1)
        axes.set(xlabel=shorten(curve.column), ylabel=shorten(results.targets[0], 30))
        (line,) = axes.plot(curve.x, curve.model, "b--", animated=True)
        title = axes.text(0.5, 1.03, "", ha="center", transform=axes.transAxes, animated=True)
        # The background takes nearly all of the time, so it is drawn once and reused (blitting).
        canvas.draw()
        background = canvas.copy_from_bbox(figure.bbox)
        for epoch, predicted in lines.items():
            canvas.restore_region(background)
            line.set_ydata(predicted)
            moment = f"after epoch {epoch}" if epoch else "at the start"
            title.set_text(f"SGD {moment}, and the analytic fit in grey")
            axes.draw_artist(line)
            axes.draw_artist(title)
            frames[epoch] = _pixels(canvas)
    return frames


def _choose_plots(results: Results) -> dict[str, Plot]:
    traces = results.traces
    ran_sgd = len(traces.gaps) > 1
    plots: dict[str, Plot] = {}
    if traces.curve is not None:
        plots["fit"] = predictions.fitted_line
    # A line through the rows in their order makes sense only if they are the end of the table.
    if traces.held_out is not None and traces.held_out.row.min() > traces.train.row.max():
        plots["predictions"] = predictions.by_row
        plots["predicted_vs_actual"] = predictions.predicted_vs_actual
    else:
        plots["predictions"] = predictions.predicted_vs_actual
    if ran_sgd:
        plots["gap"] = solution.gap_by_epoch
    if results.terms:
        plots["coefficients"] = solution.coefficients
    plots["residuals"] = predictions.residuals_vs_fitted
    plots["qq"] = predictions.normal_qq
    influential = results.analytic.influential
    if influential and influential[0]:
        plots["influence"] = predictions.residuals_vs_leverage
    if traces.penalty is not None:
        plots["lasso_path" if results.lasso.any() else "ridge_path"] = solution.penalty_path
    is_quadratic = LOSSES[results.loss].is_quadratic and not results.lasso.any()
    has_two_parameters = results.has_bias and len(results.terms) == 1 and traces.x_spread[0] > 0
    if ran_sgd and is_quadratic and has_two_parameters:
        plots["loss_contours"] = solution.loss_contours
    return plots


@contextmanager
def _plot_style() -> Iterator[None]:
    """Apply `STYLE`, and silence matplotlib's warnings about characters that its font lacks."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings(action="ignore"):
        yield


def _pixels(canvas: FigureCanvasAgg) -> RgbImage:
    return np.array(canvas.buffer_rgba())[..., :3]
