"""Each example runs as a user runs it, at its small size, and is judged by what it prints."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
NUMBER = r"-?\d+(?:\.\d+)?(?:e[-+]\d+)?"

image = pytest.importorskip("matplotlib.image")
pytestmark = pytest.mark.slow


def launch(name: str, folder: Path, *arguments: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, str(EXAMPLES / f"{name}.py"), "--quick", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)


def figures_of(name: str, folder: Path, *arguments: str) -> dict[str, list[float]]:
    """The numbers on each `label: ...` line that it prints."""
    done = launch(name, folder, "--device", "cpu", "--out", "pictures", *arguments)
    assert done.returncode == 0, done.stderr
    lines = (line.partition(": ") for line in done.stdout.splitlines())
    return {label: [float(n) for n in re.findall(NUMBER, rest)] for label, _, rest in lines}


def run(name: str, folder: Path, *arguments: str) -> dict[str, list[float]]:
    """Also checks what holds for every example of a loop."""
    figures = figures_of(name, folder, *arguments)
    ours, plain, _ = figures["peak memory"]
    assert 0 < ours < plain / 2
    assert figures["gradient difference from the plain loop"][0] < 1e-4
    pixels = image.imread(folder / "pictures" / f"{name}.png")
    assert min(pixels.shape[:2]) > 400
    coloured = pixels[..., :3].max(-1) - pixels[..., :3].min(-1) > 0.2
    assert coloured.mean() > 0.002, "the axes are empty"
    return figures


def test_distillation(tmp_path: Path) -> None:
    pytest.importorskip("sklearn")
    figures = run("distillation", tmp_path)
    before, after = figures["held-out accuracy"]
    assert before < 25
    assert after > figures["with ten real images instead"][0] > 50


def test_maml(tmp_path: Path) -> None:
    before, after = run("maml", tmp_path)["error on new tasks after adapting"]
    assert after < 0.9 * before


def test_char_rnn(tmp_path: Path) -> None:
    figures = run("char_rnn", tmp_path)
    before, after = figures["held-out bits per character"]
    assert after < figures["from character frequencies alone"][0] < before
    before, after = figures["auxiliary head"]
    assert after < before - 1.5


def test_char_rnn_refuses_a_text_that_is_too_short(tmp_path: Path) -> None:
    (tmp_path / "short.txt").write_text("Hello.")
    done = launch("char_rnn", tmp_path, "short.txt")
    assert done.returncode == 2
    assert "short.txt has 6 bytes" in done.stderr


def test_waveform_inversion(tmp_path: Path) -> None:
    figures = run("waveform_inversion", tmp_path, "--budget", "3 MiB")
    before, after = figures["misfit of the traces"]
    assert after < before / 2
    before, after = figures["error in the anomalies' speed"]
    assert after < 0.8 * before
    # The budget does not cover the traces, their residuals or their gradient.
    traces = 150 * 6 * 48 * 4 / 2**20
    assert figures["peak memory"][0] <= 3 + 3 * traces


def test_adaptive_ode(tmp_path: Path) -> None:
    pytest.importorskip("torchdiffeq")
    figures = run("adaptive_ode", tmp_path)
    before, after = figures["held-out error"]
    assert after < 0.9 * before
    assert figures["gradient difference from torchdiffeq"][0] < 5e-3


def test_diffusion_reward(tmp_path: Path) -> None:
    pytest.importorskip("sklearn")
    figures = run("diffusion_reward", tmp_path)
    before, after = figures["mean reward"]
    assert after > before + 0.3
    assert figures["distance from the data"][1] < 0.3


@pytest.mark.ecosystem
def test_fine_tune(tmp_path: Path) -> None:
    figures = figures_of("fine_tune", tmp_path)
    assert figures["rematerialize"][0] <= 100 < figures["plain"][0]
    assert figures["gradient difference from the plain run"][0] < 1e-5
    before, after = figures["held-out loss"]
    assert after < before


def test_spiking_digits(tmp_path: Path) -> None:
    pytest.importorskip("snntorch")
    before, after = run("spiking_digits", tmp_path)["held-out accuracy"]
    assert before < 25 and after > 60
