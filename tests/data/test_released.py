"""A file that a release read is read the same way.

The files in `released/` are model-written. `released.jsonl` holds what `prefpad convert` printed for each at the
commits that it names; where they differ, the later one's rows. Never make it anew from the present code.
"""

import json
import re
from pathlib import Path

import pytest

from tests.data.samples import assistant, converted, draw, user

FILES = Path(__file__).with_name("released")
STORED = {
    entry["file"]: entry["rows"] for entry in map(json.loads, FILES.with_suffix(".jsonl").read_text().splitlines())
}


# A release lost or misread part of each of these. The tests below hold the right readings.
MISREAD = {
    "classlabel_kto.parquet",
    "error_cells.xlsx",
    "mdpo_img_path.json",
    "pku.jsonl",
    "step_dpo.jsonl",
    "typed_cells.xlsx",
    "swift_rejected_string_or_list.jsonl",
    "ultrainteract_pair.jsonl",
}


# What a release did unasked, and has to be asked for now.
COLUMNS = {
    "media_image_path.jsonl": "images=",
    "media_image_url.jsonl": "images=",
    "media_video.jsonl": "videos=",
}


def flags(name):
    """Files in another encoding than UTF-8 are named after it."""
    if encoding := re.match(r"cp1252|utf-(16|32)(-[bl]e)?", name):
        return ["--encoding", encoding[0]]
    return ["--columns", COLUMNS[name]] if name in COLUMNS else []


@pytest.mark.parametrize("name", sorted(STORED.keys() - MISREAD))
def test_a_file_gives_the_rows_that_a_release_gave(name):
    assert converted(FILES / name, *flags(name)) == STORED[name]


@pytest.mark.parametrize("name", sorted(path.name for path in FILES.glob("[!.]*")))
def test_converted_rows_are_read_as_they_are(name):
    if name == "mdpo_img_path.json":
        draw("images/shed.jpg")
    converted(FILES / name, *flags(name), "-o", "once.jsonl")
    converted("once.jsonl", "-o", "twice.jsonl")
    assert Path("twice.jsonl").read_text() == Path("once.jsonl").read_text()


def test_mdpos_text_can_be_read_as_a_release_read_it():
    name = "mdpo_img_path.json"
    assert converted(FILES / name, "--columns", "prompt=prompt,images=") == STORED[name]


def test_the_safe_reply_wins_unless_the_helpful_one_is_asked_for():
    assert converted(FILES / "pku.jsonl")[0]["chosen"] == "Ask them for the key."
    assert converted(FILES / "pku.jsonl", "--columns", "winner=better_response_id") == STORED["pku.jsonl"]


def test_typed_cells_are_read_as_the_sheet_shows_them():
    rows = converted(FILES / "typed_cells.xlsx")
    assert [(row["chosen"], row["rejected"]) for row in rows[:2]] == [
        ("2024-01-02", "2024-01-02 3:04:05"),
        ("TRUE", "FALSE"),
    ]
    assert rows[2:] == [row for row in STORED["typed_cells.xlsx"][3:] if row["prompt"]]


def test_a_class_called_good_is_desirable():
    assert [row["label"] for row in converted(FILES / "classlabel_kto.parquet")] == [True, False, True, False]


def test_rows_with_error_cells_are_left_out():
    assert converted(FILES / "error_cells.xlsx") == STORED["error_cells.xlsx"][:1]


def test_earlier_steps_are_in_the_prompt_once():
    converted(FILES / "step_dpo.jsonl", "--keep-columns", "all", "-o", "once.jsonl")
    steps = "\nStep 1: The crates hold 4 * 6 = 24 melons.\nStep 2:"
    assert converted("once.jsonl")[0]["prompt"] == STORED["step_dpo.jsonl"][0]["prompt"] + steps


def test_a_trajectory_is_the_prompt():
    turns = [user("How many minutes are in three hours?"), assistant("300."), user("No. Check the length of an hour.")]
    assert converted(FILES / "ultrainteract_pair.jsonl")[1]["prompt"] == turns


def test_a_rejected_text_stands_against_the_whole_answer_as_a_rejected_list_does():
    name = "swift_rejected_string_or_list.jsonl"
    assert converted(FILES / name) == [STORED[name][1]] * 2


@pytest.mark.parametrize(
    ("name", "chosen", "skipped"),
    [
        ("autoj_pairwise.jsonl", ["45.", "Six."], "1 tie"),
        ("judgebench.jsonl", [[assistant("Six.")], [assistant("45.")]], "none"),
        (
            "mt_bench_judgments.jsonl",
            [
                [assistant("45."), user("And a third?"), assistant("30.")],
                [assistant("Six."), user("And a pentagon?"), assistant("Five.")],
            ],
            "1 tie",
        ),
    ],
)
def test_a_judges_verdicts_are_read(name, chosen, skipped, caplog):
    assert [row["chosen"] for row in converted(FILES / name)] == chosen
    assert f"skipped {skipped}" in caplog.text
