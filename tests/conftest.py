import collections
import os

import pytest

from checkpointing._compile.compiled import kernels


@pytest.fixture
def compiled_graphs(monkeypatch):
    """Lists the graphs meant for Inductor. They run unfused unless CHECKPOINTING_INDUCTOR=1."""
    graphs, compile_graph = [], kernels.inductor_kernel

    def listing(graph, options):
        graphs.append(graph)
        real = os.environ.get("CHECKPOINTING_INDUCTOR")
        return compile_graph(graph, options) if real else graph.forward

    monkeypatch.setattr(kernels, "_cache", collections.OrderedDict())
    monkeypatch.setattr(kernels, "inductor_kernel", listing)
    return graphs
