"""Whatever ends a pass early, the caller's own state is as the plain code would leave it."""

import itertools
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from checkpointing import CheckpointError, checkpoint, gradient_checkpointing
from tests.oracle import assert_same, grads, leaf, matches

WAYS = {
    "loop": lambda body, h: gradient_checkpointing(h, body, 1),
    "region": lambda body, h: checkpoint(body)(h),
}


def test_what_the_body_did_before_it_raised_stands():
    def scenario(loop):
        def body(state):
            if state[0] == 7:
                raise FloatingPointError
            return state[0] + 1, F.dropout(norm(state[1]))

        norm = nn.BatchNorm1d(4)
        with pytest.raises(FloatingPointError):
            loop((0, leaf(3, 4)), body, 20)
        return torch.rand(1), norm.state_dict()

    matches(scenario)


def test_a_loop_that_is_refused_leaves_no_trace():
    norm, h = nn.BatchNorm1d(4), leaf(3000, 4)
    before = torch.get_rng_state()
    with pytest.raises(CheckpointError, match="too small"):
        gradient_checkpointing(h, lambda h: F.dropout(norm(h)), 20, memory_budget=1000)
    assert torch.equal(torch.get_rng_state(), before) and norm.num_batches_tracked == 0


class Interrupting:
    """Raises at the `at`th line that runs while the caller's state is being put back."""

    def __init__(self, at):
        self.left = at

    def __call__(self, frame, event, _):
        callers = itertools.takewhile(bool, itertools.accumulate(range(3), _caller, initial=frame))
        is_restoring = any(f.f_code.co_name in ("restore", "end_backward") for f in callers)
        return self.line if is_restoring and "_restore" in frame.f_code.co_filename else None

    def line(self, frame, event, _):
        self.left -= event == "line"
        if self.left == 0:
            raise KeyboardInterrupt
        return self.line


def _caller(frame, _):
    return frame and frame.f_back


@pytest.mark.host
@pytest.mark.parametrize("way", WAYS)
def test_an_interrupt_while_the_state_is_put_back(way):
    for at in itertools.count(1, 2):
        norm, unnamed, gain = nn.BatchNorm1d(4), [[torch.zeros(4)]] * 300, 1.0
        body = lambda h: (F.dropout(norm(h)) * gain + unnamed[0][0].add_(1)).sin()
        loss = WAYS[way](body, leaf(3, 4)).sum()
        gain, _ = 2.0, norm.eval()
        world = lambda: (norm.state_dict(), norm.training, unnamed[0], gain, torch.get_rng_state())
        before = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, world())
        sys.settrace(Interrupting(at))
        try:
            loss.backward()
            break
        except KeyboardInterrupt:
            assert_same(world(), before, tolerance=0)
        finally:
            sys.settrace(None)
    assert at > 50


@pytest.mark.host
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("later", ["legacy", "new"])
def test_the_legacy_tf32_flags(way, later):
    backends, seen = torch.backends, []

    def body(h):
        flags = backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32
        seen.append((*flags, torch.get_float32_matmul_precision()))
        return h.sin().sin()

    try:
        backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32 = True, False
        loss = WAYS[way](body, leaf(4)).sum()
        backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32 = False, True
        if later == "new":
            backends.cuda.matmul.fp32_precision = "tf32"
        grads(loss)
        assert seen == [(True, False, "high")] * 2
        assert backends.cuda.matmul.fp32_precision == ("tf32" if later == "new" else "ieee")
        backends.cuda.matmul.fp32_precision = "ieee"
        assert (backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32) == (False, True)
    finally:
        backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32 = False, True
        backends.cuda.matmul.fp32_precision = "none"
