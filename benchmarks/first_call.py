"""Seconds for the first call in a new process, from an empty kernel cache and from a warm one.

python -m benchmarks.first_call [--device cuda]
"""

import argparse
import os
import subprocess
import sys
import tempfile

from .measure import build, print_table, seconds
from .methods import LABELS, job
from .workloads import WORKLOADS

METHODS = ("compiled", "torch.compile")


def cold_and_warm(method: str, name: str, device: str) -> list[float]:
    command = [sys.executable, "-m", __spec__.name, "--device", device, "--one", method, name]
    with tempfile.TemporaryDirectory() as folder:
        # Inductor keeps its precompiled headers in the temporary folder, whatever its cache is.
        environment = {**os.environ, "TMPDIR": folder, "TORCHINDUCTOR_CACHE_DIR": f"{folder}/cache"}
        return [float(subprocess.check_output(command, env=environment)) for _ in range(2)]


def main() -> None:
    names = [name for name in WORKLOADS if name != "meta"]  # `torch.compile` fails on that one.
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)  # One measurement's own process.
    arguments = parser.parse_args()
    device, names = arguments.device, arguments.workloads
    if arguments.one:
        method, name = arguments.one
        workload = build(name, device)
        print(seconds(lambda: job(method, name, workload)(), device))
        return
    times = {(m, name): cold_and_warm(m, name, device) for name in names for m in METHODS}
    rows = [
        [f"{LABELS[method]}, {cache}", *(f"{times[method, name][index]:.0f}" for name in names)]
        for index, cache in enumerate(("empty cache", "warm cache"))
        for method in METHODS
    ]
    print_table(["First call, seconds", *(f"`{name}`" for name in names)], rows)


if __name__ == "__main__":
    main()
