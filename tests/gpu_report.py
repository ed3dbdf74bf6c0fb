"""Runs the tests and benchmarks on this machine's accelerator, and prints one report of them.

python -m tests.gpu_report [--simulator]
"""

import argparse
import os
import platform
import subprocess
import sys
import time

import torch

from tests import simulator


def sections(device):
    """Each has a title, its share of the eight minutes in seconds, and Python's arguments."""
    where = "--simulator" if device == "sim" else "--accelerator"
    tests = ["pytest", "-q", "--tb=line", "--disable-warnings", "--show-capture=no", where, "-m"]
    quick = ["--device", device, "--rounds", "2", "--no-memory"]
    yield "Device tests", 150, [*tests, "gpu"]
    yield "The contract", 170, [*tests, "anywhere"]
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
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--simulator", action="store_true", help="try the report without a card")
    if parser.parse_args().simulator:
        simulator.install()
    if (accelerator := torch.accelerator.current_accelerator(check_available=True)) is None:
        sys.exit("This report needs an accelerator, and found none.")
    backend = torch.get_device_module(accelerator)
    name = getattr(backend, "get_device_name", lambda: accelerator.type)()
    print(f"# {name}, torch {torch.__version__}, Python {platform.python_version()}")
    outcomes = [run(*section) for section in sections(accelerator.type)]
    sys.exit(0 if all(outcomes) else 1)


if __name__ == "__main__":
    main()
