"""The numerical tests: `python -m pytest test_all.py`.

Every expected value is worked by hand, published, or computed in a textbook form. The tests of the
commands, the storage and the studies are in tests/, and `python -m pytest` runs them all.
"""

import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import branch
import fourier
import train
from grok_collapse import (
    arms,
    diagnostics,
    runtime,
)
from grok_collapse.metrics import GROUPS, flatten_weights
from muon import Muon, newton_schulz
from tests.conftest import restore_globals  # noqa: F401
from tests.helpers import (
    TINY,
    are_weights_equal,
    draw_normal,
    import_edited_train,
    start_tiny,
    train_to_end,
)

# --------------------------------------------------------------------------------------------- muon


def compute_newton_schulz_by_svd(matrix, rounds=5):
    u, s, vt = np.linalg.svd(matrix.double().numpy(), full_matrices=False)
    s = s / (np.linalg.norm(s) + 1e-7)
    for _ in range(rounds):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return torch.from_numpy(u * s @ vt)


@given(st.integers(1, 12), st.integers(1, 12), st.sampled_from([1e-8, 1e-7, 1, 1e4]))
def test_newton_schulz_is_the_quintic_on_singular_values(rows, columns, scale):
    matrix = (draw_normal(rows, columns) * scale).float()
    assert torch.allclose(
        newton_schulz(matrix).double(), compute_newton_schulz_by_svd(matrix), atol=1e-4
    )


@pytest.mark.parametrize("orthogonalize", [True, False])
@pytest.mark.parametrize("shape, scale", [((8, 2), 2), ((2, 8), 1)])
def test_muon_follows_the_papers_formula(orthogonalize, shape, scale):
    weight = torch.nn.Parameter(draw_normal(*shape))
    expected = weight.detach().clone()
    momentum = 0
    muon = Muon([weight], lr=0.1, weight_decay=0.5, orthogonalize=orthogonalize)
    for seed in (1, 2, 3):
        grad = draw_normal(*shape, seed=seed)
        weight.grad = grad.clone()
        muon.step()
        momentum = 0.95 * momentum + 0.05 * grad
        update = 0.05 * grad + 0.95 * momentum
        update = compute_newton_schulz_by_svd(update) if orthogonalize else update
        expected = 0.95 * expected - 0.1 * scale * update
        assert torch.allclose(weight, expected, atol=1e-10) and torch.equal(weight.grad, grad)


@pytest.mark.parametrize("shape", [(3,), (2, 2, 2)])
def test_muon_rejects_anything_but_matrices(shape):
    with pytest.raises(ValueError, match="only matrices"):
        Muon([torch.nn.Parameter(torch.zeros(shape))])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_muon_takes_any_real_dtype_and_any_caller(dtype):
    weight = nn.Parameter(torch.zeros(8, 8, dtype=dtype))
    gradient = (1e4 * draw_normal(8, 8)).to(dtype)
    muon = Muon([weight], lr=1, momentum=0)

    def closure():
        (weight * gradient).sum().backward()
        return 7

    with torch.no_grad(), torch.autocast("cpu"):
        assert muon.step(closure) == 7
    tolerance = max(1e-4, torch.finfo(dtype).eps)
    assert torch.allclose(
        -weight.double(), compute_newton_schulz_by_svd(gradient), atol=tolerance, rtol=0
    )


def test_momentum_and_the_iteration_count_reach_muon():
    state = start_tiny(momentum=0.5, ns_steps=2, wd=0, lr=1, dtype="float64")
    weight = state.model.blocks[0].attn_out.weight
    momentum = 0
    for _ in range(2):
        before = weight.detach().clone()
        train.step(state)
        momentum = (momentum + weight.grad) / 2
        assert torch.allclose(
            before - weight, compute_newton_schulz_by_svd((momentum + weight.grad) / 2, 2)
        )


# ----------------------------------------------------------------------------------- data and model


@pytest.mark.parametrize(
    "changes, loss",
    [
        ({}, 5.1861005),
        ({"seed": 1}, 5.1471052),
        ({"seed": 2}, 5.0954781),
        ({"seed": 3}, 4.9808674),
        ({"seed": 4}, 5.0753551),
        ({"depth": 2}, 5.218763),
        ({"depth": 4}, 5.319662),
        ({"p": 97}, 4.954187),
        ({"train_frac": 0.2}, 5.189202),
        ({"d_model": 64}, 5.049411),
        ({"op": "sub"}, 5.164484),
        ({"dtype": "float64"}, 5.1861005),
    ],
)
def test_step_0_loss_is_the_one_the_authors_logged(changes, loss):
    state = train.start(train.configure(**changes))
    with torch.no_grad():
        actual = F.cross_entropy(state.model(state.train_set), state.train_set.answers)
    assert actual.item() == pytest.approx(loss, abs=5e-6)


def test_split_sizes_and_norms_are_the_papers():
    state = train.start(train.configure())
    assert state.train_set.tokens[:2].tolist() == [[37, 1, 113], [23, 9, 113]]
    assert (len(state.train_set.a), len(state.test_set.a)) == (3830, 8939)
    assert sum(weight.numel() for weight in state.model.parameters()) == 226_048
    row = train.evaluate(state)
    norms = [row[f"{group}_weight_norm"] for group in GROUPS]
    assert norms == pytest.approx([19.59, 123.1, 6.176], rel=5e-4)
    assert (row["train_acc"], row["test_acc"]) == pytest.approx((0.0076, 0.0084), abs=5e-5)


@given(st.integers(4, 20), st.integers(10, 90), st.integers(0, 99), st.sampled_from(["add", "sub"]))
def test_the_split_partitions_the_grid(p, percent, seed, op):
    train_set, test_set, _ = train.make_data(
        train.configure(p=p, train_frac=percent / 100, seed=seed, op=op)
    )
    assert len(train_set.a) == percent * p * p // 100
    assert sorted(train_set.index.tolist() + test_set.index.tolist()) == list(range(p * p))
    expected = [(a + b if op == "add" else a - b) % p for a, b, _ in train_set.tokens.tolist()]
    assert train_set.answers.tolist() == expected


def test_a_deeper_model_holds_the_shallower_one_and_leaves_the_global_seed_alone():
    before = torch.get_rng_state()
    shallow = start_tiny(depth=2).model.state_dict()
    deep = start_tiny(depth=3).model.state_dict()
    assert all(torch.equal(weight, deep[name]) for name, weight in shallow.items())
    assert torch.equal(deep["blocks.1.qkv.weight"][:7], deep["readout.weight"])
    assert torch.equal(before, torch.get_rng_state())


def run_reference_model(weights, tokens, depth, rms):
    """The paper's model, written the obvious way, from a dict of float64 weights."""

    def norm(x):
        return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() if rms else x

    x = weights["token.weight"][tokens] + weights["position.weight"]
    for n in range(depth):
        w = {k: weights[f"blocks.{n}.{k}.weight"] for k in ("qkv", "attn_out", "mlp_in", "mlp_out")}
        q, k, v = (item.chunk(4, -1) for item in (norm(x) @ w["qkv"].T).chunk(3, -1))
        heads = []
        for h in range(4):
            scores = q[h] @ k[h].mT / math.sqrt(q[h].shape[-1])
            heads.append((scores + torch.full((3, 3), -math.inf).triu(1)).softmax(-1) @ v[h])
        x = x + torch.cat(heads, -1) @ w["attn_out"].T
        x = x + (norm(x) @ w["mlp_in"].T).clamp(min=0) @ w["mlp_out"].T
    return norm(x[:, 2]) @ weights["readout.weight"].T


def compute_reference_errors(model, tokens):
    """Relative, of the logits and then of each weight's gradient."""
    exact = {k: w.detach().double().requires_grad_() for k, w in model.named_parameters()}
    expected = run_reference_model(exact, tokens, model.config.depth, model.config.norm == "rms")
    results = []
    for logits, weights in ((model(tokens), model.parameters()), (expected, exact.values())):
        loss = F.cross_entropy(logits, tokens[:, 0] % model.config.p)
        results.append([logits, *torch.autograd.grad(loss, list(weights))])
    return [(a.double().dist(b) / b.norm()).item() for a, b in zip(*results, strict=True)]


@pytest.mark.parametrize("depth", [1, 2, 3, 4])
@pytest.mark.parametrize("norm", ["none", "rms"])
@pytest.mark.parametrize("forward", ["fast", "textbook"])
def test_the_model_is_the_reference(depth, norm, forward):
    state = start_tiny(depth=depth, norm=norm, forward=forward, d_model=12, dtype="float64")
    assert max(compute_reference_errors(state.model, state.train_set.tokens)) < 1e-12


@given(st.lists(st.tuples(*[st.integers(0, 7)] * 3), min_size=1, max_size=9), st.integers(1, 3))
def test_the_model_takes_any_tokens_repeated_or_not(tokens, depth):
    model = start_tiny(depth=depth, dtype="float64").model
    assert compute_reference_errors(model, torch.tensor(tokens))[0] < 1e-12


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("onednn", [False, True])
def test_the_model_at_paper_size_on_either_library(depth, onednn, monkeypatch):
    monkeypatch.setattr(runtime, "should_use_onednn", lambda: onednn)
    state = train.start(train.configure(depth=depth, train_frac=0.1))
    errors = compute_reference_errors(state.model, state.train_set.tokens)
    # A ReLU's input may lie within rounding of 0, and each one that flips moves a gradient by 3e-4.
    assert errors[0] < 1e-5 and max(errors) < 5e-3


@pytest.mark.parametrize("forward, rows", [("fast", [8, 29, 29, 29]), ("textbook", [87, 87])])
def test_training_calls_the_layers_on_the_rows_that_it_needs(forward, rows):
    state = start_tiny(depth=2, forward=forward)
    captured = []
    train.step(state)  # after which no evaluation is due
    for block in state.model.blocks:
        block.mlp_in.register_forward_hook(lambda _, __, out: captured.append(out[..., 0].numel()))
    train.step(state)
    assert captured == rows  # 8 tokens at position 0, and 29 pairs


# --------------------------------------------------------------------------------------------- loss


def compute_logit_gradient(logits, kind):
    logits = logits.clone().requires_grad_()
    loss = train.LOSSES[kind](logits, torch.zeros(len(logits), dtype=torch.long))
    return loss.item(), torch.autograd.grad(loss, logits)[0]


def test_the_three_losses_at_saturation():
    logits = torch.tensor([[20.0, 0.0, 0.0]])
    tail = math.exp(-20)  # 1 + 2 tail rounds to 1
    for kind, loss, gradient in (
        ("stock", 0, [0, 1, 1]),  # the right class's pull is rounded away
        ("accurate", 2, [-2, 1, 1]),
        ("zero-sum", 0, [-2 / 3, 1 / 3, 1 / 3]),
    ):
        actual, grad = compute_logit_gradient(logits, kind)
        assert actual / tail == pytest.approx(loss, abs=1e-5)
        assert (grad[0] / tail).tolist() == pytest.approx(gradient, abs=1e-5)


@given(st.integers(0, 99), st.sampled_from([0, 1, 200]), st.sampled_from(["accurate", "zero-sum"]))
def test_the_losses_agree_away_from_saturation(seed, scale, kind):
    logits = (
        draw_normal(9, 5, seed=seed) * scale
    )  # 0 is all ties; 200 would overflow a careless exp
    loss, grad = compute_logit_gradient(logits.float(), kind)
    exact, grad64 = compute_logit_gradient(logits, "stock")
    assert loss == pytest.approx(exact, rel=1e-5) and torch.allclose(
        grad.double(), grad64, atol=1e-5
    )


def test_accuracy_is_exact_at_a_threshold_and_not_chance_on_nan():
    answers = (torch.arange(3830) >= 3447).long()
    assert train.compute_accuracy(torch.tensor([1.0, 0.0]).expand(3830, 2), answers) == 0.9
    assert math.isnan(train.compute_accuracy(torch.full((3830, 2), math.nan), answers))


def test_stablemax_and_label_smoothing_by_hand():
    logits = torch.tensor([[2.0, 0.0, -1.0, 1.0]], requires_grad=True)
    answers = torch.tensor([0])
    loss = train.LOSSES["stablemax"](logits, answers)  # scores 3, 1, 1/2 and 2
    assert loss.item() == pytest.approx(math.log(6.5 / 3))
    expected = [1 / 6.5 - 1 / 3, 1 / 6.5, 0.25 / 6.5, 1 / 6.5]
    assert torch.autograd.grad(loss, logits)[0][0].tolist() == pytest.approx(expected, abs=1e-6)
    smooth = train.compute_training_loss(logits, answers, train.configure(label_smoothing=0.2))
    assert smooth.item() == pytest.approx(
        F.cross_entropy(logits, answers, label_smoothing=0.2).item()
    )
    assert train.evaluate(start_tiny(loss="stablemax"))["logit_grad_error"] < 1e-5  # against itself


# --------------------------------------------------------------------------------- steps and events


def test_defaults_are_the_papers_and_flags_override_a_preset():
    def get_rates(c):
        return c.lr, c.wd, c.embed_lr, c.embed_wd, c.readout_lr, c.readout_wd

    assert get_rates(train.configure("muon")) == (0.03, 0.1, 1e-3, 1, 2.5e-4, 1)
    assert get_rates(train.configure("muon-no-ns")) == (0.3, 0.01, 1e-3, 1, 2.5e-4, 1)
    assert get_rates(train.configure("adamw")) == (1e-3, 3) * 3
    assert get_rates(train.configure("adamw", "small", wd=1)) == (4e-3, 1) * 3
    config = train.configure("Stable_Muon ", "SMALL", p=np.int64(113), freeze="Readout, token")
    assert (type(config.p), config.p, config.d_model) == (int, 113, 48)
    assert train.run_name(config) == "stable-muon_p=113_freeze=token,readout_seed0"


def test_adamw_is_one_plain_adamw_on_the_textbook_model():
    state = start_tiny(opt="adamw", steps=5, lr=0.01, beta2=0.9, dtype="float64")
    model = copy.deepcopy(state.model)
    data = state.train_set
    adamw = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=3, betas=(0.9, 0.9))
    for _ in range(5):
        adamw.zero_grad()
        F.cross_entropy(model.textbook(data.tokens), data.answers).backward()
        before = model.readout.weight.detach().clone()
        adamw.step()
    pairs = zip(train_to_end(state).model.parameters(), model.parameters(), strict=True)
    assert all(torch.allclose(a, b, atol=1e-8) for a, b in pairs)
    row = state.history.log[-1]
    readout = model.readout.weight
    assert row["readout_step_norm"] == pytest.approx(readout.dist(before).item())
    assert row["readout_grad_norm"] == pytest.approx(readout.grad.norm().item())
    residual = fourier.read_stage(state, "final").mean((0, 1))
    assert row["mean_residual_norm"] == pytest.approx(residual.norm().item())


def test_adamw_at_paper_size_is_where_the_authors_were_after_100_steps():
    state = train_to_end(train.start(train.configure("adamw", steps=100)))
    # Rounding alone moves the loss by 0.02: it is 3.284 with PyTorch's generic CPU kernels.
    assert state.train_loss == pytest.approx(3.266, abs=0.06)
    assert state.train_acc == pytest.approx(0.1851, abs=0.02)


def test_each_group_takes_its_own_rates():
    state = start_tiny(lr=0, embed_lr=0.01, embed_wd=0, readout_lr=0.002, readout_wd=0)
    before = {group: flatten_weights(state.model, group) for group in GROUPS}
    train.step(state)  # Adam's first step moves a weight by its rate
    moves = [(flatten_weights(state.model, g) - w).abs().max().item() for g, w in before.items()]
    assert moves == pytest.approx([0, 0.01, 0.002], rel=1e-3)


def test_the_log_shows_the_stock_gradients_error_and_the_accurate_one_has_none():
    errors = {}
    for loss in ("stock", "accurate"):
        state = start_tiny(loss=loss, p=3, train_frac=0.12)  # one training pair
        logits = torch.zeros(1, 3).scatter(1, state.train_set.answers[:, None], 20.0)
        state.model.register_forward_hook(lambda _, __, out, logits=logits: 0 * out + logits)
        row = train.evaluate(state)
        errors[loss] = row["logit_grad_error"]
        assert row["train_loss64"] == pytest.approx(2 * math.exp(-20), rel=1e-6)
    assert errors == pytest.approx({"stock": 2 / math.sqrt(6), "accurate": 0}, abs=1e-5)


@given(st.sets(st.sampled_from(train.PARTS), min_size=1), st.sampled_from(["muon", "adamw"]))
def test_frozen_parts_are_constant_and_the_others_change(parts, opt):
    state = start_tiny(opt=opt, freeze=list(parts), freeze_at=2, steps=4)
    at_freeze = next(copy.deepcopy(s) for s in train.loop(state) if s.step == 2)
    assert are_weights_equal(at_freeze, train_to_end(start_tiny(opt=opt, steps=2)))
    assert train_to_end(state).history.freeze_step == 2
    for part in train.PARTS:
        pairs = zip(state.model.weights(part), at_freeze.model.weights(part), strict=True)
        assert {torch.equal(a, b) for a, b in pairs} == {part in parts}


@pytest.fixture
def replay_curves(monkeypatch):
    """The history that made-up accuracy curves give. Evaluations are 5 steps apart."""

    def run(train_acc, test_acc, steps, **changes):
        state = start_tiny(**changes)
        monkeypatch.setattr(train, "evaluate", lambda s: {"step": s.step})
        monkeypatch.setattr(train, "get_test_accuracy", lambda s: test_acc(s.step))
        for state.step in range(steps):
            state.train_loss = 1
            state.train_acc = train_acc(state.step)
            for _ in range(2):  # as after a resume: a repeated call must change nothing
                train.update_events(state)
        return state.history

    return run


def test_grokking_is_the_first_of_five_evaluations_and_triggers_the_freeze(replay_curves):
    def test_acc(step):  # four good evaluations, a bad one, good from 35, and bad again from 60
        return 0.95 if 10 <= step < 30 or 35 <= step < 60 else 0.949

    curves = (lambda step: 0.999 if step > 2 else 0.998, test_acc)
    assert replay_curves(*curves, 55).grok_step is None
    history = replay_curves(*curves, 90, opt="stable-muon", freeze_delay=42)
    assert (history.memorized_step, history.grok_step, history.freeze_step) == (5, 35, 77)
    assert replay_curves(*curves, 90, opt="stable-muon", freeze_delay=0).freeze_step == 55


def test_a_collapse_needs_both_accuracies_and_an_oscillation_counts_once(replay_curves):
    train_acc = {12: 0.1, 31: 0.5, 33: 0.9, 41: 0.8, 42: 0.3, 46: 0.6, 47: 0.99, 61: 0.7}
    test_acc = {12: 0.1, 33: 0.1, 36: 0.1, 41: 0.2, 42: 0.4, 46: 0.6, 61: 0.7}
    history = replay_curves(lambda s: train_acc.get(s, 1), lambda s: test_acc.get(s, 1), 64)
    assert history.get_events()["collapses"] == [  # 31, 33 and 36 are one-sided
        {"step": 12, "min_train_acc": 0.1, "min_test_acc": 0.1, "recovered_step": 13},
        {"step": 41, "min_train_acc": 0.3, "min_test_acc": 0.2, "recovered_step": 48},
        {"step": 61, "min_train_acc": 0.7, "min_test_acc": 0.7, "recovered_step": None},
    ]


@pytest.mark.parametrize("eval_every", [5, 17, 40])
def test_a_collapse_is_found_at_any_evaluation_interval(replay_curves, eval_every):
    def get_accuracy(step):  # at an interval of 40, grokking is confirmed only at step 160
        return 0.2 if step == 93 else 1

    events = replay_curves(get_accuracy, get_accuracy, 200, eval_every=eval_every).get_events()
    assert [collapse["step"] for collapse in events["collapses"]] == [93]
    assert events["early_collapses"] == []


def test_a_collapse_before_grokking_is_listed_separately_and_hides_no_later_one(replay_curves):
    def get_train_acc(step):  # 2 precedes memorization; from 11 it never stays above 99%
        return {2: 0.1, 3: 1, 11: 0.5, 33: 0.3}.get(step, 0.98)

    def get_test_acc(step):
        return 0.4 if step < 30 or step == 33 else 0.96

    events = replay_curves(get_train_acc, get_test_acc, 30).get_events()
    assert (events["grok_step"], events["collapses"]) == (None, [])
    assert [collapse["step"] for collapse in events["early_collapses"]] == [11]
    events = replay_curves(get_train_acc, get_test_acc, 60).get_events()
    assert events["grok_step"] == 30
    assert [(c["step"], c["recovered_step"]) for c in events["early_collapses"]] == [(11, 30)]
    assert [(c["step"], c["min_train_acc"]) for c in events["collapses"]] == [(33, 0.3)]


def test_a_run_that_stays_collapsed_is_tested_only_at_evaluations(replay_curves):
    tested_steps = set()

    def get_test_acc(step):
        tested_steps.add(step)
        return 0.1

    replay_curves(lambda step: 1 if step == 0 else 0.1, get_test_acc, 300)
    assert {step for step in tested_steps if step > 100} == set(range(105, 300, 5))


def test_a_deep_copy_has_the_same_future_by_step_or_by_loop():
    state = start_tiny(steps=12)
    state_copy = next(copy.deepcopy(s) for s in train.loop(state) if s.step == 5)
    train_to_end(state)
    for _ in range(7):
        train.step(state_copy)
    assert are_weights_equal(state, state_copy) and state.history.log == state_copy.history.log


def test_adams_options_reach_it_from_step_0_and_as_arms():
    assert start_tiny(beta1=0).optimizers[1].defaults["betas"] == (0, 0.999)
    typed = arms.parse_arm("AMSGrad + beta1=0.5 + eps=1e-5 + label-smoothing=0.1", train.Config())
    parent = train_to_end(start_tiny(steps=3))
    for state in (start_tiny(steps=5, **typed), branch.fork(parent, 2, **typed)):
        adam = train_to_end(state).optimizers[1]
        options = {(g["betas"], g["eps"], g["amsgrad"]) for g in adam.param_groups}
        assert options == {((0.5, 0.999), 1e-5, True)} and state.config.label_smoothing == 0.1
        kept = adam.state[state.model.readout.weight]
        assert kept["step"] == 5 and (kept["max_exp_avg_sq"] >= kept["exp_avg_sq"]).all()


def test_the_schedule_by_hand():
    config = train.configure(warmup=4, decay_steps=10)
    results = [config.get_lr_multiplier(step) for step in (0, 3, 4, 6, 7, 10, 99)]
    assert results == pytest.approx([0.25, 1, 1, 0.75, 0.5, 0, 0])


def test_the_schedule_and_clipping_are_pytorchs_and_serve_any_optimizer():
    train.OPTIMIZERS["sgd"] = lambda model, config: [torch.optim.SGD(model.parameters(), config.lr)]
    state = start_tiny(opt="sgd", lr=0.5, decay_steps=8, clip=0.3, steps=6, dtype="float64")
    model = copy.deepcopy(state.model)
    data = state.train_set
    sgd = torch.optim.SGD(model.parameters(), 0.5)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(sgd, 8)
    for _ in range(6):
        sgd.zero_grad()
        F.cross_entropy(model(data), data.answers).backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.3) > 0.3
        sgd.step()
        cosine.step()
    assert all(
        map(torch.allclose, train_to_end(state).model.parameters(), model.parameters(), strict=True)
    )


def test_a_learning_rate_arm_acts_under_a_schedule_and_the_sharpness_follows_it():
    parent = train_to_end(start_tiny(steps=4, decay_steps=8, wd=0))
    moves = []
    for changes in ({}, {"lr": 0.06}):
        arm = train_to_end(branch.fork(parent, 1, **changes))
        moves.append(flatten_weights(arm.model, "hidden") - flatten_weights(parent.model, "hidden"))
    assert torch.allclose(2 * moves[0], moves[1], atol=1e-6) and moves[0].norm() > 0.01
    halved = train_to_end(start_tiny(steps=1, lr=0.015, embed_lr=5e-4, readout_lr=1.25e-4))
    rows = [train.evaluate(item) for item in (halved, train_to_end(start_tiny(steps=1, warmup=2)))]
    assert rows[0]["readout_sharpness"] == pytest.approx(rows[1]["readout_sharpness"], 1e-4)


def test_minibatches_are_fresh_training_pairs_and_the_rules_read_them_all():
    state = start_tiny(batch_size=6, steps=12)
    batches = []
    state.model.register_forward_pre_hook(
        lambda module, args: batches.append(args[0].tokens) if module.training else None
    )
    for _ in train.loop(state):
        assert state.train_acc == train.evaluate(state)["train_acc"]
    sets = [frozenset(map(tuple, batch.tolist())) for batch in batches]
    assert {len(item) for item in sets} == {6} and len(set(sets)) == 13
    assert frozenset.union(*sets) <= set(map(tuple, state.train_set.tokens.tolist()))


# ------------------------------------------------------------------------------ derivatives, tasks


def test_second_derivatives_work_as_on_any_module():
    state = start_tiny(dtype="float64")
    weight = state.model.blocks[0].qkv.weight
    data = state.train_set

    def compute_gradient():
        loss = F.cross_entropy(state.model(data), data.answers)
        return torch.autograd.grad(loss, weight, create_graph=True)[0]

    direction = draw_normal(*weight.shape)
    here = compute_gradient()
    (product,) = torch.autograd.grad(here, weight, direction)
    weight.data += 1e-7 * direction
    assert torch.allclose(product, (compute_gradient() - here) / 1e-7, atol=1e-4)


@given(st.sampled_from([3, 5, 7, 11, 13]), st.integers(0, 99))
def test_division_undoes_multiplication_and_leaves_out_zero(p, seed):
    train_set, test_set, grid = train.make_data(
        train.configure(op="div", p=p, train_frac=0.5, seed=seed)
    )
    assert len(train_set.a) == len(test_set.a) == p * (p - 1) // 2
    assert sorted(train_set.index.tolist() + test_set.index.tolist()) == grid.index.tolist()
    assert grid.b.min() == 1 and torch.equal(grid.answers * grid.b % p, grid.a)
    products = train.make_data(train.configure(op="mul", p=p))[2]
    assert products.answers.tolist() == [a * b % p for a in range(p) for b in range(p)]


# ------------------------------------------------------------------------------------------ fourier

odd_moduli = st.sampled_from([5, 7, 9, 13])
operations = st.sampled_from(["add", "sub"])


def make_cosine(p, k, l):
    a = torch.arange(p).double()[:, None]
    b = torch.arange(p).double()
    return torch.cos(2 * math.pi * (k * a + l * b) / p)[..., None]  # (p, p, 1)


def make_circuit(p=13, op="add", frequencies=(2, 5)):
    """The textbook circuit, whose logit for c is the sum over k of cos(k (a + b - c))."""
    angles = 2 * math.pi * torch.arange(p)[:, None] * torch.tensor(frequencies) / p
    readout = torch.cat([angles.cos(), angles.sin()], 1)
    held_out = fourier.build_lookup_table(train.configure(p=p)).held_out
    return fourier.Interface(readout[fourier.compute_answers(p, op)], readout, held_out, op)


@torch.no_grad()
def make_planted_state(final, readout):
    """A state whose "final" stage is `final` (p, p, d), with the given readout."""
    state = start_tiny(p=len(final), d_model=final.shape[-1], norm="rms")
    state.model.readout.weight.copy_(readout)
    state.model.norm.register_forward_hook(lambda _, __, x: final.flatten(0, 1)[: len(x)].float())
    return state


@pytest.mark.parametrize(
    "k, l, family",
    [
        (3, 3, "addition"),
        (3, 8, "subtraction"),
        (3, 0, "a_only"),
        (0, 3, "b_only"),
        (1, 2, "generic"),
    ],
)
def test_planted_cosine_has_one_pair(k, l, family):
    x = make_cosine(11, k, l) + 5
    spectrum = fourier.spectrum(fourier.shares(x), "add")
    assert spectrum["top_20"][0] == [k, l, 1]
    assert spectrum["effective_pairs"] == pytest.approx(1)
    assert torch.allclose(fourier.keep(x, family), x)
    assert torch.allclose(fourier.remove(x, family), torch.full_like(x, 5))


def test_dispersion_of_three_planted_pairs():
    x = make_cosine(11, 1, 1) + make_cosine(11, 2, 2) + math.sqrt(2) * make_cosine(11, 1, 3)
    expected = {  # the shares are 1/4, 1/4 and 1/2
        "effective_pairs": 2**1.5,
        "participation_ratio": 8 / 3,
        "family_effective_pairs": 2,
        "family_participation_ratio": 2,
        "strongest_pair_share": 0.5,
        "top_five_share": 1,
    }
    spectrum = fourier.spectrum(fourier.shares(x), "add")
    assert {key: spectrum[key] for key in expected} == pytest.approx(expected)


@given(odd_moduli)
def test_families_partition_the_modes_and_parseval_holds(p):
    masks = torch.stack(list(fourier.get_family_masks(p).values()))
    assert (masks.sum(0) == 1).all()
    assert masks.sum((1, 2)).tolist()[:5] == [p - 1] * 4 + [1]
    x = draw_normal(p, p, 3, 2)
    assert fourier.compute_power(x).sum().item() == pytest.approx(x.square().sum().item())


@given(odd_moduli, operations)
def test_filter_and_control_average_over_equal_answers(p, op):
    x = draw_normal(p, p, 2)
    held_out = draw_normal(p, p, seed=1) > -0.5
    answers = fourier.compute_answers(p, op)
    filtered = fourier.keep(x, fourier.TASK_FAMILY[op])
    control = fourier.leak_free(x, held_out, op)
    for a, b in held_out.nonzero().tolist():
        mask = answers == answers[a, b]
        assert torch.allclose(filtered[a, b], x[mask].mean(0))
        if op == "add":
            mask &= held_out.T
        assert torch.allclose(control[a, b], x[mask & held_out].mean(0).nan_to_num())


@given(odd_moduli, operations, st.integers(0, 99), st.sampled_from(list(fourier.RANDOM_EDITS)))
def test_random_edits_preserve_power_and_change_only_the_task_family(p, op, seed, key):
    edit = fourier.RANDOM_EDITS[key]
    family = fourier.TASK_FAMILY[op]
    x = draw_normal(p, p, 3, 2)
    edited = edit(x, op, np.random.default_rng(seed))
    assert edited.dtype == x.dtype
    assert not torch.allclose(edited, x)
    assert torch.equal(edited, edit(x, op, np.random.default_rng(seed)))
    assert torch.allclose(fourier.remove(edited, family), fourier.remove(x, family))

    mask = fourier.get_family_masks(p)[family]
    old_power = fourier.compute_power(x)[mask]
    new_power = fourier.compute_power(edited)[mask]
    assert torch.allclose(old_power.sort().values, new_power.sort().values)
    assert torch.isclose(old_power, new_power).tolist() == [key != "relocate"] * (p - 1)
    ratios = fourier.compute_coefficients(edited, op) / fourier.compute_coefficients(x, op)
    assert torch.allclose(ratios, ratios[:, :1, :1]) == (key == "scramble_pairs")


@pytest.mark.parametrize(
    "op, family, other_family",
    [("add", "addition", "subtraction"), ("sub", "subtraction", "addition")],
)
def test_analysis_of_a_planted_circuit(op, family, other_family):
    interface = make_circuit(op=op)
    analysis = fourier.analyse_interface(interface)
    assert analysis["label"] == "healthy"
    assert analysis["families"][family]["alone"] == analysis["leak_free"] == 1
    assert analysis["families"][family]["share"] == pytest.approx(1)
    assert analysis["families"][other_family]["removed"] == 1
    assert sorted(analysis["inside"]["top_five"][:2]) == [2, 5]
    assert analysis["inside"]["pairs_needed"] == 1
    assert np.mean(analysis["inside"]["relocate"]) < 0.3
    assert fourier.refit_readout(interface) == 1


def test_masked_circuit_recovers_at_the_analytic_alpha():
    interface = make_circuit(p=5, frequencies=(1, 2))  # the correct logit is 2, the others -1/2
    interface.final = interface.final + 2.02 * interface.readout[0]  # class 0 gains 2.02 x 2.5
    analysis = fourier.analyse_interface(interface)
    assert analysis["accuracy"] == 0.2
    assert analysis["masking"]["alpha_needed"] == 2.05
    margins = [part["on_wrong"] for part in analysis["masking"]["margins"].values()]
    assert margins == pytest.approx([-2.55, 2.5, -5.05], 1e-5)


def test_checkpoint_labels_change_at_95_percent():
    assert fourier.classify_checkpoint(0.95, 0) == "healthy"
    assert fourier.classify_checkpoint(0.94, 0.95) == "masked"
    assert fourier.classify_checkpoint(0.94, 0.94) == "failed"


@given(odd_moduli, operations, st.integers(0, 99))
def test_margins_are_additive(p, op, seed):
    interface = fourier.Interface(
        draw_normal(p, p, 4, seed=seed), draw_normal(p, 4), draw_normal(p, p) > 0, op
    )
    full, task, remainder = fourier.masking(interface)["margins"].values()
    assert full["mean"] == pytest.approx(task["mean"] + remainder["mean"])


@pytest.mark.parametrize("seed, published", [(0, 79), (1, 68), (2, 79), (3, 81), (4, 77)])
def test_lookup_table_passes_the_filter_and_fails_the_control(seed, published):
    scores = fourier.build_lookup_table(train.configure(seed=seed)).scores()
    assert scores["alone_held_out"] == 1
    assert scores["test_acc"] == published / 8939
    assert scores["leak_free"] < 2 / 113


@pytest.mark.parametrize("train_frac", [0.3, 0.5, 0.8])
def test_symmetric_lookup_table_fails_the_control_and_a_circuit_passes(train_frac):
    table = fourier.build_lookup_table(train.configure(preset="small", train_frac=train_frac))
    table.final = table.final + table.final.transpose(0, 1)
    analysis = fourier.analyse_interface(table)
    assert analysis["test_acc"] == pytest.approx(train_frac, abs=0.06)
    assert analysis["leak_free"] < 0.1
    assert analysis["leak_free_label"] == "failed"
    table.final = F.one_hot(fourier.compute_answers(41, "add")).float()
    assert table.scores()["leak_free"] == 1


def test_refitted_readout_scores_chance_on_a_memorizing_model():
    for steps in (0, 100):
        state = train_to_end(train.start(train.configure(preset="small", op="sub", steps=steps)))
        assert fourier.refit_readout(fourier.interface(state)) < 0.08  # chance is 1/41
    assert state.train_acc > 0.99


@pytest.mark.parametrize("norm", ["none", "rms"])
def test_identity_edit_preserves_the_final_residual_and_zeroing_changes_it(norm):
    state = start_tiny(depth=2, norm=norm)
    final = fourier.interface(state).final
    assert len(state.model.stages()) == 12
    for stage in state.model.stages():
        x = fourier.read_stage(state, stage)
        assert torch.allclose(fourier.finish(state, stage, x), final, atol=1e-5)
        assert not torch.allclose(fourier.finish(state, stage, 0 * x), final, atol=1e-3)
    assert fourier.score_direct_readout(state)[-1] == fourier.interface(state).scores(final)


@pytest.mark.parametrize("norm", ["none", "rms"])
def test_direct_readout_scores_the_model_without_its_later_blocks(norm):
    state = train_to_end(start_tiny(depth=2, norm=norm, steps=60, dtype="float64"))
    first, last = fourier.score_direct_readout(state)
    del state.model.blocks[1]
    p = state.config.p
    a, b = torch.cartesian_prod(torch.arange(p), torch.arange(p)).T
    predictions = state.model(torch.stack([a, b, torch.full_like(a, p)], 1)).argmax(1)
    assert first["accuracy"] == pytest.approx((predictions == (a + b) % p).double().mean().item())
    assert first["accuracy"] < last["accuracy"]


@pytest.mark.parametrize("norm", ["none", "rms"])
@pytest.mark.parametrize("is_orthogonal", [False, True])
@torch.no_grad()
def test_change_of_basis_preserves_the_logits(norm, is_orthogonal):
    state = start_tiny(depth=2, norm=norm, dtype="float64")
    basis = torch.linalg.qr(draw_normal(8, 8)).Q if is_orthogonal else draw_normal(8, 8)
    before = state.model(state.grid)
    for name, weight in state.model.named_parameters():
        if "token" in name or "position" in name:
            weight.copy_(weight @ basis.T)
        else:
            weight.copy_(basis @ weight if "_out" in name else weight @ basis.inverse())
    assert torch.allclose(state.model(state.grid), before) == (norm == "none" or is_orthogonal)


def test_rotation_changes_the_swap_table_but_not_the_progress_measures():
    before = make_circuit()
    after = fourier.Interface(-before.final, -before.readout, before.held_out, "add")
    similarity = fourier.compute_similarity(after, before)
    assert similarity["power_cosine"] == pytest.approx(1)
    assert similarity["readout_cosine"] == pytest.approx(-1)
    swap = fourier.compute_swap_table(after, before)
    assert [swap[key] for key in ("W0_h0", "W0_h1", "W1_h0", "W1_h1")] == [1, 0, 0, 1]
    assert fourier.basis_error(after, before) < 1e-6


def test_circuits_of_different_frequencies_are_not_a_change_of_basis():
    this = make_circuit(23, frequencies=range(1, 6))
    other = make_circuit(23, frequencies=range(3, 8))
    assert fourier.basis_error(this, other) > 0.5
    assert fourier.compute_similarity(this, other)["jaccard"] == 3 / 7


def test_basis_error_is_zero_for_a_change_of_basis_of_a_trained_model():
    before = fourier.interface(branch.load_demo())
    after = copy.copy(before)
    after.final = before.final @ (torch.eye(128) + 0.03 * draw_normal(128, 128).float())
    assert (after.final - before.final).norm() > 0.2 * before.final.norm()
    assert fourier.basis_error(after, before) < 1e-5


def test_swap_table_attributes_a_logit_shift_to_the_mean_residual():
    before = make_circuit()
    before.final = F.pad(before.final, (0, 1), value=1000.0)  # a large constant of zero weight
    before.readout = F.pad(before.readout, (0, 1))
    after = copy.deepcopy(before)
    after.readout[0, -1] = 0.01
    swap = fourier.compute_swap_table(after, before)
    assert swap["centred_part"] == 1
    assert swap["mean_part"] == swap["W1_h1"] < 0.15


def test_patching_the_whole_final_residual_gives_the_donors_accuracy():
    recipient = train_to_end(start_tiny(steps=3))
    donor = train_to_end(start_tiny(steps=60))
    recipient_accuracy = fourier.interface(recipient).scores()["accuracy"]
    donor_accuracy = fourier.interface(donor).scores()["accuracy"]
    patches = fourier.run_patch_tests(recipient, donor, "final")
    assert patches["whole"]["donor_readout"] == donor_accuracy > recipient_accuracy
    patches = fourier.run_patch_tests(recipient, recipient, "block0.mlp_act")
    assert {*scores.values() for scores in patches.values()} == {recipient_accuracy}


def test_each_patch_takes_only_its_part_of_the_donor():
    def get_solving_patches(recipient, donor):
        patches = fourier.run_patch_tests(recipient, donor, "final")
        return [part for part, scores in patches.items() if scores["own_readout"] == 1]

    circuit = make_circuit()
    generic_mode = 100 * make_cosine(13, 1, 3) * torch.eye(4)[0]
    healthy = make_planted_state(circuit.final, circuit.readout)
    negated = make_planted_state(-circuit.final, circuit.readout)  # each phase is shifted by pi
    masked = make_planted_state(0.5 * circuit.final + generic_mode, circuit.readout)
    attenuated = make_planted_state(1e-3 * (circuit.final + generic_mode), circuit.readout)
    assert get_solving_patches(negated, masked) == ["family", "phases"]
    assert get_solving_patches(masked, negated) == ["other_modes"]
    assert get_solving_patches(attenuated, healthy) == ["whole", "family", "other_modes"]


def test_stage_tests_of_a_planted_circuit():
    circuit = make_circuit()
    circuit.final = circuit.final + 0.1 * circuit.readout[3]  # without the family, it predicts 3
    state = make_planted_state(circuit.final, circuit.readout)
    scores = fourier.run_stage_tests(fourier.interface(state), state, "final")
    assert [scores[key] for key in ("alone", "removed", "zeroed")] == [1, 1 / 13, 1 / 13]
    assert scores["leak_free"] > 0.9
    rng = np.random.default_rng(0)
    for key, edit in fourier.RANDOM_EDITS.items():
        expected = np.mean([circuit.score(edit(circuit.final, "add", rng)) for _ in range(5)])
        assert scores[key] == pytest.approx(expected)
        assert expected < 0.5


def test_any_single_pair_solves_the_task_only_in_the_normalized_lookup_table():
    config = train.configure(preset="small")
    table = fourier.build_lookup_table(config, normalized=True)
    # Frequency k alone gives class c the logit (1 + 2 cos(2 pi k (a + b - c) / p)) / p.
    p = config.p
    logits = fourier.select(fourier.keep(table.final, "addition"), "add", [3])[0, 0]
    expected = (1 + 2 * torch.cos(2 * math.pi * 3 * torch.arange(p) / p)) / p
    assert torch.allclose(logits, expected, atol=1e-5)
    assert fourier.score_single_pairs(table) == [1.0] * (p // 2)
    assert table.scores()["test_acc"] < 0.1
    assert max(fourier.score_single_pairs(fourier.build_lookup_table(config))) < 0.9


def test_stage_tests_of_a_lookup_table():
    table = fourier.build_lookup_table(train.configure(**TINY))
    state = make_planted_state(F.pad(table.final, (0, 1)), torch.eye(7, 8))
    scores = fourier.run_stage_tests(fourier.interface(state), state, "final")
    assert scores["alone"] == 1
    assert scores["leak_free"] < 0.4
    assert scores["zeroed"] == 1 / 7
    assert scores["removed"] == pytest.approx(29 / 49, abs=0.1)  # its 29 training pairs remain


def test_models_of_different_splits_are_compared_on_pairs_that_both_held_out():
    this = train_to_end(start_tiny(p=13, d_model=32, op="sub", steps=60, seed=0))
    other = train_to_end(start_tiny(p=13, d_model=32, op="sub", steps=60, seed=1))
    assert other.train_acc > 0.9
    assert fourier.compare(this, other)["swap"]["W0_h0"] < 0.2


@pytest.mark.parametrize("has_skip_connection", [False, True])
def test_cached_stage_passes_equal_full_passes(has_skip_connection, tmp_path):
    script = train
    forward = "fast"
    if has_skip_connection:  # from the input, around the residual stream
        script = import_edited_train(tmp_path, "x[:, -1]", "x[:, -1] + self.token(tokens).mean(1)")
        forward = "textbook"
    state = script.start(script.configure(**TINY, depth=2, dtype="float64", forward=forward))
    final = fourier.interface(state).final
    for stage in state.model.stages():
        full_x = fourier.read_stage(state, stage)
        expected = fourier.finish(state, stage, fourier.keep(full_x, "addition"))
        x, finish_stage = fourier.prepare_stage(state, stage, final)
        assert torch.allclose(finish_stage(fourier.keep(x, "addition")), expected, atol=1e-5)
        if not has_skip_connection:
            assert (x.shape != full_x.shape) == stage.startswith("block1")


def test_interface_accepts_a_readout_layer_or_its_matrix(tmp_path):
    circuit = make_circuit()
    head = nn.Linear(4, 13)
    with torch.no_grad():
        head.weight.copy_(circuit.readout)
        head.bias.zero_()[0] = 100  # so the prediction is always 0
    final = circuit.final.requires_grad_()
    held_out = circuit.held_out.numpy()
    assert fourier.Interface(final, head, held_out, "add").scores()["accuracy"] == 1 / 13

    interface = fourier.Interface(final, head.weight, held_out, "add")
    assert interface.family_table()["addition"]["alone"] == interface.scores()["leak_free"] == 1
    assert interface.spectrum()["effective_pairs"] == pytest.approx(2)
    interface.draw_power_map(tmp_path / "map.png")
    assert (tmp_path / "map.png").read_bytes().startswith(b"\x89PNG")


# -------------------------------------------------------------------------------------- close-ups


def test_the_close_up_tells_a_broken_readout_from_a_broken_state():
    healthy = make_circuit()
    broken = make_circuit()
    broken.readout = -healthy.readout
    row = branch.compute_spectral_row(broken, healthy)
    assert (row["new_state_old_readout"], row["old_state_new_readout"]) == (1, 0)


def test_the_close_up_splits_each_update_as_worked_by_hand(tmp_path):
    state = branch.fork(
        start_tiny(readout_lr=0.01, readout_wd=2, dtype="float64"), 3, freeze="token,hidden"
    )
    readout = state.model.readout.weight.norm()
    position = state.model.position.weight.norm()
    decays = [0, 0.001 * position.item(), 0.02 * readout.item()]
    steps = branch.run_close_up(state, None, tmp_path)["steps"]
    assert [steps[f"{group}_decay"][0] for group in GROUPS] == pytest.approx(decays)
    assert steps["readout_driven"][0] == pytest.approx(0.01 * math.sqrt(7 * 8), rel=1e-3)
    assert steps["readout_displacement"][0] == steps["readout_net"][0]
    assert steps["hidden_displacement"] == [0, 0, 0] and steps["step"] == [1, 2, 3]


def test_elasticity_and_the_quiet_window():
    assert branch.fit_elasticity([1, 4, 9], [2, 16, 54]) == pytest.approx({"slope": 1.5, "r2": 1})
    e = math.e  # logs (0, 1, 2) against (0, 2, 1)
    assert branch.fit_elasticity([1, e, e * e], [1, e * e, e]) == pytest.approx(
        {"slope": 0.5, "r2": 0.25}
    )
    assert branch.fit_elasticity([0, 0, 0], [0, 0, 0]) is None
    rows = [{"step": step, "train_loss": {15: 9, 18: 11}.get(step, 1)} for step in range(1, 30)]
    assert [row["step"] for row in branch.select_quiet_window(rows)] == list(range(10, 18))


# -------------------------------------------------------------------------------------- diagnostics


def compute_exact_sharpness(state, curvature, *parts):
    """The top eigenvalue of D^(1/2) H D^(1/2), with H written out in full."""
    adam = state.optimizers[1]
    roots = []
    rate = state.config.readout_lr if parts == ("readout",) else state.config.embed_lr
    for weight in state.model.weights(*parts):
        v = adam.state[weight]["exp_avg_sq"] / (1 - 0.999**state.step)
        roots.append((rate / (v.sqrt() + 1e-8)).sqrt().flatten())
    root = torch.cat(roots)
    return torch.linalg.eigvalsh(root[:, None] * curvature * root)[-1].item()


@pytest.mark.parametrize("steps", [1, 40])
def test_sharpness_is_the_exact_top_eigenvalue(steps):
    state = train_to_end(start_tiny(dtype="float64", steps=steps))
    captured = {}
    model = state.model
    data = state.train_set
    q = model(data.tokens, captured.setdefault).detach().softmax(-1)

    def loss(readout):
        return F.cross_entropy(captured["final"].detach() @ readout.view(7, 8).T, data.answers)

    hessian = torch.autograd.functional.hessian(loss, model.readout.weight.flatten())
    exact = compute_exact_sharpness(state, hessian, "readout")
    assert 0.98 * exact < train.evaluate(state)["readout_sharpness"] <= exact * (1 + 1e-9)
    arguments = captured["final"], model(data), model.readout.weight, state.optimizers[1]
    assert diagnostics.sharpness(*arguments, rounds=56) == pytest.approx(exact, rel=1e-9)

    def logits(flat):
        weights = {"token.weight": flat[:64].view(8, 8), "position.weight": flat[64:].view(3, 8)}
        return torch.func.functional_call(model, weights, data.tokens)

    jacobian = torch.func.jacrev(logits)(flatten_weights(model, "embed")).detach()  # (N, p, 88)
    softmax_hessian = torch.diag_embed(q) - q[:, :, None] * q[:, None]
    gauss_newton = (jacobian.mT @ softmax_hessian @ jacobian).mean(0)
    exact = compute_exact_sharpness(state, gauss_newton, "token", "position")
    assert branch.compute_embedding_sharpness(state, rounds=30) == pytest.approx(exact, rel=1e-4)


def test_sharpness_is_null_where_it_has_no_meaning():
    def has_sharpness_by_row(state):
        return [row["readout_sharpness"] is not None for row in train_to_end(state).history.log]

    assert has_sharpness_by_row(start_tiny(steps=10)) == [False, True, True]
    assert has_sharpness_by_row(start_tiny(steps=10, freeze="readout", freeze_at=7)) == [
        False,
        True,
        False,
    ]
    assert has_sharpness_by_row(start_tiny(steps=5, loss="stablemax")) == [False, False]


def test_the_gradients_error_says_when_it_cannot_tell():
    def compute_error(loss, margin):
        return diagnostics.gradient_error(loss, torch.tensor([[margin, 0, 0]]), torch.tensor([0]))

    assert compute_error(F.cross_entropy, 20.0) == pytest.approx(2 / math.sqrt(6), 1e-5)
    assert math.isnan(compute_error(lambda logits, y: F.cross_entropy(logits.float(), y), 20.0))
    assert math.isnan(compute_error(F.cross_entropy, 50.0))


def test_the_diagnostics_take_a_language_models_logits_and_ignore_minus_100():
    features = draw_normal(2, 3, 4).float()
    head = nn.Linear(4, 5, bias=False)
    answers = torch.tensor([[1, -100, 4], [-100, 0, 2]])
    adam = torch.optim.Adam(head.parameters())
    F.cross_entropy(head(features).transpose(1, 2), answers).backward()
    adam.step()
    logits = head(features)
    kept = answers != -100
    expected = diagnostics.sharpness(features[kept], logits[kept], head.weight, adam)
    assert diagnostics.sharpness(features, logits, head.weight, adam, answers=answers) == expected
    assert diagnostics.sharpness(features, logits, head.weight, adam) != expected

    saturated = torch.tensor([[[20.0, 0, 0], [0, 1, 2]]])  # the second position is ignored
    error = diagnostics.gradient_error(F.cross_entropy, saturated, torch.tensor([[0, -100]]))
    assert error == pytest.approx(2 / math.sqrt(6), 1e-5)


def test_cross_entropy_is_recognized_by_its_values():
    train.LOSSES["float64"] = lambda logits, answers: F.cross_entropy(logits.double(), answers)
    state = train_to_end(start_tiny(loss="float64", label_smoothing=0.1, steps=5))
    stock = train_to_end(start_tiny(label_smoothing=0.1, steps=5))
    expected = train.evaluate(stock)["readout_sharpness"]
    assert train.evaluate(state)["readout_sharpness"] == pytest.approx(expected, rel=1e-3)
    train.LOSSES["stock"] = train.LOSSES["stablemax"]
    assert train.evaluate(stock)["readout_sharpness"] is None
