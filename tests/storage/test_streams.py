"""Each wait is needed: a scenario that passes with it fails without it."""

import contextlib
import types

import pytest
import torch

from checkpointing._storage import open_tier, streams

from .cases import assert_copies, state
from .stand_in import StandIn


@contextlib.contextmanager
def without(accelerator, wait):
    accelerator.ignore = wait
    yield
    accelerator.ignore = None


def offload(accelerator, wait):
    tier = open_tier("cpu")
    with without(accelerator, wait):
        first, second = tier.put(state(1)), tier.put(state(2))
    assert_copies(first.get() + second.get(), state(1) + state(2))


def reload(accelerator, wait):
    tier = open_tier("cpu")
    held = tier.put(state(1))
    with without(accelerator, wait):
        held.prefetch()
        assert_copies(held.get(), state(1))


def drop_the_tier_mid_offload(accelerator, wait):
    with without(accelerator, wait):
        open_tier("cpu").put(state(1))
    assert accelerator.device_bytes() == 0


def drop_a_state_mid_reload(accelerator, wait):
    tier = open_tier("cpu")
    held = tier.put(state(1))
    tier.flush()
    held.prefetch()
    with without(accelerator, wait):
        del held
    assert accelerator.device_bytes() == 0


def write_to_disk(accelerator, wait):
    with contextlib.closing(open_tier("disk")) as tier, without(accelerator, wait):
        assert_copies(tier.put(state(1)).get(), state(1))


@pytest.mark.parametrize(
    ("scenario", "wait"),
    [
        (offload, "wait_stream"),
        (offload, "wait_event"),
        (reload, "wait_stream"),
        (reload, "wait_event"),
        (drop_the_tier_mid_offload, "wait_event"),
        (drop_a_state_mid_reload, "wait_event"),
        (write_to_disk, "synchronize"),
    ],
)
def test_removing_a_wait_fails(scenario, wait):
    with StandIn() as accelerator:
        scenario(accelerator, None)
    with pytest.raises(AssertionError, match=r"not equal|freed under"), StandIn() as accelerator:
        scenario(accelerator, wait)


def test_copies_are_queued_on_the_side_stream_and_the_callers_comes_back(monkeypatch):
    log = []
    side = types.SimpleNamespace(device="device", device_index=None)

    class Target:
        def copy_(self, source, non_blocking):
            log.append((source, non_blocking))
            raise KeyboardInterrupt

    monkeypatch.setattr(torch.accelerator, "current_stream", lambda device: "compute")
    monkeypatch.setattr(torch.accelerator, "set_stream", log.append)
    with pytest.raises(KeyboardInterrupt):
        streams.enqueue(side, [Target()], ["source"])
    assert log == [side, ("source", True), "compute"]


@pytest.mark.parametrize(("kind", "served"), [("cuda", True), ("xpu", True), ("mps", False)])
def test_any_accelerator_with_its_own_memory_is_served(monkeypatch, kind, served):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device(kind))
    assert streams.serves(torch.device(kind, 0)) == served
    assert not streams.serves(torch.device("meta"))
