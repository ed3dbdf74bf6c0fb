"""Loops on several threads that share weights."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import checkpointing

from ..oracle import grads, leaf, matches
from .models import WIDTH, Cell, gradients

THREADS = 3


def together(work):
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(work, range(THREADS)))


def in_lockstep(body):
    """Makes the threads take turns at every step, of the forward pass and of each replay."""
    barrier = threading.Barrier(THREADS, timeout=20)

    def step(h):
        barrier.wait()
        return body(h)

    return step


@pytest.mark.parametrize("capture", ["leaf", "non_leaf", "hooked"])
def test_threads_share_weights(capture):
    def scenario(loop):
        cell, x, starts = Cell(), leaf(2, WIDTH), leaf(THREADS, 2, WIDTH)
        drive, calls = x + cell.mix.bias if capture == "non_leaf" else x, []
        if capture == "hooked":
            cell.mix.weight.register_hook(lambda grad: calls.append(None) or 2 * grad)
        body = in_lockstep(lambda h: cell(h, drive))
        together(lambda i: loop(starts[i], body, 8).sin().sum().backward(retain_graph=True))
        return gradients(cell), x.grad, starts.grad, len(calls)

    matches(scenario)


def test_one_backward_through_the_loops_of_several_threads():
    """As `nn.DataParallel` runs them."""

    def scenario(loop):
        cell, x, starts = Cell(), leaf(2, WIDTH), leaf(THREADS, 2, WIDTH)
        drive = x * cell.mix.bias
        ends = together(lambda i: loop(starts[i], lambda h: cell(h, drive), 8))
        return grads(torch.stack(ends).sin().sum(), x, starts, *cell.parameters())

    matches(scenario)


def test_threads_draw_from_generators_of_their_own():
    def scenario(loop):
        def work(number):
            generator = torch.Generator().manual_seed(number)
            noisy = lambda h: (wait(h), cell(h, torch.randn(2, WIDTH, generator=generator)))[1]
            loop(torch.ones(2, WIDTH), noisy, 8).sin().sum().backward()
            return torch.rand((), generator=generator)

        cell, wait = Cell(), in_lockstep(lambda h: h)
        return together(work), gradients(cell)

    matches(scenario)


def elsewhere(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def test_threads_that_share_the_global_generator_are_refused():
    def body(h):
        if not checkpointing.is_recomputing():
            elsewhere(lambda: torch.rand(()))
        return cell(h, h)

    cell = Cell(0.5)
    loss = checkpointing.gradient_checkpointing(leaf(8, WIDTH), body, 8, 3).sum()
    with pytest.raises(checkpointing.CheckpointError, match="generator"):
        loss.backward()


def test_only_the_replaying_thread_is_recomputing():
    def body(h):
        seen.add((checkpointing.is_recomputing(), elsewhere(checkpointing.is_recomputing)))
        return h.sin()

    seen = set()
    checkpointing.gradient_checkpointing(leaf(2), body, 4, 2).sum().backward()
    assert seen == {(False, False), (True, False)}
