import pytest
import torch

from checkpointing._storage import streams
from checkpointing._storage.buffers import Pool

DEVICE = torch.device("cuda", 0)


def test_a_buffer_is_lent_to_one_user_at_a_time(stand_in):
    pool = Pool(1024)
    first, second = pool.lease(DEVICE, 100), pool.lease(DEVICE, 100)
    buffer = first.buffer
    assert second.buffer is not buffer
    del first
    assert pool.lease(torch.device("cuda", 1), 100).buffer is not buffer
    assert pool.lease(DEVICE, 128).buffer is buffer


def test_idle_memory_is_bounded(stand_in):
    pool = Pool(256)
    leases = [pool.lease(DEVICE, 128) for _ in range(10)]
    leases.clear()
    leases += [pool.lease(DEVICE, 128) for _ in range(10)]
    assert stand_in.pins == 18


def test_sizes_no_longer_used_make_room(stand_in):
    pool = Pool(256)
    for nbytes in (256, 128, 128, 128):
        pool.lease(DEVICE, nbytes)
    assert stand_in.pins == 2


def test_a_buffer_made_under_inference_mode_is_fit_for_training(stand_in):
    with torch.inference_mode():
        lease = Pool(256).lease(DEVICE, 8)
    assert not lease.buffer.is_inference()


def test_failing_to_pin_warns_and_goes_on(monkeypatch):
    def refuse(nbytes):
        raise RuntimeError("out of memory")

    monkeypatch.setattr(streams, "pinned", refuse)
    with pytest.warns(RuntimeWarning, match="Could not pin.*out of memory"):
        assert Pool(256).lease(DEVICE, 100).buffer.nbytes == 128
