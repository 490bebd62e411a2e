"""Two patches that remove repeated work from the thousand or so commands that the tests run.

fixtures.py applies them in pytest's process, and warm_python/server.py in the processes that it
forks. A process that is started with `fresh=True` has neither.
"""

import copy

from lightning.pytorch.cli import LightningCLI

from lit_linreg.engine.report.plots import figures

# This environment variable tells the processes that a test starts to skip the figures too.
SKIP_FIGURES_VARIABLE = "TESTS_SKIP_FIGURES"


def skip_figures(patch):
    """Make runs draw no figures, which are two thirds of the time of a small fit.

    Runs still draw them in tests/report/ and in tests that are marked `figures`. Those include the
    pairwise cases of test_pairs.py and the awkward tables of cli/test_reference.py, so a plot that
    fails on some option or on degenerate data is caught. `patch` is `setattr` or
    `monkeypatch.setattr`.
    """
    patch(figures, "draw_figures", lambda *args, **kwargs: {})
    patch(figures, "draw_frames", lambda *args, **kwargs: {})


def reuse_parsers():
    """Build each command's argument parser once, and give every later run a copy of it.

    Building a parser from the signatures takes 45 ms, and copying an unused one takes 3 ms.
    """
    build = LightningCLI.setup_parser
    unused_parsers = {}

    def setup_parser(cli, add_subcommands, main_kwargs, subparser_kwargs):
        key = (type(cli), main_kwargs.get("prog"), cli.subclass_mode_model)
        if key not in unused_parsers:
            build(cli, add_subcommands, main_kwargs, subparser_kwargs)
            unused_parsers[key] = cli.parser
        cli.parser = copy.deepcopy(unused_parsers[key])

    LightningCLI.setup_parser = setup_parser
