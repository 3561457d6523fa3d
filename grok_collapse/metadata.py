"""Where a run came from: its code, its machine, its parent, and what the user changed by hand."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, cast

from torch import nn
from torch.optim import Optimizer

from . import identity, runtime, serialization
from .config import REGISTRY_NAMES, get_registry_entry
from .schemas import (
    CodeVersions,
    Customizations,
    Environment,
    Fingerprint,
    Fork,
    Hyperparameters,
    RunIdentity,
    StoredConfig,
    StoredMetadata,
)

if TYPE_CHECKING:
    from train import Config

# A key of `custom` -> the setting that no longer describes the run
CUSTOMIZED_SETTINGS = {"op": "op", "opt": "opt", "options": "opt", "loss": "loss"}


@dataclass
class RunMetadata:
    """Training never reads this. docs/formats.md describes the stored keys."""

    source: identity.Source  # of the current code
    code: CodeVersions
    optimizer_names: list[str]  # the classes that the settings make
    initial_hyperparameters: Hyperparameters  # as the settings make them
    observed_hyperparameters: Hyperparameters  # as they were at `observed_step`
    observed_step: int = 0
    first_losses: list[float] = field(default_factory=list)
    fingerprint: Fingerprint | None = None
    custom: Customizations = field(default_factory=Customizations)
    fork: Fork | None = None
    manual_origin: Fork | None = None
    has_new_customizations: bool = False  # since `manual_origin` was recorded
    loaded_env: Environment = field(default_factory=Environment)  # of a loaded checkpoint,
    loaded_step: int | None = None  # which holds until the run advances past this step
    peak_grad_norm: float = 0.0  # of a fork's embeddings and readout together
    ms_per_step: list[float] = field(default_factory=list)  # one value per evaluation interval

    def record_custom_loss(self, step: int) -> None:
        """Note that the update from `step` uses a loss that the caller computed."""
        first_step = self.custom.get("loss", [step])[0]
        self.custom["loss"] = [first_step, step + 1]
        self.has_new_customizations = True

    def has_custom_loss(self, step: int) -> bool:
        """Return whether the update that led to `step` used a loss that the caller computed."""
        return self.custom.get("loss", [0, -1])[1] == step

    def get_customizations(self, optimizers: Sequence[Optimizer], step: int) -> Customizations:
        """A hyperparameter that has changed without a step in between was edited by hand."""
        custom = copy.deepcopy(self.custom)
        current = serialization.get_hyperparameters(optimizers)
        edits = serialization.find_changed_values(self.observed_hyperparameters, current)
        if edits and step == self.observed_step:
            custom["options"] = custom.get("options", {}) | edits
        return custom

    def record_edits(self, optimizers: Sequence[Optimizer], step: int) -> None:
        custom = self.get_customizations(optimizers, step)
        self.has_new_customizations |= custom != self.custom
        self.custom = custom
        self.observed_hyperparameters = serialization.get_hyperparameters(optimizers)
        self.observed_step = step

    def record_manual_origin(
        self, model: nn.Module, optimizers: Sequence[Optimizer], step: int
    ) -> None:
        """No setting describes the steps that a user made by hand, so their result identifies the
        run, as its origin identifies a fork. At step 0 the settings determine the weights."""
        self.record_edits(optimizers, step)
        if self.has_new_customizations:
            weights = model.parameters() if step else []
            self.manual_origin = {
                "step": step,
                "weights_sha256": serialization.hash_tensors(weights),
            }
            self.has_new_customizations = False

    def get_identity(self, optimizers: Sequence[Optimizer], step: int, device: str) -> RunIdentity:
        env = self.loaded_env if step == self.loaded_step else runtime.get_environment(device)
        run_identity: RunIdentity = {
            "code": self.code,
            "first_losses": self.first_losses,
            "fingerprint": self.fingerprint,
            "custom": self.get_customizations(optimizers, step),
            "env": env,
            "fork": self.fork,
            "manual_origin": self.manual_origin,
        }
        return copy.deepcopy(run_identity)

    def state_dict(
        self, optimizers: Sequence[Optimizer], step: int, device: str, task_digest: str
    ) -> StoredMetadata:
        return {
            **self.get_identity(optimizers, step, device),
            "task": task_digest,
            "hyperparameters": copy.deepcopy(self.initial_hyperparameters),
            "peak_grad_norm": self.peak_grad_norm,
            "ms_per_step": list(self.ms_per_step),
        }

    def load_state_dict(
        self, stored: StoredMetadata, optimizers: Sequence[Optimizer], step: int
    ) -> None:
        """Call this after restoring `optimizers`. A hyperparameter whose initial value differs from
        the stored initial value, because a setting or the code has changed, overrides them."""
        self.code = identity.add_versions(self.source, stored["code"])
        self.first_losses = list(stored["first_losses"])
        self.fingerprint = copy.deepcopy(stored["fingerprint"])
        self.custom = copy.deepcopy(stored["custom"])
        self.fork = copy.deepcopy(stored["fork"])
        self.manual_origin = copy.deepcopy(stored["manual_origin"])
        self.loaded_env = stored["env"].copy()
        self.loaded_step = step
        self.peak_grad_norm = stored["peak_grad_norm"]
        self.ms_per_step = list(stored["ms_per_step"])

        initial = self.initial_hyperparameters
        overrides = serialization.find_changed_values(stored["hyperparameters"], initial)
        if serialization.get_class_names(optimizers) == self.optimizer_names:
            serialization.set_hyperparameters(optimizers, overrides)
        edits = {k: v for k, v in self.custom.pop("options", {}).items() if k not in overrides}
        if edits:
            self.custom["options"] = edits
        self.observed_hyperparameters = serialization.get_hyperparameters(optimizers)
        self.observed_step = step


def create_metadata(
    config: Config, optimizers: Sequence[Optimizer], scripts: identity.Source
) -> RunMetadata:
    definitions: dict[str, object] = {type(o).__name__: type(o) for o in optimizers}
    for name in REGISTRY_NAMES:
        definitions[f"{name}={getattr(config, name)}"] = get_registry_entry(config, name)
    source = identity.collect_source(scripts, definitions)
    hyperparameters = serialization.get_hyperparameters(optimizers)
    return RunMetadata(
        source=source,
        code=identity.add_versions(source, {}),
        optimizer_names=serialization.get_class_names(optimizers),
        initial_hyperparameters=hyperparameters,
        observed_hyperparameters=hyperparameters,
    )


def mark_custom_settings(config: StoredConfig, custom: Customizations) -> StoredConfig:
    """Return `config` with "custom" for each registry entry that did not run as it is defined."""
    marks = {name: "custom" for key, name in CUSTOMIZED_SETTINGS.items() if key in custom}
    return cast(StoredConfig, {**config, **marks})
