"""What an installed package's code leads to is remembered, and is never stale."""

import gc
import importlib
import sys
import weakref

import pytest
import torch
from torch import nn

from checkpointing import checkpoint
from checkpointing._tree import installed, objects
from tests.oracle import grads, leaf
from tests.region.cases import agrees

SOURCE = """
import torch

GAIN, SOURCES, KEPT, _lazy = 1.0, {}, [], None

class Settings:
    generator = None

def _noise():
    global _lazy
    _lazy = _lazy or torch.Generator().manual_seed(1)
    sources = [_lazy, *SOURCES.values(), *filter(None, [Settings.generator])]
    return sum(torch.rand(4, generator=source) for source in sources) + 0 * len(KEPT)

def step(h):
    return torch.sin(h * GAIN + _noise())
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "some_package.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(folder)

    def load():
        sys.modules.pop("some_package", None)
        installed._remembered.clear()
        package = importlib.import_module("some_package")
        package.step(torch.ones(4))
        return package

    yield load
    del sys.modules["some_package"]
    objects.is_installed.cache_clear()


def test_the_second_call_reads_no_code_of_the_package(load, monkeypatch):
    package, read = load(), []
    checkpoint(package.step)(leaf(4))
    original = installed._PackageObjects._read_code
    spy = lambda self, code, namespace: read.append(code) or original(self, code, namespace)
    monkeypatch.setattr(installed._PackageObjects, "_read_code", spy)
    checkpoint(package.step)(leaf(4))
    assert not read
    package.GAIN = 2.0
    checkpoint(package.step)(leaf(4))
    assert package._noise.__code__ in read


CHANGES = {
    "an entry": lambda package, new: package.SOURCES.update(extra=new),
    "a container": lambda package, new: setattr(package, "SOURCES", {"extra": new}),
    "a class": lambda package, new: setattr(package.Settings, "generator", new),
    "a variable that it assigns": lambda package, new: setattr(package, "_lazy", new),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_generator_that_the_package_gets_later_is_restored(load, change):
    def scenario(wrap):
        package, x = load(), leaf(4)
        wrap(package.step)(x)
        CHANGES[change](package, new := torch.Generator().manual_seed(2))
        return grads(wrap(package.step)(x).sum(), x), torch.rand(1, generator=new)

    agrees(scenario)


def test_a_global_that_is_rebound_before_backward(load):
    def scenario(wrap):
        package, x = load(), leaf(4)
        h = wrap(package.step)(wrap(package.step)(x))
        package.GAIN = 3.0
        return grads(h.sum(), x), package.GAIN

    agrees(scenario)


@pytest.mark.parametrize("make", [lambda: nn.Linear(4, 4), lambda: torch.ones(1 << 16)])
def test_it_keeps_nothing_large_alive(load, make):
    package = load()
    package.KEPT = [make()]
    reference = weakref.ref(package.KEPT[0])
    checkpoint(package.step)(leaf(4)).sum().backward()
    package.KEPT = []
    gc.collect()
    assert reference() is None
