"""A custom optimizer: Lion (Chen et al. 2023) instead of Muon. It takes train.py's flags."""

import sys
from collections.abc import Iterable

import torch

sys.path.insert(0, ".")  # finds the package when run from the repository root
from grok_collapse import command_line, train


class Lion(torch.optim.Optimizer):
    """As with Muon, the update's size is independent of the gradient's: each weight moves by lr."""

    def __init__(self, params: Iterable[torch.Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:  # a frozen weight has no gradient
                    momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                    weight *= 1 - group["lr"] * group["weight_decay"]
                    weight -= group["lr"] * momentum.lerp(weight.grad, 0.1).sign()
                    momentum.lerp_(weight.grad, 0.01)


train.OPTIMIZERS["lion"] = lambda model, config: [
    Lion(model.matrices(), config.lr, config.wd),
    train.adamw(model, config),  # for the embeddings and the readout
]

if __name__ == "__main__":
    default_flags = "--preset small --opt lion --lr 1e-3 --wd 3"
    sys.argv[1:1] = default_flags.split()  # later flags override these
    command_line(train)
