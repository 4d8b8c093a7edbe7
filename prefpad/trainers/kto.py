"""`PrefPadKTOTrainer`: TRL's KTO losses and metrics, on scores from the engine."""

import copy
from contextlib import ExitStack
from typing import Any, cast

import numpy as np
import torch
from datasets import Dataset
from peft import PeftConfig, PeftModel
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PreTrainedModel, TrainerCallback
from trl import KTOConfig, KTOTrainer

from prefpad import compat, ranks
from prefpad.collate.images import IMAGES
from prefpad.collate.pad import REFERENCE_COLUMNS, has_kl_term
from prefpad.encode.stream import EncodedStream
from prefpad.engine.heads import TokenHead
from prefpad.engine.passes import Scores
from prefpad.engine.step import Step
from prefpad.errors import PrefPadError
from prefpad.methods.base import Batch
from prefpad.methods.kto import KL_RATIOS, KTO, LOSSES, halves, reference_logps
from prefpad.packing.partition import Slots
from prefpad.packing.sequences import Sequences
from prefpad.trainers.base import ComputeMetrics, Optimizers, PrefPadTrainer, default_config
from prefpad.trainers.batches import Collator, on_host
from prefpad.trainers.config import PrefPadKTOConfig
from prefpad.trainers.data import DataLike, Encoded
from prefpad.trainers.engines import Engines, scores_of_call
from prefpad.trainers.kto_rows import as_kto_rows
from prefpad.trainers.setup import Arguments, Processor, check_encoder_decoder, fastest_head, provide_reference

# What training on a token costs, counted in forward passes. With LoRA it is 2, and recomputing every layer adds 1.
_TRAINING_COST = 2.5


class PrefPadKTOTrainer(PrefPadTrainer, KTOTrainer):
    """A `trl.KTOTrainer` that computes no padding, and a prompt once for both its own reply and the KL term's.

    It takes TRL's arguments. A dataset may also be a path, a folder from `prefpad prepare` or a Hub name, unpaired or
    of pairs, and the model may also be the name of an adapter. `packing` overrides the config's setting.
    """

    _head, _task = TokenHead(fastest_head), None
    ref_model: PreTrainedModel | None

    def __init__(
        self,
        model: str | PreTrainedModel | PeftModel,
        ref_model: PreTrainedModel | None = None,
        args: KTOConfig | None = None,
        data_collator: Collator | None = None,
        train_dataset: DataLike | None = None,
        eval_dataset: DataLike | dict[str, DataLike] | None = None,
        processing_class: Processor | None = None,
        compute_metrics: ComputeMetrics | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: Optimizers = (None, None),
        quantization_config: BitsAndBytesConfig | None = None,
        peft_config: PeftConfig | None = None,
        *,
        packing: bool | None = None,
    ) -> None:
        given = {name: value for name, value in locals().items() if name not in ("self", "packing", "__class__")}
        given["args"] = args = args or default_config(PrefPadKTOConfig, model, "KTO")
        if args.loss_type not in LOSSES and not compat.overridden(self, *compat.LOSS_METHODS):
            raise PrefPadError(f"Unknown loss type {args.loss_type!r} in `loss_type`. Choose from {', '.join(LOSSES)}.")
        self._reference_columns = REFERENCE_COLUMNS if has_kl_term(args.loss_type) else REFERENCE_COLUMNS[:1]
        self._construct(super().__init__, given, packing)

    def compute_ref_log_probs(self, model: nn.Module, inputs: Batch) -> tuple[Tensor, Tensor | None]:
        """Both kinds of row go into one tree, where TRL makes a call for each."""
        is_reference = model is (self.model if self.ref_model is None else self.ref_model)
        if is_reference and (scores := self._parts.engines.reference_scores(inputs, remember=False)) is not None:
            own, kl = reference_logps(inputs, scores)
            return own, kl if self.calculate_KL else None
        if inputs.keys() <= KTO.keys - {IMAGES}:
            return super().compute_ref_log_probs(model, inputs)
        # TRL gives the model only ids and masks here, and so would score the replies without their images.
        call = {key: inputs[key] for key in inputs if not key.startswith(("KL_", "ref_", "label", "completion_mask"))}
        with torch.no_grad(), self._parts.engines.reference.selected(), self.accelerator.autocast():
            own = scores_of_call(model, call | {"use_cache": False}, inputs["completion_mask"] != 0).values.sum(-1)
            return own, compat.kl_logps(self, model, inputs)

    def _method(self) -> KTO:
        live, routers = not self.precompute_ref_logps, self.aux_loss_enabled
        return KTO(trl_loss=self._loss_of_scores, with_kl=self.calculate_KL, needs_reference=live, routers=routers)

    def _loss_of_scores(self, batch: Batch, policy: Scores, reference: Tensor, kl_ratios: Tensor | None) -> Tensor:
        ready = compat.ReadyModel(outputs=policy.as_outputs())
        return compat.kto_loss(self, self._trl_loss, reference, kl_ratios, ready, batch, False)

    def _loss_of_calls(self, model: nn.Module, batch: Batch, return_outputs: bool) -> Any:
        """The reference's scores come from the engine where they can, and TRL's code calls the policy."""
        engines, scores = self._parts.engines, None
        if engines.plain or compat.overridden(self, compat.KL_METHOD):
            return self._trl_loss(self, model, batch, return_outputs)
        if self.calculate_KL and torch.is_grad_enabled():  # the runner itself counts only passes with gradients
            mask = on_host(batch)["KL_attention_mask"]
            engines.policy.tokens_trained += int(mask.sum()) if engines.policy.packed else mask.size
        if not self.precompute_ref_logps:
            scores = engines.reference_scores(batch, remember=engines.will_reuse_reference())
            if scores is None:
                return self._trl_loss(self, model, batch, return_outputs)
        (own, kl), kl_logps = reference_logps(batch, scores), compat.kl_logps(self, model, batch)
        ratios = None if kl_logps is None else kl_logps - kl
        return compat.kto_loss(self, self._trl_loss, own, ratios, model, batch, return_outputs)

    def _before_trl(self, given: Arguments, blocks: ExitStack) -> None:
        check_encoder_decoder(given)
        provide_reference(given, blocks)

    def _finish_data(self, encoded: Dataset | EncodedStream, role: str) -> Encoded:
        data = self._parts.data
        return as_kto_rows(encoded, role, data.args, data.settings.max_length, data.warn_once)

    def _score_ahead(self, batches: list[Batch], read: list[Sequences]) -> tuple[list[Batch], list[Sequences]]:
        """If the KL rows are scored ahead, the batches get their log-ratios, and only their own rows remain."""
        engines, method = self._parts.engines, self._method()
        runner, plan = engines.policy, engines.policy.training_plan
        assert plan is not None
        if not method.with_kl or not go_ahead(runner.slots, plan.split, method, read):
            return batches, read
        own, kl = zip(*map(halves, read), strict=True)
        ratios = _log_ratios(engines, Step(runner, kl, plan, merge=engines.packed), method, batches)
        batches = [copy.copy(batch) for batch in batches]  # the step may be repeated, with another plan
        for batch, found in zip(batches, ratios, strict=True):
            cast(dict[str, Tensor], batch)[KL_RATIOS] = found
        return batches, list(own)


def go_ahead(slots: Slots, budget: int | None, method: KTO, read: list[Sequences]) -> bool:
    """Whether to score a step's KL rows first, with no gradient, and not on the tree with the rest. All ranks agree.

    On the tree they share their prompts, but their replies go through the backward pass. They must go first if a
    micro-batch may be divided, or if its load-balancing loss would count them.
    """
    counts = [[slots.count(part.rows) for part in (whole, *halves(whole))] for whole in read]
    together, own, kl = ranks.gather(np.array(counts)).transpose(2, 0, 1)
    if method.routers or together.max() > (budget or np.inf):
        return True
    live = method.needs_reference
    return kl.sum() * (1 + live) < (together - own).sum() * (_TRAINING_COST + live)


def _log_ratios(engines: Engines, step: Step, method: KTO, batches: list[Batch]) -> list[Tensor]:
    if method.needs_reference:
        found = step.reference_scores(engines.reference, remember=engines.will_reuse_reference())
        references = [scores.values.sum(-1) for scores in found]
    else:
        references = [batch["ref_KL_logps"].to(step.runner.scorer.device) for batch in batches]
    with torch.no_grad():
        policy = step.scores(step.runner.run)
    step.runner.tokens_trained += sum(step.runner.slots.count(planned.work.sequences.rows) for planned in step.passes)
    return [scores.values.sum(-1) - reference for scores, reference in zip(policy, references, strict=True)]
