"""What supervised fine-tuning takes from each layout."""

import pytest

from prefpad import PrefPadError
from prefpad.data.records import DataKind, Reading
from tests.data.samples import CHAT, ROW, assistant, converted, draw, examples, system, user, write

TALK = [user("Q"), assistant("A"), user("More"), assistant("B")]
ANSWERED = ([user("Q")], [assistant("A")])
SHAREGPT = [{"from": who, "value": said["content"]} for who, said in zip(["human", "gpt"] * 2, TALK, strict=True)]

LAYOUTS = {
    "conversation": ({"messages": TALK}, (TALK[:1], TALK[1:])),
    "with its prompt and answer": (
        {"prompt": "Q", "messages": TALK, "answer": "42"},
        (TALK[:1], TALK[1:]),
    ),
    "with a quality score": ({"messages": TALK, "score": 4.5}, (TALK[:1], TALK[1:])),
    "with its first turn and a reward": (
        {"instruction": "Q", "response": "A", "conversations": SHAREGPT, "reward": 2.5},
        (TALK[:1], TALK[1:]),
    ),
    "with a greeting": ({"messages": [assistant("Hi"), *TALK]}, ([assistant("Hi"), user("Q")], TALK[1:])),
    "ShareGPT": ({"system": "S", "conversations": SHAREGPT}, ([system("S"), user("Q")], TALK[1:])),
    "plain completion": ({"prompt": "The sky is", "completion": " blue."}, ("The sky is", " blue.")),
    "chat completion": ({"prompt": TALK[:3], "completion": TALK[3:]}, (TALK[:3], TALK[3:])),
    "messages and a response": ({"messages": TALK[:1], "response": "A"}, ANSWERED),
    "text": ({"text": "Once upon a time.", "id": 7}, ("", "Once upon a time.")),
    "Alpaca": ({"instruction": "Q", "input": "", "output": "A"}, ANSWERED),
    "pair": (ROW, ("The sky is", " blue.")),
    "implicit pair": ({"chosen": TALK[:2], "rejected": [user("Q"), assistant("no")]}, ANSWERED),
    "pair with no rejected reply": ({**CHAT, "chosen": [assistant("A")], "rejected": None}, ANSWERED),
    "chosen alone": ({"question": "Q", "chosen": "A"}, ANSWERED),
    "label": ({"question": "Q", "completion": "A", "label": True, "rating": 1}, ANSWERED),
    "best": ({"question": "Q", "responses": ["no", "A"], "scores": [1, 2]}, ANSWERED),
    "scored row": ({"question": "Q", "completion": "A", "score": 0.3}, ANSWERED),
    "trial": ({"messages": TALK, "reward": 1.0}, (TALK[:1], TALK[1:])),
}


@pytest.mark.parametrize(("row", "expected"), LAYOUTS.values(), ids=LAYOUTS)
def test_each_layout_gives_one_reply_and_converts_to_the_same(row, expected, caplog):
    for source in [row], converted(write("b.jsonl", [row]), "--task", "sft"):
        (found,), counts = examples(source, DataKind.SUPERVISED)
        assert (found.prompt, *found.replies) == expected
        assert found.kind is counts.kind is DataKind.SUPERVISED
    assert "WARNING" not in caplog.text


def test_undesirable_and_beaten_replies_are_counted_but_are_no_fault():
    for rows, reason in [
        ([{"prompt": "Q", "completion": text, "label": text == "a"} for text in "ab"], "undesirable reply"),
        ([{"prompt": "Q", "completion": text, "score": text == "a"} for text in "ab"], "reply that another beats"),
    ]:
        (found,), counts = examples(rows, DataKind.SUPERVISED, strict=True)
        assert (found.replies, counts.skipped.counts) == (("a",), {reason: 1})


@pytest.mark.parametrize(("right", "wrong"), [(1, 0), (True, False), (5, 1)])
@pytest.mark.parametrize("listed", [True, False])
def test_replies_that_tie_are_taken_once_if_they_have_the_top_score(right, wrong, listed):
    scored = {"aba": [right] * 3, "cd": [wrong] * 2, "ef": [wrong, right]}
    rows = [{"prompt": f"Q {texts}", "responses": list(texts), "scores": own} for texts, own in scored.items()]
    if not listed:
        rows = [
            {"prompt": row["prompt"], "completion": text, "score": score}
            for row in rows
            for text, score in zip(row["responses"], row["scores"], strict=True)
        ]
    found, counts = examples(rows, DataKind.SUPERVISED)
    assert [each.replies for each in found] == [("a",), ("b",), ("f",)]
    assert counts.skipped.counts == {"repeated reply": 1, "tie": 1, "reply that another beats": 1}


@pytest.mark.parametrize(("top", "kept"), [(1, "a"), (250, "ab")])
def test_a_lone_reply_that_failed_is_not_imitated(top, kept):
    rows = [{"prompt": "Q", "completion": "a", "reward": top}, {"prompt": "R", "completion": "b", "reward": 0}]
    assert "".join(each.replies[0] for each in examples(rows, DataKind.SUPERVISED)[0]) == kept


def test_a_row_with_nothing_to_learn_is_skipped():
    silent = [user("Q"), assistant("A") | {"weight": 0}]
    rows = [{"messages": each} for each in (TALK, TALK[:1], [assistant("A")], None, silent)]
    found, counts = examples(rows, DataKind.SUPERVISED)
    assert (len(found), list(counts.skipped.counts)) == (
        1,
        ["empty reply", "missing prompt", "missing reply", "every assistant turn has a weight of 0"],
    )


@pytest.mark.parametrize("mark", [{"weight": 0}, {"weight": 0.0}, {"loss": False}, {"train": False}])
def test_a_turn_can_opt_out(mark):
    talk = [TALK[0], TALK[1] | mark, TALK[2], TALK[3] | {"weight": 1}]
    converted(write("b.jsonl", [{"messages": talk}]), "--task", "sft", "-o", "b.parquet")
    for source in "b.jsonl", "b.parquet":
        assert examples(source, DataKind.SUPERVISED)[0][0].replies == ([TALK[1] | {"weight": 0}, *TALK[2:]],)


def test_tools_and_images_of_any_turn_come_along():
    tools = [{"name": "f", "parameters": {}}]
    later = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "And?"}]}
    talk = [user("<image>Q"), assistant("A"), later, assistant("B")]
    row = {"messages": talk, "images": [draw("a.png"), draw("b.png", size=(3, 3))], "tools": tools}
    for source in [row], converted(write("b.jsonl", [row]), "--task", "sft"):
        (found,), _ = examples(source, DataKind.SUPERVISED)
        assert (found.prompt, found.replies[0][1], found.tools) == (talk[:1], user("<image>And?"), tools)
        assert [image.size for image in found.images] == [(6, 4), (3, 3)]


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ({"prompt": "Only a question"}, "found nothing to train on.*text=COLUMN"),
        ({"messages": [user("Q"), assistant("A") | {"weight": 0.5}]}, "the weight 0.5"),
        ({"messages": [*TALK[:3], assistant([{"type": "image"}])]}, "a reply holds an image"),
    ],
)
def test_what_cannot_be_trained_on_is_refused(row, complaint):
    with pytest.raises(PrefPadError, match=f"line 1: .*{complaint}"):
        examples([row], DataKind.SUPERVISED)


@pytest.mark.parametrize("column", [{"label": "math"}, {"reward": 0.3}])
def test_a_column_that_is_no_label_can_be_left_out_as_the_error_says(column):
    rows = [{"messages": TALK, **column}]
    with pytest.raises(PrefPadError, match="set `columns` to label="):
        examples(rows, DataKind.SUPERVISED)
    assert examples(rows, DataKind.SUPERVISED, columns="label=")[0][0].replies == (TALK[1:],)


def test_any_column_can_be_the_text():
    write("a.txt", "First line.\nSecond line.\n")
    found, _ = examples("a.txt", DataKind.SUPERVISED, columns="text=prompt")
    assert [(each.prompt, *each.replies) for each in found] == [("", "First line."), ("", "Second line.")]


def test_a_mixture_holds_text_and_conversations():
    from trl import DatasetMixtureConfig

    from prefpad.trainers import mixture

    rows = [LAYOUTS[name] for name in ("text", "ShareGPT", "pair", "trial")]
    entries = [{"path": write(f"{number}.jsonl", [row])} for number, (row, _) in enumerate(rows)]
    reading = Reading(DataKind.SUPERVISED)
    train, _ = mixture.converted(DatasetMixtureConfig(entries), None, 0, reading=reading, strict=True)
    found, _ = examples(train, DataKind.SUPERVISED)
    assert [(each.prompt, *each.replies) for each in found] == [expected for _, expected in rows]
