import warnings

import pytest
import torch

from checkpointing._compile.block import CompiledBlock
from checkpointing._compile.runner import Runner
from tests.fixtures import double_precision

__all__ = ["double_precision"]


@pytest.fixture
def no_fallback():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "compile=True")
        yield


@pytest.fixture(autouse=True)
def skip_attention_in_double_precision(request):
    if "[attention]" in request.node.name and torch.__version__ < "2.12":
        pytest.skip("torch 2.11 infers a wrong type for its log-sum-exp, so it runs unfused")


@pytest.fixture(autouse=True)
def kernels_must_run(monkeypatch, request):
    """Fails a test that asks for a compiled loop and gets none, unless it is marked `eager`."""
    asked, ran = [], []

    def spy(owner, name, calls):
        method = getattr(owner, name)

        def counted(*args, **kwargs):
            calls.append(None)
            return method(*args, **kwargs)

        monkeypatch.setattr(owner, name, counted)

    spy(CompiledBlock, "__init__", asked)
    spy(Runner, "run", ran)
    yield
    if asked and not request.node.get_closest_marker("eager"):
        assert ran, "no step ran as a compiled kernel"
