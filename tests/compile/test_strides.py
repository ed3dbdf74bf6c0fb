"""Strides decide whether `reshape` aliases, and where random numbers land."""

import pytest
import torch
from torch.nn.functional import dropout, pad, relu

from tests.oracle import grads, leaf, scan_matches

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("compiled_graphs"),
    pytest.mark.filterwarnings("error:compile=True"),
]
MODES = pytest.mark.parametrize(
    ("steps", "options"),
    [(14, {"compile": True}), (14, {}), (200, {}), (14, {"static": True})],
    ids=["compiled", "eager", "long", "static"],
)
# Each takes a tensor of shape (..., 3, 4, 4) to one of that shape.
VIEWS = {
    "cropped": lambda t: pad(t, (1, 1))[..., 1:-1],
    "thin": lambda t: pad(t, (0, 30))[..., :4],
    "every other": lambda t: pad(t.repeat_interleave(2, -1), (0, 1))[..., :8:2],
    "transposed and expanded": lambda t: t.mean(-3, keepdim=True).mT.expand(t.shape),
    "windows": lambda t: t.flatten(-2)[..., :7].unfold(-1, 4, 1),
}


def edits_a_copy(t):
    copy = t.contiguous()
    copy[:, 0] = 0
    return copy.roll(1, 1) + t + relu(t.flatten(), inplace=True).view(t.shape)


@MODES
@pytest.mark.parametrize("use", [edits_a_copy, lambda t: dropout(t, 0.3)], ids=["edit", "dropout"])
@pytest.mark.parametrize("view", VIEWS)
def test_state_and_xs_that_are_not_dense(view, use, steps, options):
    def scenario(scan):
        w, h, xs = leaf(4), leaf(3, 4, 4), leaf(steps, 3, 4, 4)

        def step(h, x):
            h = (0.2 * use(h) + w * use(x)).sin()
            return VIEWS[view](h), h.sum()

        out, ys = scan(step, VIEWS[view](h), VIEWS[view](xs))
        return grads(dropout(out).sum() + ys.square().sum(), w, h, xs), ys

    scan_matches(scenario, block_size=5, **options)


def test_strides_spread_through_a_history():
    def scenario(scan):
        w, history = leaf(4), [leaf(3, 4, 4) for _ in range(4)]

        def step(history, _):
            newest = VIEWS["cropped"]((w * dropout(history[-1], 0.3) + history[0]).sin())
            return [newest, *history[:-1]], newest

        return grads(scan(step, history, torch.zeros(20))[0][0].sum(), w, *history)

    scan_matches(scenario, compile=True)


def spectrum(signal):
    window = torch.hann_window(4)
    return torch.stft(signal, 4, 2, window=window, center=False, return_complex=True).abs().sum()


def adds_to_a_row(h, x):
    h[0] += x[0]
    return h * 1


BY_ADDRESS = {
    "offset": (lambda h, x: h + x.as_strided((8,), (1,), x.storage_offset()), "as_strided"),
    "stft": (lambda h, x: h + spectrum(x), "as_strided"),
    "view": (lambda h, x: h + (h * x)[1].as_strided((8,), (1,)), "as_strided"),
    "expanded": (lambda h, x: adds_to_a_row(h, x)[:1].expand(3, 8), "share memory"),
}


@pytest.mark.parametrize("name", BY_ADDRESS)
@pytest.mark.eager
def test_what_depends_on_addresses_runs_eagerly(name):
    body, reason = BY_ADDRESS[name]

    def scenario(scan):
        w, xs = leaf(8), torch.randn(3, 14, 8).transpose(0, 1)
        _, ys = scan(lambda h, x: (h := body(h, x), (h.clone() * w).sin()), torch.ones(3, 8), xs)
        return grads(ys.sum(), w)

    with pytest.warns(UserWarning, match=reason):
        scan_matches(scenario, compile=True)


def test_as_strided_on_the_bodys_own_tensor_compiles():
    def scenario(scan):
        w, h = leaf(4), leaf(4, 4)

        def step(h, _):
            return h + 0.1 * (h * w).sin().as_strided((4, 4), (2, 1), 3), h

        return grads(scan(step, h, torch.zeros(14))[0].square().sum(), w, h)

    scan_matches(scenario, compile=True)


def test_a_delay_line_that_starts_as_one_tensor_compiles():
    def scenario(scan):
        w, h = leaf(4), leaf(4)
        step = lambda line, x: ((line[-1] + 0.1 * (line[0] * w + x).sin(), *line[:-1]), x)
        return grads(sum(scan(step, (h,) * 5, torch.randn(30, 4))[0]).square().sum(), w, h)

    scan_matches(scenario, compile=True)


def test_an_einsum_of_many_operands_compiles():
    def scenario(scan):
        w, h = leaf(4, 4), leaf(3, 4)
        step = lambda h, x: (h + torch.einsum("ab,bc,cd,ed,ef->af", h, w, w, x, x).sin() / 99, x)
        return grads(scan(step, h, torch.randn(14, 3, 4))[0].square().sum(), w, h)

    scan_matches(scenario, compile=True)


@pytest.mark.eager
def test_a_returned_leaf_that_its_step_reads_gets_its_whole_gradient():
    def scenario(scan):
        step = lambda h, x: (h := (h + x).detach().requires_grad_(), h.sin())
        h, ys = scan(step, leaf(4), torch.randn(14, 4))
        return grads(h.square().sum() + ys.sum(), h)

    with pytest.warns(UserWarning, match="a leaf that it makes"):
        scan_matches(scenario, compile=True)


def test_the_trace_knows_a_weight_in_the_state_by_its_identity():
    def scenario(scan):
        w, v = leaf(4), leaf(4)
        rate = lambda weight: 0.1 if weight is w else 0.3

        def step(state, x):
            h, *weights = state
            return (h + sum(rate(u) * (h * u + x * w).sin() for u in weights), *weights), h

        return grads(scan(step, (leaf(4), w, v), torch.randn(14, 4))[1].square().sum(), w, v)

    scan_matches(scenario, compile=True)
