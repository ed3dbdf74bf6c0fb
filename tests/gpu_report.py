"""Runs the tests and benchmarks on this machine's accelerator, and prints one report of them.

python -m tests.gpu_report [--simulator]
"""

import os
import platform
import subprocess
import sys
import time

import torch

from checkpointing._native import implementation
from tests.gpu_table import chosen_accelerator


def sections(device):
    """Each has a title, its share of the ten minutes in seconds, and Python's arguments."""
    where = "--simulator" if device == "sim" else "--accelerator"
    tests = ["pytest", "-q", "--tb=line", "--disable-warnings", "--show-capture=no", where, "-m"]
    quick = ["--device", device, "--rounds", "2", "--no-memory"]
    yield "Memory", 130, ["tests.gpu_table", *["--simulator"] * (device == "sim")]
    yield "Device tests", 150, [*tests, "gpu"]
    yield "The contract", 170, [*tests, "anywhere", "-n", "4", "--dist", "loadfile"]
    if device != "sim":  # The simulator's times mean nothing.
        yield "Offloading", 30, ["benchmarks.offload"]
        yield "Loops", 60, ["benchmarks", *quick, "--methods", "reentrant", "scan", "static"]
        yield "rematerialize", 60, ["benchmarks.rematerialize", *quick]


def run(title, seconds, arguments):
    """Prints one section, and returns whether it passed within its time."""
    began, environment = time.monotonic(), {**os.environ, "FUZZ_CASES": "50"}
    try:
        done = subprocess.run(
            [sys.executable, "-u", "-m", *arguments],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=seconds,
        )
        outcome, output = "failed" if done.returncode else "passed", done.stdout
    except subprocess.TimeoutExpired as timeout:
        outcome, output = "stopped", timeout.stdout or b""
    print(f"\n## {title}: {outcome} after {time.monotonic() - began:.0f} s\n")
    print("\n".join(output.decode(errors="replace").splitlines()[-60:]), flush=True)
    return outcome == "passed"


def main():
    device, name = chosen_accelerator(__doc__)
    print(f"# {name}, torch {torch.__version__}, Python {platform.python_version()}")
    implementation()  # The first build of the native recorder would use up a section's time.
    outcomes = [run(*section) for section in sections(device)]
    sys.exit(0 if all(outcomes) else 1)


if __name__ == "__main__":
    main()
