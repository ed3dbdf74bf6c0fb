"""What each workload costs on the simulator beyond the plain loop. These counts are exact.

python -m tests.simulator.costs
"""

from benchmarks.measure import build, print_table
from benchmarks.methods import job
from benchmarks.workloads import WORKLOADS
from checkpointing import rematerialize
from tests import simulator

STEPS = 64
HEADING = ["Workload", "Way", "Plain kernels", "Extra kernels", "Synchronisations", "Bus (KiB)"]


def _counts(run):
    run()
    simulator.take_counts()
    run()
    counts = simulator.take_counts()
    assert not counts.of("race")
    return [counts.of(kind) for kind in ("kernel", "sync", "bytes")]


def rows_of(name):
    workload = build(name, "sim", STEPS)
    plain = job("plain", name, workload)
    base, rows = _counts(plain), []
    ways = {"`scan`": job("scan", name, workload), "`rematerialize`": rematerialize()(plain)}
    for way, run in ways.items():
        kernels, waits, size = (ours - theirs for ours, theirs in zip(_counts(run), base))
        numbers = (base[0], kernels, waits, round(size / 1024))
        rows.append([f"`{name}`", way, *(f"{number:,}" for number in numbers)])
    return rows


if __name__ == "__main__":
    simulator.install()
    print_table(HEADING, [row for name in WORKLOADS for row in rows_of(name)])
