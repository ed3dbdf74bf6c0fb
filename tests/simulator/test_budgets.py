"""`rematerialize`'s budget on an accelerator, which may also send saved tensors to the host."""

import contextlib
import gc
import warnings

import pytest
import torch
import torch.nn.functional as F

from checkpointing import rematerialize
from checkpointing._tape.offloading import Parked
from tests import simulator

pytestmark = pytest.mark.simulator

MIB = 1 << 20


class Run:
    """One step of a stack of wide layers, whose products are dear for their size."""

    def __init__(self, region, layers=24):
        torch.manual_seed(0)
        w = (torch.randn(1024, 1024, dtype=torch.float32) / 32).to("sim").requires_grad_()
        h = torch.randn(64, 1024, dtype=torch.float32).to("sim").requires_grad_()
        w, start = w.detach(), h
        simulator.warm_up(h.dtype)
        gc.collect()  # An earlier run's garbage would lower the peak if it were freed meanwhile.
        simulator.take_counts()
        torch.accelerator.reset_peak_memory_stats()
        before = torch.accelerator.memory_allocated()
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            with region as self.report:
                for _ in range(layers):
                    h = h + F.gelu(h @ w).sin() / 4
                loss = h.sum()
            del h
            self.forward = simulator.take_counts()
            (gradient,) = torch.autograd.grad(loss, start)
        self.backward = simulator.take_counts()
        self.peak = torch.accelerator.max_memory_allocated() - before
        self.gradient = gradient.cpu()


@pytest.fixture
def plain():
    return Run(contextlib.nullcontext())


def checked(plain, **options):
    run = Run(rematerialize(**options))
    torch.testing.assert_close(run.gradient, plain.gradient)
    assert run.forward.of("race") == run.backward.of("race") == run.forward.of("sync") == 0
    return run


@pytest.mark.parametrize("share", [0.4, 0.3])
def test_offloading_spares_products_and_moves_each_byte_once_each_way(plain, share):
    budget = int(share * plain.peak)
    on, off = (checked(plain, memory_budget=budget, offload=where) for where in ("cpu", None))
    assert max(on.peak, off.peak) <= 1.02 * budget
    assert off.report.offloaded_bytes == 0 == off.backward["bytes:to device"]
    assert on.backward["kernel:mm"] < off.backward["kernel:mm"]
    sent = on.forward["bytes:to host"] - off.forward["bytes:to host"]
    assert 0 < on.report.offloaded_bytes <= on.backward["bytes:to device"] <= 1.02 * sent


def test_nothing_is_sent_while_the_budget_has_room(plain):
    run = checked(plain, memory_budget=2 * plain.peak)
    assert run.report.offloaded_bytes == run.report.recomputed == 0


def test_no_more_is_sent_than_the_bus_has_time_for(plain):
    run = checked(plain, memory_budget=int(0.3 * plain.peak))
    assert run.report.offloaded_bytes <= 20 * run.report._usage.counts.cost


def test_an_offloaded_tensor_is_on_its_way_before_backward_asks_for_it(plain, monkeypatch):
    was_fetched, get = [], Parked.get
    note = lambda parked: (was_fetched.append(not parked.is_wanted), get(parked))[1]
    monkeypatch.setattr(Parked, "get", note)
    checked(plain, memory_budget=int(0.4 * plain.peak))
    assert sum(was_fetched) > 0.7 * len(was_fetched) > 2


@pytest.mark.parametrize("wait", ["side stream", "default stream"])
def test_the_simulator_would_notice_a_missing_wait(plain, wait):
    with simulator.ignoring(wait):
        run = Run(rematerialize(memory_budget=int(0.4 * plain.peak), verify=False))
    assert run.forward.of("race") + run.backward.of("race") > 0


def test_auto_is_what_is_free_less_a_margin(plain, monkeypatch):
    free = plain.peak // 2
    monkeypatch.setattr(torch.accelerator, "get_memory_info", lambda device: (free, 1 << 40))
    assert 0.7 * free < checked(plain, memory_budget="auto").peak < 0.9 * free


def test_auto_is_no_budget_on_a_device_that_does_not_tell(plain):
    assert checked(plain, memory_budget="auto").peak == checked(plain).peak < plain.peak / 3
