"""The figures. They draw samples of the rows, so their cost does not grow with the data."""

import warnings
from collections.abc import Callable

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from numpy.typing import NDArray

from lit_linreg.report.plots import model, residuals, rows
from lit_linreg.report.plots.axes import STYLE
from lit_linreg.stats.findings import Findings

Plot = Callable[[Axes, Findings], None]


def draw_figures(results: Findings) -> dict[str, NDArray[np.uint8]]:
    """RGB images by name. With several targets they show the first."""
    images = {}
    with matplotlib.rc_context(STYLE), warnings.catch_warnings(action="ignore"):  # missing glyphs
        for name, plot in _plots(results).items():
            figure = Figure((8, 4.8), dpi=100)
            canvas = FigureCanvasAgg(figure)
            plot(figure.add_axes((0.125, 0.12, 0.845, 0.78)), results)
            canvas.draw()
            images[name] = np.array(canvas.buffer_rgba())[..., :3]
    return images


def _plots(results: Findings) -> dict[str, Plot]:
    traces, influential = results.traces, results.analytic.influential
    descended = len(traces.gaps) > 1
    plots: dict[str, Plot] = {}
    if traces.curve is not None:
        plots["fit"] = rows.fit
    # A line through the rows means something only where they were held out as one stretch.
    if traces.held_out is not None and traces.held_out.row.min() > traces.train.row.max():
        plots["predictions"] = rows.by_row
        plots["predicted_vs_actual"] = rows.against_actual
    else:
        plots["predictions"] = rows.against_actual
    if descended:
        plots["gap"] = model.gap
    plots["coefficients"] = model.coefficients
    plots["residuals"] = residuals.against_fitted
    plots["qq"] = residuals.quantiles
    if influential and influential[0]:
        plots["influence"] = residuals.influence
    if traces.penalty is not None:
        plots["lasso_path" if results.lasso.any() else "ridge_path"] = model.penalty_path
    is_bowl = results.loss == "mse" and not results.lasso.any() and results.has_bias
    if descended and is_bowl and len(results.terms) == 1 and traces.x_spread[0] > 0:
        plots["loss_contours"] = model.loss_contours
    return plots
