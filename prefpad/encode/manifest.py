"""What a prepared folder's manifest says: what the examples were made from, and what became of the rows.

No name, path or time goes into a fingerprint, so a copy matches and an edit does not.
"""

import json
from dataclasses import asdict, astuple, replace
from typing import Any

import xxhash

from prefpad.data import Source
from prefpad.data.counts import RowCounts
from prefpad.data.records import DataKind, Origin, Reading
from prefpad.encode.backend import Tokenizer
from prefpad.encode.chat.template import own_template
from prefpad.encode.encoder import Encoder
from prefpad.encode.settings import EncodeSettings, Frame
from prefpad.encode.store import digest
from prefpad.errors import PrefPadError

# Byte-level offsets and decoding do not change ids, and transformers releases write them differently.
_IDLE_KEYS = {"trim_offsets"}
# An option that is off counts as absent, so that a release of `tokenizers` that adds one changes no fingerprint.
_OFF = (None, False, "")
# Trainers set a missing pad token, and no stored id is padding.
_SPECIAL_ROLES = ("bos_token", "eos_token", "unk_token", "cls_token", "sep_token")


def recipe_of(encoder: Encoder, source: Source | None) -> dict[str, Any]:
    """Everything that decides the stored ids."""
    if source is not None and source.dataset is not None and not hasattr(source.dataset, "__len__"):
        raise PrefPadError(f"{source.name} is a stream, which cannot be stored. Give it to the trainer as it is.")
    return {
        "tokenizer": tokenizer_fingerprints(encoder.renderer.tokenizer),
        "settings": asdict(encoder.settings),
        "source": None if source is None else source.fingerprint(),
        "reading": {} if source is None else source.reading.stored(),
        **({"processor": encoder.images.fingerprint} if encoder.images else {}),
    }


def stored_settings(manifest: dict[str, Any]) -> EncodeSettings:
    """The settings that give the stored ids. Where the data decided `as_chat`, they hold the decision."""
    settings = EncodeSettings.from_stored(**manifest["settings"])
    decisions = manifest.get("decisions", [])
    return replace(settings, as_chat=decisions[0]) if len(decisions) == 1 else settings


def stored_reading(manifest: dict[str, Any]) -> Reading:
    stored = manifest.get("reading", {})
    return Reading(**{**stored, "kind": stored.get("kind") and DataKind(stored["kind"])})


def differences(stored: dict[str, Any], wanted: dict[str, Any]) -> str:
    """How a manifest departs from a recipe, in words. A setting that is newer than the manifest had its default.

    A folder keeps the ids that it has. So its revision does not count, nor does `as_chat` if that is left open.
    """
    parts = [part for part, value in stored["tokenizer"].items() if wanted["tokenizer"].get(part) != value]
    found = [f"the tokenizer differs in its {', '.join(parts)}"] if parts else []
    settings = asdict(stored_settings(stored))
    settings["as_chat"] = bool(settings["as_chat"])
    ignored = ["revision"]
    if wanted["settings"]["as_chat"] is None:
        ignored.append("as_chat")
    if stored.get("turns_matter") and settings["by_turn"] != wanted["settings"]["by_turn"]:
        found.append("`--task reward` encodes the turns of its replies in another way than the other tasks")
    ignored.append("by_turn")
    if stored.get("reading", {}) != wanted["reading"]:
        return f"it was read as {_in_words(stored.get('reading', {}))}, and is wanted as {_in_words(wanted['reading'])}"
    found += [
        f"`{name}` is {settings[name]!r:.80} there and {value!r:.80} here"
        for name, value in wanted["settings"].items()
        if settings[name] != value and name not in ignored
    ]
    if stored.get("has_images") and wanted.get("processor") != stored["processor"]:
        found.append("the image processor, or its settings, differ")
    if wanted["source"] not in (None, stored["source"]):
        found.append(f"the content of its source, {stored['source_name']}, or the columns read from it, differ")
    return "; ".join(found)


def _in_words(reading: dict[str, Any]) -> str:
    """
    >>> _in_words({"kind": "groups", "weight_column": "w"})
    "groups with `weight_column='w'`"
    """
    kind = {"groups": "groups", "supervised": "examples for SFT"}.get(reading.get("kind", ""), "pairs or labels")
    settings = [f"`{name}={value!r}`" for name, value in reading.items() if name != "kind"]
    return f"{kind} with {' and '.join(settings)}" if settings else kind


def counts_to_json(counts: RowCounts) -> dict[str, object]:
    stored: dict[str, object] = {"layout": counts.layout, "rows": counts.rows, "pairs": counts.examples}
    stored["kept"] = counts.kept
    for name, found in (("skipped", counts.skipped), ("cut", counts.cut), ("remarks", counts.remarks)):
        stored[name] = {
            reason: {"count": count, "first": [astuple(origin) for origin in found.places[reason]]}
            for reason, count in found.counts.items()
        }
    stored.update(asked_for=sorted(counts.asked_for), losses=sorted(counts.losses))
    return {**stored, "kind": counts.kind}


def counts_from_json(stored: dict[str, Any], renamed: dict[str, str]) -> RowCounts:
    """`renamed` gives the present names of files that have moved."""
    counts = RowCounts(layout=stored["layout"], rows=stored["rows"], examples=stored["pairs"], kept=stored["kept"])
    counts.kind = DataKind(stored.get("kind", "unpaired" if stored.get("unpaired") else "pairs"))
    counts.asked_for = set(stored["asked_for"])
    counts.losses = set(stored.get("losses", ()))
    for name, found in (("skipped", counts.skipped), ("cut", counts.cut), ("remarks", counts.remarks)):
        for reason, entry in stored[name].items():
            found.counts[reason] = entry["count"]
            found.places[reason] = [Origin(renamed.get(file, file), at, unit) for file, at, unit in entry["first"]]
    return counts


def tokenizer_fingerprints(tokenizer: Tokenizer) -> dict[str, str]:
    """One hash for each part of a tokenizer that decides ids, so that a mismatch can name the part."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is not None:
        spec = json.loads(backend.to_str())
        model = spec["model"]
        vocabulary = model.pop("vocab", None)
        merges = model.pop("merges", None)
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
