"""Two mitigations for which train.py has no flag, as entries of train.OPTIMIZERS."""

import torch
from torch.optim import Optimizer

import train
from grok_collapse import diagnostics, metrics

from . import stability_edge


@torch.no_grad()
def orthogonalize_gradients(optimizer: Optimizer, *hook_arguments: object) -> None:
    """Remove each gradient's component along its weight, which only rescales the weight, and
    restore the gradient's norm (Prieto et al. 2025)."""
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if (grad := weight.grad) is not None:
                projection = (weight * grad).sum() / (weight.square().sum() + 1e-30)
                orthogonal = grad - weight * projection
                grad.copy_(orthogonal * (grad.norm() / (orthogonal.norm() + 1e-30)))


def make_orthogonal_optimizers(model: train.Model, config: train.Config) -> list[Optimizer]:
    optimizers = train.make_muon_and_adamw(model, config)
    for optimizer in optimizers:
        optimizer.register_step_pre_hook(orthogonalize_gradients)
    return optimizers


class SharpnessLimitedAdamW(torch.optim.AdamW):
    """AdamW that gives the readout the highest learning rate, up to the configured one, at which
    its sharpness stays below LIMIT_FRACTION of the edge. Its weight decay slows in proportion."""

    INTERVAL = 5  # steps between adjustments; the sharpness takes about 200 to grow

    def __init__(self, model: train.Model, config: train.Config) -> None:
        super().__init__(train.adamw(model, config).param_groups, foreach=False)
        self.model = model
        self.train_set = train.make_data(config)[0]
        self.max_lr = config.readout_lr
        self.update_count = 0

    def adjust_readout_lr(self) -> None:
        group = self.param_groups[-1]
        outputs = metrics.compute_outputs(self.model, self.train_set)
        assert outputs.features is not None
        weight = self.model.readout.weight
        if sharpness := diagnostics.sharpness(outputs.features, outputs.logits, weight, self):
            limit = stability_edge.LIMIT_FRACTION * diagnostics.adam_edge(group["betas"][0])
            group["lr"] = min(self.max_lr, group["lr"] * limit / sharpness)  # they are proportional

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        if self.update_count % self.INTERVAL == 0:
            self.adjust_readout_lr()
        self.update_count += 1
        super().step()


def make_limited_optimizers(model: train.Model, config: train.Config) -> list[Optimizer]:
    muon, _ = train.make_muon_and_adamw(model, config)
    return [muon, SharpnessLimitedAdamW(model, config)]


def register_optimizers() -> None:
    train.OPTIMIZERS["orthogonal"] = make_orthogonal_optimizers
    train.OPTIMIZERS["rate-cut"] = make_limited_optimizers
