"""Time against peak memory as `rematerialize`'s budget shrinks, beside checkpoints placed by hand.

python -m benchmarks.curves [--device cuda] [--plot docs/budgets.png]
"""

import argparse
import contextlib
import functools
import importlib
import operator
import statistics
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, PercentFormatter
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from checkpointing import rematerialize

from . import models
from .measure import MIB, interleaved, print_table, tensor_peak_of
from .scripts import SCRIPTS, Script

Within = Callable[[], Any]

SHARES = (1.0, 0.75, 0.5, 0.35, 0.25, 0.1, 0.05)  # These are of the plain peak.
SMALL_BUDGETS = {"spiking": 30, "sampler": 16, "inner_loop": 30}  # MiB
COMPILED_BUDGETS = (1.0, 0.5, 0.0)  # The first is the baseline of the others.
MODELS = {"llama": {}, "llama_lora": {"lora": True}, "llama_autocast": {"autocast": True}}
# A region can be placed by hand only around a module that keeps no state of its own.
LAYERS = {"sampler": nn.Sequential, "deep": nn.TransformerEncoderLayer}
LAYERS |= dict.fromkeys(MODELS, models.LAYER)
_DEAR = ("mm", "addmm", "bmm", "convolution", "_scaled_dot_product_flash_attention_for_cpu")
_DEAR += ("_scaled_dot_product_flash_attention", "_scaled_dot_product_efficient_attention")


class Point(NamedTuple):
    family: str
    label: str
    mib: float
    share: float  # The peak and the time are relative to those of the family's baseline.
    slowdown: float


def build(name: str, device: str) -> Script:
    torch.set_default_device(None if device == "cpu" else device)
    if name in SCRIPTS:
        return SCRIPTS[name]()
    model, loss = models.llama(**MODELS[name])
    return loss, [p for p in model.parameters() if p.requires_grad]


def step(script: Script, within: Within) -> None:
    """The gradients are added to ones that exist, so that no peak counts them."""
    torch.manual_seed(0)
    with within():
        loss = script[0]()
    loss.backward()


def by_hand(kind: type[nn.Module], every: int = 1, **options: Any) -> Within:
    forward = kind.forward

    @contextlib.contextmanager
    def within() -> Iterator[None]:
        calls = iter(range(10**9))

        def checkpointed(*args: Any, **kwargs: Any) -> Any:
            if next(calls) % every:
                return forward(*args, **kwargs)
            return checkpoint(forward, *args, use_reentrant=False, **options, **kwargs)

        with mock.patch.object(kind, "forward", checkpointed):
            yield

    return within


def compiled(kind: type[nn.Module], budget: float) -> Within:
    forward = kind.forward

    def call(*args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    # Dynamo keeps its graphs with the code, so each budget needs code of its own.
    call.__code__ = call.__code__.replace(co_name=f"under_{budget}")
    fused, config = torch.compile(call), importlib.import_module("torch._functorch.config")

    @contextlib.contextmanager
    def within() -> Iterator[None]:
        patched = mock.patch.object(kind, "forward", lambda *a, **k: fused(*a, **k))
        with patched, config.patch(activation_memory_budget=budget):
            yield

    return within


def methods_of(name: str, plain_mib: float, *, compiles: bool) -> dict[tuple[str, str], Within]:
    budgets = {f"{share:.0%}": share * plain_mib for share in SHARES}
    budgets |= {f"{SMALL_BUDGETS[name]} MiB": SMALL_BUDGETS[name]} if name in SMALL_BUDGETS else {}
    methods: dict[tuple[str, str], Within] = {("plain", ""): contextlib.nullcontext}
    for label, mib in budgets.items():
        methods["budget", label] = functools.partial(rematerialize, memory_budget=int(mib * MIB))
    methods["no budget", ""] = rematerialize
    if (kind := LAYERS.get(name)) is not None:
        dear = [getattr(torch.ops.aten, name).default for name in _DEAR]
        keeping = functools.partial(create_selective_checkpoint_contexts, dear)
        methods["by hand", "every layer"] = by_hand(kind)
        methods["by hand", "every other layer"] = by_hand(kind, 2)
        methods["selective", "products are kept"] = by_hand(kind, context_fn=keeping)
        for budget in COMPILED_BUDGETS if compiles else ():
            methods["compiled", f"{budget:g}"] = compiled(kind, budget)
    return methods


def measure(name: str, device: str, rounds: int, *, compiles: bool) -> list[Point]:
    script = build(name, device)
    plain = functools.partial(step, script, contextlib.nullcontext)
    plain()
    expected = _take_gradients(script)
    methods = methods_of(name, tensor_peak_of(plain, device), compiles=compiles)
    jobs = {key: functools.partial(step, script, within) for key, within in methods.items()}
    for key, job in jobs.items():
        _take_gradients(script)
        job()
        error = (_take_gradients(script) - expected).norm() / expected.norm()
        if key[0] != "compiled" and not error < 1e-3:  # Compiled dropout draws other masks.
            raise SystemExit(f"the gradients of {name} differ from the plain run's under {key}")
    peaks = {key: tensor_peak_of(job, device) for key, job in jobs.items()}
    times, points = interleaved(jobs, rounds, device), []
    for key in jobs:
        base = ("compiled", "1") if key[0] == "compiled" else ("plain", "")
        # Among this many methods, one lucky round of the baseline would move every ratio.
        slowdown = statistics.median(map(operator.truediv, times[key], times[base]))
        points.append(Point(*key, peaks[key], peaks[key] / peaks[base], slowdown))
    return points


def _take_gradients(script: Script) -> torch.Tensor:
    found = torch.cat([p.grad.flatten() for p in script[1]])
    for parameter in script[1]:
        parameter.grad.zero_()
    return found


def draw(curves: dict[str, list[Point]], path: str) -> None:
    styles: dict[str, dict[str, Any]] = {
        "budget": {
            "label": "rematerialize(memory_budget=...)",
            "marker": "o",
            "color": "tab:green",
        },
        "no budget": {"label": "rematerialize()", "marker": "D", "color": "tab:blue", "ls": ""},
        "by hand": {"label": "torch.utils.checkpoint", "marker": "^", "color": "0.2", "ls": ""},
        "selective": {"label": "its selective form", "marker": "s", "color": "0.2", "ls": ""},
        "compiled": {
            "label": "torch.compile, against itself",
            "marker": "P",
            "color": "0.6",
            "ls": ":",
        },
    }
    figure = Figure(figsize=(12, 6), layout="constrained")
    *panels, key = figure.subplots(2, 4).flat
    for axes, (name, points) in zip(panels, curves.items()):
        for family, style in styles.items():
            own = sorted((p.share, p.slowdown) for p in points if p.family == family)
            axes.plot([share for share, _ in own], [time for _, time in own], **style)
        axes.set(title=name, xscale="log", xlim=(0.015, 1.2), ylim=(0.85, 2.5))
        axes.set_xticks([0.02, 0.05, 0.1, 0.25, 1])
        axes.xaxis.set(major_formatter=PercentFormatter(1, 0), minor_formatter=NullFormatter())
        axes.grid(alpha=0.25)
    key.set_axis_off()
    key.legend(*panels[0].get_legend_handles_labels(), loc="center", frameon=False, labelspacing=1)
    figure.supxlabel("Peak / plain peak. Down and to the left is better.")
    figure.supylabel("Time / plain time")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--jobs", nargs="*", choices=[*SCRIPTS, *MODELS], default=[*SCRIPTS, *MODELS]
    )
    parser.add_argument("--rounds", type=int, default=7, help="timed runs of each method")
    parser.add_argument("--no-compile", dest="compiles", action="store_false")
    parser.add_argument("--plot", help="where to save the picture")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "rematerialize cannot meet")  # The table shows that.
    curves = {}
    for name in arguments.jobs:
        curves[name] = measure(
            name, arguments.device, arguments.rounds, compiles=arguments.compiles
        )
        print_table(
            [f"`{name}`", "", "Peak (MiB)", "/ baseline", "Time / baseline"],
            [[*p[:2], f"{p.mib:.1f}", f"{p.share:.0%}", f"{p.slowdown:.2f}"] for p in curves[name]],
        )
    if arguments.plot:
        draw(curves, arguments.plot)


if __name__ == "__main__":
    main()
