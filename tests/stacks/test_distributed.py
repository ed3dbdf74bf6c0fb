"""DDP, FSDP2 and DTensor on two ranks, which start once and run every case under both loops."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ..oracle import assert_same

if not torch.distributed.is_available():
    pytest.skip("needs torch.distributed", allow_module_level=True)

from . import ranks

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "distributed.py"


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(ranks.main, (folder,), nprocs=ranks.RANKS)
    return [torch.load(folder / f"{rank}.pt") for rank in range(ranks.RANKS)]


def cases(family):
    names = [name for name in ranks.CASES if name.partition("-")[0] == family]
    return pytest.mark.parametrize("name", names)


def assert_matches(results, name, tolerance=1e-9):
    for actual, expected in (rank[name] for rank in results):
        for outcome in (expected, actual):
            if isinstance(outcome, str):
                pytest.fail(outcome, pytrace=False)
        assert_same(actual, expected, tolerance)


@cases("ddp")
def test_ddp(results, name):
    assert_matches(results, name)


@cases("fsdp")
def test_fsdp_around_the_loop(results, name):
    assert_matches(results, name, 1e-3 if "float32" in name else 1e-9)


@cases("dtensor")
def test_dtensor(results, name):
    assert_matches(results, name)


@cases("rematerialize")
def test_rematerialize(results, name):
    assert_matches(results, name)


def test_a_sharded_cell_is_refused_with_the_remedy(results):
    for actual, expected in (rank["sharded_cell"] for rank in results):
        assert not isinstance(expected, str), expected
        assert "CheckpointError" in actual
        assert "Apply fully_shard to a module around the loop" in actual


def test_the_example_trains_under_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    done = subprocess.run(
        [*torchrun, "--local-addr=127.0.0.1", "--nproc-per-node=2", EXAMPLE, "--quick"],
        env={**os.environ, "GLOO_SOCKET_IFNAME": ranks.LOOPBACK, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    before, after = map(float, re.findall(r"loss (?:before|after): (\S+)", done.stdout))
    assert after < before / 2
