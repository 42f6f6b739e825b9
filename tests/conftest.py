import os

import pytest

if "PYTEST_XDIST_WORKER" in os.environ:
    # Each core has a worker, so further threads of PyTorch's or NumPy's would only spin.
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Starts with the longest files, PyTorch's, so that no worker is left alone with one."""
    items.sort(key=lambda item: item.path.parent.name != "pytorch")


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    """Captured graphs are cached apart from the user's."""
    monkeypatch.setenv("SPMD_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
