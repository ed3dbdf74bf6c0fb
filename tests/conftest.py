import collections
import contextlib
import gc
import os
import shutil
from pathlib import Path

import pytest
import torch

from checkpointing._compile import kernels
from checkpointing._native import build
from tests import simulator


def pytest_addoption(parser):
    parser.addoption("--twin", action="store_true", help="record with the Python recorder")
    parser.addoption("--simulator", action="store_true", help="run on the simulated accelerator")
    parser.addoption("--accelerator", action="store_true", help="run on the real accelerator")


def pytest_configure(config):
    if config.getoption("--twin"):
        os.environ["CHECKPOINTING_RECORDER"] = "python"
    elif not os.environ.get("CHECKPOINTING_RECORDER") and shutil.which("g++"):
        build.load()  # A build that fails must fail the tests, and not send them to the twin.
    if config.getoption("--simulator") and shutil.which("g++"):
        simulator.install()


# The tests in these places hold on any device, except those that are marked `host`.
ANYWHERE = ("contract", "loop", "derivatives", "fuzz", "tape", "restore", "tree", "region")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        place = item.path.relative_to(Path(__file__).parent).parts[0]
        is_placed = "device" in item.fixturenames or item.get_closest_marker("host")
        if place in ANYWHERE and not is_placed and "compiled_graphs" not in item.fixturenames:
            item.add_marker("anywhere")


@pytest.fixture(autouse=True)
def placed(request):
    """Runs the tests marked `anywhere` on the chosen accelerator. The simulator allows no race."""
    is_placed = request.node.get_closest_marker("anywhere")
    if not request.config.getoption("--simulator"):
        if request.node.get_closest_marker("simulator"):
            pytest.skip("needs --simulator")
        is_placed = is_placed and request.config.getoption("--accelerator")
        device = torch.accelerator.current_accelerator()
        with torch.device(device) if is_placed else contextlib.nullcontext():
            yield
        return
    if not shutil.which("g++"):
        pytest.skip("the simulator needs g++ to be built")
    simulator.take_counts()
    with torch.device("sim") if is_placed else contextlib.nullcontext():
        yield
    assert not simulator.take_counts().of("race")


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """PyTorch's compiler has millions of objects, which each collection would visit again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def distributions_validate():
    """The first `torch.compile` in a process turns validation off, for later tests too."""
    torch.distributions.Distribution.set_default_validate_args(True)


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
