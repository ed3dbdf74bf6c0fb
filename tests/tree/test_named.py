"""The objects that a body's code names."""

import sys
import types

from torch import nn

from checkpointing._tree.code import mentions_of
from checkpointing._tree.named import NamedObjects
from checkpointing._tree.objects import is_library


def test_what_the_body_does_not_name_is_not_visited():
    model = nn.Module()
    model.layers, model.log = nn.ModuleList(nn.Linear(1, 1) for _ in range(100)), [object()] * 99
    found = NamedObjects([lambda h, i: model.layers[i](h)]).items
    assert found[1:] == [model, model.layers]


def test_a_users_module_is_not_trusted_for_its_name(monkeypatch):
    monkeypatch.setitem(sys.modules, "sched", types.SimpleNamespace(__file__="/project/sched.py"))
    assert not is_library.__wrapped__("sched") and is_library("random")


def test_a_function_with_a_relative_import_can_be_read():
    assert "other" in mentions_of(compile("from . import other", "module", "exec")).attributes
