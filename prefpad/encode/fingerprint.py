"""Fingerprints of content. No name, path or time goes into one, so a copy matches and an edit does not."""

import json

import xxhash

from prefpad.encode.backend import Tokenizer
from prefpad.encode.chat.fallback import own_template
from prefpad.encode.settings import Frame

# Byte-level offsets and decoding do not change ids, and transformers releases write them differently.
_IDLE_KEYS = {"trim_offsets"}
# An option that is off counts as absent, so that a release of `tokenizers` that adds one changes no fingerprint.
_OFF = (None, False, "")
# Trainers set a missing pad token, and no stored id is padding.
_SPECIAL_ROLES = ("bos_token", "eos_token", "unk_token", "cls_token", "sep_token")


def digest(value: object) -> str:
    """A hash of anything that JSON can hold."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())


def tokenizer_fingerprints(tokenizer: Tokenizer) -> dict[str, str]:
    """One hash for each part of a tokenizer that decides ids, so that a mismatch can name the part."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is not None:
        spec = json.loads(backend.to_str())
        model = spec["model"]
        vocabulary, merges = model.pop("vocab", None), model.pop("merges", None)
        normalizer = _without_idle_keys([spec["normalizer"], spec["pre_tokenizer"], model])
    else:
        pieces = getattr(tokenizer, "sp_model", None)
        vocabulary = tokenizer.get_vocab()
        merges = sorted(getattr(tokenizer, "bpe_ranks", {}).items())
        proto = pieces and xxhash.xxh3_128_hexdigest(pieces.serialized_model_proto())
        normalizer = [type(tokenizer).__name__, proto, tokenizer.tokenize(" Straße, ÉTÉ  １２3\n")]
    frame = Frame.of(tokenizer)
    added = [
        [index, token.content, token.lstrip, token.rstrip, token.single_word, token.normalized]
        for index, token in sorted(tokenizer.added_tokens_decoder.items())
    ]
    roles = [getattr(tokenizer, role) for role in _SPECIAL_ROLES]
    switches = [bool(getattr(tokenizer, name, False)) for name in ("split_special_tokens", "sanitize_control_tokens")]
    return {
        "vocabulary": digest(vocabulary),
        "merges": digest(merges),
        "normalizer": digest(normalizer),
        "special tokens": digest([added, roles, switches, frame.prefix, frame.suffix]),
        "chat template": digest(own_template(tokenizer)),
    }


def _without_idle_keys(spec: object) -> object:
    if isinstance(spec, dict):
        active = (key for key, value in spec.items() if not any(type(value) is type(o) and value == o for o in _OFF))
        return {key: _without_idle_keys(spec[key]) for key in active if key not in _IDLE_KEYS}
    return [_without_idle_keys(item) for item in spec] if isinstance(spec, list) else spec
