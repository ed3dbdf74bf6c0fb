"""Races, on a real accelerator or on the simulator."""

import contextlib

import pytest
import torch

from checkpointing._storage import buffers, open_tier, streams

from .cases import assert_copies

pytestmark = pytest.mark.gpu

SIDE = 1024
STEPS = 8


@pytest.fixture
def gpu(gpu):
    if not streams.serves(gpu):
        pytest.skip("this accelerator shares the host's memory")
    return gpu


def delay(device):
    """Keep the current stream busy while the host runs ahead."""
    if device.type == "sim":  # The simulator finds a missing wait without a delay.
        return
    matrix = torch.zeros(4096, 4096, device=device)
    for _ in range(4):
        matrix = matrix @ matrix


def churn(device):
    """Overwrite whatever blocks of a state's size the allocator believes to be free."""
    return [torch.full((SIDE, SIDE), torch.nan, device=device) for _ in range(4)]


def transposed(device):
    return torch.arange(SIDE * SIDE, dtype=torch.float32, device=device).view(SIDE, SIDE).t()


@pytest.mark.parametrize("offload", ["cpu", "disk"])
@pytest.mark.parametrize("slow", ["compute", "copies"])
@pytest.mark.parametrize("default_stream", [True, False])
def test_states_survive_delays_churn_and_updates_in_place(gpu, offload, slow, default_stream):
    def disturb():
        with streams.side_stream(gpu) if slow == "copies" else contextlib.nullcontext():
            delay(gpu)
        churn(gpu)

    compute = contextlib.nullcontext() if default_stream else torch.Stream(gpu)
    with compute, contextlib.closing(open_tier(offload)) as tier:
        tensor, stack, restored = transposed(gpu), [], []
        for _ in range(STEPS):
            disturb()
            stack.append(tier.put([tensor.add_(1)]))
        tier.flush()
        while stack:
            # Read on the stream at once, and compare later: a comparison would synchronise.
            restored.append(stack.pop().get()[0].clone())
            disturb()
            if stack:
                stack[-1].prefetch()
            churn(gpu)
        assert_copies(restored, [transposed(gpu) + step for step in range(STEPS, 0, -1)])


def test_a_state_may_come_back_on_another_stream(gpu):
    tier = open_tier("cpu")
    delay(gpu)
    held = tier.put([transposed(gpu)])
    held.prefetch()
    with torch.Stream(gpu):
        assert_copies(held.get(), [transposed(gpu)])


def test_device_memory_does_not_grow_with_the_states(gpu):
    tier, tensor = open_tier("cpu"), transposed(gpu)
    before = torch.accelerator.memory_allocated(gpu)
    torch.accelerator.reset_peak_memory_stats(gpu)
    stack = [tier.put([tensor]) for _ in range(STEPS)]
    for held in stack:
        held.prefetch()
    assert torch.accelerator.max_memory_allocated(gpu) - before <= tier.in_flight * tensor.nbytes


def test_host_buffers_are_pinned(gpu):
    assert buffers.pool.lease(gpu, 1000).buffer.is_pinned()
