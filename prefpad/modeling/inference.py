"""A saved model, ready to score pairs outside a trainer."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import BitsAndBytesConfig

from prefpad.collate.plan import Plan
from prefpad.encode.limits import vocabulary_size
from prefpad.encode.tokens import TokenPair, check_ids
from prefpad.errors import PrefPadError
from prefpad.modeling.check import SelfCheck, probe_pairs
from prefpad.modeling.loading import adapter_config, keep_quantized_weights_trainable, load_config, loading, model_class
from prefpad.modeling.memory import fit_token_budget, halved_budget, is_out_of_memory
from prefpad.modeling.scorer import Layout, Scorer
from prefpad.modeling.work import Work
from prefpad.notices import say, warn


@dataclass(frozen=True)
class Placement:
    """Where and how weights are loaded. By default: the GPU in the checkpoint's dtype, or else the CPU in fp32."""

    device: str | None = None
    dtype: str | None = None
    load_in_4bit: bool = False
    trust_remote_code: bool = False


def task_of(name: str, *, trust_remote_code: bool = False) -> str:
    """ "reward" for a sequence classifier or an adapter for one, and "dpo" for a language model."""
    if (adapter := adapter_config(name)) is not None and adapter.task_type == "SEQ_CLS":
        return "reward"
    classes = load_config(name, trust_remote_code=trust_remote_code).architectures or ()
    return "reward" if any(found.endswith("ForSequenceClassification") for found in classes) else "dpo"


class Judge:
    """A model, with or without an adapter, that gives each side of a pair a log-probability or a reward."""

    def __init__(self, name: str, adapter: str | None, tokenizer: Any, task: str, placement: Placement) -> None:
        if (own := adapter_config(name)) is not None:
            if adapter is not None:
                raise PrefPadError(f"{name} is itself an adapter. Give its base model as --model, or no --adapter.")
            name, adapter = own.base_model_name_or_path, name
        self.name, self.adapted, self.tokenizer = adapter or name, adapter is not None, tokenizer
        self.device = _device(placement.device)
        model = _load(name, task, placement, self.device)
        pad_id = next(i for i in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if i is not None)
        config = model.config.get_text_config()
        if task == "reward":
            # An adapter has no model config, so its pad token is the one of the tokenizer saved with it.
            if self.adapted or config.pad_token_id is None:
                config.pad_token_id = pad_id
            pad_id = config.pad_token_id
            if hasattr(model, "score") and pad_id == tokenizer.eos_token_id:
                warn(f"{self.name} pads with EOS, so its rewards are read before a final EOS, as transformers does.")
        if adapter is not None:
            from peft import PeftModel

            with loading("adapter", adapter):
                model = PeftModel.from_pretrained(model, adapter)
        self.scorer = Scorer(model.eval(), task, pad_id)
        self.budget: int | None = None

    def self_check(self, pairs: Sequence[TokenPair] | None = None) -> SelfCheck:
        pairs = pairs or probe_pairs(self.scorer.base, self.tokenizer, self.scorer.task)
        return SelfCheck(self.scorer, self._readable(pairs), self.device)

    def prepare(self, max_batch_tokens: int | str | None, max_length: int | None) -> None:
        """Choose the layout and the size of a pass."""
        verdict = self.self_check().choose()
        if not verdict.difference.ok:
            raise PrefPadError(
                f"{self.name} scores a batch differently from its sequences alone. See `prefpad verify`."
            )
        if verdict.reason:
            say(f"Batches are padded for {self.name}: {verdict.reason}.")
        for note in verdict.notes:
            warn(note)
        if isinstance(max_batch_tokens, str):
            max_batch_tokens = fit_token_budget(self.scorer, self.device, max_length, training=False)
            say(f"`max_batch_tokens` is {max_batch_tokens} for {self.name}, from the memory that is free.")
        self.budget = max_batch_tokens

    def score(self, pairs: Sequence[TokenPair], *, without_adapter: bool = False) -> np.ndarray:
        """`[2, pairs]`: the chosen sides' scores, then the rejected ones'."""
        work, packed = (
            Work(Plan.of_pairs(self._readable(pairs), self.scorer.pad_id)),
            self.scorer.layout is Layout.PACKED,
        )
        if self.scorer.virtual_tokens and (len(pairs) > 1):  # PEFT builds these inputs for the whole batch
            return np.hstack([self.score([pair], without_adapter=without_adapter) for pair in pairs])
        while True:
            try:
                with torch.no_grad(), self.scorer.model.disable_adapter() if without_adapter else nullcontext():
                    for part in work.plan.split(self.budget, packed):
                        work.begin(part)
                        scores = self.scorer.run(work, self.device)
                return scores.double().sum(-1).view(2, -1).cpu().numpy()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            self.budget = halved_budget(work, packed)

    def _readable(self, pairs: Sequence[TokenPair]) -> Sequence[TokenPair]:
        size = vocabulary_size(self.scorer.base)
        for pair in pairs:
            check_ids(np.concatenate([pair.prompt, pair.chosen, pair.rejected]), size, pair.origin)
        return pairs


def _device(name: str | None) -> torch.device:
    try:
        found = torch.device(name) if name else torch.accelerator.current_accelerator(check_available=True)
        return torch.empty(0, device=found or "cpu").device
    except (RuntimeError, AssertionError) as error:
        raise PrefPadError(
            f"The device {name!r} cannot be used: {error}. Leave --device out, or name another."
        ) from None


def _load(name: str, task: str, placement: Placement, device: torch.device) -> Any:
    config = load_config(name, trust_remote_code=placement.trust_remote_code)
    dtype = placement.dtype or ("float32" if device.type == "cpu" else config.dtype or "float32")
    options = {"dtype": dtype, "device_map": device, "trust_remote_code": placement.trust_remote_code}
    if placement.load_in_4bit:
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
    if task == "reward":
        if task_of(name, trust_remote_code=placement.trust_remote_code) == "reward" and config.num_labels != 1:
            raise PrefPadError(f"{name} has {config.num_labels} labels; a reward model has one. Name another model.")
        options["num_labels"] = 1
    with loading("model", name):
        model = model_class(config, task).from_pretrained(name, **options)
    keep_quantized_weights_trainable(model)  # and so the same as in training
    return model
