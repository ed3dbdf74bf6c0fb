import collections
import os

import pytest
import torch

from checkpointing._compile import kernels


@pytest.fixture
def compiled_graphs(monkeypatch):
    """Lists the graphs meant for Inductor. They run unfused unless CHECKPOINTING_INDUCTOR=1."""
    graphs, compile_graph = [], kernels.inductor_kernel

    def note_graph(graph, options):
        graphs.append(graph)
        real = os.environ.get("CHECKPOINTING_INDUCTOR")
        return compile_graph(graph, options) if real else graph.forward

    monkeypatch.setattr(kernels, "_cache", collections.OrderedDict())
    monkeypatch.setattr(kernels, "inductor_kernel", note_graph)
    return graphs


SCHEDULES = {
    "blocks": {"block_size": 3},
    "last block kept": {"block_size": 3, "checkpoint_last_iter": False},
    "binomial": {"checkpoints": 2},
    "all kept": {"memory_budget": "1GB"},
}


@pytest.fixture(params=SCHEDULES)
def schedule(request):
    return SCHEDULES[request.param]


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    """Makes each device present the default one."""
    if request.param == "gpu" and not torch.accelerator.is_available():
        pytest.skip("needs an accelerator")
    if request.param == "cpu":
        yield torch.device("cpu")
        return
    with torch.device(torch.accelerator.current_accelerator()) as chosen:
        yield chosen
