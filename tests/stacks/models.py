"""The model that the training stacks are given, and the loops to build it with."""

import functools

import torch
from torch import nn

import checkpointing

WIDTH = 4

blocked_scan = functools.partial(checkpointing.scan, block_size=3)


class Cell(nn.Module):
    """Nearly a rotation, so that early steps still matter to the gradient."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.mix, self.dropout = nn.Linear(WIDTH, WIDTH), nn.Dropout(dropout)
        nn.init.orthogonal_(self.mix.weight)

    def forward(self, h, x):
        return self.mix(h) + 0.3 * self.dropout(torch.tanh(h + x))


class Recurrent(nn.Module):
    """Has weights before its loop, in it, and both in and after it."""

    def __init__(self, scan, dropout=0.2):
        super().__init__()
        self.scan = scan
        self.embed, self.cell = nn.Linear(WIDTH, WIDTH), Cell(dropout)
        self.head = nn.Linear(WIDTH, WIDTH)

    def step(self, h, x):
        h = self.cell(h, x)
        return h, self.head(h)

    def forward(self, xs):
        xs = self.embed(xs)
        h, ys = self.scan(self.step, torch.zeros_like(xs[0]), xs)
        return ys.square().mean() + self.head(h).sin().mean()


def sequence(steps=8):
    return torch.randn(steps, 2, WIDTH)


def gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters()}
