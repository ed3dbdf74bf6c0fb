"""Real kernels, on few bodies, since each takes seconds to compile."""

import functools
import os
import subprocess
import sys

import pytest
import torch
from torch import nn

import checkpointing
from tests.compile.scenarios import compiled_matches
from tests.oracle import grads, leaf, matches, scan_matches

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_fallback")]

CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
MODES = [
    ("cpu", True),
    pytest.param("cuda", True, marks=[CUDA, pytest.mark.gpu]),
    pytest.param("cuda", "cuda-graphs", marks=[CUDA, pytest.mark.gpu]),
]


@pytest.mark.parametrize(("device", "mode"), MODES)
def test_recurrent_net_with_dropout_and_batch_norm(device, mode):
    def scenario(scan):
        cell = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Dropout(0.2))
        cell, xs = cell.to(device), torch.randn(44, 6, 4, device=device, requires_grad=True)

        def step(h, x):
            h = h.roll(1, 1) + 0.1 * torch.sin(cell(h + x))
            return h, h.square().mean()

        _, ys = scan(step, torch.zeros(6, 4, device=device), xs)
        return ys, grads(ys.sum(), xs, *cell.parameters()), list(cell.buffers())

    scan_matches(scenario, compile=mode, block_size=20)


@pytest.mark.parametrize(("device", "mode"), MODES)
def test_unrolled_optimiser(device, mode):
    def scenario(loop):
        data, start = leaf(40, 30), leaf(30, 20)
        on_device = data.to(device)

        def body(w):
            loss = torch.sin(on_device @ w).square().mean()
            return w - 0.1 * torch.autograd.grad(loss, w, create_graph=True)[0]

        return grads(loop(start.to(device), body, 10).square().sum(), data, start)

    matches(scenario, compile=mode, block_size=5)


def test_missing_compiler_runs_eagerly_with_one_warning(tmp_path):
    program = (
        "import torch, checkpointing\n"
        "h = torch.ones(3, requires_grad=True)\n"
        "out = checkpointing.gradient_checkpointing(h, lambda h: 2 * h, 9, compile=True)\n"
        "out.sum().backward()\n"
        "print(h.grad.tolist())"
    )
    environment = {"CXX": str(tmp_path / "absent"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.stdout.strip() == "[512.0, 512.0, 512.0]", done.stderr
    assert done.stderr.count("runs eagerly") == 1
    assert "compiler" in done.stderr


def test_an_index_out_of_bounds_raises_in_a_kernel_large_enough_for_threads():
    program = (
        "import torch, checkpointing\n"
        "torch.set_num_threads(2)\n"
        "table, xs = torch.ones(9, 1024, requires_grad=True), torch.randint(9, (7, 1024))\n"
        "xs[-1, -1] = 9\n"
        "step = lambda h, x: ((h + table[x]).sin(), None)\n"
        "checkpointing.scan(step, torch.zeros(1024, 1024), xs, compile=True)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    assert "index out of bounds" in done.stderr


@pytest.mark.parametrize("column", range(3), ids=["index_select", "index_add", "index_copy"])
def test_a_negative_index_is_refused_where_eager_refuses_it(column):
    def step(h, x):
        h = h + h.index_select(0, x[:1]).sin()
        h = h.index_add(0, x[1:2], h[:1].cos())
        return h.index_copy(0, x[2:], h[1:2].sin()), h

    def scenario(scan):
        return scan(step, leaf(3, 2), xs)

    xs = torch.randint(3, (14, 3))
    compiled_matches(scenario)
    xs[-1, column] = -1
    with pytest.raises((RuntimeError, IndexError), match="out of bounds"):
        scenario(functools.partial(checkpointing.scan, compile=True))


@pytest.mark.parametrize(
    "loss",
    [torch.sgn, lambda h: nn.functional.embedding(torch.tensor([0, 2]), h, sparse=True)],
    ids=["lazy zero", "sparse"],
)
def test_cotangents_that_are_not_plain_memory(loss):
    def scenario(scan):
        w = leaf(3, 4)
        out, _ = scan(lambda h, x: (h + w + x, x), torch.zeros(3, 4), torch.randn(14, 3, 4))
        return torch.autograd.grad(loss(out).sum(), w)[0].to_dense()

    compiled_matches(scenario)


def test_equal_results_do_not_share_memory():
    def scenario(scan):
        w = leaf(4)
        step = lambda s, x: ((h := (s[0] * w + s[1] + x).sin(), h.detach().clone()), h)
        (h, trace), _ = scan(step, (leaf(4), torch.zeros(4)), torch.randn(14, 4))
        trace.zero_()
        return h

    compiled_matches(scenario)


@pytest.mark.eager
def test_captured_tensor_with_the_negative_bit():
    def scenario(scan):
        k = torch.randn(4, dtype=torch.cdouble).conj().imag
        return scan(lambda h, x: (h := (h * k + x).sin(), h), leaf(4), torch.randn(14, 4))

    with pytest.warns(UserWarning, match="conjugated"):
        compiled_matches(scenario)


def test_kernels_depend_on_the_default_dtype():
    def scenario(scan):
        h, xs = leaf(4), torch.randint(9999, (14, 4))
        for dtype in (torch.float32, torch.float64):
            torch.set_default_dtype(dtype)
            out, _ = scan(lambda h, x: (h := (h + x / 7).sin(), h), h, xs)
        return out

    compiled_matches(scenario)


@pytest.mark.parametrize("width", [1, 3, 40])
def test_a_scatter_with_repeated_indices_on_two_threads(width):
    def scenario(loop):
        (sources, targets), w = torch.randint(5, (2, 40_000)), leaf(40_000, 1)
        body = lambda h: h.index_add(0, targets, (h[sources] * w).sin() / 1000)
        return grads(loop(h := leaf(5, width), body, 8).square().sum(), h, w)

    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        matches(scenario, compile=True)
    finally:
        torch.set_num_threads(threads)


def test_grid_sample_and_an_inverse_square_force():
    def scenario(loop):
        field = leaf(1, 2, 6, 6)

        def body(x):
            gaps = x - x[:, None]
            pull = (gaps * (gaps.square().sum(2, keepdim=True) + 1) ** -1.5).sum(1)
            wind = nn.functional.grid_sample(field, x[None, None].sin(), align_corners=True)
            return x + 0.01 * (pull + wind[0, :, 0].T)

        return grads(loop(x := leaf(50, 2), body, 12).square().sum(), x, field)

    matches(scenario, compile=True)
