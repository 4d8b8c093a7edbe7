"""Data with images. The rows are model-written, in the layouts of the public sets."""

import json
import os
import shutil
import sys
import threading
import tracemalloc
from base64 import b64encode
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import datasets
import numpy as np
import pytest
from PIL import Image
from transformers.image_utils import load_image
from trl import DatasetMixtureConfig
from trl.data_utils import prepare_multimodal_messages

from prefpad import PrefPadError, load_pairs
from prefpad.data import open_source
from prefpad.data.counts import RowCounts
from prefpad.data.images import ImageFile
from prefpad.data.pairs import example_from_row
from prefpad.data.records import Origin, Reading
from prefpad.trainers import mixture
from tests.data.samples import CHAT, ROW, assistant, converted, draw, understand, user, write

RED, BLUE = (255, 0, 0), (0, 0, 255)
SLOT, ASK = {"type": "image"}, {"type": "text", "text": "Q"}
QA = {"question": "Q", "chosen": "good", "rejected": "bad"}
ANSWERED = [user("<image>Q"), assistant("good")]


@pytest.fixture(autouse=True)
def pictures(in_scratch_folder):
    draw("red.png")
    draw("blue.png", "blue")


def data_url(name):
    return "data:image/png;base64," + b64encode(Path(name).read_bytes()).decode()


def examples(source):
    return list(open_source(source).examples(RowCounts()))


def colours(images):
    return [image.open().getpixel((0, 0)) for image in images or ()]


def seen(example):
    return example.prompt, example.replies, colours(example.images), colours(example.rejected_images)


@pytest.mark.parametrize(
    "spell",
    [
        str,
        Path,
        " {} ".format,
        Image.open,
        data_url,
        lambda name: data_url(name).partition(",")[2],
        lambda name: Path(name).read_bytes(),
        lambda name: Path(name).absolute().as_uri(),
        lambda name: {"bytes": Path(name).read_bytes(), "path": "gone.png"},
        lambda name: {"bytes": None, "path": name},
    ],
)
def test_an_image_is_read_in_any_form_from_a_column_or_a_part(spell):
    rows = [
        QA | {"image": spell("red.png")},
        CHAT | {"images": [spell("red.png")]},
        CHAT | {"prompt": [user([SLOT, ASK])], "images": [spell("red.png")]},
        CHAT | {"prompt": [user([SLOT | {"image": spell("red.png")}, ASK])]},
        CHAT | {"prompt": [user([{"type": "image_url", "image_url": {"url": spell("red.png")}}, ASK])]},
        CHAT | {"prompt": [user("Q") | {"images": [spell("red.png")]}]},
    ]
    for row in rows:
        example = example_from_row(row, Origin("f", 1))
        assert seen(example) == ([user("<image>Q")], ([assistant("good")], [assistant("bad")]), [RED], [])
        assert example.images[0].size == (6, 4)


def test_images_keep_their_order_and_their_turns():
    prompt = [user([ASK, SLOT | {"path": "blue.png"}]), assistant("A"), user([SLOT, ASK])]
    (example,), _ = understand(CHAT | {"prompt": prompt, "images": ["red.png"]})
    assert example.prompt == [user("Q<image>"), assistant("A"), user("<image>Q")]
    assert colours(example.images) == [BLUE, RED]


def test_a_plain_prompt_is_left_alone():
    (example,), _ = understand(ROW | {"image": "red.png"})
    assert (example.prompt, colours(example.images)) == (ROW["prompt"], [RED])


def test_a_path_is_relative_to_the_data_file_or_to_the_image_folder(monkeypatch):
    draw("set/red.png", "blue")
    draw("other/red.png", "white")
    write("set/a.csv", 'question,chosen,rejected,images\nQ,good,bad,"[""red.png""]"\n')
    assert colours(examples("set")[0].images) == [BLUE]
    monkeypatch.setenv("PREFPAD_IMAGE_FOLDER", "other")
    assert colours(examples("set")[0].images) == [(255, 255, 255)]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_rotation_is_that_of_transformers(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(np.random.default_rng(0).integers(256, size=(16, 24, 3), dtype=np.uint8)).save("a.jpg", exif=exif)
    expected = load_image("a.jpg")
    for image in (understand(QA | {"image": "a.jpg"})[0][0].images[0], ImageFile.of(Image.open("a.jpg"))):
        assert (image.size, image.open().tobytes()) == (expected.size, expected.tobytes())


def rated(*ratings):
    return {name: {"Rating": rating, "Rationale": "So."} for name, rating in zip("HEV", ratings, strict=True)}


JUDGED = [
    {"model": "a", "response": "bad", "annotations": rated("5", "1", "1")},
    {"model": "b", "response": "good", "annotations": rated("2", "5", "5")},
    {"model": "c", "response": "unrated", "annotations": rated("5", "N/A", "5")},
]
LAYOUTS = {
    "RLAIF-V": QA | {"image": {"path": "red.png"}, "ds_name": "RLAIF-V", "idx": "a-0"},
    "MMPR": QA | {"image": "red.png", "question": "<image>Q"},
    "VLFeedback": {"prompt": "Q", "img_path": "red.png", "completions": JUDGED},
    "VLFeedback on the Hub": {"prompt": "Q", "image": {"path": "red.png"}, "models": ["a", "b", "c"]}
    | {"completions": {key: [reply[key] for reply in JUDGED] for key in JUDGED[0]}},
    "mDPO": {"img_path": "red.png", "chosen": "good", "rejected": "bad"}
    | {"prompt": "A chat between a curious user and a helper, who answers questions. USER: <image>Q ASSISTANT:"},
    "LLaMA-Factory": {"conversations": [{"from": "human", "value": "<image>Q"}], "images": ["red.png"]}
    | {"chosen": {"from": "gpt", "value": "good"}, "rejected": {"from": "gpt", "value": "bad"}},
    "ms-swift": {"messages": ANSWERED, "images": ["red.png"], "rejected_response": "bad"},
    "ms-swift, whole": {"messages": ANSWERED, "images": ["red.png"], "rejected_images": ["red.png"]}
    | {"rejected_messages": [ANSWERED[0], assistant("bad")]},
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_public_layout_is_read_as_a_conversation(name, caplog):
    datasets.Dataset.from_list([LAYOUTS[name]]).to_parquet("a.parquet")
    for file in ("a.parquet", write("a.jsonl", [LAYOUTS[name]])):
        (example,) = examples(file)
        assert seen(example) == ([user("<image>Q")], ([assistant("good")], [assistant("bad")]), [RED], [])
    assert not caplog.messages


@pytest.mark.parametrize("more", [{}, {"rejected_response": None}, {"rejected_messages": ANSWERED}])
def test_one_reply_can_be_rejected_for_another_image(more, caplog):
    row = {"messages": ANSWERED, "images": ["red.png"], **more}
    (example,), counts = understand(row | {"rejected_images": ["blue.png"]}, row | {"rejected_images": ["red.png"]})
    assert seen(example) == ([user("<image>Q")], ([assistant("good")],) * 2, [RED], [BLUE])
    assert counts.skipped.counts == {"identical replies": 1}
    assert not caplog.messages


def test_labelled_and_scored_rows_keep_their_own_images():
    rows = [{"question": "Q", "answer": "A", "image": name} for name in ("red.png", "blue.png")]
    labelled = examples(write("a.jsonl", [row | {"label": True} for row in rows]))
    scored, _ = understand(*(row | {"answer": f"A{score}", "score": score} for row in rows for score in (1, 2)))
    assert [colours(example.images) for example in labelled + scored] == [[RED], [BLUE]] * 2


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("gone.png", "missing"),
        ("half.png", "broken"),
        ("half.jpg", "broken"),
        ("a.jsonl", "broken"),
        ("big.png", "enormous"),
    ],
)
def test_a_bad_image_is_skipped_and_counted_or_stops_a_strict_reading(name, fault, monkeypatch):
    monkeypatch.setattr("prefpad.data.images.MAX_IMAGE_PIXELS", 5000)
    draw("big.png", size=(100, 51))
    for half in ("half.png", "half.jpg"):
        Image.effect_noise((64, 64), 99).save(half)
        os.truncate(half, os.path.getsize(half) // 2)
    write("a.jsonl", [QA | {"image": each} for each in ("red.png", name, name)])
    assert len(list(open_source("a.jsonl").examples(counts := RowCounts()))) == 1
    assert counts.skipped.describe() == f"2 {fault} image, such as {Path(name).absolute()} (first: a.jsonl, line 2)"
    with pytest.raises(PrefPadError, match=f"a.jsonl, line 2: {fault} image.*{name}"):
        load_pairs("a.jsonl", strict=True)


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (QA | {"question": "<image>Q", "image": None}, "<image> mark with no image"),
        (QA | {"chosen": "<image>", "image": "red.png"}, "reply with an <image> mark"),
        (QA | {"image": "data:image/png;base64,A"}, "broken image"),
        (CHAT | {"prompt": [user([SLOT, ASK])]}, "missing image"),
        (QA | {"image": "red.png", "rejected_images": ["red.png", "blue.png"]}, "rejected images that do not match"),
    ],
)
def test_a_row_without_its_images_is_counted(row, reason):
    pairs, counts = understand(row)
    assert not pairs
    assert counts.skipped.describe().startswith(f"1 {reason}")


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        (QA | {"question": "<image><image>Q", "image": "red.png"}, "has 1 image, and its prompt has 2"),
        (CHAT | {"chosen": [assistant([SLOT | {"image": "red.png"}])]}, "a reply holds an image"),
        (QA | {"videos": ["a.mp4"]}, '"videos" holds video'),
        (CHAT | {"prompt": [user([{"type": "input_audio", "input_audio": {}}])]}, "input_audio"),
        (QA | {"image": 7}, '"image" is a number'),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(row, complaint):
    with pytest.raises(PrefPadError, match=f"^f, line 1: .*{complaint}"):
        understand(row)


def test_a_file_that_changes_after_reading_is_noticed():
    (image,) = understand(QA | {"image": "red.png"})[0][0].images
    assert image.unchanged()
    draw("red.png", "blue", (9, 9))
    assert not image.unchanged()
    with pytest.raises(PrefPadError, match=r"red\.png has changed"):
        image.open()
    assert colours(understand(QA | {"image": "red.png"})[0][0].images) == [BLUE]


def test_a_url_is_fetched_only_on_request(monkeypatch):
    asked = []

    class Files(SimpleHTTPRequestHandler):
        def log_request(self, *arguments):
            asked.append(self.path)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Files) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        rows = [QA | {"image": f"http://127.0.0.1:{server.server_port}/{name}"} for name in ("red.png", "gone.png")]
        try:
            with pytest.raises(PrefPadError, match=r"line 1: .*PREFPAD_FETCH_IMAGES=1"):
                understand(*rows)
            assert not asked
            monkeypatch.setenv("PREFPAD_FETCH_IMAGES", "1")
            (example,), counts = understand(*rows)
        finally:
            server.shutdown()
    assert colours(example.images) == [RED]
    assert counts.skipped.describe().startswith("1 unreachable image")


def test_only_images_need_pillow(monkeypatch):
    for name in ("PIL", "PIL.Image", "PIL.ImageOps"):
        monkeypatch.setitem(sys.modules, name, None)
    assert len(converted(write("a.jsonl", [QA | {"image": None}]))) == 1
    with pytest.raises(PrefPadError, match=r"prefpad\[vision\]"):
        understand(QA | {"image": "red.png"})


def test_examples_do_not_hold_the_files_that_they_name():
    names = [draw(f"{number}.bmp", (number, 0, 0), (200, 200)) for number in range(100)]  # 12 MB in all
    tracemalloc.start()
    pairs, _ = understand(*(QA | {"image": name} for name in names))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(pairs) == 100
    assert peak < 6_000_000


@pytest.fixture
def mixed():
    turns = [user("Hi"), assistant("Yes?"), user("Is <image> like <image>?")]
    rows = [
        CHAT,
        CHAT | {"prompt": turns, "images": ["red.png", data_url("blue.png")]},
        CHAT | {"images": ["red.png"], "rejected_images": ["blue.png"]},
    ]
    return write("a.jsonl", rows)


@pytest.mark.parametrize("streaming", [False, True])
def test_load_pairs_gives_images_as_trl_takes_them(mixed, streaming):
    pairs = load_pairs(mixed, streaming=streaming)
    row = list(pairs)[1]
    parts = prepare_multimodal_messages(row["prompt"], row["images"])[2]["content"]
    assert [part.get("text") or part["image"].getpixel((0, 0)) for part in parts] == ["Is ", RED, " like ", BLUE, "?"]
    assert list(map(seen, examples(pairs))) == list(map(seen, examples(mixed)))


@pytest.mark.parametrize("output", ["b.jsonl", "out/b.jsonl", "out/b.parquet"])
def test_convert_keeps_images(mixed, output):
    converted(mixed, "--keep-columns", "all", "-o", output)
    found = [[(seen(each), each.image_keys) for each in examples(name)] for name in (output, mixed)]
    assert found[0] == found[1]
    if output.endswith("parquet"):
        assert datasets.Dataset.from_parquet(output)[1]["images"][1].getpixel((0, 0)) == BLUE


def test_a_converted_file_moves_with_the_images_beside_it():
    draw("set/pictures/a.png", "blue")
    converted(write("set/a.jsonl", [QA | {"image": "pictures/a.png"}]), "-o", "set/b.jsonl")
    shutil.move("set", "moved")
    assert json.loads(Path("moved/b.jsonl").read_text())["images"] == ["pictures/a.png"]
    assert colours(examples("moved/b.jsonl")[0].images) == [BLUE]


def test_a_mixture_keeps_images(mixed):
    draw("set/red.png", "blue")
    entries = [{"path": mixed}, {"path": write("set/b.jsonl", [QA | {"image": "red.png"}])}]
    train, _ = mixture.converted(DatasetMixtureConfig(entries), None, 0, reading=Reading(), strict=True)
    assert list(map(seen, examples(train))) == list(map(seen, examples(mixed) + examples("set/b.jsonl")))


def test_repeats_are_told_by_the_content_of_their_images():
    shutil.copy("red.png", "copy.png")
    rows = [QA | {"image": name} for name in ("red.png", "blue.png", "copy.png")]
    sides = [("red.png", "blue.png"), ("blue.png", "red.png")]
    rows += [QA | {"rejected": "good", "image": better, "rejected_images": worse} for better, worse in sides]
    kept = converted(write("a.jsonl", rows), "--drop", "duplicates,contradictions")
    assert [Path(row["images"][0]).name for row in kept] == ["red.png", "blue.png"]


@pytest.mark.parametrize(
    ("held", "left"),
    [({"image": "red.png"}, ["blue.png", "red.png"]), ({}, ["red.png"]), ({"image": "gone.png"}, ["red.png"])],
)
def test_an_evaluation_prompt_with_an_image_excludes_only_that_image(held, left):
    rows = [QA | {"image": "red.png"}, QA | {"image": "blue.png"}, QA | {"question": "Other", "image": "red.png"}]
    kept = converted(write("a.jsonl", rows), "--exclude-prompts", write("b.jsonl", [{"question": "Q", **held}]))
    assert [Path(row["images"][0]).name for row in kept] == left
