"""The walk over a function's surroundings, and the paths that it gives."""

import types

import torch
from torch import nn

from checkpointing._tree.objects import reachable

TABLE = {"rate": torch.ones(1)}


def paths_of(root, *items, **limits):
    paths = {id(found.item): found.path for found in reachable([root], **limits)}
    return [paths.get(id(item), "not found") for item in items]


def test_paths_are_written_as_the_body_would_write_them():
    net, box = nn.ModuleDict({"cell": nn.ReLU()}), types.SimpleNamespace(items=[0, torch.ones(1)])
    net.cell.voltage = torch.ones(1)
    body = lambda h: net.cell(h) * box.items[1] * TABLE["rate"]
    expected = ["net.cell.voltage", "box.items[1]", "TABLE['rate']"]
    assert paths_of(body, net.cell.voltage, box.items[1], TABLE["rate"]) == expected


def test_what_cannot_be_indexed_is_found_without_a_path():
    tensor = torch.ones(1)
    assert paths_of({tensor}, tensor) == [None]


def test_a_wide_container_is_not_opened():
    wide = [torch.ones(1) for _ in range(5)]
    assert paths_of([wide], wide, wide[0], widest=4) == ["[0]", "not found"]
