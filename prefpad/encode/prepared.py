"""Prepared datasets: encoded once, stored with what they were made from, and trusted only while that matches."""

import os
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from datasets import Dataset
from xxhash import xxh3_128

from prefpad.data import Source, open_source
from prefpad.data.counts import Notices, RowCounts
from prefpad.data.media import SUCH_AS
from prefpad.data.records import Reading
from prefpad.encode import store, table
from prefpad.encode.backend import Tokenizer
from prefpad.encode.encoder import Encoder
from prefpad.encode.manifest import (
    counts_from_json,
    counts_to_json,
    differences,
    recipe_of,
    stored_reading,
    stored_settings,
)
from prefpad.encode.settings import EARLIER_REVISION, EncodeSettings
from prefpad.encode.source import encode_source, require_most_kept
from prefpad.encode.table import write_rows
from prefpad.errors import PrefPadError
from prefpad.notices import say
from prefpad.progress import tracked

# Version 2 may hold unpaired data, and version 3 images. Version 4 has the encoding's revision and its decisions.
# Version 5 may hold groups, examples to imitate, targets, weights and replies of several samples.
VERSION = 5
KIND = "prefpad prepared pairs"
_OTHER_IDS = (
    "holds other ids than this command gives: it is from an earlier release, or has another `as_chat`. Pass "
    "--overwrite to replace it. A run that is still to be resumed needs it as it is."
)


@dataclass(frozen=True)
class Prepared:
    dataset: Dataset
    counts: RowCounts
    folder: Path
    reused: bool
    settings: EncodeSettings  # as `stored_settings` gives them


def is_prepared(source: object) -> bool:
    """Whether `source` names a prepared folder, whole or damaged."""
    return isinstance(source, str | os.PathLike) and store.holds_data(os.path.expanduser(source))


def prepare_cached(
    source: Source, tokenizer: Tokenizer, settings: EncodeSettings, *, strict: bool = False, processor: object = None
) -> Prepared:
    """The source's examples from the automatic cache, which is built when it is missing or damaged."""
    encoder = Encoder(tokenizer, settings, processor)
    recipe = recipe_of(encoder, source)
    features = getattr(source.dataset, "features", None)  # the names of classes are no part of the rows
    # A reward model shares the entry of a model that generates, unless that turns out to hold conversations of turns.
    key = store.digest([recipe | {"settings": asdict(replace(settings, by_turn=True))}, VERSION, features])
    while True:
        folder = store.cache_home() / "pairs" / key
        with store.locked(folder):
            manifest = store.cached_manifest(folder, KIND, VERSION, "Building it again.")
            if not manifest or _images_changed(manifest, source):
                return _build(folder, source, encoder, recipe, strict)
            if manifest["settings"] == recipe["settings"] or not manifest["has_turns"]:
                return _open(folder, manifest, source, strict)
        key = store.digest([key, settings.by_turn])


def prepare_into(
    folder: Path,
    source: Source,
    tokenizer: Tokenizer,
    settings: EncodeSettings,
    *,
    reopen: dict[str, Any] | None = None,
    strict: bool = False,
    overwrite: bool = False,
    processor: object = None,
) -> Prepared:
    """Prepare `source` in a folder that the user named. `reopen` holds the `open_source` arguments of a local one."""
    encoder = Encoder(tokenizer, settings, processor)
    recipe = recipe_of(encoder, source)
    folder = Path(folder).expanduser()
    if store.holds_other_files(folder):
        raise PrefPadError(f"{folder} holds files that are not prepared data. Choose a new or an empty folder.")
    with store.locked(folder):
        if store.holds_data(folder) and not overwrite:
            manifest = store.read_manifest(folder, KIND, VERSION, "Pass --overwrite to replace it.")
            if found := differences(manifest, recipe) or _images_changed(manifest, source):
                raise PrefPadError(f"{folder} was prepared otherwise: {found}. Pass --overwrite to replace it.")
            if manifest["settings"] != recipe["settings"]:  # other settings may yet give the same ids
                today = prepare_cached(source, tokenizer, settings, processor=encoder.images).dataset
                if table.ids_fingerprint(today) != table.ids_fingerprint(table.open_rows(folder / store.DATA)):
                    raise PrefPadError(f"{folder} {_OTHER_IDS}")
            if manifest.get("reopen") == reopen:  # or else the source has moved, and the manifest must follow it
                return _open(folder, manifest, source, strict)
        return _build(folder, source, encoder, {**recipe, "reopen": reopen}, strict)


def open_prepared(
    folder: Path,
    tokenizer: Tokenizer,
    settings: EncodeSettings,
    *,
    strict: bool = False,
    reading: Reading | None = None,
    processor: object = None,
) -> Prepared:
    """Open a folder that the user named, or refuse it and say what differs. It may be read-only, so takes no lock.

    With no `reading`, it may hold any kind of example.
    """
    folder = Path(folder).expanduser()
    verified = store.identity(folder)
    manifest = store.read_manifest(folder, KIND, VERSION, "Run `prefpad prepare --overwrite` again.")
    recipe = recipe_of(Encoder(tokenizer, settings, processor), _source_of(folder, manifest))
    if reading and reading.needs_pairs:
        counts_from_json(manifest["account"], {}).kind.require_pairs(folder)
    recipe["reading"] = reading.stored() if reading else manifest.get("reading", {})
    if found := differences(manifest, recipe):
        raise PrefPadError(
            f"{folder} does not match this run: {found}. Use the tokenizer and settings that it was prepared "
            "with, or run `prefpad prepare --overwrite` again."
        )
    prepared = _open(folder, manifest, None, strict)
    revision = prepared.settings.revision
    if revision < settings.revision and (revision == EARLIER_REVISION or table.holds_turns(prepared.dataset)):
        say(
            f"{folder} keeps the ids of the earlier release that prepared it. If the data has questions in plain text, "
            "tool calls, reasoning or replies of several turns, run `prefpad prepare --overwrite` again."
        )
    if store.identity(folder) != verified:
        raise PrefPadError(f"{folder} was prepared anew while it was being opened. Start again.")
    for file in dict.fromkeys(image.file for image in table.linked_images(prepared.dataset)):
        if not file.unchanged():
            raise PrefPadError(
                f"{folder} was prepared with the image {file.path}, which has changed or gone since. Put it back, or "
                "run `prefpad prepare --overwrite` again."
            )
    return prepared


def _image_files(source: Source) -> str:
    """A hash of the images that the source's rows lead to now. Those in other files are no part of its own hash."""
    hasher = xxh3_128()
    for example in source.examples(RowCounts()):
        files = (*example.images, *(example.rejected_images or ()))
        hasher.update(repr([example.origin.number, *((file.key, file.path) for file in files)]).encode())
    return hasher.hexdigest()


def _images_changed(manifest: dict[str, Any], source: Source) -> str:
    changed = "image_files" in manifest and manifest["image_files"] != _image_files(source)
    return "the image files that its rows name have changed or moved" if changed else ""


def _source_of(folder: Path, manifest: dict[str, Any]) -> Source | None:
    """The local source of a prepared folder, if it is still there."""
    reopen = manifest.get("reopen")
    if not reopen:
        return None
    if os.path.isabs(reopen["source"]):  # a path from another system could be taken for a Hub name
        with suppress(PrefPadError):
            return open_source(**reopen).read_as(stored_reading(manifest))
    say(f"{folder} is not compared with its source, as {reopen['source']} is not there to be read.")
    return None


def _names(source: Source) -> list[str]:
    """What the origins of a source's rows call it."""
    return [str(path) for path in source.files] or [source.name]


def _build(folder: Path, source: Source, encoder: Encoder, recipe: dict[str, Any], strict: bool) -> Prepared:
    counts = RowCounts(strict=strict)
    encoded = encode_source(source, encoder, counts)
    with store.writing(folder, KIND, VERSION) as (data, manifest):
        write_rows(data, map(table.to_row, tracked(encoded, f"Encoding {source.name}")))
        if encoder.settings.revision != EARLIER_REVISION:
            require_most_kept(counts, source.name)
        if source.files and source.fingerprint() != recipe["source"]:
            raise PrefPadError(f"{source.name} changed while it was being read. Start again once it is written.")
        manifest.update(recipe, source_name=source.name, origins=_names(source), decisions=sorted(encoder.decisions))
        rows = table.open_rows(data)
        manifest["has_images"] = table.holds_images(rows)
        manifest["has_turns"] = encoder.drafter.has_turns or table.holds_turns(rows)
        # Whether a run with the other value of `by_turn` must refuse it. Another cut would be no reason.
        manifest["turns_matter"] = (
            encoder.drafter.has_split_turns if encoder.settings.by_turn else table.holds_turns(rows)
        )
        if next(table.linked_images(rows), None) or any(SUCH_AS in reason for reason in counts.skipped.counts):
            manifest["image_files"] = _image_files(source)
        # The warnings of reading are stored, so that a run that finds the examples prepared still gives them.
        manifest.update(account=counts_to_json(counts), warnings=source.notices.given)
    dataset = table.open_rows(folder / store.DATA)
    return Prepared(dataset, counts, folder, reused=False, settings=stored_settings(manifest))


def _enforce_strict(counts: RowCounts) -> None:
    """Raise the error that `strict` would have given, had it been on while the rows were encoded."""
    strict = RowCounts(strict=True, kind=counts.kind)
    for reason, places in counts.skipped.places.items():
        if reason not in counts.asked_for:
            strict.skip(reason, places[0])
    for reason, places in counts.remarks.places.items():
        if reason in counts.losses:
            strict.lose(reason, places[0])


def _open(folder: Path, manifest: dict[str, Any], source: Source | None, strict: bool) -> Prepared:
    """With `source`, messages name its files, and not the copies of them that were prepared."""
    moved = source is not None and _names(source) != manifest["origins"]
    renamed = dict(zip(manifest["origins"], _names(source), strict=True)) if source and moved else {}
    counts = counts_from_json(manifest["account"], renamed)
    if source is not None and source.reading.needs_pairs:
        counts.kind.require_pairs(source.name)
    if strict:
        _enforce_strict(counts)
    notices = Notices() if source is None else source.notices
    for topic, message in manifest["warnings"].items():
        for old, new in renamed.items():
            message = message.replace(old, new, 1)
        notices.once(topic, message)
    dataset = table.open_rows(folder / store.DATA)
    if renamed:
        dataset = table.with_sources_renamed(dataset, renamed)
    return Prepared(dataset, counts, folder, reused=True, settings=stored_settings(manifest))
