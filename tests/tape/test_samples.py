"""PyTorch's own samples of operators and modules give the plain results, and are replayed."""

import contextlib
import ctypes
import itertools
import os
import sys
import warnings

import pytest
import torch
from torch.utils import _pytree as pytree

from checkpointing import rematerialize

pytestmark = [pytest.mark.slow, pytest.mark.host]

SAMPLES = int(os.environ.get("OPINFO_SAMPLES", "3"))  # This many are taken of each operator.
_M_PERTURB = -6


def fill_new_memory_with(byte):
    """Bytes that an operator leaves unwritten then differ between the two passes."""
    if sys.platform == "linux":
        ctypes.CDLL(None).mallopt(_M_PERTURB, byte)


def differentiable(value):
    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return is_dense and value.requires_grad


def observe(call, arguments, weights, within):
    """The results and gradients of `call`, whose inputs and outputs are all made in the region."""
    torch.manual_seed(0)
    leaves = [*filter(differentiable, pytree.tree_leaves(arguments)), *weights]
    fill_new_memory_with(0x11)
    with within() as report:
        results = call(*pytree.tree_map_only(differentiable, torch.clone, arguments))
        results = list(filter(differentiable, pytree.tree_leaves(results)))
        loss = sum((result * torch.randn_like(result)).real.sin().sum() for result in results)
        results = [result.detach().clone() for result in results]
        if report is not None:
            _end_the_block()
    if not results:
        return None, report
    fill_new_memory_with(0x22)
    return (results, torch.autograd.grad(loss, leaves, allow_unused=True), torch.rand(1)), report


def _end_the_block():
    """Saves so much that everything before it is dropped."""
    h = torch.ones(1 << 17, requires_grad=True)
    for _ in range(5):
        h = h.exp()


def check_all(cases):
    """Returns the number of cases that were compared, and the names of those not replayed."""
    faults, compared, kept = [], 0, set()
    for name, call, arguments, weights in cases:
        try:
            expected, _ = observe(call, arguments, weights, contextlib.nullcontext)
        except Exception:  # The sample is of an error, or has no derivative.
            continue
        if expected is None or not any(result.numel() for result in expected[0]):
            continue
        try:
            actual, report = observe(call, arguments, weights, rematerialize)
            torch.testing.assert_close(actual, expected, rtol=1e-7, atol=1e-9, equal_nan=True)
        except Exception as error:
            faults.append(f"{name}: {error!r}"[:300])
            continue
        compared += 1
        # The loss alone has three operators to replay, and a view needs one more.
        if report.recomputed < 3 or report.kept_bytes:
            kept.add(name)
    assert not faults, "\n".join(faults)
    return compared, kept


@pytest.fixture(autouse=True)
def quiet_and_restored():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
    fill_new_memory_with(0)


def some(samples):
    samples = list(itertools.islice(samples, 50 * SAMPLES))
    return samples[:: max(1, len(samples) // SAMPLES)]


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_operators(dtype):
    from torch.testing._internal.common_methods_invocations import op_db

    def cases():
        for info in op_db:
            if info.supports_autograd and dtype in info.supported_backward_dtypes("cpu"):
                for sample in some(info.sample_inputs("cpu", dtype, requires_grad=True)):
                    call = lambda first, args, kwargs: info.op(first, *args, **kwargs)
                    yield info.full_name, call, (sample.input, sample.args, sample.kwargs), []

    compared, kept = check_all(cases())
    assert compared > 700 and len(kept) < 30, kept


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_modules(dtype):
    from torch.testing._internal.common_modules import module_db

    def samples_of(info, training):
        options = {"device": "cpu", "dtype": dtype, "requires_grad": True, "training": training}
        try:
            return some(info.module_inputs_func(info, **options))
        except Exception:  # Few modules declare complex types, but many work with them.
            assert dtype not in info.dtypes
            return []

    def cases():
        for info, training in itertools.product(module_db, (True, False)):
            if training or info.train_and_eval_differ:
                for sample in samples_of(info, training):
                    if (given := sample.forward_input) is None or info.is_lazy:
                        continue
                    made = sample.constructor_input
                    module = info.module_cls(*made.args, **made.kwargs).to(dtype).train(training)
                    state = {name: value.clone() for name, value in module.state_dict().items()}

                    def call(args, kwargs):
                        module.load_state_dict(state)
                        return module(*args, **kwargs)

                    yield info.name, call, (given.args, given.kwargs), list(module.parameters())

    compared, kept = check_all(cases())
    assert compared > (300 if dtype.is_floating_point else 10) and len(kept) < 10, kept
