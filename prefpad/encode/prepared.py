"""Prepared datasets: encoded once, stored with what they were made from, and trusted only while that matches."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, astuple, dataclass
from pathlib import Path
from typing import Any

from datasets import Dataset

from prefpad.data import Source, open_source
from prefpad.data.records import Ledger, Origin, Tally
from prefpad.encode import store
from prefpad.encode.encoder import Account, Encoder
from prefpad.encode.fingerprint import digest, tokenizer_fingerprints
from prefpad.encode.settings import EncodeSettings
from prefpad.encode.source import encode_source
from prefpad.encode.table import open_rows, to_row, write_rows
from prefpad.errors import PrefPadError
from prefpad.notices import warn
from prefpad.progress import tracked

KIND, VERSION = "prefpad prepared pairs", 1
# Raise this when a change to reading or encoding gives other ids for the same input, so that automatic caches are
# rebuilt. Folders that users named keep opening.
ENCODING_REVISION = 1


@dataclass(frozen=True)
class Prepared:
    dataset: Dataset
    account: Account
    folder: Path
    reused: bool


def is_prepared(source: Any) -> bool:
    """Whether `source` names a prepared folder, whole or damaged."""
    if not isinstance(source, str | os.PathLike):
        return False
    return any(os.path.isfile(os.path.join(source, name)) for name in (store.MANIFEST, store.DATA))


def prepare_cached(source: Source, tokenizer: Any, settings: EncodeSettings, *, strict: bool = False) -> Prepared:
    """The source's prepared pairs from the automatic cache, which is built when it is missing or damaged."""
    recipe = _recipe(tokenizer, settings, source)
    folder = store.cache_home() / "pairs" / digest([recipe, VERSION, ENCODING_REVISION])
    with store.locked(folder):
        if folder.exists():
            try:
                return _open(folder, store.read_manifest(folder, KIND, VERSION), strict)
            except store.DamagedError as error:
                warn(f"{error} Building it again.")
        return _build(folder, source, Encoder(tokenizer, settings), recipe, strict)


def prepare_into(
    folder: Path,
    source: Source,
    tokenizer: Any,
    settings: EncodeSettings,
    *,
    reopen: dict[str, Any] | None = None,
    strict: bool = False,
    overwrite: bool = False,
) -> Prepared:
    """Prepare `source` in a folder that the user named. `reopen` holds the `open_source` arguments of a local one."""
    recipe, folder = _recipe(tokenizer, settings, source), folder.resolve()
    with store.locked(folder):
        if folder.exists() and (not folder.is_dir() or set(os.listdir(folder)) - {store.MANIFEST, store.DATA}):
            raise PrefPadError(f"{folder} holds files that are not prepared data. Choose a new or an empty folder.")
        if is_prepared(folder) and not overwrite:
            try:
                manifest = store.read_manifest(folder, KIND, VERSION)
            except store.DamagedError as error:
                raise PrefPadError(f"{error} Pass --overwrite to replace it.") from None
            if differences := _differences(manifest, recipe):
                raise PrefPadError(f"{folder} was prepared otherwise: {differences}. Pass --overwrite to replace it.")
            return _open(folder, manifest, strict)
        return _build(folder, source, Encoder(tokenizer, settings), {**recipe, "reopen": reopen}, strict)


def open_prepared(folder: Path, tokenizer: Any, settings: EncodeSettings, *, strict: bool = False) -> Prepared:
    """Open a folder that the user named, or refuse it and say what differs."""
    try:
        manifest = store.read_manifest(folder, KIND, VERSION)
    except store.DamagedError as error:
        raise PrefPadError(f"{error} Run `prefpad prepare --overwrite` again.") from None
    reopen = manifest.get("reopen")
    source = open_source(**reopen) if reopen and os.path.exists(reopen["source"]) else None
    if differences := _differences(manifest, _recipe(tokenizer, settings, source)):
        raise PrefPadError(
            f"{folder} does not match this run: {differences}. Use the tokenizer and settings that it was prepared "
            "with, or run `prefpad prepare --overwrite` again."
        )
    return _open(folder, manifest, strict)


def _recipe(tokenizer: Any, settings: EncodeSettings, source: Source | None) -> dict[str, Any]:
    return {
        "tokenizer": tokenizer_fingerprints(tokenizer),
        "settings": asdict(settings),
        "source": None if source is None else source.fingerprint(),
    }


def _differences(stored: dict[str, Any], wanted: dict[str, Any]) -> str:
    parts = [part for part, value in stored["tokenizer"].items() if wanted["tokenizer"].get(part) != value]
    found = [f"the tokenizer differs in its {', '.join(parts)}"] if parts else []
    found += [
        f"`{name}` is {value!r} there and {wanted['settings'][name]!r} here"
        for name, value in stored["settings"].items()
        if wanted["settings"][name] != value
    ]
    if wanted["source"] not in (None, stored["source"]):
        found.append(f"the content of its source, {stored['source_name']}, differs")
    return "; ".join(found)


def _build(folder: Path, source: Source, encoder: Encoder, recipe: dict[str, Any], strict: bool) -> Prepared:
    account = Account(Tally(strict=strict))
    with store.writing(folder, KIND, VERSION) as (data, manifest):
        write_rows(data, map(to_row, tracked(encode_source(source, encoder, account), f"Encoding {source.name}")))
        manifest.update(recipe, source_name=source.name, account=_account_to_json(account))
    return Prepared(open_rows(folder / store.DATA), account, folder, reused=False)


def _open(folder: Path, manifest: dict[str, Any], strict: bool) -> Prepared:
    account = _account_from_json(manifest["account"])
    if strict:
        for reason, places in account.tally.skipped.places.items():
            if not reason.startswith("longer than"):
                Tally(strict=True).skip(reason, places[0])
    return Prepared(open_rows(folder / store.DATA), account, folder, reused=True)


def _ledgers(account: Account) -> Iterator[tuple[str, Ledger]]:
    yield from (("skipped", account.tally.skipped), ("cut", account.cut), ("remarks", account.remarks))


def _account_to_json(account: Account) -> dict[str, Any]:
    stored = {"layout": account.tally.layout, "rows": account.tally.rows, "kept": account.kept}
    for name, ledger in _ledgers(account):
        stored[name] = {
            reason: {"count": count, "first": [astuple(origin) for origin in ledger.places[reason]]}
            for reason, count in ledger.counts.items()
        }
    return stored


def _account_from_json(stored: dict[str, Any]) -> Account:
    account = Account(Tally(layout=stored["layout"], rows=stored["rows"]), kept=stored["kept"])
    for name, ledger in _ledgers(account):
        ledger.counts = Counter({reason: entry["count"] for reason, entry in stored[name].items()})
        ledger.places = {reason: [Origin(*at) for at in entry["first"]] for reason, entry in stored[name].items()}
    return account
