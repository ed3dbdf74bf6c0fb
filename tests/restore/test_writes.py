"""A tensor from outside that the body writes to is rewound for a replay, whatever its size."""

import concurrent.futures
import operator
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import checkpointing
from benchmarks.measure import tensor_peak_of
from checkpointing import gradient_checkpointing
from tests.oracle import assert_same, grads, kernel_store, leaf, matches, plain_loop, rotation

LARGE = 20_000  # In float64, this many elements are more than the 64 KiB that are always copied.


def out_of_sight(value):
    """A function that returns `value`, in which no search from the body's code finds it."""
    return operator.methodcaller("pop", "missing", value).__call__


def through_data(table, h):
    table.data.lerp_(h.mean(), 0.3)


def assigning_data(table, h):
    table.data = 0.7 * table.data + 0.3 * h.mean()


WRITES = {
    "method": lambda table, h: table.lerp_(h.mean(), 0.3),
    "data": through_data,
    "slice": lambda table, h: table[:2].copy_(h[:2]),
    "index": lambda table, h: table.index_add_(0, torch.tensor([0, 3]), h[:2]),
    "out": lambda table, h: torch.add(table, h.mean(), out=table),
    "foreach": lambda table, h: torch._foreach_add_([table], [h.mean().expand_as(table)]),
    "script": torch.jit.CompilationUnit("def f(t, h):\n    return t.add_(h.mean())\n").f,
    "numpy": lambda table, h: table.numpy().__iadd__(h.mean().item()),
    "pointer": lambda table, h: kernel_store(table, table + h.mean()),
}


def reading_and_writing(write, size, first_write=0, hide=True):
    def scenario(loop):
        w, table = rotation(), torch.randn(size)
        fetch = out_of_sight(table) if hide else lambda _: table

        def body(state):
            step, h = state
            h = torch.sin(h @ w + fetch({})[:4])
            if step >= first_write:
                write(fetch({}), h.detach())
            return step + 1, h

        _, h = loop((0, leaf(4)), body, 11)
        before_backward = table.clone()
        return grads(h.sum(), w), before_backward, table, table._version

    return scenario


@pytest.mark.parametrize("size", [5, LARGE])
@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.host] * (n in ("numpy", "pointer"))) for n in WRITES],
)
def test_a_tensor_that_the_code_does_not_name(name, size, schedule):
    matches(reading_and_writing(WRITES[name], size), **schedule)


@pytest.mark.parametrize("size", [5, LARGE])
@pytest.mark.parametrize("write", [through_data, assigning_data, WRITES["slice"]])
def test_a_first_write_in_a_late_step(write, size, schedule):
    matches(reading_and_writing(write, size, first_write=7, hide=False), **schedule)


@pytest.mark.parametrize("options", [{"static": True}, {"verify": False}, {"offload": "disk"}])
def test_with_other_options(options):
    matches(reading_and_writing(WRITES["method"], LARGE), block_size=2, **options)


@pytest.mark.host
def test_a_table_of_forty_mebibytes():
    matches(reading_and_writing(WRITES["method"], 5 << 20), block_size=6)


@pytest.mark.parametrize("name", ["method", "slice"])
def test_in_a_second_derivative_and_a_second_backward(name):
    def scenario(loop):
        w, table = rotation(), torch.randn(LARGE)

        def body(h):
            h = torch.sin(h @ w + table[:4])
            WRITES[name](table, h.detach())
            return h

        loss = loop(leaf(4), body, 10).sum()
        (slope,) = torch.autograd.grad(loss, w, create_graph=True)
        return grads(slope.square().sum() + loss, w), table

    matches(scenario)


def test_in_nested_loops_and_in_two_loops_in_a_row(schedule):
    def scenario(loop):
        w, table = rotation(), torch.randn(LARGE)

        def inner(h):
            table.lerp_(h.detach().mean(), 0.3)
            return torch.sin(h @ w + table[:4])

        h = loop(leaf(4), lambda h: loop(h, inner, 4), 5)
        return grads(loop(h, inner, 5).sum(), w), table

    matches(scenario, **schedule)


def test_a_while_loop():
    def run(loop):
        torch.manual_seed(0)
        w, table = rotation(), torch.randn(LARGE)
        body = lambda s: (s[0] + 1, torch.sin(s[1] @ w + table.add_(0.1)[:4]))
        return grads(loop((0, leaf(4)), body)[1].sum(), w), table

    ours = run(lambda state, body: checkpointing.while_loop(lambda s: s[0] < 20, body, state))
    assert_same(ours, run(lambda state, body: plain_loop(state, body, 20)))


def test_a_number_read_with_item_before_it_is_overwritten(schedule):
    def scenario(loop):
        w, fetch = rotation(), out_of_sight(torch.ones(()))

        def body(h):
            h = torch.sin(h @ w + fetch({}).item())
            fetch({}).copy_(h.detach().mean())
            return h

        return grads(loop(leaf(4), body, 9).sum(), w), fetch({})

    matches(scenario, **schedule)


def test_a_log_that_no_step_reads_ends_as_the_plain_loop_leaves_it(schedule):
    def scenario(loop):
        w, latest = rotation(), torch.zeros(LARGE)
        body = lambda h: (latest.copy_(h.detach()[0]), torch.sin(h @ w))[1]
        h = loop(leaf(4), body, 9)
        latest.add_(1)
        return grads(h.sum(), w), latest

    matches(scenario, **schedule)


def test_a_pool_in_which_the_body_leaves_tensors_for_its_backward():
    def scenario(loop):
        w, pool = rotation(), torch.zeros(LARGE, 4)
        free = list(range(LARGE))

        class Parked(torch.autograd.Function):
            @staticmethod
            def forward(ctx, h):
                ctx.slot = free.pop()
                pool[ctx.slot] = h
                return h.sin()

            @staticmethod
            def backward(ctx, grad):
                return grad * pool[ctx.slot].cos()

        return grads(loop(leaf(4), lambda h: Parked.apply(h @ w), 9).sum(), w)

    # The slot is a number on the node, which verification would find changed.
    matches(scenario, block_size=3, verify=False)


def test_statistics_of_instance_norm(schedule):
    def scenario(loop):
        w, fetch = rotation(), out_of_sight((torch.zeros(3), torch.ones(3)))
        body = lambda h: nn.functional.instance_norm(h @ w, *fetch({})).sin()
        return grads(loop(leaf(2, 3, 4), body, 7).sum(), w), fetch({})

    matches(scenario, **schedule)


def test_a_failed_forward_pass_keeps_what_it_has_updated():
    table = torch.zeros(LARGE)
    with pytest.raises(ZeroDivisionError):
        gradient_checkpointing(
            (5, leaf(4)), lambda s: (s[0] - 1, s[1] * (1 / s[0]) + table.add_(1)[:4]), 9
        )
    assert (table == 5).all()


def in_place_and_then_assigning(table, h):
    table.add_(h.mean())
    table.data = 0.5 * table


def growing(table, h):
    table.resize_(len(table) + 1)[-1] = 0
    table.add_(h.mean())


@pytest.mark.parametrize("size", [5, LARGE])
@pytest.mark.parametrize("write", [in_place_and_then_assigning, growing])
def test_a_named_tensor_that_gets_other_memory_or_another_shape(write, size, schedule):
    matches(reading_and_writing(write, size, hide=False), **schedule)


def test_two_tensors_that_swap_their_memory_in_each_step(schedule):
    def scenario(loop):
        w, front, back = rotation(), torch.randn(LARGE), torch.zeros(LARGE)

        def body(h):
            torch.add(front, h.detach()[0], out=back)
            front.data, back.data = back.data, front.data
            return torch.sin(h @ w + front[:4])

        return grads(loop(leaf(4), body, 10).sum(), w), front, back

    matches(scenario, **schedule)


@pytest.mark.parametrize("size", [2, LARGE])
def test_what_backward_writes_beside_the_forward_pass_is_kept(size, schedule):
    def scenario(loop):
        w, fetch = rotation(), out_of_sight(torch.zeros(size))

        def body(h):
            h = torch.sin(h @ w)
            fetch({})[0] = h.detach().max()
            h.register_hook(lambda grad: (fetch({})[1].add_(grad.max()), grad)[1])
            return h

        return grads(loop(leaf(4), body, 9).sum(), w), fetch({})

    matches(scenario, **schedule)


def test_a_static_loop_whose_first_write_comes_after_its_first_steps():
    matches(reading_and_writing(WRITES["method"], LARGE, first_write=7), static=True, block_size=3)


def test_the_state_holds_a_view_of_the_tensor(schedule):
    def scenario(loop):
        w, table = rotation(), torch.randn(LARGE, 4)

        def body(state):
            step, h, row = state
            table[-1].add_(1)
            return step + 1, torch.sin(h @ w + row + table[-1]), table[step + 1]

        return grads(loop((0, leaf(4), table[0]), body, 9)[1].sum(), w), table

    matches(scenario, **schedule)


@pytest.mark.host
@pytest.mark.parametrize("way", ["thread", "pointer", "pointer to a part"])
def test_a_write_that_the_observer_misses_still_happens_once(way, schedule):
    def scenario(loop):
        w, total = rotation(), torch.zeros(1 << 18)
        with concurrent.futures.ThreadPoolExecutor(1) as pool:

            def body(h):
                if way == "thread":
                    pool.submit(total.add_, 1).result()
                else:
                    (total if way == "pointer" else total[:4]).numpy()[0] += 1
                return torch.sin(h @ w)

            return grads(loop(leaf(4), body, 9).sum(), w), total

    matches(scenario, **schedule)


@pytest.mark.host
@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_a_file_that_is_mapped_read_only_is_not_written_to(tmp_path):
    np.save(tmp_path / "table.npy", np.random.rand(LARGE))

    def scenario(loop):
        w, table = rotation(), torch.from_numpy(np.load(tmp_path / "table.npy", mmap_mode="r"))
        return grads(loop(leaf(4), lambda h: torch.sin(h @ w + table.numpy()[0]), 9).sum(), w)

    matches(scenario)


@pytest.mark.host
@pytest.mark.parametrize("is_read", [True, False])
def test_a_write_through_an_array_from_before_the_loop(is_read, schedule):
    def scenario(loop):
        w, table = rotation(), torch.zeros(LARGE)
        array = table.numpy()

        def body(h):
            array[:4] += 0.1
            return torch.sin(h @ w + (table[:4] if is_read else 0))

        return grads(loop(leaf(4), body, 9).sum(), w), table

    matches(scenario, **schedule)


def test_a_custom_operator_that_writes_to_a_tensor_that_it_was_not_given():
    def scenario(loop):
        w, fetch = rotation(), out_of_sight(torch.zeros(4))
        shifted = torch.library.custom_op(
            "writes::shifted",
            lambda h: h + fetch({}).add_(1),
            mutates_args=(),
            schema="(Tensor h) -> Tensor",
        )
        shifted.register_autograd(lambda _, grad: grad)
        return grads(loop(leaf(4), lambda h: torch.sin(shifted(h @ w)), 9).sum(), w), fetch({})

    matches(scenario)


# Memory.

WIDTH, DEPTH = 256, 36


class Fetching(nn.Module):
    """A layer whose frozen weight is in place only while the layer runs, in either direction."""

    def __init__(self, way, slot):
        super().__init__()
        self.way, self.stored = way, [rotation(WIDTH).detach()]
        self.gain = nn.Parameter(torch.ones(WIDTH))
        self.weight = nn.Parameter(slot if way == "slot" else slot.clone(), requires_grad=False)
        self.release()
        self.register_forward_pre_hook(Fetching.fetch)
        self.register_forward_hook(Fetching.release)
        self.register_full_backward_pre_hook(Fetching.fetch)
        self.register_full_backward_hook(Fetching.release)

    def fetch(self, *_):
        if self.way == "assigned":
            self.weight.data = self.stored[0].clone()
        else:
            self.weight.untyped_storage().resize_(self.stored[0].nbytes)
            self.weight.data.copy_(self.stored[0])

    def release(self, *_):
        if self.way == "assigned":
            self.weight.data = torch.empty(0)
        elif self.way == "resized":
            self.weight.untyped_storage().resize_(0)

    def forward(self, h):
        return h + torch.sin((h * self.gain) @ self.weight)


def outcome_and_peak(scenario, loop):
    torch.manual_seed(0)
    run, found = scenario(loop), []
    return found, tensor_peak_of(lambda: found.append(run()), "cpu")


def assert_saves(scenario, share):
    expected, plain = outcome_and_peak(scenario, plain_loop)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the loop saves")
        actual, peak = outcome_and_peak(scenario, lambda *a: gradient_checkpointing(*a, 6))
    assert_same(actual, expected)
    assert peak < share * plain, f"{peak:.1f} of {plain:.1f} MiB"


@pytest.mark.host
@pytest.mark.parametrize("way", ["slot", "resized", "assigned"])
def test_frozen_weights_that_are_swapped_or_partitioned_are_not_copied(way):
    def scenario(loop):
        slots = [torch.zeros(WIDTH, WIDTH) for _ in range(2)]
        layers, h = [Fetching(way, slots[n % 2]) for n in range(DEPTH)], leaf(96, WIDTH)
        body = lambda s: (s[0] + 1, layers[s[0]](s[1]))
        return lambda: grads(loop((0, h), body, DEPTH)[1].square().mean(), h, layers[3].gain)

    assert_saves(scenario, 0.5)


@pytest.mark.host
@pytest.mark.parametrize("is_read", [True, False])
def test_a_history_that_each_step_adds_a_row_to_is_not_copied_with_each_state(is_read):
    def scenario(loop):
        w, h, history = rotation(64), leaf(128, 64), torch.zeros(120, 64, 64)

        def body(state):
            step, h = state
            history[step] = h.detach()[:64]
            return step + 1, torch.sin(h @ w + (history[step // 2, 0] if is_read else 0)).sin()

        return lambda: grads(loop((0, h), body, 120)[1].sum(), w)

    assert_saves(scenario, 0.9 if is_read else 0.4)


@pytest.mark.host
@pytest.mark.parametrize("use", ["scratch", "small view", "pointer"])
def test_a_large_buffer_of_which_the_steps_need_no_old_values_is_not_copied(use):
    def scenario(loop):
        w, h, flat = rotation(64), leaf(128, 64), torch.zeros(1 << 20)
        counter = flat[:64]

        def body(h):
            if use == "scratch":
                shift = flat[: 1 << 16].copy_(h.detach()[0, 0])[:64]
            else:
                shift = counter.add_(0.1) if use == "small view" else flat.numpy()[0]
            return torch.sin(h @ w + shift).sin()

        return lambda: grads(loop(h, body, 120).sum(), w)

    assert_saves(scenario, 0.3)


@pytest.mark.host
def test_copies_that_outweigh_the_activations_are_warned_of():
    w, table = rotation(), torch.zeros(1 << 17)
    with pytest.warns(UserWarning, match="the loop saves no memory.* updates in place"):
        gradient_checkpointing(leaf(4), lambda h: torch.sin(h @ w + table.add_(1)[:4]), 40, 2)
