"""The three autograd Functions, `checkpoint`, `surrogate_loss` and `scan`."""

import pytest
import torch
import tree
from torch import nn

import checkpointing
from checkpointing import GradientCheckpointBlock, GradientCheckpointWrapper, SurrogateLoss
from tests.oracle import assert_same, grads, leaf, plain_loop, rotation, scan_matches, seeded


def test_block_takes_a_structure_and_flat_state():
    def by_block(state, body, steps):
        structure = tree.map_structure(lambda _: None, state)
        flat = GradientCheckpointBlock.apply(structure, steps, body, *tree.flatten(state))
        return tree.unflatten_as(structure, flat)

    def scenario(loop):
        w, h = rotation(), leaf(4)
        body = lambda s: (s[0] + 1, [torch.dropout(torch.sin(s[1][0] @ w), 0.1, True) + s[1][0]])
        count, (out,) = loop((torch.tensor(0), [h]), body, 5)
        return count, grads(out.sum(), w, h)

    assert_same(seeded(scenario, by_block), seeded(scenario, plain_loop))


def test_wrapper_passes_python_values_and_differentiates_twice():
    def run(a, b):
        body = lambda a, power, b: (torch.sin(a * b) ** power, "dropped", a + b)
        first, second = GradientCheckpointWrapper.apply(body, a, 2, b)
        return first * second

    assert torch.autograd.gradcheck(run, (leaf(3), leaf(3)))
    assert torch.autograd.gradgradcheck(run, (leaf(3), leaf(3)))


def test_checkpoint_wraps_any_function():
    def scenario(wrap):
        layer, x = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.3), nn.Tanh()), torch.randn(5, 4)
        out = wrap(lambda batch, *, scale: {"y": layer(batch["x"]) * scale})({"x": x}, scale=2)
        return grads(out["y"].square().sum(), *layer.parameters())

    assert_same(seeded(scenario, checkpointing.checkpoint), seeded(scenario, lambda fn: fn))


def test_surrogate_function_is_lazy_and_runs_once_per_use():
    w, h, calls = rotation(), leaf(4), []

    def penalty(state):
        calls.append(int(state[0]))
        return state[1].square().sum()

    def body(state):
        count, h = SurrogateLoss.apply(penalty, *state)
        return count + 1, torch.sin(h @ w)

    out = checkpointing.gradient_checkpointing((torch.tensor(0), h), body, 7, block_size=3)[1]
    assert calls == []
    actual = torch.autograd.grad(out.sum(), [w, h])
    assert calls == [6, 5, 4, 3, 2, 1, 0]

    summed = lambda s: (torch.sin(s[0] @ w), s[1] + s[0].square().sum())
    out, total = plain_loop((h, 0), summed, 7)
    assert_same(actual, torch.autograd.grad(out.sum() + total, [w, h]))


def test_surrogate_loss_equals_adding_the_loss_and_trains_its_head():
    w, head, h = rotation(), leaf(4), leaf(4)
    penalty = lambda s: (s["h"] @ head).square()

    def body(s):
        return {"h": torch.sin(checkpointing.surrogate_loss(penalty, s, weight=0.3)["h"] @ w)}

    out = checkpointing.gradient_checkpointing({"h": h}, body, 7, block_size=3)["h"]
    summed = lambda s: {"h": torch.sin(s["h"] @ w), "sum": s["sum"] + penalty(s)}
    plain = plain_loop({"h": h, "sum": 0}, summed, 7)
    assert_same(out, plain["h"])
    assert_same(
        torch.autograd.grad(out.sum(), [w, head, h]),
        torch.autograd.grad(plain["h"].sum() + 0.3 * plain["sum"], [w, head, h]),
    )


@pytest.mark.parametrize("reverse", [False, True])
def test_scan_of_a_two_layer_rnn(reverse):
    def scenario(scan):
        cells, xs = nn.ModuleList([nn.GRUCell(3, 4), nn.GRUCell(4, 4)]), leaf(11, 2, 3)

        def step(hidden, x):
            low = cells[0](x, hidden[0])
            high = cells[1](torch.dropout(low, 0.2, True), hidden[1])
            return [low, high], high

        hidden, ys = scan(step, [torch.zeros(2, 4)] * 2, xs, reverse=reverse)
        return ys, grads(
            (ys * torch.randn_like(ys)).sum() + hidden[0].sum(), xs, *cells.parameters()
        )

    scan_matches(scenario, block_size=3)


def test_scan_with_nested_inputs_and_outputs_along_another_dim():
    xs = {"value": leaf(2, 9), "keep": torch.rand(2, 9) > 0.3}

    def step(total, x):
        total = total + x["value"] * x["keep"]
        return total, {"total": total, "nothing": None}

    _, ys = checkpointing.scan(step, torch.zeros(2), xs, dim=1, block_size=2)
    expected = (xs["value"] * xs["keep"]).cumsum(1)
    assert_same(ys, {"total": expected, "nothing": None})
    slope = lambda y: torch.autograd.grad(y.square().sum(), xs["value"])
    assert_same(slope(ys["total"]), slope(expected))


def test_scan_names_inputs_of_unequal_length():
    with pytest.raises(ValueError, match="targets"):
        checkpointing.scan(lambda c, x: (c, None), 0, {"inputs": leaf(5), "targets": leaf(6)})
