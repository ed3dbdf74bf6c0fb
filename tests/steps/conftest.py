import collections
import warnings

import pytest

from checkpointing._steps.compiled import kernels
from tests.contract.conftest import double_precision  # noqa: F401


@pytest.fixture
def compiled_graphs(monkeypatch):
    """Runs traced graphs as they are, which is quick, and lists those that Inductor would get."""
    graphs = []
    monkeypatch.setattr(kernels, "_cache", collections.OrderedDict())
    monkeypatch.setattr(kernels, "inductor_kernel", lambda g, _: graphs.append(g) or g.forward)
    return graphs


@pytest.fixture
def no_fallback():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "compile=True")
        yield
