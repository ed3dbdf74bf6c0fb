"""Tensors that are awkward to copy."""

import torch


def strided(device):
    """Tensors whose strides must survive, by name."""

    def rand(*shape, dtype=torch.float32):
        return torch.randn(shape, dtype=dtype, device=device)

    return {
        "bool": rand(3) > 0,
        "contiguous": rand(3, 4),
        "transposed": rand(3, 4).t(),
        "channels_last": rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "channels_last_1x1": rand(2, 3, 1, 1).to(memory_format=torch.channels_last),
        "expanded": rand(3, 1).expand(2, 3, 1000),
        "offset": rand(5, 4)[2:],
        "gate": rand(3, 16).chunk(4, dim=1)[1],
        "stepped": rand(6, 6)[::2, 1:],
        "row_of_transpose": rand(3, 4).t()[:, :1],
        "windows": rand(10).unfold(0, 4, 1),
        "scalar": rand(),
        "empty": rand(0, 3),
        "empty_slice": rand(4, 3).t()[:, 4:],
        "int": torch.arange(6, device=device).view(2, 3).t(),
        "bfloat16": rand(3, dtype=torch.bfloat16),
        "complex": rand(3, 2, dtype=torch.complex64).t(),
        "conj": rand(3, dtype=torch.complex64).conj(),
        "conj_transposed": rand(3, 2, dtype=torch.complex64).mH,
        "neg": rand(3, dtype=torch.complex64).conj().imag,
    }


def thin(device):
    """Slices too thin to store with their gaps, each with the strides that it is given."""
    big = torch.randn(4, 50, 60, device=device)
    return [
        (big[:, 3, 5], (2,)),
        (big[:, :2, :3].permute(2, 0, 1), (1, 9, 4)),
        (big[:, :1, :3].expand(4, 1000, 3), (4, 0, 1)),
        (big.to(torch.complex64).conj()[:, 0, :2], (3, 1)),
    ]


def state(value, device="cpu"):
    return [torch.arange(value, value + 12.0, device=device).view(3, 4).t()]


def assert_copies(copies, tensors):
    torch.testing.assert_close(list(copies), list(tensors), rtol=0, atol=0, check_stride=True)
