import collections
import contextlib
import gc
import os
import shutil
from pathlib import Path

import pytest
import torch

from checkpointing._compile import graphs, kernels, opaque, runner, stepper
from checkpointing._native import build
from checkpointing._torch.launches import Launch, Launches, View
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


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    """No test may depend on whether compiled steps happen to be slower than eager ones."""
    monkeypatch.setattr(runner, "warn_if_slower", lambda *_: None)


def as_one_launch(graph):
    """Lets the native loop run a graph unfused, unless it could not run Inductor's kernel."""
    inputs = [node.meta["val"] for node in graphs.inputs_of(graph)]
    outputs = [node.meta["val"] for node in graphs.outputs_of(graph)]
    is_opaque = any(node.target is opaque.OPERATOR for node in graph.graph.nodes)
    if is_opaque or not all(tensor.is_cpu for tensor in inputs + outputs):
        return None

    def launch(*tensors):
        for home, result in zip(tensors[len(inputs) :], graph.forward(*tensors[: len(inputs)])):
            home.copy_(result)

    views = [View(at, tuple(t.shape), t.stride()) for at, t in enumerate(inputs + outputs)]
    buffers = [
        torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta") for t in outputs
    ]
    return Launches([Launch(launch, tuple(views), {})], buffers, views[len(inputs) :])


@pytest.fixture
def compiled_graphs(monkeypatch):
    """Lists the graphs meant for Inductor. They run unfused unless CHECKPOINTING_INDUCTOR=1."""
    noted, compile_graph = [], stepper.inductor_kernel

    def note_graph(graph, *options):
        noted.append(graph)
        if os.environ.get("CHECKPOINTING_INDUCTOR"):
            return compile_graph(graph, *options)
        return graph.forward, as_one_launch(graph)

    monkeypatch.setattr(kernels, "_cache", collections.OrderedDict())
    monkeypatch.setattr(stepper, "inductor_kernel", note_graph)
    monkeypatch.setattr(stepper, "_FEWEST_NATIVE", 2)  # Most tests have short blocks.
    return noted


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
