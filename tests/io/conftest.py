import pytest
from optreg.io import delimited


@pytest.fixture(params=["csv", "pandas"])
def each_parser(request, monkeypatch):
    """Small blocks go to the csv module and large ones to pandas, with the same result."""
    if request.param == "pandas":
        monkeypatch.setattr(delimited, "MIN_BULK_BYTES", 0)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_CHARACTERS", 3000)
    monkeypatch.setattr(delimited, "MIN_BLOCK_ROWS", 100)
    monkeypatch.setattr(delimited, "MIN_BULK_BYTES", 2000)
    monkeypatch.setattr(delimited, "MAX_FACTORIZED_LABELS", 2000)
