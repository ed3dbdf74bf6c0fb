"""What `rematerialize` holds, what it frees, and what it refuses."""

import contextlib
import re
import weakref

import pytest
import torch

from checkpointing import CheckpointError, rematerialize
from tests.fixtures import no_cycle_collector
from tests.oracle import assert_same, leaf, rotation, seeded
from tests.tape.stacks import assert_matches

__all__ = ["no_cycle_collector"]

STATE = 64 * 64 * 8  # This is the size of each activation.


class Job:
    """A loop that counts the activations that are alive, in both passes."""

    def __init__(self):
        torch.manual_seed(0)
        self.w, self.start = rotation(64), leaf(64, 64)
        self.alive, self.most, self.steps = weakref.WeakSet(), 0, 0

    def run(self, steps):
        alive, job, h = self.alive, weakref.ref(self), self.start

        class Sine(torch.autograd.Function):
            @staticmethod
            def forward(ctx, h):
                ctx.save_for_backward(look(h))
                return h.sin()

            @staticmethod
            def backward(ctx, grad):
                return grad * look(ctx.saved_tensors[0]).cos()

        def look(tensor):
            alive.add(tensor.untyped_storage())
            job().most = max(job().most, len(alive))
            return tensor

        for _ in range(steps):
            h, self.steps = h + 0.1 * Sine.apply(h @ self.w), self.steps + 1
        return h.sum()

    def gradient(self, steps, **options):
        with rematerialize(**options) if options else contextlib.nullcontext() as self.report:
            loss = self.run(steps)
        return torch.autograd.grad(loss, self.w)


@pytest.mark.parametrize("steps", [100, 1500])
@pytest.mark.parametrize("offload", [None, "disk"])
def test_a_budget_holds_at_any_length(steps, offload):
    job = Job()
    assert_same(
        job.gradient(steps, memory_budget=24 * STATE, offload=offload), Job().gradient(steps)
    )
    assert job.most <= 24 and job.report.held_bytes <= 24 * STATE
    assert job.report.saved_bytes >= 2 * (steps - 1) * STATE
    assert 0 < job.report.recomputed < 6 * job.report.operators


def test_an_ample_budget_recomputes_nothing():
    job = Job()
    job.gradient(100, memory_budget=220 * STATE)
    assert job.report.recomputed == 0 and job.report.operators >= 400


def test_by_default_memory_grows_as_the_root_of_the_work():
    held = []
    for steps in (500, 2000):
        (job := Job()).gradient(steps, verify=True)
        held.append(job.report.held_bytes)
        assert job.report.recomputed <= job.report.operators
    assert held[1] < 3 * held[0] and held[1] < job.report.saved_bytes / 10


@pytest.mark.parametrize("end", ["backward", "dropped", "error"])
@pytest.mark.parametrize("options", [{"block_size": 9}, {"memory_budget": "3 MB"}], ids=str)
def test_nothing_is_left_behind(end, options, tmp_path):
    w, alive = rotation(128), weakref.WeakSet()

    def run():
        h = leaf(128, 128)
        with rematerialize(offload=tmp_path, **options):
            for _ in range(40):
                alive.add((h := torch.sin(h @ w)).untyped_storage())
            assert list(tmp_path.glob("*/*"))
            if end == "error":
                raise KeyboardInterrupt
        if end == "backward":
            h.sum().backward()

    with contextlib.suppress(KeyboardInterrupt):
        run()
    assert not alive and not list(tmp_path.iterdir())
    assert not torch._C._len_torch_dispatch_stack()
    assert torch._C._autograd._top_saved_tensors_default_hooks(True) is None
    assert torch.autograd.is_multithreading_enabled()


def test_a_training_loop_inside_keeps_no_earlier_batch():
    w, batches = rotation(64), weakref.WeakSet()
    optimizer = torch.optim.Adam([w])
    with rematerialize(memory_budget=20 * STATE):
        for _ in range(20):
            batches.add((h := torch.randn(64, 64)).untyped_storage())
            for _ in range(30):
                h = torch.sin(h @ w)
            h.sum().backward()
            optimizer.step()
            assert len(batches) <= 1


def test_a_preallocated_output_is_not_copied_for_each_block():
    w, h, out = rotation(64), leaf(64, 64), torch.zeros(200, 64, 64)
    with rematerialize(block_size=40) as report:
        for t in range(200):
            out[t] = h = torch.sin(h @ w)
    out.sum().backward()
    assert report.held_bytes < out.nbytes / 2


def test_a_large_input_that_changes_before_backward_is_refused():
    for change, words in ((lambda t: t, "updated in place"), (lambda t: t.data, "another result")):
        h, bias = leaf(400, 400), torch.randn(400, 400)
        with rematerialize(block_size=4):
            for _ in range(9):
                h = torch.sin(h + bias)
        change(bias).add_(1)
        with pytest.raises(CheckpointError, match=words):
            h.sum().backward()


def test_a_saved_tensor_that_is_updated_in_place_raises_as_it_does_plainly():
    with rematerialize(block_size=1):
        h = leaf(4).exp().add_(1).sin().cos()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        h.sum().backward()


@pytest.mark.host
def test_what_is_kept_is_reported_and_warned_of():
    matrix, h = torch.eye(256).to_sparse(), leaf(256, 256)
    with pytest.warns(UserWarning, match="saves little memory.*sparse"), rematerialize() as report:
        for _ in range(20):
            h = torch.sparse.mm(matrix, h).sin()
    assert max(report.kept_bytes.values()) >= 20 * h.nbytes
    assert re.search(r"kept: sparse.* 10\.\d MiB", str(report))


@pytest.mark.parametrize(
    "options", [{"block_size": -1}, {"memory_budget": "lots"}, {"offload": "gpu"}, {"verify": 1}]
)
def test_a_bad_option_is_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        rematerialize(**options)


def test_under_torch_func_grad_it_is_refused():
    with pytest.raises(CheckpointError, match="around the transform"):
        torch.func.grad(rematerialize()(torch.sum))(torch.ones(2))


@pytest.mark.parametrize("through", [torch.detach, lambda t: t.data])
def test_an_input_that_only_changes_saved_indices(through):
    w, target, h = leaf(400, 400), torch.randn(400, 400), 0
    with rematerialize(block_size=3):
        for _ in range(9):
            h = h + (w + target.detach()).max(1).values
    through(target).normal_()
    with pytest.raises(CheckpointError):
        h.sum().backward()


def test_tensors_made_without_grad_are_recomputed_too():
    w, h = leaf(64, 64), 0
    with rematerialize(block_size=30) as report:
        for _ in range(200):
            with torch.no_grad():
                noise = torch.randn(64, 64)
            h = h + w * noise
    h.sum().backward()
    assert report.saved_bytes == 200 * STATE and report.held_bytes < 32 * STATE


@pytest.mark.parametrize("saves_the_stack", [False, True])
def test_results_that_are_collected_and_stacked_cost_no_more_replays(saves_the_stack):
    w, outputs = rotation(64), [leaf(64, 64)]
    warns = pytest.warns(UserWarning, match="cannot meet .* the program holds")
    with warns, rematerialize(memory_budget=32 * STATE) as report:
        for _ in range(400):
            outputs.append(torch.sin(outputs[-1] @ w))
        stacked = torch.stack(outputs).square() if saves_the_stack else torch.stack(outputs)
    stacked.sum().backward()
    assert report.recomputed < 4 * report.operators


def test_the_program_goes_on_with_a_stored_state_in_place():
    def scenario(within):
        w, u = rotation(128), leaf(128, 128) * 1
        for _ in range(2):
            with within():
                for _ in range(5):
                    u.add_(torch.sin(u.clone() @ w))
                    total = u.cumsum(0).sin().sum()
        u.relu_()
        return torch.autograd.grad(total, w)

    expected = seeded(scenario, contextlib.nullcontext)
    assert_same(seeded(scenario, lambda: rematerialize(block_size=1)), expected)


def test_a_vectorised_jacobian_through_dropout():
    def scenario(block_size):
        @rematerialize(block_size=block_size)
        def run(h):
            for _ in range(6):
                h = torch.dropout(h, 0.2, True).cos()
            return h

        return torch.autograd.functional.jacobian(run, leaf(4), vectorize=True)

    assert_same(seeded(scenario, 3), seeded(scenario, 0))


@pytest.mark.host
@pytest.mark.parametrize("reach", [None, 16])
def test_results_that_are_joined_again_and_again_are_stored_once(reach):
    """Each layer reads all the earlier results, as in a DenseNet, or the latest of them."""

    def layer(maps, weight):
        joined = torch.stack(maps[-reach:] if reach else maps)
        return [*maps, maps[-1] + torch.sin(joined.square().mean(0) @ weight)]

    report = assert_matches(layer, share=0.4, wrap=lambda h: [h], unwrap=lambda maps: maps[-1])
    assert "stacks of results" not in str(report)
