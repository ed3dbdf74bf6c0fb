"""The table that `make test-gpu` prints passes on the simulator, and can fail."""

import pytest

from tests import gpu_table

pytestmark = [pytest.mark.simulator, pytest.mark.filterwarnings("ignore")]


def results(monkeypatch, way, loop):
    monkeypatch.setattr(gpu_table, "WAYS", {way: loop})
    rows = list(gpu_table.rows_of(gpu_table.Problem("sim", 256, 64)))
    assert {len(row) for row in rows} == {len(gpu_table.HEADING)}
    return [row[-1] for row in rows[1:]]


def test_a_loop_passes(monkeypatch):
    assert results(monkeypatch, "scan", gpu_table.scanned) == ["ok"] * 7


def test_each_fault_is_named(monkeypatch):
    def careless(state, body, **options):
        return 1.01 * gpu_table.plainly(state, body)[0], 0

    found = results(monkeypatch, "careless", careless)
    assert found[0] == "wrong gradient; saves no memory; sends no saved tensor to the host"
    assert "over the budget" in found[-1]
