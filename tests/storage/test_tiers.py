"""What every tier promises, on every device."""

import tempfile
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from checkpointing._storage import open_tier

from .cases import assert_copies, state, strided, thin


@pytest.fixture(params=[None, "cpu", "folder"])
def tier(request, device, tmp_path):
    tier = open_tier(tmp_path if request.param == "folder" else request.param)
    yield tier
    tier.close()


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("prefetch", [False, True])
def test_values_and_strides_survive(tier, device, prefetch):
    tensors = strided(device).values()
    held = tier.put(list(tensors))
    if prefetch:
        held.prefetch()
    assert_copies(held.get(), tensors)


def test_thin_slices_come_back_with_narrow_gaps(tier, device):
    tensors, strides = zip(*thin(device))
    copies = tier.put(tensors).get()
    assert all(map(torch.equal, copies, tensors))
    assert tuple(copy.stride() for copy in copies) == strides


def test_a_state_may_hold_nothing(tier, device):
    assert tier.put([]).get() == []
    empty = [torch.empty(0, 2, device=device)]
    assert_copies(tier.put(empty).get(), empty)


def test_updates_in_place_reach_neither_the_stored_state_nor_other_copies(tier, device):
    tensors = state(1, device)
    held = tier.put(tensors)
    tensors[0].zero_()
    held.prefetch()
    first, second = held.get(), held.get()
    first[0].zero_()
    assert_copies(second + held.get(), state(1, device) * 2)


def test_the_source_is_not_kept_alive(tier, device):
    tensors = state(1, device)
    storage = weakref.ref(tensors[0].untyped_storage())
    held = tier.put(tensors)
    del tensors
    assert storage() is None
    assert_copies(held.get(), state(1, device))


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_special_tensors_stay_where_they_are_and_order_is_kept(tier, device):
    special = [
        torch.eye(3).to_sparse(),
        torch.eye(3).to_sparse_csr(),
        torch.ones(2).as_subclass(Tagged),
        torch.empty(2, device="meta"),
    ]
    tensors = [*state(1, device), *special[:2], *state(2), *special[2:], *state(3, device)]
    copies = tier.put(tensors).get()
    assert not any(map(tier.offloads, special))
    assert list(map(type, copies)) == list(map(type, tensors))
    torch.testing.assert_close(copies, tensors)


def test_backward_may_run_on_another_thread(tier, device):
    stack = [tier.put(state(step, device)) for step in range(6)]
    tier.flush()

    def backward():
        while stack:
            tensors = stack.pop().get()
            if stack:
                stack[-1].prefetch()
            assert_copies(tensors, state(len(stack), device))

    with ThreadPoolExecutor(1) as thread:
        thread.submit(backward).result()


def test_training_may_follow_inference_mode(tier, device):
    with torch.inference_mode():
        tier.put(state(1, device)).get()
    tier.close()
    copies = tier.put(state(2, device)).get()
    assert_copies(copies, state(2, device))
    assert not copies[0].is_inference()


def test_a_closed_tier_can_be_used_again(tier, device):
    held = tier.put(state(1, device))
    held.prefetch()
    tier.close()
    tier.close()
    assert_copies(tier.put(state(2, device)).get(), state(2, device))


def test_what_leaves_the_cpu():
    tiers = map(open_tier, [None, "cpu", "disk"])
    assert [tier.offloads(torch.ones(1)) for tier in tiers] == [False, False, True]


def test_opening_starts_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    threads = set(threading.enumerate())
    tiers = [open_tier(offload) for offload in (None, "cpu", "disk", tmp_path / "new")]
    for tier in tiers:
        tier.put([])
        tier.flush()
    assert set(threading.enumerate()) <= threads
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("offload", "error"), [("gpu", ValueError), (True, TypeError)])
def test_a_bad_option_is_named(offload, error):
    with pytest.raises(error, match="offload"):
        open_tier(offload)
