"""The code in the README and the manual runs, and their links lead somewhere."""

import contextlib
import functools
import re
from pathlib import Path

import pytest
import torch

import checkpointing
from tests.oracle import seeded

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
RECIPES = ROOT / "docs" / "recipes.md"


def code_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def compiles(page):
    return any("compile=True" in block for block in code_of(page))


@pytest.mark.filterwarnings("error:compile=True")
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] * compiles(page))
        for page in PAGES
        if code_of(page) and page != RECIPES
    ],
)
def test_code_runs(page):
    namespace = {"__name__": "__main__"}
    for block in code_of(page):
        exec(compile(block, str(page), "exec"), namespace)


@pytest.mark.ecosystem
@pytest.mark.filterwarnings("error:.*(saves|keeps).* memory")
@pytest.mark.parametrize("block", code_of(RECIPES), ids=lambda block: block.split()[1])
def test_a_recipe_gives_the_plain_gradients(block, monkeypatch):
    def gradients(_):
        exec(compile(block, str(RECIPES), "exec"), namespace := {"__name__": "__main__"})
        found = [v for v in namespace.values() if isinstance(v, torch.nn.Parameter)]
        modules = [v for v in namespace.values() if isinstance(v, torch.nn.Module)]
        found += [weight for module in modules for weight in module.parameters()]
        return torch.cat([t.grad.flatten() for t in found if t.is_leaf and t.grad is not None])

    def idle(module=None):
        return module or contextlib.nullcontext()

    ours = seeded(gradients, None)
    monkeypatch.setattr(checkpointing, "rematerialize", idle)
    monkeypatch.setattr(checkpointing, "scan", functools.partial(checkpointing.scan, block_size=0))
    plain = seeded(gradients, None)
    assert (ours - plain).norm() < 1e-5 * plain.norm()


def test_links_lead_to_files():
    links = [
        page.parent / target
        for page in PAGES
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    ]
    assert links
    assert [link for link in links if not link.exists()] == []
