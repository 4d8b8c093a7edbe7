"""The self-check of a loss: our objective against the installed TRL's code, on a probe batch with made-up scores."""

from dataclasses import replace
from types import SimpleNamespace

import torch
from torch import Tensor
from transformers import Trainer

from prefpad import compat
from prefpad.data.records import DataKind
from prefpad.engine.passes import Scores
from prefpad.errors import PrefPadError
from prefpad.objectives.base import Objective, Scored
from prefpad.trainers.batches import REFERENCE_KEYS, Batch, groups_of_batch
from prefpad.trainers.calls import scores_by_calls

_LENGTHS = (7, 4, 6, 3, 5, 7, 4, 6)  # of the probe's rows, each of which has a prompt of two tokens


def loss_mismatch(trainer: Trainer, objective: Objective, trl_loss: compat.Forward, *, generates: bool) -> str | None:
    """How TRL's loss or its gradient differs from the `objective`'s, or None. No model runs, and no rank waits."""
    draw = torch.Generator().manual_seed(0)
    batch = _probe(objective.kind, draw, generates=generates)
    rows, width = batch["input_ids"].shape
    scores = (-torch.rand(rows, width - 1, generator=draw)).requires_grad_()

    def model(labels: Tensor | None = None, **inputs: object) -> SimpleNamespace:
        scored = torch.ones_like(scores) if labels is None else labels[:, 1:] != -100
        logps = scores * scored
        statistics = dict.fromkeys(Scores._fields[1:4], logps.detach() / 2)
        statistics |= {"is_top1": logps < -0.5, "label_mask": scored}
        return SimpleNamespace(log_probs=logps, logits=scores[:, :1], aux_loss=scores.square().mean(), **statistics)

    objective = replace(objective, precompute_ref_logps=True)
    try:
        with torch.enable_grad():
            groups = groups_of_batch(batch, objective, generates=generates, exact=False)
            assert groups is not None
            scored = Scored(groups, scores_by_calls(model, batch, groups, generates=generates, routers=True))
            scored = Scored(groups, scored.policy, pooled=objective.to_pool(scored))
            ours = objective(scored).mean(objective.count(groups))
            theirs = trl_loss(compat.detached_trainer(trainer), model, dict(batch), False)
            found, expected = (torch.autograd.grad(loss, scores)[0] for loss in (ours, theirs))
    except ValueError as error:  # how TRL refuses a setting, such as a loss that only its later releases have
        raise PrefPadError(f"The installed TRL refuses this loss: {error}") from error
    except Exception as error:  # a later release may ask anything of its model
        return f"on a probe batch, {type(error).__name__} was raised: {error}"
    if not torch.allclose(ours, theirs, rtol=1e-4, atol=1e-6, equal_nan=True):
        return f"on a probe batch, TRL's is {theirs.item():.6g} and prefpad's is {ours.item():.6g}"
    if (found - expected).norm() > 1e-4 * expected.norm() + 1e-7:
        return "on a probe batch, their gradients differ"
    return None


def _probe(kind: DataKind, draw: torch.Generator, *, generates: bool) -> Batch:
    """The reference's log-probs lie near the policy's, and those of the KL rows below, so that the KL term counts."""
    lengths = torch.tensor(_LENGTHS)
    columns = torch.arange(max(_LENGTHS))
    real = (columns < lengths[:, None]).long()
    batch = {"input_ids": real, "attention_mask": real}
    if not generates:
        return batch | {"margin": torch.rand(len(lengths) // 2, generator=draw)}
    if kind is DataKind.SUPERVISED:
        return batch | {"labels": real.where(real * (columns >= 2) == 1, -100)}
    batch["completion_mask"] = real * (columns >= 2)
    reference = (2 - lengths) / 2 + torch.randn(len(lengths), generator=draw)
    if kind is DataKind.PAIRS:
        return batch | dict(zip(REFERENCE_KEYS[kind], reference.chunk(2), strict=True))
    batch |= {f"KL_{key}": value for key, value in batch.items()}
    return batch | dict(zip(REFERENCE_KEYS[kind], (reference, reference - 2), strict=True)) | {"label": lengths > 4}
