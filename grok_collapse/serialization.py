"""Models and optimizers as plain data, and deep copies of them."""

import copy
import hashlib
import json
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from types import UnionType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .cli import UsageError
from .schemas import Checkpoint, Hyperparameters, LogRow, OptimizerOptions

if TYPE_CHECKING:
    from train import Model, Pairs

SCALAR_TYPES = int | float | str | None
DATA_TYPES = SCALAR_TYPES | np.generic | Tensor


class CodeMismatchError(UsageError):
    """A checkpoint does not fit the current code."""


# ------------------------------------------------------------------------------------------- values


def hash_tensors(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def hash_examples(*datasets: Pairs) -> str:
    return hash_tensors([*(pairs.tokens, pairs.answers) for pairs in datasets])[:12]


def is_plain_data(value: object, leaf_types: UnionType | Any = DATA_TYPES) -> bool:
    """Return whether `value` is a leaf, or nested dicts and sequences of leaves."""
    if isinstance(value, dict):
        has_plain_keys = all(isinstance(key, int | str) for key in value)
        return has_plain_keys and is_plain_data([*value.values()], leaf_types)
    if isinstance(value, list | tuple | deque):
        return all(is_plain_data(item, leaf_types) for item in value)
    return isinstance(value, leaf_types) and not isinstance(value, nn.Parameter)


def serialize_value(value: Any) -> Any:
    """Return a copy that `weights_only=True` can load: on the CPU, without NumPy or deque types."""
    if isinstance(value, dict):
        return {key: serialize_value(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(serialize_value, value))
    if isinstance(value, deque):
        return {"deque": serialize_value(list(value)), "maxlen": value.maxlen}
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    return value.item() if isinstance(value, np.generic) else value


def serialize_row(row: Mapping[str, object]) -> LogRow:
    """Convert a log row to JSON's types: a tensor or a NumPy value becomes a number or a list."""
    return json.loads(json.dumps(row, default=lambda value: value.tolist()))


def deserialize_value(value: Any, device: torch.device | None = None) -> Any:
    """Invert `serialize_value`, copying tensors to `device`, or else within their own device."""
    if isinstance(value, dict) and value.keys() == {"deque", "maxlen"}:
        return deque(deserialize_value(value["deque"], device), value["maxlen"])
    if isinstance(value, dict):
        return {key: deserialize_value(item, device) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(deserialize_value(item, device) for item in value)
    return value.to(device, copy=True) if isinstance(value, Tensor) else value


# ------------------------------------------------------------------------------------------- models


def copy_buffers(model: nn.Module) -> dict[str, Tensor]:
    return {name: buffer.detach().clone() for name, buffer in model.named_buffers()}


def load_buffers(model: nn.Module, values: Mapping[str, Tensor]) -> None:
    for name, buffer in model.named_buffers():
        if name in values:
            buffer.data.copy_(values[name])  # .data, since a pending backward pass may hold it


def compute_sample_output(model: Model, pairs: Pairs) -> Tensor:
    """Return the logits of a few pairs, by which a checkpoint recognizes its model's code."""
    with torch.autocast(pairs.tokens.device.type, enabled=False):
        return model.predict(pairs[:16]).cpu()


def load_model(model: nn.Module, checkpoint: Checkpoint) -> None:
    try:
        model.load_state_dict(checkpoint["model"])
    except RuntimeError as error:
        detail = str(error).splitlines()[1].strip(" \t.")
        raise CodeMismatchError(f"the stored weights do not fit the model ({detail})") from None
    model.zero_grad()
    for name in checkpoint["history"]["custom"].get("fixed", ()):
        model.get_parameter(name).requires_grad_(False)


def copy_model[M: nn.Module](model: M, memo: dict[int, Any] | None = None) -> M:
    """`copy.deepcopy`, also for stored activations and for attributes set on a parameter."""
    memo = {} if memo is None else memo
    for module in model.modules():
        for value in vars(module).values():
            if isinstance(value, Tensor) and not value.is_leaf:  # deepcopy would raise
                memo[id(value)] = value.detach().clone()
    model_copy = copy.deepcopy(model, memo)
    for weight, weight_copy in zip(model.parameters(), model_copy.parameters(), strict=True):
        vars(weight_copy).update(copy.deepcopy(vars(weight), memo))
    return model_copy


def copy_into_memo(model: nn.Module, optimizers: Sequence[Optimizer], memo: dict[int, Any]) -> None:
    """Put complete copies into deepcopy's `memo`. PyTorch's own copies drop a parameter's gradient
    and hooks, and an optimizer's attributes."""
    model_copy = copy_model(model, memo)
    for weight, weight_copy in zip(model.parameters(), model_copy.parameters(), strict=True):
        if weight.grad is not None:
            weight_copy.grad = weight.grad.detach().clone()
        for hook in (weight._backward_hooks or {}).values():
            weight_copy.register_hook(hook)
        for hook in (weight._post_accumulate_grad_hooks or {}).values():
            weight_copy.register_post_accumulate_grad_hook(hook)
    for optimizer in optimizers:
        optimizer_copy = memo[id(optimizer)] = object.__new__(type(optimizer))
        # A scheduler wraps `step` in a function that would keep stepping the original.
        attributes = {name: value for name, value in vars(optimizer).items() if name != "step"}
        vars(optimizer_copy).update(copy.deepcopy(attributes, memo))


# --------------------------------------------------------------------------------------- optimizers


def get_parameters(optimizer: Optimizer) -> list[Tensor]:
    return [*group["params"] for group in optimizer.param_groups]


def get_class_names(optimizers: Sequence[Optimizer]) -> list[str]:
    return [type(optimizer).__name__ for optimizer in optimizers]


def get_layout(model: nn.Module, optimizers: Sequence[Optimizer]) -> list[object]:
    """Describe which class of optimizer trains which parameters, in which groups."""
    names: dict[Tensor, str] = {weight: name for name, weight in model.named_parameters()}
    groups = [
        [[names.get(weight) for weight in group["params"]] for group in optimizer.param_groups]
        for optimizer in optimizers
    ]
    return [get_class_names(optimizers), groups]


def get_attributes(optimizer: Optimizer) -> dict[str, object]:
    """Return the attributes that `state_dict` omits, except PyTorch's hook tables."""
    return {
        name: value
        for name, value in vars(optimizer).items()
        if name not in ("defaults", "state", "param_groups") and not name.startswith("_optimizer_")
    }


def get_data_attributes(optimizer: Optimizer) -> dict[str, object]:
    return {
        name: value for name, value in get_attributes(optimizer).items() if is_plain_data(value)
    }


def get_hyperparameters(
    optimizers: Sequence[Optimizer], active_only: bool = False
) -> Hyperparameters:
    """Collect the scalar options: "1.0.eps" is in group 0 of optimizer 1, and "1.t" is its
    attribute t. With `active_only`, skip the groups that have no gradient."""
    values: Hyperparameters = {}
    for i, optimizer in enumerate(optimizers):
        values |= {f"{i}.{name}": value for name, value in get_attributes(optimizer).items()}
        for j, group in enumerate(optimizer.param_groups):
            if not active_only or any(weight.grad is not None for weight in group["params"]):
                values |= {f"{i}.{j}.{name}": group[name] for name in group if name != "params"}
    scalar_types = SCALAR_TYPES | np.generic
    return serialize_value({k: v for k, v in values.items() if is_plain_data(v, scalar_types)})


def find_changed_values(old: Hyperparameters, new: Hyperparameters) -> Hyperparameters:
    """Return the entries of `new` whose key has another value in `old`. A tuple equals a list."""
    return {k: v for k, v in new.items() if k in old and json.dumps(old[k]) != json.dumps(v)}


def set_hyperparameters(optimizers: Sequence[Optimizer], values: Hyperparameters) -> None:
    for key, value in values.items():
        match key.split(".", 2):
            case [i, j, name]:
                optimizers[int(i)].param_groups[int(j)][name] = value
            case [i, name]:
                setattr(optimizers[int(i)], name, value)


def serialize_moments(optimizer: Optimizer) -> dict[object, object]:
    return serialize_value(optimizer.state_dict()["state"])


def serialize_options(optimizer: Optimizer) -> OptimizerOptions:
    """Serialize all but the moments. A function in a group comes from the code, and is omitted."""
    state_dict = {key: value for key, value in optimizer.state_dict().items() if key != "state"}
    state_dict["param_groups"] = [
        {key: value for key, value in group.items() if not callable(value)}
        for group in state_dict["param_groups"]
    ]
    return serialize_value({"state_dict": state_dict, "attributes": get_data_attributes(optimizer)})


def load_optimizer(
    optimizer: Optimizer, moments: dict[object, object], options: OptimizerOptions | None
) -> None:
    """Restore one optimizer. An option that the checkpoint lacks keeps its initial value."""
    initial_groups = list(optimizer.param_groups)
    state_dict = options["state_dict"] if options else optimizer.state_dict()
    try:
        with torch.optim.preserve_state_dtype_on_load():  # of counters and float64 sums
            optimizer.load_state_dict(copy.deepcopy(state_dict | {"state": moments}))
    except ValueError as error:
        raise CodeMismatchError(f"the stored optimizer does not fit ({error})") from None
    optimizer.state.update(deserialize_value(optimizer.state))
    for group, initial_group in zip(optimizer.param_groups, initial_groups, strict=True):
        group.update({key: value for key, value in initial_group.items() if key not in group})
    if options:
        device = get_parameters(optimizer)[0].device
        vars(optimizer).update(deserialize_value(options["attributes"], device))


class UnsavedOptimizer(Optimizer):
    """Replaces optimizers that were assigned by hand in a run of format 2, and never stored."""

    def step(self, closure: object = None) -> Any:
        raise UsageError("this checkpoint does not hold its optimizers: it can only be analysed")


def load_optimizers(optimizers: list[Optimizer], checkpoint: Checkpoint) -> None:
    if checkpoint["history"]["custom"].keys() & {"opt", "hooks"}:
        optimizers[:] = [UnsavedOptimizer(get_parameters(optimizers[0]), {})]
        return
    stored_count = len(checkpoint["optimizers"])
    if stored_count != len(optimizers):
        raise CodeMismatchError(f"it has {stored_count} optimizers, expected {len(optimizers)}")
    for optimizer, moments, options in zip(
        optimizers, checkpoint["optimizers"], checkpoint["optimizer_options"], strict=True
    ):
        load_optimizer(optimizer, moments, options)
