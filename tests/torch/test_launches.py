"""Reading the calls that Inductor's Python wrapper makes."""

import types

import pytest
import torch

from checkpointing._torch.launches import Launch, View, launches_of, with_products

WRAPPER = """
def call(args):
    left, right = args
    args.clear()
    product = empty_strided_cpu((2, 2), (2, 1), torch.float32)
    extern_kernels.mm(left, reinterpret_tensor(right, (3, 2), (1, 3), 6), out=product)
    {}
    return (product, left)
"""


def wrapper(line):
    names = {"cpp_fused_sin_0": print, "aten": torch.ops.aten, "torch": torch}
    names["extern_kernels"] = types.SimpleNamespace(**vars(torch))
    exec(WRAPPER.format(line), names)
    return names["call"]


def launches(call):
    return launches_of(call, [torch.empty(2, 3), torch.empty(4, 3)])


def read(line):
    return launches(wrapper(line))


def test_only_a_copy_of_the_wrapper_calls_other_products():
    call = wrapper("")
    own = with_products(call, types.SimpleNamespace(mm=print, addmm=print))
    assert [launches(each).calls[0].function for each in (own, call)] == [print, torch.mm]


def test_kernels_and_products_are_listed():
    calls, allocated, outputs = read("cpp_fused_sin_0(product)")
    left, product = View(0, (2, 3), (3, 1)), View(2, (2, 2), (2, 1))
    assert calls == [
        Launch(torch.mm, (left, View(1, (3, 2), (1, 3), 6)), {"out": product}),
        Launch(print, (product,), {}),
    ]
    assert [(t.shape, t.dtype) for t in allocated] == [((2, 2), torch.float32)]
    assert outputs == [product, left]


@pytest.mark.parametrize(
    "line",
    [
        "product.copy_(left)",
        "aten.index_put_(product, [left], right)",
        "torch.ops.aten.sin.default(product)",
        "product = extern_kernels.convolution(left, right)",
        "product = extern_kernels.mm(left, right)",
        "product = product[0]",
        "product = None",
    ],
)
def test_a_wrapper_that_does_anything_else_is_not_read(line):
    assert read(line) is None
