"""How time and peak memory are taken."""

import ctypes
import dataclasses
import gc
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch

from .methods import job
from .workloads import WORKLOADS, Workload

Key = TypeVar("Key", bound=Hashable)

MIB = 1 << 20
_WARM_UP_STEPS = 3


def build(name: str, device: str, steps: int | None = None) -> Workload:
    with torch.device(device):
        return WORKLOADS[name]() if steps is None else WORKLOADS[name](steps)


def seconds(run: Callable[[], object], device: str) -> float:
    _synchronize(device)
    start = time.perf_counter()
    run()
    _synchronize(device)
    return time.perf_counter() - start


def interleaved(
    jobs: Mapping[Key, Callable[[], object]], rounds: int, device: str
) -> dict[Key, list[float]]:
    """Every job once a round, so that a slow spell of the machine falls on all alike."""
    times: dict[Key, list[float]] = {key: [] for key in jobs}
    gc.collect()
    gc.freeze()  # keeps the collections below short
    for number in range(rounds):
        for key in list(jobs)[:: -1 if number % 2 else 1]:
            gc.collect()  # or one job would pay for the garbage of the one before
            times[key].append(seconds(jobs[key], device))
    return times


def ratio(times: list[float], baseline: list[float]) -> float:
    """The ratio of the best rounds. Other load on the machine only ever adds time."""
    return min(times) / min(baseline)


def peak(
    method: str,
    name: str,
    device: str,
    steps: int | None = None,
    *,
    in_use: bool = False,
    **options: Any,
) -> float:
    """MiB above the level after a warm-up, in a fresh process.

    With `in_use`, glibc returns each freed tensor at once, so the figure is what a budget counts.
    """
    environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "16384"} if in_use else None
    return in_fresh_process(
        "benchmarks.measure", [method, name, device, steps, options], environment
    )


def in_fresh_process(
    module: str, request: Any, environment: Mapping[str, str] | None = None
) -> float:
    """The number that the module prints last, given `--peak` and that request."""
    command = [sys.executable, "-m", module, "--peak", json.dumps(request)]
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    return float(done.stdout.splitlines()[-1])


def peak_of(run: Callable[[], object], device: str) -> float:
    """MiB that `run` adds at most, in this process."""
    if device == "cpu":
        _forget_warm_up()
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before = _status("VmRSS")
        run()
        return (_status("VmHWM") - before) / MIB
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated()
    run()
    return (torch.accelerator.max_memory_allocated() - before) / MIB


def tensor_peak_of(run: Callable[[], object], device: str) -> float:
    """MiB of tensors that `run` adds at most, which is what a budget counts."""
    if device != "cpu":
        return peak_of(run, device)
    profile: Any = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True)
    profile._parse_kineto_results = lambda *_: []  # Only the raw events are needed.
    with profile:
        run()
    return peak_bytes_in(profile) / MIB


def peak_bytes_in(profile: Any) -> int:
    """The most bytes that the blocks allocated during a memory profile took at once."""
    events, allocations = list(profile.kineto_results.experimental_event_tree()), []
    for event in events:
        events.extend(event.children)
        if event.tag == torch._C._profiler._EventType.Allocation:
            allocations.append(event)
    # The profiler also reports the release of blocks that it saw in earlier runs, and of later
    # blocks at their addresses. Those would lower the peak whenever the cycle collector ran.
    live: dict[int, int] = {}
    total = peak = 0
    for event in sorted(allocations, key=lambda event: event.start_time_ns):
        block = event.extra_fields
        if block.alloc_size > 0:
            live[block.ptr] = block.alloc_size
            total += block.alloc_size
            peak = max(peak, total)
        else:
            total -= live.pop(block.ptr, 0)
    return peak


def print_table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for cells in (heading, ["---"] * len(heading), *rows):
        print(f"| {' | '.join(cells)} |")
    print(flush=True)


def _status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _synchronize(device: str) -> None:
    if device != "cpu":
        torch.accelerator.synchronize()


def _forget_warm_up() -> None:
    """Returns the heap's free pages to the system, or tensors put there would add nothing."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def _report_peak(method: str, name: str, device: str, steps: int | None, options: Any) -> None:
    workload = build(name, device, steps)
    run = job(method, name, workload, **options)
    if method in (
        "compiled",
        "torch.compile",
        "equinox",
    ):  # a shorter loop would leave kernels to be compiled
        run()
    else:
        short = dataclasses.replace(workload, xs=workload.xs[:_WARM_UP_STEPS])
        job(method, name, short, **options)()
    print(peak_of(run, device))


if __name__ == "__main__":
    _report_peak(*json.loads(sys.argv[2]))
