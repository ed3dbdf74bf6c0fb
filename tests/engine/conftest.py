import pytest
import torch

from tests.fixtures import double_precision

__all__ = ["double_precision"]

SCHEDULES = {
    "blocks": {"block_size": 3},
    "last block kept": {"block_size": 3, "checkpoint_last_iter": False},
    "binomial": {"checkpoints": 2},
    "all kept": {"memory_budget": "1GB"},
}


@pytest.fixture(params=SCHEDULES)
def schedule(request):
    return SCHEDULES[request.param]


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    """Makes each device present the default one."""
    if request.param == "gpu" and not torch.accelerator.is_available():
        pytest.skip("needs an accelerator")
    if request.param == "cpu":
        yield torch.device("cpu")
        return
    with torch.device(torch.accelerator.current_accelerator()) as chosen:
        yield chosen
