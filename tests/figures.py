"""Leaves the figures out of a test's runs, because drawing them is two thirds of a small fit.

Runs draw their figures only in tests/report/ and in tests that are marked `figures`. The marked
tests include the pairwise cases of test_pairs.py and the awkward tables of cli/test_reference.py,
so a plot that fails on some option or on degenerate data is still caught.
"""

from lit_linreg.engine.report.plots import figures

# This environment variable tells the processes that a test starts to leave the figures out too.
SKIP_VARIABLE = "TESTS_SKIP_FIGURES"


def skip_drawing(patch):
    """Make runs draw no images. `patch` is `setattr` or `monkeypatch.setattr`."""
    patch(figures, "draw_figures", lambda *args, **kwargs: {})
    patch(figures, "draw_frames", lambda *args, **kwargs: {})
