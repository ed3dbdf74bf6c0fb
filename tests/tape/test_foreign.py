"""Kernels that write in place without saying so, in forward and in backward."""

import pytest
import torch
from torch.autograd import Function

from .stacks import WIDTH, assert_matches, extension_store, kernel_store

pytestmark = pytest.mark.host

stores = pytest.mark.parametrize("store", [kernel_store, extension_store])
options = pytest.mark.parametrize(
    "options", [{}, {"block_size": 3}, {"memory_budget": "20%"}], ids=str
)


def scaling_in_place(store):
    class Scale(Function):
        @staticmethod
        def forward(ctx, h, factor, in_place=True):
            ctx.factor = factor
            if not in_place:
                return h * factor
            store(h, h * factor)
            return h.view_as(h)

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.factor, None, None

    # From torch 2.14, a region does not see the calls of an `apply` that was looked up before it.
    return Scale.apply if torch.__version__ < "2.14" else lambda *args: Scale.apply(*args)


@stores
@options
def test_a_function_that_overwrites_its_input(store, options):
    scale = scaling_in_place(store)

    def layer(h, weight):
        product = h @ weight
        before = (2 * product).cos()  # Its replay needs what the kernel is about to overwrite.
        return h + 0.1 * scale(product, 1.5).sin() * before

    assert_matches(layer, options=options)


@stores
def test_a_function_that_overwrites_only_if_it_is_told_to(store):
    scale = scaling_in_place(store)
    assert_matches(lambda h, w: h + 0.1 * scale(scale(h @ w, 0.5, False), 1.5, True).sin())


def test_a_write_that_changes_nothing_at_first():
    scale, calls = scaling_in_place(kernel_store), []

    def layer(h, weight):
        calls.append(None)
        return h + 0.1 * scale(h @ weight, 1.5 if len(calls) % 48 in (11, 30) else 1).sin()

    assert_matches(layer)


@options
def test_writes_outside_any_function(options):
    state = torch.zeros(256, WIDTH)

    def layer(h, weight):
        if h.grad_fn.name() == "MulBackward0":
            state.fill_(1)
        gate, scratch = torch.cos(2 * state), torch.zeros_like(h)
        kernel_store(state, state + h.detach().sin())
        kernel_store(scratch, state.sin())
        return h + 0.1 * (h @ weight * gate + scratch).sin()

    assert_matches(layer, options=options)


def test_a_kernel_that_only_reads_keeps_nothing():
    def layer(h, weight):
        product = h @ weight
        kernel_store(torch.empty_like(h), product)
        return h + 0.1 * product.sin()

    assert_matches(layer, share=0.3)


@stores
def test_a_product_is_kept_in_place_of_a_weight_that_a_kernel_has_made(store):
    codes = torch.randint(-8, 8, (4096, WIDTH), dtype=torch.int8)

    class Product(Function):
        @staticmethod
        def forward(ctx, h):
            store(full := torch.empty(codes.shape), codes / 100)
            return h.repeat(1, WIDTH)[:4] @ full

        @staticmethod
        def backward(ctx, grad):
            return grad.sum(0).expand(256, -1) / 256

    layer = lambda h, weight: h + 0.1 * (h @ weight + Product.apply(h).sum(0)).sin().exp().cos()
    report = assert_matches(layer)
    assert report.recomputed > report.operators / 3
    assert sum(report.kept_bytes.values()) < 0.05 * report.saved_bytes


@stores
@options
def test_a_backward_that_overwrites_what_it_saved(store, options):
    class Sine(Function):
        @staticmethod
        def forward(ctx, h):
            ctx.save_for_backward(h)
            return h.sin()

        @staticmethod
        def backward(ctx, grad):
            (h,) = ctx.saved_tensors
            store(h, grad * h.cos())
            return h.detach()

    def layer(h, weight):
        product = h @ weight
        earlier = (product + 1).cos().exp()
        return h + 0.1 * Sine.apply(product) * earlier

    assert_matches(layer, options=options)
