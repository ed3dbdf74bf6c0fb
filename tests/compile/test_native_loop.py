"""One step's kernel, run for many steps in the native loop and from Python."""

import functools
import gc

import pytest
import torch
from torch import nn

import checkpointing
from benchmarks.measure import tensor_peak_of
from checkpointing._compile import graphs, kernels, runner, stepper, timing
from checkpointing._compile.native_loop import NativeLoop
from checkpointing._compile.specs import TensorSpec, aten
from checkpointing._loop.loop import Settings
from checkpointing._torch.compiler import functional_graph
from tests.oracle import assert_same, grads, leaf, rotation, scan_matches

pytestmark = pytest.mark.usefixtures("no_fallback")

# Each takes two state tensors, an x, and three weights. It returns the state and a y.
STEPS = {
    "one is handed on": lambda a, b, x, w, v, t: (a @ w + 0.1 * (b * x).sin(), a, b.sum()),
    "they swap": lambda a, b, x, w, v, t: (b @ w, a @ w.T + 0.1 * x.sin(), a[0].detach()),
    "x becomes the state": lambda a, b, x, w, v, t: (a @ w + 0.1 * b.sin(), x, a * b),
    "equal results": lambda a, b, x, w, v, t: (h := a @ w + 0.1 * (b + x).sin(), h.clone(), h),
    "y is loop-invariant": lambda a, b, x, w, v, t: (a @ w + x, b * 0.9, v.exp()),
    "a hoisted product": lambda a, b, x, w, v, t: (a @ (w @ w) + x * v.sin(), b + a / 9, b[:, 1]),
    "a cotangent is a factor": lambda a, b, x, w, v, t: (a + x @ w, b + a.sin() @ w.T / 9, a.T),
    "a table": lambda a, b, x, w, v, t: (a @ w + t[x.argmax(1)], b * t[1].cos() + a / 9, b.sum()),
    "a constant": lambda a, b, x, w, v, t: (a @ w + x, b + a * torch.tensor([1, 0.5, 2, 3]), b),
    "masks": lambda a, b, x, w, v, t: (a @ w + (x + b).relu() / 9, b.where(a > 0, v), a > b),
    "noise": lambda a, b, x, w, v, t: (a @ w + torch.randn(3, 4) * b, b.sin() * torch.rand(4), a),
}


def through(name, scan):
    weights, init, xs = (rotation(), leaf(4), leaf(9, 4)), (leaf(3, 4), leaf(3, 4)), leaf(40, 3, 4)

    def step(state, x):
        *state, y = STEPS[name](*state, x, *weights)
        return tuple(state), y

    (a, b), ys = scan(step, init, xs)
    loss = a.square().sum() + (ys.sin().sum() if ys.requires_grad else 0)
    return a, b, ys, grads(loss, *weights, *init, xs)


@pytest.fixture
def native_steps(monkeypatch):
    """Lists the number of steps in each run of the native loop."""
    counts, run = [], NativeLoop.run

    def counted(loop, carried, xs, shared, count, *rest):
        counts.append(count)
        return run(loop, carried, xs, shared, count, *rest)

    monkeypatch.setattr(NativeLoop, "run", counted)
    return counts


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("window_bytes", [1, 2000, 1 << 20])
def test_any_window(name, window_bytes, compiled_graphs, native_steps, monkeypatch):
    monkeypatch.setattr(Settings, "window_bytes", window_bytes)
    scan_matches(functools.partial(through, name), compile=True, block_size=17)
    assert bool(native_steps) == (window_bytes > 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", STEPS)
def test_inductors_kernels_run_in_the_native_loop(name, native_steps):
    scan_matches(functools.partial(through, name), compile=True, block_size=17)
    assert sum(native_steps) > 60


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_large_products_run_in_the_native_loop(dtype, native_steps):
    def scenario(scan):
        cell, xs = nn.LSTMCell(40, 50), leaf(30, 9, 40)
        (h, _), ys = scan(lambda s, x: (s := cell(x, s), s[0].sum()), (leaf(9, 50),) * 2, xs)
        found = ys, *grads(h.sum() + ys.square().sum(), xs, *cell.parameters())
        return [2 + tensor / tensor.abs().max() for tensor in found]

    torch.set_default_dtype(dtype)
    scan_matches(scenario, 1e-5 if dtype == torch.float32 else 1e-9, compile=True, block_size=15)
    assert sum(native_steps) > 60


@pytest.mark.parametrize("name", STEPS)
def test_the_windows_that_a_cuda_graph_would_capture(name, compiled_graphs, monkeypatch):
    compile_stepper = stepper.Stepper.compile
    monkeypatch.setattr(stepper.Stepper, "compile", lambda self, _: compile_stepper(self, True))
    scan_matches(functools.partial(through, name), compile=True, block_size=7)


def targets(graph):
    return [node.target for node in graph.graph.nodes]


def test_what_depends_on_weights_alone_is_not_in_the_kernel(compiled_graphs):
    w = leaf(4, 4)
    step = lambda h, _: (h * w.exp().sum(0).softmax(0), None)
    checkpointing.scan(step, leaf(4), length=20, compile=True)[0].sum().backward()
    assert [aten.exp.default in targets(graph) for graph in compiled_graphs] == [False, False]


def test_a_large_elementwise_function_of_a_weight_stays_fused():
    specs = [TensorSpec.of(torch.empty(300, 300))] * 2
    prologue, step = stepper._hoist(functional_graph(lambda h, w: [h * w.exp()], specs, {}), 1)
    assert not graphs.outputs_of(prologue)
    assert aten.exp.default in targets(step)


@pytest.mark.parametrize("name", ["product", "table"])
def test_a_large_gradient_is_not_made_in_each_step(name, compiled_graphs):
    def scenario(scan):
        w, xs = leaf(200, 200), torch.randint(200, (20, 2))
        step = lambda h, x: (h + 0.1 * (w[x] * h if name == "table" else h @ w / 14).sin(), x)
        return grads(scan(step, leaf(2, 200), xs)[0].square().sum(), w)

    scan_matches(scenario, compile=True, block_size=10)
    shapes = [n.meta["val"].shape for g in compiled_graphs for n in graphs.outputs_of(g)]
    assert (200, 200) not in shapes


def test_a_gradient_holds_no_more_memory_than_its_own(compiled_graphs):
    w, h = rotation(), leaf(3, 4)
    out, _ = checkpointing.scan(lambda h, _: (h @ w, None), h, length=50, compile=True)
    for tensor in (out, *torch.autograd.grad(out.sum(), (w, h))):
        assert tensor.untyped_storage().nbytes() == tensor.nbytes


@pytest.mark.host
def test_no_window_waits_for_the_cycle_collector(compiled_graphs):
    table, words = leaf(2000, 32), torch.randint(2000, (200, 16))

    def step(h, x):
        return (h := (h + table[x]).tanh()), nn.functional.cross_entropy(h @ table.T, x)

    def run():
        checkpointing.scan(step, leaf(16, 32), words, compile=True)[1].sum().backward()

    run()
    gc.disable()
    try:
        assert tensor_peak_of(run, "cpu") < 25  # The operands of all the windows take 50 MiB.
    finally:
        gc.enable()


def test_backward_divides_a_window_whose_operands_are_large(compiled_graphs, monkeypatch):
    def scenario(scan):
        w, rows = leaf(100, 100), leaf(40, 1)
        step = lambda h, x: (h + ((rows.detach() * h).sin() @ w).mean(0) / 99, x)
        return grads(scan(step, leaf(100), torch.zeros(40))[0].square().sum(), w)

    def noted(backward, cotangents, xs, shared, count, *rest):
        sizes.append(count * backward.stepper.kept_bytes)
        return run(backward, cotangents, xs, shared, count, *rest)

    sizes, run = [], kernels.Backward.run
    monkeypatch.setattr(kernels.Backward, "run", noted)
    monkeypatch.setattr(Settings, "window_bytes", 150_000)
    scan_matches(scenario, compile=True, block_size=20)
    assert 60_000 < max(sizes) <= 150_000


@pytest.mark.parametrize("seconds", [0.016, 0.16])
def test_slower_kernels_are_reported_once(seconds, compiled_graphs, monkeypatch, recwarn):
    def scenario(scan):
        norm, w, xs = nn.BatchNorm1d(4), rotation(), leaf(40, 3, 4)
        step = lambda h, x: (h @ w + torch.bernoulli(h.sigmoid().detach()) * norm(h + x) / 9, x)
        out, _ = scan(step, leaf(3, 4), xs)
        return out, grads(out.square().sum(), w, xs), list(norm.buffers()), torch.rand(2)

    def timed(work, _):
        work()
        return 0.002 if isinstance(work, functools.partial) else seconds

    monkeypatch.setattr(runner, "warn_if_slower", timing.warn_if_slower)
    monkeypatch.setattr(timing, "_seconds", timed)
    for _ in range(2):
        scan_matches(scenario, compile=True, block_size=16)
    expected = (
        "compile=True makes this loop slower: a step and its backward take 10 ms compiled, and "
        "2 ms eagerly. Use compile=False."
    )
    assert [str(warning.message) for warning in recwarn] == [expected] * (seconds == 0.16)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_inductor_stores_masks(dtype):
    def masks(x, n, m):
        return [x > 0, (n > 0) & m, m | (x < -1), (x.T > 1).contiguous(), (x > 2).any(0), ~m]

    x = torch.randn(37, 83).to(dtype)
    inputs = x, (4 * x).long().flip(0), torch.rand(37, 83) > 0.5
    graph = functional_graph(masks, [TensorSpec.of(t) for t in inputs], {})
    assert_same(list(stepper.inductor_kernel(graph, {}, torch)[0](*inputs)), masks(*inputs))


@pytest.mark.slow
def test_inductor_numbers_the_elements_of_a_transposed_tensor_in_order():
    def places(x):
        pooled = nn.functional.max_pool2d(x.mT.sin(), 7, 3, return_indices=True)[1]
        return [x.mT.abs().argmax(), x.permute(2, 0, 1).argmin(keepdim=True), pooled]

    x = torch.randn(3, 20, 17)
    graph = functional_graph(places, [TensorSpec.of(x)], {})
    assert_same(list(stepper.inductor_kernel(graph, {}, torch)[0](x)), places(x))
