"""`torch.func` around a loop."""

import functools
import gc
import types
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import func, nn
from torch.autograd import forward_ad

import checkpointing
from checkpointing import CheckpointError, checkpoint, scan, surrogate_loss, while_loop

from ..loop.guards.changes import FUNCTIONS, OPERATORS, Changing
from ..oracle import (
    assert_same,
    leaf,
    matches,
    plain_scan,
    plain_while,
    refuses,
    rotation,
    scan_matches,
    seeded,
)


def backward(loss, w):
    return torch.autograd.grad(loss.sin().sum(), w)


def second_backward(loss, w):
    return backward(torch.autograd.grad(loss.sum(), w, create_graph=True)[0], w)


def batched(f, randomness="different"):
    return func.vmap(f, (None, 0), randomness=randomness)


def summed(f):
    return lambda *args: f(*args).sin().sum()


def along(f):
    return lambda w, xs: func.jvp(lambda w: f(w, xs), (w,), (w.cos(),))[1]


def pulled_back_twice(f, w, xs):
    value, pull = func.vjp(f, w, xs)
    return value, pull(torch.ones(())), pull(value)


# Each takes `f(w, xs)`, a weight, and a batch of sequences.
TRANSFORMS = {
    "grad": lambda f, w, xs: func.grad(f, (0, 1))(w, xs[0]),
    "vjp": lambda f, w, xs: pulled_back_twice(f, w, xs[0]),
    "jacrev": lambda f, w, xs: func.jacrev(lambda w: f(w, xs[0]) * w[0])(w),
    "jvp": lambda f, w, xs: along(f)(w, xs[0]),
    "jacfwd": lambda f, w, xs: func.jacfwd(f, randomness="same")(w, xs[0]),
    "hessian": lambda f, w, xs: func.jacfwd(func.jacrev(f), randomness="same")(w, xs[0]),
    "vmap of grad": lambda f, w, xs: batched(func.grad(f))(w, xs),
    "vmap of grad, same draws": lambda f, w, xs: batched(func.grad(f), "same")(w, xs),
    "vmap over nothing that the loop reads": lambda f, w, xs: batched(
        func.grad(lambda w, _: f(w, xs[0]))
    )(w, xs),
    "ensemble": lambda f, w, xs: func.vmap(func.grad(f), (2, 0), randomness="different")(
        torch.stack([w, w.T, -w], 2), xs
    ),
    "grad of vmap": lambda f, w, xs: func.grad(summed(batched(f)))(w, xs),
    "backward of vmap": lambda f, w, xs: backward(batched(f)(w, xs), w),
    "second backward of vmap": lambda f, w, xs: second_backward(batched(f)(w, xs), w),
    "backward of grad": lambda f, w, xs: backward(func.grad(f)(w, xs[0]), w),
    "backward of jvp": lambda f, w, xs: backward(along(f)(w, xs[0]), w),
    "grad of grad": lambda f, w, xs: func.grad(summed(func.grad(f)), 1)(w, xs[0]),
    "grad of vmap of grad": lambda f, w, xs: func.grad(summed(batched(func.grad(f))))(w, xs),
    "grad of jvp": lambda f, w, xs: func.grad(along(f))(w, xs[0]),
    "jvp of jvp": lambda f, w, xs: along(along(f))(w, xs[0]),
    "jvp of jvp of grad": lambda f, w, xs: along(along(func.grad(f)))(w, xs[0]),
    "jacrev of jacrev": lambda f, w, xs: func.jacrev(func.jacrev(f))(w, xs[0]),
    "two vmaps": lambda f, w, xs: func.vmap(
        batched(func.grad(f)), (0, None), randomness="different"
    )(torch.stack([w, -w]), xs),
}
COMMON = ["grad", "vmap of grad", "backward of vmap", "hessian", "grad of grad"]


def same_under(name, make_loss, **options):
    """`make_loss(scan)` gives `f(w, xs)`. The generator must end up in the same state, too."""

    def scenario(scan):
        return TRANSFORMS[name](make_loss(scan), rotation(), torch.randn(3, 8, 4)), torch.rand(())

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*torch.func")
        scan_matches(scenario, **(options or {"block_size": 3}))


def recurrent(scan, cell):
    """The loss of a loop whose step is `h = cell(h, x, w)`."""

    def loss(w, xs):
        h, ys = scan(lambda h, x: (cell(h, x, w), h.sin()), w[0].cos(), xs)
        return h.sin().sum() + ys.square().sum()

    return loss


def rotate(h, x, w):
    return h @ w + 0.3 * (h + x).tanh()


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("draws", [False, True])
def test_compositions(name, draws):
    def cell(h, x, w):
        return rotate(h, F.dropout(x + h, 0.3) + torch.randn(4) if draws else x, w)

    same_under(name, lambda scan: recurrent(scan, cell))


@pytest.mark.parametrize(
    "options", [{"block_size": None}, {"block_size": 1}, {"checkpoints": 2}, {"verify": False}]
)
def test_options(options):
    same_under("vmap of grad", lambda scan: recurrent(scan, rotate), **options)


def test_vmap_refuses_a_draw_as_it_does_in_the_plain_loop():
    f = recurrent(scan, lambda h, x, w: rotate(h, x + torch.randn(4), w))
    with pytest.raises(RuntimeError, match="randomness error mode"):
        batched(func.grad(f), "error")(rotation(), torch.randn(3, 8, 4))


class Net(nn.Module):
    def __init__(self, scan):
        super().__init__()
        self.scan, self.linear, self.norm = scan, nn.Linear(4, 4), nn.BatchNorm1d(4, eps=0.1)

    def forward(self, xs):
        def step(h, x):
            return h + self.norm(self.linear(h) + x).sin(), h.square().mean()

        return self.scan(step, xs[0], xs)[1].sum()


@pytest.mark.parametrize("training", [False, True])
def test_an_ensemble_with_batch_norm_through_functional_call(training):
    def scenario(scan):
        nets = [Net(scan).train(training) for _ in range(3)]
        weights, buffers = func.stack_module_state(nets)
        xs = torch.randn(8, 5, 4)
        f = lambda weights, buffers: func.functional_call(nets[0], (weights, buffers), xs)
        func.vmap(f)(weights, buffers).sum().backward()
        return (
            func.vmap(func.grad(f))(weights, buffers),
            [w.grad for w in weights.values()],
            buffers,
        )

    scan_matches(scenario, block_size=3)


def test_a_modules_own_weights_and_buffers_under_vmap():
    def scenario(scan):
        norm, linear, unused = nn.BatchNorm1d(4), nn.Linear(4, 4), leaf(4)

        def step(h, x):
            shift = norm(torch.randn(6, 4)).sum(0) + norm.running_mean + unused.detach()
            return h + (linear(h) + x + shift).sin(), h.sum()

        f = lambda xs: scan(step, xs[0], xs)[1].sum()
        func.vmap(f, randomness="same")(torch.randn(3, 8, 4)).sum().backward()
        return linear.weight.grad, norm.bias.grad, norm.state_dict(), unused.grad

    scan_matches(scenario, block_size=3)


@pytest.mark.parametrize("name", COMMON)
@pytest.mark.parametrize("inner", ["func", "autograd"])
def test_a_body_that_takes_a_gradient(name, inner):
    def cell(h, x, w):
        energy = lambda h: (h @ w + x).sin().square().sum()
        if inner == "func":
            return h - 0.2 * func.grad(energy)(h)
        return h - 0.2 * torch.autograd.grad(energy(h), h, create_graph=True)[0]

    if (name, inner) != ("backward of vmap", "autograd"):  # PyTorch does not allow that one.
        same_under(name, lambda scan: recurrent(scan, cell))


@pytest.mark.parametrize("name", COMMON)
def test_regions_and_loops_inside_the_body(name):
    def make_loss(scan):
        region = (lambda fn: fn) if scan is plain_scan else checkpoint

        def cell(h, x, w):
            layer = region(lambda h: rotate(h, x, w))
            h = h - 0.1 * func.grad(lambda h: layer(layer(h)).sin().sum())(h)
            return scan(lambda h, row: (rotate(h, row, w), h), h, w)[0]

        return recurrent(scan, cell)

    same_under(name, make_loss)


def test_a_transform_around_a_region_inside_an_ordinary_loop():
    def scenario(scan):
        region, w = (lambda fn: fn) if scan is plain_scan else checkpoint, rotation()
        scaled = w * 0.9

        def cell(h, x, w):
            layer = region(lambda h: rotate(h, x, scaled))
            return h - 0.1 * func.vmap(func.grad(lambda h: layer(layer(h)).sin().sum()))(h[None])[0]

        return backward(recurrent(scan, cell)(w, torch.randn(8, 4)), w)

    scan_matches(scenario, block_size=3)


@pytest.mark.parametrize("name", COMMON)
def test_a_state_that_is_updated_in_place(name):
    def make_loss(scan):
        def loss(w, xs):
            def step(state, x):
                state["h"], state["count"] = rotate(state["h"], x, w), state["count"] + 1
                state["total"].add_(state["h"].sin() / state["count"])
                return state, state["h"]

            total = xs[0] * w[0]
            state = {"h": w[1], "total": total, "count": 0, "weight": w}
            assert scan(step, state, xs)[0]["weight"] is w
            return total.square().sum() + state["h"].sum() * state["count"]

        return loss

    same_under(name, make_loss)


@pytest.mark.parametrize("name", COMMON)
def test_a_captured_tensor_that_a_step_puts_in_the_state(name):
    def make_loss(scan):
        def loss(w, xs):
            row = w[0].cos()
            step = lambda state, x: ((rotate(state[0], x * state[1], w), row), state[0])
            return scan(step, (xs[0], xs[1]), xs)[1].sum()

        return loss

    same_under(name, make_loss)


@pytest.mark.parametrize("name", COMMON)
def test_while_loop_and_iterables(name):
    def make_loss(scan_or_plain):
        is_plain = scan_or_plain is plain_scan

        def loss(w, xs):
            body = lambda s: (rotate(s[0], xs[s[1]], w), s[1] + 1)
            h, _ = (plain_while if is_plain else while_loop)(lambda s: s[1] < 7, body, (w[0], 0))
            chunks = ((chunk @ w).sin() for chunk in xs.split(3))
            step = lambda h, chunk: (rotate(h, chunk.sum(0), w), chunk * h)
            h, ys = scan(step, h, chunks, stack=False, block_size=0 if is_plain else 2)
            return h.sum() + torch.cat(ys).sin().sum()

        return loss

    same_under(name, make_loss)


@pytest.mark.parametrize("name", ["grad", "vmap of grad", "backward of vmap", "hessian"])
def test_a_surrogate_loss_is_as_if_it_were_added(name):
    def loss(w, xs, *, explicit):
        def step(h, x):
            h, term = rotate(h, x, w), lambda h: (h @ w).square().sum()
            return (h, term(h)) if explicit else (surrogate_loss(term, h), torch.zeros(()))

        h, terms = (plain_scan if explicit else scan)(step, xs[0], xs, block_size=3)
        return h.sum() + terms.sum()

    w, xs = rotation(), torch.randn(3, 8, 4)
    run = TRANSFORMS[name]
    if name == "backward of vmap":
        run = lambda f, w, xs: torch.autograd.grad(batched(f)(w, xs).sum(), w)
    assert_same(*(run(functools.partial(loss, explicit=flag), w, xs) for flag in (False, True)))


def test_steps_that_no_gradient_reaches_are_not_replayed():
    replayed = []

    def loss(w):
        def step(h, t):
            replayed.extend([t] * checkpointing.is_recomputing())
            return rotate(h.detach() if t == 7 else h, 0.0, w), None

        return scan(step, w[0], range(9), block_size=3)[0].sum()

    func.grad(loss)(rotation())
    assert replayed == [6, 7, 8]


@pytest.mark.parametrize("name", [*COMMON, "grad of vmap of grad"])
def test_only_one_blocks_activations_are_alive(name):
    alive, most = weakref.WeakSet(), [0]

    def cell(h, x, w):
        activation = (h + x).exp()
        alive.add(func.debug_unwrap(activation).untyped_storage())
        most[0] = max(most[0], len(alive))
        return h @ w + 0.1 * activation.sin()

    def peak(block_size):
        most[0] = 0
        f = recurrent(functools.partial(scan, block_size=block_size), cell)
        TRANSFORMS[name](f, rotation(), torch.randn(3, 24, 4))
        return most[0]

    gc.disable()  # A reference cycle would keep a block.
    try:
        assert (peak(4), peak(0)) == (4, 24)
    finally:
        gc.enable()


def changes_a_number():
    box = {"scale": 1.0}

    def cell(h, x, w):
        box["scale"] *= 0.9
        return rotate(h, x * box["scale"], w)

    return cell


def changes_only_the_graph():
    return lambda h, x, w: rotate(h, x, w.detach() if checkpointing.is_recomputing() else w)


def registers_a_hook():
    def cell(h, x, w):
        h.register_hook(lambda grad: 2 * grad)
        return rotate(h, x, w)

    return cell


def hides_a_capture():
    def cell(h, x, w):
        with torch._C.DisableTorchFunction():
            return h @ w

    return cell


def writes_through_a_view():
    def cell(h, x, w):
        w.detach()[0].mul_(0.9)
        return h + (x + w[0]).sin()

    return cell


def adds_a_surrogate():
    return lambda h, x, w: surrogate_loss(torch.sum, rotate(h, x, w))


@pytest.mark.parametrize(
    ("make_cell", "message"),
    [
        (changes_a_number, "different state"),
        (changes_only_the_graph, "different autograd graph"),
        (registers_a_hook, "register_hook"),
        (hides_a_capture, "TorchScript or to an extension"),
        (writes_through_a_view, "through a view"),
        (lambda: lambda h, x, w: rotate(h, x.mul_(2), w), "its x in place"),
        (adds_a_surrogate, "includes a surrogate loss"),
    ],
)
def test_a_body_that_cannot_be_replayed_is_refused(make_cell, message):
    f = recurrent(functools.partial(scan, block_size=3), make_cell())
    with pytest.raises(CheckpointError, match=message):
        func.grad(summed(func.grad(lambda w, xs: f(w * 1, xs * 1))))(rotation(), torch.randn(8, 4))


@pytest.mark.parametrize("block_size", [1, 3])
@pytest.mark.parametrize("name", ["grad", "backward of vmap"])
def test_a_y_that_a_later_step_overwrites_is_refused(name, block_size):
    def loss(w, xs):
        step = lambda h, x: (h.add_(x @ w), h)
        return scan(step, xs[0] * 1, xs, block_size=block_size)[1].sum()

    with pytest.raises(CheckpointError, match="in place"):
        TRANSFORMS[name](loss, rotation(), torch.randn(3, 3, 4))


@pytest.mark.parametrize("name", ["grad", "jvp", "backward of vmap"])
@pytest.mark.parametrize("through", ["state", "closure"])
def test_an_update_of_a_state_tensor_that_is_also_captured_is_refused(name, through):
    def loss(w, xs):
        def step(state, x):
            (state[1] if through == "state" else shift).mul_(0.5)
            return (rotate(state[0], x + shift + state[1], w.detach()), state[1]), None

        shift = torch.ones(4)
        return scan(step, (xs[0], shift), xs, block_size=2)[0][0].sum()

    with pytest.raises(CheckpointError, match="also captures"):
        TRANSFORMS[name](loss, rotation(), torch.randn(3, 8, 4))


def test_the_draws_before_a_failure_stand():
    def after_failure(block_size):
        def cell(h, x, w):
            calls.append(torch.rand(()))
            return h @ w if len(calls) < 6 else None

        torch.manual_seed(0)
        calls, w, xs = [], rotation(), torch.randn(8, 4)
        with pytest.raises(AttributeError):
            func.grad(recurrent(functools.partial(scan, block_size=block_size), cell))(w, xs)
        return torch.rand(())

    assert after_failure(2) == after_failure(0)


def test_activations_that_the_body_keeps_are_refused_and_freed():
    def loss(w):
        kept = []
        cell = lambda h, x, w: kept.append(h.cos()) or rotate(h, x, w)
        cells.add(cell)
        return recurrent(scan, cell)(w, torch.randn(16, 4))

    cells = weakref.WeakSet()
    with pytest.raises(CheckpointError, match="in a list or an attribute"):
        func.grad(loss)(rotation())
    gc.collect()
    assert not cells


@pytest.mark.parametrize("name", COMMON)
def test_a_module_that_leaves_its_result_in_an_attribute(name):
    class Cell(nn.Module):
        def forward(self, h, x, w):
            self.last = rotate(h, x, w)
            return self.last

    same_under(name, lambda scan: recurrent(scan, Cell()), block_size=2)


@pytest.mark.parametrize("name", [*COMMON, "grad of vmap", "backward of jvp"])
@pytest.mark.parametrize("fault", ["cache", "rebound", "detached"])
def test_a_replay_that_finds_an_equal_tensor_with_another_graph_is_refused(name, fault):
    def loss(w, xs):
        def cell(h, x, w):
            if "scale" not in table:
                table["scale"] = w[0].exp()
            return rotate(h, x * table["scale"], w)

        table = {} if fault == "cache" else {"scale": w[0].exp()}
        total = recurrent(functools.partial(scan, block_size=3), cell)(w, xs)
        if fault != "cache":
            table["scale"] = table["scale"].clone() if fault == "rebound" else w[0].detach().exp()
        return total

    # PyTorch itself is the first to refuse a wrapper that has no graph and is of the wrong level.
    message = "wrapper" if (name, fault) == ("hessian", "detached") else "other tensors"
    with pytest.raises(RuntimeError, match=message):
        TRANSFORMS[name](loss, rotation(), torch.randn(3, 8, 4))


@pytest.mark.parametrize("name", [*COMMON, "grad of vmap", "no transform"])
def test_items_whose_borrowed_weights_the_step_reads(name):
    class Stack(nn.ModuleList):
        def forward(self, h, block_size):
            step = lambda h, layer: (F.linear(h, layer.weight).sin(), None)
            return scan(step, h, self, block_size=block_size)[0].sum()

    def loss(w, xs, block_size):
        weights = {f"{index}.weight": w * (1 + index / 5) for index in range(5)}
        return func.functional_call(stack, weights, (xs[0], block_size))

    stack, w, xs = Stack(nn.Linear(4, 4) for _ in range(5)), rotation(), torch.randn(3, 8, 4)
    run = TRANSFORMS.get(name, lambda f, w, xs: backward(f(w, xs), w))
    assert_same(*(run(functools.partial(loss, block_size=size), w, xs) for size in (2, 0)))


@pytest.mark.parametrize("name", [*COMMON, "no transform"])
def test_a_generator_of_objects_with_stacked_ys(name):
    def loss(w, xs, block_size):
        batches = (types.SimpleNamespace(x=x @ w) for x in xs)
        step = lambda h, batch: (rotate(h, batch.x, w), h.sin())
        return scan(step, w[0], batches, block_size=block_size)[1].sum()

    w, xs = rotation(), torch.randn(3, 8, 4)
    run = TRANSFORMS.get(name, lambda f, w, xs: backward(f(w, xs[0]), w))
    assert_same(*(run(functools.partial(loss, block_size=size), w, xs) for size in (3, 0)))


@pytest.mark.parametrize("name", COMMON)
def test_a_residual_that_is_added_in_place(name):
    def loss(w, xs, block_size):
        h = xs[0] * w[0]
        for x in xs[:3]:
            h += checkpoint(lambda h: (h + x).sin() @ w, block_size=block_size)(h)
        return h.sin().sum()

    w, xs, run = rotation(), torch.randn(3, 8, 4), TRANSFORMS[name]
    assert_same(*(run(functools.partial(loss, block_size=size), w, xs) for size in (1, 0)))


@pytest.mark.parametrize("name", ["grad", "backward of vmap"])
def test_results_that_overlap_cannot_be_updated(name):
    def loss(w, xs):
        whole, part = checkpoint(lambda h: (z := h @ w, z[:2]))(xs[0])
        whole.mul_(3)
        return part.square().sum()

    with pytest.raises(RuntimeError, match=r"is a view|overlap in memory"):
        TRANSFORMS[name](loss, rotation(), torch.randn(3, 8, 4))


def test_a_preallocated_output_is_said_to_save_nothing():
    def loss(w):
        def step(state, t):
            state[1][t, :4] = h = rotate(state[0], 0.0, w)
            return (h, state[1]), None

        return scan(step, (w[0], torch.zeros(16, 1 << 14)), range(16))[0][1].sum()

    with pytest.warns(UserWarning, match="saves no memory"):
        func.grad(loss)(rotation())


@pytest.mark.parametrize(
    "option", [{"memory_budget": "1GB"}, {"compile": True}, {"offload": "disk"}]
)
def test_an_option_that_does_not_apply_is_named(option):
    with pytest.warns(UserWarning, match=f"ignores {next(iter(option))}") as caught:
        func.grad(recurrent(functools.partial(scan, **option), rotate))(rotation(), leaf(8, 4))
    assert caught[0].filename == __file__


@pytest.mark.parametrize("name", ["jvp", "dual", "vmap"])
def test_without_a_graph_each_step_runs_once(name):
    def scenario(scan):
        calls, w, xs = [], rotation().detach(), torch.randn(3, 8, 4)
        f = recurrent(scan, lambda h, x, w: calls.append(0) or rotate(h, x, w))
        run = {"jvp": lambda: along(f)(w, xs[0]), "vmap": lambda: batched(f)(w, xs)}
        return run.get(name, lambda: dual_derivative(f, w, xs[0]))(), len(calls)

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "this loop")
        scan_matches(scenario, block_size=3)


def dual_derivative(f, w, xs):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(w, w.cos()), xs)).tangent


@pytest.mark.parametrize("run", [dual_derivative, lambda f, w, xs: func.functionalize(f)(w, xs)])
def test_other_transforms_run_the_plain_loop_and_say_so(run):
    def scenario(scan):
        return backward(run(recurrent(scan, rotate), w := rotation(), torch.randn(8, 4)), w)

    with pytest.warns(UserWarning, match="saves no memory"):
        assert_same(seeded(scenario, scan), seeded(scenario, plain_scan))


def pulled_back_later(transform, f, *weights):
    """Runs `f` under `transform` now. The function that it returns takes the gradients."""
    if transform.startswith("backward"):
        weights = [w.detach().requires_grad_() for w in weights]
    inner = {
        "vmap": lambda *ws: func.vmap(lambda h: f(h, *ws))(torch.eye(4)[:3]).sum(),
        "jvp": lambda *ws: func.jvp(lambda h: f(h, *ws), (torch.ones(4),), (torch.ones(4),))[1],
        "primal": lambda *ws: func.jvp(lambda h: f(h, *ws), (torch.ones(4),), (torch.ones(4),))[0],
        "nothing": lambda *ws: f(torch.ones(4), *ws),
    }[transform.split()[-1]]
    if transform.startswith("backward"):
        return functools.partial(torch.autograd.grad, inner(*weights), weights)
    return functools.partial(func.vjp(inner, *weights)[1], torch.ones(()))


LATER = [
    "vjp of nothing",
    *(f"{a} of {b}" for a in ("vjp", "backward") for b in ("vmap", "jvp", "primal")),
]


def with_a_knob(transform, case, *, changes, nested=False):
    def scenario(loop):
        def f(h, a, b):
            body = changing.body(a, b)
            if nested:
                return loop((0, h @ a), lambda state: loop(state, body, 4), 2)[1].sum()
            return loop((0, h @ a), body, 8)[1].sum()

        changing, a = Changing(case, 7), rotation().detach()
        pull_back = pulled_back_later(transform, f, a, a.clone())
        if changes:
            changing.change()
        return pull_back()

    return scenario


@pytest.mark.host
@pytest.mark.parametrize("transform", LATER)
@pytest.mark.parametrize("name", OPERATORS)
def test_a_change_that_only_the_gradient_shows(name, transform):
    matches(with_a_knob(transform, OPERATORS[name], changes=False))
    refuses(with_a_knob(transform, OPERATORS[name], changes=True), "different autograd graph")


@pytest.mark.host
@pytest.mark.parametrize("transform", ["vjp of nothing", "backward of vmap"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_change_of_what_a_function_keeps(name, transform):
    matches(with_a_knob(transform, FUNCTIONS[name], changes=False))
    refuses(with_a_knob(transform, FUNCTIONS[name], changes=True), "different autograd graph")


@pytest.mark.parametrize("transform", LATER)
@pytest.mark.parametrize("name", ["a number", "a detach"])
def test_such_a_change_in_an_inner_loop(name, transform):
    case = functools.partial(with_a_knob, transform, OPERATORS[name], nested=True)
    matches(case(changes=False))
    refuses(case(changes=True), "different autograd graph")
