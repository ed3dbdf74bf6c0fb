"""Whole loops on an accelerator, against the plain loop there."""

import contextlib
import functools

import pytest
import torch

import checkpointing

from ..oracle import grads, matches, plain_loop, scan_matches, seeded
from ..storage.test_gpu import delay
from .models import WIDTH, Cell, Recurrent, gradients, sequence

pytestmark = pytest.mark.gpu

OFFLOADS = pytest.mark.parametrize("offload", ["cpu", "disk", None])


@pytest.fixture
def gpu():
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type == "mps":
        pytest.skip("needs an accelerator with memory of its own")
    return torch.empty(0, device=accelerator).device


def leaf(tensor, device):
    return tensor.detach().to(device).requires_grad_()


def rotation(size, device):
    return leaf(torch.linalg.qr(torch.randn(size, size))[0], device)


@OFFLOADS
@pytest.mark.parametrize("schedule", [{"block_size": 3}, {"checkpoints": 2}], ids=str)
def test_dropout(gpu, offload, schedule):
    def scenario(scan):
        model = Recurrent(scan).to(gpu)
        return grads(model(sequence(11).to(gpu)), *model.parameters()), torch.rand(3, device=gpu)

    scan_matches(scenario, offload=offload, **schedule)


def test_state_on_the_host_with_weights_and_dropout_on_the_device(gpu):
    def scenario(loop):
        cell, h = Cell(0.2).to(gpu), leaf(torch.randn(2, WIDTH), "cpu")
        end = loop(h, lambda h: cell(h.to(gpu), 0.5).cpu(), 8)
        return grads(end.sin().sum(), h, *cell.parameters()), torch.rand(3, device=gpu)

    matches(scenario)


def test_batch_norm_statistics(gpu):
    def scenario(scan):
        model = Recurrent(scan)
        model.head = torch.nn.BatchNorm1d(WIDTH, eps=0.1)
        return grads(model.to(gpu)(sequence().to(gpu)), *model.parameters()), model.state_dict()

    scan_matches(scenario, block_size=3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast(gpu, dtype):
    """Backward runs on the device's own thread, where autocast is off."""

    def scenario(scan):
        model = Recurrent(scan).to(gpu, torch.float32)
        # Uncached, the gradients of the casts are summed in single precision by both loops.
        with torch.autocast(gpu.type, dtype, cache_enabled=False):
            loss = model(sequence().to(gpu, torch.float32))
        loss.backward()
        return loss.detach(), gradients(model)

    scan_matches(scenario, 1e-3, block_size=3)


@pytest.mark.parametrize("order", [1, 2])
def test_a_body_that_takes_its_own_gradient(gpu, order):
    def scenario(loop):
        def descend(w):
            (slope,) = torch.autograd.grad((x @ w).sin().square().sum(), w, create_graph=True)
            return w - 0.02 * slope

        w, x = rotation(WIDTH, gpu), leaf(torch.randn(3, WIDTH), gpu)
        loss = loop(w, descend, 8).sin().sum()
        if order == 2:
            loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
        return grads(loss, w, x)

    matches(scenario)


@OFFLOADS
@pytest.mark.parametrize("backward_stream", ["same", "default"])
def test_a_stream_other_than_the_default(gpu, offload, backward_stream):
    def scenario(loop):
        def body(h):
            delay(gpu)
            return h @ w + 0.3 * h.tanh()

        h, w, stream = leaf(torch.randn(256, 256), gpu), rotation(256, gpu), torch.Stream(gpu)
        torch.accelerator.synchronize()
        with stream:
            loss = loop(h, body, 8).sin().sum()
        torch.accelerator.current_stream().wait_stream(stream)
        with stream if backward_stream == "same" else contextlib.nullcontext():
            loss.backward()
        torch.accelerator.synchronize()
        return loss.detach(), h.grad, w.grad

    matches(scenario, 1e-7, block_size=3, offload=offload)


@OFFLOADS
def test_a_transposed_state_keeps_its_strides(gpu, offload):
    def scenario(loop):
        def body(h):
            assert h.stride() == (1, WIDTH)
            return (h.t() @ w).t() + 0.3 * h.tanh()

        h, w = leaf(torch.randn(6, WIDTH), gpu), rotation(WIDTH, gpu)
        return grads(loop(h.t(), body, 8).sin().sum(), h, w)

    matches(scenario, block_size=3, offload=offload)


def test_a_budget_does_not_count_offloaded_states(gpu):
    steps, state = 200, torch.randn(512, 512, device=gpu)
    budget = 24 * state.nbytes

    def scenario(loop):
        def body(h):
            calls.append(None)
            return h + 0.01 * (h * w).sin()

        calls, w = [], leaf(torch.randn(512), gpu)
        before = torch.accelerator.memory_allocated(gpu)
        torch.accelerator.reset_peak_memory_stats(gpu)
        (grad,) = torch.autograd.grad(loop(state, body, steps).sum(), w)
        return grad, len(calls), torch.accelerator.max_memory_allocated(gpu) - before

    loop = functools.partial(checkpointing.gradient_checkpointing, memory_budget=budget)
    expected, _, _ = seeded(scenario, plain_loop)
    calls = {}
    for offload in ("cpu", None):
        grad, calls[offload], peak = seeded(scenario, functools.partial(loop, offload=offload))
        torch.testing.assert_close(grad, expected)
        assert peak <= budget
    # With room for any number of states, no step has to run a third time.
    assert calls["cpu"] <= 2 * steps < calls[None]
