"""A scorer's scores and gradients beside those of each sequence alone, on the device that its model is on."""

import numpy as np
import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

from prefpad.core.groups import groups_of
from prefpad.encode.tokens import TokenExample
from prefpad.engine.check.layout import SelfCheck
from prefpad.engine.check.probes import Probes
from prefpad.engine.heads import RewardHead, TokenHead
from prefpad.engine.logprobs import chunked_head
from prefpad.engine.passes import Pass
from prefpad.engine.scorer import Layout, Scorer
from tests.tiny import logp_alone, reward_alone, tiny_tokenizer
from tests.trainers.twins import assert_same_gradients

HYBRIDS = [
    *("qwen3_5_text", "qwen3_5_moe_text", "qwen3_5", "qwen3_next", "lfm2", "nemotron_h", "granitemoehybrid", "mamba")
]
PACKED = [
    *("llama", "qwen2", "qwen3", "mistral", "gemma2", "gemma3_text", "gemma4_text", "phi3", "olmo2", "granite", "gpt2"),
    *("gpt_neox", "opt", "falcon", "mixtral", "qwen3_moe", "gpt_oss", *HYBRIDS),
]
UNFOLDED = {
    "gpt_neo": "attention registry",
    "bloom": "attention registry",
    "llama4_text": "chunked_attention",
    "llama4": "chunked_attention",
}
LAYOUTS = dict.fromkeys(PACKED, Layout.PACKED) | dict.fromkeys(UNFOLDED, Layout.UNFOLDED) | {"t5": Layout.NATIVE}
FAMILIES_AND_TASKS = [
    (family, task)
    for family in LAYOUTS
    for task in ("dpo", "reward")
    if task == "dpo" or family in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
]


def branching_pairs():
    """Longer than the tiny models' window of 5, with the pad id inside a prompt and a reply. Each ends with EOS."""
    a, b, c, d = (np.random.default_rng(n).integers(7, 300, n).tolist() for n in (9, 4, 12, 7))
    rows = [(a + b, [*c, 0, 8], c[:6]), (a + b, d, [9]), ([*a, 0, *d], b, b + d), (c[:1], d, c)]
    return [TokenExample(np.array(p), (np.array([*x, 2]), np.array([*y, 2])), None) for p, x, y in rows]


def chosen_layout(model, task="dpo", head=chunked_head):
    tokenizer = tiny_tokenizer("$A </s>", bos_token=None) if model.config.is_encoder_decoder else tiny_tokenizer()
    scorer = Scorer(model, TokenHead(head) if task == "dpo" else RewardHead(), 0)
    return scorer, SelfCheck(scorer, Probes(scorer, tokenizer).branching()).choose()


def one_pass(scorer, pairs):
    """Each reply's score, pair after pair."""
    work = Pass(groups_of(pairs), None)
    return torch.stack([own.sum() for own in scorer.run(work).values.split(scorer.head.sizes(work.samples).tolist())])


def batched(scorer):
    with scorer.fusions.applied():
        return _with_gradients(scorer.model, one_pass(scorer, branching_pairs()))


def alone(model, task):
    sides = [(p.prompt.tolist(), p.replies[side].tolist()) for p in branching_pairs() for side in (0, 1)]
    scores = [logp_alone(model, p, reply) if task == "dpo" else reward_alone(model, p + reply) for p, reply in sides]
    return _with_gradients(model, torch.stack(scores))


def assert_equals_alone(scorer, tolerance=1e-5):
    task = "dpo" if scorer.head.generates else "reward"
    (found, gradients), (expected, expected_gradients) = batched(scorer), alone(scorer.model, task)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
    assert_same_gradients(gradients, expected_gradients, 2 * tolerance)


def _with_gradients(model, scores):
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    weights = torch.linspace(-1, 2, len(scores)).to(scores)
    gradients = torch.autograd.grad(scores, list(trained.values()), weights, materialize_grads=True)
    return scores.detach(), dict(zip(trained, gradients, strict=True))
