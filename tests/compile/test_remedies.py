"""Each remedy that the warning offers makes its body compile."""

import functools
import random
import warnings

import pytest
import torch

import checkpointing
from checkpointing._compile import kernels
from checkpointing._compile.graph_break import Remedy
from tests.oracle import leaf

pytestmark = pytest.mark.usefixtures("compiled_graphs")

STEPS = 12
TABLE = torch.arange(STEPS) > 8


def over(step, init=None, xs=None, **options):
    def run():
        start = leaf(4) if init is None else init()
        items = torch.randn(STEPS, 4) if xs is None else xs
        checkpointing.scan(step, start, items, **{"compile": True} | options)

    return run


def mapping(fn, **options):
    return over(lambda h, x: (h := fn(h, x).sin(), h), **options)


def logged():
    log = []
    mapping(lambda h, x: log.append(h.detach()) or h + x)()


def printed(h, x):
    print(end="")
    return h + x


def updates_x(h, x):
    return h + x.mul_(2)


def grows(s, x):
    return torch.cat([s, (s[-1] + x)[None]]), None


def fills(s, t):
    s = s.clone()
    s[t + 1] = s[t] + 1
    return s, None


def with_rates(make):
    return lambda: [
        mapping(functools.partial(lambda rate, h, x: h * rate, make(rate)))()
        for rate in (0.9, 0.8, 0.7)
    ]


def under_a_profiler(run):
    with torch.profiler.profile(with_stack=True):
        run()


def nested(h, x):
    return checkpointing.checkpoint(torch.cos)(h)


PROFILED = mapping(lambda h, x: h - x)
BROKEN_AND_MENDED = {
    Remedy.WHERE: (
        mapping(lambda h, x: h if x[0] > 0 else -h),
        mapping(lambda h, x: torch.where(x[0] > 0, h, -h)),
    ),
    Remedy.MASK: (
        mapping(lambda h, x: h + x[x > 0].sum()),
        mapping(lambda h, x: h + (x * (x > 0)).sum()),
    ),
    Remedy.STACK: (
        mapping(lambda h, x: h * torch.tensor([x[0], x[1], x[0], x[1]])),
        mapping(lambda h, x: h * torch.stack([x[0], x[1], x[0], x[1]])),
    ),
    Remedy.TABLE: (
        mapping(lambda h, t: h + (t > 8), xs=range(STEPS)),
        mapping(lambda h, t: h + TABLE[t], xs=range(STEPS)),
    ),
    Remedy.NUMBER: (
        mapping(lambda h, t: h + float(t) / 3, xs=range(STEPS)),
        mapping(lambda h, t: h + t / 3, xs=range(STEPS)),
    ),
    Remedy.DRAW: (
        mapping(lambda h, x: h + random.random()),
        mapping(lambda h, x: h + torch.rand(())),
    ),
    Remedy.CARRY: (logged, over(lambda h, x: (h + x, h.detach()))),
    Remedy.OUTSIDE: (mapping(printed), mapping(torch.add)),
    Remedy.PREALLOCATE: (
        over(grows, lambda: leaf(1, 4)),
        over(fills, lambda: leaf(STEPS + 1, 4), range(STEPS)),
    ),
    Remedy.CLONE: (
        mapping(lambda h, x: h + x.as_strided((4,), (1,))),
        mapping(lambda h, x: h + x.clone().as_strided((4,), (1,))),
    ),
    Remedy.DETACH: (
        over(lambda h, x: (h := (h + x).detach().requires_grad_(), h.sin())),
        over(lambda h, x: ((h + x).detach(), (h + x).detach().requires_grad_().sin())),
    ),
    Remedy.OUT_OF_PLACE: (mapping(updates_x), mapping(lambda h, x: h + x * 2)),
    Remedy.TENSOR: (with_rates(float), with_rates(torch.tensor)),
    Remedy.INLINE: (mapping(nested), mapping(lambda h, x: h.cos())),
    Remedy.TENSOR_XS: (
        mapping(torch.add, xs=iter(torch.ones(STEPS, 4))),
        mapping(torch.add, xs=torch.ones(STEPS, 4)),
    ),
    Remedy.STACK_YS: (mapping(torch.add, stack=False), mapping(torch.add)),
    Remedy.WARM_UP: (
        lambda: under_a_profiler(PROFILED),
        lambda: (PROFILED(), under_a_profiler(PROFILED)),
    ),
    Remedy.NONE: (
        mapping(lambda h, x: h + x.to_sparse().to_dense()),
        mapping(lambda h, x: h + x.to_sparse().to_dense(), compile=False),
    ),
}


def warnings_of(run):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run()
    return [str(w.message) for w in caught if "compile=True" in str(w.message)]


@pytest.mark.parametrize("remedy", Remedy, ids=lambda remedy: remedy.name)
@pytest.mark.eager
def test_remedy_works(remedy, monkeypatch):
    monkeypatch.setattr(kernels, "_MOST_VARIANTS", 2)
    broken, mended = BROKEN_AND_MENDED[remedy]
    (message,) = warnings_of(broken)
    assert remedy.value in message
    assert __file__ in message
    kernels._cache.clear()
    assert not warnings_of(mended)
    assert bool(kernels._cache) == (remedy is not Remedy.NONE)


@pytest.mark.eager
def test_one_warning_has_all_reasons_with_their_lines():
    log = []

    def step(h, x):
        h = h + x[x > 0].sum()
        h = h * h.norm().item()
        log.append(None)
        return h.sin() + random.random(), None

    (message,) = warnings_of(over(step))
    for offset in range(1, 5):
        assert f"{__file__}:{step.__code__.co_firstlineno + offset}. " in message
