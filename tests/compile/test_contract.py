"""The contract's cases again, with `compile=True` on every loop.

By default the graphs run unfused. CHECKPOINTING_INDUCTOR=1 compiles them all, in many minutes.
"""

import dataclasses

import pytest

from checkpointing._api import loops
from tests.contract.test_functions import *  # noqa: F403
from tests.contract.test_loop import *  # noqa: F403
from tests.contract.test_schedules import *  # noqa: F403

pytestmark = pytest.mark.filterwarnings("ignore:compile=True")


@pytest.fixture(autouse=True)
def compiling(monkeypatch, request, compiled_graphs):
    settings_of = loops.settings_of
    if "checkpoint_wraps" not in request.node.name:  # a region is no loop
        with_compile = lambda options: dataclasses.replace(settings_of(options), compile=True)
        monkeypatch.setattr(loops, "settings_of", with_compile)
