"""What the state may hold, and what the body may do to it."""

import collections
import enum
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from checkpointing import CheckpointError, gradient_checkpointing, scan
from tests.fixtures import double_precision
from tests.oracle import grads, leaf, matches, rotation

__all__ = ["double_precision"]


class Side(enum.Enum):
    LEFT = 1


class Slotted:
    __slots__ = ("h",)

    def __init__(self, h):
        self.h = h


# How to put a tensor into each kind of container, and how to get it out.
CONTAINERS = {
    "mixed keys": (lambda h: {Side.LEFT: h, 1: None, "b": 2}, lambda s: s[Side.LEFT]),
    "ordered dict": (lambda h: collections.OrderedDict(z=h, a=1), lambda s: next(iter(s.values()))),
    "default dict": (lambda h: collections.defaultdict(int, h=h), lambda s: s["h"] + s["absent"]),
    "size": (lambda h: (h.shape, h.flatten()), lambda s: s[1].view(s[0].numel())),
    "packed": (
        lambda h: PackedSequence(h, torch.tensor([2, 1, 1], device="cpu")),
        lambda s: s.data * len(s.batch_sizes) / 3,
    ),
    "namespace": (lambda h: types.SimpleNamespace(h=h, tags={"a"}), lambda s: s.h),
    "slots": (Slotted, lambda s: s.h),
    "return type": (lambda h: h.sort(), lambda s: s.values),
    "distribution": (lambda h: torch.distributions.Normal(h, 1), lambda s: s.rsample()),
    "complex": (lambda h: torch.complex(h, h.cos()).conj(), lambda s: s.real + s.imag),
    "sparse": (lambda h: h.to_sparse(), lambda s: s.to_dense()),
    "empty": (lambda h: [h, h[:0], [], {}, ()], lambda s: s[0] + s[1].sum()),
    "expanded": (lambda h: h.expand(2, 4), lambda s: s.mean(0)),
}


@pytest.mark.parametrize("kind", CONTAINERS)
def test_any_container(kind, device):
    if kind == "sparse" and device.type == "sim":
        pytest.skip("the simulator has no sparse tensors")
    pack, unpack = CONTAINERS[kind]

    def scenario(loop):
        w, h = rotation(), leaf(4)
        out = loop(pack(h), lambda s: pack(torch.sin(unpack(s) @ w)), 7)
        assert type(out) is type(pack(h))
        return grads(unpack(out).square().sum(), w, h)

    matches(scenario)


def test_containers_updated_in_place(schedule):
    def scenario(loop):
        w, h = rotation(), leaf(4)

        def body(s):
            s["window"].append(torch.sin(sum(s["window"]) @ w))
            s["log"].append(len(s["window"]))
            return s

        out = loop({"window": collections.deque([h], maxlen=3), "log": []}, body, 8)
        return out["log"], grads(out["window"][0].sum(), w, h)

    matches(scenario, **schedule)


@pytest.mark.parametrize("size", [4, 4000])
def test_array_updated_in_place(schedule, size):
    def scenario(loop):
        w, h, clock = rotation(), leaf(4), np.zeros(size)

        def body(s):
            s[1][:] += 1
            return torch.sin(s[0] @ w + s[1][-1]), s[1]

        loss = loop((h, clock), body, 8)[0].sum()
        loss.backward(retain_graph=True)
        return grads(loss, w, h), clock

    matches(scenario, **schedule)


def test_parameter_list_and_generator_in_the_state(schedule):
    def scenario(loop):
        weights, generator = nn.ParameterList([rotation()]), torch.Generator().manual_seed(1)
        body = lambda s: (torch.sin(s[0] @ s[1][0] + torch.rand(4, generator=s[2])), *s[1:])
        out = loop((leaf(4), weights, generator), body, 8)
        assert out[1] is weights and out[2] is generator
        return grads(out[0].sum(), weights[0]), torch.rand(2, generator=generator)

    matches(scenario, **schedule)


def test_strides_survive():
    def scenario(loop):
        w, h = rotation(), leaf(4, 4)
        body = lambda h: torch.sin(h.T.view(16).view(4, 4) @ w).T
        return grads(loop(h.T, body, 7).sum(), w, h)

    matches(scenario)


def test_tensor_that_rides_along_is_returned_itself(schedule):
    w = nn.Parameter(rotation())
    out = gradient_checkpointing((leaf(4), w), lambda s: (s[0] @ s[1], s[1]), 7, **schedule)
    assert out[1] is w


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("start", [lambda h: h * 1, lambda h: h.detach().clone()])
def test_initial_state_updated_in_place_is_the_result(schedule, start):
    def scenario(loop):
        w, h = rotation(), leaf(4)
        given = start(h)
        out = loop((given, given), lambda s: (s[0].add_(torch.sin(s[1].clone() @ w)), s[1]), 7)
        assert out[0] is given and out[1] is given
        return grads(given.square().sum(), w, h)

    matches(scenario, **schedule)


def test_caller_may_reuse_the_initial_state_and_update_the_result():
    def scenario(loop):
        w, start = leaf(4), torch.randn(4)
        out = loop(start, lambda h: h + torch.sin(h + w), 7)
        start.zero_()
        return grads(out.mul_(2).sum(), w)

    matches(scenario)


def test_leaf_updated_in_place_raises_as_in_the_plain_loop():
    h = leaf(4)
    before = h.detach().clone()
    with pytest.raises(RuntimeError, match="leaf Variable"):
        gradient_checkpointing(h, lambda h: h.add_(1), 7)
    assert torch.equal(h, before)


def test_update_through_overlapping_views_is_refused():
    w, base = leaf(2), torch.zeros(4)
    with pytest.raises(CheckpointError, match="shares memory"):
        gradient_checkpointing((base, base[:2]), lambda s: (s[0], s[1].add_(w)), 7)


def test_update_of_disjoint_views(schedule):
    def scenario(loop):
        w, base = leaf(2), torch.zeros(4)
        body = lambda s: (s[0].add_(1), s[1], s[2] + torch.sin(s[2] * w + s[0] + s[1]))
        return grads(loop((base[:2], base[2:], leaf(2)), body, 7)[2].sum(), w), base

    matches(scenario, **schedule)


def test_captured_tensor_that_gains_a_graph_through_the_state():
    def scenario(loop):
        w, constant = leaf(4), torch.zeros(4)
        return loop(torch.zeros(4), lambda h: (h.add_(w), constant)[1], 2).requires_grad

    matches(scenario)


def test_y_that_a_later_step_updates_is_refused():
    with pytest.raises(CheckpointError, match="y of step 0 was updated in place"):
        scan(lambda h, x: (h.add_(x), h), torch.zeros(4), leaf(7, 4))


@pytest.mark.parametrize("block_size", [0, 1, 3, 100])
@pytest.mark.parametrize("delay", [2, 5, 70])
def test_y_that_a_much_later_step_updates_is_refused(block_size, delay):
    def step(carry, x):
        count, h = carry
        return (count + 1, h.add_(x) if count == 1 + delay else h), h[:] if count == 1 else x

    with pytest.raises(CheckpointError, match="y of step 1 was updated in place"):
        scan(step, (0, torch.zeros(4)), leaf(75, 4), block_size=block_size)


def test_y_is_let_go_once_it_has_left_the_carry():
    storages = weakref.WeakSet()

    def step(carry, x):
        assert len(storages) < 12
        h = carry[1] + x
        storages.add(h.untyped_storage())
        return (carry[1], h), h

    scan(step, (torch.zeros(4), torch.zeros(4)), leaf(60, 4), checkpoints=2)


def test_xs_updated_before_backward_is_refused():
    xs = torch.randn(7, 4)
    out, _ = scan(lambda h, x: (torch.sin(h + x), None), leaf(4), xs)
    xs.zero_()
    with pytest.raises(CheckpointError, match="xs was updated"):
        out.sum().backward()


def test_a_state_with_a_back_pointer(schedule):
    def scenario(loop):
        w, h = rotation(), leaf(4)
        world = types.SimpleNamespace(h=h)
        world.agent = types.SimpleNamespace(world=world)

        def body(world):
            world.h = torch.sin(world.agent.world.h @ w)
            return world

        out = loop(world, body, 8)
        assert out is world and world.agent.world is world
        return grads(world.h.sum(), w, h)

    matches(scenario, **schedule)


def test_nesting_deeper_than_the_recursion_limit():
    def scenario(loop):
        w, tail = rotation(), None
        for _ in range(3000):
            tail = [tail]
        out, _ = loop((leaf(4), tail), lambda s: (torch.sin(s[0] @ w), [s[1]]), 5)
        return grads(out.sum(), w)

    matches(scenario)


@pytest.mark.parametrize("odd", [np.float32("nan"), np.array([np.nan]), complex("nan")], ids=repr)
def test_nan_in_a_python_value(odd):
    def scenario(loop):
        h = leaf(4)
        return grads(loop((h, odd), lambda s: (s[0].sin(), s[1] * 1), 7)[0].sum(), h)

    matches(scenario)


@pytest.mark.parametrize("dim", [0, 1])
def test_a_distribution_as_y(dim):
    step = lambda h, x: (h + x, torch.distributions.Normal(h + x, 1.0))
    _, stacked = scan(step, leaf(3), torch.zeros(5, 3).movedim(0, dim), dim=dim)
    assert stacked.batch_shape == stacked.sample().shape == ((5, 3), (3, 5))[dim]


def test_a_distribution_whose_tensors_would_not_line_up_is_refused():
    step = lambda h, _: (h, torch.distributions.MultivariateNormal(h, scale_tril=torch.eye(2)))
    with pytest.raises(TypeError, match="batch shape"):
        scan(step, leaf(3, 2), length=3)


def test_jit_trace_around_a_loop():
    w, xs = rotation(), torch.randn(5, 4)
    run = lambda xs, w: scan(lambda h, x: (h := torch.sin(h @ w + x), h), xs[0], xs)[1]
    with pytest.warns(UserWarning, match="saves no memory"):
        traced = torch.jit.trace(run, (xs, w), check_trace=False)
    torch.testing.assert_close(traced(2 * xs, w), run(2 * xs, w))


def test_a_very_long_loop_starts_without_grad():
    with torch.no_grad(), pytest.raises(ZeroDivisionError):
        gradient_checkpointing(3, lambda n: n - n // n, 10**12)


def test_a_captured_y_that_a_much_later_step_updates_is_refused():
    table = torch.zeros(4)

    def step(t, x):
        if t == 9:
            table.add_(1)
        return t + 1, table if t < 2 else x.sin()

    with pytest.raises(CheckpointError, match="y of step 0 was updated in place"):
        scan(step, 0, leaf(12, 4), block_size=3)
