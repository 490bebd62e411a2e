"""Fixtures for the tests of tables."""

import pytest

from lit_linreg.engine.tables.readers import csv


@pytest.fixture(params=[60, 2**22], ids=["small blocks", "one block"])
def any_blocks(request, monkeypatch):
    """Run a test with a CSV file read in small blocks, and again with it read in one.

    In small blocks, some of a column's chunks are plain numbers and others are not.
    """
    monkeypatch.setattr(csv, "BLOCK_BYTES", request.param)
