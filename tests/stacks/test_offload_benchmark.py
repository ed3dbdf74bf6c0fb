"""The offload benchmark's own logic, on the stand-in accelerator and with made-up readings."""

import pytest
import torch

from benchmarks import offload

from ..storage.stand_in import StandIn


@pytest.mark.parametrize(
    ("slowdown", "states_gained", "met"), [(1.04, 0, True), (1.06, 0, False), (1.0, 1, False)]
)
def test_verdict(monkeypatch, capsys, slowdown, states_gained, met):
    def reading(values):
        return lambda run, _: (run(), next(values))[1]

    state = 8 * 8 * 8 / offload.MIB
    # A copy; then a block of four steps, too quick to hide it; then one of eight.
    monkeypatch.setattr(offload, "typical_seconds", reading(iter([1.0, 1.5, 3.0])))
    monkeypatch.setattr(offload, "peak_of", reading(iter([5, 5 + states_gained * state, 5, 9])))
    monkeypatch.setattr(offload, "ratio", lambda *_: slowdown)
    with StandIn() as accelerator:
        assert offload.run("cpu", side=8, rounds=1) == met
    assert accelerator.offloads >= offload.MORE_BLOCKS
    printed = capsys.readouterr().out
    assert "8 steps take" in printed
    assert ("MISSED" not in printed) == met


def test_it_says_that_it_needs_an_accelerator(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    monkeypatch.setattr("sys.argv", ["offload"])
    with pytest.raises(SystemExit, match="needs an accelerator"):
        offload.main()
