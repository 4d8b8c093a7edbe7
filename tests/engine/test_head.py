"""The chunked head, and TRL's as we call it on a GPU, against plain autograd on whole logits."""

import os

import pytest
import torch

from prefpad.engine import logprobs
from prefpad.engine.logprobs import LogitMap, chunked_head, scores_from_logits
from prefpad.stack import release
from prefpad.trainers.engines import trl_head

TRITON_ONLY = release("trl") == (1, 15) and not os.environ.get("TRITON_INTERPRET")


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize(
    ("fast", "logit_map"),
    [
        (chunked_head, LogitMap()),
        (chunked_head, LogitMap(0.5, 2.0)),
        (chunked_head, LogitMap(vocabulary=45)),
        pytest.param(trl_head, LogitMap(0.5, 2.0), marks=pytest.mark.skipif(TRITON_ONLY, reason="needs Triton")),
    ],
)
def test_scores_and_gradients_equal_those_of_whole_logits(monkeypatch, fast, logit_map, frozen):
    monkeypatch.setattr(logprobs, "MATMUL_ELEMENTS", 400)
    monkeypatch.setattr(logprobs, "_CACHED_ELEMENTS", 150)
    torch.manual_seed(0)
    hidden = torch.randn(23, 8, requires_grad=True)
    weight, bias = (torch.randn(shape, requires_grad=not frozen) for shape in ((50, 8), (50,)))
    logits = (hidden @ weight.T + bias)[:, : logit_map.vocabulary] * logit_map.scale
    logits = logit_map.softcap * torch.tanh(logits / logit_map.softcap) if logit_map.softcap else logits
    targets = torch.where(torch.arange(23) % 2 == 0, logits.argmax(-1), torch.randint(45, (23,)))
    found, expected = fast(hidden, weight, bias, targets, logit_map), scores_from_logits(logits, targets)
    torch.testing.assert_close(found, expected)
    leaves, grad = [hidden] if frozen else [hidden, weight, bias], torch.randn(23)
    for loss in (lambda s: s.log_probs @ grad, lambda s: s.log_probs @ grad + s.entropy @ grad.flip(0)):
        gradients = (torch.autograd.grad(loss(scores), leaves, retain_graph=True) for scores in (found, expected))
        torch.testing.assert_close(*gradients)
    assert torch.equal(fast(hidden, weight, bias, targets, logit_map, False).log_probs, found.log_probs)


def test_of_equal_logits_the_first_is_the_top_one():
    hidden, weight = torch.ones(4, 1), torch.tensor([[1.0], [0.0], [1.0], [1.0]])
    assert chunked_head(hidden, weight, None, torch.arange(4), LogitMap()).is_top1.tolist() == [
        True,
        False,
        False,
        False,
    ]
