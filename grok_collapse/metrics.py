"""The log's diagnostic columns: the warning signs, and the norms of weights and updates."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from . import diagnostics, runtime
from .serialization import copy_model

if TYPE_CHECKING:
    from train import Model, Pairs

type LossFunction = Callable[[Tensor, Tensor], Tensor]  # logits and answers -> the mean loss

# The parameter groups of the log, and the parts of the model in each.
GROUPS = {"hidden": ("hidden",), "embed": ("token", "position"), "readout": ("readout",)}


def flatten_tensors(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([x.detach().flatten() for x in tensors]) if tensors else torch.zeros(0)


def flatten_weights(model: Model, group: str) -> Tensor:
    """Copy the weights of one of the GROUPS into a vector."""
    return flatten_tensors(model.weights(*GROUPS[group]))


class Outputs(NamedTuple):
    logits: Tensor  # (N, p)
    answers: Tensor  # (N,)
    features: Tensor | None  # (N, d), the readout's input; None if an edit bypasses the readout


def compute_outputs(model: Model, pairs: Pairs) -> Outputs:
    inputs: list[Tensor] = []
    with model.readout.register_forward_pre_hook(lambda _, args: inputs.append(args[0])):
        logits = model.predict(pairs)
    has_features = len(inputs) == 1 and inputs[0].shape[:-1] == logits.shape[:-1]
    return Outputs(logits, pairs.answers, inputs[0] if has_features else None)


# ------------------------------------------------------------------------------------ warning signs


def is_cross_entropy(loss_function: LossFunction, class_count: int) -> bool:
    """Return whether `loss_function` equals softmax cross-entropy on random logits."""
    with runtime.seed_rng(0):
        logits = 3 * torch.randn(16, class_count)
        answers = torch.randint(class_count, (16,))
        try:
            loss = loss_function(logits, answers)
        except RuntimeError:  # it depends on the batch size or the device
            return False
    return bool(((loss - F.cross_entropy(logits, answers)).abs() < 1e-5).all())


def compute_rounding_errors(loss_function: LossFunction, train: Outputs) -> dict[str, float | None]:
    """Repeat the training loss and its gradient in float64."""
    logits = diagnostics.to_float64(train.logits)
    try:
        loss = loss_function(logits, train.answers.to(logits.device)).item()
        error = diagnostics.gradient_error(loss_function, train.logits, train.answers)
    except RuntimeError:  # a user's loss may not accept float64
        return {"train_loss64": None, "logit_grad_error": None}
    return {"train_loss64": loss, "logit_grad_error": None if math.isnan(error) else error}


def compute_mean_residual_norm(*outputs: Outputs) -> float | None:
    features = [output.features for output in outputs if output.features is not None]
    return torch.cat(features).mean(0).norm().item() if features else None


@torch.no_grad()
def compute_readout_sharpness(
    readout: nn.Module, optimizers: Sequence[Optimizer], train: Outputs, lr_multiplier: float
) -> float | None:
    """Return `diagnostics.sharpness`, or None unless the logits are the output of a linear readout
    that Adam trains. `lr_multiplier` is the schedule's factor, which optimizers do not keep."""
    if train.features is None or not isinstance(readout, nn.Linear):
        return None
    expected = F.linear(train.features[:8], readout.weight, readout.bias)
    actual = train.logits[:8]
    if actual.shape != expected.shape or not expected.dist(actual) <= 1e-3 * expected.norm():
        return None
    for optimizer in optimizers:
        value = diagnostics.sharpness(train.features, train.logits, readout.weight, optimizer)
        if value is not None:
            return value * lr_multiplier
    return None


def compute_embedding_sharpness(
    model: Model,
    parts: Sequence[str],
    optimizers: Sequence[Optimizer],
    train_set: Pairs,
    lr_multiplier: float,
    rounds: int = 8,
) -> float | None:
    """Return the sharpness in the embeddings `parts`, with the Gauss-Newton matrix as the Hessian.
    Each round is a forward and a backward pass in float64, so only a close-up computes it."""
    weights = model.weights(*parts)
    step_sizes = [
        diagnostics.get_step_sizes(w, optimizer) for w in weights for optimizer in optimizers
    ]
    roots = [sizes.sqrt() for sizes in step_sizes if sizes is not None]
    if not weights or len(roots) != len(weights):
        return None
    model = copy_model(model).double().eval().requires_grad_(False)
    parameters = [weight.requires_grad_() for weight in model.weights(*parts)]
    root = flatten_tensors(roots)
    origin = flatten_tensors(parameters)
    logits = model(train_set)
    q = logits.detach().softmax(-1)  # (N, p)
    perturbed = copy_model(model)

    def apply_gauss_newton(direction: Tensor) -> Tensor:
        tangent = root * direction
        epsilon = 1e-6 / tangent.norm()  # a finite difference replaces a forward-mode derivative
        nn.utils.vector_to_parameters(origin + epsilon * tangent, perturbed.weights(*parts))
        change = (perturbed.predict(train_set) - logits.detach()) / epsilon  # (N, p)
        cotangent = q * (change - (q * change).sum(1, keepdim=True)) / len(q)
        gradients = torch.autograd.grad(logits, parameters, cotangent, retain_graph=True)
        return root * flatten_tensors(gradients)

    return diagnostics.estimate_top_eigenvalue(apply_gauss_newton, root, rounds) * lr_multiplier


# -------------------------------------------------------------------------------------------- norms


def compute_grad_norm(weights: Sequence[Tensor]) -> float:
    return math.hypot(*(w.grad.to_dense().norm().item() for w in weights if w.grad is not None))


def compute_update_norms(model: Model, previous: Mapping[Tensor, Tensor]) -> dict[str, float]:
    """Return each group's gradient norm, and the distance of its weights from `previous`."""
    norms = {}
    for group, parts in GROUPS.items():
        weights = model.weights(*parts)
        before = flatten_tensors([previous.get(weight, weight) for weight in weights])
        norms[f"{group}_grad_norm"] = compute_grad_norm(weights)
        norms[f"{group}_step_norm"] = flatten_tensors(weights).dist(before).item()
    return norms


def compute_norm_columns(
    model: Model, update_norms: Mapping[str, float]
) -> dict[str, float | None]:
    columns: dict[str, float | None] = {}
    for group in GROUPS:
        columns[f"{group}_weight_norm"] = flatten_weights(model, group).norm().item()
        for name in (f"{group}_grad_norm", f"{group}_step_norm"):
            columns[name] = update_norms.get(name)  # None before the first update
    return columns
