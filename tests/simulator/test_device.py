"""Faults that show only on a device."""

import concurrent.futures
import contextvars
import re

import pytest
import torch
import torch.nn.functional as F

from checkpointing import CheckpointError, checkpoint, gradient_checkpointing, rematerialize, scan
from tests import simulator

pytestmark = pytest.mark.simulator

DEVICE = "sim"


def leaf(*shape, device=DEVICE):
    return (0.3 * torch.randn(shape)).to(device).requires_grad_()


def agrees(run, weight):
    gradients = []
    for block_size in (0, 4):
        torch.manual_seed(0)
        gradients.append(torch.autograd.grad(run(block_size).sum(), weight)[0].cpu())
    torch.testing.assert_close(*gradients)


def counted(run):
    run()
    simulator.take_counts()
    run()
    return simulator.take_counts()


@pytest.mark.parametrize("depth", [1, 10, 40, 200])
def test_captured_non_leaf_when_backward_runs_on_another_thread(depth):
    """As on any accelerator. Both threads are new, so both number their nodes from zero."""

    def train():
        w = leaf(4, device="cpu")
        with concurrent.futures.ThreadPoolExecutor(1) as device_thread:
            for _ in range(8):
                context = w
                for _ in range(depth):
                    context = context.tanh()
                body = lambda h: 0.9 * torch.sin(h * context + 1).tanh()
                loss = gradient_checkpointing(torch.ones(4), body, 64).sum()
                (actual,) = device_thread.submit(torch.autograd.grad, loss, context).result()
                plain = gradient_checkpointing(torch.ones(4), body, 64, 0).sum()
                torch.testing.assert_close(actual, torch.autograd.grad(plain, context)[0])

    with concurrent.futures.ThreadPoolExecutor(1) as main_thread:
        main_thread.submit(train).result()


def test_expanded_constant():
    axis, w = torch.linspace(0, 1, 8).to(DEVICE), leaf(8, 8)
    x, y = torch.meshgrid(axis, axis, indexing="ij")
    body = lambda u: torch.sin(u * w + x * y)
    agrees(lambda size: gradient_checkpointing(torch.zeros(8, 8, device=DEVICE), body, 20, size), w)


def test_context_variable():
    scale, w = contextvars.ContextVar("scale", default=1.0), leaf(4)
    scale.set(0.5)
    body = lambda h: torch.sin(h * scale.get() + w)
    agrees(lambda size: gradient_checkpointing(torch.ones(4, device=DEVICE), body, 12, size), w)


def test_dropout_on_two_devices_in_one_backward():
    base = leaf(64, 64, device="cpu")

    def run(size):
        total = 0
        for device in ("sim:0", "sim:1"):
            moved = base.to(device)
            body = lambda h, w=moved: F.dropout(torch.tanh(0.3 * h @ w), 0.1) + 0.1
            end = gradient_checkpointing(torch.ones(64, 64, device=device), body, 64, size)
            total = total + end.mean().cpu()
        return total

    for _ in range(5):
        agrees(run, base)


def test_budget_holds_with_a_mask_in_the_state():
    w = leaf(512)
    init = torch.ones(16, 512, device=DEVICE), torch.ones(512, 512, dtype=torch.bool, device=DEVICE)

    def run(budget):
        step = lambda s, _: ((torch.tanh(s[0] + w), s[1]), None)
        torch.autograd.grad(scan(step, init, length=24, memory_budget=budget)[0][0].sum(), w)

    with pytest.raises(CheckpointError) as refusal:
        run(1)
    least = int(re.search(r"would do is (\d+)", str(refusal.value))[1])
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated()
    run(least)
    assert torch.accelerator.max_memory_allocated() - before <= least


@pytest.mark.parametrize(("tensors", "width"), [(1, 65536), (60, 3000)])
def test_verification_launches_few_kernels(tensors, width):
    """At most 20 a block of 16 steps, however many tensors the state has and however large."""
    w = torch.ones((), device=DEVICE, requires_grad=True)

    def run(verify):
        init = [torch.ones(width, device=DEVICE) for _ in range(tensors)]
        step = lambda s, _: ([t * w for t in s], s[0] * 2)
        end, ys = scan(step, init, length=128, block_size=16, verify=verify)
        (sum(t.sum() for t in end) + ys.sum()).backward()

    extra = counted(lambda: run(True)).of("kernel") - counted(lambda: run(False)).of("kernel")
    assert extra <= 20 * 8


def test_an_unchanged_state_tensor_crosses_the_bus_at_most_once_each_way():
    w, table = leaf(1024), torch.ones(300_000, device=DEVICE)
    init, body = (torch.ones(1024, device=DEVICE), table), lambda s: (torch.sin(s[0] * w), s[1])
    run = lambda: gradient_checkpointing(init, body, 160)[0].sum().backward()
    assert counted(run).of("bytes") < 2.5 * table.nbytes


def test_regions_share_one_synchronisation():
    w = leaf(1024)

    def run():
        h = leaf(1024)
        simulator.take_counts()
        for _ in range(12):
            h = checkpoint(lambda h: torch.sin(h * w))(h)
        h.sum().backward()

    assert counted(run).of("sync") <= 1


def test_constants_cost_no_kernels():
    def run(count):
        cell = torch.nn.Linear(4, 4, device=DEVICE)
        for index in range(count):
            cell.register_buffer(f"table{index}", torch.empty(8, device=DEVICE))
        return lambda: gradient_checkpointing(cell.bias * 1, cell, 64).sum().backward()

    assert counted(run(30)).of("kernel") == counted(run(0)).of("kernel")


def test_a_state_that_is_loaded_again_and_again_stays_on_the_device():
    h = leaf(1 << 14)
    run = lambda: (
        gradient_checkpointing(h, torch.sin, 100, checkpoints=8, verify=False).sum().backward()
    )
    assert counted(run).of("bytes") == 80 * h.nbytes  # It is 169 without the cache.


def test_the_disk_does_not_wait_for_each_tensor():
    def waits(tensors):
        init, body = [leaf(64) for _ in range(tensors)], lambda s: [t.sin() for t in s]
        run = lambda: gradient_checkpointing(init, body, 64, offload="disk")[0].sum().backward()
        return counted(run).of("sync")

    assert waits(20) == waits(1)


@pytest.mark.parametrize("budget", [None, 5 << 20])
def test_rematerialize_never_waits_in_the_forward_pass_and_holds_its_budget(budget):
    h = w = leaf(256, 128)
    simulator.warm_up(w.dtype)
    simulator.take_counts()
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated()
    with rematerialize(memory_budget=budget, offload=None if budget else "cpu"):
        for _ in range(200):
            h = F.dropout(torch.sin(h + w), 0.1)
    assert simulator.take_counts().of("sync") == 0
    h.sum().backward()
    assert simulator.take_counts().of("sync") == 1
    assert torch.accelerator.max_memory_allocated() - before <= (5 << 20) + 4 * w.nbytes


def test_dropout_inside_a_cudnn_layer_is_refused(monkeypatch):
    monkeypatch.setattr("checkpointing._restore.modules.runs_on_cudnn", lambda module: True)
    lstm = torch.nn.LSTM(4, 4, 2, dropout=0.1)
    with pytest.raises(CheckpointError, match=r"cudnn\.flags"):
        gradient_checkpointing(torch.ones(3, 4), lambda h: lstm(h)[0], 4)


@pytest.mark.parametrize(
    ("wait", "offload"),
    [("side stream", "cpu"), ("default stream", "cpu"), ("synchronize", "disk")],
)
def test_the_simulator_finds_a_missing_wait(wait, offload):
    h = leaf(64)
    loop = lambda: gradient_checkpointing(h, torch.sin, 20, 4, offload=offload).sum().backward()
    assert not counted(loop).of("race")
    with simulator.ignoring(wait):
        try:
            loop()
            poisoned = bool(h.grad.isnan().any())
        except CheckpointError:
            poisoned = True
    assert simulator.take_counts().of("race") or poisoned


@pytest.mark.parametrize("operator", [torch.Tensor.copy_, torch.mul])
def test_simulator_does_not_deadlock_with_the_gil(operator):
    """One thread runs operators without the GIL, while another holds it and records events."""
    target, source = torch.ones(4, device=DEVICE), torch.tensor(1.0)
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        results = thread.submit(lambda: all(operator(target, source).numel() for _ in range(200)))
        while not results.done():
            torch.accelerator.current_stream().record_event()
    assert results.result()
    assert target.tolist() == [1.0] * 4
