"""Libraries as their tutorials use them give the same gradients in less memory."""

import contextlib
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from checkpointing import rematerialize
from tests.oracle import assert_same, seeded

from .models import Cell, sequence

ecosystem = pytest.mark.ecosystem
peak_mib = runpy.run_path(Path(__file__).parents[2] / "examples" / "_common.py")["peak_mib"]


def assert_saves(make, share=1 / 3):
    """`make()` returns a loss function and its weights. The peaks are the allocator's own."""

    def scenario(within):
        loss, weights = make()

        def run():
            with within():
                value = loss()
            found.extend(torch.autograd.grad(value, weights, allow_unused=True))

        found = []
        peaks.append(peak_mib(run, torch.device("cpu")))
        return found, torch.rand(2)

    peaks = []
    assert_same(seeded(scenario, rematerialize), seeded(scenario, contextlib.nullcontext))
    assert peaks[0] < share * peaks[1]


@ecosystem
def test_snntorch_with_hidden_state():
    import snntorch
    from snntorch import utils

    torch.set_default_dtype(torch.float32)  # Its spikes are always in single precision.

    def make():
        neuron = lambda **options: snntorch.Leaky(beta=0.9, init_hidden=True, **options)
        net = nn.Sequential(nn.Linear(32, 256), neuron(), nn.Linear(256, 4), neuron(output=True))
        rates = torch.rand(64, 32)

        def loss():
            utils.reset(net)
            voltages = [net(torch.bernoulli(rates))[1] for _ in range(200)]
            return torch.stack(voltages).square().mean()

        return loss, list(net.parameters())

    assert_saves(make)


@ecosystem
def test_a_diffusers_multistep_scheduler():
    from diffusers import DPMSolverMultistepScheduler, UNet2DModel

    def make():
        blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
        unet = UNet2DModel(
            16, block_out_channels=(8, 16), layers_per_block=1, norm_num_groups=4, **blocks
        )

        def loss():
            scheduler, x = DPMSolverMultistepScheduler(), torch.randn(2, 3, 16, 16)
            scheduler.set_timesteps(20)
            for t in scheduler.timesteps:
                x = scheduler.step(unet(x, t).sample, t, x).prev_sample
            return x.square().mean()

        return loss, list(unet.parameters())

    assert_saves(make)


@ecosystem
def test_torchopts_meta_adam():
    import torchopt

    def make():
        net = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1))
        data, target = nn.Parameter(torch.randn(256, 16)), torch.randn(256, 1)
        weights = [data, *net.parameters()]

        def loss():
            optimizer = torchopt.MetaAdam(net, lr=0.01, eps_root=1e-8)
            for _ in range(100):
                optimizer.step(F.mse_loss(net(data), target))
            return net(data.flip(1)).square().mean()

        return loss, weights

    assert_saves(make)


@ecosystem
def test_torchdiffeqs_odeint():
    from torchdiffeq import odeint

    def make():
        field = nn.Sequential(nn.Linear(4, 256), nn.Tanh(), nn.Linear(256, 4))
        start, times = torch.randn(128, 4), torch.linspace(0, 10, 5)
        return lambda: odeint(lambda _, y: field(y), start, times).square().mean(), [
            *field.parameters()
        ]

    assert_saves(make)


@ecosystem
def test_a_transformers_model():
    from transformers import LlamaConfig, LlamaForCausalLM

    def make():
        sizes = {"hidden_size": 32, "intermediate_size": 96, "num_attention_heads": 2}
        model = LlamaForCausalLM(LlamaConfig(vocab_size=64, num_hidden_layers=32, **sizes))
        tokens = torch.randint(64, (8, 128))
        return lambda: model(tokens, labels=tokens, use_cache=False).loss, [*model.parameters()]

    assert_saves(make)


@ecosystem
def test_lightning(tmp_path):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self, block_size):
            super().__init__()
            self.cell, self.block_size = Cell(0.2).float(), block_size

        def training_step(self, xs):
            with rematerialize(block_size=self.block_size):
                h = torch.zeros_like(xs[0])
                for x in xs:
                    h = self.cell(h, x)
                return h.float().square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def scenario(block_size):
        model, quiet = Model(block_size), {"logger": False, "enable_checkpointing": False}
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=2,
            precision="bf16-mixed",
            default_root_dir=tmp_path,
            **quiet,
        )
        trainer.fit(model, [sequence().float() for _ in range(3)])
        return model.state_dict()

    assert_same(seeded(scenario, 5), seeded(scenario, 0))


def test_grad_scaler():
    def scenario(block_size):
        cell, scaler = Cell(0.2).float(), torch.amp.GradScaler("cpu", init_scale=2.0**18)
        optimizer = torch.optim.SGD(cell.parameters(), 0.01)
        for _ in range(6):
            optimizer.zero_grad()
            with rematerialize(block_size=block_size), torch.autocast("cpu", torch.float16):
                h = torch.zeros(2, 4).float()
                for x in sequence().float():
                    h = cell(h, x)
            scaler.scale(h.float().square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() < 2.0**18
        return cell.state_dict(), scaler.get_scale()

    assert_same(seeded(scenario, 5), seeded(scenario, 0))
