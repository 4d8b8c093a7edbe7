"""A kill, a full disk, damage and a second process never leave a cache that is wrongly trusted."""

import json
import multiprocessing
import os
import signal
from pathlib import Path

import numpy as np
import pytest

from prefpad import PrefPadError
from prefpad.data import open_source
from prefpad.encode import prepared as prepared_module
from prefpad.encode.prepared import is_prepared, open_prepared, prepare_cached, prepare_into
from prefpad.encode.settings import EncodeSettings
from prefpad.encode.store import DATA, MANIFEST, holds_other_files, load_reference, save_reference
from prefpad.encode.table import ids_fingerprint
from tests.encode.samples import write_rows
from tests.tiny import text_pairs

resource = pytest.importorskip("resource", reason="needs fork and POSIX limits")
FORK = multiprocessing.get_context("fork")
OLD, NEW, PAIRS = EncodeSettings(64), EncodeSettings(32), 1200
PATIENCE = 120


@pytest.fixture
def source(tmp_path):
    return open_source(write_rows(tmp_path / "pairs.jsonl", text_pairs(PAIRS)))


def start(work):
    """Run `work` in a process of its own. Returns a function that waits for its result, or its error's text."""
    ours, theirs = FORK.Pipe()

    def run():
        try:
            theirs.send(work())
        except PrefPadError as error:
            theirs.send(str(error))

    process = FORK.Process(target=run, daemon=True)
    process.start()

    def result():
        process.join(PATIENCE)
        return ours.recv() if process.exitcode == 0 else process.exitcode

    return result


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_mid_write():
    to_row = prepared_module.table.to_row
    prepared_module.table.to_row = lambda encoded: die() if encoded.fitted.origin.number > 1100 else to_row(encoded)


def die_between_the_renames():
    replace = os.replace
    os.replace = lambda old, new: die() if os.path.basename(new) == MANIFEST else replace(old, new)


def fill_the_disk(size=20_000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@pytest.mark.parametrize("kill", [die_mid_write, die_between_the_renames])
def test_a_killed_write_is_built_again(kill, source, tokenizer, private_cache):
    assert start(lambda: (kill(), prepare_cached(source, tokenizer, OLD)))() == -signal.SIGKILL
    assert any(path.stat().st_size for path in private_cache.rglob("*.partial/*"))
    prepared = prepare_cached(source, tokenizer, OLD)
    assert (prepared.reused, len(prepared.dataset)) == (False, PAIRS)
    assert not list(private_cache.rglob("*.partial"))


def test_a_kill_while_overwriting_leaves_the_old_data_or_a_refusal(source, tokenizer, tmp_path):
    def overwrite(kill):
        return start(lambda: (kill(), prepare_into(folder, source, tokenizer, EncodeSettings(20), overwrite=True)))()

    before = ids_fingerprint(prepare_into(folder := tmp_path / "out", source, tokenizer, OLD).dataset)
    assert overwrite(die_mid_write) == -signal.SIGKILL
    assert ids_fingerprint(open_prepared(folder, tokenizer, OLD).dataset) == before
    assert overwrite(die_between_the_renames) == -signal.SIGKILL
    with pytest.raises(PrefPadError, match="does not match its checksum"):
        open_prepared(folder, tokenizer, OLD)


def test_a_full_disk_is_explained_and_leaves_nothing(source, tokenizer, private_cache):
    message = start(lambda: (fill_the_disk(), prepare_cached(source, tokenizer, OLD)))()
    assert "Cannot write" in message and "Free some space" in message
    assert not sum(path.stat().st_size for path in private_cache.rglob("*.arrow*"))
    assert not prepare_cached(source, tokenizer, OLD).reused


def test_a_full_disk_leaves_what_was_stored_before(source, tokenizer, tmp_path):
    prepare_into(folder := tmp_path / "out", source, tokenizer, OLD)
    save_reference("key", np.ones((2, 3)))
    for work in (
        lambda: prepare_into(folder, source, tokenizer, NEW, overwrite=True),
        lambda: save_reference("key", np.zeros((2, 9000))),
    ):
        assert "Cannot write" in start(lambda work=work: (fill_the_disk(), work()))()
    assert len(open_prepared(folder, tokenizer, OLD).dataset) == PAIRS
    assert load_reference("key").tolist() == [[1, 1, 1]] * 2


def test_a_cache_home_that_cannot_be_made_is_explained(source, tokenizer, monkeypatch):
    monkeypatch.setenv("PREFPAD_CACHE", str(source.files[0] / "cache"))
    with pytest.raises(PrefPadError, match=r"Cannot write .*PREFPAD_CACHE"):
        prepare_cached(source, tokenizer, OLD)


def test_of_two_processes_at_once_one_builds_and_the_other_reuses(source, tokenizer):
    barrier = FORK.Barrier(2)

    def work():
        barrier.wait(PATIENCE)
        prepared = prepare_cached(source, tokenizer, OLD)
        return prepared.reused, len(prepared.dataset), ids_fingerprint(prepared.dataset)

    built, reused = sorted(result() for result in [start(work), start(work)])
    assert (built[:2], reused[:2]) == ((False, PAIRS), (True, PAIRS)) and built[2] == reused[2]


def test_of_two_processes_with_other_settings_for_one_folder_the_second_is_refused(source, tokenizer, tmp_path):
    barrier = FORK.Barrier(2)

    def work(settings):
        barrier.wait(PATIENCE)
        return prepare_into(tmp_path / "out", source, tokenizer, settings).counts.kept

    results = [result() for result in [start(lambda: work(OLD)), start(lambda: work(NEW))]]
    assert "was prepared otherwise" in results[1 - results.index(PAIRS)]
    assert len(open_prepared(tmp_path / "out", tokenizer, [OLD, NEW][results.index(PAIRS)]).dataset) == PAIRS


def test_a_folder_that_appears_while_it_is_looked_at_is_not_refused(tmp_path, monkeypatch):
    folder, stat = tmp_path / "out", Path.stat

    def stat_then_make(path, **options):
        try:
            return stat(path, **options)
        finally:
            os.makedirs(folder, exist_ok=True)

    monkeypatch.setattr(Path, "stat", stat_then_make)
    assert not holds_other_files(folder)


def rewrite(path, change):
    """As a new file, since the old one may be memory-mapped."""
    content = change(path.read_bytes())
    path.unlink()
    if content is not None:
        path.write_bytes(content)


DAMAGE = {
    "a flipped bit": (DATA, lambda old: old[:-20] + bytes([old[-20] ^ 1]) + old[-19:]),
    "half the data": (DATA, lambda old: old[: len(old) // 2]),
    "no data": (DATA, lambda old: None),
    "no manifest": (MANIFEST, lambda old: None),
    "half a manifest": (MANIFEST, lambda old: old[:50]),
    "an edited manifest": (MANIFEST, lambda old: json.dumps({**json.loads(old), "pairs": 1}).encode()),
    "a list as manifest": (MANIFEST, lambda old: b"[]"),
    "noise as manifest": (MANIFEST, lambda old: b"\xff\xfe\x00"),
}


@pytest.mark.parametrize(("name", "change"), DAMAGE.values(), ids=DAMAGE)
def test_damage_rebuilds_a_cache_and_is_refused_in_a_named_folder(name, change, tokenizer, tmp_path, notices):
    source = open_source(write_rows(tmp_path / "few.jsonl", text_pairs(5)))
    cached, folder = (
        prepare_cached(source, tokenizer, OLD),
        prepare_into(tmp_path / "out", source, tokenizer, OLD).folder,
    )
    for each in (cached.folder, folder):
        rewrite(each / name, change)

    again = prepare_cached(source, tokenizer, OLD)
    assert not again.reused and again.dataset.to_list() == cached.dataset.to_list() and "Building it" in notices()
    assert is_prepared(folder)
    for use in (lambda: open_prepared(folder, tokenizer, OLD), lambda: prepare_into(folder, source, tokenizer, OLD)):
        with pytest.raises(PrefPadError, match=r"is damaged.*--overwrite"):
            use()
    assert len(prepare_into(folder, source, tokenizer, OLD, overwrite=True).dataset) == 5


@pytest.mark.parametrize(("name", "change"), DAMAGE.values(), ids=DAMAGE)
def test_damaged_reference_log_probs_are_not_returned(name, change, private_cache, notices):
    save_reference("key", np.ones((2, 3)))
    rewrite(private_cache / "reference" / "key" / name, change)
    assert load_reference("key") is None and "Computing it again" in notices()


def test_a_folder_from_a_later_release_asks_for_an_upgrade(tokenizer, tmp_path):
    source = open_source(write_rows(tmp_path / "few.jsonl", text_pairs(5)))
    folder = prepare_into(tmp_path / "out", source, tokenizer, OLD).folder
    rewrite(folder / MANIFEST, lambda old: json.dumps({**json.loads(old), "version": 99}).encode())
    with pytest.raises(PrefPadError, match=r"format version 99.*Upgrade"):
        open_prepared(folder, tokenizer, OLD)
