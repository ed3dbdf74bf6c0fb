import pytest
import torch

from checkpointing._storage import duplicate, stored_bytes

from .cases import assert_copies, strided, thin


@pytest.mark.parametrize("name", strided("cpu"))
def test_duplicate_keeps_values_and_strides_in_memory_of_its_own(name):
    tensor = strided("cpu")[name]
    copy = duplicate(tensor)
    assert_copies([copy], [tensor])
    assert copy.untyped_storage() is not tensor.untyped_storage()
    assert copy.untyped_storage().nbytes() == stored_bytes(tensor)


def test_an_expanded_tensor_stays_small():
    assert stored_bytes(torch.ones(3).expand(1000, 3)) == 12


def test_a_thin_slice_is_stored_with_narrow_gaps():
    for tensor, strides in thin("cpu"):
        copy = duplicate(tensor)
        assert torch.equal(copy, tensor)
        assert copy.stride() == strides
        assert copy.untyped_storage().nbytes() == stored_bytes(tensor) <= 136
        assert not copy.is_contiguous()
