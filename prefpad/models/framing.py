"""The special tokens that a reward model expects around plain text.

TRL's online trainers call a reward model on the bare text, and so a decoder is trained on that. A cross-encoder has
learned on two segments. Any other saved model keeps the BOS and EOS that TRL's reward trainer adds.
"""

from __future__ import annotations

import copy
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prefpad.encode import prepared, store
from prefpad.encode.backend import unchanged
from prefpad.encode.chat.template import own_template
from prefpad.encode.manifest import stored_settings
from prefpad.encode.settings import EncodeSettings, Frame
from prefpad.errors import PrefPadError
from prefpad.models.loading import find_file, is_classifier, run_settings, saved_with
from prefpad.notices import say

if TYPE_CHECKING:
    from torch import nn
    from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase


def with_framing(
    settings: EncodeSettings,
    given: str | None,
    name: str,
    config: PretrainedConfig,
    tokenizer: PreTrainedTokenizerBase,
    *,
    quiet: bool = False,
) -> EncodeSettings:
    """The settings under which the model `name` gives its rewards, or would be trained to if it has none yet."""
    settings = replace(settings, framing=str(given or framing_of(name, config, tokenizer)))
    if settings.as_chat is None and settings.framing == "trl" and from_first_release(name):
        settings = replace(settings, as_chat=False)
    if settings.framing == "segments":
        require_segments(tokenizer)
        if not given and not quiet:
            say(f"{name} gets the prompt and the reply as two segments. For one joined text, add --framing trl.")
    return settings


def framing_of(name: str, config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase) -> str:
    """`config` is the model's, or that of the base model if `name` is an adapter."""
    if not is_classifier(config) and find_file(name, "adapter_config.json", None) is None:
        return "bare"
    if (recorded := run_settings(name).encoding) is not None:
        return recorded.framing
    one_score = is_classifier(config) and config.num_labels == 1
    return "segments" if one_score and may_know_segments(name, tokenizer) else "trl"


def framing_for_training(data: object, config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase) -> str:
    """A cross-encoder goes on with its segments. Prepared ids stay as they are, unless they were meant for DPO."""
    if not prepared.is_prepared(data):
        name = config.name_or_path
        segments = name and takes_segments(tokenizer) and framing_of(name, config, tokenizer) == "segments"
        return "segments" if segments else "bare"
    manifest = store.read_manifest(Path(str(data)).expanduser(), prepared.KIND, prepared.VERSION)
    stored = stored_settings(manifest)
    remarked = any(remark.startswith("in plain text") for remark in manifest["account"]["remarks"])
    has_plain_text = (remarked and not stored.as_chat) or not own_template(tokenizer)
    if manifest["settings"].get("framing") == "trl" and has_plain_text and not Frame.of(tokenizer).encoder:
        raise PrefPadError(
            f"The text in {data} has the special tokens for DPO, which a reward model is not given in use. Prepare it "
            'with `--task reward`, or set `framing="trl"` to train on it as it is.'
        )
    return stored.framing


def may_know_segments(name: str, tokenizer: PreTrainedTokenizerBase) -> bool:
    """False for a model that takes no pair of texts, or is known to have learned on joined ones."""
    if not takes_segments(tokenizer):
        return False
    if (recorded := run_settings(name).encoding) is not None:
        return recorded.framing == "segments"
    return not tokenizer.chat_template and not saved_with("RewardConfig", name)


def from_first_release(name: str) -> bool:
    """That release saved no record, and gave plain text the chat template only on request."""
    return run_settings(name).encoding is None and saved_with("PrefPad", name)


def takes_segments(tokenizer: PreTrainedTokenizerBase) -> bool:
    frame = Frame.of(tokenizer)  # a decoder's tokenizer may refuse a pair of texts, so it is not given one
    return frame.encoder and bool(frame.prefix and Frame.of(tokenizer, framing="segments").between)


def require_segments(tokenizer: PreTrainedTokenizerBase) -> None:
    if not takes_segments(tokenizer):
        raise PrefPadError(
            '`framing` is "segments", and this tokenizer puts no special tokens around and between two texts. Leave '
            "`framing` unset."
        )


def mark_segments(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    """From now on, a call with no `token_type_ids` gets those that the tokenizer gives a pair of texts."""
    with unchanged(tokenizer):
        second = max(tokenizer("a", "a").get("token_type_ids", [0]))
    if not second:
        return
    separator = Frame.of(tokenizer, framing="segments").between[-1]

    def with_types(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...] | None:
        ids = args[0] if args else kwargs.get("input_ids")
        if ids is None or kwargs.get("token_type_ids") is not None:
            return None
        separators = (ids == separator).long()
        after_first = separators.cumsum(-1) > separators
        return args, {**kwargs, "token_type_ids": after_first.long() * second}

    model.base_model.register_forward_pre_hook(with_types, with_kwargs=True)


def adding_nothing(processor: Any) -> Any:
    """The tokenizer or processor to save with a model that learned on bare text, so that a pipeline adds no BOS."""
    frame = Frame.of(getattr(processor, "tokenizer", processor))
    if frame.encoder or not (frame.prefix or frame.suffix):
        return processor
    bare = copy.deepcopy(processor)
    tokenizer = getattr(bare, "tokenizer", bare)
    tokenizer.add_bos_token = False
    tokenizer.add_eos_token = False
    return bare
