"""Fixtures that apply to every test of the folder or file that imports them."""

import gc

import pytest
import torch


@pytest.fixture(autouse=True)
def double_precision():
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(before)


@pytest.fixture(autouse=True)
def no_cycle_collector():
    """Whatever a test sees freed was freed by reference counts alone."""
    gc.disable()
    yield
    gc.enable()
