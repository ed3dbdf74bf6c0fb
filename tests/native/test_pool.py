"""What a region drops is really free under the default malloc."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from checkpointing import _native, rematerialize


def test_a_tensor_from_the_pool_outlives_it_and_can_be_resized():
    with rematerialize() as report:
        assert _native.implementation().is_pool_installed() == (report.recorder == "native")
        tensor = torch.ones(100_000)
    assert not _native.implementation().is_pool_installed()
    assert tensor.resize_(300_000)[:100_000].sum() == 100_000


def test_the_profiler_sees_each_allocation_and_its_size():
    with torch.profiler.profile(profile_memory=True) as profiler, rematerialize():
        for _ in range(3):
            torch.empty(100_001, dtype=torch.uint8)
    sizes = [event.self_cpu_memory_usage for event in profiler.events()]
    assert sizes.count(100_001) == sizes.count(-100_001) == 3


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_resident_memory_is_a_small_part_of_the_plain_runs():
    def peak(method):
        command = ["-m", "benchmarks.measure", "--peak", f'["{method}", "wave", "cpu", 400, {{}}]']
        return float(
            subprocess.check_output([sys.executable, *command], cwd=Path(__file__).parents[2])
        )

    assert peak("rematerialize") < peak("plain") / 5
