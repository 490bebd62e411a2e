"""The fitted line of a model of one column, at several epochs and on the same axes."""

import warnings

import matplotlib
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from numpy.typing import NDArray

from lit_linreg.report.plots.axes import STYLE, dots, short
from lit_linreg.stats.findings import Findings
from lit_linreg.stats.scores import Array


def draw_frames(results: Findings, lines: dict[int, Array]) -> dict[int, NDArray[np.uint8]]:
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
