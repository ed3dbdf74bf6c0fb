"""`torch.compile` around a loop, and inside one."""

import pytest
import torch

from ..oracle import grads, leaf, matches, rotation, scan_matches
from .models import WIDTH, Cell, Recurrent, gradients, sequence


@pytest.fixture(autouse=True)
def fresh_dynamo():
    yield
    torch.compiler.reset()


def compiled(fn, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(fn, backend=backend)


def test_a_loop_inside_a_compiled_model():
    def scenario(scan):
        model = Recurrent(scan)
        fast, losses = compiled(model), []
        for steps in (4, 4, 5):
            losses.append(fast(sequence(steps)))
            losses[-1].backward()
        return losses, gradients(model)

    scan_matches(scenario, block_size=3)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_body(backend):
    def scenario(loop):
        h, w = leaf(2, WIDTH), rotation()
        step = lambda h: h @ w + 0.3 * torch.dropout(h.tanh(), 0.2, True)
        return grads(loop(h, compiled(step, backend), 8).sin().sum(), h, w), torch.rand(())

    matches(scenario)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_compiled_module_in_the_body(in_place):
    def scenario(scan):
        model = Recurrent(scan)
        model.head = torch.nn.BatchNorm1d(WIDTH, eps=0.1)
        torch.compiler.reset()
        if in_place:
            model.cell.compile(backend="aot_eager")
            model.head.compile(backend="aot_eager")
        else:
            model.cell, model.head = compiled(model.cell), compiled(model.head)
        return grads(model(sequence()), *model.parameters()), model.state_dict()

    scan_matches(scenario, block_size=3)


@pytest.mark.parametrize("capture", ["non_leaf", "with_its_source", "hooked"])
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_compiled_body_with_captures_that_need_proxies(capture, backend):
    def scenario(loop):
        cell, h, x, calls = Cell(0.2), leaf(2, WIDTH), leaf(2, WIDTH), []
        drive = x * cell.mix.bias if capture == "with_its_source" else x * 2
        if capture == "hooked":
            cell.mix.weight.register_hook(lambda grad: calls.append(grad) or 2 * grad)
        body = compiled(lambda h: cell(h, drive), backend)
        return grads(loop(h, body, 8).sin().sum(), h, x, *cell.parameters()), calls

    matches(scenario)


@pytest.mark.filterwarnings("error:.*global hooks")
@pytest.mark.parametrize("hooked", [False, True])
def test_a_compiled_body_is_not_compiled_again_for_each_loop(hooked):
    def scenario(loop):
        def counting(graph, _):
            graphs.append(graph)
            return graph

        cell, x, graphs, counts = Cell(), torch.randn(2, WIDTH), [], []
        if hooked:
            cell.mix.weight.register_hook(lambda grad: 2 * grad)
        fast = compiled(cell, counting)
        for _ in range(3):
            loop(x, lambda h: fast(h, x), 8).sum().backward()
            counts.append(len(graphs))
        assert 0 < counts[0] == counts[-1] <= 4
        return gradients(cell)

    matches(scenario)


def test_a_compiled_training_step_that_calls_backward():
    def scenario(loop):
        def train(h):
            loop(h, lambda h: torch.sin(h @ w), 20).sum().backward()

        w = rotation()
        torch.compile(train, backend="eager")(leaf(4))
        return w.grad

    matches(scenario)
