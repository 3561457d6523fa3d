"""Measure which Fourier modes a trained model computes with, by editing them and decoding.

    python fourier.py runs/small/muon_seed0              the checkpoints that the paper would select
    python fourier.py AFTER.pt --against BEFORE.pt       what changed between two checkpoints
    python fourier.py runs/small/muon_seed0 --film       the run as an animated GIF
    python fourier.py --lookup-table                     why the family filter needs a control

An activation is a tensor (p, p, ...) whose entry [a, b] comes from the input "a b =". Mode (k, l)
is the function exp(2 pi i (k a + l b) / p). docs/fourier.md defines each measurement.
"""

if __name__ == "__main__":  # OpenMP reads its options when torch is imported
    from grok_collapse.cli import configure_process

    configure_process()

import argparse
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from types import EllipsisType
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import train
from grok_collapse import (
    animation,
    circuit,
    cli,
    fourier_report,
    outcomes,
    plots,
    run_directory,
    runtime,
    schemas,
    serialization,
    storage,
)
from grok_collapse.cli import UsageError
from grok_collapse.metadata import mark_custom_settings
from grok_collapse.outcomes import SOLVED_ACCURACY

TASK_FAMILY = {"add": "addition", "sub": "subtraction"}

# ---------------------------------------------------------------------------------------- spectrum


def validate_modulus(p: int) -> None:
    if p % 2 == 0:  # mode (p/2, p/2) would be in both diagonal families
        raise UsageError(f"p is {p}, expected an odd modulus: an even one has overlapping families")


def get_family_masks(p: int) -> dict[str, Tensor]:
    """Six boolean masks (p, p) that partition the modes (k, l)."""
    validate_modulus(p)
    k, l = torch.meshgrid(torch.arange(p), torch.arange(p), indexing="ij")
    masks = {
        "addition": (k == l) & (k > 0),
        "subtraction": k + l == p,
        "a_only": (k > 0) & (l == 0),
        "b_only": (k == 0) & (l > 0),
        "constant": (k == 0) & (l == 0),
    }
    return masks | {"generic": ~torch.stack(list(masks.values())).any(0)}


def compute_power(x: Tensor) -> Tensor:
    """Each mode's power, summed over channels: (p, p, ...) -> (p, p), in float64."""
    modes = torch.fft.fft2(x.double(), dim=(0, 1), norm="ortho")
    return torch.view_as_real(modes).square().flatten(2).sum(-1)


def shares(x: Tensor) -> Tensor:
    """Each mode's fraction of the non-constant power, with 0 for the constant mode: (p, p)."""
    power = compute_power(x)
    power[0, 0] = 0
    return power / power.sum()


def spectrum(share: Tensor, op: str) -> schemas.Spectrum:
    """The dispersion of `share` over conjugate pairs: (k, l) with (-k, -l), one real sinusoid."""
    p = len(share)
    index = torch.arange(p * p)
    k = index // p
    l = index % p
    is_first = index < (-k % p) * p + (-l % p)  # one mode of each pair, and not the constant
    q = 2 * share.flatten()[is_first]  # ((p^2 - 1) / 2,)
    k = k[is_first]
    l = l[is_first]
    in_task = get_family_masks(p)[TASK_FAMILY[op]].flatten()[is_first]
    task_q = q[in_task] / q[in_task].sum()
    strongest = q.argsort(descending=True, stable=True)[:20]
    return {
        "effective_pairs": torch.special.entr(q).sum().exp().item(),
        "participation_ratio": (1 / q.square().sum()).item(),
        "family_effective_pairs": torch.special.entr(task_q).sum().exp().item(),
        "family_participation_ratio": (1 / task_q.square().sum()).item(),
        "top_five_share": q[strongest[:5]].sum().item(),
        "strongest_pair_share": q.max().item(),
        "task_pairs_in_top_20": int(in_task[strongest].sum()),
        "top_20": [[int(k[i]), int(l[i]), round(q[i].item(), 6)] for i in strongest],
    }


# ----------------------------------------------------------------------------------- interventions


def keep(x: Tensor, family: str) -> Tensor:
    """Keep only `family` and the constant mode, which a bias-free readout uses as its bias."""
    mask = get_family_masks(len(x))[family].view(x.shape[:2] + (1,) * (x.ndim - 2))
    mean = x.mean((0, 1))  # subtracted first: its rounding error could exceed the other modes
    modes = torch.fft.rfft2(x - mean, dim=(0, 1))  # the other half are these modes' conjugates
    kept = torch.fft.irfft2(modes * mask[:, : modes.shape[1]], x.shape[:2], dim=(0, 1))
    return kept.contiguous() + mean


def remove(x: Tensor, family: str) -> Tensor:
    """Remove `family`. The constant mode stays, unless `family` is "constant"."""
    mean = x.mean((0, 1))
    return x - mean if family == "constant" else x - keep(x, family) + mean


def validate_op(op: str) -> None:
    if op not in TASK_FAMILY:
        raise UsageError(f"op is {op!r}, expected 'add' or 'sub': no other has a Fourier family")


def compute_answers(p: int, op: str) -> Tensor:
    """The correct answer for each [a, b]: (p, p)."""
    validate_op(op)
    a = torch.arange(p)[:, None]
    b = torch.arange(p)
    return (a + b if op == "add" else a - b) % p


def sum_by_answer(x: Tensor, op: str) -> Tensor:
    """Sum the entries [a, b] that have the same answer: (p, p, ...) -> (p, ...)."""
    p = len(x)
    indices = compute_answers(p, op).flatten().argsort(stable=True).view(p, p)  # row c: answer c
    return F.embedding_bag(indices, x.reshape(p * p, -1), mode="sum").view_as(x[0])


def get_unseen_mask(held_out: Tensor, op: str) -> Tensor:
    """The held-out pairs that memorization cannot answer. A model that is symmetric in its operands
    and has memorized a + b also answers b + a."""
    return held_out & held_out.T if op == "add" else held_out


def leak_free(x: Tensor, held_out: Tensor, op: str) -> Tensor:
    """The control for `keep`: replace each held-out entry by the mean of the *unseen* entries with
    its answer. Keeping the task family takes that mean over all entries, training pairs included,
    which leaks memorized answers into the test set."""
    shape = x.shape[:2] + (1,) * (x.ndim - 2)
    unseen = get_unseen_mask(held_out, op).view(shape).to(x.dtype)
    means = sum_by_answer(x * unseen, op) / sum_by_answer(unseen, op).clamp(min=1)  # (p, ...)
    return torch.where(held_out.view(shape), means[compute_answers(len(x), op)], x)


def compute_coefficients(x: Tensor, op: str) -> Tensor:
    """The task family's coefficients, one row for each frequency 1 .. (p - 1) / 2.

    That family is the part of `x` that depends only on the answer, so one transform over the
    p answers gives it, for both addition and subtraction.
    """
    return torch.fft.rfft(sum_by_answer(x - x.mean((0, 1)), op) / len(x), dim=0)[1:]


def edit_family(x: Tensor, op: str, edit: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply `edit` to the task family's coefficients and their conjugates. Other modes stay."""
    p = len(x)
    old = compute_coefficients(x, op)  # (frequencies, ...)
    change = torch.cat([torch.zeros_like(old[:1]), (edit(old) - old).to(old.dtype)])
    by_answer = torch.fft.irfft(change, p, dim=0).contiguous()  # (p, ...)
    return by_answer.index_select(0, compute_answers(p, op).flatten()).view(x.shape).add_(x)


def compute_frequency_power(x: Tensor, op: str) -> Tensor:
    return compute_coefficients(x, op).abs().double().square().flatten(1).sum(1)  # (frequencies,)


def rank_frequencies(x: Tensor, op: str) -> list[int]:
    """The task family's frequencies, in descending order of power."""
    return (1 + compute_frequency_power(x, op).argsort(descending=True, stable=True)).tolist()


def select(x: Tensor, op: str, frequencies: Sequence[int]) -> Tensor:
    """Zero the task family's coefficients, except those of `frequencies`."""
    is_zeroed = torch.tensor([k not in frequencies for k in range(1, len(x) // 2 + 1)])
    return edit_family(x, op, lambda w: w.index_fill(0, is_zeroed.nonzero()[:, 0], 0))


def relocate(x: Tensor, op: str, rng: Generator) -> Tensor:
    """Move every frequency's coefficients to another frequency, by a random derangement."""
    identity = np.arange(len(x) // 2)
    order = identity
    while len(identity) > 1 and (order == identity).any():  # p = 3 has a single frequency
        order = rng.permutation(identity)
    return edit_family(x, op, lambda w: w[torch.from_numpy(order)])


def scramble_pairs(x: Tensor, op: str, rng: Generator) -> Tensor:
    """Shift each frequency's phase by one random angle. The code stays, and decodes incorrectly."""
    return edit_family(x, op, lambda w: w * sample_phases(rng, w.shape[:1] + (1,) * (w.ndim - 1)))


def scramble_channels(x: Tensor, op: str, rng: Generator) -> Tensor:
    """Shift each frequency's phase independently in every channel, which destroys the code."""
    return edit_family(x, op, lambda w: w * sample_phases(rng, w.shape))


def sample_phases(rng: Generator, shape: Sequence[int]) -> Tensor:
    """Complex numbers that are uniform on the unit circle."""
    return torch.from_numpy(np.exp(2j * np.pi * rng.random(tuple(shape))))


RANDOM_EDITS = {  # by their keys in fourier.json
    "relocate": relocate,
    "scramble_pairs": scramble_pairs,
    "scramble_channels": scramble_channels,
}

# ---------------------------------------------------------------------------------- one checkpoint


@dataclass
class Interface:
    """The final residual and the readout, which are all that most measurements need. It refers to
    no model, so it can be built from any."""

    final: Tensor  # (p, p, d), the readout's input for each [a, b]
    readout: Tensor  # (p, d); the constructor also takes a layer, which may have a bias
    held_out: Tensor  # (p, p), True for test pairs
    op: str  # "add" or "sub"
    decode: Callable[[Tensor], Tensor] | None = None  # computes the logits, if `readout` does not

    def __post_init__(self) -> None:
        self.final = torch.as_tensor(self.final).detach().cpu()
        self.held_out = torch.as_tensor(self.held_out).cpu()
        p = len(self.final)
        d = self.final.shape[-1]
        if isinstance(self.readout, nn.Module):
            layer = serialization.copy_model(self.readout).cpu().double()
            layer.eval().requires_grad_(False)
            self.decode = lambda x: layer(x.double()).to(x.dtype)
            self.readout = extract_matrix(self.decode, d)
        self.readout = torch.as_tensor(self.readout).detach().cpu().clone()

        shapes = [tuple(x.shape) for x in (self.final, self.readout, self.held_out)]
        if shapes != [(p, p, d), (p, d), (p, p)]:
            raise UsageError(
                f"final, readout and held_out have shapes {shapes},"
                " expected (p, p, d), (p, d) and (p, p)"
            )
        if self.held_out.dtype != torch.bool:
            raise UsageError(f"held_out has dtype {self.held_out.dtype}, expected torch.bool")
        validate_op(self.op)
        validate_modulus(p)

    def logits(self, x: Tensor) -> Tensor:
        """Apply the readout: (..., d) -> (..., p)."""
        return self.decode(x) if self.decode else x @ self.readout.to(x.dtype).T

    def compute_accuracy(self, logits: Tensor, *, mask: Tensor | EllipsisType = ...) -> float:
        """The accuracy of `logits` (p, p, p) on the pairs in `mask`, by default all of them."""
        return train.compute_accuracy(logits[mask], compute_answers(len(logits), self.op)[mask])

    def score(self, x: Tensor, held_out: bool = False) -> float:
        """The readout's accuracy on `x`, over the full grid or over the held-out pairs."""
        return self.compute_accuracy(self.logits(x), mask=self.held_out if held_out else ...)

    def score_unseen(self, x: Tensor) -> float:
        return self.compute_accuracy(self.logits(x), mask=get_unseen_mask(self.held_out, self.op))

    def scores(self, x: Tensor | None = None) -> schemas.Scores:
        """Score `x`, by default `final`: unedited, its task family alone, and the control."""
        if x is None:
            x = self.final
        filtered = keep(x, TASK_FAMILY[self.op])
        return {
            "accuracy": self.score(x),
            "test_acc": self.score(x, held_out=True),
            "alone": self.score(filtered),
            "alone_held_out": self.score(filtered, held_out=True),
            "leak_free": self.score_unseen(leak_free(x, self.held_out, self.op)),
        }

    def spectrum(self) -> schemas.Spectrum:
        return spectrum(shares(self.final), self.op)

    def family_table(self) -> dict[str, dict[str, float]]:
        """The sufficiency (`alone`) and the necessity (`removed`) of each family."""
        share = shares(self.final)
        table = {}
        for family, mask in get_family_masks(len(share)).items():
            row = {"share": share[mask].sum().item()}
            for key, edit in (("alone", keep), ("removed", remove)):
                logits = self.logits(edit(self.final, family))
                row[key] = self.compute_accuracy(logits)
                row[f"{key}_held_out"] = self.compute_accuracy(logits, mask=self.held_out)
            table[family] = row
        return table

    def draw_power_map(self, path: str | Path, title: str = "") -> None:
        plots.draw_power_maps([(title, shares(self.final).numpy())], cli.parse_path(path))


def extract_matrix(decode: Callable[[Tensor], Tensor], d: int) -> Tensor:
    """The matrix (p, d) of `decode`, if that is affine."""
    return (decode(torch.eye(d)) - decode(torch.zeros(1, d))).T


def is_close(x: Tensor, y: Tensor, tolerance: float) -> bool:
    return x.shape == y.shape and bool(x.dist(y.to(x)) <= tolerance * x.norm())


def get_held_out_mask(test_set: train.Pairs) -> Tensor:
    p = test_set.p
    return torch.zeros(p * p, dtype=torch.bool).index_fill(0, test_set.index.cpu(), True).view(p, p)


def identify_op(state: train.State) -> str:
    """Return "add" or "sub", from the answers: a user's operation may have any name."""
    datasets = (state.train_set, state.test_set, state.grid)
    for op in TASK_FAMILY:
        expected = compute_answers(state.config.p, op).flatten()
        if all(torch.equal(pairs.answers.cpu(), expected[pairs.index.cpu()]) for pairs in datasets):
            return op
    raise UsageError(
        f"cannot analyse op {state.config.op!r}: expected the answers of a + b or of a - b"
    )


def interface(state: train.State) -> Interface:
    """The `Interface` of a checkpoint. Further training of `state` does not change it."""
    op = identify_op(state)
    model = serialization.copy_model(state.model)
    final = read_stage(state, "final").float()  # (p, p, d)

    def decode(x: Tensor) -> Tensor:  # an edited model may do more than multiply by a matrix
        def edit(stage: str, value: Tensor) -> Tensor:
            return x.reshape(-1, x.shape[-1]).to(value) if stage == "final" else value

        return model.predict(state.grid[:1], edit).to(x).view(*x.shape[:-1], -1)

    decoded = decode(final[0])  # the p pairs with a = 0
    if not is_close(decoded, model.predict(state.grid[: len(final)]), tolerance=1e-3):
        raise UsageError('the logits of this model depend on more than its "final" stage')
    readout = extract_matrix(decode, final.shape[-1])
    is_linear = is_close(final[0] @ readout.T, decoded, tolerance=1e-5)
    held_out = get_held_out_mask(state.test_set)
    return Interface(final, readout, held_out, op, None if is_linear else decode)


def build_lookup_table(config: train.Config, normalized: bool = False) -> Interface:
    """A "model" that holds the one-hot answer of each training pair, and zero for the others.
    If `normalized`, each class is scaled by p over its number of training pairs."""
    _, test_set, _ = train.make_data(config)
    held_out = get_held_out_mask(test_set)
    table = F.one_hot(compute_answers(config.p, config.op), config.p) * ~held_out[..., None]
    if normalized:
        table = table * config.p / table.sum((0, 1)).clamp(min=1)
    return Interface(table.float(), torch.eye(config.p), held_out, config.op)


def score_single_pairs(interface: Interface) -> list[float]:
    """The accuracy from each frequency 1 .. (p - 1) / 2 of the task family, with the constant."""
    op = interface.op
    alone = keep(interface.final, TASK_FAMILY[op])
    return [interface.score(select(alone, op, [k])) for k in range(1, len(alone) // 2 + 1)]


def run_family_tests(
    interface: Interface, rng: Generator, draw_count: int = 10
) -> schemas.FamilyTests:
    """Which frequencies and phases of the task family matter. The family is scored alone, except
    under the keys that end in "_in_full_state"."""
    op = interface.op
    alone = keep(interface.final, TASK_FAMILY[op])
    ranked = rank_frequencies(alone, op)
    powers = compute_frequency_power(alone, op).sort(descending=True).values
    cumulative_share = powers.cumsum(0) / powers.sum()  # [n - 1]: of the n strongest pairs

    def score_family(x: Tensor) -> float:  # x depends only on the answer, and b = 0 has each once
        return train.compute_accuracy(interface.logits(x[:, 0]), compute_answers(len(x), op)[:, 0])

    def count_pairs(percent: int) -> int:
        """The number of strongest pairs that have `percent` of the family's power."""
        if percent == 100:
            return len(ranked)
        return 1 + int((cumulative_share[:-1] < percent / 100).sum())

    def find_sufficient_count(counts: Sequence[int]) -> int | None:
        for count in counts:
            if score_family(select(alone, op, ranked[:count])) >= SOLVED_ACCURACY:
                return count
        return None

    results: dict[str, object] = {}
    draws = range(draw_count)
    for key, edit in RANDOM_EDITS.items():
        results[key] = [score_family(edit(alone, op, rng)) for _ in draws]
        results[f"{key}_in_full_state"] = [
            interface.score(edit(interface.final, op, rng)) for _ in draws
        ]

    pair_count = find_sufficient_count(range(1, len(ranked) + 1))
    paper_counts = [count_pairs(percent) for percent in (25, 50, 75, 90, 95, 99, 100)]
    results["pairs_needed"] = pair_count
    results["power_needed"] = cumulative_share[pair_count - 1].item() if pair_count else None
    results["pairs_needed_bound"] = find_sufficient_count(paper_counts)

    top_five = select(alone, op, ranked[:5])
    results["top_five"] = ranked[:5]
    results["top_five_alone"] = interface.score(top_five)
    results["top_five_alone_held_out"] = interface.score(top_five, held_out=True)

    for percent in (50, 75, 90):
        size = count_pairs(percent)
        subsets = [rng.permutation(ranked)[:size].tolist() for _ in draws]
        scores = [score_family(select(alone, op, subset)) for subset in subsets]
        results[f"random_subset_{percent}"] = {"pairs": size, "scores": scores}
    return cast(schemas.FamilyTests, results)


def compute_margins(logits: Tensor, op: str, reference: Tensor | None = None) -> Tensor:
    """The correct class's logit minus that of the strongest incorrect class: (p, p, p) -> (p, p).
    That class is the strongest in the logits `reference`, by default `logits`."""
    if reference is None:
        reference = logits
    correct = compute_answers(len(logits), op)[..., None]
    incorrect = reference.scatter(-1, correct, -math.inf).argmax(-1, keepdim=True)
    return (logits.gather(-1, correct) - logits.gather(-1, incorrect))[..., 0]


def masking(interface: Interface) -> schemas.Masking:
    """Split the logits into the task family's part and the remainder, which may outweigh it."""
    full = interface.logits(interface.final.double())  # (p, p, p)
    task = keep(full, TASK_FAMILY[interface.op]) - full.mean((0, 1))  # filter and readout commute
    remainder = full - task
    is_correct = full.argmax(-1) == compute_answers(len(full), interface.op)
    margins: dict[str, schemas.Margins] = {}
    for key, logits in {"full": full, "task": task, "remainder": remainder}.items():
        margin = compute_margins(logits, interface.op, reference=full)  # so that the parts add up
        margins[key] = {
            "mean": margin.mean().item(),
            "on_correct": margin[is_correct].mean().item(),
            "on_wrong": margin[~is_correct].mean().item(),
            "positive": (margin > 0).double().mean().item(),
        }

    task = task.float()
    remainder = remainder.float()
    alphas = [n / 20 for n in range(121)]
    sweep = {a: interface.compute_accuracy(remainder.add(task, alpha=a)) for a in alphas}
    return {
        "margins": margins,
        "alpha": alphas,
        "alpha_accuracy": list(sweep.values()),
        "alpha_needed": next((a for a in alphas if sweep[a] >= SOLVED_ACCURACY), None),
    }


def classify_checkpoint(accuracy: float, family_accuracy: float) -> str:
    if accuracy >= SOLVED_ACCURACY:
        return "healthy"
    return "masked" if family_accuracy >= SOLVED_ACCURACY else "failed"


def analyse_interface(interface: Interface, seed: int = 0) -> schemas.Analysis:
    """The measurements that every entry of a report has."""
    scores = interface.scores()
    return {
        **scores,
        "label": classify_checkpoint(scores["accuracy"], scores["alone"]),
        "leak_free_label": classify_checkpoint(scores["test_acc"], scores["leak_free"]),
        **interface.spectrum(),
        "families": interface.family_table(),
        "inside": run_family_tests(interface, np.random.default_rng(seed)),
        "masking": masking(interface),
    }


@torch.enable_grad()
def refit_readout(interface: Interface) -> float:
    """The held-out accuracy of a new readout: is the answer still linearly decodable?

    The readout is a bias-free logistic regression in float64, fitted on the training pairs only.
    """
    x = interface.final.double()
    is_train = ~interface.held_out
    answers = compute_answers(len(x), interface.op)[is_train]
    _, singular_values, directions = torch.linalg.svd(x[is_train], full_matrices=False)
    scale = singular_values.clamp(min=1e-6 * singular_values[0] + 1e-300) / math.sqrt(len(answers))
    whitened = x @ (directions.T / scale)  # (p, p, d), of unit variance on the training pairs
    features = whitened[is_train]
    weight = torch.zeros(features.shape[1], len(x), dtype=torch.float64, requires_grad=True)
    solver = torch.optim.LBFGS([weight], max_iter=200, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        solver.zero_grad()
        loss = F.cross_entropy(features @ weight, answers) + 1e-6 * weight.square().sum()
        loss.backward()
        return loss

    solver.step(compute_loss)
    return interface.compute_accuracy(whitened @ weight.detach(), mask=interface.held_out)


# ---------------------------------------------------------------------------------- stage by stage

RESIDUAL_STAGES = ("input", "post_attn", "post_block", "final")  # each determines all later stages
CHUNK_SIZE = 1024  # examples per forward pass, so that the activations stay in the CPU's cache


def validate_stages(model: train.Model, stages: Sequence[str]) -> None:
    expected = model.stages()
    for stage in stages:
        if stage not in expected:
            raise UsageError(f"no stage {stage!r}: expected one of {', '.join(expected)}")


def run_grid(
    state: train.State,
    output_stage: str,
    replacements: dict[str, Tensor],
    skip_prefix: bool = False,
    narrow_from: str | None = None,
) -> Tensor:
    """Run every pair, with some stages replaced, and return `output_stage`: (p, p, ...).

    With `skip_prefix`, the stages before the first replacement run on a single example. From the
    stage `narrow_from` on, only the "=" position is computed.
    """
    p = state.config.p
    validate_stages(state.model, [output_stage, *replacements])
    circuit.validate_grid(state.grid)
    stages = state.model.stages()
    narrow_stages = stages[stages.index(narrow_from) :] if narrow_from else []
    outputs = []

    def edit(rows: slice, stage: str, value: Tensor) -> Tensor:
        if stage in replacements:
            value = replacements[stage].flatten(0, 1)[rows].to(value, copy=True)
        if stage in narrow_stages and value.ndim == 3:
            value = value[:, -1:]
        if stage == output_stage:
            outputs.append(value.to("cpu", copy=True))  # the model may then modify it in place
        return value

    for start in range(0, p * p, CHUNK_SIZE):
        rows = slice(start, start + CHUNK_SIZE)
        pairs = state.grid[:1] if skip_prefix else state.grid[rows]
        state.model.predict(pairs, partial(edit, rows))
    return torch.cat(outputs).unflatten(0, (p, p))


def read_stage(state: train.State, stage: str) -> Tensor:
    """A stage's value on the whole grid: (p, p, 3, width), or (p, p, d) for "final"."""
    return run_grid(state, stage, {})


def finish(state: train.State, stage: str, x: Tensor) -> Tensor:
    """The final residual (p, p, d) when `stage` is replaced by `x` and the later stages run."""
    return run_grid(state, "final", {stage: x}).float()


def prepare_stage(
    state: train.State, stage: str, final: Tensor
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Faster `read_stage` and `finish`, for many edits of one stage: its value, and a function from
    an edited value to the final residual. The earlier stages are computed once, and the last
    block's stages keep only the "=" position, since no other reaches `final`."""
    x = read_stage(state, stage)
    stages = state.model.stages()
    prefix = stages[: stages.index(stage) + 1]
    start = next((name for name in reversed(prefix) if name.endswith(RESIDUAL_STAGES)), stage)
    cached = {} if start == stage else {start: read_stage(state, start)}
    last_attention = next((name for name in reversed(stages) if name.endswith("attn_write")), None)
    narrowed = x[:, :, -1:].contiguous() if last_attention in prefix and x.ndim == 4 else x

    def finish_from_cache(edited: Tensor) -> Tensor:
        replacements = cached | {stage: edited}
        return run_grid(
            state, "final", replacements, skip_prefix=True, narrow_from=last_attention
        ).float()

    with suppress(RuntimeError):  # an edited model may have a path around its residual stream
        if is_close(final, finish_from_cache(narrowed), tolerance=1e-4):
            return narrowed, finish_from_cache
    return x, partial(finish, state, stage)


def run_stage_tests(
    interface: Interface, state: train.State, stage: str, seed: int = 0, draw_count: int = 5
) -> dict[str, float]:
    """The accuracy after each intervention at `stage`. `interface` is that of `state`, and a random
    edit's accuracy is the mean of `draw_count` draws."""
    op = interface.op
    rng = np.random.default_rng(seed)
    x, finish_stage = prepare_stage(state, stage, interface.final)

    def score_edit(edited: Tensor) -> float:
        return interface.score(finish_stage(edited))

    alone = keep(x, TASK_FAMILY[op])
    results = {
        "alone": score_edit(alone),
        "leak_free": interface.score_unseen(finish_stage(leak_free(x, interface.held_out, op))),
        "removed": score_edit((x - alone).add_(x.mean((0, 1)))),
        "zeroed": score_edit(torch.zeros_like(x)),
    }
    for key, edit in RANDOM_EDITS.items():
        results[key] = statistics.fmean(score_edit(edit(x, op, rng)) for _ in range(draw_count))
    return results


def score_direct_readout(state: train.State) -> list[schemas.Scores]:
    """Apply the readout to each block's output, skipping the later blocks."""
    model_interface = interface(state)
    outputs = [stage for stage in state.model.stages() if stage.endswith("post_block")]
    finals = (finish(state, outputs[-1], read_stage(state, stage)) for stage in outputs)
    return [model_interface.scores(final) for final in finals]


# --------------------------------------------------------------------------------- two checkpoints


def compute_cosine(x: Tensor, y: Tensor) -> float:
    x = F.normalize(x.double().flatten(), dim=0)
    y = F.normalize(y.double().flatten(), dim=0)
    return (x @ y).item()


def compute_similarity(this: Interface, other: Interface) -> dict[str, float]:
    """The standard progress measures: the five strongest frequencies, and the power of each."""
    this_top = set(rank_frequencies(this.final, this.op)[:5])
    other_top = set(rank_frequencies(other.final, other.op)[:5])
    this_power = compute_frequency_power(this.final, this.op)
    other_power = compute_frequency_power(other.final, other.op)
    return {
        "jaccard": len(this_top & other_top) / len(this_top | other_top),
        "power_cosine": compute_cosine(this_power, other_power),
        "readout_cosine": compute_cosine(this.readout, other.readout),
    }


def compute_swap_table(after: Interface, before: Interface) -> dict[str, float]:
    """Held-out accuracy with residual h and readout W from before (0) or after (1) an update.

    The readout's change is then split into its product with the mean residual, which shifts every
    example's logits equally, and its product with the centred residual.
    """
    h0 = before.final.double()  # (p, p, d)
    h1 = after.final.double()
    mean = h1[~after.held_out].mean(0)  # (d,)
    shift = after.logits(mean) - before.logits(mean)  # (p,)
    table = {
        "W0_h0": before.logits(h0),
        "W0_h1": before.logits(h1),
        "W1_h0": after.logits(h0),
        "W1_h1": after.logits(h1),
    }
    table["mean_part"] = table["W0_h1"] + shift
    table["centred_part"] = table["W1_h1"] - shift
    return {key: after.compute_accuracy(table[key], mask=after.held_out) for key in table}


def basis_error(after: Interface, before: Interface) -> float:
    """Fit a linear map from `after` to `before` on the training pairs, and return its held-out
    error, relative to the target's variation. It is 0 for a change of basis."""
    h0 = before.final.double()
    h1 = after.final.double()
    held_out = after.held_out
    target = h0[held_out]
    error = h1[held_out] @ (torch.linalg.pinv(h1[~held_out]) @ h0[~held_out]) - target
    return ((error - error.mean(0)).norm() / (target - target.mean(0)).norm()).item()


def losses_on_the_way(after: train.State, before: train.State) -> dict[str, float]:
    """The float64 training loss along the line from `before`'s weights (0) to `after`'s (1)."""
    start = parameters_to_vector(before.model.parameters()).cpu().double()
    end = parameters_to_vector(after.model.parameters()).cpu().double()
    model = serialization.copy_model(after.model).cpu().double()
    pairs = after.train_set.to("cpu")
    losses = {}
    for fraction in (0, 0.001, 0.01, 1):
        vector_to_parameters(start.lerp(end, fraction), model.parameters())
        losses[str(fraction)] = train.compute_accurate_loss(
            model.predict(pairs), pairs.answers
        ).item()
    return losses


def run_patch_tests(recipient: train.State, donor: train.State, stage: str) -> schemas.PatchScores:
    """The accuracy under each model's readout when `stage` takes a part of the donor's value."""
    readouts = {"own_readout": interface(recipient), "donor_readout": interface(donor)}
    op = identify_op(recipient)
    x = read_stage(recipient, stage)
    donor_x = read_stage(donor, stage).to(x.dtype)
    w = compute_coefficients(x, op)
    donor_w = compute_coefficients(donor_x, op)
    recentred_donor_x = donor_x - donor_x.mean((0, 1)) + x.mean((0, 1))
    patches = {
        "whole": donor_x,
        "family": edit_family(x, op, lambda _: donor_w),
        "other_modes": edit_family(recentred_donor_x, op, lambda _: w),
        "phases": edit_family(x, op, lambda _: torch.polar(w.abs(), donor_w.angle())),
    }
    scores = {}
    for part, patched in patches.items():
        final = finish(recipient, stage, patched)
        scores[part] = {key: readout.score(final) for key, readout in readouts.items()}
    return scores


def compare(
    this: train.State, other: train.State, stages: Sequence[str] = ()
) -> schemas.ModelComparison:
    """Measure whether two models' residuals and readouts are interchangeable. Patching is at
    `stages`, by default the last MLP write."""
    this_interface = interface(this)
    other_interface = interface(other)
    held_out = this_interface.held_out & other_interface.held_out  # their splits may differ
    if not held_out.any():
        raise UsageError("the two models have no held-out pair in common, expected at least one")
    this_interface.held_out = held_out
    other_interface.held_out = held_out
    stages = stages or [stage for stage in this.model.stages() if "mlp_write" in stage][-1:]
    similarity = compute_similarity(this_interface, other_interface)
    return {
        "step": other.step,
        "jaccard": similarity["jaccard"],
        "power_cosine": similarity["power_cosine"],
        "readout_cosine": similarity["readout_cosine"],
        "this_state_other_readout": other_interface.scores(this_interface.final),
        "other_state_this_readout": this_interface.scores(other_interface.final),
        "swap": compute_swap_table(this_interface, other_interface),
        "basis_error": basis_error(this_interface, other_interface),
        "losses_on_the_way": losses_on_the_way(this, other),
        "patch_into_this": {stage: run_patch_tests(this, other, stage) for stage in stages},
        "patch_into_other": {stage: run_patch_tests(other, this, stage) for stage in stages},
    }


# ------------------------------------------------------------------------------------------ --film


def replay_steps(
    state: train.State, steps: list[int], run: schemas.RunRecord, directory: Path
) -> Iterator[train.State]:
    """Train `state` and yield it at each of `steps`, checking it against the log of `run`."""
    logged_accuracy = dict(zip(run["log"]["step"], run["log"]["train_acc"], strict=True))
    collapse_step = outcomes.get_first_collapse_step(run)
    end = min((step for step in logged_accuracy if step >= max(steps)), default=max(steps))
    state.model.config = replace(state.config, steps=end)  # a logged step, so that it is checked
    for _ in train.loop(state):
        error = None
        expected = logged_accuracy.get(state.step)
        if expected is not None and abs(state.train_acc - expected) > 0.02:
            error = f"train_acc is {state.train_acc:.1%}, expected {expected:.1%}"
        elif state.step == collapse_step and not state.history.get_events()["collapses"]:
            error = "the logged collapse does not occur"
        if error:
            raise UsageError(
                f"{directory} does not replay at step {state.step} ({error}):"
                " --film needs the run's code, thread count and CPU"
            )
        if state.step in steps:
            yield state


def collect_frames(directory: Path) -> schemas.Frames:
    """Checkpoints are too sparse to show memorization and the collapse, so those are replayed."""
    run = schemas.read_run(directory / "run.json")
    paths = run_directory.list_checkpoints(directory)
    steps = animation.select_frame_steps(run, list(paths), directory)
    last_state = train.load(paths[steps.loaded[-1]])
    reference = circuit.collect_activations(last_state)

    def iterate_states() -> Iterator[train.State]:
        if steps.initial:
            initial_state = train.build_state(last_state.config)
            yield from replay_steps(initial_state, steps.initial, run, directory)
        for step in steps.loaded:
            yield train.load(paths[step])
        if steps.collapse:
            yield from replay_steps(last_state, steps.collapse, run, directory)

    activations = map(circuit.collect_activations, iterate_states())
    return animation.build_frames(activations, reference, run)


def write_animations(directories: list[Path], thread_count: int | None) -> None:
    for directory in directories:
        animation.validate_directory(directory)
    for directory in directories:
        env = schemas.read_run(directory / "run.json")["env"]
        runtime.set_thread_count(
            thread_count or env.get("threads")
        )  # the count changes the rounding
        frames = collect_frames(directory)
        animation.write_frames(frames, directory / "story.npz")
        animation.draw_animation(frames, directory / "story.gif")
        print(f"Wrote the animation to {directory / 'story.gif'}, and its frames to story.npz")


# ------------------------------------------------------------------------------------ command line


def load_state(path: Path, args: argparse.Namespace, other: train.State | None) -> train.State:
    """Load a checkpoint, and reject it unless the analysis in `args` applies to it."""
    state = train.load(path)
    identify_op(state)
    validate_modulus(state.config.p)
    is_finite = all(weight.isfinite().all() for weight in state.model.parameters())
    if state.history.diverged_step is not None or not is_finite:
        raise UsageError(f"cannot analyse {path}: its model has diverged")
    if other:
        for name in ("p", "d_model", "depth", "op"):
            actual = getattr(state.config, name)
            expected = getattr(other.config, name)
            if actual != expected:
                raise UsageError(
                    f"cannot compare {path}: {name} is {actual}, but {expected} in --against"
                )
    validate_stages(state.model, args.stages or ())
    reads_stages = other is not None or args.stages is not None
    byte_count = runtime.estimate_analysis_bytes(state.config, reads_stages)
    runtime.validate_memory(byte_count, "this analysis")
    return state


def get_stored_config(state: train.State) -> schemas.StoredConfig:
    config = cast(schemas.StoredConfig, asdict(state.config))
    return mark_custom_settings(config, state.metadata.custom)


def build_entry(
    state: train.State, interface: Interface, other: train.State | None, args: argparse.Namespace
) -> schemas.FourierEntry:
    """Analyse one checkpoint. `interface` is that of `state`."""
    entry: schemas.FourierEntry = {
        "step": state.step,
        "config": get_stored_config(state),
        "control": schemas.UNSEEN_CONTROL,
        **analyse_interface(interface, args.seed),
    }
    if state.metadata.custom:
        entry["custom"] = state.metadata.custom
    if args.refit:
        entry["refit"] = refit_readout(interface)
    stages: list[str] = []
    if args.stages is not None:
        stages = args.stages or state.model.stages()
        entry["stages"] = {
            stage: run_stage_tests(interface, state, stage, args.seed) for stage in stages
        }
        entry["direct_readout"] = score_direct_readout(state)
    if other:
        entry["against"] = compare(state, other, stages)
    return entry


def write_report(
    report_path: Path, paths: list[Path], other: train.State | None, args: argparse.Namespace
) -> None:
    """Analyse the checkpoints at `paths`, merge the results into the report, and draw them."""
    entries = []
    power_maps = []
    for path in paths:
        state = train.load(path)
        runtime.set_thread_count(args.threads, state.config)
        model_interface = interface(state)
        entries.append(build_entry(state, model_interface, other, args))
        title = f"{path.parent.name}\nstep {state.step:,}"
        power_maps.append((title, shares(model_interface.final).numpy()))
        fourier_report.print_summary(path, entries[-1])
    fourier_report.print_tables(entries[-1])
    fourier_report.update_report(report_path, entries, args.seed)

    rows = {"step 0": train.build_state(state.config)}
    if other:
        title = f"against {args.against.parent.name}\nstep {other.step:,}"
        power_maps.insert(0, (title, shares(interface(other).final).numpy()))
        rows[f"against: step {other.step:,}"] = other
    rows[f"step {state.step:,}"] = state
    power_map_path = report_path.with_suffix(".png")
    circuit_path = fourier_report.get_circuit_path(report_path)
    with plots.report_draw_errors(power_map_path):
        plots.draw_power_maps(power_maps, power_map_path)
    with plots.report_draw_errors(circuit_path):
        circuit.draw_circuit(rows, circuit_path)
    print(f"\nWrote the report to {report_path}, the power map to {power_map_path.name},")
    print(f"and the circuit at step {state.step:,} to {circuit_path.name}")


def analyse_sources(args: argparse.Namespace) -> None:
    """Validate every checkpoint and output path first, so that bad input costs no analysis."""
    other = load_state(args.against, args, None) if args.against else None
    jobs: dict[Path, list[Path]] = {}  # a report's path -> the paths of its checkpoints

    def load_config(path: Path) -> schemas.StoredConfig:
        return get_stored_config(load_state(path, args, other))

    for source in args.sources:
        configs = fourier_report.select_checkpoints(source, args.all, load_config)
        for path, config in configs.items():
            report_path = fourier_report.get_report_path(args.out, path)
            fourier_report.validate_output(report_path, config, args.seed)
            jobs.setdefault(report_path, []).append(path)
    for report_path in jobs:
        storage.make_directory(report_path.parent)
    for report_path, paths in jobs.items():
        write_report(report_path, paths, other, args)


def parse_arguments() -> argparse.Namespace:
    parser = cli.Parser(__doc__)
    add = parser.add_argument_group("input and output").add_argument
    add("sources", nargs="*", type=cli.parse_path, metavar="RUN_OR_CHECKPOINT", help="one or more")
    add("--all", action="store_true", help="analyse every checkpoint of a run")
    add("--out", metavar="FILE", help="the report to create or extend (default: RUN/fourier.json)")

    add = parser.add_argument_group("additional analyses").add_argument
    add("--against", type=cli.parse_path, metavar="OTHER", help="swap and patch with a checkpoint")
    add(
        "--stages",
        nargs="*",
        action=cli.ExtendAction,
        metavar="STAGE",
        help="intervene at these stages, or at all if none is named",
    )
    add("--refit", action="store_true", help="fit a new readout on the training pairs")

    add = parser.add_argument_group("instead of an analysis").add_argument
    add("--film", action="store_true", help="write story.gif and story.npz for each run")
    add("--lookup-table", action="store_true", help="score a table of the training answers")

    add = parser.add_argument_group("computation").add_argument
    add(
        "--seed",
        type=cli.parse_non_negative_int,
        default=0,
        metavar="N",
        help="the seed of the random edits (default: 0)",
    )
    add(
        "--threads",
        type=cli.parse_count,
        metavar="N",
        help="CPU threads (default: 1 for a small model, otherwise all)",
    )

    args = parser.parse_args()
    if args.stages:
        args.stages = " ".join(args.stages).lower().replace(",", " ").split()
    return args


def reject_flags(args: argparse.Namespace, mode: str, names: Sequence[str]) -> None:
    """Reject the flags among `names` that were given, since `mode` would ignore them."""
    for name in names:
        if getattr(args, name) not in (None, False, 0):
            raise UsageError(f"--{name} has no effect with {mode}: remove one of them")


def main() -> None:
    args = parse_arguments()
    runtime.flush_subnormals()
    runtime.set_thread_count(args.threads)
    analysis_flags = ("out", "all", "against", "refit", "stages")
    if args.lookup_table:
        reject_flags(args, "--lookup-table", [*analysis_flags, "film"])
        if args.sources:
            raise UsageError(f"--lookup-table reads no run, but {args.sources[0]} was given")
        table = build_lookup_table(train.configure(seed=args.seed))
        fourier_report.print_lookup_table(table.scores())
    elif not args.sources:
        raise UsageError("name a run directory or a checkpoint, such as runs/small/muon_seed0")
    elif args.film:
        reject_flags(args, "--film", [*analysis_flags, "seed"])
        write_animations(args.sources, args.threads)
    else:
        analyse_sources(args)


if __name__ == "__main__":
    cli.run_main(main)
