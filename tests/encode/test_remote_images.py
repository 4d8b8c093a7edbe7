"""An image that a stream names by its URL is fetched only on request."""

import json
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import datasets
import pytest

from prefpad import PrefPadError, load_pairs
from prefpad.data import open_source
from prefpad.data.counts import RowCounts
from tests.encode.test_pixels import ROW, vision_trainer
from tests.tiny_vision import picture
from tests.trainers.twins import build


@pytest.fixture
def served(tmp_path):
    """The URL of a picture on a local server, and the requests that the server has had."""
    asked = []

    class Counting(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    picture(0).save(tmp_path / "a.png")
    with HTTPServer(("127.0.0.1", 0), partial(Counting, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/a.png", asked
        server.shutdown()


def stream_with(column, value, feature):
    return datasets.Dataset.from_list([{**ROW, column: value}]).cast_column(column, feature).to_iterable_dataset()


def first_example(stream):
    return next(open_source(stream).examples(RowCounts()))


@pytest.mark.parametrize("listed", [False, True])
def test_a_streams_remote_image_is_fetched_only_on_request(listed, served, monkeypatch, tmp_path):
    url, asked = served
    stream = (
        stream_with("images", [url], datasets.List(datasets.Image()))
        if listed
        else stream_with("image", url, datasets.Image())
    )
    for read in (
        first_example,
        lambda data: list(load_pairs(data)),
        lambda data: vision_trainer(tmp_path, data).train(),
    ):
        with pytest.raises(PrefPadError, match="PREFPAD_FETCH_IMAGES=1"):
            read(stream.shuffle(seed=0).take(1))
    assert not asked
    monkeypatch.setenv("PREFPAD_FETCH_IMAGES", "1")
    assert first_example(stream).images[0].open().tobytes() == picture(0).tobytes()


def test_a_streams_unused_image_column_is_not_fetched(served, tmp_path):
    url, asked = served
    trainer = build(
        tmp_path,
        with_={"train_dataset": open_source(stream_with("cover", url, datasets.Image()), columns="images=")},
        max_steps=1,
    )
    trainer.train()
    try:
        build(tmp_path, with_={"train_dataset": stream_with("cover", url, datasets.Image())}, max_steps=1)
    finally:
        assert not asked


def test_a_streamed_archive_gives_its_own_images_and_a_file_may_not_name_another_store(tmp_path):
    picture(0).save(tmp_path / "a.png")
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.write(tmp_path / "a.png", "a.png")
    stream = stream_with("image", f"zip://a.png::{tmp_path / 'all.zip'}", datasets.Image())
    assert first_example(stream).images[0].open().tobytes() == picture(0).tobytes()
    (tmp_path / "rows.jsonl").write_text(json.dumps({**ROW, "image": "memory://a.png"}))
    with pytest.raises(PrefPadError, match="PREFPAD_FETCH_IMAGES=1"):
        first_example(tmp_path / "rows.jsonl")
