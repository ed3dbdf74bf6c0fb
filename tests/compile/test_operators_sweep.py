"""PyTorch's own samples of operators, as compiled steps, match the plain loop.

Those that run eagerly are listed here, each with the reason that its warning must give.
"""

import itertools
import os
import re
import warnings

import pytest
import torch
from torch.utils import _pytree as pytree

from checkpointing import scan
from checkpointing._compile import kernels
from tests.tape.test_samples import differentiable

pytestmark = pytest.mark.slow

SAMPLES = int(os.environ.get("OPINFO_SAMPLES", "1"))  # This many are taken of each operator.
STEPS = 6

# These are private, or another spelling of an operator that is swept.
LEFT_OUT = r"_(?!_getitem).*|torch\.ops.*|masked\..*|.*(?<!index)_copy"
# The kernels of these make lazy conjugates of their own.
COMPLEX = r"linalg\..*|fft\..fft|.*conj.*|.*mm|matmul|mH|pinverse|abs|angle|imag|logaddexp"

SHAPE, VALUE = "shape depends on values", "reads a tensor's value"
EAGER = {
    torch.float64: {
        "as_strided_scatter": "calls as_strided",
        "combinations": SHAPE,
        "corrcoef": VALUE,
        "cov": VALUE,
        "index_fill": SHAPE,  # The gradient of a value that is a tensor calls `unique`.
        "linalg.lstsq": SHAPE,
        "linalg.lstsq.grad_oriented": SHAPE,
        "masked_select": SHAPE,
        "nn.functional.ctc_loss": SHAPE,
        "sparse.mm.reduce": "sparse",
        "sparse.sampled_addmm": "sparse",
        "to_sparse": "sparse",
    },
    torch.complex128: {
        "linalg.lstsq": SHAPE,
        "linalg.lstsq.grad_oriented": SHAPE,
        "logaddexp": "complex number that is not finite",
        "mm": "captures a lazily conjugated tensor",
        "sparse.sampled_addmm": "sparse",
    },
}


def plain_scan(step, h):
    ys = []
    for _ in range(STEPS):
        h, y = step(h, None)
        ys.append(y)
    return h, [torch.stack(column) for column in zip(*ys)]


def compiled_scan(step, h):
    kernels._cache.clear()  # It would refuse a ninth operator that has the same outline.
    return scan(step, h, length=STEPS, compile=True, block_size=4)


def observe(info, sample, loop):
    """Each step scales the operator's inputs a little, which keeps them in its domain."""

    def step(h, _):
        scale = 1 - 0.01 * h.square()
        first, args, kwargs = pytree.tree_map_only(differentiable, scale.mul, arguments)
        results = pytree.tree_leaves(info.op(first, *args, **kwargs))
        return (h + 1).sin(), [t.to_dense() for t in results if isinstance(t, torch.Tensor)]

    arguments = sample.input, sample.args, sample.kwargs
    start = torch.tensor(0.5, requires_grad=True)
    leaves = [start, *filter(differentiable, pytree.tree_leaves(arguments))]
    torch.manual_seed(0)
    h, ys = loop(step, start)
    loss = h + sum((y * torch.randn_like(y.contiguous())).real.sum() for y in ys if y.requires_grad)
    return ys, torch.autograd.grad(loss, leaves, allow_unused=True)


def samples_of(info, dtype):
    """Those that the plain loop can run, with its results. The first ones tend to be trivial."""
    torch.manual_seed(0)
    samples = info.sample_inputs("cpu", dtype, requires_grad=True)
    is_filled = lambda sample: pytree.tree_all_only(torch.Tensor, torch.numel, sample.input)
    samples = list(itertools.islice(filter(is_filled, samples), 50))
    middle = len(samples) // 2
    for sample in samples[middle:] + samples[:middle]:
        try:
            expected = observe(info, sample, plain_scan)
        except RuntimeError:  # It has no derivative, or none for this loss.
            continue
        if any(y.numel() for y in expected[0]):
            yield sample, expected


def cases(dtype):
    from torch.testing._internal.common_methods_invocations import op_db

    for info in op_db:
        name = info.full_name
        is_chosen = re.fullmatch(COMPLEX, name) if dtype.is_complex else True
        is_differentiable = info.supports_autograd and dtype in info.supported_backward_dtypes(
            "cpu"
        )
        if is_chosen and is_differentiable and not re.fullmatch(LEFT_OUT, name):
            for sample, expected in itertools.islice(samples_of(info, dtype), SAMPLES):
                yield info, sample, expected


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("dtype", "least"), [(torch.float64, 400), (torch.complex128, 40)], ids=str
)
def test_operators(dtype, least, compiled_graphs, monkeypatch):
    # The samples seed the generator in each call of a random operator, which no step may do.
    wrapper = "torch.testing._internal.common_methods_invocations.wrapper_set_seed"
    monkeypatch.setattr(wrapper, lambda op, *args, **kwargs: op(*args, **kwargs))
    faults, eager, compiled = [], {}, 0
    for info, sample, expected in cases(dtype):
        compiled_graphs.clear()
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", "compile=True")
            try:
                actual = observe(info, sample, compiled_scan)
                torch.testing.assert_close(actual, expected, equal_nan=True)
            except Exception as error:
                faults.append(f"{info.full_name}: {error!r}"[:300])
        if caught:
            eager[info.full_name] = str(caught[0].message)
        elif compiled_graphs:
            compiled += 1
        else:
            faults.append(f"{info.full_name} was not compiled, and gave no warning")
    assert not faults, "\n".join(faults)
    assert compiled > least
    # Other samples take other paths through an operator, and each version has its own.
    if SAMPLES == 1 and torch.__version__.startswith("2.13"):
        assert eager.keys() == EAGER[dtype].keys(), eager
        assert {n: eager[n] for n, reason in EAGER[dtype].items() if reason not in eager[n]} == {}
