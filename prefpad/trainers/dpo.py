"""`PrefPadDPOTrainer`: TRL's DPO losses, those with no reference, or the user's own, on scores from the engine."""

from contextlib import ExitStack
from typing import Any

import torch
from datasets import Dataset
from peft import PeftConfig, PeftModel
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PreTrainedModel, TrainerCallback
from trl import DPOConfig, DPOTrainer
from trl.models.utils import disable_gradient_checkpointing

from prefpad import compat
from prefpad.encode.store import COLUMNS
from prefpad.encode.stream import EncodedStream
from prefpad.engine.heads import TokenHead
from prefpad.engine.passes import Scores
from prefpad.errors import PrefPadError
from prefpad.methods.base import Batch, Method
from prefpad.methods.cpo import CPO, SimPO
from prefpad.methods.custom import Custom, LossFn
from prefpad.methods.orpo import ORPO
from prefpad.methods.pairwise import NOT_FOR_THE_MODEL, SOURCE_ROWS, Ratios
from prefpad.methods.stock import DPO
from prefpad.notices import warn
from prefpad.trainers import config
from prefpad.trainers.base import ComputeMetrics, Optimizers, PrefPadTrainer, default_config
from prefpad.trainers.batches import Collator
from prefpad.trainers.data import DataLike, Encoded
from prefpad.trainers.engines import scores_of_call
from prefpad.trainers.setup import Arguments, Processor, check_encoder_decoder, fastest_head, provide_reference

_NOT_FOR_TRL = ("self", "__class__", "packing", "loss_fn", "reference_free")


class _NoReference(nn.Module):
    """TRL's constructor loads a reference, or copies the adapter, unless it is given one. This one is never kept."""


class PrefPadDPOTrainer(PrefPadTrainer, DPOTrainer):
    """A `trl.DPOTrainer` that computes no padding, each shared prefix once, and logits for reply tokens alone.

    It takes TRL's arguments. A dataset may also be a path, a folder from `prefpad prepare` or a Hub name, and the
    model may also be an encoder-decoder, or the name of an adapter. `packing` overrides the config's setting.

    `loss_fn` takes a micro-batch's `ScoredPairs`, and returns each pair's loss, alone or with a dict of metrics. With
    `reference_free` it is given no reference log-probs, and no reference is loaded or run.
    """

    _head, _task, _reference_columns = TokenHead(fastest_head), "dpo", COLUMNS
    _own_loss: LossFn | str | None = None  # the user's function, or the name of a loss that TRL lacks

    def __init__(
        self,
        model: str | PreTrainedModel | PeftModel,
        ref_model: PreTrainedModel | None = None,
        args: DPOConfig | None = None,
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
        loss_fn: LossFn | None = None,
        reference_free: bool = False,
    ) -> None:
        given = {name: value for name, value in locals().items() if name not in _NOT_FOR_TRL}
        given["args"] = args or default_config(config.PrefPadDPOConfig, model, "DPO")
        if not compat.overridden(self, *compat.LOSS_METHODS):  # a subclass may have losses of its own
            config.check_loss_names(given["args"])
        self._choose_loss(given, loss_fn, reference_free)
        self._construct(super().__init__, given, packing)

    @property
    def ref_model(self) -> PreTrainedModel | None:
        return self.__dict__.get("ref_model")

    @ref_model.setter
    def ref_model(self, model: PreTrainedModel | None) -> None:
        self.__dict__["ref_model"] = None if isinstance(model, _NoReference) else model

    def compute_ref_log_probs(self, model: nn.Module, inputs: Batch) -> tuple[Tensor, Tensor]:
        """TRL would hand the data's own columns to the model."""
        return super().compute_ref_log_probs(model, {key: inputs[key] for key in inputs if key != SOURCE_ROWS})

    def _choose_loss(self, given: Arguments, loss_fn: LossFn | None, reference_free: bool) -> None:
        args = given["args"]
        if loss_fn is not None:
            config.check_loss_fn(args, loss_fn, reference_free=reference_free)
            self._own_loss, self._reference_free, self._reads_rows = loss_fn, reference_free, True
            compat.name_method(self, "a custom loss", {})
        elif paper := config.check_loss_type(args):
            config.check_scale(args)
            self._own_loss, self._reference_free = args.loss_type[0], True
            compat.name_method(self, paper.name, {"title": paper.title, "id": paper.arxiv})
        elif reference_free:
            names = ", ".join(config.WITHOUT_REFERENCE)
            raise PrefPadError(f"`reference_free` describes a `loss_fn`. Give one, or set `loss_type` to {names}.")
        if self._reference_free and given["ref_model"] is not None:
            raise PrefPadError("`ref_model` has no meaning with a loss that needs no reference. Leave it out.")

    def _method(self) -> Method:
        live = not self.precompute_ref_logps and not self._reference_free
        common: Arguments = {"needs_reference": live, "routers": self.aux_loss_enabled}
        if self._own_loss is None:
            return DPO(
                trl_loss=self._loss_of_scores, loss_types=self.loss_types, use_weighting=self.use_weighting, **common
            )
        common |= {"report": self._report, "beta": self.beta, "router_weight": self.router_aux_loss_coef}
        if callable(self._own_loss):
            return Custom(function=self._own_loss, precomputed=self.precompute_ref_logps, **common)
        if self._own_loss == "orpo":
            images, in_use = self._parts.data.images, self._parts.loaders.in_use
            with_prompt = in_use and not self.model.config.is_encoder_decoder
            return ORPO(with_prompt=with_prompt, image_token=images.token_id if images else None, **common)
        alpha, common["label_smoothing"] = getattr(self.args, "cpo_alpha", None), self.label_smoothing
        if self._own_loss == "cpo":
            return CPO(nll_weight=1.0 if alpha is None else alpha, **common)
        return SimPO(nll_weight=alpha or 0.0, margin=getattr(self.args, "simpo_gamma", config.SIMPO_GAMMA), **common)

    def _loss_of_scores(self, batch: Batch, policy: Scores, reference: Scores | None) -> Tensor:
        ready = compat.ReadyModel(outputs=policy.as_outputs())
        return compat.dpo_loss(self, self._trl_loss, reference and reference.as_outputs(), ready, batch, False)

    def _loss_of_calls(self, model: nn.Module, batch: Batch, return_outputs: bool) -> Any:
        """A subclass has finished editing the batch by now, so stored reference scores for it can be reused."""
        method, engines, reference = self._method(), self._parts.engines, None
        if method.needs_reference:
            reference = engines.reference_scores(batch, remember=engines.will_reuse_reference())
        if self._own_loss is None:
            if reference is None:
                return self._trl_loss(self, model, batch, return_outputs)
            return compat.dpo_loss(self, self._trl_loss, reference.as_outputs(), model, batch, return_outputs)
        inputs = {key: value for key, value in batch.items() if key not in NOT_FOR_THE_MODEL} | {"use_cache": False}
        if method.needs_reference and reference is None:
            plain = disable_gradient_checkpointing(self.model, self.args.gradient_checkpointing_kwargs)
            with torch.no_grad(), plain, engines.reference.selected():
                reference = scores_of_call(self.ref_model or self.model, inputs, method.scored(batch))
        routed = {**inputs, "output_router_logits": True} if method.routers else inputs
        loss = method.loss(batch, scores_of_call(model, routed, method.scored(batch)), reference)
        with torch.no_grad():
            return (loss, model(**inputs)) if return_outputs else loss

    def _report(self, batch: Batch, ratios: Ratios) -> None:
        """Logs the metrics of our own losses. They cross the ranks in one call, and leave the device in one copy."""
        names, tokens = sorted(ratios), batch["attention_mask"].sum(dim=1).view(2, -1).sum(dim=0)
        table = torch.stack([tokens.float(), *(part.float() for name in names for part in ratios[name])], dim=1)
        # An evaluation's last batch is filled up with repeated pairs, which `gather_for_metrics` drops.
        gather = self.accelerator.gather if self.model.training else self.accelerator.gather_for_metrics

        def record(rows: Tensor) -> None:
            count, *sums = rows.double().sum(dim=0).tolist()
            means = [total / (weight or 1) for total, weight in zip(sums[::2], sums[1::2], strict=True)]
            compat.record_metrics(self, dict(zip(names, means, strict=True)), round(count))

        self._parts.steps.losses.read(gather(table), record)

    def _before_trl(self, given: Arguments, blocks: ExitStack) -> None:
        if given["args"].truncation_mode == "keep_end" and self._parts.loaders.in_use:
            warn("`truncation_mode` is ignored: a long prompt is cut first, and then the replies lose their ends.")
        check_encoder_decoder(given)
        if self._reference_free:
            given["ref_model"] = _NoReference()
        else:
            provide_reference(given, blocks)

    def _finish_data(self, encoded: Dataset | EncodedStream, role: str) -> Encoded:
        data, columns = self._parts.data, encoded.column_names if isinstance(encoded, Dataset) else ()
        if COLUMNS[0] in columns and not data.args.precompute_ref_log_probs:
            hint = "This loss needs none" if self._reference_free else "Set `precompute_ref_log_probs=True` to use them"
            data.warn_once(f"The data's reference log-probs are ignored. {hint}.")
        return encoded
