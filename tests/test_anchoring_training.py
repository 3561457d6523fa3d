"""The model, schedules, batches and loss, compared with a reference and hand-computed cases."""

import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pytest import approx

from anchoring import grammar, training
from anchoring.grammar import PAD_TOKEN
from anchoring.model import OPERATORS, Model, remove_axis

BLACK = 0
BLUE = 5
RED = 180

# ------------------------------------------------------------------------------------------- model


def run_reference_block(block, h):
    """A block as it is published, with no optimization."""
    B, T, _ = h.shape
    angles = torch.arange(T)[:, None] * 10_000 ** -(torch.arange(4).to(h) / 4)
    cos = angles.cos()
    sin = angles.sin()

    def apply_rotary(x):  # dimension j pairs with j + 4
        low, high = x.chunk(2, -1)
        return torch.cat([low * cos - high * sin, low * sin + high * cos], -1)

    def add_residual(h, y):
        return F.normalize(h + (F.normalize(y, dim=-1) - h) / block.layer_count, dim=-1)

    q, k, v = (h @ block.qkv.T).view(B, T, 3, 8, 8).permute(2, 0, 3, 1, 4)
    q = F.normalize(apply_rotary(q), dim=-1)
    k = F.normalize(apply_rotary(k), dim=-1)
    scores = 8 * math.sqrt(8) * block.qk_gain * (q @ k.mT)
    heads = (scores + torch.full((T, T), -math.inf).triu(1)).softmax(-1) @ v
    h = add_residual(h, heads.transpose(1, 2).reshape(B, T, 64) @ block.out.T)
    return add_residual(h, F.gelu(8 * block.up_gain * (h @ block.up.T)) @ block.down.T)


def run_reference_model(model, tokens):
    slices = [F.normalize(model.embedding[tokens], dim=-1)]
    for block in model.blocks:
        slices.append(run_reference_block(block, slices[-1]))
    return 8 * model.logit_gain * (slices[-1] @ model.readout.T), slices


@pytest.mark.parametrize("tied, expected", [(False, 229_385), (True, 213_001)])
def test_parameter_count_is_the_published_one(tied, expected):
    assert sum(parameter.numel() for parameter in Model(tied=tied).parameters()) == expected


def test_initial_weight_vectors_have_unit_norm():
    model = Model()
    assert torch.equal(model.embedding, model.readout)
    block = model.blocks[1]
    for rows in (model.embedding, model.readout, block.qkv, block.up, block.out.T, block.down.T):
        assert rows.shape[1] == 64
        assert rows.norm(dim=1).detach().numpy() == approx(1)


@pytest.mark.parametrize("layer_count, tied", [(1, True), (4, False)])
def test_outputs_and_gradients_match_float64_reference(layer_count, tied):
    model = Model(layer_count, tied)
    gains = [parameter for parameter in model.parameters() if parameter.ndim == 0]
    with torch.no_grad():  # distinct values, so that using the wrong gain changes the output
        for index, gain in enumerate(gains):
            gain *= 1.2 + index / 5
    corpus = grammar.encode_lines(0, np.full(500, RED), np.arange(500) % 216, np.arange(500) % 7)
    batch = training.sample_batch(corpus, range(3000), True, np.random.default_rng(0))

    def collect_tensors(forward, model):
        logits, slices = forward(model, batch.inputs)
        loss = sum(training.compute_loss_terms(logits, slices, batch))
        return [logits, *slices, *torch.autograd.grad(loss, list(model.parameters()))]

    actual_tensors = collect_tensors(Model.forward, model)
    expected_tensors = collect_tensors(run_reference_model, copy.deepcopy(model).double())
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert (actual - expected).norm() <= 1e-4 * expected.norm()


@pytest.mark.parametrize(
    "operator, expected_alignments",
    [("projection", [0, 0, 0, 0]), ("operands", [0, 0.6, 0, 0.28]), ("shaped", [0, 0, -0.6, 0.28])],
)
def test_operator_gives_hand_computed_states(operator, expected_alignments):
    states = F.pad(torch.tensor([[[0.6, 0.8], [0.6, -0.8], [-0.6, 0.8], [0.28, 0.96]]]), (0, 62))
    (edited,) = OPERATORS[operator](states)
    assert edited[:, 0].tolist() == approx(expected_alignments)
    assert edited.norm(dim=1).tolist() == approx([1] * 4)


def test_later_blocks_and_readout_receive_edited_states():
    model = Model(2)
    tokens = torch.tensor([[5, 220, 9, 228]])
    h = remove_axis(model.embedding[tokens])
    for block in model.blocks:
        h = remove_axis(run_reference_block(block, h))
    torch.testing.assert_close(model(tokens, remove_axis)[0], h @ model.readout.T)


# --------------------------------------------------------------------------------------- schedules


@pytest.mark.parametrize(
    "step, learning_rate, anchor_weight, anti_subspace_weight",
    [
        (0, 0.0001, 0, 0.25),
        (248, 0.00506, 0.0502, 0.2497),
        (495, 0.01, 0.1, 0.2475),
        (2475, 0.00591, 0.1, 0.1173),
        (4455, 0.000399, 0.1, 0.03),
        (4702, 0.000176, 0.0552, 0.0166),
        (4949, 0.0001, 0.01, 0.003),
    ],
)
def test_schedules_match_reference_values(step, learning_rate, anchor_weight, anti_subspace_weight):
    config = training.build_config("handover")
    assert float(f"{training.get_learning_rate(config, step):.3g}") == learning_rate
    expected_weights = (anchor_weight, anti_subspace_weight)
    assert training.get_loss_weights(config, step) == approx(expected_weights, abs=5e-5)
    assert training.get_loss_weights(training.build_config("control"), step) == (0, 0)


def test_step_counts_are_the_published_ones():
    step_counts = [training.build_config(name).step_count for name in training.CONDITIONS]
    assert step_counts == [4950, 4950, 4950, 4950, 5002]


def test_one_epoch_run_has_one_warmup_step_and_names_its_overrides():
    config = training.build_config("control", epochs=1, lines=100_000)
    assert config.step_count == 33
    assert training.get_run_name(config) == "control_epochs1_lines100000_seed0"
    assert [training.get_learning_rate(config, step) for step in (0, 1)] == approx([1e-4, 1e-2])


# ---------------------------------------------------------------------------------- batch and loss


def test_anchor_loss_and_gradient_match_hand_computed_values():
    alignment = torch.tensor([[[0.9, 0.1, 0, 0, 1.0]]], requires_grad=True)
    loss = training.compute_anchor_loss(alignment, torch.tensor([[True] * 4 + [False]]))
    assert loss.item() == approx(0.2386, abs=5e-5)
    (gradient,) = torch.autograd.grad(loss, alignment)
    assert gradient.sum().item() == approx(-1)
    assert gradient[0, 0, 0] < -0.999
    assert gradient[0, 0, 4] == 0


def test_anchor_loss_is_zero_without_labelled_lines():
    mask = torch.ones(0, 64, dtype=torch.bool)
    assert training.compute_anchor_loss(torch.ones(5, 0, 64), mask) == 0


def test_loss_terms_ignore_padding():
    batch = training.Batch(
        inputs=torch.tensor([[PAD_TOKEN, PAD_TOKEN, 7]]),
        targets=torch.tensor([[PAD_TOKEN, 7, 7]]),
        labelled_windows=torch.tensor([0]),
        anchor_mask=torch.tensor([[False, False, True]]),
    )
    logits = torch.zeros(1, 3, 256)
    logits[0, 0, PAD_TOKEN] = 50
    terms = training.compute_loss_terms(logits, [torch.tensor([[[1.0], [1.0], [0.5]]])], batch)
    assert [term.item() for term in terms] == approx([math.log(256), 0.5, 0.25])


@pytest.mark.parametrize(
    "whole_line, mean_label_count, max_mask_length", [(True, 1.2, 6), (False, 0.85, 4)]
)
def test_batch_statistics_match_reference_values(whole_line, mean_label_count, max_mask_length):
    corpus = grammar.build_corpus(100_000)
    rng = np.random.default_rng(0)
    batches = [training.sample_batch(corpus, range(600_000), whole_line, rng) for _ in range(800)]
    label_counts = [len(batch.labelled_windows) for batch in batches]
    assert np.mean(label_counts) == approx(mean_label_count, abs=0.12)
    pad_counts = torch.cat([(batch.inputs == PAD_TOKEN).sum(1) for batch in batches])
    assert (pad_counts > 0).float().mean().item() == approx(0.1, abs=0.005)
    assert pad_counts.max() == 20
    assert all(torch.equal(batch.inputs[:, 1:], batch.targets[:, :-1]) for batch in batches)
    anchored_tokens = torch.cat(
        [batch.inputs[batch.labelled_windows][batch.anchor_mask] for batch in batches]
    )
    assert PAD_TOKEN not in anchored_tokens
    assert (grammar.NEWLINE_TOKEN in anchored_tokens) == whole_line
    assert torch.cat([batch.anchor_mask.sum(1) for batch in batches]).max() == max_mask_length


@pytest.mark.parametrize(
    "whole_line, expected_label_count", [(True, approx(0.04 * 64 * 11.3, abs=16)), (False, 0)]
)
def test_red_answer_labels_only_whole_lines_inside_token_range(whole_line, expected_label_count):
    answers = np.repeat([RED, BLUE], 100)  # the blue half is outside the token range
    corpus = grammar.encode_lines(0, np.full(200, BLACK), np.full(200, BLACK), answers)
    batch = training.sample_batch(corpus, range(600), whole_line, np.random.default_rng(0))
    assert len(batch.labelled_windows) == expected_label_count
    assert grammar.FIRST_COLOUR_TOKEN + BLUE not in batch.targets
