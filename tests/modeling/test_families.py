"""Each family's scores and gradients, in the layout that the self-check picks, against the sequences alone."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from prefpad.collate.plan import Plan
from prefpad.encode.tokens import TokenPair
from prefpad.modeling.check import SelfCheck, probe_pairs
from prefpad.modeling.scorer import Layout, Scorer
from prefpad.modeling.work import Work
from tests.tiny import logp_alone, reward_alone, tiny_model, tiny_tokenizer
from tests.trainers.twins import assert_same_gradients

CPU = torch.device("cpu")
PACKED = [
    *("llama", "qwen2", "qwen3", "mistral", "gemma2", "gemma3_text", "phi3", "olmo2", "granite", "gpt2", "gpt_neox"),
    *("opt", "mixtral", "qwen3_moe"),
]
PADDED = {
    "gpt_neo": "attention registry",
    "bloom": "attention registry",
    "falcon": "do not pass the tree on",
    "mamba": "convolution or recurrent",
    "lfm2": "convolution or recurrent",
    "gpt_oss": "attention sinks",
    "t5": "encoder-decoder",
}
NO_CLASSIFIER = ("granite", "mamba", "lfm2")


def branching_pairs():
    """Longer than the tiny models' window of 5, with the pad id inside a prompt and a reply. Each ends with EOS."""
    a, b, c, d = (np.random.default_rng(n).integers(7, 300, n).tolist() for n in (9, 4, 12, 7))
    rows = [(a + b, [*c, 0, 8], c[:6]), (a + b, d, [9]), ([*a, 0, *d], b, b + d), (c[:1], d, c)]
    return [TokenPair(np.array(p), np.array([*x, 2]), np.array([*y, 2]), None, {}) for p, x, y in rows]


def chosen_layout(model, task="dpo"):
    tokenizer = tiny_tokenizer("$A </s>", bos_token=None) if model.config.is_encoder_decoder else tiny_tokenizer()
    scorer = Scorer(model, task, 0)
    return scorer, SelfCheck(scorer, probe_pairs(scorer.base, tokenizer, task), CPU).choose()


def assert_equals_alone(scorer):
    model, pairs = scorer.model, branching_pairs()
    sides = [(p.prompt.tolist(), getattr(p, side).tolist()) for side in ("chosen", "rejected") for p in pairs]
    found = scorer.run(Work(Plan.of_pairs(pairs, 0)), CPU).sum(-1)
    if scorer.task == "dpo":
        expected = torch.stack([logp_alone(model, prompt, reply) for prompt, reply in sides])
    else:
        expected = torch.stack([reward_alone(model, prompt + reply) for prompt, reply in sides])
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    both = (
        torch.autograd.grad(scores, list(trained.values()), torch.linspace(-1, 2, 8), materialize_grads=True)
        for scores in (found, expected)
    )
    assert_same_gradients(*(dict(zip(trained, gradients, strict=True)) for gradients in both))


@pytest.mark.parametrize(
    ("family", "task"),
    [(f, task) for f in [*PACKED, *PADDED] for task in ("dpo", "reward") if task == "dpo" or f not in NO_CLASSIFIER],
)
def test_scores_and_gradients_equal_each_sequence_alone(family, task):
    scorer, verdict = chosen_layout(tiny_model(family, task), task)
    assert (verdict.layout is Layout.PACKED) == (family in PACKED)
    assert family in PACKED or PADDED[family] in verdict.reason
    assert_equals_alone(scorer)


def test_the_manual_lists_these_families():
    table = (Path(__file__).parents[2] / "docs/models.md").read_text()
    rows = [line for line in table.splitlines() if line.startswith("|")]
    listed = {name: "| packed" in row for row in rows for name in re.findall(r"`(\w+)`", row.split("|")[1])}
    assert {family: listed.get(family) for family in [*PACKED, *PADDED]} == {f: f in PACKED for f in [*PACKED, *PADDED]}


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


def test_an_adapter_on_the_head_is_not_bypassed():
    config = LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False, task_type="CAUSAL_LM")
    assert_equals_alone(chosen_layout(get_peft_model(tiny_model(), config))[0])


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_rounding_in_bf16_is_not_taken_for_a_fault(family):
    assert chosen_layout(tiny_model(family).bfloat16())[1].layout is Layout.PACKED


def test_the_encoder_reads_each_prompt_once():
    scorer, shapes = chosen_layout(tiny_model("t5"))[0], []
    scorer.base.encoder.register_forward_hook(lambda module, args, out: shapes.append(out.last_hidden_state.shape[:2]))
    scorer.run(Work(Plan.of_pairs(branching_pairs(), 0)), CPU)
    assert shapes == [(3, 17)]


def test_the_backbone_sees_the_tree_and_the_head_each_scored_token_once():
    scorer, seen = chosen_layout(tiny_model())[0], []
    scorer.base.model.embed_tokens.register_forward_hook(lambda module, args, out: seen.append(tuple(args[0].shape)))
    own_head = scorer.head
    scorer.head = lambda hidden, *rest: seen.append(len(hidden)) or own_head(hidden, *rest)
    pair = TokenPair(np.array([5, 6, 7]), np.array([8, 9, 2]), np.array([8, 2]), None, {})
    scorer.run(Work(Plan.of_pairs([pair, pair], 0)), CPU)
    assert seen == [(1, 7), 4]
