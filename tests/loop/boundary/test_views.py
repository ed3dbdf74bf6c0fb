"""A result that is a view stays tied to its base."""

import pytest
import torch

from tests.oracle import grads, leaf, matches, refuses, rotation


@pytest.mark.parametrize("updated", ["result", "initial"])
@pytest.mark.parametrize("steps", [1, 21])
@pytest.mark.parametrize("is_named", [False, True])
def test_a_view_of_the_initial_state(options, updated, steps, is_named):
    def scenario(loop):
        w, x = rotation(), leaf(2, 4)
        start = x * 1
        named = start if is_named else torch.zeros(2, 4)

        def body(state):
            view, h = state
            return view.t(), h @ w + torch.sin(view.sum() / len(named))

        view, h = loop((start, leaf(4)), body, steps)
        (view if updated == "result" else start).relu_()
        return grads(view.square().sum() + start.sum() + h.sum(), x, w)

    matches(scenario, **options)


@pytest.mark.parametrize("updated", [0, 1])
@pytest.mark.parametrize("last", [5, 19])
@pytest.mark.parametrize("pair", ["base", "cover", "overlap"])
def test_results_that_are_views_of_each_other(schedule, updated, last, pair):
    def scenario(loop):
        def body(state):
            step, h, results = state
            h = h @ w + 0.1 * h.sin()
            if step <= last:
                z = h * 2
                results = {"base": z, "cover": z.view(2, 2), "overlap": z[:3]}[pair], z[1:]
            return step + 1, h, results

        w = rotation()
        results = loop((0, leaf(4), ()), body, 20)[2]
        results[updated].mul_(w[0, 0])
        return grads(results[0].square().sum() + results[1].sin().sum(), w)

    matches(scenario, **schedule)


@pytest.mark.parametrize("updated", ["result", "captured"])
def test_a_view_of_a_captured_tensor(options, updated):
    def scenario(loop):
        x = leaf(3, 4)
        table = x * 1
        row = loop(torch.zeros(4), lambda _: table[1], 20)
        (row if updated == "result" else table).relu_()
        return grads(row.square().sum() + table.sum(), x)

    matches(scenario, **options)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


@pytest.mark.parametrize("through", ["function", "hook", "inner hook"])
def test_a_view_whose_gradient_is_changed_on_its_way(options, through):
    def scenario(loop):
        def body(h):
            if through == "function":
                return Reversed.apply(h).t()
            view = h.t()
            view.register_hook(lambda grad: 0.9 * grad)
            return view if through == "hook" else view[:]

        x = leaf(2, 3)
        return grads(loop(x * 1, body, 21).sin().sum(), x)

    matches(scenario, **options)


def test_an_update_through_a_view_that_has_crossed_a_boundary():
    def scenario(loop):
        x = leaf(4)
        start = x * 1
        body = lambda s: (s[0] + 1, s[1].mul_(2) if s[0] == 5 else s[1][:])
        loop((0, start), body, 7)
        return grads(start.sum(), x)

    refuses(scenario, "given to a loop as its state")


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize("part", [slice(2), slice(4)], ids=["part", "whole"])
@pytest.mark.parametrize("stays", [False, True])
def test_an_initial_view_that_the_body_updates_in_place(is_named, part, stays, schedule):
    def scenario(loop):
        def update(h):
            h.mul_(0.9).add_(gain[part])
            return h if stays else h * 1.1

        x, gain = leaf(4), leaf(4)
        view = (base := x * 1)[part]
        out = loop(
            view,
            (lambda h: update(h if h.shape == view.shape else None)) if is_named else update,
            7,
        )
        return grads(out.square().sum() + (base.sin().sum() if stays else 0), x, gain)

    matches(scenario, **schedule)


def test_a_gradient_of_a_weight_meets_the_history_that_an_initial_tensor_has_lost():
    def scenario(loop):
        w, start = leaf(4), leaf(4) * 1
        out = loop(start, lambda h: h.add_(w).sin(), 3)
        return torch.autograd.grad(out.sum() + start.sum(), w)

    refuses(scenario, "given to a loop as its state")
