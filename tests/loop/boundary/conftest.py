import pytest

from tests.conftest import SCHEDULES

_WAYS = {"default": {}, **SCHEDULES, "static": {"static": True}}


@pytest.fixture(params=_WAYS)
def options(request):
    """Every schedule, and static steps."""
    return {"block_size": 16} | _WAYS[request.param]
