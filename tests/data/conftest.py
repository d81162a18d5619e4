import pytest

from muon_optax.data.formats import compression
from tests.fake_hub import Hub


@pytest.fixture
def hub(tmp_path):
    """An empty stand-in Hub that this process's requests go to, for the length of one test."""
    with Hub(tmp_path / "hub").in_place() as hub:
        yield hub


@pytest.fixture
def small_requests(monkeypatch):
    """Makes a small file take many requests, as a large one does."""
    monkeypatch.setattr(compression, "FETCH_BYTES", 1024)
    monkeypatch.setattr(compression, "BLOCK_BYTES", 512)
