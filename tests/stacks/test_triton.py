"""Triton's kernels under its interpreter: our own, and Liger's."""

import gc

import pytest
import torch

from checkpointing._operators import written_arguments
from tests.tape.stacks import WIDTH, assert_matches

pytestmark = pytest.mark.ecosystem

triton = pytest.importorskip("triton")
tl = triton.language
if not triton.knobs.runtime.interpret:
    pytest.skip(
        "needs TRITON_INTERPRET=1, since its tensors are on the CPU", allow_module_level=True
    )


@pytest.fixture(autouse=True)
def collected_launches(monkeypatch):
    """The interpreter leaves each launch's tensors in a reference cycle."""
    from triton.runtime.interpreter import GridExecutor

    def call(*args, launch=GridExecutor.__call__, **kwargs):
        launch(*args, **kwargs)
        gc.collect()
        gc.freeze()  # This keeps the next collection short.

    monkeypatch.setattr(GridExecutor, "__call__", call)
    yield
    gc.unfreeze()


@triton.jit
def put(pointer, values, mask):
    tl.store(pointer, values, mask=mask)


@triton.jit
def sine(source, target, count, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    target += places
    put(target, tl.sin(tl.load(source + places, mask=places < count)), places < count)


@triton.jit
def reciprocal_root(values):
    return 1 / tl.sqrt(values)


@triton.jit
def tanh(values):
    return 2 / (1 + tl.exp(-2 * values)) - 1


@triton.jit
def either(first, second, counter, table, flag):
    pointer = first
    for _ in range(2):
        tl.store(pointer, tl.load(table).to(table.dtype.element_ty))
        pointer = tl.where(flag, pointer, second)
    tl.atomic_add(counter, 1)


@triton.jit
def through_a_table(table):
    tl.store(tl.load(table).to(tl.pointer_type(tl.float32)), 1.0)


@triton.jit
def through_assembly(pointer):
    tl.inline_asm_elementwise("", "=r,l", [pointer], tl.int32, False, 1)


@pytest.mark.parametrize(
    ("kernel", "pointers", "written"),
    [
        (sine, "source target", {"target"}),
        (either, "first second counter table", {"first", "second", "counter"}),
        (through_a_table, "table", None),
        (through_assembly, "pointer", None),
    ],
)
def test_the_arguments_that_a_kernel_writes_to(kernel, pointers, written):
    assert written_arguments(kernel.fn, frozenset(pointers.split())) == written


def layer_with(launch):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h):
            ctx.save_for_backward(h)
            return launch(h)

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0].cos()

    return lambda h, weight: h + 0.1 * Sine.apply(h @ weight).exp()


def test_a_launch_is_replayed_and_its_grid_is_computed_once():
    grids = []

    def launch(h):
        def grid(meta):
            grids.append(None)
            return (triton.cdiv(h.numel(), meta["BLOCK"]),)

        sine[grid](h, out := torch.empty_like(h), h.numel(), BLOCK=8192)
        return out

    assert_matches(layer_with(launch), share=0.3)
    assert len(grids) == 2 * 48


def test_a_buffer_that_is_filled_only_in_part_is_kept():
    def launch(h):
        sine[(3,)](h, out := torch.empty(len(h) + 1, WIDTH), h.numel(), BLOCK=8192)
        return out[:-1]

    assert any("foreign" in why for why in assert_matches(layer_with(launch)).kept_bytes)


def test_an_autotuned_kernel():
    def timed(run, quantiles):
        run()
        return [1.0] * 3

    configs = [triton.Config({"BLOCK": size}) for size in (4096, 8192)]

    def launch(h):
        if h.grad_fn.next_functions[0][0].name() == "MulBackward0":  # Each run tunes it afresh.
            tuned.cache.clear()
        tuned[lambda meta: (h.numel() // meta["BLOCK"],)](h, out := torch.empty_like(h), h.numel())
        return out

    tuned = triton.autotune(configs, ["count"], do_bench=timed)(sine)
    assert_matches(layer_with(launch), share=0.3)


def test_ligers_norm_rotary_embedding_and_gate(monkeypatch):
    """The rotary embedding writes to its inputs, and the gate's backward to what it has saved."""
    from liger_kernel.ops.geglu import LigerGELUMulFunction
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction
    from liger_kernel.ops.rope import LigerRopeFunction

    # The interpreter has no libdevice.
    monkeypatch.setattr("liger_kernel.ops.rms_norm.rsqrt", reciprocal_root)
    monkeypatch.setattr("liger_kernel.ops.geglu.tanh", tanh)
    torch.set_default_dtype(torch.float32)
    scale, angles = torch.ones(4096), torch.randn(1, 4, 128).repeat(1, 1, 2)

    def layer(h, weight):
        normed = LigerRMSNormFunction.apply(h.view(4, -1), scale, 1e-6).view_as(h)
        q, k = ((normed @ w).view(1, 4, 16, 256).transpose(1, 2) for w in (weight, weight.T))
        q, k = LigerRopeFunction.apply(q, k, angles.cos(), angles.sin())
        q, k = (part.transpose(1, 2).reshape(4, -1) for part in (q, k))
        return h + 0.1 * LigerGELUMulFunction.apply(q, k).view_as(h).sin()

    report = assert_matches(layer, share=0.35)
    assert sum(report.kept_bytes.values()) < 0.01 * report.saved_bytes
