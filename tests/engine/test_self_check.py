"""What the self-check catches, and what it lets through."""

import pytest
import torch
from transformers import PreTrainedModel
from transformers.integrations import liger

from prefpad.core.tree import plan_tree
from prefpad.engine.check.probes import Probes
from prefpad.engine.heads import TokenHead
from prefpad.engine.scorer import Layout, Scorer
from tests.engine.oracle import assert_equals_alone, chosen_layout
from tests.tiny import tiny_model
from tests.trainers.twins import build


def with_mlp(change, model=None):
    model = model or tiny_model()
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, out: change(out))
    return model


@pytest.mark.parametrize(
    ("family", "overrides", "least", "most"),
    [
        ("llama", {}, 129, 170),
        ("nemotron_h", {"chunk_size": 256}, 257, 300),
        ("mistral", {"sliding_window": 200}, 201, 240),
        ("mistral", {"sliding_window": 4096}, 129, 170),
        ("gpt2", {"n_positions": 24}, 1, 24),
    ],
)
def test_the_probe_crosses_a_tile_a_chunk_and_a_window_within_the_models_positions(
    tokenizer, family, overrides, least, most
):
    rows = Probes(Scorer(tiny_model(family, **overrides), TokenHead(), 0), tokenizer).branching()
    assert rows[-1].targets[0] >= least
    assert max(plan_tree([row.ids for row in rows]).lengths) >= least
    assert max(len(row.ids) for row in rows) <= most


def test_a_leak_that_is_far_below_rounding_is_caught_by_the_gradient():
    verdict = chosen_layout(with_mlp(lambda out: out + 1e-4 * out.cumsum(1), tiny_model().bfloat16()))[1]
    assert "gradient reaches tokens of other sequences" in verdict.reason


def test_right_scores_with_a_wrong_gradient_are_not_packed():
    scorer, verdict = chosen_layout(with_mlp(lambda out: out + (out.shape[1] > 200) * (out - out.detach())))
    assert "gradients differ from those of a sequence alone" in verdict.reason
    assert_equals_alone(scorer)


def test_a_model_with_no_backward_pass_is_checked_by_its_scores():
    def refuse(gradient):
        raise RuntimeError("this kernel is for inference")

    def for_inference(out):
        if out.requires_grad:
            out.register_hook(refuse)

    assert chosen_layout(with_mlp(for_inference))[1].layout is Layout.PACKED


def test_a_model_that_magnifies_rounding_is_not_refused():
    difference = chosen_layout(with_mlp(lambda out: out + 0.3 * (1e6 * out.detach()).sin()))[1].difference
    assert difference.ok
    assert difference.mean > 2e-4  # several times what is allowed to a calmer model


def test_a_score_that_overflows_on_a_random_token_does_not_refuse_the_model(tokenizer):
    model = tiny_model()
    token = Probes(Scorer(model, TokenHead(), 0), tokenizer).branching()[-1].ids[-1]
    model.lm_head.bias = torch.nn.Parameter(torch.zeros(320).index_fill(0, torch.tensor(token), -torch.inf))
    assert chosen_layout(model)[1].difference.ok


def test_the_check_sees_the_kernels_of_liger(tmp_path, mocker, notices):
    def leaky(model, config):
        with_mlp(lambda out: out + 0.01 * out.cumsum(1), model)

    mocker.patch.object(liger, "apply_liger_kernel", leaky)  # its kernels need a GPU
    build(tmp_path, use_liger_kernel=True)
    assert "Batches are padded for the model: packed scores differ" in notices()


def test_the_check_sees_the_kernels_that_training_mode_brings(tmp_path, mocker, notices):
    model, own, swapped = tiny_model(), PreTrainedModel.train, []

    def train(self, mode=True):  # transformers swaps Hub kernels here; they need a GPU
        if self is model:
            swapped[:] = [mode]
        return own(self, mode)

    mocker.patch.object(PreTrainedModel, "train", train)
    with_mlp(lambda out: out + 0.01 * out.cumsum(1) * any(swapped), model)
    build(tmp_path, with_={"model": model, "ref_model": tiny_model()})
    assert "Batches are padded for the model: packed scores differ" in notices()
    assert not model.training
