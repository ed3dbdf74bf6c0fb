import pytest
import torch

from tests.fixtures import no_cycle_collector

from .stand_in import StandIn

__all__ = ["no_cycle_collector"]


@pytest.fixture
def stand_in():
    with StandIn() as accelerator:
        yield accelerator


@pytest.fixture
def gpu():
    if not torch.accelerator.is_available():
        pytest.skip("needs an accelerator")
    return torch.empty(0, device=torch.accelerator.current_accelerator()).device


@pytest.fixture(params=["cpu", "stand_in", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "stand_in":
        request.getfixturevalue("stand_in")
    return request.getfixturevalue("gpu") if request.param == "gpu" else torch.device("cpu")
