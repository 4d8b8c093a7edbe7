"""The one way in which commands open a saved model: as its run had it, and checked against the run's record.

The reference of a full or merged run is a model of its own, which the record names and describes.
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import BitsAndBytesConfig, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from prefpad.encode.saved import BaseWeights, ReferenceModel, RunSettings
from prefpad.encode.settings import vocabulary_size
from prefpad.errors import PrefPadError
from prefpad.models.identity import base_weights, mismatch
from prefpad.models.loading import adapter_config, is_reward_model, load_config, load_model, run_settings, saved_with
from prefpad.models.tokenizers import has_tokenizer, spare_token, tokenizer_and_processor
from prefpad.models.weights import is_adapted
from prefpad.notices import say, warn

_QLORA = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
IN_MEMORY = "a model in memory"  # the name of a reference that was not loaded from anywhere
_ADVICE = "Give the reference of training as --reference."


@dataclass(frozen=True)
class Placement:
    """Where and how weights are loaded. By default: the GPU in the checkpoint's dtype, or else the CPU in fp32."""

    device: str | None = None
    dtype: str | None = None
    load_in_4bit: bool | None = None  # None quantizes a model if its run did
    trust_remote_code: bool = False
    allow_mismatch: bool = False  # whether a model that is not the trained one gets only a warning

    def quantizes(self, run: RunSettings) -> bool:
        return run.quantization is not None if self.load_in_4bit is None else self.load_in_4bit


def device_named(name: str | None) -> torch.device:
    try:
        found = torch.device(name) if name else torch.accelerator.current_accelerator(check_available=True)
        return torch.empty(0, device=found or "cpu").device
    except (RuntimeError, AssertionError) as error:
        raise PrefPadError(
            f"The device {name!r} cannot be used: {error}. Leave --device out, or name another."
        ) from None


def loading_options(placement: Placement, dtype: str, device: torch.device, run: RunSettings) -> dict[str, Any]:
    """For `load_model`. A model is quantized as it was in its `run`, where that is known."""
    options = {"dtype": dtype, "device_map": device, "trust_remote_code": placement.trust_remote_code}
    if placement.quantizes(run):
        here = {"bnb_4bit_compute_dtype": dtype, "bnb_4bit_quant_storage": "uint8"}
        options["quantization_config"] = BitsAndBytesConfig.from_dict((run.quantization or _QLORA) | here)
    return options


class LoadedRun(NamedTuple):
    """`model` is in evaluation mode. The fields of `record` are None where the run did not save them."""

    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    record: RunSettings
    reward: bool
    device: torch.device
    pad_id: int
    processor: ProcessorMixin | None = None  # of a model that takes images, unless the caller gave the tokenizer


def load_run(
    name: str,
    adapter: str | None = None,
    placement: Placement | None = None,
    *,
    reward: bool | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    revision: str | None = None,
    dequantize: bool = False,
    all_labels: bool = False,
    record: RunSettings | None = None,
) -> LoadedRun:
    """Open a model or an adapter by its path or Hub name. With `adapter`, `name` is the base model to put it on.

    It is refused if its head is not the saved one, or if it scores the record's probes otherwise than in training.
    A `record` takes the place of the model's own.
    """
    placement = placement or Placement()
    own = adapter or name
    if adapter is not None and adapter_config(name) is not None:
        raise PrefPadError(f"{name} is itself an adapter. Give its base model as --model, or no --adapter.")
    remote = placement.trust_remote_code
    record = record or run_settings(own, revision)
    device = device_named(placement.device)
    reward = is_reward_model(name, adapter, trust_remote_code=remote) if reward is None else reward
    processor = None
    if tokenizer is None:
        tokenizer, processor = tokenizer_and_processor(name, adapter, trust_remote_code=remote, revision=revision)
    stored = load_config(name, trust_remote_code=remote, revision=revision).dtype
    dtype = placement.dtype or ("float32" if device.type == "cpu" else stored or "float32")
    if placement.load_in_4bit is None and record.quantization:
        say(f"{own} is quantized, as in training. For the original weights: --no-load-in-4bit.")
    if not placement.dtype and placement.quantizes(record) and record.probes:  # another dtype may quantize otherwise
        dtype = record.probes.quantized_from or dtype
    options = {**loading_options(placement, dtype, device, record), "revision": revision, "dequantize": dequantize}
    options["complain"] = partial(complain, placement)
    model = load_model(name, reward=reward, adapter=adapter, all_labels=all_labels, **options).eval()
    pad_id = next(i for i in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if i is not None)
    if reward:
        pad_id = _reward_pad(model, tokenizer, own, revision)
        model.config.get_text_config().pad_token_id = pad_id
    if problem := mismatch(model, record, device, reward=reward):
        complain(placement, f"{own} does not load as the model that was trained: {problem}")
    return LoadedRun(model, tokenizer, record, reward, device, pad_id, processor)


def complain(placement: Placement, problem: str) -> None:
    """Of a model that is not the trained one."""
    if not placement.allow_mismatch:
        raise PrefPadError(f"{problem} To go on all the same, add --allow-mismatch.")
    warn(problem)


def _reward_pad(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, name: str, revision: str | None) -> int:
    """transformers reads a decoder at its last token that is not this one. With none in the config, it reads the last.

    An adapter has no config, so its pad token is that of the tokenizer which its trainer saved with it.
    """
    if is_adapted(model) and has_tokenizer(name, revision) and tokenizer.pad_token_id is not None:
        return tokenizer.pad_token_id
    if (configured := model.config.get_text_config().pad_token_id) is not None:
        return configured
    return tokenizer.convert_tokens_to_ids(spare_token(tokenizer, vocabulary_size(model)))


def recorded_reference(name: str, run: RunSettings, *, trust_remote_code: bool = False) -> ReferenceModel | None:
    """None if the run `name` has no reference, or if that is the model less its adapter. A lost one is an error."""
    if run.method is None:
        trained = run.encoding is not None or saved_with("DPOConfig", name) or saved_with("KTOConfig", name)
        if trained and adapter_config(name) is None:
            raise PrefPadError(
                f"{name} is from a trainer that did not record its method. {_ADVICE} For a method that has none, give "
                "--method: cpo ranks replies by their log-probs."
            )
        return None
    if run.method.reference is None:
        return None
    if run.method.settings.get("sync_ref_model"):
        raise PrefPadError(
            f"The reference of {name} moved in training, through `sync_ref_model`, and was not saved. Choose one with "
            "--reference, such as the model that training started from."
        )
    wanted = run.method.reference
    if not wanted:
        return None
    if wanted == IN_MEMORY:
        raise PrefPadError(f"The reference of {name} was {IN_MEMORY}, which has no name. {_ADVICE}")
    found = run.reference or ReferenceModel(run.base if run.base and run.base.name == wanted else BaseWeights(wanted))
    if found.weights.fingerprint and not Path(wanted).is_dir():
        raise PrefPadError(f"The reference of {name} was the folder {wanted}, which is not there. {_ADVICE}")
    try:
        load_config(wanted, revision=found.weights.commit, trust_remote_code=trust_remote_code)
    except PrefPadError as error:
        raise PrefPadError(f"{name} needs its reference. {error} {_ADVICE}") from error
    return found


def check_reference(loaded: LoadedRun, recorded: ReferenceModel, placement: Placement) -> None:
    """Its probes decide whether it is still the same model. A record without any has only its files to go by."""
    weights = recorded.weights
    if recorded.probes is not None:
        changed = mismatch(loaded.model, RunSettings(probes=recorded.probes), loaded.device, reward=False) is not None
    else:
        changed = weights.fingerprint not in (None, base_weights(weights.name, None).fingerprint)
    if changed:
        complain(
            placement,
            f"{weights.name} is not the reference of training: its files were replaced, or training had changed it in "
            f"memory. {_ADVICE}",
        )
