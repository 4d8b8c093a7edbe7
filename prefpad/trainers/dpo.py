"""`PrefPadDPOTrainer`: TRL's DPO losses and metrics, on scores from the packed pass."""

import copy
from typing import Any

import numpy as np
from accelerate.utils import is_peft_model
from datasets import Dataset
from trl import DPOTrainer

from prefpad.encode.reference import COLUMNS
from prefpad.errors import PrefPadError
from prefpad.modeling.weights import weights_fingerprint
from prefpad.notices import say, warn
from prefpad.trainers.base import PrefPadTrainer, default_config
from prefpad.trainers.config import PrefPadDPOConfig
from prefpad.trainers.data import Encoded, column
from prefpad.trainers.precompute import reference_log_probs
from prefpad.trainers.sharding import FsdpSettings


class PrefPadDPOTrainer(PrefPadTrainer, DPOTrainer):
    """A `trl.DPOTrainer` that computes no padding, each shared prefix once, and logits for reply tokens alone.

    It takes TRL's arguments. A dataset may also be a path, a folder from `prefpad prepare` or a Hub name, and the
    model may also be an encoder-decoder, or the name of an adapter. `packing` overrides the config's setting.
    """

    _task = "dpo"
    _precomputed: tuple[Dataset, ...] = ()
    ref_model: Any

    def __init__(
        self,
        model: Any,
        ref_model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        compute_metrics: Any = None,
        callbacks: Any = None,
        optimizers: Any = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        *,
        packing: bool | None = None,
    ) -> None:
        given = {name: value for name, value in locals().items() if name not in ("self", "packing", "__class__")}
        given["args"] = args or default_config(PrefPadDPOConfig, model, "DPO")
        self._construct(super().__init__, given, packing)
        if ref_model is None and self.precompute_ref_logps and self.ref_model is not None:
            self.ref_model = None  # our copy has done its work
            del self._scorers[1:]
            self._checked &= set(self._scorers)

    def _before_trl(self, given: dict[str, Any]) -> None:
        args, model = given["args"], given["model"]
        if args.truncation_mode == "keep_end" and not self._with_images:
            warn("`truncation_mode` is ignored: a long prompt loses its start, and then the replies lose their ends.")
        adapted = given["peft_config"] is not None or is_peft_model(model)
        if model.config.is_encoder_decoder:
            configs = [given["peft_config"], *getattr(model, "peft_config", {}).values()]
            if given["compute_metrics"] or any(config and config.is_prompt_learning for config in configs):
                raise PrefPadError("An encoder-decoder model takes neither `compute_metrics` nor prompt tuning.")
        # TRL would load the reference anew by the model's name. Only ZeRO-3's partitioned weights cannot be copied.
        needs_copy = not adapted and (not args.precompute_ref_log_probs or FsdpSettings(args).wanted)
        if given["ref_model"] is None and needs_copy and getattr(args.deepspeed_plugin, "zero_stage", 0) != 3:
            given["ref_model"] = copy.deepcopy(model).requires_grad_(False).eval()
        # Taken now, while a separate reference is not yet sharded.
        separate = given["ref_model"] if args.precompute_ref_log_probs else None
        self._reference_weights = None if separate is None else weights_fingerprint(separate)

    def _compute_loss(self, model: Any, inputs: Any, return_outputs: bool) -> Any:
        try:
            return super()._compute_loss(model, inputs, return_outputs)
        except ValueError as error:
            if str(error).startswith("Unknown "):  # TRL checks `loss_type` and `f_divergence_type` only here
                raise PrefPadError(str(error)) from error
            raise

    def _why_coupled(self) -> str | None:
        if sorting := {"aot", "aot_unpaired"} & set(self.loss_types):
            return f"the {sorting.pop()!r} loss sorts the pairs of a batch"
        if self.use_weighting and "sft" in self.loss_types:
            return "`use_weighting` scales the 'sft' loss by the whole batch's weights"
        return "the MoE auxiliary loss is taken over the whole batch" if self.aux_loss_enabled else None

    def _check_columns(self, encoded: Encoded, args: Any) -> None:
        if isinstance(encoded, Dataset) and COLUMNS[0] in encoded.column_names and not args.precompute_ref_log_probs:
            warn("The data's reference log-probs are ignored. Set `precompute_ref_log_probs=True` to use them.")

    def _precompute_ref_logps(self, dataset: Any, name: str, batch_size: int) -> Dataset:
        if not isinstance(dataset, Dataset):
            raise PrefPadError("`precompute_ref_log_probs` cannot be used with a stream. Turn one of the two off.")
        self._set_up()
        present = [key for key in COLUMNS if key in dataset.column_names]
        if len(present) == 2 and all(np.isfinite(column(dataset, key)).all() for key in present):
            if not any(dataset is known for known in self._precomputed):
                say(f"The {name} data's own reference log-probs are used as they are.")
            return dataset
        if present:
            warn(f"Some {name} pairs were cut or have no reference log-probs, so all of them are computed anew.")
        if self._reference_weights is None:
            adapter = "ref" if "ref" in getattr(self.model, "peft_config", ()) else None
            self._reference_weights = weights_fingerprint(self.model, adapter)
        dataset = dataset.remove_columns(present)
        logps = reference_log_probs(self, dataset, name, batch_size)
        for key, values in zip(COLUMNS, logps, strict=True):
            dataset = dataset.add_column(key, values)
        self._encoded.append(dataset)
        self._precomputed += (dataset,)
        return dataset
