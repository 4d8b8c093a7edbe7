"""`PrefPadKTOTrainer`: TRL's KTO trainer, on the `Learner`."""

from contextlib import ExitStack
from typing import Any

import torch
from datasets import Dataset
from peft import PeftConfig, PeftModel
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PreTrainedModel, TrainerCallback
from trl import KTOConfig, KTOTrainer

from prefpad import compat
from prefpad.encode.stream import EncodedStream
from prefpad.engine.heads import TokenHead
from prefpad.objectives.kto import KTO, KTO_LOSSES
from prefpad.trainers.base import ComputeMetrics, Optimizers, PrefPadTrainer, default_config
from prefpad.trainers.batches import Batch, Collator, on_host
from prefpad.trainers.calls import has_samples
from prefpad.trainers.config import PrefPadKTOConfig, require_known
from prefpad.trainers.data import DataLike, Encoded
from prefpad.trainers.engines import fastest_head
from prefpad.trainers.kto_rows import as_kto_rows
from prefpad.trainers.setup import Arguments, Processor, check_encoder_decoder, provide_reference


class PrefPadKTOTrainer(PrefPadTrainer, KTOTrainer):
    """A `trl.KTOTrainer` that computes no padding, and a prompt once for both its own reply and the KL term's.

    It takes TRL's arguments. A dataset may also be a path, a folder from `prefpad prepare` or a Hub name, unpaired or
    of pairs, and the model may also be the name of an adapter. `packing` overrides the config's setting.
    """

    _head = TokenHead(fastest_head)
    _task = None
    _first_objective = KTO()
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
        if not compat.overridden(self, *compat.LOSS_METHODS):
            require_known(KTOTrainer, "loss_type", [args.loss_type], KTO_LOSSES)
        self._construct(super().__init__, given, packing)

    def compute_ref_log_probs(self, model: nn.Module, inputs: Batch) -> tuple[Tensor, Tensor | None]:
        """Both kinds of row go into one tree. TRL makes a call for each, and leaves their images out."""
        own, *kl = self._reference_logps(inputs, model)
        return own, kl[0] if kl else None

    def _loss_of_calls(self, model: nn.Module, batch: Batch, return_outputs: bool) -> Any:
        """TRL averages the ranks' KL estimates, which is wrong where their batches differ. It gets that of all rows."""
        engines = self._parts.engines
        left_to_trl = engines.uses_stock_trl or engines.why_trls_loss() or compat.overridden(self, compat.KL_METHOD)
        if left_to_trl or has_samples(batch) or not self.calculate_KL or not self.precompute_ref_logps:
            return super()._loss_of_calls(model, batch, return_outputs)
        if torch.is_grad_enabled():  # the runner itself counts only passes with gradients
            mask = on_host(batch)["KL_attention_mask"]
            engines.policy.tokens_trained += int(mask.sum()) if engines.policy.packed else mask.size
        estimate = self.accelerator.gather(compat.kl_logps(self, model, batch) - batch["ref_KL_logps"]).mean()
        with compat.swapped(self, **{compat.KL_METHOD: lambda model, batch: estimate}):
            return self._trl_loss(self, model, {**batch, "ref_KL_logps": torch.zeros_like(estimate)}, return_outputs)

    def _before_trl(self, given: Arguments, blocks: ExitStack) -> None:
        check_encoder_decoder(given)
        provide_reference(given, blocks)

    def _finish_data(self, encoded: Dataset | EncodedStream, role: str) -> Encoded:
        data = self._parts.data
        return as_kto_rows(encoded, role, data.args, data.settings.max_length, data.warn_once)
