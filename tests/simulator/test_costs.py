"""The manual's table of kernels, synchronisations and bytes is the true one."""

from pathlib import Path

import pytest
import torch

from benchmarks.workloads import WORKLOADS

from .costs import rows_of

PAGE = Path(__file__).parents[2] / "docs" / "accelerators.md"


@pytest.mark.simulator
@pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="the table is for torch 2.13")
@pytest.mark.parametrize("name", WORKLOADS)
def test_the_counts_are_those_in_the_manual(name):
    for row in rows_of(name):
        assert f"| {' | '.join(row)} |" in PAGE.read_text(encoding="utf-8")
