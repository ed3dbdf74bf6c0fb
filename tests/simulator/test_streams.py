"""`rematerialize` on streams and on two devices."""

import contextlib

import pytest
import torch

from checkpointing import CheckpointError, rematerialize
from checkpointing._storage import host, streams
from tests import simulator

pytestmark = pytest.mark.simulator


def weight(size=64, device="sim"):
    return (torch.randn(size, size) / size**0.5).to(device).requires_grad_()


def agrees(program, **options):
    """`program(region)` returns a loss and its weights."""
    seen = []
    for region in (contextlib.nullcontext(), rematerialize(**options)):
        torch.manual_seed(0)
        simulator.take_counts()
        gradients = torch.autograd.grad(*program(region))
        torch.accelerator.synchronize()
        seen.append([g.cpu() for g in gradients])
        counts = simulator.take_counts()
        assert counts.of("race") == 0
    torch.testing.assert_close(*seen)
    return counts


@pytest.mark.parametrize("block_size", [20, 23])
def test_work_on_a_side_stream(block_size):
    def program(region):
        a, b, h = weight(), weight(), torch.randn(16, 64).to("sim")
        main, side = torch.accelerator.current_stream(), torch.Stream("sim")
        with region:
            for _ in range(30):
                side.wait_stream(main)
                with side:
                    y = (h @ b).tanh() * 1
                x = (h @ a).tanh() * 1
                main.wait_stream(side)
                h = x + y
        return h.sum(), [a, b]

    agrees(program, block_size=block_size)


def test_a_copy_to_the_host_that_the_program_waits_for():
    def program(region):
        a, h = weight(), torch.randn(16, 64).to("sim")
        with region:
            for _ in range(30):
                h = (h @ a).tanh()
                host = h.detach().abs().mean(0).to("cpu", non_blocking=True)
                torch.accelerator.synchronize()
                h = h * (1 + host).to("sim")
        return h.sum(), [a]

    agrees(program, block_size=23)


def test_a_device_without_an_index_means_the_one_that_was_current():
    def program(region):
        a, b, h = weight(device="sim:0"), weight(device="sim:1"), torch.randn(16, 64).to("sim:0")
        with region:
            for _ in range(30):
                h = (h @ a + torch.randn(16, 64, device="sim")).tanh()
                h = (h.to("sim:1") @ b).tanh().to("sim:0")
        return h.sum(), [a, b]

    agrees(program, block_size=23)


def test_a_tensor_that_every_step_saves_is_uploaded_once():
    """Autocast's cached weight is one. It has 1 MiB."""

    def program(region):
        w, h = weight(512), torch.randn(32, 512).to("sim")
        with region:
            scaled = w * 0.9
            for _ in range(200):
                h = (h @ scaled).tanh()
        return h.sum(), [w]

    assert agrees(program)["bytes:to device"] < 2 * 2**20


@pytest.mark.parametrize("options", [{"block_size": 12}, {"memory_budget": "3 MiB"}], ids=str)
def test_the_state_of_the_next_replay_is_on_its_way_while_backward_goes_on(options, monkeypatch):
    fetched_ahead, get = [], host._OnHost.get

    def note_and_get(held):
        fetched_ahead.append(held._slot.value is not None)
        return get(held)

    def program(region):
        w, u, v = weight(256), *torch.randn(2, 128, 256).to("sim").clone()
        with region:
            for _ in range(60):
                u, v = u + (v @ w).tanh() / 4, v - (u @ w).tanh() / 4
        return (u + v).sum(), [w]

    monkeypatch.setattr(host._OnHost, "get", note_and_get)
    agrees(program, **options)
    assert sum(fetched_ahead) > len(fetched_ahead) / 2 > 4


def test_a_replay_beside_a_side_stream_races_without_the_tapes_waits(monkeypatch):
    monkeypatch.setattr(streams, "join", lambda *_: None)
    with pytest.raises((AssertionError, CheckpointError)):
        test_work_on_a_side_stream(20)
    simulator.take_counts()
