"""The experiment in one file: a tiny transformer memorizes a + b mod p, groks it, and collapses.

    python one_file.py              p = 41: about a minute on one core; writes one_file.png
    python one_file.py --freeze     mitigation: freeze the embeddings and readout after grokking
    python one_file.py --accurate   mitigation: the same loss, with less rounding error
    python one_file.py --paper --device cuda   the paper's size (p = 113) and learning rates

Muon's update has a constant norm, so the weights keep moving after grokking, and the loss reaches
1e-7. There, float32 rounding biases the loss's gradient. The bias grows the mean of the final
residuals, until one update of the readout changes every prediction.

It needs only torch and matplotlib, and also runs when pasted into a notebook cell.
"""

import argparse
import math
import os
import sys
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

HEADS = 4
IN_NOTEBOOK = "ipykernel" in sys.modules
Log = list[tuple[int, float, float, float]]  # step, loss, training accuracy, test accuracy


class Config(NamedTuple):
    """The defaults are the paper's run."""

    p: int = 113  # the modulus
    d_model: int = 128
    train_frac: float = 0.3
    embed_lr: float = 1e-3
    readout_lr: float = 2.5e-4
    beta2: float = 0.999
    freeze_delay: int = 2000  # steps from grokking to the freeze
    steps: int = 100_000


SMALL = Config(
    p=41,
    d_model=48,
    train_frac=0.5,
    embed_lr=4e-3,
    readout_lr=1e-3,
    beta2=0.996,
    freeze_delay=500,
    steps=6000,
)


class Model(nn.Module):
    """One block, with no biases and no normalization. It reads "a b =" and predicts at the "="."""

    def __init__(self, p: int, d: int) -> None:
        super().__init__()
        self.token = nn.Embedding(p + 1, d)  # token p is "="
        self.position = nn.Embedding(3, d)
        self.qkv = nn.Linear(d, 3 * d, bias=False)
        self.attn_out = nn.Linear(d, d, bias=False)
        self.mlp_in = nn.Linear(d, 4 * d, bias=False)
        self.mlp_out = nn.Linear(4 * d, d, bias=False)
        self.readout = nn.Linear(d, p, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.token(tokens) + self.position.weight  # (N, 3, d)
        q, k, v = self.qkv(x).view(len(x), 3, 3, HEADS, -1).unbind(2)  # each (N, 3, head, d/HEADS)
        # Only the "=" is read, so only its query matters, and it attends to all three positions.
        scores = (q[:, 2:] * k).sum(-1, keepdim=True) / math.sqrt(k.shape[-1])  # (N, 3, head, 1)
        heads = (scores.softmax(1) * v).sum(1).flatten(1)  # (N, d)
        x = x[:, 2] + self.attn_out(heads)
        x = x + self.mlp_out(F.relu(self.mlp_in(x)))
        return self.readout(x)  # (N, p)


@torch.no_grad()
def muon_step(weight: Tensor, momentum: Tensor, lr: float = 0.03, decay: float = 0.1) -> None:
    """Momentum with every singular value mapped to about 1, so the update's norm never decays."""
    assert weight.grad is not None
    momentum.lerp_(weight.grad, 0.05)  # an exponential moving average of the gradients
    x = weight.grad.lerp(momentum, 0.95)  # Nesterov momentum
    rows, columns = x.shape
    x = (x.T if rows > columns else x) / (x.norm() + 1e-7)
    for _ in range(5):  # Newton-Schulz: a polynomial that moves each singular value toward 1
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    weight *= 1 - lr * decay
    weight -= lr * max(1, rows / columns) ** 0.5 * (x.T if rows > columns else x)


def accurate_loss(logits: Tensor, answers: Tensor) -> Tensor:
    """Cross-entropy is log(1 + odds of the incorrect classes). F.cross_entropy computes that sum,
    and float32 has no value between 1 and 1.0000001. softplus(log odds) avoids the sum."""
    target = answers[:, None]
    log_odds = logits.scatter(1, target, -math.inf).logsumexp(1) - logits.gather(1, target)[:, 0]
    return F.softplus(log_odds).mean()


def compute_accuracy(logits: Tensor, answers: Tensor) -> Tensor:
    return (logits.argmax(-1) == answers).float().mean()


def train(config: Config, freeze: bool, accurate: bool, seed: int, device: str = "cpu") -> Log:
    """Train, print each event at its first occurrence, and return a row per evaluated step."""
    p = config.p
    pairs = torch.randperm(p * p, generator=torch.Generator().manual_seed(seed)).to(device)
    tokens = torch.stack([pairs // p, pairs % p, torch.full_like(pairs, p)], 1)  # (p * p, 3)
    answers = (tokens[:, 0] + tokens[:, 1]) % p
    train_count = int(config.train_frac * p * p)

    torch.manual_seed(seed)
    model = Model(p, config.d_model).to(device)
    hidden = [model.qkv.weight, model.attn_out.weight, model.mlp_in.weight, model.mlp_out.weight]
    momenta = [torch.zeros_like(weight) for weight in hidden]
    embeddings = {"params": [model.token.weight, model.position.weight], "lr": config.embed_lr}
    readout = {"params": [model.readout.weight], "lr": config.readout_lr}
    adamw = torch.optim.AdamW([embeddings, readout], betas=(0.9, config.beta2), weight_decay=1)
    loss_function = accurate_loss if accurate else F.cross_entropy

    log: Log = []
    events: dict[str, int] = {}  # name -> first step
    for step in range(config.steps + 1):
        logits = model(tokens[:train_count])
        loss = loss_function(logits, answers[:train_count])
        accuracy = compute_accuracy(logits, answers[:train_count])
        # A collapse can end within 25 steps, so low training accuracy also triggers an evaluation.
        # A GPU evaluates every step: testing `accuracy` would be a second transfer to the host.
        if device != "cpu" or step % 25 == 0 or accuracy < 0.9:
            with torch.no_grad():
                test_accuracy = compute_accuracy(model(tokens[train_count:]), answers[train_count:])
            loss_value, train_acc, test_acc = torch.stack([loss, accuracy, test_accuracy]).tolist()
            log.append((step, loss_value, train_acc, test_acc))
            conditions = {
                "memorized": train_acc == 1,
                "grokked": test_acc >= 0.95,
                "frozen": freeze and step >= events.get("grokked", math.inf) + config.freeze_delay,
                "collapsed": "grokked" in events and max(train_acc, test_acc) < 0.9,
            }
            for event, is_met in conditions.items():
                if is_met and event not in events:
                    events[event] = step
                    print(f"{event} at step {step}: train {train_acc:.0%}, test {test_acc:.0%}")

        model.zero_grad()
        loss.backward()
        for weight, momentum in zip(hidden, momenta, strict=True):
            muon_step(weight, momentum)
        if "frozen" not in events:
            adamw.step()
    return log


def draw_curves(log: Log, title: str, path: str) -> None:
    if not IN_NOTEBOOK:  # a notebook's `!python` exports a backend that may not be installed
        os.environ.pop("MPLBACKEND", None)
    from matplotlib.figure import Figure

    steps, _, train_acc, test_acc = zip(*log, strict=True)
    figure = Figure(figsize=(8, 4), layout="constrained")
    ax = figure.subplots()
    ax.plot(steps, train_acc, color="grey", label="training pairs")
    ax.plot(steps, test_acc, color="#D55E00", label="test pairs")
    ax.set(title=title, xlabel="step", ylabel="accuracy")
    ax.legend(loc="lower center")
    figure.savefig(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Memorize, grok and collapse, in one file.")
    parser.add_argument("--paper", action="store_true", help="use the paper's size and rates")
    parser.add_argument("--freeze", action="store_true", help="freeze embeddings and readout")
    parser.add_argument("--accurate", action="store_true", help="use the accurate loss")
    parser.add_argument("--steps", type=int, help="default: 6000, or 100000 with --paper")
    parser.add_argument("--seed", type=int, default=0, help="of the split and the initial weights")
    parser.add_argument("--device", default="cpu", help="a torch device, such as cuda")
    args = parser.parse_args([] if IN_NOTEBOOK else None)  # in a cell, put the flags in this list

    config = Config() if args.paper else SMALL
    if args.steps is not None:
        config = config._replace(steps=args.steps)
    if not args.paper:
        torch.set_num_threads(1)  # the small model gains nothing from more threads
    log = train(config, args.freeze, args.accurate, args.seed, args.device)

    options = {"paper": args.paper, "frozen": args.freeze, "accurate": args.accurate}
    enabled = [name for name, is_enabled in options.items() if is_enabled]
    path = "_".join(["one_file", *enabled]) + ".png"
    draw_curves(log, ", ".join([f"a + b mod {config.p} under Muon", *enabled]), path)
    print(f"Wrote {path}")
