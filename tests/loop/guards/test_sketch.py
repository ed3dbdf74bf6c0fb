"""The sketch of a CPU tensor sees its numbers, and not its layout."""

import pytest
import torch

from checkpointing import CheckpointError
from checkpointing._verify.compare import Comparison
from checkpointing._verify.sketch import sketch_each

pytestmark = pytest.mark.host


def compare(one, other):
    Comparison().sketches(*sketch_each([one, other]), one.dtype, 0, 1, lambda: "tensor")


@pytest.mark.parametrize("scale", [1, 10_000])
@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float32, torch.bfloat16, torch.complex64, torch.int64]
)
def test_a_change_is_seen_at_any_scale_and_a_layout_is_not(dtype, scale):
    tensor = (torch.randn(70, 90) * 3 * scale).to(dtype)
    compare(tensor, tensor.t().contiguous().t())
    compare(tensor[:1].expand(70, 90), tensor[:1].repeat(70, 1))
    for other in (tensor * 2, tensor.flip(0)):
        with pytest.raises(CheckpointError):
            compare(tensor, other)


@pytest.mark.parametrize("special", [torch.nan, -torch.inf])
def test_a_number_that_is_not_finite_hides_no_other(special):
    tensor = torch.randn(5000)
    tensor[3] = special
    other = tensor.clone()
    compare(tensor, other)
    other[4] += 1
    with pytest.raises(CheckpointError):
        compare(tensor, other)
