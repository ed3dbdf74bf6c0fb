"""Tensors that the body captures, makes, hides or lets escape."""

import collections

import pytest
import torch
from torch import nn

from checkpointing import CheckpointError, gradient_checkpointing, scan
from tests.fuzz.programs import Product
from tests.oracle import (
    assert_same,
    grads,
    leaf,
    matches,
    plain_scan,
    refuses,
    rotation,
    seeded,
)


class Counted(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, calls):
        ctx.calls = calls
        return tensor.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.calls.append(None)
        return grad, None


@pytest.mark.usefixtures("device")
def test_tensor_and_module_that_appear_late(schedule):
    def scenario(loop):
        w, source, h = rotation(), leaf(4), leaf(8, 4)
        # Too wide for a look at what the body can reach.
        shelf = [None] * 500 + [source.exp(), nn.BatchNorm1d(4)]

        def body(s):
            h = torch.sin(s[1] @ w)
            return s[0] + 1, shelf[-1](h * shelf[-2]) if s[0] >= 7 else h

        loss = loop((0, h), body, 11)[1].sin().sum()
        return grads(loss, w, source, h, shelf[-1].weight), list(shelf[-1].buffers())

    matches(scenario, **schedule)


@pytest.mark.usefixtures("device")
def test_custom_function_on_a_non_leaf_and_on_a_hooked_weight(schedule):
    def scenario(loop):
        w, h, seen = leaf(4), leaf(4), []
        context = w.cos()
        context.retain_grad()
        w.register_hook(seen.append)
        body = lambda h: h + 0.1 * torch.sin(Product.apply(h, context) + Product.apply(w, h))
        return grads(loop(h, body, 10).sum(), w, context, h), seen

    matches(scenario, **schedule)


@pytest.mark.parametrize("viewed", [False, True])
@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.filterwarnings("ignore:compile=True")
@pytest.mark.usefixtures("compiled_graphs")
def test_saved_apply_on_a_hooked_weight(viewed, compile):
    product = Product.apply

    def scenario(loop):
        w, h, seen = leaf(4), leaf(4), []
        w.register_hook(seen.append)
        body = lambda h: h + 0.1 * torch.sin(product(h, w.view_as(w) if viewed else w))
        return grads(loop(h, body, 10).sum(), w, h), seen

    if viewed or torch.__version__ < "2.14":
        matches(scenario, block_size=7, compile=compile)
    else:
        with pytest.raises(CheckpointError, match="detached proxy"):
            matches(scenario, block_size=7, compile=compile)


def energy(w, h):
    return (w * h).sin().sum()


TRANSFORMS = {
    "vmap": torch.vmap(torch.mul),
    "grad": torch.func.grad(energy),
    "grad by another": torch.func.grad(energy, argnums=1),
    "vmap of grad": torch.vmap(torch.func.grad(energy)),
    "vjp": lambda w, h: torch.func.vjp(torch.sin, w)[1](h)[0],
    "jacrev": torch.func.jacrev(energy),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.usefixtures("compiled_graphs")
@pytest.mark.filterwarnings("error:compile=True")
def test_captured_tensors_given_to_a_transform(name, compile):
    transformed = TRANSFORMS[name]

    def scenario(loop):
        w, h, seen = leaf(3, 4), leaf(3, 4), []
        context = w.cos()
        w.register_hook(seen.append)
        body = lambda h: h + 0.1 * torch.sin(transformed(w, h) + transformed(context, h))
        return grads(loop(h, body, 12).sum(), w, h), seen

    matches(scenario, block_size=7, compile=compile)


def test_hessian_by_the_state(schedule):
    def scenario(loop):
        w, h = leaf(4), leaf(4)
        body = lambda h: h + 0.1 * torch.func.hessian(energy, argnums=1)(w, h).sum(0)
        return grads(loop(h, body, 10).sum(), w, h)

    matches(scenario, **schedule)


def test_captured_tensors_in_a_named_tuple():
    def scenario(loop):
        w = leaf(4)
        pair = collections.namedtuple("Pair", "a b")(w, w.cos())
        return grads(loop(leaf(4), lambda h: h + (torch.stack(pair) * h).sin().sum(0), 7).sum(), w)

    matches(scenario)


def test_captured_tensor_that_moves_through_the_state(schedule):
    def scenario(loop):
        w, h = leaf(4), leaf(4)
        out = loop((leaf(4), leaf(4), h), lambda s: (w, s[0], s[2] + torch.sin(s[1] * s[2])), 7)
        return grads(out[0].sum() + out[1].square().sum() + out[2].sum(), w, h)

    matches(scenario, **schedule)
    matches(scenario, verify=False, **schedule)


@pytest.mark.parametrize("carried", [False, True])
def test_leaf_that_the_body_makes(schedule, carried):
    def scenario(loop):
        w, h = rotation(), leaf(4)

        def body(s):
            probe = s[1].detach().requires_grad_()
            (force,) = torch.autograd.grad(probe.sin().sum(), probe)
            moved = (probe + force).detach().requires_grad_(carried)
            return torch.sin(s[0] @ w + probe), moved

        return grads(loop((h, torch.randn(4)), body, 10)[0].sum(), w, h)

    matches(scenario, **schedule)


def test_body_makes_its_state_require_grad(schedule):
    def scenario(loop):
        w = leaf(4)

        def body(s):
            (force,) = torch.autograd.grad(s[1].requires_grad_().sin().sum(), s[1])
            return torch.sin(s[0] + w * force), (s[1] + force).detach()

        return grads(loop((leaf(4), torch.randn(4)), body, 10)[0].sum(), w)

    matches(scenario, **schedule)


@pytest.mark.parametrize("trainable_at_first", [True, False])
def test_weights_frozen_or_thawed_before_backward(schedule, trainable_at_first):
    def scenario(loop):
        cell, h = nn.Linear(4, 4).requires_grad_(trainable_at_first), leaf(4)
        out = loop(h, lambda h: h + torch.sin(cell(h)), 7)
        cell.requires_grad_(not trainable_at_first)
        return grads(out.sum(), h, cell.weight), cell.weight.requires_grad

    matches(scenario, **schedule)


@pytest.mark.parametrize("copy", [torch.detach, lambda w: w.detach().requires_grad_(), torch.clone])
def test_variable_rebound_to_equal_numbers_is_restored(copy):
    def scenario(loop):
        original = w = rotation()
        out = loop(leaf(4), lambda h: torch.sin(h @ w), 7)
        w = rebound = copy(original)
        found = grads(out.sum(), original)
        assert w is rebound
        return found

    matches(scenario)


@pytest.mark.parametrize("copy", [torch.detach, lambda w: w.detach().requires_grad_(), torch.clone])
def test_element_rebound_to_equal_numbers_is_refused(copy):
    original = rotation()
    weights = [original]
    out = gradient_checkpointing(leaf(4), lambda h: torch.sin(h @ weights[0]), 7, block_size=3)
    weights[0] = copy(original)
    with pytest.raises(CheckpointError, match=r"rebound|different autograd graph"):
        out.sum().backward()


def test_attribute_rebound_before_backward_is_followed(schedule):
    class Decoder(nn.Module):
        def forward(self, h):
            return h + torch.sin(h * self.context)

    def scenario(loop):
        decoder, w, h = Decoder(), leaf(4), leaf(4)
        out = h
        for scale in (1, 2):
            decoder.context = scale * w.cos()
            out = loop(out, decoder, 5)
        return grads(out.sum(), w, h)

    matches(scenario, **schedule)


def test_hidden_state_is_refused():
    w, memory = rotation(), [torch.zeros(4)]

    def body(h):
        memory[0] = torch.sin(h @ w + memory[0])
        return h + memory[0]

    out = gradient_checkpointing(leaf(4), body, 10, block_size=3)
    with pytest.raises(CheckpointError, match="outside the state"):
        out.sum().backward()


@pytest.mark.parametrize("start", [leaf, torch.ones])
@pytest.mark.parametrize("with_result", [True, False])
@pytest.mark.parametrize("way", ["backward", "grad"])
def test_escaped_tensor_is_never_silently_cut(schedule, start, with_result, way):
    def scenario(loop):
        w, kept = rotation(), []

        def body(h):
            kept.append(torch.sin(h @ w))
            return kept[-1] * 1

        out = loop(start(4), body, 8)
        loss = kept[7].sum() + (out.sum() if with_result else 0)
        return grads(loss, w) if way == "backward" else torch.autograd.grad(loss, w)

    if "memory_budget" in schedule:  # A graph that is kept whole has no boundary.
        matches(scenario, **schedule)
    else:
        refuses(scenario, "left the loop's body", **schedule)


def test_escaped_tensor_may_be_read(schedule):
    def scenario(loop):
        w, kept = rotation(), []
        out = loop(leaf(4), lambda h: kept.append(h) or torch.sin(h @ w), 8)
        return torch.stack(kept).detach(), grads(out.sum(), w)

    matches(scenario, **schedule)


@pytest.mark.parametrize("way", ["inputs", "grad", "frozen"])
def test_no_gradient_is_computed_that_nobody_needs(schedule, way):
    wanted, other, calls = rotation(), leaf(4).requires_grad_(way != "frozen"), []
    body = lambda h: torch.sin(h @ wanted + Counted.apply(other, calls))
    start = leaf(4).requires_grad_(way != "frozen")
    loss = gradient_checkpointing(Counted.apply(start, calls), body, 7, **schedule).sum()
    if way == "grad":
        torch.autograd.grad(loss, wanted)
    else:
        loss.backward(inputs=[wanted] if way == "inputs" else None)
    assert not calls and other.grad is None and start.grad is None


def test_backward_in_inference_mode():
    def scenario(loop):
        w = rotation()
        loss = loop(leaf(4), lambda h: torch.sin(h @ w), 7).sum()
        with torch.inference_mode():
            return grads(loss, w)

    matches(scenario)


def test_inner_gradient_by_a_weight_that_earlier_steps_used_is_refused():
    w = leaf(4)

    def body(h):
        return h + torch.autograd.grad(torch.sin(h * w).sum(), w, create_graph=True)[0]

    with pytest.raises(CheckpointError, match="reaches back"):
        gradient_checkpointing(leaf(4), body, 7, block_size=3)


def test_inner_gradient_by_a_weight_that_meets_only_x():
    def scenario(scan):
        w, xs = leaf(4), leaf(7, 4)

        def step(h, x):
            (slope,) = torch.autograd.grad(torch.sin(x * w).sum(), w, create_graph=True)
            return torch.sin(h + slope), h

        return grads(scan(step, leaf(4), xs)[0].sum(), w, xs)

    assert_same(seeded(scenario, scan), seeded(scenario, plain_scan))


@pytest.mark.parametrize("at", [0, 3, 6])
def test_inner_gradient_from_one_state_tensor_to_another_is_refused_at_a_cut(at):
    def body(s):
        step, a, b = s
        if step == at:
            a = a + torch.autograd.grad((a * b).sum(), a, create_graph=True)[0]
        a = torch.sin(a)
        return step + 1, a, a.cos() if step + 1 == at else b.detach()

    start = leaf(4)
    with pytest.raises(CheckpointError, match="reaches back"):
        gradient_checkpointing((0, start, start.cos()), body, 8, block_size=3)


def test_inner_gradient_by_a_distant_ancestor_in_the_state_is_refused():
    def body(s):
        if len(s) == 7:
            torch.autograd.grad(s[-1].sum(), s[1], retain_graph=True)
        return (*s, s[-1].sin())

    with pytest.raises(CheckpointError, match="reaches back"):
        gradient_checkpointing((leaf(4),), body, 8, block_size=2)


def test_inner_gradient_with_a_pull_towards_the_initial_state(schedule):
    def scenario(loop):
        start = leaf(4)

        def body(w):
            error = w.sin().sum() + (w - start).square().sum()
            return w - 0.1 * torch.autograd.grad(error, w, create_graph=True)[0]

        return grads(loop(start, body, 7).square().sum(), start)

    matches(scenario, **schedule)


@pytest.mark.parametrize("scale", [1, 0], ids=["value", "only its derivative"])
def test_inner_gradient_by_a_state_tensor_whose_descendant_is_captured(scale):
    start = scale * leaf(4)
    captured = start.sin()
    slope = lambda w: torch.autograd.grad((w * captured).sum(), w, create_graph=True)[0]
    with pytest.raises(CheckpointError, match="also captures"):
        gradient_checkpointing(start, lambda w: w - 0.1 * slope(w), 3)
    matches(lambda loop: loop(start.clone(), lambda w: w - 0.1 * slope(w), 3))


@pytest.mark.parametrize("scale", [1, 0.5])
def test_inner_gradient_by_a_state_tensor_that_is_also_captured(scale):
    def scenario(loop):
        x = leaf(4)
        start = x if scale == 1 else scale * x
        slope = lambda w: torch.autograd.grad((w * start).sin().sum(), w, create_graph=True)[0]
        return grads(loop(start, lambda w: w - 0.1 * slope(w), 3).sum(), x)

    matches(scenario)


def test_inner_gradient_by_a_captured_tensor_that_has_joined_the_state():
    def scenario(loop):
        def body(s):
            (slope,) = torch.autograd.grad((s[0] * weight).sin().sum(), s[0], create_graph=True)
            return weight, s[1] + slope

        weight = leaf(4)
        return grads(loop((leaf(4), leaf(4)), body, 4)[1].sum(), weight)

    matches(scenario, block_size=1)


@pytest.mark.parametrize("is_leaf", [True, False])
def test_inner_gradient_by_a_hooked_initial_state(is_leaf):
    def scenario(loop):
        x = leaf(4)
        start = x if is_leaf else x * 1
        start.register_hook(lambda grad: 2 * grad)
        body = lambda w: w - torch.autograd.grad(w.sin().sum(), w)[0]
        return grads(loop(start, body, 3).sum(), x)

    refuses(scenario, "has a hook")


def test_inner_gradient_with_a_learned_pull_on_several_tensors():
    def scenario(loop):
        starts, pull = [leaf(4), leaf(3) * 2], leaf(1)

        def body(ws):
            error = sum(w.sin().sum() + pull * (w - s).square().sum() for w, s in zip(ws, starts))
            slopes = torch.autograd.grad(error, ws, create_graph=True)
            return [w - 0.1 * slope for w, slope in zip(ws, slopes)]

        return grads(torch.cat(loop(starts, body, 7)).square().sum(), starts[0], pull)

    matches(scenario)


def test_inner_gradients_with_momentum_in_the_state(schedule):
    def scenario(loop):
        rate, start = torch.tensor(0.1, requires_grad=True), [leaf(4), leaf(4)]

        def body(s):
            slopes = torch.autograd.grad(
                torch.sin(s[0][0] * s[0][1]).sum(), s[0], create_graph=True
            )
            speeds = [0.9 * speed + slope for speed, slope in zip(s[1], slopes)]
            return [w - rate * speed for w, speed in zip(s[0], speeds)], speeds

        weights, _ = loop((start, [torch.zeros(4)] * 2), body, 8)
        return grads(sum(weights).sum(), rate, *start)

    matches(scenario, **schedule)


def test_inner_backward_counts_once(schedule):
    def scenario(loop):
        w, probe = rotation(), nn.Linear(4, 1)

        def body(h):
            probe(h.detach()).square().sum().backward()
            return torch.sin(h @ w)

        return grads(loop(leaf(4), body, 7).sum(), w, probe.weight)

    matches(scenario, **schedule)


def test_inner_backward_into_earlier_steps_is_refused():
    w = rotation()

    def body(h):
        h = torch.sin(h @ w)
        h.sum().backward(retain_graph=True)
        return h

    with pytest.raises(CheckpointError, match="reaches back"):
        gradient_checkpointing(torch.ones(4), body, 7, block_size=3)


def test_inner_gradient_through_an_inner_loop():
    def scenario(loop):
        w, h = rotation(), leaf(4)

        def body(h):
            energy = loop(h, lambda g: torch.sin(g @ w), 4).sum()
            return h - 0.1 * torch.autograd.grad(energy, h, create_graph=True)[0]

        return grads(loop(h, body, 5).sum(), w, h)

    matches(scenario)


def test_a_gradient_with_respect_to_a_captured_tensor_that_the_steps_update_is_refused():
    total = leaf(4) * 2
    body = lambda h: h + total.add_(h.sin())
    with pytest.warns(UserWarning, match="will fail"):
        h = gradient_checkpointing(torch.ones(4), body, 6, 2)
    with pytest.raises(CheckpointError, match="updated in place"):
        torch.autograd.grad(h.sum(), total, allow_unused=True)
