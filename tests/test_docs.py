"""The manual's code runs, its links lead somewhere, and its messages are the package's own."""

import ast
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
ERRORS = ROOT / "docs" / "errors.md"


def code_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def compiles(page):
    return any("compile=True" in block for block in code_of(page))


@pytest.mark.filterwarnings("error:compile=True", "error:.*(saves .* memory|memory_budget)")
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


def anchors_of(page):
    text = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_to_files_and_headings():
    links = [
        (page.name, page.parent / (path or page.name), anchor)
        for page in PAGES
        for path, anchor in re.findall(
            r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")
        )
    ]
    assert links
    assert [
        (page, target.name, anchor)
        for page, target, anchor in links
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ] == []


def quotations():
    """For each row of the page of errors, the pieces of the message that it quotes."""
    cells = re.findall(r"^\| (.*?) \|", ERRORS.read_text(encoding="utf-8"), re.MULTILINE)
    return [cell.split(" … ") for cell in cells if cell != "The message says"]


@functools.cache
def modules():
    paths = sorted(Path(checkpointing.__file__).parent.rglob("*.py"))
    return {path: ast.parse(path.read_text(encoding="utf-8")) for path in paths}


def strings_in(node):
    """The string literals under `node`, without docstrings."""
    if isinstance(node, ast.Constant):
        return [node.value] if isinstance(node.value, str) else []
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return []
    return [text for child in ast.iter_child_nodes(node) for text in strings_in(child)]


def messages_of(module, callees):
    """The text that is given to those functions, as literals or as the module's constants."""
    constants = {
        ast.unparse(node.targets[0]): strings_in(node.value)
        for node in module.body
        if isinstance(node, ast.Assign)
    }
    for call in ast.walk(module):
        if isinstance(call, ast.Call) and ast.unparse(call.func) in callees:
            names = [node.id for node in ast.walk(call) if isinstance(node, ast.Name)]
            named = [text for name in names for text in constants.get(name, [])]
            yield "…".join([*strings_in(call), *named])


def test_each_quoted_message_is_in_the_source():
    source = "\n".join(text for module in modules().values() for text in strings_in(module))
    assert quotations()
    assert [piece for pieces in quotations() for piece in pieces if piece not in source] == []


def test_each_message_is_quoted():
    """Text that reaches its call through a variable is not checked, nor is a short template."""
    errors = {"CheckpointError", "NotGathered", "refusal"}
    warnings = {"warn", "warnings.warn", "warn_of_little_saving"}
    telling = [max(pieces, key=len) for pieces in quotations()]
    messages = [
        message
        for path, module in modules().items()
        # The page on compiling has the warnings of `_compile/`.
        for message in messages_of(
            module, errors if "_compile" in path.parts else errors | warnings
        )
        if len(message.split()) > 12
    ]
    assert messages
    assert [text for text in messages if not any(piece in text for piece in telling)] == []
