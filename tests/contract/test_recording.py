"""`rematerialize` changes nothing that the program can see, and its verification is not fooled."""

import contextlib
import os
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function

import checkpointing
from tests.oracle import grads, kernel_store, rematerialized_agrees, rotation


def start(rows=256):
    """A state of 128 KiB, so that thirty steps are cut into blocks under default options."""
    return rotation(64), torch.randn(rows, 64)


def run(h, w, steps=30):
    for _ in range(steps):
        h = torch.sin(h @ w) + 0.3 * h
    return h


def test_complex_pseudoinverse():
    """A dispatch mode runs with the Conjugate key excluded, which the twin has to undo."""

    def scenario(within):
        a = torch.randn(5, 3, dtype=torch.complex128, requires_grad=True)
        with within():
            loss = (torch.linalg.pinv(a) * torch.randn(3, 5, dtype=a.dtype)).real.sum()
        return grads(loss, a)

    rematerialized_agrees(scenario)


def test_a_replay_that_gives_nan_does_not_verify():
    def scenario(within):
        w, h, bias = (torch.randn(256, 256).float() / 16 for _ in range(3))
        w.requires_grad_()
        with within():
            for _ in range(30):
                h = torch.tanh(h @ w + bias)
        bias.data.fill_(float("nan"))
        return grads(h.sum(), w)

    rematerialized_agrees(scenario)


@contextlib.contextmanager
def atomic_index_add():
    """As on CUDA: the same terms, added in another order at each call."""

    def index_add(x, dim, index, source, alpha=1):
        order = torch.from_numpy(
            np.random.default_rng(random.getrandbits(32)).permutation(len(index))
        )
        return x.clone().index_add_(dim, index[order], source[order], alpha=alpha)

    library = torch.library.Library("aten", "IMPL")
    library.impl("index_add", index_add, "CPU")
    try:
        yield
    finally:
        library._destroy()


@pytest.mark.filterwarnings("ignore:Warning only once")
@pytest.mark.parametrize("nodes", [1023, 2016])
@pytest.mark.host
def test_rounding_noise_before_a_layer_norm_is_not_refused(nodes):
    """The rows of a new LayerNorm's result sum to zero, so a sum is no scale for a tolerance."""

    def gradient(region):
        torch.manual_seed(0)
        ws, h = (
            (torch.randn(12, 64, 64) / 8).float().requires_grad_(),
            torch.randn(nodes, 64).float(),
        )
        source, target = torch.randint(nodes, (2, 8 * nodes))
        with region:
            for w in ws:
                h = F.layer_norm(
                    h + torch.zeros_like(h).index_add(0, target, (h @ w)[source]) / 8, (64,)
                )
        return torch.autograd.grad((h * torch.randn(nodes, 64).float()).sum(), ws)[0]

    with atomic_index_add():
        expected, actual = (
            gradient(contextlib.nullcontext()),
            gradient(checkpointing.rematerialize(block_size=40)),
        )
    assert (actual - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("update", ["optimizer", "activation"])
def test_foreach_update_of_a_saved_tensor_raises_as_it_does_plainly(update):
    """`foreach=True` is the optimisers' default on CUDA. A dispatch mode hides its writes."""

    def scenario(within):
        w, h = start()
        optimizer, w.grad = torch.optim.SGD([w], 0.01, foreach=True), torch.ones_like(w)
        with within():
            h = run(h, w).tanh()
            optimizer.step() if update == "optimizer" else torch._foreach_mul_([h], 0.5)
        with pytest.raises(RuntimeError, match="inplace operation"):
            h.sum().backward()

    rematerialized_agrees(scenario)


@pytest.mark.parametrize("through", ["numpy", "data"])
@pytest.mark.host
def test_next_batch_staged_before_backward_under_bfloat16(through):
    """Sums of pixels and of ReLUs are within 5% for any two batches, so sums would not tell."""

    def scenario(within):
        layers = [nn.Linear(256, 256).float() for _ in range(12)]
        [nn.init.kaiming_normal_(layer.weight) for layer in layers]
        staging, y = np.random.rand(2048, 256).astype("float32"), torch.randn(2048, 256).float()
        h = x = torch.from_numpy(staging) if through == "numpy" else torch.tensor(staging)
        with within(), torch.autocast("cpu", torch.bfloat16):
            for layer in layers:
                h = layer(h).relu()
            loss = (h.float() * y).sum()
        if through == "numpy":
            staging[:] = np.random.rand(2048, 256)
        else:
            x.data.uniform_()
        return grads(loss, layers[0].weight)

    # The Python recorder computes the batch's cast again, from the new batch.
    is_refused = through == "data" and os.environ.get("CHECKPOINTING_RECORDER") == "python"
    refusal = pytest.raises(checkpointing.CheckpointError, match="another result of _to_copy")
    with refusal if is_refused else contextlib.nullcontext():
        rematerialized_agrees(scenario)


def test_custom_function_gets_back_the_parameter_that_it_saved():
    """Fused gradient accumulation, as in Megatron, looks for `weight.main_grad`."""

    class Linear(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return x @ w

        @staticmethod
        def backward(ctx, grad):
            x, w = ctx.saved_tensors
            if not hasattr(w, "main_grad"):
                return grad @ w.t(), x.t() @ grad
            w.main_grad += x.t() @ grad
            return grad @ w.t(), None

    def scenario(within):
        w = nn.Parameter(rotation().detach())
        w.main_grad = torch.zeros(4, 4)
        with within():
            loss = Linear.apply(torch.randn(2, 4), w).sin().sum()
        return w.main_grad, grads(loss, w)

    rematerialized_agrees(scenario)


def test_data_assigned_to_a_saved_activation():
    def scenario(within):
        w, h = start()
        with within():
            for _ in range(30):
                z = h @ w
                h = torch.sin(z)
                z.data = z.data.clamp(-0.5, 0.5)
        return grads(h.sum(), w)

    rematerialized_agrees(scenario)


def test_saved_tensor_hooks_around_the_region_still_apply():
    """Activation compression."""

    def scenario(within):
        w, h = start()
        hooks = lambda t: t.detach().bfloat16(), lambda t: t.double()
        with torch.autograd.graph.saved_tensors_hooks(*hooks), within():
            h = run(h, w)
        return grads(h.sum(), w)

    rematerialized_agrees(scenario)


def test_torch_empty_whose_padding_is_never_written_or_read():
    """The overlapping writes add up to the size of the buffer, but do not fill it."""

    def scenario(within):
        w, h = start()
        with within():
            for t in range(30):
                torch.full((256, 70), float(t))  # What the allocator hands out next.
                padded = torch.empty(256, 70)
                padded[:, :64] = h
                padded[:, :8] = 0
                h = torch.sin(padded[:, :64] @ w)
        return grads(h.sum(), w)

    rematerialized_agrees(scenario)


class LossThatReusesItsLogits(Function):
    """Cross entropy whose kernel leaves the gradient in the memory of the logits."""

    @staticmethod
    def forward(ctx, logits, labels):
        loss = torch.zeros(())
        kernel_store(loss, F.cross_entropy(logits, labels))
        slope = logits.softmax(1) - F.one_hot(labels, logits.shape[1])
        kernel_store(logits, slope / len(labels))
        ctx.save_for_backward(logits.detach())
        return loss

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0], None


@pytest.mark.host
@pytest.mark.parametrize("block_size", [None, 5])
def test_loss_kernel_that_overwrites_its_logits(block_size):
    def scenario(within):
        (w, h), head, total = start(), torch.randn(64, 512).requires_grad_(), 0
        with within():
            for labels in torch.randint(512, (12, 256)):
                h = torch.tanh(h @ w)
                total = total + LossThatReusesItsLogits.apply(h @ head, labels)
        return grads(total, w, head)

    rematerialized_agrees(scenario, block_size=block_size)


@pytest.mark.host
def test_grouped_mm_with_unused_padding_rows():
    def scenario(within):
        up, down = (torch.randn(4, 64, 64).float().div(8).requires_grad_() for _ in range(2))
        h, ends = torch.randn(256, 64).float(), torch.tensor([64, 100, 200, 256]).int()
        with within():
            for _ in range(10):
                rows = F.silu(torch._grouped_mm(F.pad(h, (0, 0, 0, 64)), up, ends))
                h = h + torch._grouped_mm(rows, down, ends)[:256]
        return grads(h.square().mean(), up, down)

    rematerialized_agrees(scenario, block_size=5)
