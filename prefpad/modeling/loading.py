"""Loading by name, for commands and recipes: a Hub model, a local one, or an adapter with no tokenizer files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from traceback import walk_tb
from typing import Any

from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)
from transformers.utils import find_adapter_config_file

from prefpad.errors import PrefPadError
from prefpad.notices import say

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")


@contextmanager
def loading(what: str, name: str) -> Iterator[None]:
    """Turn a failure to find or read `name` into an error for the user."""
    try:
        yield
    except PrefPadError:
        raise
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
        advice = "Check the name or path; a gated model needs `hf auth login`."
        if any(frame.f_globals.get("__name__", "").startswith("kernels.") for frame, _ in walk_tb(error.__traceback__)):
            advice = "On a GPU, transformers fetches kernels from the Hub. To do without them, set USE_HUB_KERNELS=NO."
        raise PrefPadError(f"Cannot load the {what} {name!r}: {cause} {advice}") from error


def adapter_config(name: str, revision: str | None = None) -> Any:
    """The PEFT config if `name` is an adapter, or else None."""
    with loading("model", name):
        if find_adapter_config_file(name, revision=revision) is None or Path(name, "config.json").exists():
            return None
        from peft import PeftConfig

        return PeftConfig.from_pretrained(name, revision=revision)


def load_config(name: str, **options: Any) -> Any:
    adapter = adapter_config(name, options.get("revision"))
    if adapter is not None:
        name, options = adapter.base_model_name_or_path, {**options, "revision": adapter.revision}
    with loading("model", name):
        return AutoConfig.from_pretrained(name, **options)


def load_tokenizer(name: str, **options: Any) -> Any:
    """An adapter's own tokenizer where it has one, and its base model's otherwise."""
    adapter = adapter_config(name, options.get("revision"))
    if adapter is not None and not _has_tokenizer(name, options.get("revision")):
        name, options = adapter.base_model_name_or_path, {**options, "revision": adapter.revision}
    if Path(name).is_dir() and not _has_tokenizer(name, None):
        raise PrefPadError(
            f"{name} has no tokenizer files. Save the tokenizer there, or pass it as `processing_class`."
        )
    with loading("tokenizer of", name):
        return AutoTokenizer.from_pretrained(name, **options)


def model_class(config: Any, task: str) -> Any:
    if task == "reward":
        return AutoModelForSequenceClassification
    return AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM


def keep_quantized_weights_trainable(model: Any) -> None:
    """On an AVX512-BF16 CPU, bitsandbytes repacks 4-bit weights in evaluation mode, and gradients are wrong after."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False


def disable_functional_dropout(model: Any) -> None:
    """T5, OPT and BART keep some dropout rates as plain numbers, which TRL's `disable_dropout` does not reach."""
    for module in model.modules():
        for name in ("dropout", "attention_dropout", "activation_dropout", "hidden_dropout"):
            if isinstance(vars(module).get(name), float):
                setattr(module, name, 0.0)


def separate_pad_from_eos(tokenizer: Any, vocab_size: int) -> None:
    """Give the tokenizer a pad token that ends no sequence.

    transformers reads a decoder's reward at the last token that is not padding. With pad == EOS that is one too early.
    The token is taken from the vocabulary, so the embeddings keep their size.
    """
    if tokenizer.pad_token_id not in (None, tokenizer.eos_token_id):
        return
    template = str(tokenizer.chat_template or "")
    in_use = (tokenizer.eos_token, tokenizer.bos_token)
    added = [
        token.content
        for index, token in sorted(tokenizer.added_tokens_decoder.items())
        if index < vocab_size and token.content not in in_use and token.content not in template
    ]
    spare = [token for word in ("pad", "reserved", "unused") for token in added if word in token.lower()]
    spare += [token for token in added if token == tokenizer.unk_token]
    # Failing those, the longest token: a scrap of the tokenizer's training data, which no reply ends with.
    rest = (token for token, index in tokenizer.get_vocab().items() if index < vocab_size and token not in in_use)
    tokenizer.pad_token = spare[0] if spare else max(rest, key=lambda token: (len(token), token))
    say(
        f"The pad token is now id {tokenizer.pad_token_id}, in place of EOS, so that rewards are read at the last real "
        "token here and in plain transformers."
    )


def _has_tokenizer(name: str, revision: str | None) -> bool:
    if Path(name).is_dir():
        return any(Path(name, file).exists() for file in _TOKENIZER_FILES)
    from huggingface_hub import file_exists

    return file_exists(name, "tokenizer_config.json", revision=revision)
