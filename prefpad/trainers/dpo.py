"""`PrefPadDPOTrainer`: TRL's DPO losses, those with no reference, or the user's own, on scores from the engine."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any, cast

from datasets import Dataset
from peft import PeftConfig, PeftModel
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PreTrainedModel, TrainerCallback
from trl import DPOConfig, DPOTrainer

from prefpad import compat
from prefpad.data.records import DataKind
from prefpad.encode.store import COLUMNS
from prefpad.encode.stream import EncodedStream
from prefpad.engine.heads import TokenHead
from prefpad.errors import PrefPadError
from prefpad.notices import warn
from prefpad.objectives.custom import Custom, LossFn
from prefpad.objectives.dpo import Preference
from prefpad.objectives.table import LOSSES
from prefpad.trainers import config
from prefpad.trainers.base import ComputeMetrics, Optimizers, PrefPadTrainer, default_config
from prefpad.trainers.batches import Batch, Collator
from prefpad.trainers.data import DataLike, Encoded
from prefpad.trainers.engines import fastest_head
from prefpad.trainers.setup import Arguments, Processor, check_encoder_decoder, provide_reference

_NOT_FOR_TRL = ("self", "__class__", "packing", "loss_fn", "reference_free")


class _NoReference(nn.Module):
    """TRL's constructor loads a reference, or copies the adapter, unless it is given one. This one is never kept."""


class _NeverKept:
    """Sets `ref_model` to None in place of a `_NoReference`. With no `__get__`, reading it finds the plain value."""

    def __set__(self, trainer: object, model: nn.Module | None) -> None:
        vars(trainer)["ref_model"] = None if isinstance(model, _NoReference) else model


class PrefPadDPOTrainer(PrefPadTrainer, DPOTrainer):
    """A `trl.DPOTrainer` that computes no padding, each shared prefix once, and logits for reply tokens alone.

    It takes TRL's arguments. A dataset may also be a path, a folder from `prefpad prepare` or a Hub name, and the
    model may also be an encoder-decoder, or the name of an adapter. `packing` overrides the config's setting.

    `loss_fn` takes a micro-batch's `ScoredPairs`, and returns each pair's loss, alone or with a dict of metrics. With
    `reference_free` it is given no reference log-probs, and no reference is loaded or run.
    """

    _head = TokenHead(fastest_head)
    _task = "dpo"
    ref_model: Any = _NeverKept()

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
        self.ref_model = None
        self._choose_loss(given, loss_fn, reference_free)
        self._construct(super().__init__, given, packing)

    def compute_ref_log_probs(self, model: nn.Module, inputs: Batch) -> tuple[Tensor, ...]:
        if self._parts.engines.mismatch:
            return super().compute_ref_log_probs(model, inputs)
        return tuple(self._reference_logps(inputs, model))

    def _choose_loss(self, given: Arguments, loss_fn: LossFn | None, reference_free: bool) -> None:
        args = given["args"]
        self._first_objective = Preference(table=LOSSES, loss_types=args.loss_type)
        if loss_fn is not None:
            config.check_loss_fn(args, loss_fn, reference_free=reference_free)
            self._first_objective = Custom(table=LOSSES, function=loss_fn, reference_free=reference_free)
            self._reads_rows = True
            compat.name_method(self, "a custom loss", {})
        elif paper := config.check_loss_type(args):
            config.check_scale(args)
            compat.name_method(self, paper.name, {"title": paper.title, "id": paper.arxiv})
        elif reference_free:
            names = ", ".join(config.without_reference())
            raise PrefPadError(f"`reference_free` describes a `loss_fn`. Give one, or set `loss_type` to {names}.")
        if not self._first_objective.has_reference and given["ref_model"] is not None:
            raise PrefPadError("`ref_model` has no meaning with a loss that needs no reference. Leave it out.")

    def _before_trl(self, given: Arguments, blocks: ExitStack) -> None:
        if given["args"].truncation_mode == "keep_end" and self._parts.loaders.uses_own_collator:
            warn("`truncation_mode` is ignored: a long prompt is cut first, and then the replies lose their ends.")
        check_encoder_decoder(given)
        if self._first_objective.has_reference:
            provide_reference(given, blocks)
        else:
            given["ref_model"] = _NoReference()

    def _after_trl(self) -> None:
        images = self._parts.data.images
        self._parts.engines.first_objective = replace(
            cast(Preference, self._first_objective),
            predicts_prompts=not self.model.config.is_encoder_decoder,
            image_token=images.token_id if images else None,
        )

    def _finish_data(self, encoded: Dataset | EncodedStream, role: str) -> Encoded:
        data = self._parts.data
        columns = encoded.column_names if isinstance(encoded, Dataset) else ()
        if COLUMNS[0] in columns and not data.args.precompute_ref_log_probs:
            has_one = self._first_objective.has_reference
            hint = "Set `precompute_ref_log_probs=True` to use them" if has_one else "This loss needs none"
            data.warn_once(f"The data's reference log-probs are ignored. {hint}.")
        if data.reading.kind is DataKind.GROUPS and isinstance(encoded, Dataset) and "ref_logps" in columns:
            data.warn_once("The data's `ref_logps` are ignored: those of groups are computed.")
            return encoded.remove_columns("ref_logps")
        return encoded
