"""`torch.func`, forward mode, and PyTorch's own checkpointing."""

import functools

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad
from torch.utils import checkpoint as native

import checkpointing

from ..oracle import grads, leaf, matches, rotation, scan_matches
from .models import WIDTH, Cell, Recurrent, gradients, sequence


def network():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH, eps=0.1), nn.Dropout(0.2))


def borrowed(model, derived):
    """Leaves, and other weights and buffers for `model` that are or come from them."""
    leaves = {name: (w.detach() * 0.9).requires_grad_() for name, w in model.named_parameters()}
    weights = {name: w * 1.05 if derived else w for name, w in leaves.items()}
    return leaves, weights, {name: buffer + 1 for name, buffer in model.named_buffers()}


def observed(model, leaves, buffers):
    return [w.grad for w in leaves.values()], buffers, gradients(model), model.state_dict()


@pytest.mark.parametrize("derived", [False, True])
@pytest.mark.parametrize("own_buffers", [False, True])
def test_functional_call_in_the_body(derived, own_buffers):
    def scenario(loop):
        model = network()
        leaves, weights, buffers = borrowed(model, derived)
        tensors = weights if own_buffers else (weights, buffers)
        h = loop(leaf(5, WIDTH), lambda h: h + func.functional_call(model, tensors, h).tanh(), 8)
        h.square().sum().backward()
        return observed(model, leaves, buffers)

    matches(scenario)


def test_functional_call_with_weights_and_buffers_in_the_state():
    def scenario(loop):
        def descend(state):
            loss = func.functional_call(model, state, x).sin().square().mean()
            slopes = torch.autograd.grad(loss, list(state[0].values()), create_graph=True)
            return {n: w - rate * g for (n, w), g in zip(state[0].items(), slopes)}, state[1]

        model, x, rate = network(), torch.randn(5, WIDTH), torch.tensor(0.1, requires_grad=True)
        leaves, weights, buffers = borrowed(model, derived=False)
        state = loop((weights, buffers), descend, 8)
        func.functional_call(model, state, x + 1).square().sum().backward()
        return observed(model, leaves, buffers), rate.grad

    matches(scenario)


@pytest.mark.parametrize("derived", [False, True])
@pytest.mark.parametrize("calls", [1, 2])
def test_functional_call_around_the_loop(derived, calls):
    """By backward, the module has its own tensors again."""

    def scenario(scan):
        model = Recurrent(scan)
        model.head = network()
        model.head[1].register_buffer("unused", torch.ones(1))
        sets = [borrowed(model, derived) for _ in range(calls)]
        sum(func.functional_call(model, tensors, sequence()) for _, *tensors in sets).backward()
        return [observed(model, leaves, buffers) for leaves, _, buffers in sets]

    scan_matches(scenario, block_size=3)


def square_norm(h):
    return h.sin().square().sum()


@pytest.mark.parametrize(
    "derivative",
    [
        func.grad,
        func.jacrev,
        func.jacfwd,
        lambda f: func.vmap(func.grad(f)),
        lambda f: lambda h: func.jvp(f, (h,), (h.cos(),))[1],
        lambda f: lambda h: dual_derivative(f, h),
    ],
    ids=["grad", "jacrev", "jacfwd", "vmap", "jvp", "forward_ad"],
)
def test_transforms_in_the_body(derivative):
    def scenario(loop):
        h, w = leaf(2, WIDTH), rotation()
        force = derivative(lambda h: square_norm(h @ w))
        return grads(square_norm(loop(h, lambda h: h @ w - 0.1 * force(h), 8)), h, w)

    matches(scenario)


def dual_derivative(f, h):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(h, h.cos()))).tangent


@pytest.mark.parametrize("vectorize", [False, True])
@pytest.mark.parametrize("order", [1, 2])
def test_autograd_functional_around_a_loop(order, vectorize):
    def scenario(scan):
        def f(h, w, xs):
            h, ys = scan(lambda h, x: (h @ w + 0.3 * (h + x).tanh(), h.sin()), h, xs)
            return h + ys.sum(0) if order == 1 else square_norm(h + ys.sum(0))

        take = [torch.autograd.functional.jacobian, torch.autograd.functional.hessian][order - 1]
        return take(f, (leaf(2), rotation(2), leaf(5, 2)), vectorize=vectorize)

    scan_matches(scenario, block_size=2)


FORMS = {
    "reentrant": {"use_reentrant": True},
    "non_reentrant": {"use_reentrant": False},
    "selective": {
        "use_reentrant": False,
        "context_fn": functools.partial(
            native.create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default]
        ),
    },
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("keep_last", [False, True])
def test_a_loop_inside_torch_checkpoint(form, keep_last):
    def scenario(loop):
        cell, h = Cell(0.2), leaf(2, WIDTH)

        def region(x):
            return cell(loop(cell(x, x), lambda h: cell(h, x), 8), x).sin()

        loss = native.checkpoint(region, h, **FORMS[form]).sum()
        return grads(loss, h, *cell.parameters()), torch.rand(())

    matches(scenario, block_size=3, checkpoint_last_iter=not keep_last)


@pytest.mark.parametrize("form", ["non_reentrant", "selective"])
@pytest.mark.parametrize("derived", [False, True])
def test_torch_checkpoint_inside_a_loop(form, derived):
    def scenario(loop):
        cell, h, x = Cell(0.2), leaf(2, WIDTH), leaf(2, WIDTH)
        drive = x * cell.mix.bias if derived else x
        body = lambda h: native.checkpoint(cell, h, drive, **FORMS[form])
        return grads(square_norm(loop(h, body, 8)), h, x, *cell.parameters()), torch.rand(())

    matches(scenario)


@pytest.mark.parametrize(("own_leaf", "first_step"), [(False, 0), (True, 0), (True, 5)])
def test_reentrant_torch_checkpoint_inside_a_loop_is_refused(own_leaf, first_step):
    """A leaf of the step's own is how frozen embeddings are usually fed to it."""

    def step(h, x):
        if x >= first_step:
            given = torch.ones(2, WIDTH, requires_grad=True) if own_leaf else h
            h = h + native.checkpoint(cell, given, x, use_reentrant=True)
        return h.sin(), None

    cell = Cell()
    with pytest.raises(checkpointing.CheckpointError, match="use_reentrant=False"):
        checkpointing.scan(step, leaf(2, WIDTH), torch.arange(8.0))


def test_a_loop_under_saved_tensor_hooks():
    def scenario(scan):
        model = Recurrent(scan)
        with torch.autograd.graph.save_on_cpu():
            loss = model(sequence())
        return grads(loss, *model.parameters())

    scan_matches(scenario, block_size=3)
