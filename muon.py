"""Muon: momentum whose update is orthogonalized, one weight matrix at a time.

The optimizer is Keller Jordan's (github.com/KellerJordan/Muon). This is the form that the paper
trains with: averaged momentum, and an iteration in float32 or better. `torch.optim.Muon`
iterates in bfloat16 and treats tiny gradients differently, so it is no substitute here.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT


def newton_schulz(matrix: Tensor, ns_steps: int = 5) -> Tensor:
    """Approximate U V^T, where U S V^T is the SVD of `matrix`.

    Each iteration applies a s + b s^3 + c s^5 to every singular value s. The coefficients favour
    speed over convergence: after five, all but the tiniest values lie between 0.68 and 1.21. So
    the norm of the result depends on the matrix's shape, and hardly on its entries.
    """
    a = 3.4445
    b = -4.7750
    c = 2.0315
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if is_tall else matrix  # (short, long), which keeps the Gram matrix small
    x = x.to(torch.promote_types(x.dtype, torch.float32))  # a float16 norm can overflow
    # The 1e-7 is part of the experiment: late in a run the gradient's norm is no larger, so x
    # starts with a norm below 1, and its smallest singular values stay small.
    x = x / (x.norm() + 1e-7)
    # A caller's autocast is meant for the model. The meta device has none to disable.
    with nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False):
        for _ in range(ns_steps):
            gram = x @ x.T  # (short, short)
            poly = torch.addmm(gram, gram, gram, beta=b, alpha=c)  # b G + c G G
            x = torch.addmm(x, poly, x, beta=a)  # a X + (b G + c G G) X
    return (x.T if is_tall else x).to(matrix.dtype)


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, orthogonalized, with decoupled weight decay. For real matrices only.

    `orthogonalize=False` is the paper's ablation: it drops the normalization and the iteration
    together, so the step shrinks with the gradient and needs a far larger learning rate.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.03,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        orthogonalize: bool = True,
        ns_steps: int = 5,
    ) -> None:
        if not (lr >= 0 and weight_decay >= 0 and 0 <= momentum < 1):
            raise ValueError(
                "Muon needs lr >= 0, weight_decay >= 0 and 0 <= momentum < 1,"
                f" not {lr=}, {weight_decay=} and {momentum=}"
            )
        defaults = dict(lr=lr, weight_decay=weight_decay, momentum=momentum, ns_steps=ns_steps)
        super().__init__(params, defaults | {"orthogonalize": orthogonalize})
        for weight in [*group["params"] for group in self.param_groups]:
            if weight.ndim != 2 or weight.is_complex():
                actual = f"{weight.dtype} of shape {tuple(weight.shape)}"
                raise ValueError(f"Muon takes only matrices of real numbers, not {actual}")

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            options = self.defaults | group  # an older state_dict may lack an option
            for weight in group["params"]:
                if weight.grad is not None:  # a frozen weight gets neither step nor decay
                    self._update_weight(weight, weight.grad, options)
        return loss

    def _update_weight(self, weight: Tensor, grad: Tensor, options: dict[str, Any]) -> None:
        state = self.state[weight]
        beta = options["momentum"]
        if not state:
            state["momentum"] = torch.zeros_like(weight)
        state["momentum"].lerp_(grad, 1 - beta)  # m = beta m + (1 - beta) g
        update = grad.lerp(state["momentum"], beta)  # Nesterov: (1 - beta) g + beta m
        if options["orthogonalize"]:
            update = newton_schulz(update, options["ns_steps"])
        rows, columns = weight.shape  # at any shape, an entry moves by about lr / sqrt(columns)
        weight.mul_(1 - options["lr"] * options["weight_decay"])
        weight.sub_(update, alpha=float(options["lr"]) * max(1, rows / columns) ** 0.5)
