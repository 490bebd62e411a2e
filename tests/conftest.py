"""Loads fixtures.py, whose settings and fixtures apply to every test, and s3_server.py."""


def pytest_configure(config):
    """Load the fixtures, except in pytest-xdist's controlling process.

    That process runs no tests, and its workers would have to wait while it imported torch.
    """
    if not config.getoption("numprocesses", default=None):
        config.pluginmanager.import_plugin("tests.fixtures")
        config.pluginmanager.import_plugin("tests.s3_server")
