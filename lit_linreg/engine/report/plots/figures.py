"""The figures. They draw samples of the rows, so their cost does not grow with the data.

The fitted line of a model of one column, at several epochs and on the same axes.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from numpy.typing import NDArray

from lit_linreg.engine.report.plots import model, rows
from lit_linreg.engine.report.plots.axes import STYLE, dots, short
from lit_linreg.engine.stats.metrics import Array

if TYPE_CHECKING:
    from lit_linreg.engine.results import Results

Plot = Callable[[Axes, "Results"], None]


def draw_figures(results: Results) -> dict[str, NDArray[np.uint8]]:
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


def _plots(results: Results) -> dict[str, Plot]:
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
    plots["residuals"] = rows.against_fitted
    plots["qq"] = rows.quantiles
    if influential and influential[0]:
        plots["influence"] = rows.influence
    if traces.penalty is not None:
        plots["lasso_path" if results.lasso.any() else "ridge_path"] = model.penalty_path
    is_bowl = results.loss == "mse" and not results.lasso.any() and results.has_bias
    if descended and is_bowl and len(results.terms) == 1 and traces.x_spread[0] > 0:
        plots["loss_contours"] = model.loss_contours
    return plots


def draw_frames(results: Results, lines: dict[int, Array]) -> dict[int, NDArray[np.uint8]]:
    """RGB images by epoch. `lines` has the predictions along the results' curve after each."""
    sample, curve = results.traces.train, results.traces.curve
    assert curve is not None
    frames = {}
    with matplotlib.rc_context(STYLE), warnings.catch_warnings(action="ignore"):  # missing glyphs
        canvas = FigureCanvasAgg(figure := Figure((5, 3.2), dpi=100))
        axes = figure.add_axes((0.16, 0.16, 0.8, 0.74))
        dots(axes, sample.x, sample.y[:, 0], "green")
        axes.set_ylim(axes.get_ylim())  # the rows set the view, and no line moves it
        axes.plot(curve.x, curve.analytic, color="0.6", lw=1)
        axes.set(xlabel=short(curve.column), ylabel=short(results.targets[0], 30))
        (line,) = axes.plot(curve.x, curve.model, "b--", animated=True)
        title = axes.text(0.5, 1.03, "", ha="center", transform=axes.transAxes, animated=True)
        canvas.draw()
        background = canvas.copy_from_bbox(figure.bbox)  # drawing it is nearly all of the cost
        for epoch, predictions in lines.items():
            canvas.restore_region(background)
            line.set_ydata(predictions)
            title.set_text(f"SGD after epoch {epoch}, and the analytic fit in grey")
            axes.draw_artist(line)
            axes.draw_artist(title)
            frames[epoch] = np.array(canvas.buffer_rgba())[..., :3]
    return frames
