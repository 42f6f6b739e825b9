import pytest


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    """Captured graphs are cached apart from the user's."""
    monkeypatch.setenv("SPMD_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
