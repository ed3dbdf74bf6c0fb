"""TorchScript in a replay that computes with proxies."""

import pytest
import torch
from torch import Tensor, nn

from tests.oracle import grads, leaf, matches, rotation

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore:memory_budget does not bound")


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.1))
        self.shifts, self.calls = [torch.zeros(4)], 0

    def forward(self, h):
        self.calls += 1
        return h + torch.sin(self.layers(h) + self.shifts[0])


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(4, 4)

    def forward(self, h):
        return h + self.gru(h)[0]


def rotate(h: Tensor, weights: dict[str, Tensor], shift: Tensor) -> Tensor:
    return torch.sin(h @ weights["w"] + shift)


CELLS = {
    "scripted": lambda: torch.jit.script(Cell()),
    "traced": lambda: torch.jit.trace(Cell().eval(), torch.ones(3, 4)),
    "recurrent": lambda: torch.jit.script(Recurrent()),
}


@pytest.mark.parametrize("kind", CELLS)
def test_a_weight_with_a_hook(kind, schedule):
    def scenario(loop):
        cell, h, seen = CELLS[kind](), leaf(3, 4), []
        for weight in cell.parameters():
            weight.register_hook(lambda grad: seen.append(None) or grad.tanh())
        return grads(loop(h, cell, 7).sum(), h, *cell.parameters()), len(seen)

    matches(scenario, **schedule)


def test_an_attribute_that_is_computed_from_a_weight(schedule):
    def scenario(loop):
        cell, h = CELLS["scripted"](), leaf(3, 4)
        cell.shifts = [shift := 2 * next(cell.parameters()).sum(0)]
        shift.retain_grad()
        return grads(loop(h, cell, 7).sum(), h, shift, *cell.parameters())

    matches(scenario, **schedule)


def test_the_arguments_of_a_function(schedule):
    def scenario(loop):
        step, w, h = torch.jit.script(rotate), rotation(), leaf(4)
        shift = w.sum(0)
        w.register_hook(torch.tanh)
        return grads(loop(h, lambda h: step(h, {"w": w}, shift=shift), 7).sum(), w, h)

    matches(scenario, **schedule)


@pytest.mark.parametrize("kind", CELLS)
def test_a_second_derivative(kind):
    def scenario(loop):
        cell, h = CELLS[kind](), leaf(3, 4)
        weights = list(cell.parameters())
        slopes = torch.autograd.grad(loop(h, cell, 7).sin().sum(), weights, create_graph=True)
        return grads(sum(slope.square().sum() for slope in slopes), h, *weights)

    matches(scenario)


@pytest.mark.host
@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor")
def test_a_method_of_an_object_that_is_no_module():
    def scenario(loop):
        w, ones = rotation(), torch.ones(4, 4, dtype=torch.float32)
        quantised = torch.quantize_per_tensor(ones, 0.1, 0, torch.qint8)
        packed = torch.ops.quantized.linear_prepack(quantised, ones[0])
        w.register_hook(torch.tanh)
        return grads(loop(leaf(4), lambda h: torch.sin(h @ w + packed.bias()), 7).sum(), w)

    matches(scenario)


def test_an_attribute_that_the_script_assigns_is_seen_by_the_next_call():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.w, self.calls = nn.Parameter(rotation()), 0

        def forward(self, h):
            self.calls += 1
            return torch.sin(h @ self.w + self.calls)

    def scenario(loop):
        def body(h):
            cell.calls = 0
            return cell(cell(h))

        cell, h = torch.jit.script(Counting()), leaf(4)
        cell.w.register_hook(torch.tanh)
        return grads(loop(h, body, 7).sum(), cell.w, h)

    matches(scenario)
