"""What a trace of operations would miss makes a loop run eagerly, and so rightly."""

import functools

import pytest
import torch
from torch import nn
from torch.autograd import Function
from torch.nn.functional import dropout

import checkpointing
from tests.compile.scenarios import compiled_matches, through
from tests.oracle import (
    assert_same,
    grads,
    leaf,
    plain_scan,
    plain_while,
    rotation,
    scan_matches,
    seeded,
)

pytestmark = [
    pytest.mark.usefixtures("compiled_graphs"),
    pytest.mark.filterwarnings("ignore:compile=True"),
]
MODES = pytest.mark.parametrize(
    ("steps", "options"), [(14, {"compile": True}), (200, {})], ids=["compiled", "long"]
)


READS = {
    "torch.tensor": lambda h, x: h * torch.tensor([x[0, 0].cos(), x[0, 0].sin(), 1.0, 2.0]),
    "new_tensor": lambda h, x: h * h.new_tensor([x[0, 0]]),
    "list index": lambda h, x: h[:, [x[0].argmax(), x[1].argmax(), 0, 1]],
    "tensor_split": lambda h, x: h + h.tensor_split(x[0].argmax()[None] + 1, dim=1)[0].sum(),
}


@pytest.mark.parametrize("name", READS)
@pytest.mark.eager
def test_values_read_below_the_dispatcher_are_not_frozen(name):
    compiled_matches(functools.partial(through, READS[name]))


@pytest.mark.eager
def test_straight_through_by_assigning_data():
    def rounded(h, x):
        out = h + x
        out.data = out.data.round()
        return out

    compiled_matches(functools.partial(through, rounded))


@MODES
@pytest.mark.eager
def test_running_average_by_assigning_data(steps, options):
    def scenario(scan):
        w, h, mean = rotation(), leaf(4), torch.zeros(4)

        def step(h, x):
            mean.data = 0.999 * mean.data + 0.001 * h.data
            return (h @ w + x).sin(), h

        scan(step, h, torch.randn(steps, 4))
        return mean.clone(), mean.is_inference()

    scan_matches(scenario, **options)


@MODES
@pytest.mark.eager
def test_assigning_grad(steps, options):
    def scenario(scan):
        w, h, p = rotation(), leaf(4), leaf(4)
        p.grad = torch.zeros(4)

        def step(h, x):
            p.grad = p.grad + x
            return (h @ w + x).sin(), h

        scan(step, h, torch.randn(steps, 4))
        return p.grad

    scan_matches(scenario, **options)


@pytest.mark.eager
def test_backward_that_accumulates_a_gradient_itself():
    def scenario(scan):
        w, h = rotation(), leaf(4)
        w.grad = torch.zeros(4, 4)

        class Product(Function):
            @staticmethod
            def forward(ctx, h):
                ctx.save_for_backward(h)
                return h @ w

            @staticmethod
            def backward(ctx, g):
                w.grad = w.grad + torch.outer(ctx.saved_tensors[0], g)
                return w @ g

        out, _ = scan(lambda h, x: (Product.apply(h) + x, h), h, torch.randn(14, 4))
        return grads(out.sum(), w, h)

    compiled_matches(scenario)


def forked(h, x):
    with torch.random.fork_rng(devices=[]):
        return h + torch.randn(4)


def same_mask_twice(h, x):
    state = torch.get_rng_state()
    h = dropout(h, 0.5)
    torch.set_rng_state(state)
    return h + dropout(x, 0.5)


GENERATOR = torch.Generator()


def reseeded(h, x):
    return h + torch.randn(4, generator=GENERATOR.manual_seed(3))


def fresh(h, x):
    return h + torch.randn(4, generator=torch.Generator().manual_seed(3))


@pytest.mark.parametrize("extra", [forked, same_mask_twice, reseeded, fresh])
@pytest.mark.eager
def test_body_that_sets_a_generator(extra):
    compiled_matches(functools.partial(through, extra))


def test_condition_that_changes_a_value_and_changes_it_back():
    def scenario(while_loop):
        w, h, scale = rotation(), leaf(4), [1.0]

        def condition(state):
            scale[0] = 2.0 if 6 <= state[0] < 9 else 1.0
            return state[0] < 14

        body = lambda s: (s[0] + 1, (s[1] @ w * scale[0]).sin())
        return grads(while_loop(condition, body, (torch.tensor(0), h))[1].sum(), w, h)

    ours = functools.partial(checkpointing.while_loop, compile=True)
    with pytest.raises(checkpointing.CheckpointError, match="cond_fn changed"):
        assert_same(seeded(scenario, ours), seeded(scenario, plain_while))


@pytest.mark.eager
def test_saved_buffer_updated_through_data():
    def scenario(scan):
        w, h, gain = rotation(), leaf(4), torch.ones(4)

        def step(h, x):
            gain.data.mul_(0.9).add_(0.1 * x)
            return (h @ w * gain).sin(), h

        return grads(scan(step, h, torch.randn(14, 4))[0].sum(), w, h), gain

    compiled_matches(scenario)


@MODES
@pytest.mark.eager
def test_final_state_keeps_its_views(steps, options):
    def scenario(scan):
        w = rotation()
        step = lambda s, x: ((h := (s[0] @ w + x).sin(), h[:2]), x)
        out, _ = scan(step, (leaf(4), leaf(2)), torch.randn(steps, 4))
        out[0].detach().zero_()
        return out

    scan_matches(scenario, **options)


@pytest.mark.parametrize("penalty", [0.0, 0.01], ids=["stays_none", "value"])
@pytest.mark.eager
def test_function_that_does_not_materialize_gets_none(penalty):
    class Neuron(Function):
        @staticmethod
        def forward(ctx, v, threshold):
            ctx.set_materialize_grads(False)
            ctx.save_for_backward(v)
            return v.clone(), (v > threshold).to(v)

        @staticmethod
        def backward(ctx, of_v, of_spike):
            if of_spike is None:
                return of_v, None
            total = of_spike + penalty * ctx.saved_tensors[0]
            return total if of_v is None else total + of_v, -of_spike

    def scenario(scan):
        w, h, threshold = rotation(), leaf(4), leaf(4)
        out, _ = scan(lambda h, x: Neuron.apply(h @ w + x, threshold), h, torch.randn(14, 4))
        return grads(out.sum(), w, h, *([] if penalty else [threshold]))

    compiled_matches(scenario)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("case", ["padding", "empty_row", "autocast"])
@pytest.mark.parametrize("static", [False, True])
def test_long_loops_stay_off_the_transformer_fast_path(case, static):
    def scenario(scan):
        net = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).float().eval()
        if case == "padding":
            net = nn.TransformerEncoder(net, 1, mask_check=False).eval()
        mask = torch.tensor([[0, 0, 1], [case == "empty_row"] * 3]).bool()
        mask = None if case == "autocast" else mask
        h, xs = leaf(2, 3, 4).float(), torch.randn(200, 2, 3, 4).float()
        with torch.autocast("cpu", torch.bfloat16, enabled=case == "autocast"):
            _, ys = scan(lambda h, x: (h := net(h + x, src_key_padding_mask=mask), h), h, xs)
        return ys.detach()

    ours = functools.partial(checkpointing.scan, static=static)
    assert_same(seeded(scenario, ours), seeded(scenario, plain_scan), 1e-3)


@pytest.mark.eager
def test_backward_that_logs_to_a_list_in_its_closure():
    def scenario(scan):
        w, h, log = rotation(), leaf(4), []

        class Probe(Function):
            forward = staticmethod(lambda ctx, v: v.clone())

            @staticmethod
            def backward(ctx, g):
                log.append(g.norm())
                return g

        out, _ = scan(lambda h, x: (Probe.apply(h @ w + x), h), h, torch.randn(14, 4))
        return grads(out.sum(), w), log

    compiled_matches(scenario)


@pytest.mark.usefixtures("no_fallback")
def test_a_y_that_is_a_small_slice_of_a_large_tensor():
    def scenario(scan):
        w = leaf(2000)
        step = lambda h, x: ((h * w + x).sin(), torch.nn.functional.mse_loss(h, w))
        sliced = lambda h, x: (h := step(h, x)[0], h[:2])
        ys = [scan(fn, torch.ones(2000), torch.randn(12))[1] for fn in (step, sliced)]
        return grads(ys[0].sum() + ys[1].sum(), w)

    scan_matches(scenario, compile=True)


@pytest.mark.parametrize("change", [{"open": False}, {"slope": 3.0}])
def test_a_change_before_backward_that_only_the_graph_of_the_eager_steps_shows(change):
    def step(h, x):
        through = (h if knobs["open"] else h.detach()) * knobs["slope"]
        return (h @ w + x + (through - through.detach())).sin(), None

    knobs, w = {"open": True, "slope": 2.0}, rotation()
    h, _ = checkpointing.scan(step, leaf(4), torch.randn(12, 4), compile=True)
    knobs.update(change)
    with pytest.raises(checkpointing.CheckpointError, match="different autograd graph"):
        h.sum().backward()


@pytest.mark.eager
def test_a_gradient_in_the_body_fires_the_hook_of_a_captured_tensor():
    def scenario(scan):
        w = leaf(4)
        w.register_hook(lambda grad: 2 * grad)

        def extra(h, x):
            return torch.autograd.grad((x * w).sin().sum(), w)[0] + h

        return through(extra, scan)

    with pytest.warns(UserWarning, match="may reach a hook"):
        compiled_matches(scenario)


def slope(of, target):
    return 0.1 * torch.autograd.grad(of.sin().sum(), target, create_graph=True)[0]


REACHING_BACK = {
    "from a sibling": lambda s: (b := s[0] - slope(s[0] + s[1], s[0]), s[1] + b.sin(), *s[2:]),
    "along a delay line": lambda s: (*s[1:], s[4].sin() + slope(s[0] + s[4], s[0])),
}


@pytest.mark.parametrize("name", REACHING_BACK)
@pytest.mark.eager
def test_a_gradient_in_the_body_that_reaches_earlier_steps(name):
    def scenario(scan):
        w = leaf(5, 4)
        state = tuple(row * 1 for row in w)
        step = lambda s, x: (REACHING_BACK[name](s), x)
        return grads(sum(scan(step, state, torch.zeros(12))[0]).sum(), w)

    with pytest.warns(UserWarning, match="reaches back"):
        scan_matches(scenario, compile=True, memory_budget="1GB")


@pytest.mark.eager
def test_the_initial_state_gets_updates_that_go_through_a_detached_alias():
    def scenario(scan):
        h, w = torch.zeros(4), leaf(4)
        return scan(lambda h, x: (h.add_(x * w).detach(), x * w), h, torch.randn(12, 4)), h.detach()

    with pytest.warns(UserWarning, match="under another name"):
        compiled_matches(scenario)
