"""What a column means, where its name or its numbers do not tell."""

import json
import re

import pytest
from datasets import ClassLabel, Dataset

from prefpad import PrefPadError, load_pairs
from prefpad.data import open_source
from prefpad.data.counts import RowCounts
from tests.data.samples import CHAT, ROW, assistant, converted, read, understand, user, write


@pytest.mark.parametrize("row", [ROW, CHAT])
@pytest.mark.parametrize("name", ["x", "source", "answer", "chosen_text", "responses"])
def test_unused_words_and_messages_are_named_once_under_any_name(name, row, caplog):
    others = ["https://example.invalid/7", "QUJD" * 60, "Please see shed.png"]
    for value in ("Be brief", "短く", [user("Hi")], json.dumps([user("Hi")]), {"notes": ["Be brief"]}, *others):
        caplog.clear()
        understand({**row, name: None}, *[{**row, name: value}] * 2)
        (message,) = [message for message in caplog.messages if "spells" not in message]
        assert message.startswith(f'f, line 2: "{name}" is not used'), value


@pytest.mark.parametrize(
    "value", ["images/my shed.JPG", "a.mp4", {"bytes": b"\x89PNG"}, ["a.wav"], "https://a/b.png?c"]
)
def test_unused_media_stops_the_reading_until_the_text_alone_is_asked_for(value):
    rows = [{**CHAT, "x": None}, {**CHAT, "x": value}]
    with pytest.raises(PrefPadError, match='line 2: "x" holds media'):
        understand(*rows)
    assert len(understand(*rows, columns="images=")[0]) == 2


def test_ids_numbers_and_copies_are_not_named(caplog):
    others = {"id": "a-7", "model": "gpt-4.1", "at": "2024-01-02 03:04:05", "meta": {"votes": [3, True]}}
    understand({**ROW, **others, "text": "The sky is green."})
    understand({**CHAT, **others, "whole": CHAT["prompt"] + CHAT["rejected"]})
    assert not caplog.messages


def stored(data, how):
    if how == "stream":
        return data.to_iterable_dataset()
    if how == "parquet":
        data.to_parquet("a.parquet")
    elif how == "arrow":
        data.save_to_disk("saved")
    return {"parquet": "a.parquet", "arrow": "saved/data-00000-of-00001.arrow"}.get(how, data)


@pytest.mark.parametrize("how", ["dataset", "stream", "parquet", "arrow"])
def test_a_class_means_its_name(how):
    rows = [{"prompt": "Q", "completion": text, "label": label} for text, label in (("x", 0), ("y", 1), ("z", -1))]
    source = stored(Dataset.from_list(rows).cast_column("label", ClassLabel(names=["good", "bad"])), how)
    assert [example.label for example in open_source(source).examples(RowCounts())] == [True, False]
    assert read(source, columns="scores=label") == [{"prompt": "Q", "chosen": "x", "rejected": "y"}]


def test_a_winners_class_means_its_name_also_inside_an_object_and_is_kept_as_a_number():
    rows = [{"prompt": "Q", "response_0": "x", "response_1": "y", "vote": {"best": number}} for number in (0, 1, 2)]
    data = Dataset.from_list(rows).cast_column("vote", {"best": ClassLabel(names=["response_1", "tie", "response_0"])})
    pairs = load_pairs(data, columns="winner=vote.best", keep_columns="vote.best")
    assert [(pair["chosen"], pair["vote.best"]) for pair in pairs] == [("y", 0), ("x", 2)]


def test_a_class_whose_name_says_nothing_is_refused():
    data = Dataset.from_list([{"prompt": "Q", "completion": "x", "label": 1}])
    with pytest.raises(PrefPadError, match="is 'blue', which does not say"):
        next(open_source(data.cast_column("label", ClassLabel(names=["red", "blue"]))).examples(RowCounts()))


@pytest.mark.parametrize(("said", "chosen"), [("A>B", "x"), ("[[B>>A]]", "y"), ("a < b", "y"), ("A=B", None)])
def test_a_comparison_names_the_winner(said, chosen):
    pairs, counts = understand({"prompt": "Q", "response_A": "x", "response_B": "y", "label": said})
    assert [pair.replies[0] for pair in pairs] == [chosen] if chosen else counts.skipped.counts == {"tie": 1}


@pytest.mark.parametrize(
    ("labels", "numbers"), [("ab", (0, 1)), ("ab", (1, 2)), ("12", (0, 1)), ("12", (1, 0)), ("01", (1, 2))]
)
def test_following_the_hint_about_numbers_gives_the_right_pairs(labels, numbers):
    row = {"prompt": "Q"}
    for label, text, score in zip(labels, "xy", (5, 7), strict=True):
        row |= {f"response_{label}": text, f"score_{label}": score}
    rows = [{**row, "winner": number} for number in numbers]
    with pytest.raises(PrefPadError, match="which reply won") as caught:
        understand(*rows)
    hint = re.search(r"(\S+) if {} is the first reply and {} the second".format(*numbers), str(caught.value))
    pairs, _ = understand(*rows, columns=hint[1])
    assert [(pair.replies[0], pair.numbers["score_chosen"]) for pair in pairs] == [("x", 5), ("y", 7)]


@pytest.mark.parametrize("output", ["once.jsonl", "once.parquet"])
def test_text_that_spells_messages_is_still_text_when_converting_has_put_it_in_one_column(output):
    spelled = [json.dumps([assistant(word)]) for word in ("Hello", "Bye")]
    write("a.jsonl", [{"prompt": "Q", "responses": [text, "No."], "scores": [1, 0]} for text in spelled])
    converted("a.jsonl", "-o", output)
    assert read(output) == read(load_pairs("a.jsonl")) == read("a.jsonl")
    assert [row["chosen"] for row in read(output)] == spelled
