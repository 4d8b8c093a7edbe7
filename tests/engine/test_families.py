"""Each family's scores and gradients, in the layout that the self-check picks, against the sequences alone."""

import re

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from prefpad.encode.tokens import TokenExample
from prefpad.engine.heads import TokenHead
from prefpad.engine.logprobs import chunked_head
from prefpad.engine.scorer import Layout
from tests.engine import sweep
from tests.engine.oracle import (
    FAMILIES_AND_TASKS,
    LAYOUTS,
    UNFOLDED,
    assert_equals_alone,
    branching_pairs,
    chosen_layout,
    one_pass,
)
from tests.tiny import tiny_model


@pytest.mark.parametrize(("family", "task"), FAMILIES_AND_TASKS)
def test_scores_and_gradients_equal_each_sequence_alone(family, task):
    scorer, verdict = chosen_layout(tiny_model(family, task), task)
    assert verdict.layout is LAYOUTS[family]
    assert UNFOLDED.get(family, "") in (verdict.reason or "")
    assert_equals_alone(scorer)


@pytest.mark.parametrize("family", ["deepseek_v32", "qwen4_text", "falcon_h1", "dory", "cpmant"])
def test_the_sweep_gives_what_the_manual_says(family):
    assert sweep.outcome(family).layout == listed_layouts()[family]


def test_the_manual_lists_the_popular_families():
    popular = {family: str(layout) for family, layout in LAYOUTS.items() if family != "t5"}
    assert popular.items() <= listed_layouts().items()


def listed_layouts():
    table = sweep.MANUAL.read_text().split(sweep.START)[1].split(sweep.END)[0]
    rows = [line.split("|") for line in table.splitlines() if "| `" in line]
    return {name: row[1].strip() for row in rows for name in re.findall(r"`([\w-]+)`", row[3])}


def test_a_layer_that_leaks_between_branches_is_caught_by_its_numbers():
    model = tiny_model()
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, out: out + 0.01 * out.cumsum(1))
    scorer, verdict = chosen_layout(model)
    assert "packed scores differ from unpacked ones" in verdict.reason
    assert_equals_alone(scorer)


def test_a_window_that_only_the_mask_knows_of_is_not_packed():
    model = tiny_model("qwen2", sliding_window=4096)
    model.model.layers[0].self_attn.sliding_window = None
    assert "sliding window is known only to its attention mask" in chosen_layout(model)[1].reason


def test_a_head_that_does_more_than_its_config_says_runs_in_its_own_forward_pass():
    model = tiny_model()
    model.lm_head.register_forward_hook(lambda module, args, logits: logits * 1.5)
    scorer, verdict = chosen_layout(model)
    assert verdict.layout is Layout.NATIVE
    assert_equals_alone(scorer)


def test_a_trainable_scale_on_the_logits_gets_its_gradient_though_it_starts_at_one():
    model = tiny_model()
    model.lm_head.scale = torch.nn.Parameter(torch.ones(()))
    model.lm_head.register_forward_hook(lambda head, args, logits: logits * head.scale)
    scorer, verdict = chosen_layout(model)
    assert verdict.layout is Layout.NATIVE
    assert_equals_alone(scorer)


def test_an_adapter_on_the_head_is_not_bypassed():
    config = LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False, task_type="CAUSAL_LM")
    assert_equals_alone(chosen_layout(get_peft_model(tiny_model(), config))[0])


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_rounding_in_bf16_is_not_taken_for_a_fault(family):
    assert chosen_layout(tiny_model(family).bfloat16())[1].layout is Layout.PACKED


def test_the_encoder_reads_each_prompt_once():
    scorer, shapes = chosen_layout(tiny_model("t5"))[0], []
    scorer.base.encoder.register_forward_hook(lambda module, args, out: shapes.append(out.last_hidden_state.shape[:2]))
    one_pass(scorer, branching_pairs())
    assert shapes == [(3, 17)]


def test_the_backbone_sees_the_tree_and_the_head_each_scored_token_once():
    scorer, seen = chosen_layout(tiny_model())[0], []
    scorer.base.model.embed_tokens.register_forward_hook(lambda module, args, out: seen.append(tuple(args[0].shape)))
    scorer.head = TokenHead(lambda hidden, *rest: seen.append(len(hidden)) or chunked_head(hidden, *rest))
    pair = TokenExample(np.array([5, 6, 7]), (np.array([8, 9, 2]), np.array([8, 2])), None)
    one_pass(scorer, [pair, pair])
    assert seen == [(1, 7), 4]
