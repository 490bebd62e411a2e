"""The figures. They draw samples of the rows, so their cost does not grow with the data."""

import warnings
from collections.abc import Callable
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator
from numpy.typing import NDArray
from scipy import special

from lit_linreg.errors import printable
from lit_linreg.stats.findings import Findings

MOST_LINE_POINTS = 150
MOST_TERMS = 25
STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a column named $x$ stays text
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titley": 1.02,  # a fixed place saves measuring every label
    "axes.formatter.limits": (-4, 7),
    "axes.formatter.useoffset": False,
}


def draw_figures(results: Findings) -> dict[str, NDArray[np.uint8]]:
    """RGB images by name. With several targets they show the first."""
    single, descended = len(results.terms) == 1, len(results.traces.gaps) > 1
    bowl = single and descended and results.has_bias and results.traces.x_spread[0] > 0
    wanted: dict[str, tuple[object, Callable[[Axes, Findings], None]]] = {
        "fit": (single, _fit),
        "predictions": (True, _predictions),
        "gap": (descended, _gap),
        "coefficients": (True, _coefficients),
        "residuals": (True, _residuals),
        "qq": (True, _quantiles),
        "ridge_path": (results.traces.ridge, _ridge_path),
        "loss_contours": (bowl, _loss_contours),
    }
    images = {}
    with matplotlib.rc_context(STYLE), warnings.catch_warnings(action="ignore"):  # missing glyphs
        for name, (applies, draw) in wanted.items():
            if applies:
                canvas = FigureCanvasAgg(figure := Figure((8, 4.8), dpi=100))
                draw(figure.add_axes((0.125, 0.12, 0.845, 0.78)), results)
                canvas.draw()
                images[name] = np.array(canvas.buffer_rgba())[..., :3]
    return images


def _short(text: str, most: int = 40) -> str:
    text = printable(text)
    return text if len(text) <= most else f"{text[: most // 2 - 1]}…{text[-most // 2 :]}"


def _label(axes: Axes, results: Findings, title: str, x: str, y: str) -> None:
    name = _short(results.data.replace("\\", "/").rsplit("/", 1)[-1], 30)
    target = f" ({_short(results.targets[0], 20)})" if len(results.targets) > 1 else ""
    axes.set(title=f"{name}: {title}{target}", xlabel=x, ylabel=y)


def _plain_log(axis: Axis) -> None:
    axis.set_major_formatter("{x:.0e}")
    axis.set_minor_locator(NullLocator())


def _dots(count: int) -> dict[str, Any]:
    return {
        "linestyle": "",
        "marker": "o",
        "markersize": 6 if count < 100 else 3,
        "alpha": 1 if count < 100 else 0.5,
    }


def _fit(axes: Axes, results: Findings) -> None:
    sample = results.traces.train
    ends = [sample.x.argmin(), sample.x.argmax()]
    axes.plot(sample.x, sample.y[:, 0], color="green", label="data", **_dots(len(sample.x)))
    if results.sgd is not None:
        axes.plot(sample.x[ends], sample.analytic[ends, 0], color="0.6", lw=1, label="analytic")
    solver = "SGD" if results.sgd else "analytic"
    axes.plot(sample.x[ends], sample.model[ends, 0], "b--", label=f"fitted line ({solver})")
    _label(
        axes, results, "Data and Fitted Line", _short(results.terms[0]), _short(results.targets[0])
    )
    axes.legend()


def _predictions(axes: Axes, results: Findings) -> None:
    sample = results.traces.held_out or results.traces.train
    rows, step = results.rows[sample.split], -(-len(sample.y) // MOST_LINE_POINTS)
    index = np.arange(0, len(sample.y), step) * rows / len(sample.y)
    marker = "." if len(index) < 30 else ""
    axes.plot(index, sample.y[::step, 0], "r-", marker=marker, lw=1.2, label="true value")
    axes.plot(index, sample.model[::step, 0], "b--", marker=marker, lw=1.2, label="prediction")
    shown = f"{len(index)} of {rows:,} " if len(index) < rows else ""
    x_label = f"sample index ({shown}{sample.split} rows)"
    _label(axes, results, "Prediction vs True Value", x_label, _short(results.targets[0]))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.margins(y=0.12)
    axes.legend(loc="upper right", ncols=2)


def _gap(axes: Axes, results: Findings) -> None:
    gaps = results.traces.gaps.clip(min=1e-32)
    axes.semilogy(gaps, "b.-" if len(gaps) < 60 else "b-", label="gap")
    axes.axhline(1e-10, color="0.5", linestyle=":", label="converged")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _plain_log(axes.yaxis)
    _label(
        axes,
        results,
        "SGD's Gap to the Analytic Solution",
        "epoch",
        "excess loss / loss of the mean",
    )
    axes.legend()


def _coefficients(axes: Axes, results: Findings) -> None:
    """Per standard deviation of each term, so that one axis serves them all."""
    fit, spread = results.analytic, results.traces.x_spread
    shown = np.sort(np.argsort(-np.abs(fit.weight[0] * spread), kind="stable")[:MOST_TERMS])
    places, spread = np.arange(len(shown)), spread[shown]
    label = "analytic"
    if fit.weight_lower is not None and fit.weight_upper is not None:
        axes.hlines(
            places, fit.weight_lower[0, shown] * spread, fit.weight_upper[0, shown] * spread, "k"
        )
        label = "analytic, 95% interval"
    axes.plot(fit.weight[0, shown] * spread, places, "ko", markersize=5, label=label)
    if results.sgd is not None:
        axes.plot(results.sgd.weight[0, shown] * spread, places, "rx", markersize=8, label="SGD")
    axes.axvline(0, color="0.7", lw=1, zorder=0)
    names = [_short(results.terms[term], 26) for term in shown]
    axes.set_yticks(places, names, fontsize=9)
    axes.set_ylim(len(shown) - 0.4, -0.6 - 0.12 * len(shown))  # with room for the legend
    left = min(0.3, 0.05 + 0.0095 * max(map(len, names)))
    axes.set_position((left, 0.12, 0.97 - left, 0.78))
    title = f"The {len(shown)} Largest " * (len(shown) < len(results.terms)) + "Coefficients"
    change = f"change in {_short(results.targets[0], 25)} per standard deviation of the term"
    _label(axes, results, title, change, "")
    axes.legend(loc="upper right", ncols=2)


def _scaled_residuals(results: Findings) -> NDArray[np.float64]:
    sample = results.traces.train
    residuals: NDArray[np.float64] = sample.y[:, 0] - sample.analytic[:, 0]
    residuals *= np.sqrt(sample.weight / sample.weight.mean())
    return residuals


def _residuals(axes: Axes, results: Findings) -> None:
    residuals = _scaled_residuals(results)
    axes.plot(results.traces.train.analytic[:, 0], residuals, **_dots(len(residuals)))
    axes.axhline(0, color="k", lw=1)
    _label(
        axes,
        results,
        "Residuals vs Fitted Values",
        f"fitted {_short(results.targets[0])} (training rows)",
        "residual",
    )


def _quantiles(axes: Axes, results: Findings) -> None:
    residuals = np.sort(_scaled_residuals(results))
    normal = special.ndtri((np.arange(len(residuals)) + 0.5) / len(residuals))
    axes.plot(normal, residuals / (residuals.std() or 1), **_dots(len(residuals)))
    axes.axline((0, 0), slope=1, color="k", lw=1)
    _label(axes, results, "Normal Q-Q Plot", "normal quantile", "standardised residual")


def _ridge_path(axes: Axes, results: Findings) -> None:
    path = results.traces.ridge
    assert path is not None
    weights = path.weights * results.traces.x_spread
    for rank, term in enumerate(np.argsort(-np.abs(weights).max(0))[:MOST_TERMS]):
        style: dict[str, Any] = {"color": "0.8", "lw": 0.8, "zorder": 1}
        if rank < 6:  # the space keeps a name that starts with _ in the legend
            style = {"label": f" {_short(results.terms[term], 20)}"}
        axes.semilogx(path.alphas, weights[:, term], **style)
    axes.axvline(
        results.ridge[0], color="k", linestyle="--", label=f"alpha = {results.ridge[0]:.3g}"
    )
    _label(axes, results, "Ridge Path", "alpha", "weight per standard deviation of the term")
    axes.set_position((0.11, 0.12, 0.77, 0.78))
    score = axes.twinx()
    score.plot(path.alphas, path.scores, "k:")
    score.set_ylabel(f"{path.criterion} (dotted)")
    score.set_ylim(0.9 * path.scores.min(), min(1.05 * path.scores.max(), 5 * path.scores.min()))
    score.spines["right"].set_visible(True)
    _plain_log(axes.xaxis)
    axes.legend(loc="lower right", fontsize=8)


def _loss_contours(axes: Axes, results: Findings) -> None:
    traces = results.traces
    best = np.array([results.analytic.weight[0, 0], results.analytic.bias[0]])
    reach = 1.25 * np.abs(traces.path - best).max(0)
    reach = np.where(reach > 0, reach, 1)
    weight, bias = np.meshgrid(*(np.linspace(-each, each, 200) for each in reach))
    excess = (traces.x_spread[0] ** 2 + traces.curvature) * weight**2
    excess += (traces.x_mean[0] * weight + bias) ** 2
    levels = excess.max() * np.logspace(-3.5, -0.2, 10)
    axes.contour(weight + best[0], bias + best[1], excess, levels, colors="0.7", linewidths=0.8)
    axes.plot(*traces.path.T, "b.-", lw=1, markersize=4, label="SGD, by epoch")
    axes.plot(*traces.path[0], "bs", label="start")
    axes.plot(*best, "r*", markersize=13, label="analytic")
    _label(
        axes, results, "SGD's Path over the Loss", f"weight of {_short(results.terms[0])}", "bias"
    )
    axes.legend()
