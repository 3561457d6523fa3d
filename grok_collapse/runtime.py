"""What depends on the machine: fast CPU kernels, random state, threads, devices and memory."""

import functools
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import cli
from .cli import UsageError
from .schemas import Environment

if TYPE_CHECKING:
    from train import Config

DEFAULT_THREAD_COUNT = torch.get_num_threads()
MIN_MULTITHREADED_SIZE = 2**20  # of p^2 x width x depth; the paper's model has 1.6 million
MEMORY_LIMIT = 6e9  # bytes

# -------------------------------------------------------------------------------------- CPU kernels


@functools.cache
def get_cpu_name() -> str:
    return str(torch.cpu.get_capabilities()["cpu_name"])


@functools.cache
def should_use_onednn() -> bool:
    """PyTorch's default library, MKL, runs at half speed on an AMD with AVX-512. The choice depends
    on the CPU model and never on a timing, or one command could give two trajectories."""
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return "AMD" in get_cpu_name() and has_avx512 and torch.backends.mkldnn.is_available()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`. Where oneDNN is faster, a large product reaches it as a 1 x 1 convolution."""
    is_large = x.numel() * len(weight) >= 2**22  # below this, oneDNN's overhead exceeds its gain
    if not (is_large and x.is_cpu and x.dtype == torch.float32 and should_use_onednn()):
        return F.linear(x, weight, bias)
    image = x.reshape(1, 1, -1, x.shape[-1]).permute(0, 3, 1, 2)  # (1, in, 1, rows), a view
    # Dilation does not affect a 1 x 1 kernel, but without it a single thread would use MKL.
    output = F.conv2d(image, weight.view(*weight.shape, 1, 1), bias, dilation=2)
    return output.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


def argmax(x: Tensor) -> Tensor:
    """`x.argmax(-1)`. On the CPU, NumPy's is several times faster."""
    if x.is_cpu and x.dtype in (torch.float32, torch.float64):
        return torch.as_tensor(x.detach().numpy().argmax(-1))
    return x.argmax(-1)


def retain_freed_memory() -> None:
    """Free one large block. That raises glibc's mmap threshold, so it reuses the smaller blocks
    and saves thousands of page faults in every step. Other allocators are unaffected."""
    torch.empty(30 * 2**20, dtype=torch.uint8)


# --------------------------------------------------------------------------------- temporary modes


@contextmanager
def seed_rng(seed: int, device: torch.device | str = "cpu") -> Iterator[None]:
    """Seed the generators of the CPU and of `device` only, and restore their states on exit."""
    device_type = torch.device(device).type
    cpu_state = torch.get_rng_state()
    torch.default_generator.manual_seed(seed)
    accelerator = None
    if device_type not in ("cpu", "meta"):
        accelerator = torch.get_device_module(device_type)
        accelerator_state = accelerator.get_rng_state()
        accelerator.manual_seed(seed)
    try:
        yield
    finally:
        torch.set_rng_state(cpu_state)
        if accelerator:
            accelerator.set_rng_state(accelerator_state)


@contextmanager
def use_eval_mode(model: nn.Module) -> Iterator[None]:
    """Put `model` in eval mode with a fixed seed, so that a measurement cannot affect training."""
    modes = {module: module.training for module in model.modules()}
    with seed_rng(0, next(model.parameters()).device):
        try:
            model.eval()
            yield
        finally:
            for module, is_training in modes.items():
                module.training = is_training


# ------------------------------------------------------------------------------ threads and devices


def set_thread_count(requested: int | None, config: Config | None = None) -> None:
    """Use the requested count, or else one thread for a small model and every core for a large one.
    The count changes the rounding, so it never depends on the machine's load."""
    if requested:
        torch.set_num_threads(requested)
    elif not os.environ.keys() & {"OMP_NUM_THREADS", "MKL_NUM_THREADS"}:
        is_small = config and config.p**2 * config.d_model * config.depth < MIN_MULTITHREADED_SIZE
        torch.set_num_threads(1 if is_small else min(DEFAULT_THREAD_COUNT, cli.get_core_count()))


def flush_subnormals() -> None:
    """Intel's CPUs are slow on numbers below 1e-38, which are too small to move a weight. Call this
    before any computation: only the threads that start later inherit the setting."""
    if "intel" in get_cpu_name().lower():
        torch.set_flush_denormal(True)


def validate_device(device: str) -> None:
    if not torch.get_device_module(device).is_available():
        raise UsageError(f"--device {device} is not available on this machine")


def get_environment(device: str = "cpu") -> Environment:
    return {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": get_cpu_name(),
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "matmul": "onednn" if device == "cpu" and should_use_onednn() else "torch",
        "subnormals": "flushed" if sys.float_info.min / 2 == 0 else "kept",
        "device": torch.cuda.get_device_name() if device == "cuda" else device,
    }


def find_environment_difference(stored: Environment, device: str = "cpu") -> str | None:
    """Describe the first entry of `stored` that this process does not share, or return None."""
    for key, value in get_environment(device).items():
        if stored.get(key, value) != value:
            return f"{key} was {stored.get(key)}, and is now {value}"
    return None


# -------------------------------------------------------------------------------- the memory limit

# Each coefficient is a number of bytes, rounded up from a measurement in which its term dominated.


def get_precision_factor(config: Config) -> int:
    return 2 if config.dtype == "float64" else 1


def estimate_base_bytes(config: Config) -> float:
    """Count the libraries, the weights with their gradients and moments, and copies of those."""
    weight_count = 12 * config.d_model**2 * config.depth + 2 * config.p * config.d_model
    return 0.9e9 + 80 * weight_count * get_precision_factor(config)


def estimate_training_bytes(config: Config) -> float:
    train_count = config.train_size
    pair_count = config.p**2
    is_default_loss = config.loss == type(config).loss and not config.label_smoothing
    bytes_per_train_logit = 58 if is_default_loss else 96  # an evaluation repeats it in float64
    logit_bytes = config.p * (bytes_per_train_logit * train_count + 12 * (pair_count - train_count))
    if config.forward == "fast":
        backward_bytes = 100 + 280 * (config.depth - 1)  # per example and channel
        evaluation_bytes = 70 if config.depth == 1 else 100
    else:
        backward_bytes = 400 * config.depth
        evaluation_bytes = 200
    activation_bytes = config.d_model * (
        backward_bytes * train_count + evaluation_bytes * pair_count
    )
    factor = get_precision_factor(config)
    return estimate_base_bytes(config) + factor * activation_bytes + (2 + factor) / 3 * logit_bytes


def estimate_analysis_bytes(config: Config, with_stages: bool) -> float:
    state_bytes = config.p**2 * config.d_model * (560 if with_stages else 200)
    logit_bytes = 56 * config.p**3
    return estimate_base_bytes(config) + get_precision_factor(config) * state_bytes + logit_bytes


def validate_memory(byte_count: float, task: str) -> None:
    if byte_count > MEMORY_LIMIT:
        raise UsageError(
            f"too large: {task} would take about {byte_count / 1e9:.1f} GB of memory, and the limit"
            f" is {MEMORY_LIMIT / 1e9:.0f} GB; lower --p, --d-model or --depth"
        )
