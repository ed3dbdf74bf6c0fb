"""Kinds of operator and tensor that a replay must repeat exactly, or must keep."""

import contextlib
import ctypes
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint as torch_checkpoint

from checkpointing import checkpoint, rematerialize, scan
from tests.oracle import assert_same, grads, leaf, rotation, seeded


class Accumulating(torch.autograd.Function):
    """Its kernel writes to a buffer of zeros through a pointer."""

    @staticmethod
    def forward(ctx, h):
        out, source = torch.zeros_like(h), h.contiguous()
        ctypes.memmove(out.data_ptr(), source.data_ptr(), h.nbytes)
        return out

    @staticmethod
    def backward(ctx, grad):
        return grad


class Dirty(torch.autograd.Function):
    """Its kernel copies the first row over the second, and declares that."""

    @staticmethod
    def forward(ctx, h):
        ctypes.memmove(h[1].data_ptr(), h.data_ptr(), h[0].nbytes)
        ctx.mark_dirty(h)
        return h

    @staticmethod
    def backward(ctx, grad):
        return grad


@torch.library.custom_op("tests::counted", mutates_args=())
def counted(h: torch.Tensor) -> torch.Tensor:
    CALLS.append(None)
    return h.detach() + len(CALLS)


class Marked(torch.Tensor):
    pass


def through_numpy(h):
    REUSED[:] = np.random.rand(4)
    return h + SHARED


def clamped_after_it_is_saved(h):
    h = h.tanh()
    h.data.clamp_(-0.3, 0.3)
    return h


def filled_in_parts(h):
    out = h.new_empty(4, 4)
    out[:2], out[2:] = h[2:], h[:2]
    return out


def in_single_precision(h):
    torch.set_default_dtype(torch.float32)
    third = torch.ones(4) / 3 + torch.arange(4) / 7
    torch.set_default_dtype(torch.float64)
    return h + third


def with_out(h):
    with torch.no_grad():
        values, indices = torch.max(h, 0, out=(h.new_empty(0), torch.empty(4, dtype=torch.long)))
        torch.add(values, indices, out=values)
    return h + values


def inner(h):
    return torch.sin(h + 1).exp()


CALLS, REUSED = [], np.zeros(4)
SHARED = torch.from_numpy(REUSED)
ON_THE_HOST = ("pointer", "dirty", "reused array", "sparse")
STEPS = {
    "pointer": lambda h: Accumulating.apply(h),
    "dirty": lambda h: Dirty.apply(h * 1),
    "custom operator": lambda h: h + counted(h.detach()),
    "reused array": through_numpy,
    "data": clamped_after_it_is_saved,
    "parts": filled_in_parts,
    "default dtype": in_single_precision,
    "out": with_out,
    "sparse": lambda h: torch.sparse.mm(h.to_sparse(), h.cos()),
    "subclass": lambda h: h.as_subclass(Marked).cos().as_subclass(torch.Tensor),
    "complex": lambda h: (torch.complex(h, h.cos()).conj() @ torch.complex(h, h).mH).imag,
    "fft": lambda h: torch.fft.irfft(torch.fft.rfft(h) ** 2, 4),
    "in-place view": lambda h: (h * 2).t_().unsqueeze_(0).cos().squeeze(0),
    "indices": lambda h: h[torch.randperm(4)].gather(1, h.argsort(1)) + h[h > 0].sum(),
    "lists": lambda h: torch.cat(torch._foreach_cos(h.chunk(2))),
    "solver": lambda h: torch.linalg.solve(h + 3 * torch.eye(4), h),
    "attention": lambda h: F.scaled_dot_product_attention(*[h[None, None]] * 3, dropout_p=0.2)[
        0, 0
    ],
    "instance norm": lambda h: F.instance_norm(h[None], torch.zeros(4), torch.ones(4))[0],
    "jacobian": lambda h: h + torch.func.jacrev(inner)(h[0]),
    "vmap of grad": lambda h: torch.vmap(torch.func.grad(lambda row: inner(row).sum()))(h),
    "jvp": lambda h: torch.func.jvp(inner, (h,), (h.cos(),))[1],
    "force": lambda h: h + torch.autograd.grad(inner(h).sum(), h)[0],
    "non-reentrant": lambda h: torch_checkpoint(inner, F.dropout(h, 0.2), use_reentrant=False),
    "reentrant": lambda h: torch_checkpoint(inner, h, use_reentrant=True),
    "region": lambda h: checkpoint(inner)(h),
    "budgeted loop": lambda h: scan(lambda h, _: (h.cos(), None), h, length=5, memory_budget="1MB")[
        0
    ],
    "nested": rematerialize(block_size=2)(inner),
    "inference": lambda h: h + torch.inference_mode()(torch.cos)(h),
    "meta": lambda h: h * torch.ones(3, device="meta").cos().numel(),
}


@pytest.mark.parametrize(
    "options", [{"block_size": 1}, {"block_size": 7}, {"memory_budget": 9000}], ids=str
)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.host] * (name in ON_THE_HOST)) for name in STEPS]
)
def test_a_step_of_any_kind(name, options):
    def scenario(within):
        w, h = rotation(), leaf(4, 4)
        CALLS.clear()
        with within() as report:
            for _ in range(30):
                h = torch.sin(STEPS[name](torch.sin(h @ w)) * 0.5) + h
        found = grads(h.sum(), w), torch.rand(2), len(CALLS)
        assert report is None or report.recomputed or options == {"block_size": 1}  # It stores all.
        return found

    expected = seeded(scenario, contextlib.nullcontext)
    assert_same(seeded(scenario, lambda: rematerialize(**options)), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fused_recurrent_layers(dtype):
    def scenario(within):
        lstm, h = nn.LSTM(4, 4, 2, dropout=0.1).to(dtype), torch.randn(5, 3, 4).to(dtype)
        with within():
            for _ in range(6):
                h = h + lstm(h)[0]
        return grads(h.sum(), *lstm.parameters())

    expected = seeded(scenario, contextlib.nullcontext)
    assert_same(seeded(scenario, lambda: rematerialize(block_size=9)), expected)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_code_stays_compiled_and_is_replayed(backend):
    def scenario(within):
        torch.compiler.reset()
        w, h, graphs = rotation(), leaf(4, 4), torch._dynamo.utils.counters["stats"]
        fast, before = torch.compile(lambda h: (h @ w).sin().cos(), backend=backend), graphs.copy()
        with within() as report:
            for _ in range(8):
                h = fast(h).exp().sin()
        assert graphs["unique_graphs"] > before["unique_graphs"]
        assert report is None or "results of compiled code" not in report.kept_bytes
        return grads(h.sum(), w)

    expected = seeded(scenario, contextlib.nullcontext)
    assert_same(seeded(scenario, lambda: rematerialize(block_size=3)), expected)


def test_another_thread_is_left_alone():
    w, seen = rotation(), []

    def other():
        h = (leaf(4) @ w).sin()
        seen.append(type(h.grad_fn._raw_saved_self.data))

    with rematerialize(block_size=1) as report:
        thread = threading.Thread(target=other)
        thread.start()
        thread.join()
    assert seen == [torch.Tensor] and report.operators == 0


@pytest.mark.host
def test_a_replay_does_not_touch_the_global_generator(monkeypatch):
    h = start = leaf(4)
    with rematerialize(block_size=3):
        for _ in range(9):
            h = torch.sin(F.dropout(h, 0.1) + torch.randn(4))
    monkeypatch.setattr(torch, "set_rng_state", None)
    h.sum().backward()
    assert start.grad is not None
