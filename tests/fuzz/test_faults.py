"""A failure at any call of the body leaves what the plain loop would, and nothing leaks."""

import contextlib
import gc
import itertools
import random
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from checkpointing import gradient_checkpointing, scan, surrogate_loss, while_loop
from tests.fixtures import no_cycle_collector
from tests.oracle import assert_same, leaf, plain_loop

__all__ = ["no_cycle_collector"]


class Job:
    """A loop whose body raises at one of its calls."""

    def __init__(self, error=None, at=None):
        torch.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        self.cell = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4))
        self.start, self.made = leaf(8, 4), weakref.WeakSet()
        self.error, self.at, self.calls = error, at, 0

    def __call__(self, h):
        h = torch.tanh(self.cell(h) + torch.rand(4) + random.random() + np.random.rand())
        self.made.add(h.untyped_storage())
        self.calls += 1
        if self.calls == self.at:
            raise self.error
        return h

    def world(self):
        return (
            [t.grad for t in (self.start, *self.cell.parameters())],
            [buffer.clone() for buffer in self.cell.buffers()],
            [torch.get_rng_state(), hash(random.getstate()[1]), np.random.get_state()[1:3]],
            [torch.is_grad_enabled(), torch.autograd.is_multithreading_enabled()],
        )

    def differentiate(self, out, order):
        loss = out.square().sum()
        if order == 2:
            loss = torch.autograd.grad(loss, self.start, create_graph=True)[0].square().sum()
        loss.backward()


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
@pytest.mark.parametrize(
    ("options", "order"),
    [
        ({"block_size": 2}, 1),
        ({"block_size": 2, "checkpoint_last_iter": False}, 1),
        ({"checkpoints": 2}, 1),
        ({"memory_budget": "1MB"}, 1),
        ({"block_size": 3}, 2),
    ],
    ids=str,
)
def test_failure_at_every_call(error, options, order, tmp_path):
    reference = Job()
    reference.differentiate(plain_loop(reference.start, reference, 5), order)
    expected = reference.world()
    for at in itertools.count(1):
        job, out = Job(error, at), None
        with contextlib.suppress(error):
            plain_loop(job.start, job, 5)
        before = job.world()  # What the steps did before a failure in the forward pass stands.
        job = Job(error, at)
        try:
            out = gradient_checkpointing(job.start, job, 5, offload=tmp_path, **options)
            before = job.world()
            job.differentiate(out, order)
        except error:
            assert_same(job.world(), before, tolerance=0)
        else:
            break
        assert not list(tmp_path.iterdir())
        if out is not None and order == 1:  # nothing is lost, so backward can be tried again
            torch.autograd.backward(out, 2 * out.detach())
            assert_same(job.world(), expected)
        del out
        leaf(1).backward()  # autograd keeps the tasks of a failed backward until the next one
        assert not job.made
    assert at > 5
    assert_same(job.world(), expected)


def test_failure_after_an_inner_backward_clears_no_gradient():
    probe = leaf(1)
    probe.grad = torch.ones(1)

    def body(h):
        (0 * probe).backward()
        raise MemoryError

    with pytest.raises(MemoryError):
        gradient_checkpointing(leaf(4), body, 3)
    assert probe.grad == 1


def test_memory_is_flat_over_training():
    cell = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    optimizer = torch.optim.SGD(cell.parameters(), 0.01)
    cell[0].weight.register_hook(lambda grad: grad)

    def train(iteration):
        context = cell[0].bias.cos()
        body = lambda h: surrogate_loss(torch.mean, torch.sin(cell(h) + context))
        start = torch.randn(3, 4)
        if iteration % 3 == 0:
            out = scan(lambda h, x: (body(h + x), h), start, leaf(2, 4), block_size=1)[1]
        elif iteration % 3 == 1:
            options = {"checkpoints": 2} if iteration % 2 else {}
            out = while_loop(bool, lambda s: (body(s[0]),), (start,), max_steps=2, **options)[0]
        else:
            out = gradient_checkpointing(start, body, 2, 1, checkpoint_last_iter=False)
        loss = out.sum()
        if iteration % 25 == 0:
            loss = torch.autograd.grad(loss, context, create_graph=True)[0].sum()
        if iteration % 5 != 4:  # else the result is dropped
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    for iteration in range(30):
        train(iteration)
    before = len(gc.get_objects())
    for iteration in range(500):
        train(iteration)
    assert len(gc.get_objects()) - before < 100
