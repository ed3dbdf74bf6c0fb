"""A replay that gives the same values through another graph is refused."""

import functools
import itertools
import tracemalloc
import types

import pytest
import torch
from torch import nn

from checkpointing import (
    CheckpointError,
    _native,
    checkpoint,
    gradient_checkpointing,
    is_recomputing,
    rematerialize,
    scan,
)
from tests.loop.guards.changes import (
    FUNCTIONS,
    HOOKS,
    OPERATORS,
    OUTSIDE_TRANSFORMS,
    SCRIPT,
    Changing,
    frozen_pair,
    half,
    hooked,
    opaquely,
    ramp,
    through,
    updated_through_a_view,
    workspace,
)
from tests.oracle import grads, leaf, matches, refuses, rotation

ANOTHER_GRAPH = "different autograd graph"


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("at", [0, 4, 9])
def test_a_detach_in_one_step_of_the_forward_pass(schedule, at, create_graph):
    w, calls = rotation(), itertools.count()

    def body(s):
        h = torch.sin((s[0].detach() if next(calls) == at else s[0]) @ w)
        return h, s[1] + h.sum()

    _, total = gradient_checkpointing((leaf(4), leaf()), body, 14, **schedule)
    if "memory_budget" in schedule and not create_graph:  # Nothing is replayed.
        torch.autograd.grad(total, w)
        return
    with pytest.raises(CheckpointError, match=f"step {at} gave a {ANOTHER_GRAPH}"):
        torch.autograd.grad(total, w, create_graph=create_graph)


@pytest.mark.parametrize("static", [False, True])
def test_adapters_that_start_at_zero_and_take_turns(static):
    adapters, calls = [torch.zeros(4, requires_grad=True) for _ in range(2)], itertools.count()
    body = lambda h: torch.sin(h + adapters[next(calls) % 2])
    out = gradient_checkpointing(leaf(4), body, 9, block_size=3, static=static)
    with pytest.raises(CheckpointError, match="other captured tensors"):
        out.sum().backward()


def test_a_change_inside_an_inner_region():
    w, settings = rotation(), {"truncate": True}
    inner = checkpoint(lambda h: h + torch.sin((h.detach() if settings["truncate"] else h) @ w))
    out = gradient_checkpointing(leaf(4), inner, 7, block_size=3)
    settings["truncate"] = False
    with pytest.raises(CheckpointError, match=ANOTHER_GRAPH):
        out.sum().backward()


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, factor):
        ctx.factor = factor
        return h.clone()

    @staticmethod
    def backward(ctx, grad):
        return -ctx.factor * grad, None


@pytest.mark.parametrize(
    "estimator",
    [
        Reversal.apply,
        lambda h, tau: h.detach() + (h / tau - (h / tau).detach()),
        lambda h, tau: h.detach().add(h - h.detach(), alpha=tau),
    ],
)
def test_a_constant_that_only_the_gradient_sees(estimator):
    w, config = rotation(), types.SimpleNamespace(tau=2.0)
    out = gradient_checkpointing(leaf(4), lambda h: estimator(h, config.tau) @ w, 7, block_size=3)
    config.tau = 0.5
    with pytest.raises(CheckpointError, match="other constants"):
        out.sum().backward()


def test_where_a_boundary_lies_is_no_difference(schedule):
    def scenario(loop):
        w, kick = rotation(), leaf(4)

        def body(s):
            view, carried, h = s
            view.add_(torch.sin(h + carried + kick))
            return torch.cat([view, h])[1:5], kick, torch.sin(view.clone() @ w)

        return grads(loop((leaf(4) * 1, leaf(4), leaf(4)), body, 11)[2].sum(), w, kick)

    matches(scenario, **schedule)


def test_a_scripted_cell_that_is_optimised_after_its_first_calls():
    def scenario(loop):
        cell = torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh()))
        out = loop(leaf(5, 4), lambda h: h + cell(h), 9)
        cell.eval()
        return grads(out.square().sum(), *cell.parameters()), list(cell.buffers())

    matches(scenario)


CHANGES = {**OPERATORS, **FUNCTIONS, **OUTSIDE_TRANSFORMS, **HOOKS}


def with_a_knob(case, at, *, changes, steps=12, create_graph=False):
    def scenario(loop):
        changing, a = Changing(case, at), rotation()
        b = a.detach().clone().requires_grad_()
        _, h = loop((0, leaf(4) * 1), changing.body(a, b), steps)
        if changes:
            changing.change()
        return torch.autograd.grad(h.sum(), (a, b), create_graph=create_graph)

    return scenario


@pytest.mark.host
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize(("at", "steps"), [(0, 1), (3, 12), (11, 12)])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_that_only_the_gradient_of_one_step_shows(name, at, steps, create_graph):
    case = functools.partial(with_a_knob, CHANGES[name], at, steps=steps, create_graph=create_graph)
    matches(case(changes=False))
    if (name, at) == ("a hook on the state", 0):  # The forward pass has put it on the original.
        matches(case(changes=True))
    else:
        refuses(case(changes=True), f"step {at} gave a {ANOTHER_GRAPH}")


@pytest.mark.host
@pytest.mark.parametrize(
    "name",
    [
        "a number",
        "a mask",
        "equal weights",
        "a hook is dropped",
        "a tensor in a hook",
        "the end of a frozen parameter",
    ],
)
def test_such_a_change_in_an_inner_loop(name):
    def nested(changes):
        def scenario(loop):
            def twice(state, body, steps):
                return loop(state, lambda state: loop(state, body, 4), steps // 4)

            return with_a_knob(CHANGES[name], 6, changes=changes)(twice)

        return scenario

    matches(nested(changes=False))
    refuses(nested(changes=True), ANOTHER_GRAPH)


@pytest.mark.parametrize("create_graph", [False, True])
def test_an_argument_of_compiled_code(create_graph):
    compiled = torch.compile(lambda h, factor: through(h, h * factor), backend="aot_eager")
    case = (lambda knob, h, a, b: compiled(h, knob), lambda: (0.5, 0.6))
    if not create_graph:  # Compiled code has no second derivative.
        matches(with_a_knob(case, 5, changes=False))
    with pytest.raises(CheckpointError, match=f"step 5 gave a {ANOTHER_GRAPH}"):
        with_a_knob(case, 5, changes=True, create_graph=create_graph)(gradient_checkpointing)


@pytest.mark.parametrize("place", ["state", "xs"])
def test_equal_inputs_that_swap_places(place):
    def scenario(scan, changes):
        def step(state, x):
            h, *pair = state
            first, second = (pair if place == "state" else x)[:: knobs["order"]]
            return (torch.sin(h + first) * second + h, *pair), None

        knobs, a = {"order": 1}, leaf(9, 4)
        b = a.detach().clone().requires_grad_()
        (h, _, _), _ = scan(step, (leaf(4), a[0], b[0]), (a, b), block_size=3)
        knobs["order"] = -1 if changes else 1
        return grads(h.sum(), a, b)

    scenario(scan, changes=False)
    with pytest.raises(CheckpointError, match="in another order"):
        scenario(scan, changes=True)


@pytest.mark.parametrize("at", range(7))
@pytest.mark.parametrize("name", ["a detach", "equal weights"])
def test_a_change_in_a_step_that_updates_a_view_from_the_state(name, at):
    def updating(knob, h, a, b):
        return CHANGES[name][0](knob, h.add_(1), a, b)

    def case(changes):
        def scenario(loop):
            def with_views(state, body, steps):
                return loop(state, lambda s: (s[0] + 1, body(s)[1].repeat(2)[2:6]), steps)

            return with_a_knob((updating, CHANGES[name][1]), at, changes=changes)(with_views)

        return scenario

    matches(case(changes=False))
    refuses(case(changes=True), f"step {at} gave a {ANOTHER_GRAPH}")


def test_an_update_of_one_of_two_views_on_a_base_is_no_difference(schedule):
    def scenario(loop):
        def body(s):
            s[0].add_(w[0])
            both = torch.cat([torch.sin(s[0] @ w), s[1] @ w + s[0]])
            return both[:4], both[4:]

        w = rotation()
        return grads(sum(loop((leaf(4) * 1, leaf(4)), body, 11)).sum(), w)

    matches(scenario, **schedule)


def test_a_gradient_through_the_update_of_a_view_is_no_difference(schedule):
    def scenario(loop):
        def body(h):
            kick = w[0] * 2
            (slope,) = torch.autograd.grad(h.add_(kick).sin().sum(), kick, create_graph=True)
            return torch.cat([h @ w, slope])[2:6]

        w = rotation()
        return grads(loop(leaf(4) * 1, body, 11).sum(), w)

    matches(scenario, **schedule)


def test_a_hook_or_a_compiled_call_for_a_log_is_no_difference(schedule):
    def scenario(loop):
        def body(h):
            if not is_recomputing():
                log.append(hooked(SCRIPT.scale(h, float(len(log))), half).sum().item())
            return torch.sin(h @ w)

        w, log = rotation(), []
        return grads(loop(leaf(4), body, 11).sum(), w)

    matches(scenario, **schedule)


def test_a_hook_that_counts_its_calls_is_no_difference(schedule):
    def scenario(loop):
        def counting():
            def hook(grad):
                nonlocal calls
                calls += 1

            calls = 0
            return hook

        w, hook = rotation(), counting()
        return grads(loop(leaf(4), lambda h: hooked(torch.sin(h @ w), hook), 11).sum(), w)

    matches(scenario, **schedule)


@pytest.mark.host
def test_a_workspace_and_an_accumulator_of_a_function_are_no_constants(schedule):
    class WithWorkspace(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h, total):
            ctx.save_for_backward(workspace(8), workspace(8).float())
            ctx.total = total
            return h.clone()

        @staticmethod
        def backward(ctx, grad):
            ctx.total.add_(grad)
            return grad, None

    def scenario(loop):
        w, total = rotation(), torch.zeros(20_000, 4)
        body = lambda h: torch.sin(WithWorkspace.apply(h, total) @ w)
        return grads(loop(leaf(4), body, 11).sum(), w)

    matches(scenario, **schedule)


@pytest.mark.host
def test_other_rounding_that_flips_an_element_of_a_mask_is_no_difference():
    def scenario(loop):
        def body(h):
            h = torch.sin(h @ w)
            near_zero = h - h.detach() * (torch.arange(4) == 0) * (torch.arange(100) == 0)[:, None]
            near_zero = near_zero + (1e-13 if is_recomputing() else -1e-13)
            return h + near_zero.detach().norm().item() * 1e-3 * h + 1e-12 * (near_zero > 0) * h

        w = rotation()
        return grads(loop(leaf(100, 4), body, 11).sum(), w)

    matches(scenario, tolerance=1e-7)


def test_constants_that_differ_in_each_step_take_little_memory():
    def kept(steps):
        tracemalloc.start()
        out = gradient_checkpointing((0, leaf(4)), body, steps, block_size=steps // 2)
        size = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        del out
        return size

    w = rotation()
    body = lambda s: (s[0] + 1, s[1] @ w * (1 + 1 / (s[0] + 1)))
    kept(200)
    assert kept(2200) - kept(200) < 2000 * 100


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("at", [0, 4, 11])
@pytest.mark.parametrize(
    "name",
    [
        "a scalar tensor",
        "a permuted tensor",
        "a mask",
        "a tensor that a Function saves",
        "an index tensor",
        "one element of a matrix",
        "the end of a frozen parameter",
        "a tensor in a hook",
        "a packed tensor",
        "a tensor for TorchScript",
    ],
)
def test_a_tensor_on_any_device(name, at, create_graph):
    case = functools.partial(with_a_knob, CHANGES[name], at, create_graph=create_graph)
    matches(case(changes=False))
    refuses(case(changes=True), ANOTHER_GRAPH)


def test_a_compiled_call_in_a_step_that_updates_a_view_is_no_difference(schedule):
    def scenario(loop):
        def body(h):
            return torch.sin(SCRIPT.scale(h.add_(w[0]), 0.5) @ w).repeat(2)[2:6]

        w = rotation()
        return grads(loop(leaf(4) * 1, body, 11).sum(), w)

    matches(scenario, **schedule)


def test_a_proxy_for_a_tensor_that_the_state_holds_is_no_difference(schedule):
    def scenario(loop):
        w, kick = rotation(), hooked(leaf(4), half)
        body = lambda s: (kick, torch.sin((s[0] + s[1]) @ w))
        return grads(loop((leaf(4), leaf(4)), body, 11)[1].sum(), w, kick)

    matches(scenario, **schedule)


@pytest.mark.host
@pytest.mark.parametrize("place", ["captured", "state"])
def test_a_large_constant_that_steps_update_through_data_is_read_again(place):
    def scenario(loop):
        def body(state):
            table = captured if place == "captured" else state[1]
            h = torch.sin(state[0] + 0 * (state[0] * table).mean())
            table.data.add_(1)
            return h, state[1]

        x, captured = leaf(1), torch.zeros(20_000)
        return grads(loop((x, torch.zeros(20_000)), body, 9)[0].sum(), x)

    matches(scenario, block_size=9)


@pytest.mark.parametrize("name", ["a permuted tensor", "an index tensor", "a tensor on ctx"])
def test_a_tensor_on_any_device_under_a_transform(name):
    def case(changes):
        def scenario(loop):
            def loss(a):
                _, h = loop((0, initial), changing.body(a, a), 12)
                if changes:
                    changing.change()
                return h.sum()

            changing, initial = Changing(CHANGES[name], 4), torch.randn(4)
            return torch.func.grad(loss)(rotation().detach())

        return scenario

    matches(case(changes=False))
    refuses(case(changes=True), ANOTHER_GRAPH)


@pytest.mark.parametrize("hooks", [opaquely, torch.autograd.graph.save_on_cpu])
@pytest.mark.parametrize(
    "name", ["a permuted tensor", "the end of a frozen parameter", "a tensor that a Function saves"]
)
def test_a_tensor_that_hooks_around_the_loop_have_packed(name, hooks):
    def case(changes):
        def scenario(loop):
            return with_a_knob(CHANGES[name], 4, changes=changes)(hooks_around(loop))

        return scenario

    def hooks_around(loop):
        def hooked_loop(*arguments):
            with hooks():
                return loop(*arguments)

        return hooked_loop

    matches(case(changes=False))
    refuses(case(changes=True), ANOTHER_GRAPH)


@pytest.mark.host
def test_a_tensor_that_a_rematerialized_part_of_the_step_saves():
    def step(knob, h, a, b):
        with rematerialize():
            return through(h, h * knob)

    case = functools.partial(with_a_knob, (step, lambda: (ramp(4), ramp(4) * 2)), 4)
    matches(case(changes=False))
    refuses(case(changes=True), ANOTHER_GRAPH)


@pytest.mark.host
def test_an_attribute_of_a_scripted_module():
    class Cell(nn.Module):
        def __init__(self):
            super().__init__()
            self.factor, self.calls, self.epoch = 0.5, 0, 0

        def forward(self, h):
            self.calls += 1
            return h.detach() + self.factor * (h - h.detach())

    def case(factor):
        def scenario(loop):
            cell, x = torch.jit.script(Cell()), leaf(4)
            out = loop(x, cell, 7)
            cell.factor, cell.epoch = factor, 1
            return grads(out.sum(), x)

        return scenario

    matches(case(0.5))
    refuses(case(0.6), ANOTHER_GRAPH)


@pytest.mark.host
def test_a_sparse_constant():
    step = lambda knob, h, a, b: through(h, torch.sparse.mm(knob, h[:, None])[:, 0])
    values = lambda: (torch.eye(4).to_sparse(), torch.eye(4).flip(0).to_sparse())
    matches(with_a_knob((step, values), 4, changes=False))
    refuses(with_a_knob((step, values), 4, changes=True), ANOTHER_GRAPH)


def test_a_workspace_and_an_address_under_vmap_are_no_difference():
    class Sine(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(h):
            return h.sin(), workspace(8)

        @staticmethod
        def setup_context(ctx, inputs, outputs):
            ctx.mark_non_differentiable(outputs[1])
            ctx.save_for_backward(inputs[0], outputs[1])
            ctx.key = id(inputs[0])

        @staticmethod
        def backward(ctx, grad, _):
            return grad * ctx.saved_tensors[0].cos()

    def scenario(loop):
        w = rotation()
        run = torch.func.vmap(lambda x: loop(x, lambda h: Sine.apply(h @ w)[0], 7))
        return grads(run(torch.randn(3, 4)).sum(), w)

    matches(scenario)


def test_a_mask_of_a_function_that_other_rounding_flips_is_no_difference():
    class Gate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h):
            noise = 1e-13 if is_recomputing() else -1e-13
            ctx.mask = h * (torch.arange(400).view(100, 4) > 0) + noise > 0
            return h + noise

        @staticmethod
        def backward(ctx, grad):
            return grad * (1 + 1e-12 * ctx.mask.to(grad.dtype))

    def scenario(loop):
        w = rotation()
        return grads(loop(leaf(100, 4), lambda h: Gate.apply(torch.sin(h @ w)), 11).sum(), w)

    matches(scenario, tolerance=1e-7)


@pytest.mark.host
def test_a_function_in_a_rematerialized_part_finds_the_tensor_that_it_saved():
    class Tagged(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h, factor):
            h.tag = 0.5
            ctx.save_for_backward(h, factor)
            return h.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0].tag, None

    def scenario(loop):
        def body(h):
            with rematerialize():
                return Tagged.apply(torch.sin(h @ w), ramp(4))

        w = rotation()
        return grads(loop(leaf(4), body, 7).sum(), w)

    matches(scenario)


def test_an_equal_copy_of_a_frozen_parameter_is_no_difference():
    step, _ = CHANGES["the end of a frozen parameter"]
    copies = lambda: (frozen_pair(10_000)[0], frozen_pair(10_000)[0])
    matches(with_a_knob((step, copies), 4, changes=True))


@pytest.mark.host
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize(
    "values", [lambda: (0.5, 0.6), lambda: (2, 3), lambda: (ramp(4), ramp(4) * 2)]
)
def test_an_entry_that_compiled_code_reads(values, warm, backend):
    def case(changes):
        def scenario(loop):
            torch.compiler.reset()
            first, later = values()
            config, x, w = {"factor": first}, leaf(4), rotation()
            cell = torch.compile(lambda h: through(h, h * config["factor"]) @ w, backend=backend)
            for config["factor"] in [later, first] * warm:  # The number becomes an input.
                cell(x * 1)
            out = loop(x * 1, cell, 7)
            config["factor"] = later if changes else first
            return grads(out.sum(), x, w)

        return scenario

    matches(case(changes=False))
    refuses(case(changes=True), ANOTHER_GRAPH)


@pytest.mark.host
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_recompiling_counting_and_logging_in_compiled_code_are_no_difference(backend):
    def scenario(loop):
        def cell(h, t):
            counts["calls"] += 1
            h = torch.sin(h @ w * rates[0]) * (1 + t / 10)
            is_new = not is_recomputing()
            h = torch.cat([h, h[:1] / 2])
            if is_new:
                log.append(h.detach().sum())
            return h

        def body(state):
            t, h = state
            rates[0] = 1 + t / 20
            return t + 1, compiled(h, t)

        torch.compiler.reset()
        w, counts, rates, log = rotation(), {"calls": 0}, [1.0], []
        compiled = torch.compile(cell, backend=backend)
        return grads(loop((0, leaf(2, 4)), body, 7)[1].sum(), w)

    matches(scenario)


@pytest.mark.parametrize("at", range(7))
@pytest.mark.parametrize("options", [{"block_size": 3}, {"checkpoints": 2}])
@pytest.mark.parametrize("views", ["none", "one"])
def test_the_constant_of_an_update_of_a_view(views, options, at):
    if _native.implementation().NAME == "python":
        pytest.skip("PyTorch shows that constant only to C++")

    def step(knob, h, a, b):
        if views == "none":
            return updated_through_a_view(knob, h, a, b)
        return h.add_(a[0] - a[0].detach(), alpha=knob)

    def case(changes):
        def scenario(loop):
            def with_views(state, body, steps):
                return loop(state, lambda s: (s[0] + 1, body(s)[1].repeat(2)[2:6]), steps)

            return with_a_knob((step, lambda: (0.5, 0.6)), at, changes=changes)(with_views)

        return scenario

    matches(case(changes=False), **options)
    refuses(case(changes=True), f"step {at} gave a {ANOTHER_GRAPH}", **options)


@pytest.mark.parametrize("at", range(2, 7))  # Only the forward pass has a boundary before step 1.
@pytest.mark.parametrize("options", [{"block_size": 3}, {"checkpoints": 2}])
def test_a_constant_beside_an_update_of_one_of_two_views_on_a_base(options, at):
    def case(changes):
        def scenario(loop):
            def body(s):
                t, first, second = s
                first.add_(w[0])
                first = through(first, first * (knobs["factor"] if t == at else 0.5))
                both = torch.cat([torch.sin(first @ w), second @ w + first])
                return t + 1, both[:4], both[4:]

            w, knobs = rotation(), {"factor": 0.5}
            _, first, second = loop((0, leaf(4) * 1, leaf(4)), body, 9)
            knobs["factor"] = 0.6 if changes else 0.5
            return grads((first + second).sum(), w)

        return scenario

    matches(case(changes=False), **options)
    refuses(case(changes=True), f"step {at} gave a {ANOTHER_GRAPH}", **options)


@pytest.mark.host
def test_a_count_and_a_running_maximum_that_compiled_code_reads_are_no_difference():
    def scenario(loop):
        def cell(h):
            h = torch.sin(h @ w) * (0.5 if log["updates"] < 1000 else 1.0)
            if (size := h.abs().max().item()) > log["largest"]:
                log["largest"] = size
            return h + h.cos()

        torch.compiler.reset()
        w, log = rotation(), {"updates": 2, "largest": 0.0}
        h = loop(leaf(4), torch.compile(cell, backend="aot_eager"), 20)
        log["updates"] += 1
        return grads(h.sum(), w)

    matches(scenario)
