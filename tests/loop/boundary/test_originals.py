"""A tensor in the state keeps its identity, its class and its attributes."""

import gc
import weakref

import pytest
import torch
from torch import nn

import checkpointing
from tests.oracle import assert_same, grads, leaf, matches, plain_loop, refuses, rotation, seeded

READS = {
    "attribute": lambda a, p, rates: getattr(a, "lr_scale", 1.0),
    "class": lambda a, p, rates: 3.0 if isinstance(a, nn.Parameter) else 1.0,
    "dict key": lambda a, p, rates: rates.get(a, 1.0),
    "grad": lambda a, p, rates: 3.0 if a.is_leaf and a.grad is not None else 1.0,
    "is": lambda a, p, rates: 3.0 if a is p else 1.0,
    "is_leaf": lambda a, p, rates: 3.0 if a.is_leaf else 1.0,
}
KINDS = {
    "parameter": lambda x: nn.Parameter(x.detach()),
    "frozen": lambda x: nn.Parameter(x.detach(), requires_grad=False),
    "computed": lambda x: x * 2,
    "view": lambda x: (x * 2)[:],
    "constant": lambda x: x.detach(),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_handed_on", [True, False])
def test_the_body_sees_the_tensor_that_it_was_given(options, kind, is_handed_on):
    def scenario(loop):
        w, x = rotation(), leaf(4)
        p = KINDS[kind](x)
        p.lr_scale, rates = 3.0, {p: 3.0}
        if p.is_leaf:
            p.grad = torch.ones(4)

        def body(state):
            a, h = state
            # Without grad mode, every tensor is a leaf.
            reads = [n for n in READS if n != "is_leaf" or is_handed_on or "static" not in options]
            factor = sum(READS[name](a, p, rates) * 0.02 * n for n, name in enumerate(reads, 1))
            return a if is_handed_on else a + 0.1 * w[0], h @ w + torch.sin(a * factor)

        a, h = loop((p, leaf(4)), body, 20)
        return a is p, grads(h.sum(), w, x, *[p] * p.is_leaf)

    matches(scenario, **options)


@pytest.mark.parametrize("kind", ["parameter", "computed"])
def test_a_tensor_that_the_body_cannot_name_keeps_its_class_and_attributes(options, kind):
    def scenario(loop):
        def body(state):
            a, h = state
            a.was_seen = True
            return a, h @ w + torch.sin(a * a.scale * (1 + isinstance(a, nn.Parameter)))

        w, x = rotation(), leaf(4)
        p = KINDS[kind](x)
        p.scale = 0.3
        h = loop((p, leaf(4)), body, 20)[1]
        return p.was_seen, grads(h.sum(), w, x, *[p] * p.is_leaf)

    matches(scenario, **options)


@pytest.mark.parametrize("derivative", ["first", "second"])
def test_attributes_that_a_step_sets(options, derivative):
    def scenario(loop):
        def body(h):
            new = h @ w + torch.sin(h * getattr(h, "age", 0) / 20) * 0.1
            new.age = getattr(h, "age", 0) + 1
            return new

        w = rotation()
        h = loop(leaf(4), body, 20)
        if derivative == "second":
            (slope,) = torch.autograd.grad(h.sum(), w, create_graph=True)
            return grads(slope.square().sum(), w)
        return h.age, grads(h.sum(), w)

    matches(scenario, **options)


def test_an_attribute_that_is_a_tensor_with_a_graph(options):
    def scenario(loop):
        def body(h):
            new = h @ w + 0.1 * h.velocity
            new.velocity = torch.sin(h + h.velocity)
            return new

        w, x, v = rotation(), leaf(4), leaf(4)
        start = x * 1
        start.velocity = v * 1
        h = loop(start, body, 20)
        return grads(h.sum() + h.velocity.sum() + start.velocity.sum(), w, x, v)

    matches(scenario, **options)


def test_class_and_attributes_under_torch_func():
    def scenario(loop):
        def body(state):
            a, h = state
            new = torch.sin(h * a.scale * (1 + isinstance(a, nn.Parameter)) + h.age)
            new.age = h.age + 1
            return a, new

        def loss(x):
            h = x * 1
            h.age = 0
            return loop((p, h), body, 7)[1].sum()

        p = nn.Parameter(torch.randn(4))
        p.scale = 0.7
        return torch.func.grad(loss)(torch.randn(4))

    matches(scenario)


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacfwd, torch.func.vmap])
def test_identity_under_torch_func(transform):
    def scenario(loop):
        def loss(p):
            body = lambda s: (s[0], torch.sin(s[1] + s[0] * (1 + (s[0] is p))))
            return loop((p, torch.ones(4)), body, 7)[1].sum()

        return transform(loss)(torch.randn(4))

    matches(scenario)


@pytest.mark.parametrize("kind", ["leaf", "captured", "view of captured", "view of initial"])
@pytest.mark.filterwarnings("ignore:compile=True")
def test_results_of_compiled_steps_that_are_leaves_or_views(compiled_graphs, kind):
    def scenario(loop):
        def body(state):
            other, h = state
            if kind == "leaf":
                return h.cos().detach().requires_grad_(), torch.sin(h + other) @ w
            other = other[:] if kind == "view of initial" else table[0] if "view" in kind else w
            return other, torch.sin(h + other.sum()) @ w

        w, x = rotation(), leaf(2, 4)
        table, start = x * 1, x[1] * 1
        other, h = loop((start, leaf(4)), body, 12)
        ties = other.is_leaf, other is w, other._base is table, other._base is start
        return ties, grads(h.sum() + other.square().sum(), w, x, *[other] * other.is_leaf)

    matches(scenario, compile=True)


@pytest.mark.parametrize("update", ["no_grad", "data", "afterwards"])
def test_a_parameter_in_the_state_that_is_updated(options, update):
    def scenario(loop):
        def body(state):
            a, h = state
            h = h @ w + torch.sin(a + isinstance(a, nn.Parameter) + a.is_leaf)
            if update != "afterwards":
                with torch.no_grad():
                    (a.data if update == "data" else a).mul_(0.9)
            return a, h

        w, p = rotation(), nn.Parameter(torch.randn(4))
        h = loop((p, leaf(4)), body, 20)[1]
        if update == "afterwards":
            with torch.no_grad():
                p.zero_()
        return grads(h.sum(), w, p), p

    matches(scenario, **options)


def test_an_updated_initial_tensor_that_is_also_captured_is_refused():
    def scenario(loop):
        w, p = rotation(), leaf(4)
        h = loop(p, lambda h: (h + (p - p.detach())) @ w, 5)
        with torch.no_grad():
            p.zero_()
        return grads(h.sum(), p)

    refuses(scenario, "updated in place")


@pytest.mark.parametrize("kind", ["computed", "view", "constant", "retained"])
def test_a_named_initial_tensor_that_is_updated_in_place(options, kind):
    def scenario(loop):
        w, x = rotation(), leaf(4)
        base = x.detach().clone() if kind == "constant" else x * 2
        start = base[:] if kind == "view" else base
        if kind == "retained":
            start.retain_grad()
        h = loop(start, lambda h: h.add_(torch.sin(h.clone() @ w), alpha=0.4 / len(start)), 20)
        return h is start, grads(h.sum() + base.square().sum(), w, x)

    matches(scenario, **options)


def test_an_update_in_place_leaves_no_graph_on_the_initial_tensor():
    def body(h):
        saved = torch.sin(h + w)
        storages.append(weakref.ref(saved.untyped_storage()))
        return h.add_(saved.square())

    w, storages = leaf(4), []
    h = checkpointing.gradient_checkpointing(torch.ones(4), body, 8)
    assert h.requires_grad and not any(reference() for reference in storages)


@pytest.mark.parametrize("make", [lambda t: t.detach().requires_grad_(), nn.Parameter])
@pytest.mark.parametrize("made_in", [range(20), [3], [19]], ids=["each", "early", "last"])
def test_a_leaf_that_the_body_makes_and_returns(schedule, make, made_in):
    def scenario(loop):
        def body(state):
            step, p, h = state
            if step in made_in:
                p = make(torch.cos(h).detach())
                p.register_hook(lambda grad: grad.clamp(-0.5, 0.5))
            return step + 1, p, h @ w + torch.sin(p * (1 + p.is_leaf))

        w = rotation()
        _, p, h = loop((0, leaf(4), leaf(4)), body, 20)
        return p.is_leaf, isinstance(p, nn.Parameter), grads(h.sum() + p.square().sum(), w, p)

    matches(scenario, **schedule)


def test_a_leaf_that_one_step_makes_and_later_steps_update(schedule):
    def scenario(loop):
        def body(state):
            p, h = state
            p = torch.ones(4, requires_grad=True) if p is None else p
            with torch.no_grad():
                p.mul_(0.9)
            return p, torch.sin(h + p) @ w

        w = rotation()
        p, h = loop((None, leaf(4)), body, 8)
        return grads(h.sum(), w, p)

    matches(scenario, **schedule)


def test_leaves_that_the_body_makes_and_keeps(options):
    def scenario(loop):
        def body(h):
            dropped, nudge = (torch.zeros(4, requires_grad=True) for _ in range(2))
            if not checkpointing.is_recomputing():
                nudges.append(nudge)
            return h @ w + dropped + torch.sin(nudge + 0.1 * h), nudge

        w, nudges = rotation(), []
        h, _ = loop((leaf(4), None), lambda state: body(state[0]), 20)
        return grads(h.sum(), w, *nudges)

    matches(scenario, **options)


def test_a_step_calls_backward_on_the_leaf_that_the_previous_one_made(options):
    def scenario(loop):
        def body(x):
            x.sin().sum().backward()
            return (x - 0.1 * x.grad).detach().requires_grad_()

        return loop(leaf(4), body, 20)

    matches(scenario, **options)


def test_leaves_that_have_left_the_state_are_freed():
    def body(state):
        made.append(weakref.ref(p := state[1].detach().clone().requires_grad_()))
        return p, torch.sin(state[0] + state[1] + p)

    made = []
    state = checkpointing.gradient_checkpointing((leaf(4), leaf(4)), body, 40, block_size=2)
    gc.collect()
    assert [leaf() for leaf in made if leaf() is not None] == [state[0]]


class Tagged(torch.Tensor):
    pass


class Boxed(torch.Tensor):
    """Wraps another tensor below autograd."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        # Autograd copies a gradient that is still held elsewhere to the device that a leaf reports.
        like = {"dtype": inner.dtype, "device": inner.device}
        return cls._make_wrapper_subclass(cls, inner.shape, inner.stride(), **like)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        convert = torch.utils._pytree.tree_map_only
        args, kwargs = convert(cls, lambda t: t.inner, (args, kwargs or {}))
        return convert(torch.Tensor, cls, func(*args, **kwargs))


@pytest.mark.parametrize("kind", [Tagged, Boxed])
@pytest.mark.parametrize("is_leaf", [True, False])
def test_a_subclass_as_the_state(options, kind, is_leaf):
    def scenario(loop):
        w, values = rotation(), torch.randn(2, 4)
        x = (Boxed(values) if kind is Boxed else values.as_subclass(Tagged)).requires_grad_()
        h = loop(x if is_leaf else x * 1, lambda h: h @ w + 0.1 * h.sin() * (type(h) is kind), 20)
        found = [vars(t).get("inner", t).as_subclass(torch.Tensor) for t in grads(h.sum(), w, x)]
        return type(h) is kind, found

    matches(scenario, **options)


@pytest.mark.parametrize("start", ["leaf", "computed", "constant"])
def test_a_jagged_tensor_as_the_state(options, start):
    def scenario(loop):
        w, values = rotation(), leaf(5, 4)
        given = values if start == "computed" else values.detach()
        x = torch.nested.nested_tensor_from_jagged(given, torch.tensor([0, 2, 5]))
        x = x.detach().requires_grad_() if start == "leaf" else x
        h = loop(x, lambda h: nn.functional.linear(h, w) + 0.1 * h.sin(), 20)
        return grads(h.values().sum(), w, values), x.grad.values() if start == "leaf" else None

    matches(scenario, **options)


def test_a_jagged_tensor_as_a_y():
    def step(h, _):
        h = nn.functional.linear(h, w).sin()
        return h, h

    def scenario(scan):
        x = torch.nested.nested_tensor_from_jagged(leaf(5, 4), torch.tensor([0, 2, 5]))
        return torch.autograd.grad(sum(y.values().sum() for y in scan(x)), w)

    def plainly(h):
        return [h := step(h, None)[0] for _ in range(7)]

    w = rotation()
    ours = lambda x: checkpointing.scan(step, x, length=7, stack=False)[1]
    assert_same(seeded(scenario, ours), seeded(scenario, plainly))


@pytest.mark.parametrize("ignored", ["initial", "captured"])
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_function_upstream_of_an_ignored_input_does_not_run(ignored, create_graph):
    def scenario(loop):
        class Counted(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x * 2

            @staticmethod
            def backward(ctx, grad):
                calls.append(grad)
                return grad * 2 + 1

        w, x, calls = rotation(), leaf(4), []
        start, shift = (Counted.apply(x).sin(), 1)[:: 1 if ignored == "initial" else -1]
        body = lambda state: (state[0] @ w, state[1] + shift)
        h, other = loop((leaf(4), start), body, 7)
        h.sum().backward(retain_graph=True, create_graph=create_graph)
        if create_graph:
            w.grad.square().sum().backward(retain_graph=True)
        first = len(calls), x.grad is None
        return first, grads(other.sum(), x), len(calls)

    assert seeded(scenario, plain_loop)[0] == (0, True)
    matches(scenario)
