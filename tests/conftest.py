"""Loads fixtures.py, which has the settings and fixtures that apply to every test."""


def pytest_configure(config):
    """Load the fixtures, except in pytest-xdist's controlling process.

    That process runs no tests, and its workers would have to wait while it imported torch.
    """
    if not config.getoption("numprocesses", default=None):
        config.pluginmanager.import_plugin("tests.fixtures")
