"""On two ranks, a region gives the plain gradients with the plain collectives, in less memory."""

import pytest
import torch

from ..oracle import assert_same

if not torch.distributed.is_available():
    pytest.skip("needs torch.distributed", allow_module_level=True)

from . import sharded_ranks

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def results(tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("ranks")
    names = [item.callspec.id for item in request.session.items if item.module is request.module]
    torch.multiprocessing.spawn(sharded_ranks.main, (folder, names), nprocs=sharded_ranks.RANKS)
    return [torch.load(folder / f"{rank}.pt") for rank in range(sharded_ranks.RANKS)]


@pytest.mark.parametrize("name", sharded_ranks.CASES)
def test_twenty_four_layers(results, name):
    for outcomes in (rank[name] for rank in results):
        for failure in (outcome for outcome in outcomes if isinstance(outcome, str)):
            pytest.fail(failure, pytrace=False)
        (actual, peak), (expected, plain) = outcomes
        print(f"{name}: {peak / plain:.0%} of the plain peak")
        assert_same(actual, expected)
        assert "kept" in name or peak <= 0.45 * plain
