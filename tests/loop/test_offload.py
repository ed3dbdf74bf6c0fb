"""Whole loops whose states leave the device."""

import pytest
import torch

from checkpointing import CheckpointError, gradient_checkpointing
from tests.fixtures import no_cycle_collector
from tests.oracle import grads, leaf, matches, rotation
from tests.storage.stand_in import StandIn

__all__ = ["no_cycle_collector"]


def restless(loop):
    """Updates its state in place straight after it is stored, and runs backward twice."""
    w, h = rotation(), leaf(4, 4)
    body = lambda s: (s[0].add_(torch.sin(s[0].clone() @ w + torch.rand(4))), s[1].add_(1))
    out, count = loop((h.T * 1, torch.tensor(0)), body, 11)
    out.sum().backward(retain_graph=True)
    return grads(out.square().sum(), w, h), count


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("offload", [None, "cpu", "disk"])
def test_every_tier(schedule, offload):
    matches(restless, offload=offload, **schedule)


@pytest.mark.parametrize("offload", ["cpu", "disk"])
@pytest.mark.host
def test_accelerator_that_copies_as_late_as_it_may(schedule, offload):
    with StandIn() as accelerator:
        matches(restless, offload=offload, **schedule)
    assert accelerator.offloads and accelerator.reloads


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


@pytest.mark.parametrize("end", ["backward", "retain_graph", "create_graph", "drop"])
def test_files_last_no_longer_than_needed(tmp_path, end):
    h = leaf(4)
    out = gradient_checkpointing(h, torch.sin, 9, block_size=3, offload=tmp_path)
    assert files(tmp_path)
    if end == "drop":
        del out
    else:
        torch.autograd.grad(out.sum(), h, **({} if end == "backward" else {end: True}))
    assert not list(tmp_path.iterdir())


def test_loop_without_a_gradient_leaves_no_file(tmp_path):
    out = gradient_checkpointing(torch.ones(4), torch.sin, 9, block_size=3, offload=tmp_path)
    assert not out.requires_grad and not list(tmp_path.iterdir())


@pytest.mark.parametrize("harm", ["missing", "truncated", "overwritten"])
def test_damaged_file_is_named(tmp_path, harm):
    h = leaf(4)
    out = gradient_checkpointing(h, torch.sin, 9, block_size=3, offload=tmp_path, verify=False)
    for path in files(tmp_path):
        size = path.stat().st_size
        if harm == "missing":
            path.unlink()
        else:
            path.write_bytes(bytes(size if harm == "overwritten" else size // 2))
    with pytest.raises(CheckpointError, match=tmp_path.name):
        out.sum().backward()
    assert h.grad is None and not list(tmp_path.iterdir())
