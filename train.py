"""Train a tiny transformer on modular arithmetic: it memorizes, groks, and then collapses.

    python train.py --preset small                   grokking and a collapse in under a minute
    python train.py --opt muon                       the paper's selected run
    python train.py --opt stable-muon                the same, with the freeze that prevents it
    python train.py --preset small --seed 0 1 2 3    a sweep: several runs, and their comparison

The same command again resumes, and a larger --steps extends. All of the training is in this file
and in muon.py: change any line, and that is what runs. grok_collapse/ has flags and storage.
"""

if __name__ == "__main__":  # OpenMP reads its settings when PyTorch is imported
    from grok_collapse.cli import configure_process

    configure_process()

import copy
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

import muon
from grok_collapse import (
    cli,
    console,
    flags,
    identity,
    metrics,
    outcomes,
    run_directory,
    runtime,
    schemas,
    serialization,
    storage,
    sweep,
    verification,
)
from grok_collapse.cli import UsageError
from grok_collapse.config import (
    format_run_name,
    make_preset_config,
    match_choices,
    override_config,
    restore_config,
    setting,
)
from grok_collapse.metadata import RunMetadata, create_metadata, mark_custom_settings
from grok_collapse.schemas import Checkpoint, Collapse, LogRow, RunRecord, StoredConfig

# Each run keeps a copy of the code that made it.
SOURCE = {
    "train.py": identity.read_source(__file__),
    "muon.py": identity.read_source(muon.__file__),
}

# ---------------------------------------------------------------------------------------- settings

PARTS = ("token", "position", "readout", "hidden")  # of the model; "hidden" is all the rest


@dataclass(frozen=True)
class Config:
    """Each field is also a flag. The defaults are the paper's run, and `small` replaces them under
    --preset small. `arm` marks what branch.py may change in mid-run. `choices=lambda: X` refers to
    a dict further down, so an entry that you add to that dict is a choice too."""

    opt: str = setting("muon", "the optimizer", choices=lambda: OPTIMIZERS, arm=True)
    preset: str = setting("paper", "the size, which other flags override", choices="paper small")
    p: int = setting(113, "the modulus", small=41, within=(2, 512))
    op: str = setting("add", "the operation on a and b", choices=lambda: OPERATIONS)
    train_frac: float = setting(0.3, "the fraction of pairs to train on", small=0.5, within=(0, 1))
    d_model: int = setting(128, "the residual stream's width", small=48, within=(4, 1024))
    depth: int = setting(1, "the number of blocks", within=(1, 16))
    seed: int = setting(0, "sets the split and the initial weights", within=(0, 2**32 - 1))
    steps: int = setting(100_000, "the number of updates", small=6000)
    batch_size: int = setting(0, "training pairs in each update; 0 is all of them", arm=True)
    eval_every: int = setting(100, "steps between evaluations", small=25, within=(1, 10**9))
    checkpoint_every: int = setting(1000, "steps between saves", small=250, within=(1, 10**9))
    lr: float = setting(0.03, "the hidden matrices' learning rate; under adamw, all", arm=True)
    wd: float = setting(0.1, "the hidden matrices' weight decay; under adamw, all", arm=True)
    momentum: float = setting(0.95, "Muon's momentum", below=1, arm=True)
    ns_steps: int = setting(5, "Muon's Newton-Schulz iterations", within=(0, 100), arm=True)
    embed_lr: float = setting(1e-3, "the embeddings' learning rate", small=4e-3, arm=True)
    embed_wd: float = setting(1.0, "the embeddings' weight decay", arm=True)
    readout_lr: float = setting(2.5e-4, "the readout's learning rate", small=1e-3, arm=True)
    readout_wd: float = setting(1.0, "the readout's weight decay", arm=True)
    beta1: float = setting(0.9, "AdamW's momentum", below=1, arm=True)
    beta2: float = setting(0.999, "AdamW's second-moment decay", small=0.996, below=1, arm=True)
    eps: float = setting(1e-8, "added to the root of AdamW's second moment", arm=True)
    amsgrad: bool = setting(False, "AdamW divides by its largest second moment so far", arm=True)
    warmup: int = setting(0, "steps over which every learning rate rises linearly", arm=True)
    decay_steps: int = setting(0, "the step at which a cosine decay reaches 0; 0 is off", arm=True)
    clip: float = setting(0.0, "the maximum norm of the gradient; 0 is off", arm=True)
    freeze: tuple[str, ...] = setting((), "the parts to freeze", choices=lambda: PARTS, arm=True)
    freeze_at: int | None = setting(None, "freeze at this step, grokked or not", arm=True)
    freeze_delay: int = setting(2000, "or freeze this long after grokking", small=500, arm=True)
    loss: str = setting("stock", "the training loss", choices=lambda: LOSSES, arm=True)
    label_smoothing: float = setting(0.0, "the target's fraction spread evenly", below=1, arm=True)
    norm: str = setting("none", "normalization, without gains", choices="none rms")
    dtype: str = setting("float32", "of weights and arithmetic", choices="float32 float64")
    forward: str = setting("fast", "textbook skips no work", choices="fast textbook", arm=True)
    device: str = setting("cpu", "only cpu repeats bit for bit", choices="cpu cuda mps")
    tag: str = setting("", "a label for your edit of the code, in run names and comparisons")

    @property
    def train_size(self) -> int:
        pair_count = self.p * (self.p - 1 if self.op == "div" else self.p)
        return math.floor(round(self.train_frac * pair_count, 6))  # 0.29 * 100 is 28.999...

    def get_lr_multiplier(self, step: int) -> float:
        """The schedule, for the update from `step`. The paper has none, so by default it is 1."""
        if step < self.warmup:
            return (step + 1) / self.warmup
        if not self.decay_steps:
            return 1.0
        progress = min(1, (step - self.warmup) / (self.decay_steps - self.warmup))
        return (1 + math.cos(math.pi * progress)) / 2


def configure(opt: str = Config.opt, preset: str = Config.preset, **settings: Any) -> Config:
    """Apply the preset, then the optimizer's own defaults, then `settings`, and validate them."""
    config = make_preset_config(Config, opt, preset)
    if config.opt == "adamw":  # the paper's baseline: one learning rate for all, and more decay
        config = replace(config, lr=config.embed_lr, readout_lr=config.embed_lr)
        config = replace(config, wd=3.0, embed_wd=3.0, readout_wd=3.0)
    elif config.opt == "muon-no-ns":
        config = replace(config, lr=0.3, wd=0.01)
    elif config.opt == "stable-muon":
        config = replace(config, freeze=("token", "position", "readout"))
    return override_config(config, **settings)


# -------------------------------------------------------------------------------------------- data

type Operation = Callable[[Tensor, Tensor], Tensor]  # every a and b -> the answers, before mod p


def divide_mod_p(a: Tensor, b: Tensor) -> Tensor:
    p = int(b.max()) + 1  # an operation receives all the pairs at once
    inverses = torch.tensor([pow(n, p - 2, p) for n in range(p)])  # Fermat: n^(p-1) = 1 mod p
    return a * inverses[b]


OPERATIONS: dict[str, Operation] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": divide_mod_p,
}


class Pairs:
    """N examples "a b =" with their answers. Numbers are their own tokens, and token p is "="."""

    def __init__(self, index: Tensor, p: int, answers: Tensor) -> None:
        self.index = index  # (N,): pair (a, b) has index a p + b
        self.p = p
        self.a = index // p
        self.b = index % p
        self.tokens = torch.stack([self.a, self.b, torch.full_like(index, p)], 1)  # (N, 3)
        self.answers = answers  # (N,)

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, rows: Tensor | slice) -> Pairs:
        return Pairs(self.index[rows], self.p, self.answers[rows])

    def to(self, device: torch.device | str) -> Pairs:
        return Pairs(self.index.to(device), self.p, self.answers.to(device))


def make_data(config: Config) -> tuple[Pairs, Pairs, Pairs]:
    """Return the training pairs, the test pairs, and the grid: all the pairs, in order."""
    p = config.p
    index = torch.arange(p * p)
    try:
        answers = torch.as_tensor(OPERATIONS[config.op](index // p, index % p)) % p
    except (ValueError, IndexError) as error:  # such as a lookup in a table of another size
        raise UsageError(f"--op {config.op} fails at p = {p}: {error}") from error
    if answers.shape != index.shape or answers.is_floating_point():
        actual = f"{answers.dtype} of shape {tuple(answers.shape)}"
        raise UsageError(f"--op {config.op} must return an integer for each pair, not {actual}")
    grid = Pairs(index, p, answers.long())
    shuffled = grid[torch.randperm(p * p, generator=torch.Generator().manual_seed(config.seed))]
    if config.op == "div":  # b = 0 has no answer
        grid = grid[grid.b > 0]
        shuffled = shuffled[shuffled.b > 0]
    return shuffled[: config.train_size], shuffled[config.train_size :], grid


# -------------------------------------------------------------------------------------------- model

# The model is fast because it computes nothing twice. Until attention mixes them, a position has
# only p + 1 possible inputs, so its tensors are *tables*, with a row for each token. `rows[i]` says
# which row of position i's tensors each example uses:
#   (N,)  its token, for a table
#   (1,)  the one row that all share, as with "=", which then broadcasts
#   None  no lookup, because each example already has its own row
type Rows = Tensor | None

# The forward pass gives each named stage to an `edit` function, and continues with the result.
# Training changes nothing there. fourier.py uses it to read or replace a stage.
type Edit = Callable[[str, Tensor], Tensor]

HEADS = 4


def keep_stage(stage: str, value: Tensor) -> Tensor:
    return value


def look_up(x: Tensor, rows: Rows) -> Tensor:
    """Select a row for each example. Unlike x[rows], its gradient is the same on every CPU run."""
    return x if rows is None else x.index_select(0, rows)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return runtime.linear(x, self.weight, self.bias)  # F.linear, but faster on a recent AMD


def make_norm(config: Config) -> nn.Module:
    if config.norm == "rms":
        return nn.RMSNorm(config.d_model, eps=1e-6, elementwise_affine=False)
    return nn.Identity()


class QKV(NamedTuple):
    """The queries, keys and values of one position."""

    q: Tensor  # (rows, head, d/HEADS)
    k: Tensor
    v: Tensor


class Block(nn.Module):
    """Attention and an MLP. Each reads the residual stream x, and adds its output to it."""

    def __init__(self, config: Config, name: str) -> None:
        super().__init__()
        self.name = name
        d = config.d_model
        if d % HEADS:
            raise UsageError(f"--d-model must be a multiple of the {HEADS} heads, not {d}")
        self.attn_norm = make_norm(config)
        self.qkv = Linear(d, 3 * d, bias=False)
        self.softmax = nn.Softmax(0)  # a layer, so that a hook can read the attention weights
        self.attn_out = Linear(d, d, bias=False)
        self.mlp_norm = make_norm(config)
        self.mlp_in = Linear(d, 4 * d, bias=False)
        self.mlp_out = Linear(4 * d, d, bias=False)

    def project_qkv(self, x: Tensor) -> list[QKV]:
        """Return a QKV for each position of x, (rows, positions, d)."""
        by_head = len(x), -1, HEADS, x.shape[-1] // HEADS
        parts = self.qkv(self.attn_norm(x)).view(by_head).unbind(1)  # q, k, v of each in turn
        return [QKV(*parts[i : i + 3]) for i in range(0, len(parts), 3)]

    def attend(self, position: int, qkv: list[QKV], rows: list[Rows]) -> Tensor:
        """One position attends to itself and to those before it: (N, d), the heads side by side."""
        q = look_up(qkv[position].q, rows[position])
        visible = range(position + 1)
        if len(q) == 1:  # one query for all, as "=" has in block 0: score the distinct keys
            dots = [look_up((q * qkv[i].k).sum(-1), rows[i]) for i in visible]
        else:
            dots = [(q * look_up(qkv[i].k, rows[i])).sum(-1) for i in visible]
        scores = torch.stack(torch.broadcast_tensors(*dots))  # (visible, N, head)
        weights = self.softmax(scores / math.sqrt(q.shape[-1]))[..., None].unbind()
        values = [look_up(qkv[i].v, rows[i]) for i in visible]
        heads = weights[0] * values[0]  # (N, head, d/HEADS)
        for i in visible[1:]:
            heads = heads.addcmul_(weights[i], values[i])
        return heads.flatten(1)

    def forward(
        self, x: Tensor, positions: list[int], qkv: list[QKV], rows: list[Rows], edit: Edit
    ) -> Tensor:
        """x is the residual stream at `positions`: (rows, positions, d). `qkv` and `rows` have an
        entry for each of a, b and "="."""
        if positions == [0]:  # position 0 attends only to itself, so it can stay a table
            rows = [None]
        heads = torch.stack([self.attend(position, qkv, rows) for position in positions], 1)
        x = look_up(x, rows[positions[0]]) + edit(f"{self.name}.attn_write", self.attn_out(heads))
        x = edit(f"{self.name}.post_attn", x)  # (rows, positions, d)
        neurons = F.relu(self.mlp_in(self.mlp_norm(x)))  # (rows, positions, 4d)
        neurons = edit(f"{self.name}.mlp_act", neurons)
        x = x + edit(f"{self.name}.mlp_write", self.mlp_out(neurons))
        return edit(f"{self.name}.post_block", x)


class Model(nn.Module):
    """A decoder with no biases and, by default, no normalization, read at the "=" position."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.is_textbook = config.forward == "textbook"  # or an edit needs it: see build_state
        p = config.p
        d = config.d_model
        self.token = nn.Embedding(p + 1, d)
        self.position = nn.Embedding(3, d)
        self.blocks: Any = nn.ModuleList([Block(config, "block0")])
        self.norm = make_norm(config)
        # The paper's deeper models have the one-block model's initial weights, so the readout is
        # drawn before the other blocks. As in the authors' runs, block 1 reuses its random numbers.
        with torch.random.fork_rng(devices=[]):
            self.readout = Linear(d, p, bias=False)
        self.blocks.extend(Block(config, f"block{n}") for n in range(1, config.depth))

    def forward(self, examples: Pairs | Tensor, edit: Edit | None = None) -> Tensor:
        """Return a logit for each possible answer: N pairs, or tokens (N, 3) -> (N, p)."""
        is_pairs = not isinstance(examples, Tensor)
        tokens = examples if isinstance(examples, Tensor) else examples.tokens
        rows: list[Rows]
        if edit or self.is_textbook:  # one stream, with every position of every example
            spans = [[0, 1, 2]]
            rows = [None, None, None]
        else:  # a stream for each position, which starts with a row for each token
            spans = [[0], [1], [2]]
            a, b, last = tokens.T.contiguous()
            rows = [a, b, last[:1] if is_pairs else last]  # all pairs end in "="
            tokens = torch.arange(self.config.p + 1, device=tokens.device)[:, None]  # (p + 1, 1)
        edit = edit or keep_stage
        positions = torch.arange(3, device=tokens.device)
        x = edit("input", self.token(tokens) + self.position(positions))  # (N or p + 1, 3, d)

        # Each stream attends to the others, so a block's q, k and v are computed for all first.
        streams = list(x.chunk(len(spans), 1))
        qkv = self.blocks[0].project_qkv(x)
        for block, next_block in pairwise(self.blocks):  # all but the last, so none at depth 1
            streams = [block(*pair, qkv, rows, edit) for pair in zip(streams, spans, strict=True)]
            qkv = [*next_block.project_qkv(stream) for stream in streams]
            rows = [rows[0], None, None]  # after attention, b and "=" have a row for each example
        x = self.blocks[-1](streams[-1], spans[-1], qkv, rows, edit)  # only "=" will be read
        final = edit("final", self.norm(x[:, -1]))  # (N, d), the residual at "="
        return self.readout(final)

    def textbook(self, tokens: Pairs | Tensor, edit: Edit = keep_stage) -> Tensor:
        """Run the forward pass with no work skipped."""
        return self(tokens, edit)

    @torch.no_grad()
    def predict(self, examples: Pairs | Tensor, edit: Edit | None = None) -> Tensor:
        """Run the forward pass in eval mode, without affecting the training."""
        with runtime.use_eval_mode(self):
            return self(examples, edit)

    def stages(self) -> list[str]:
        """Return the names that the forward pass gives to `edit`, in order."""
        values: dict[str, Tensor] = {}
        self.predict(self.token.weight.new_zeros(1, 3).long(), values.setdefault)
        return list(values)

    def weights(self, *parts: str) -> list[nn.Parameter]:
        """Return the parameters of some of the PARTS. A tied parameter is in both of its parts."""
        by_part: dict[str, list[nn.Parameter]] = {part: [] for part in PARTS}
        for name, weight in self.named_parameters(remove_duplicate=False):
            layer = name.split(".")[0]
            by_part[layer if layer in PARTS else "hidden"].append(weight)
        return list(dict.fromkeys(weight for part in parts for weight in by_part[part]))

    def matrices(self) -> list[nn.Parameter]:
        """Return the hidden matrices, which are what Muon trains."""
        return [weight for weight in self.weights("hidden") if weight.ndim == 2]


# -------------------------------------------------------------------------------------------- loss


def compute_training_loss(logits: Tensor, answers: Tensor, config: Config) -> Tensor:
    loss = LOSSES[config.loss](logits, answers)
    if loss.numel() != 1:
        shape = tuple(loss.shape)
        raise UsageError(f"--loss {config.loss} must return the mean, not shape {shape}")
    if smoothing := config.label_smoothing:
        loss = (1 - smoothing) * loss - smoothing * logits.log_softmax(-1).mean()
    return loss


# The default is PyTorch's stock cross-entropy. The next two are the same function, rounded better.
# Near a loss of 1e-7, float32 rounds the correct class's derivative, softmax - 1, to zero, while
# those of the wrong classes remain. The gradient stops summing to zero, which drives the collapse.


def compute_accurate_loss(logits: Tensor, answers: Tensor) -> Tensor:
    """Cross-entropy as log1p(the wrong classes' odds): 1 + tiny is never formed, nor rounded."""
    correct_index = answers[:, None]
    gaps = logits - logits.gather(1, correct_index)  # (N, p), 0 at the correct class
    # exp is slow below -87. The maximum is above 0, or a tie would get no gradient.
    odds = gaps.clamp(-87, 1).exp().scatter(1, correct_index, 0.0)
    stock = F.cross_entropy(logits, answers, reduction="none")  # (N,)
    is_correct = gaps.detach().amax(1) <= 0  # elsewhere the loss is large, and rounds well
    return torch.where(is_correct, odds.sum(1).log1p(), stock).mean()


def compute_zero_sum_loss(logits: Tensor, answers: Tensor) -> Tensor:
    """The stock loss, with each example's gradient shifted so that it sums to zero again."""

    def centre_gradient(grad: Tensor) -> Tensor:
        return (grad.double() - grad.double().mean(1, keepdim=True)).to(grad.dtype)

    if logits.requires_grad:
        logits = logits.view_as(logits)  # so that the hook is not left on the caller's tensor
        logits.register_hook(centre_gradient)
    return F.cross_entropy(logits, answers)


def compute_stablemax_loss(logits: Tensor, answers: Tensor) -> Tensor:
    """Softmax with a linearly growing function in place of exp (Prieto et al.)."""
    scores = torch.where(logits >= 0, logits + 1, 1 / (1 - logits.clamp(max=0)))
    return F.cross_entropy(scores.log(), answers)


LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "stock": lambda logits, answers: F.cross_entropy(logits, answers),
    "accurate": compute_accurate_loss,
    "zero-sum": compute_zero_sum_loss,
    "stablemax": compute_stablemax_loss,
}


def count_correct(logits: Tensor, answers: Tensor) -> Tensor:
    """Count on the logits' device. A NaN logit gives NaN, and not chance-level accuracy."""
    count = (runtime.argmax(logits) == answers).sum(dtype=torch.float32)
    return torch.where(logits.detach().amax().isnan(), math.nan, count)


def compute_accuracy(logits: Tensor, answers: Tensor) -> float:
    return count_correct(logits, answers).item() / answers.numel()  # exact at a threshold


# --------------------------------------------------------------------------------------- optimizers


def adamw(
    model: Model, config: Config, matrices: bool = False, leave_out: Collection[str] | str = ()
) -> Optimizer:
    """AdamW for all but the hidden matrices, and with `matrices` for those too. The parts in
    `leave_out` are left for another optimizer."""
    vectors = [weight for weight in model.weights("hidden") if weight.ndim != 2]  # if you add any
    candidates = [
        (model.weights("token", "position") + vectors, config.embed_lr, config.embed_wd),
        (model.weights("readout"), config.readout_lr, config.readout_wd),
    ]
    if matrices:
        candidates.insert(0, (model.matrices(), config.lr, config.wd))
    groups = []
    assigned = set(model.weights(*match_choices("leave_out", leave_out, PARTS)))
    for weights, lr, wd in candidates:
        params = [weight for weight in weights if weight not in assigned]
        groups.append(dict(params=params, lr=lr, weight_decay=wd))
        assigned.update(weights)  # so a readout that is tied to the embeddings trains as they do
    betas = config.beta1, config.beta2
    foreach = config.device != "cpu"  # it saves kernel launches
    return torch.optim.AdamW(
        groups, betas=betas, eps=config.eps, amsgrad=config.amsgrad, foreach=foreach
    )


def make_muon_and_adamw(
    model: Model, config: Config, orthogonalize: bool = True
) -> list[Optimizer]:
    options = config.lr, config.wd, config.momentum, orthogonalize, config.ns_steps
    return [muon.Muon(model.matrices(), *options), adamw(model, config)]


OPTIMIZERS: dict[str, Callable[[Model, Config], list[Optimizer]]] = {
    "muon": make_muon_and_adamw,
    "stable-muon": make_muon_and_adamw,  # `configure` gives it a freeze
    "adamw": lambda model, config: [adamw(model, config, matrices=True)],
    "muon-no-ns": lambda model, config: make_muon_and_adamw(model, config, orthogonalize=False),
}

# -------------------------------------------------------------------------------------------- state


@dataclass
class History:
    """What training has measured so far. Step s always means s finished updates."""

    event_interval: int  # the steps between the evaluations that the event rules count
    log: list[LogRow] = field(default_factory=list)  # a row per evaluation
    memorized_step: int | None = None
    grok_step: int | None = None
    freeze_step: int | None = None
    diverged_step: int | None = None
    has_memorized: bool = False  # at any one step; `memorized_step` needs five evaluations
    collapses: list[Collapse] = field(default_factory=list)  # before and after grokking
    has_all_collapses: bool = True  # False if an older file lacks those before grokking
    streak_start: dict[str, int] = field(default_factory=dict)  # see `update_streak`

    def get_row(self, step: int) -> LogRow | None:
        """Return the log's last row, if it is of `step`."""
        return self.log[-1] if self.log and self.log[-1]["step"] == step else None

    def get_events(self) -> schemas.Events:
        """The paper counts collapses from the grok step, so earlier ones are listed separately."""
        grok_step = math.inf if self.grok_step is None else self.grok_step
        early = [collapse for collapse in self.collapses if collapse["step"] < grok_step]
        return {
            "memorized_step": self.memorized_step,
            "grok_step": self.grok_step,
            "freeze_step": self.freeze_step,
            "diverged_step": self.diverged_step,
            "collapses": self.collapses[len(early) :],
            "early_collapses": early if early or self.has_all_collapses else None,
        }

    def state_dict(self) -> schemas.StoredHistory:
        return {
            **copy.deepcopy(self.get_events()),
            "rule_every": self.event_interval,
            "log": list(self.log),
            "has_memorized": self.has_memorized,
            "streak_start": dict(self.streak_start),
        }

    def load_state_dict(self, stored: schemas.StoredHistory) -> None:
        self.event_interval = stored["rule_every"]
        self.log = list(stored["log"])
        self.memorized_step = stored["memorized_step"]
        self.grok_step = stored["grok_step"]
        self.freeze_step = stored["freeze_step"]
        self.diverged_step = stored["diverged_step"]
        self.has_memorized = stored["has_memorized"]
        self.collapses = copy.deepcopy(outcomes.list_all_collapses(stored))
        self.has_all_collapses = stored["early_collapses"] is not None
        self.streak_start = dict(stored["streak_start"])


@dataclass
class State:
    """A run after `step` updates. `copy.deepcopy(state)` is another run with the same future."""

    model: Model
    optimizers: list[Optimizer]
    train_set: Pairs
    test_set: Pairs
    grid: Pairs
    history: History
    metadata: RunMetadata  # for the stored files: the code, the machine, the parent run
    step: int = 0
    loss: Tensor | None = None  # of the latest training pass, on its batch
    train_loss: float = math.nan  # this and train_acc are of the whole training set, in eval mode
    train_acc: float = math.nan
    can_reuse_logits: bool | None = None  # see `update_train_metrics`
    buffers_before_forward: dict[str, Tensor] | None = None  # see `run_training_pass`
    previous_weights: dict[Tensor, Tensor] = field(default_factory=dict)  # one update ago
    loaded_update_norms: dict[str, float] = field(default_factory=dict)

    @property
    def config(self) -> Config:
        return self.model.config

    @property
    def is_finished(self) -> bool:
        return self.step >= self.config.steps or self.history.diverged_step is not None

    @property
    def frozen_parts(self) -> tuple[str, ...]:
        return () if self.history.freeze_step is None else self.config.freeze

    @property
    def latest_lr_multiplier(self) -> float:
        return self.config.get_lr_multiplier(max(0, self.step - 1))

    def get_update_norms(self) -> dict[str, float]:
        """Return the latest update's norms. A checkpoint has no gradients, so it stores these."""
        if not self.previous_weights:
            return dict(self.loaded_update_norms)
        return metrics.compute_update_norms(self.model, self.previous_weights)

    def state_dict(self) -> Checkpoint:
        """Return a copy of the run as plain data on the CPU."""
        task = serialization.hash_examples(self.train_set, self.test_set)
        metadata = self.metadata.state_dict(self.optimizers, self.step, self.config.device, task)
        checkpoint: Checkpoint = {
            "config": cast(StoredConfig, asdict(self.config)),
            "step": self.step,
            "model": serialization.serialize_value(self.model.state_dict()),
            "buffers_before_forward": serialization.serialize_value(self.buffers_before_forward),
            "optimizers": [serialization.serialize_moments(o) for o in self.optimizers],
            "optimizer_options": [serialization.serialize_options(o) for o in self.optimizers],
            "history": {**self.history.state_dict(), **metadata, "norms": self.get_update_norms()},
            "output": serialization.compute_sample_output(self.model, self.test_set),
        }
        if "op" in self.metadata.custom:  # format 2 could store examples that no setting makes
            datasets = {"train_set": self.train_set, "test_set": self.test_set, "grid": self.grid}
            checkpoint["data"] = {
                name: {"index": pairs.index.cpu(), "answers": pairs.answers.cpu()}
                for name, pairs in datasets.items()
            }
        return checkpoint

    def load_state_dict(self, checkpoint: Checkpoint) -> None:
        """Restore a checkpoint into a state that `build_state` made. The settings stay as built."""
        self.step = checkpoint["step"]
        serialization.load_model(self.model, checkpoint)
        serialization.load_optimizers(self.optimizers, checkpoint)
        self.history.load_state_dict(checkpoint["history"])
        self.metadata.load_state_dict(checkpoint["history"], self.optimizers, self.step)
        self.buffers_before_forward = copy.deepcopy(checkpoint["buffers_before_forward"])
        self.previous_weights = {}
        self.loaded_update_norms = dict(checkpoint["history"]["norms"])
        for name, pairs in checkpoint.get("data", {}).items():
            dataset = Pairs(pairs["index"], self.config.p, pairs["answers"])
            setattr(self, name, dataset.to(self.config.device))

    def __deepcopy__(self, memo: dict[int, Any]) -> State:
        serialization.copy_into_memo(self.model, self.optimizers, memo)
        fields: dict[str, Any] = {**vars(self), "loss": None}  # an autograd graph cannot be copied
        return State(**copy.deepcopy(fields, memo))


def build_state(config: Config) -> State:
    """Return the state at step 0. A load, a resume and a fork restore a checkpoint into it."""
    with runtime.seed_rng(config.seed):
        model = Model(config).to(getattr(torch, config.dtype))
        train_set, test_set, grid = make_data(config)
        # An edit such as dropout or BatchNorm needs a row for every example.
        model.is_textbook = model.is_textbook or verification.requires_textbook_pass(model, grid)
        optimizers = OPTIMIZERS[config.opt](model.to(config.device), config)
    verification.validate_optimizers(optimizers, model)
    runtime.retain_freed_memory()
    return State(
        model=model,
        optimizers=list(optimizers),
        train_set=train_set.to(config.device),
        test_set=test_set.to(config.device),
        grid=grid.to(config.device),
        history=History(config.eval_every),
        metadata=create_metadata(config, optimizers, SOURCE),
    )


# ------------------------------------------------------------------------------------------- events

MEMORIZED_ACCURACY = 0.999
COLLAPSED_ACCURACY = 0.9
RECOVERED_ACCURACY = 0.99
EARLY_COLLAPSE_TEST_STEPS = 100


def update_events(state: State) -> None:
    """Apply the paper's definitions at this step, before its update. It may be called twice."""
    history = state.history
    config = state.config
    if not math.isfinite(state.train_loss):
        history.diverged_step = state.step
        return

    # Memorizing and grokking date from the first of five consecutive evaluations that pass.
    is_memorized = state.train_acc >= MEMORIZED_ACCURACY
    history.has_memorized |= is_memorized
    if state.step % history.event_interval == 0:
        if history.memorized_step is None:
            history.memorized_step = update_streak(state, "memorized", is_memorized, intervals=4)
        if history.grok_step is None:
            is_solved = get_test_accuracy(state) >= outcomes.SOLVED_ACCURACY
            history.grok_step = update_streak(state, "grok", is_solved, intervals=4)

    freeze_at = config.freeze_at
    if freeze_at is None and history.grok_step is not None:
        freeze_at = history.grok_step + config.freeze_delay
    is_freeze_due = freeze_at is not None and state.step >= freeze_at
    if config.freeze and is_freeze_due and history.freeze_step is None:
        history.freeze_step = state.step

    if history.has_memorized or history.grok_step is not None or "grok" in history.streak_start:
        update_collapses(state)


def update_collapses(state: State) -> None:
    """A collapse is both accuracies below 90%. It often fits between two evaluations, so this runs
    at every step."""
    history = state.history
    collapse = None
    if history.collapses and history.collapses[-1]["recovered_step"] is None:
        collapse = history.collapses[-1]

    if state.train_acc < COLLAPSED_ACCURACY:
        if collapse is None:
            if get_test_accuracy(state) >= COLLAPSED_ACCURACY:
                return
            collapse = Collapse(
                step=state.step, min_train_acc=1.0, min_test_acc=1.0, recovered_step=None
            )
            history.collapses.append(collapse)
        collapse["min_train_acc"] = min(collapse["min_train_acc"], state.train_acc)
        # Before grokking a collapse can last indefinitely, and a test pass doubles the step time.
        is_recent = state.step < collapse["step"] + EARLY_COLLAPSE_TEST_STEPS
        if is_recent or history.grok_step is not None or state.step % history.event_interval == 0:
            collapse["min_test_acc"] = min(collapse["min_test_acc"], get_test_accuracy(state))

    if collapse:  # it ends after a whole interval above 99%, so an oscillation counts once
        is_recovered = state.train_acc > RECOVERED_ACCURACY
        collapse["recovered_step"] = update_streak(state, "recovered", is_recovered, intervals=1)
        if history.streak_start.get("grok") == state.step:
            # Grokking ends it too, or the next collapse could be taken for part of this early one.
            collapse["recovered_step"] = history.streak_start.get("recovered", state.step)


def update_streak(state: State, name: str, condition: bool, intervals: int) -> int | None:
    """Return the first step of the streak of `condition` once it spans `intervals`, else None."""
    if not condition:
        state.history.streak_start.pop(name, None)
        return None
    first_step = state.history.streak_start.setdefault(name, state.step)
    is_long_enough = state.step - first_step >= intervals * state.history.event_interval
    return first_step if is_long_enough else None


# ------------------------------------------------------------------------------------ step and loop


def get_step_seed(state: State, is_backward: bool) -> int:
    """Each half of each step has its own seed, so that minibatches and dropout resume exactly."""
    return (state.config.seed * 2_654_435_761 + 2 * state.step + is_backward + 2**31) % 2**32


def run_training_pass(state: State) -> tuple[Tensor, Tensor]:
    """Return the logits and the loss on this step's batch, by default every training pair."""
    # A resume repeats its step's pass. Buffers, if you add any, must advance only once.
    buffers = serialization.copy_buffers(state.model)
    is_repeat = state.buffers_before_forward is not None
    if state.buffers_before_forward is None:
        state.buffers_before_forward = buffers
    else:
        serialization.load_buffers(state.model, state.buffers_before_forward)

    with runtime.seed_rng(get_step_seed(state, is_backward=False), state.config.device):
        batch = state.train_set
        if state.config.batch_size:
            batch = batch[torch.randperm(len(batch))[: state.config.batch_size]]
        logits = state.model(batch)
        loss = compute_training_loss(logits, batch.answers, state.config)
    if is_repeat:
        serialization.load_buffers(state.model, buffers)
    return logits, loss


def update_train_metrics(state: State, logits: Tensor, loss: Tensor) -> None:
    """The events are defined on the whole training set in eval mode. Without minibatches or dropout
    the training pass is exactly that, and no second pass is needed. Each evaluation checks this."""
    answers = state.train_set.answers
    is_check_due = state.can_reuse_logits is None or state.step % state.config.eval_every == 0
    if is_check_due or not state.can_reuse_logits:
        eval_logits = state.model.predict(state.train_set)
        if is_check_due:
            state.can_reuse_logits = torch.equal(logits, eval_logits)
        logits = eval_logits
        loss = compute_training_loss(logits, answers, state.config)
    # This is the step's only transfer from a GPU to the host.
    values = torch.stack([loss.detach().reshape(()), count_correct(logits, answers)])
    state.train_loss, correct_count = values.tolist()
    state.train_acc = correct_count / len(answers)


def run_forward(state: State, should_log: bool = True) -> Tensor:
    """The first half of a step: compute the loss, and update the log and the events."""
    logits, state.loss = run_training_pass(state)
    update_train_metrics(state, logits, state.loss)
    is_row_due = state.step % state.config.eval_every == 0 and not state.history.get_row(state.step)
    if should_log and is_row_due and math.isfinite(state.train_loss):
        state.history.log.append(evaluate(state))
    update_events(state)
    return state.loss


def step(state: State, loss: Tensor | None = None) -> None:
    """Apply one optimizer update. If `loss` is None, compute it from `config.loss`."""
    is_outside_loop = loss is None or loss is not state.loss
    if is_outside_loop:  # the caller may have edited param_groups since the previous update
        state.metadata.record_edits(state.optimizers, state.step)
    if loss is None:
        loss = run_forward(state)
    elif loss is not state.loss:
        run_forward(state)  # so that the log and the events continue under the caller's loss
        state.metadata.record_custom_loss(state.step)
    state.previous_weights = {w: w.detach().clone() for w in state.model.parameters()}  # to log
    with runtime.seed_rng(get_step_seed(state, is_backward=True), state.config.device):
        state.model.zero_grad()
        loss.backward()
        freeze_weights(state)
        if state.config.clip:
            nn.utils.clip_grad_norm_(state.model.parameters(), state.config.clip)
        for optimizer in state.optimizers:
            step_optimizer(optimizer, state.config.get_lr_multiplier(state.step))
    torch.clear_autocast_cache()  # under a caller's autocast, it would hold the old weights
    state.buffers_before_forward = None
    state.step += 1
    if is_outside_loop:
        state.metadata.record_edits(state.optimizers, state.step)


def freeze_weights(state: State) -> None:
    """The paper's mitigation: some steps after grokking, the frozen parts get no more updates."""
    if state.frozen_parts:
        for weight in state.model.weights(*state.frozen_parts):
            weight.grad = None  # a zero gradient would still let momentum and decay move it


def step_optimizer(optimizer: Optimizer, lr_multiplier: float) -> None:
    """Call `optimizer.step()`, with every learning rate multiplied for this step only."""
    rates = [(group, group["lr"]) for group in optimizer.param_groups if lr_multiplier != 1]
    for group, lr in rates:
        group["lr"] = lr * lr_multiplier
    optimizer.step()
    for group, lr in rates:
        group["lr"] = lr


def loop(state: State) -> Iterator[State]:
    """Train to `config.steps`, yielding the state at every step, the first and the last included.

    The caller may read or deep-copy it. To change it, leave the loop and start another.
    """
    state.metadata.record_edits(state.optimizers, state.step)  # of param_groups, between loops
    try:
        while True:
            loss = run_forward(state)
            yield state
            if state.is_finished:
                break
            step(state, loss)
    finally:
        state.metadata.record_edits(state.optimizers, state.step)


# --------------------------------------------------------------------------------------- evaluation

# More columns for the log: METRICS["name"] = lambda state: ... Each runs in eval mode.
METRICS: dict[str, Callable[[State], object]] = {}


def get_test_accuracy(state: State) -> float:
    if row := state.history.get_row(state.step):
        return row["test_acc"]
    return compute_accuracy(state.model.predict(state.test_set), state.test_set.answers)


def evaluate(state: State) -> LogRow:
    """Return one row of the log."""
    train = metrics.compute_outputs(state.model, state.train_set)
    test = metrics.compute_outputs(state.model, state.test_set)
    with runtime.use_eval_mode(state.model):
        row: dict[str, object] = {
            "step": state.step,
            "train_loss": compute_training_loss(train.logits, train.answers, state.config).item(),
            "train_acc": compute_accuracy(train.logits, train.answers),
            "test_loss": F.cross_entropy(test.logits, test.answers).item(),
            "test_acc": compute_accuracy(test.logits, test.answers),
            **compute_warning_signs(state, train, test),
            **metrics.compute_norm_columns(state.model, state.get_update_norms()),
        }
        for name, compute_metric in METRICS.items():
            if name in row:
                raise UsageError(f"METRICS[{name!r}] has the name of a built-in column")
            row[name] = compute_metric(state)
    return serialization.serialize_row(row)


def compute_warning_signs(
    state: State, train: metrics.Outputs, *others: metrics.Outputs
) -> dict[str, float | None]:
    """Measure what grows before a collapse. The mean residual is over `train` and any `others`."""
    row = metrics.compute_rounding_errors(
        partial(compute_training_loss, config=state.config), train
    )
    if state.metadata.has_custom_loss(state.step):  # the update did not use this gradient
        row["logit_grad_error"] = None
    row["mean_residual_norm"] = metrics.compute_mean_residual_norm(train, *others)
    row["readout_sharpness"] = None
    if is_sharpness_defined(state, "readout"):
        row["readout_sharpness"] = metrics.compute_readout_sharpness(
            state.model.readout, state.optimizers, train, state.latest_lr_multiplier
        )
    return row


def is_sharpness_defined(state: State, part: str) -> bool:
    """Sharpness is defined for a part that is being trained on softmax cross-entropy."""
    return (
        part not in state.frozen_parts
        and any(weight.requires_grad for weight in state.model.weights(part))
        and not state.metadata.has_custom_loss(state.step)
        and metrics.is_cross_entropy(LOSSES[state.config.loss], state.config.p)
    )


def record(state: State) -> RunRecord:
    """Return the run so far as run.json holds it, with a last row for the current step."""
    history = state.history
    metadata = state.metadata
    rows = history.log if history.get_row(state.step) else [*history.log, evaluate(state)]
    run_identity = metadata.get_identity(state.optimizers, state.step, state.config.device)
    config = mark_custom_settings(cast(StoredConfig, asdict(state.config)), run_identity["custom"])
    optimizer_names = serialization.get_class_names(state.optimizers)
    if optimizer_names != metadata.optimizer_names:  # they were replaced by hand
        config["opt"] = "custom"
    return {
        "config": config,
        "optimizers": optimizer_names,
        "forward": "textbook" if state.model.is_textbook else "fast",
        **run_identity,
        "summary": outcomes.summarize_run(history.get_events(), rows, metadata.ms_per_step),
        "log": cast(schemas.Log, schemas.to_columns(rows)),
    }


# -------------------------------------------------------------------- starting, saving and resuming

# The training ends above. The rest starts a run, saves it to a directory, and restores it.


def run_trial(config: Config, checkpoint: Checkpoint | None, step_count: int) -> verification.Trial:
    """Build a state, restore `checkpoint` if there is one, and take some steps."""
    state = build_state(config)
    if checkpoint:
        state.load_state_dict(checkpoint)
    return advance_trial(state, step_count)


@torch.enable_grad()
def advance_trial(state: State, step_count: int) -> verification.Trial:
    losses = []
    for _ in range(step_count):
        step(state, run_forward(state, should_log=False))
        losses.append(state.train_loss)
    get_row = partial(evaluate, state)
    return verification.Trial(losses, state.state_dict(), state.model, state.optimizers, get_row)


def verify_restorable(state: State, config: Config) -> list[float]:
    """Verify that `config` and a checkpoint rebuild `state`, and return its next losses."""
    verification.validate_serializable(state.optimizers)
    expected = advance_trial(copy.deepcopy(state), identity.FINGERPRINT_STEP_COUNT)
    verification.verify_resume(expected, config, state.state_dict(), run_trial)
    return expected.losses


def start(config: Config) -> State:
    """Return a run at step 0, after checking that no setting is silently without effect."""
    runtime.validate_device(config.device)
    state = build_state(config)
    verification.validate_logit_shape(state.model, state.grid)
    defaults = configure(config.opt, config.preset)
    verification.verify_optimizer_settings(config, defaults, lambda c: run_trial(c, None, 1))
    verification.verify_freeze(config, run_trial)
    return state


def load(path: str | Path) -> State:
    """Return the state in a checkpoint, on the CPU."""
    path = cli.parse_path(path)
    checkpoint = schemas.read_checkpoint(path)
    config = restore_config(Config, checkpoint["config"], path)
    verification.verify_checkpoint(config, checkpoint, path, run_trial)
    state = build_state(config)
    state.load_state_dict(checkpoint)
    return state


def run_name(config: Config) -> str:
    """Return a name such as muon_lr=0.01_seed0: the optimizer, the changed settings, the seed."""
    return format_run_name(config, defaults=configure(config.opt, config.preset))


def verify_and_identify_run(state: State) -> None:
    """Record what the step computes, by which a directory and a comparison recognize this run."""
    losses = verify_restorable(state, state.config)
    state.metadata.fingerprint = verification.compute_fingerprint(state.config, None, run_trial)
    if state.step == (state.metadata.fork["step"] if state.metadata.fork else 0):
        state.metadata.first_losses = losses
    state.metadata.record_manual_origin(state.model, state.optimizers, state.step)


def run(state: State, folder: str | Path, resume: bool = False) -> RunRecord:
    """Train `state` with a printed table, saving to `folder` and continuing from what it holds.
    With `resume`, continue even if the code has changed."""
    directory = cli.parse_path(folder)
    config = state.config
    verify_and_identify_run(state)
    with storage.lock_directory(directory):
        progress = run_directory.find_progress(
            directory, config, state.state_dict(), run_trial, resume
        )
        if progress.checkpoint:
            state.load_state_dict(progress.checkpoint)
        run_directory.print_progress(directory, progress, state.step, config.device)
        if progress.record_of_other_code:
            return progress.record_of_other_code

        identity.write_source(state.metadata.source, directory)
        writer = run_directory.RunWriter(
            directory, run_name(config), config, run_trial, state.step, progress.logged_step
        )
        table = console.ProgressTable(config, state.step, state.history.get_events())
        with cli.defer_interrupts() as interrupts:  # so that Ctrl-C saves first
            for _ in loop(state):
                is_last = state.is_finished or bool(interrupts)
                writer.update_metadata(state.metadata, state.model, state.step)
                if is_last or table.is_row_due(state.step, state.history.collapses):
                    table.print_row(state.history.get_row(state.step) or evaluate(state))
                table.print_new_events(state.history.get_events())
                if is_last or writer.is_save_due(state.step):
                    writer.save(record(state), state.state_dict, is_last)
                if is_last:
                    break
    return record(state)


def main() -> None:
    requests, args = flags.parse_flags(__doc__, configure)
    configs = [configure(**settings) for settings in requests]
    config = configs[0]
    runtime.flush_subnormals()
    if args.benchmark:
        runtime.set_thread_count(args.threads or 1)
        for config in configs:
            console.print_benchmark(config, lambda c: loop(start(c)))
    elif len(configs) > 1 or args.list:
        runs = map(sweep.PlannedRun, requests, configs, map(run_name, configs), strict=True)
        sweep.run_sweep(list(runs), args, lambda c: loop(start(c)))
    else:
        runtime.set_thread_count(args.threads, config)
        directory = args.out or Path("runs", config.preset, run_name(config))
        console.print_summary(run(start(config), directory, args.resume), directory)


if __name__ == "__main__":
    cli.run_main(main)
