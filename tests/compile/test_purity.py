"""A counter that hides in Python is never frozen, and looking for one leaves no trace."""

import cProfile
import functools
import itertools
import subprocess
import sys
import threading
import types

import pytest
import torch
from torch import nn

import checkpointing
from tests.oracle import assert_same, grads, leaf, matches, plain_loop, rotation, seeded

pytestmark = pytest.mark.usefixtures("compiled_graphs")

compiled = functools.partial(checkpointing.gradient_checkpointing, compile=True)


def in_a_methods_closure():
    seen = [0]

    class Clock:
        def tick(self):
            seen[0] += 1
            return seen[0]

    return lambda clock=Clock(): clock.tick()  # noqa: B008


def in_a_base_class():
    class Base:
        count = 0

    class Clock(Base):
        def tick(self):
            type(self).__mro__[1].count += 1
            return self.count

    return Clock().tick


def in_a_submodule():
    package = types.ModuleType("package")
    package.inner = types.ModuleType("package.inner")
    package.inner.count = 0

    def tick():
        package.inner.count += 1
        return package.inner.count

    return tick


def in_a_default_argument():
    return lambda seen=[]: seen.append(None) or len(seen)


def in_a_property():
    seen = []

    class Clock:
        now = property(lambda self: seen.append(None) or len(seen))

    return functools.partial(getattr, Clock(), "now")


CLOCKS = {
    "closure": in_a_methods_closure,
    "base class": in_a_base_class,
    "submodule": in_a_submodule,
    "default argument": in_a_default_argument,
    "property": in_a_property,
    "bound __next__": lambda: itertools.count().__next__,
    "partial of next": lambda: functools.partial(next, iter(range(999))),
    "generator": lambda: (i for i in range(999)).__next__,
    "bound pop": lambda: list(range(999, 0, -1)).pop,
}


@pytest.mark.parametrize("name", CLOCKS)
@pytest.mark.eager
def test_hidden_counter_is_never_frozen(name):
    def scenario(loop):
        w, tick = rotation(), CLOCKS[name]()
        return loop(leaf(4), lambda h: h @ w + (tick() > 15), 20).detach(), tick()

    with pytest.warns(UserWarning, match="runs eagerly"):
        assert_same(seeded(scenario, compiled), seeded(scenario, plain_loop))


class Neuron(nn.Linear):
    reads_it = False
    voltage = torch.zeros(4)

    def forward(self, h):
        self.voltage = super().forward(h) + (self.voltage if self.reads_it else 0)
        return self.voltage.sin()


def test_result_left_in_an_attribute_is_the_last_steps(schedule, no_fallback):
    def scenario(loop):
        neuron, h = Neuron(4, 4), leaf(4)
        out = loop(h, lambda h: h + neuron(h), 20)
        return neuron.voltage.detach(), grads(out.sum(), h, neuron.weight), neuron.voltage.detach()

    matches(scenario, compile=True, **schedule)


@pytest.mark.eager
def test_attribute_that_the_next_step_reads_is_not_frozen():
    def scenario(loop):
        neuron = Neuron(4, 4).requires_grad_(False)
        neuron.reads_it = True
        return loop(leaf(4), lambda h: h + neuron(h.detach()), 20).detach(), neuron.voltage

    with pytest.warns(UserWarning, match="voltage"):
        matches(scenario, compile=True)


def spinning(loop):
    w, h = rotation(), leaf(4)
    return grads(loop(h, lambda h: h @ w + 0.1 * h.sin(), 20).sum(), w, h)


def test_running_profilers_go_on(no_fallback):
    with cProfile.Profile() as profile:
        matches(spinning, compile=True)
        assert sys.getprofile() is profile or sys.version_info >= (3, 12)
    events = []
    sys.setprofile(hook := lambda frame, event, argument: events.append(event))
    try:
        matches(spinning, compile=True)
        assert sys.getprofile() is hook
    finally:
        sys.setprofile(None)


@pytest.mark.filterwarnings("ignore:compile=True")
@pytest.mark.eager
def test_another_threads_work_is_not_undone():
    log, stop, counts = [], threading.Event(), []

    def work():
        count = 0
        while not stop.wait(1e-4):
            log.append(count := count + 1)
        counts.append(count)

    (thread := threading.Thread(target=work)).start()
    try:
        compiled(leaf(4), lambda h: h.sin() * (log is not None), 200).sum().backward()
    finally:
        stop.set()
        thread.join()
    assert log == list(range(1, counts[0] + 1))


@pytest.mark.slow
@pytest.mark.eager
def test_the_first_loop_of_a_process_compiles_though_tracing_imports_modules():
    script = (
        "import torch, checkpointing\n"
        "w = torch.ones(2, requires_grad=True)\n"
        "checkpointing.scan(lambda h, t: (h * w + t, None), w, range(8), compile=True)"
    )
    subprocess.run([sys.executable, "-W", "error:compile=True", "-c", script], check=True)
