import pytest

from fmtbench.dataset.converted import ConvertedDataset


@pytest.fixture(autouse=True)
def through_the_ring(monkeypatch):
    """Files that a test has just written are in memory, so a block shuffle would skip the ring."""
    monkeypatch.setattr(ConvertedDataset, "in_memory", lambda _: False)
