"""Two warning signs of a collapse, for any classifier with a linear last layer.

This file depends only on torch, so it can be copied into another project. Logits may be
(N, classes) or, as in a language model, (batch, time, classes). Answers of -100 are ignored.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

IGNORE_INDEX = -100  # as in F.cross_entropy


def to_float64(x: Tensor) -> Tensor:
    """Convert on x's own device, except on MPS, which has no float64."""
    return (x.cpu() if x.is_mps else x).detach().double()


def select_examples(x: Tensor, answers: Tensor | None) -> Tensor:
    """Flatten (..., width) to (N, width), without the rows whose answer is ignored."""
    x = x.detach().flatten(0, -2)
    return x if answers is None else x[answers.flatten() != IGNORE_INDEX]


def gradient_error(
    loss: Callable[[Tensor, Tensor], Tensor], logits: Tensor, answers: Tensor
) -> float:
    """Return the rounding error in the gradient of `loss(logits, answers)` with respect to the
    logits: its relative L2 distance from the gradient of the same function in float64.

    `loss` receives logits (N, classes) and answers (N,), and returns the mean. The result is NaN
    if `loss` casts its input to float32, or the gradient is so small that float64 rounds it too.
    """
    logits = select_examples(logits, answers)
    answers = answers[answers != IGNORE_INDEX]

    def compute_gradient(x: Tensor) -> Tensor:
        with torch.enable_grad():
            x = x.clone().requires_grad_()
            return to_float64(torch.autograd.grad(loss(x, answers.to(x.device)), x)[0])

    rounded = compute_gradient(logits)
    exact = compute_gradient(to_float64(logits))
    if torch.equal(exact, exact.float().double()) or exact.abs().sum() < 1e-13:
        return math.nan
    return (rounded.dist(exact) / exact.norm()).item()


def adam_edge(beta1: float) -> float:
    """Return the `sharpness` above which Adam diverges on a quadratic (Cohen et al. 2022)."""
    return 2 * (1 + beta1) / (1 - beta1)


def sharpness(
    features: Tensor,
    logits: Tensor,
    weight: Tensor,
    optimizer: torch.optim.Optimizer,
    rounds: int = 10,
    answers: Tensor | None = None,
) -> float | None:
    """Return Adam's step size times the curvature of the mean cross-entropy in a last layer.

    The layer's `weight` (classes, d) turned `features` (..., d) into `logits` (..., classes). The
    result is the largest eigenvalue of D^(1/2) H D^(1/2), where H is the Hessian in `weight` alone
    and D holds Adam's step sizes. Compare it with `adam_edge`. More `rounds` can only raise it.
    `answers` (...) is needed only to exclude the positions that are -100. The result is None unless
    `optimizer` is an Adam that has updated `weight`.
    """
    step_sizes = get_step_sizes(weight, optimizer)  # (classes, d)
    if step_sizes is None:
        return None
    root = step_sizes.sqrt()
    h = to_float64(select_examples(features, answers))  # (N, d)
    q = to_float64(select_examples(logits, answers)).softmax(-1)  # (N, classes)

    def apply_hessian(direction: Tensor) -> Tensor:  # logits are linear in `weight`: no autograd
        change = (h @ (root * direction).T).mul_(q)  # (N, classes): q times the logits' change
        change.addcmul_(q, change.sum(1, keepdim=True), value=-1)  # softmax's Hessian, applied
        return root * (change.T @ h) / len(h)

    # Start from the example with the most curvature, which the top eigenvector often follows.
    variance = q * (1 - q)  # (N, classes)
    example = (variance * (h.square() @ step_sizes.T)).sum(1).argmax()
    logit_direction = -q[example]
    logit_direction[q[example].argmax()] += 1
    guess = root * torch.outer(logit_direction, h[example])
    return estimate_top_eigenvalue(apply_hessian, guess, rounds)


def get_step_sizes(weight: Tensor, optimizer: torch.optim.Optimizer) -> Tensor | None:
    """Return lr / (sqrt(v) + eps) for each entry of `weight` as of the latest update."""
    if not isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW):
        return None
    if not (moments := optimizer.state.get(weight)):
        return None
    group = next(g for g in optimizer.param_groups if any(w is weight for w in g["params"]))
    v = to_float64(moments["max_exp_avg_sq" if group["amsgrad"] else "exp_avg_sq"])
    v = v / (1 - float(group["betas"][1]) ** float(moments["step"]))
    return float(group["lr"]) / (v.sqrt() + group["eps"])


def estimate_top_eigenvalue(apply: Callable[[Tensor], Tensor], guess: Tensor, rounds: int) -> float:
    """Bound the top eigenvalue of the symmetric map `apply` from below, by the Lanczos method.
    It uses no random numbers, so the same input always gives the same result."""
    noise = torch.arange(guess.numel(), dtype=guess.dtype, device=guess.device).square().sin()
    noise = noise.view_as(guess) + 0.1  # gives the first vector a component in every direction
    vector = guess / (guess.norm() + 1e-300) + noise / noise.norm()
    basis = []
    images = []
    for _ in range(rounds):
        basis.append((vector / vector.norm()).flatten())
        images.append(apply(basis[-1].view_as(guess)).flatten())
        basis_matrix = torch.stack(basis)
        vector = images[-1]
        for _ in range(2):  # the second orthogonalization removes the first one's rounding error
            vector = vector - (basis_matrix @ vector) @ basis_matrix
        if not vector.norm() > 1e-10 * images[-1].norm():  # the basis spans an invariant subspace
            break
    projected = torch.stack(basis) @ torch.stack(images).T  # (rounds, rounds)
    return torch.linalg.eigvalsh(projected)[-1].item() if projected.isfinite().all() else math.nan
