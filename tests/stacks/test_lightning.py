"""A Lightning module whose training step holds a loop."""

import pytest
import torch

from ..oracle import scan_matches
from .models import Recurrent, sequence

pytestmark = pytest.mark.ecosystem


@pytest.mark.parametrize(("precision", "tolerance"), [("64-true", 1e-9), ("bf16-mixed", 1e-2)])
def test_a_lightning_module_trains_to_the_same_weights(precision, tolerance, tmp_path):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, scan):
            super().__init__()
            self.scan, self.parts = scan, Recurrent(None)

        def step(self, h, x):
            """A method, so the body can reach the trainer and all that it holds."""
            return self.parts.step(h, self.parts.embed(x))

        def training_step(self, xs):
            loss = self.scan(self.step, torch.zeros_like(xs[0]), xs)[1].square().mean()
            self.log("train", loss, on_step=False, on_epoch=True, batch_size=1)
            return loss

        def validation_step(self, xs):
            self.log("valid", self.scan(self.step, xs[0], xs)[0].square().mean(), batch_size=1)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)

    def scenario(scan):
        module = Module(scan)
        batches = torch.utils.data.DataLoader([sequence() for _ in range(4)], None, shuffle=True)
        trainer = lightning.Trainer(
            accelerator="cpu",
            precision=precision,
            max_epochs=2,
            accumulate_grad_batches=2,
            gradient_clip_val=1.0,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            default_root_dir=tmp_path,
        )
        before = [weight.detach().clone() for weight in module.parameters()]
        trainer.fit(module, batches, batches)
        assert trainer.global_step == 4
        moves = [(now - then).norm() for now, then in zip(module.parameters(), before)]
        return moves, module.state_dict() if precision == "64-true" else {}, trainer.logged_metrics

    if precision != "64-true":
        torch.set_default_dtype(torch.float32)
    scan_matches(scenario, tolerance, block_size=3)
