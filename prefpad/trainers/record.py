"""What a trainer says of its run in everything that it saves."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase, Trainer

from prefpad.encode.saved import BaseWeights, ProbeScores, ReferenceModel, RunMethod, RunSettings
from prefpad.encode.settings import EncodeSettings
from prefpad.engine.check.training import without_a_trace
from prefpad.models.identity import adapter_settings, base_weights, mismatch, probe_ids, quantization_of, score_probes
from prefpad.models.runs import IN_MEMORY
from prefpad.notices import warn
from prefpad.objectives.base import Objective
from prefpad.objectives.reward import Reward
from prefpad.trainers.setup import Arguments

_SETTINGS = (
    *("learning_rate", "loss_type", "loss_weights", "beta", "label_smoothing", "center_rewards_coefficient"),
    *("desirable_weight", "undesirable_weight", "simpo_gamma", "cpo_alpha", "ld_alpha", "f_divergence_type"),
    *("use_weighting", "sync_ref_model", "margin_from_scores"),
    *("group_loss", "soft_labels", "weight_column"),
)


@dataclass
class Recorder:
    trainer: Trainer
    objective: Callable[[], Objective]
    tokenizer: PreTrainedTokenizerBase
    encoding: EncodeSettings | None
    base: BaseWeights
    reference: str | None
    _reference_model: ReferenceModel | None = None

    def settings(self) -> dict[str, object]:
        args = self.trainer.args
        return json.loads(json.dumps({key: getattr(args, key) for key in _SETTINGS if hasattr(args, key)}, default=str))

    def record(self, *, probed: bool) -> RunSettings:
        """All ranks of a sharded model make this call."""
        model = self.trainer.model
        objective = self.objective()
        if (adapter := getattr(model, "active_peft_config", None)) is not None and self.base.commit:
            adapter.revision = self.base.commit  # which peft saves, and loads the base model by
        if probed:
            self.describe_reference()
        return RunSettings(
            self.encoding,
            quantization_of(model),
            RunMethod(objective.name, objective.logs_mean, self.reference, self.settings()),
            self.base,
            adapter_settings(adapter),
            self._probes(self.trainer.model) if probed else None,
            self._reference_model,
        )

    def describe_reference(self, *, untrained: bool = False) -> None:
        """Once, for a reference that is a model of its own. The `untrained` model stands in if none is kept."""
        model = getattr(self.trainer, "ref_model", None) or (self.trainer.model if untrained else None)
        if self._reference_model is not None or not self.reference or model is None:
            return
        weights = self.base if self.reference == self.base.name else base_weights(self.reference, None)
        probes = None if self._sharded else self._probes(model)
        self._reference_model = ReferenceModel(weights, quantization_of(model), probes)

    def mismatch(self, record: RunSettings) -> str | None:
        with self._probing(self.trainer.model) as (model, device):
            return mismatch(model, record, device, reward=isinstance(self.objective(), Reward))

    def _probes(self, probed: PreTrainedModel) -> ProbeScores | None:
        if self._sharded and not self.trainer.state.global_step:  # the model cannot run before training has placed it
            return None
        try:
            with self._probing(probed) as (model, device):
                ids = probe_ids(self.tokenizer, model)
                found = score_probes(model, ids, device, reward=isinstance(self.objective(), Reward))
            if not all(map(math.isfinite, found.scores)):
                raise ValueError("a score is not finite")
        except Exception as error:  # whatever it is, the weights must still be saved
            warn(f"The saved model cannot be checked when it is loaded, because scoring probes failed: {error}")
            return None
        return found

    @property
    def _sharded(self) -> bool:
        return self.trainer.is_fsdp_enabled or self.trainer.is_deepspeed_enabled

    @contextmanager
    def _probing(self, model: PreTrainedModel) -> Iterator[tuple[PreTrainedModel, torch.device]]:
        """DDP's wrapper stays out of it, so that one rank may save alone."""
        accelerator = self.trainer.accelerator
        model = model if self.trainer.is_fsdp_enabled else accelerator.unwrap_model(model, keep_torch_compile=False)
        with without_a_trace(model), accelerator.autocast():
            yield model, accelerator.device if self._sharded or model.device.type == "meta" else model.device


def starting_point(given: Arguments, *, by_name: bool) -> BaseWeights:
    """Called as soon as the model is loaded, before its files or the Hub's branch can change."""
    model = given["model"]
    options = (given["args"].model_init_kwargs or {}) if by_name else {}
    saved = getattr(model, "active_peft_config", None)
    revision = saved.revision if saved else options.get("revision") or getattr(given["peft_config"], "revision", None)
    return base_weights(model.config.name_or_path, revision or ("main" if by_name else None), options.get("cache_dir"))


def reference_name(given: Arguments) -> str:
    if (own := given.get("ref_model")) is not None:
        return getattr(getattr(own, "config", None), "name_or_path", None) or IN_MEMORY
    adapted = given["peft_config"] is not None or hasattr(given["model"], "active_peft_config")
    return "" if adapted else given["model"].config.name_or_path or IN_MEMORY
