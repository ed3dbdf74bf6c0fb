"""A saved tensor behaves as it does plainly: its identity, later writes to it, and outer hooks."""

import concurrent.futures
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from checkpointing import CheckpointError, rematerialize
from tests.oracle import grads, kernel_store, leaf, rematerialized_agrees, rotation


def loop(step, *, after=lambda: None, steps=20, size=4):
    """A scenario that applies `step(h, t)` in a region, which must have replayed something."""

    def scenario(within):
        w, h = rotation(size), leaf(size, size)
        with within() as report:
            for t in range(steps):
                h = torch.sin(step(h @ w, t)) + h / 2
        after()
        found = grads(h.sum(), w)
        assert report is None or report.recomputed
        return found

    return scenario


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("kind", [torch.Tensor, Tagged])
def test_a_function_gets_back_the_class_and_attributes_of_a_dropped_input(kind):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h):
            ctx.save_for_backward(None, h)
            return h * h.scale

        @staticmethod
        def backward(ctx, grad):
            nothing, h = ctx.saved_tensors
            assert nothing is None and type(h) is kind
            return grad * h.scale

    def step(h, t):
        h = h.as_subclass(kind)
        h.scale = 1 + t / 10
        return Scale.apply(h).as_subclass(torch.Tensor)

    rematerialized_agrees(loop(step), block_size=9)


def test_data_assigned_to_a_saved_output_does_not_reach_its_own_node():
    def step(h, _):
        h = h.tanh()
        h.data = h.data.clamp(-0.3, 0.3)
        return h + 1

    rematerialized_agrees(loop(step), block_size=9)


@pytest.mark.host
@pytest.mark.parametrize("write", ["data", "assignment", "pointer"])
def test_a_saved_tensor_that_the_program_holds_is_written_to_after_the_region(write):
    held = []

    def step(h, t):
        held.extend([h] * (t == 3))
        return h

    def after():
        if write == "assignment":
            held[-1].data = torch.ones(4, 4)
        elif write == "pointer":
            kernel_store(held[-1], torch.ones(4, 4))
        else:
            held[-1].data.fill_(1)
        held.clear()

    rematerialized_agrees(loop(step, after=after), block_size=9)


def writing_in_backward(write):
    """A Function that copies its input, and whose backward calls `write` with that input."""

    class Writing(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h):
            ctx.save_for_backward(h)
            return h + 0

        @staticmethod
        def backward(ctx, grad):
            write(*ctx.saved_tensors)
            return grad

    return Writing


@pytest.mark.host
@pytest.mark.parametrize("passes", [1, 2])
def test_one_node_writes_to_a_tensor_that_another_has_saved(passes):
    Scribble = writing_in_backward(lambda h: kernel_store(h, h.detach() / 2))

    def scenario(within):
        w, h = rotation(), leaf(4, 4)
        with within() as report:
            for _ in range(20):
                z = h @ w
                h = z.sin() + Scribble.apply(z)
        found = [torch.autograd.grad(h.sum(), w, retain_graph=True) for _ in range(passes)]
        assert report is None or report.recomputed
        return found

    rematerialized_agrees(scenario, block_size=8)


@pytest.mark.parametrize("wrap", [lambda t: t, lambda t: ("tag", t), lambda t: {"opaque": t}])
def test_outer_hooks_are_called_once_for_each_save(wrap):
    def scenario(within):
        w, h, log = rotation(), leaf(4, 4), []

        def pack(tensor):
            log.append(float(tensor.detach().sum()))
            return wrap(tensor.detach().float())

        def unpack(packed):
            log.append(0.0)
            packed = packed["opaque"] if type(packed) is dict else packed
            return (packed[1] if type(packed) is tuple else packed).double()

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack), within() as report:
            for _ in range(20):
                h = torch.sin(h @ w).tanh() + h
        found = grads(h.sum(), w), log
        if report is not None:
            is_opaque = type(wrap(None)) is dict
            assert is_opaque == ("hooks" in str(report)) == (not report.recomputed)
        return found

    rematerialized_agrees(scenario, block_size=20)


def test_inside_pytorchs_own_checkpoint():
    def scenario(within):
        w = rotation()

        def run(h):
            with within():
                for _ in range(9):
                    h = torch.sin(F.dropout(h @ w, 0.1))
            return h

        return grads(checkpoint(run, leaf(4, 4), use_reentrant=False).sum(), w)

    rematerialized_agrees(scenario, block_size=5)


@pytest.mark.host
@pytest.mark.parametrize("size", [4, 200])
@pytest.mark.parametrize("shared", ["from the start", "after it was read"])
def test_numpy_writes_inside_the_region(size, shared):
    def scenario(within):
        is_early = shared == "from the start"
        buffer = torch.from_numpy(np.zeros((size, size))) if is_early else torch.zeros(size, size)

        def step(h, t):
            if t % 7 == 6:
                buffer.numpy()[:] = np.random.rand(size, size)
            return h + buffer

        return loop(step, size=size)(within)

    rematerialized_agrees(scenario, block_size=9)


@pytest.mark.host
def test_a_data_set_that_numpy_shares_is_not_copied():
    w, h, data = rotation(64), leaf(64, 64), torch.from_numpy(np.random.rand(300, 64, 64))
    with torch.profiler.profile(profile_memory=True) as profiler, rematerialize():
        for x in data:
            h = torch.sin(h @ w + x)
    held = sum(event.self_cpu_memory_usage for event in profiler.events())
    assert 0 < held < data.nbytes / 3


@pytest.mark.host
@pytest.mark.parametrize("size", [4, 200])
def test_another_thread_updates_an_input_inside_the_region(size):
    def scenario(within):
        bias = torch.zeros(size, size)

        def step(h, t):
            if t % 7 == 6:
                (thread := threading.Thread(target=bias.add_, args=(0.1,))).start()
                thread.join()
            return h + bias

        return loop(step, size=size)(within)

    rematerialized_agrees(scenario, block_size=9)


@pytest.mark.host
@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_tensor_is_updated_in_place(layout):
    def scenario(within):
        matrix = torch.rand(100, 100).to_sparse(layout=layout)

        def step(h, _):
            matrix.neg_()
            return h + matrix.detach().values().view(100, 100)

        return loop(step, size=100)(within)

    rematerialized_agrees(scenario, block_size=9)


def test_a_buffer_that_is_read_while_it_is_filled_is_not_kept():
    """The stages of a Runge-Kutta step are collected like this."""
    w, h = rotation(), leaf(4, 4)
    with rematerialize(block_size=50) as report:
        for _ in range(20):
            stages = h.new_empty(4, 4, 3)
            for i in range(3):
                stages[..., i] = torch.sin(h @ w)
                h = h + stages[..., : i + 1].mean(-1)
    h.sum().backward()
    assert report.recomputed and not any("foreign" in why for why in report.kept_bytes)


@pytest.mark.host
def test_a_kernel_fills_a_buffer_and_an_operator_then_writes_to_a_part():
    def step(h, _):
        buffer = torch.empty(4, 4)
        kernel_store(buffer, h.detach().cos())
        buffer[0] = 1
        return h + buffer

    rematerialized_agrees(loop(step), block_size=9)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.complex64])
@pytest.mark.parametrize("change", ["reorder", "transpose", "nan"])
def test_verification_sees_what_a_sum_does_not(dtype, change):
    shift, h = torch.rand(1024, 1024).to(dtype), leaf(1).to(dtype)
    with rematerialize(block_size=4):
        total = sum((h + shift).square().abs().sum() for _ in range(4))
    if change == "nan":
        shift.data[5, 5] = float("nan")
    else:
        shift.data.copy_(shift.flip(0) if change == "reorder" else shift.T.clone())
    with pytest.raises(CheckpointError, match="gave another") as refusal:
        total.backward()
    assert "verify" not in str(refusal.value)


@pytest.mark.host
@pytest.mark.parametrize("lowest", [-float("inf"), -1e9, torch.finfo(torch.float32).min])
def test_a_mask_hides_no_change_in_the_other_elements(lowest):
    shift, h = torch.rand(1024, 1024).float(), leaf(1).float()
    mask = torch.ones(1024, 1024).triu(1).bool()
    with rematerialize(block_size=6):
        total = sum((h + shift).masked_fill(mask, lowest).clamp(min=0.5).sum() for _ in range(4))
    shift.data.uniform_()
    with pytest.raises(CheckpointError, match="gave another"):
        total.backward()


@pytest.mark.host
@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("new", [1.0, -1.0])
def test_a_replay_that_changes_a_shape_is_refused(verify, new):
    shift, h = torch.randn(500, 500), leaf(500, 500)
    with rematerialize(block_size=8, verify=verify):
        total = sum(h[shift > 0].sin().sum() for _ in range(9))
    shift.data.fill_(new)
    with pytest.raises(CheckpointError, match="gave another" if verify else "another size"):
        total.backward()


@pytest.mark.host
def test_an_input_that_is_freed_before_backward_is_refused():
    shift, h = torch.randn(500, 500), leaf(1)
    with rematerialize(block_size=6):
        total = sum((h + shift).sin().sum() for _ in range(9))
    shift.untyped_storage().resize_(0)
    with pytest.raises(CheckpointError, match="was freed before backward"):
        total.backward()


@pytest.mark.host
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_dropout_on_a_cpu_is_replayed_from_its_bits(dtype):
    def scenario(within):
        h = start = torch.randn(8, 16, 16, 16).to(dtype, memory_format=torch.channels_last)
        start.requires_grad_()
        with within():
            for _ in range(20):
                h = F.dropout(h, 0.1).cos() + h
        with torch.profiler.profile() as profiler:
            found = grads(h.sum(), start)
        assert not any("bernoulli" in event.name for event in profiler.events())
        return found

    rematerialized_agrees(scenario)


def test_a_node_assigns_data_to_an_input_that_another_has_saved():
    Reassign = writing_in_backward(lambda h: setattr(h, "data", h.data / 2))
    rematerialized_agrees(loop(lambda h, _: h.sin() + Reassign.apply(h)), block_size=9)


def test_a_tensor_is_given_other_data_and_then_updated():
    def scenario(within):
        shift = torch.randn(400, 400)

        def step(h, _):
            h = h + shift
            shift.data = shift.data / 2
            shift.add_(0.1)
            return h

        return loop(step, size=400, steps=6)(within)

    rematerialized_agrees(scenario, block_size=9)


@pytest.mark.host
def test_backward_runs_on_another_thread_while_the_region_records():
    def scenario(within):
        w, found = rotation(64), []
        with concurrent.futures.ThreadPoolExecutor(1) as pool, within():
            for h in torch.randn(8, 64, 64):
                for _ in range(30):
                    h = torch.sin(h @ w)
                found.append(pool.submit(torch.autograd.grad, h.sum(), w))
        return [future.result() for future in found]

    rematerialized_agrees(scenario, block_size=23)
