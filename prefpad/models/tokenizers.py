"""A model's tokenizer and processor, and the tokens with which it pads and stops."""

from __future__ import annotations

import copy
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Any

import transformers

from prefpad import compat
from prefpad.encode.backend import text_ids
from prefpad.encode.chat.template import Template, end_replies_with, template_files
from prefpad.errors import PrefPadError
from prefpad.models.loading import adapter_config, find_file, load_config, loading
from prefpad.notices import say, warn

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


def has_tokenizer(name: str, revision: str | None) -> bool:
    return _has_any(_TOKENIZER_FILES, name, revision)


def _has_any(files: tuple[str, ...], name: str, revision: str | None) -> bool:
    return any(find_file(name, file, revision) for file in files)


def _home_of(files: tuple[str, ...], name: str, adapter: str | None, revision: str | None) -> tuple[str, str | None]:
    """The adapter if it has such files, and otherwise its base model. `name` may be the adapter itself."""
    if adapter is not None and _has_any(files, adapter, None):
        name = adapter
    own = adapter_config(name, revision)
    if own is None or _has_any(files, name, revision):
        return name, revision
    return own.base_model_name_or_path, own.revision


def load_tokenizer(name: str, adapter: str | None = None, **options: Any) -> PreTrainedTokenizerBase:
    name, options["revision"] = _home_of(_TOKENIZER_FILES, name, adapter, options.get("revision"))
    if Path(name).is_dir() and not has_tokenizer(name, None):
        raise PrefPadError(
            f"{name} has no tokenizer files. Save the tokenizer there, or pass it as `processing_class`."
        )
    with loading("tokenizer of", name):
        return transformers.AutoTokenizer.from_pretrained(name, **options)


def processor_settings(given: object) -> dict[str, Any]:
    """`processor_kwargs`, which a command line gives as JSON."""
    with suppress(ValueError):
        given = json.loads(given) if isinstance(given, str) else given
    if not isinstance(given, dict | None):
        raise PrefPadError(
            f'`processor_kwargs` is {given!r:.80}; expected JSON such as {{"do_image_splitting": false}}.'
        )
    return given or {}


def load_processor(
    name: str, adapter: str | None = None, settings: object = None, **options: Any
) -> ProcessorMixin | None:
    """The processor of a model that takes images. None for others."""
    changed = processor_settings(settings)
    home, revision = _home_of(_PROCESSOR_FILES, name, adapter, options.get("revision"))
    if not _has_any(_PROCESSOR_FILES, home, revision):
        return None
    try:
        with loading("processor of", home):
            found = transformers.AutoProcessor.from_pretrained(home, **options | {"revision": revision}, **changed)
    except (PrefPadError, ImportError) as error:
        cause = " ".join(str(error).split())[:200]
        say(f"No image processor can be loaded for {home}. Text needs only its tokenizer. The cause: {cause}")
        return None
    if not hasattr(found, "image_processor"):
        return None
    declared = getattr(getattr(found.image_processor, "valid_kwargs", None), "__annotations__", ())
    if unknown := changed.keys() - {*dir(found), *dir(found.image_processor), *declared}:
        raise PrefPadError(
            f"The processor of {home} has no setting {min(unknown)!r}. Take it out of `processor_kwargs`."
        )
    if adapter is not None or adapter_config(name, options.get("revision")) is not None:
        found.tokenizer = load_tokenizer(name, adapter, **options)  # an adapter may have one, and no processor
    return found


def takes_images(config: PretrainedConfig) -> bool:
    return "vision_config" in config.sub_configs or hasattr(config, "image_token_id")


def tokenizer_and_processor(
    name: str, adapter: str | None = None, chat_template: str | None = None, settings: object = None, **options: Any
) -> tuple[PreTrainedTokenizerBase, ProcessorMixin | None]:
    """The processor is None for a model that takes no images, and where it cannot be loaded.

    `settings` are its `processor_kwargs`.
    """
    sees = takes_images(load_config(name, **options))
    processor: Any = load_processor(name, adapter, settings, **options) if sees else None
    if processor is None and processor_settings(settings):
        warn(f"`processor_kwargs` is ignored, because {name} has no image processor.")
    tokenizer = load_tokenizer(name, adapter, **options) if processor is None else processor.tokenizer
    use_chat_template(tokenizer, chat_template, name, **options)
    if processor is not None:
        tokenizer.chat_template = tokenizer.chat_template or processor.chat_template
        processor.chat_template = tokenizer.chat_template if chat_template else processor.chat_template
    return tokenizer, processor


def use_chat_template(
    tokenizer: PreTrainedTokenizerBase, template: str | None, model: str = "", **options: Any
) -> None:
    """Set the tokenizer's template, so that it is also saved with the model. `options` are for loading `model`.

    Jinja text, or a file of it, is used as it is. A template that is borrowed by name is made to suit the model.
    """
    if template is None:
        return
    template = os.fspath(template)
    path = os.path.expanduser(template)
    shipped = {file.stem: file for file in template_files()}
    if _is_jinja(template) or os.path.isfile(path):
        tokenizer.chat_template = template if _is_jinja(template) else _template_in(Path(path))
        return
    if os.path.isdir(path) or (_HUB_NAME.fullmatch(template) and not template.endswith((".jinja", ".j2"))):
        tokenizer.chat_template = _template_of(path, trust_remote_code=options.get("trust_remote_code", False))
    elif (name := template.removesuffix(".jinja")) in shipped:
        tokenizer.chat_template = _template_in(shipped[name])
    else:
        close = ", ".join(get_close_matches(name.lower(), shipped) or ["qwen3", "llama3_1"])
        raise PrefPadError(
            f"`chat_template` is {template!r:.80}, which is neither Jinja text nor a UTF-8 file, a model's folder or "
            f"Hub name, or the name of a template that comes with TRL, such as {close}."
        )
    if token := missing_stop(tokenizer, model, options.get("revision")):
        end_replies_with(tokenizer, token)


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def _template_in(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise PrefPadError(
            f"`chat_template` is neither Jinja text nor a UTF-8 file that can be read: {str(error)[:200]}."
        ) from None
    if not _is_jinja(text):
        raise PrefPadError(f"{path} holds no Jinja. Give `chat_template` a file such as chat_template.jinja.")
    return text


def _template_of(name: str, **options: Any) -> str | dict[str, str]:
    """A processor's comes first, since the tokenizer's may know no images."""
    of_processor = find_file(name, "chat_template.json", None)
    found = of_processor and json.loads(of_processor.read_bytes()).get("chat_template")
    if not (found := found or load_tokenizer(name, **options).chat_template):
        raise PrefPadError(
            f"{name} has no chat template. Give `chat_template` a model that chats, such as its Instruct."
        )
    return found


def missing_stop(tokenizer: PreTrainedTokenizerBase, model: str, revision: str | None) -> str | None:
    """A token at which the model stops, if the template ends a reply with none.

    A base model may lack the template's end token, or have a row for it that was never trained. An adapter changes
    neither, and transformers loads one with the stop tokens of its base model.
    """
    stops = [token for token in _stop_ids(model, revision) if token in tokenizer.added_tokens_decoder]
    stops = stops or [tokenizer.eos_token_id]
    template = Template(tokenizer, tokenizer.chat_template)
    if stops == [None] or not template.writes_a_reply():  # an encoder's tokenizer has no EOS
        return None
    (ending,) = text_ids(tokenizer, [template.reply_ending()])
    if not set(stops).isdisjoint(ending.tolist()):
        return None
    return tokenizer.convert_ids_to_tokens(tokenizer.eos_token_id if tokenizer.eos_token_id in stops else stops[0])


def _stop_ids(model: str, revision: str | None) -> list[int]:
    """The ids at which `generate` stops for a saved model, or for an adapter's base model."""
    if model and (adapter := adapter_config(model, revision)):
        return _stop_ids(adapter.base_model_name_or_path, adapter.revision)
    for file in ("generation_config.json", "config.json") if model else ():
        if path := find_file(model, file, revision):
            ids = json.loads(path.read_bytes()).get("eos_token_id")
            return [ids] if isinstance(ids, int) else ids or []
    return []


def separate_pad_from_eos(tokenizer: PreTrainedTokenizerBase, vocab_size: int) -> None:
    """Give the tokenizer a pad token that ends no sequence.

    transformers reads a decoder's reward at the last token that is not padding. With pad == EOS that is one too early.
    """
    if tokenizer.pad_token_id in (None, tokenizer.eos_token_id):
        tokenizer.pad_token = spare_token(tokenizer, vocab_size)
        say(
            f"The pad token is now id {tokenizer.pad_token_id}, in place of EOS, so that rewards are read at the last "
            "real token here and in plain transformers."
        )


def spare_token(tokenizer: PreTrainedTokenizerBase, vocab_size: int) -> str:
    """A token that ends no sequence. It is taken from the vocabulary, so the embeddings keep their size."""
    if tokenizer.pad_token_id not in (None, tokenizer.eos_token_id):
        return tokenizer.pad_token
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
    return spare[0] if spare else max(rest, key=lambda token: (len(token), token))


def end_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The ids that end a reply: the tokenizer's EOS, the model's own, and the one that closes the template's turn.

    A base model's config knows the end of a document, but not the end of a turn.
    """
    own = model.generation_config.eos_token_id
    ends = [tokenizer.eos_token_id, *(own if isinstance(own, list) else [own])]
    if set(ends).isdisjoint(closing := _closing_tokens(model, tokenizer) or []):
        ends += closing[:1]
    return [end for end in dict.fromkeys(ends) if end is not None]


def warn_if_endless(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    if model.can_generate() and _closing_tokens(model, tokenizer) == []:
        warn(
            "The chat template ends a reply with no special token, so the model does not learn to stop in a chat. "
            "Put {{ eos_token }} after the assistant's turn, or give the server a stop string."
        )


@contextmanager
def saving_stop_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, folder: Path) -> Iterator[None]:
    """Around a save to `folder`, which gets the model's generation config with all of `end_tokens`.

    transformers loads settings that it refuses to save, such as a temperature without sampling, so we write the file.
    """
    if not model.can_generate():
        yield
        return
    settings = copy.deepcopy(model.generation_config)
    ends = end_tokens(model, tokenizer)
    if ends and ends != [settings.eos_token_id]:
        settings.eos_token_id = ends
    with compat.swapped(model, generation_config=transformers.GenerationConfig()):
        yield
    settings.compile_config = None  # it is for this process alone
    settings.to_json_file(folder / "generation_config.json")


def _closing_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[int] | None:
    """The added tokens that the template writes after a last reply. None if the model uses no template."""
    if not tokenizer.chat_template or model.config.is_encoder_decoder:
        return None
    try:
        (ids,) = text_ids(tokenizer, [Template(tokenizer, tokenizer.chat_template).reply_ending()])
    except PrefPadError:  # a template that is not valid Jinja has had no part in training
        return None
    added = tokenizer.added_tokens_decoder
    unknown = {tokenizer.unk_token_id} - {tokenizer.eos_token_id}  # GPT-2 has one token for both
    return [token for token in ids.tolist() if token in added and token not in unknown and added[token].content.strip()]
