"""What the tests of compiled steps share."""

import torch

from tests.oracle import grads, leaf, rotation, scan_matches


def compiled_matches(scenario, tolerance=1e-9):
    scan_matches(scenario, tolerance, compile=True, block_size=5)


def through(extra, scan):
    w, h, xs = rotation(), leaf(3, 4), torch.randn(14, 3, 4)
    out, _ = scan(lambda h, x: (h := 0.7 * h @ w + 0.3 * extra(h, x).sin(), h), h, xs)
    return grads(out.square().sum(), w, h), torch.rand(2)
