import itertools

import pytest

from jaxreplay._src.memory import host_table
from jaxreplay._src.memory import stores as storing


@pytest.fixture
def stores(tmp_path, monkeypatch):
    """Gives the argument `store` by name: a new folder each time, for "files"."""
    monkeypatch.setattr(storing, "WORTH_COMPRESSING", 0)  # The tests' leaves are small.
    numbers = itertools.count()
    return lambda name: tmp_path / f"store{next(numbers)}" if name == "files" else name


@pytest.fixture
def all_large(monkeypatch):
    """Host stores take the tiny leaves of the shared kinds too, all but the flags."""
    monkeypatch.setattr(host_table, "LARGE", 2)
