"""The one way in which commands open a saved model: as its run had it, and checked against the run's record."""

from functools import partial
from typing import NamedTuple

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from prefpad.encode.saved import RunSettings
from prefpad.encode.settings import vocabulary_size
from prefpad.errors import PrefPadError
from prefpad.models.identity import mismatch
from prefpad.models.loading import (
    adapter_config,
    has_tokenizer,
    is_reward_model,
    load_config,
    load_model,
    run_settings,
    spare_token,
)
from prefpad.models.placement import Placement, device_named, loading_options
from prefpad.models.processors import tokenizer_and_processor
from prefpad.notices import say, warn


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
    placement, own = placement or Placement(), adapter or name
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
    if hasattr(model, "disable_adapter") and has_tokenizer(name, revision) and tokenizer.pad_token_id is not None:
        return tokenizer.pad_token_id
    if (configured := model.config.get_text_config().pad_token_id) is not None:
        return configured
    return tokenizer.convert_tokens_to_ids(spare_token(tokenizer, vocabulary_size(model)))
