"""Pretrained language models with LoRA, beside their own checkpointing. It downloads them.

python -m benchmarks.fine_tuning [--device cuda]
"""

import argparse
import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import peft
import torch
import transformers
from transformers.modeling_layers import GradientCheckpointingLayer

from checkpointing import rematerialize

from .curves import step
from .measure import interleaved, print_table, ratio, tensor_peak_of

MODELS = {
    "distilgpt2": ("distilbert/distilgpt2", ["c_attn"]),
    "SmolLM2": ("HuggingFaceTB/SmolLM2-135M-Instruct", ["q_proj", "v_proj"]),
}


def load(name: str, device: str, *, compiles: bool) -> Any:
    path, targets = MODELS[name]
    base = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    base.config.use_cache = False
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=targets, lora_dropout=0.05))
    for layer in model.modules():
        if compiles and isinstance(layer, GradientCheckpointingLayer):
            layer.forward = torch.compile(layer.forward)
    return model.to(device).train()


def measure(name: str, device: str, tokens: int, rounds: int, *, compiles: bool) -> list[str]:
    torch.compiler.reset()
    model = load(name, device, compiles=compiles)
    ids = torch.randint(model.config.vocab_size, (2, tokens), device=device)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    script = lambda: model(input_ids=ids, labels=ids).loss, trained

    @contextlib.contextmanager
    def its_own() -> Iterator[None]:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model.disable_input_require_grads()  # Only the reentrant kind needs those.
        yield
        model.gradient_checkpointing_disable()

    jobs = [
        functools.partial(step, script, w) for w in (contextlib.nullcontext, its_own, rematerialize)
    ]
    gradients = []
    for job in jobs:
        model.zero_grad()
        job()
        gradients.append(torch.cat([weight.grad.flatten() for weight in trained]))
    if not (gradients[2] - gradients[0]).norm() < 1e-4 * gradients[0].norm():
        raise SystemExit(f"the gradients of {name} differ from the plain run's")
    peaks = [tensor_peak_of(job, device) for job in jobs]
    times = interleaved(dict(enumerate(jobs)), rounds, device)
    others = [f"{ratio(times[index], times[0]):.2f} ({peaks[index]:.0f})" for index in (1, 2)]
    label = name + ", compiled layers" * compiles
    return [label, f"{min(times[0]):.2f} ({peaks[0]:.0f})", *others]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--tokens", type=int, default=256, help="in each of two sequences")
    parser.add_argument("--rounds", type=int, default=7, help="timed runs of each method")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "fan_in_fan_out")
    rows = [
        measure(name, options.device, options.tokens, options.rounds, compiles=compiles)
        for name in options.models
        for compiles in (False, True)
    ]
    heading = [
        "Time / plain (peak MiB)",
        "Plain, seconds",
        "Its own checkpointing",
        "`rematerialize()`",
    ]
    print_table(heading, rows)


if __name__ == "__main__":
    main()
