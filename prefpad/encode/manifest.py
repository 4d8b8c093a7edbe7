"""What a prepared folder's manifest says: what the examples were made from, and what became of the rows."""

from dataclasses import asdict, astuple, replace
from typing import Any

from prefpad.data import Source
from prefpad.data.counts import RowCounts
from prefpad.data.records import DataKind, Origin
from prefpad.encode.backend import Tokenizer
from prefpad.encode.fingerprint import tokenizer_fingerprints
from prefpad.encode.images import ImageEncoder
from prefpad.encode.settings import EncodeSettings


def recipe_of(
    tokenizer: Tokenizer, settings: EncodeSettings, source: Source | None, images: ImageEncoder | None = None
) -> dict[str, Any]:
    """Everything that decides the stored ids."""
    return {
        "tokenizer": tokenizer_fingerprints(tokenizer),
        "settings": asdict(settings),
        "source": None if source is None else source.fingerprint(),
        **({"processor": images.fingerprint} if images else {}),
    }


def stored_settings(manifest: dict[str, Any]) -> EncodeSettings:
    """The settings that give the stored ids. Where the data decided `as_chat`, they hold the decision."""
    settings = EncodeSettings.from_stored(**manifest["settings"])
    decisions = manifest.get("decisions", [])
    return replace(settings, as_chat=decisions[0]) if len(decisions) == 1 else settings


def differences(stored: dict[str, Any], wanted: dict[str, Any]) -> str:
    """How a manifest departs from a recipe, in words. A setting that is newer than the manifest had its default.

    A folder keeps the ids that it has. So its revision does not count, nor does `as_chat` if that is left open.
    """
    parts = [part for part, value in stored["tokenizer"].items() if wanted["tokenizer"].get(part) != value]
    found = [f"the tokenizer differs in its {', '.join(parts)}"] if parts else []
    settings = asdict(stored_settings(stored))
    settings["as_chat"] = bool(settings["as_chat"])
    ignored = ("revision", "as_chat") if wanted["settings"]["as_chat"] is None else ("revision",)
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


def counts_to_json(counts: RowCounts) -> dict[str, object]:
    stored: dict[str, object] = {"layout": counts.layout, "rows": counts.rows, "pairs": counts.examples}
    stored["kept"] = counts.kept
    for name, found in (("skipped", counts.skipped), ("cut", counts.cut), ("remarks", counts.remarks)):
        stored[name] = {
            reason: {"count": count, "first": [astuple(origin) for origin in found.places[reason]]}
            for reason, count in found.counts.items()
        }
    stored.update(asked_for=sorted(counts.asked_for), losses=sorted(counts.losses))
    return {**stored, "unpaired": counts.kind is DataKind.UNPAIRED}


def counts_from_json(stored: dict[str, Any], renamed: dict[str, str]) -> RowCounts:
    """`renamed` gives the present names of files that have moved."""
    counts = RowCounts(layout=stored["layout"], rows=stored["rows"], examples=stored["pairs"], kept=stored["kept"])
    counts.kind = DataKind.UNPAIRED if stored.get("unpaired") else DataKind.PAIRS
    counts.asked_for, counts.losses = set(stored["asked_for"]), set(stored.get("losses", ()))
    for name, found in (("skipped", counts.skipped), ("cut", counts.cut), ("remarks", counts.remarks)):
        for reason, entry in stored[name].items():
            found.counts[reason] = entry["count"]
            found.places[reason] = [Origin(renamed.get(file, file), at, unit) for file, at, unit in entry["first"]]
    return counts
