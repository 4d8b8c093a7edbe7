import copy
import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from prefpad import PrefPadError
from prefpad.data import example_from_row, transcript_turns
from prefpad.data.records import Origin
from tests.data.samples import CHAT, ROW, assistant, system, texts, understand, user

Q, GOOD, BAD = user("Q"), assistant("good"), assistant("bad")
REPLIES = {"chosen": "good", "rejected": "bad"}
WHOLE = {"chosen": [Q, GOOD], "rejected": [Q, BAD]}
EARLIER = [user("q0"), assistant("a0")]

CHAT_LAYOUTS = {
    "explicit": (CHAT, [Q]),
    "implicit": (WHOLE, [Q]),
    "ultrafeedback": ({"prompt": "Q", "prompt_id": "7", "messages": [Q, GOOD], **WHOLE}, [Q]),
    "prompt list repeated": ({"prompt": [Q], **WHOLE}, [Q]),
    "last turn repeated": ({"prompt": [system("S"), *EARLIER, Q], **WHOLE}, [system("S"), *EARLIER, Q]),
    "system beside whole chats": ({"system": "S", **WHOLE}, [system("S"), Q]),
    "history beside whole chats": ({"history": [["q0", "a0"]], **WHOLE}, [*EARLIER, Q]),
    "more turns than the prompt": ({"prompt": "q0", **{k: EARLIER + v for k, v in WHOLE.items()}}, [*EARLIER, Q]),
    "text prompt": ({**CHAT, "prompt": "Q"}, [Q]),
    "text replies": ({"prompt": [Q], **REPLIES}, [Q]),
    "orca": ({"system": "S", "history": [["q0", "a0"]], "question": "Q", **REPLIES}, [system("S"), *EARLIER, Q]),
    "orca without system": ({"system": "", "history": [], "question": "Q", **REPLIES}, [Q]),
    "prompt with system": ({"system": "S", "prompt": "Q", **REPLIES}, [system("S"), Q]),
    "alpaca": ({"instruction": "Q", "input": "x", "output": "other", **REPLIES}, [user("Q\n\nx")]),
    "alpaca without input": ({"instruction": "Q", "input": "", **REPLIES}, [Q]),
    "input alone": ({"input": "Q", **REPLIES}, [Q]),
    "sharegpt": (
        {
            "conversations": [{"from": "system", "value": "S"}, {"from": "human", "value": "Q"}],
            "chosen": {"from": "gpt", "value": "good"},
            "rejected": {"from": "gpt", "value": "bad"},
        },
        [system("S"), Q],
    ),
    "openai": ({"input": {"messages": [Q]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]}, [Q]),
    "rejected_response": ({"messages": [*EARLIER, Q, GOOD], "rejected_response": "bad"}, [*EARLIER, Q]),
    "messages with the answer": ({"messages": [Q, GOOD], **REPLIES}, [Q]),
    "rejected_messages": ({"messages": [Q, GOOD], "rejected_messages": [Q, BAD]}, [Q]),
    "query and response": ({"query": "Q", "response": "good", "rejected_response": "bad"}, [Q]),
    "arena": ({"conversation_a": [Q, BAD], "conversation_b": [Q, GOOD], "winner": "model_b"}, [Q]),
    "json in cells": ({key: json.dumps(value) for key, value in CHAT.items()}, [Q]),
    "python in cells": ({key: repr(value) for key, value in CHAT.items()}, [Q]),
    "text parts": ({**CHAT, "prompt": [user([{"type": "text", "text": "Q"}])]}, [Q]),
    "null keys": ({**CHAT, "prompt": [{**Q, "name": None, "tool_calls": []}]}, [Q]),
    "role with a stray mark": ({**CHAT, "prompt": [{"role": " Human:", "content": "Q"}]}, [Q]),
    "null system turn": ({**CHAT, "prompt": [system(None), Q]}, [Q]),
    "prompt with the answer": ({**CHAT, "prompt": [Q, BAD]}, [Q]),
    "system inside the sides": ({k: {"system": "S", "messages": v} for k, v in WHOLE.items()}, [system("S"), Q]),
    "odd case": ({" Question ": "Q", "CHOSEN": "good", "Rejected Response": "bad"}, [Q]),
}


@pytest.mark.parametrize(("row", "prompt"), CHAT_LAYOUTS.values(), ids=CHAT_LAYOUTS)
def test_chat_layouts_give_the_prompt_once_and_leave_the_row_alone(row, prompt, caplog):
    before = copy.deepcopy(row)
    assert texts(understand(row)[0]) == texts([example_from_row(row, Origin("f", 1))]) == [{**CHAT, "prompt": prompt}]
    assert row == before
    assert not caplog.messages


@pytest.mark.parametrize("reply", [" blue. ", '{"role": "user", "age": 4}', '[{"a": 1}]', "[1, 2]", "null"])
def test_plain_text_is_untouched(reply):
    row = {**ROW, "chosen": reply}
    assert texts(understand(row)[0]) == [row]


@pytest.mark.parametrize(
    ("prompt", "chosen", "rejected"),
    [
        ("The sky is", " blue.", " green."),
        ("", "Paris ", "London"),
        ("Ye", "s", "s, it is"),
        ("\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant:", " It is red", " It is blue"),
        ("\n\nHuman: a\n\nAssistant:", " b\n\nHuman: c\n\nAssistant: d", " e"),
    ],
)
def test_an_implicit_prompt_is_split_off(prompt, chosen, rejected):
    pairs, _ = understand({"chosen": prompt + chosen, "rejected": prompt + rejected})
    assert texts(pairs) == [{"prompt": prompt, "chosen": chosen, "rejected": rejected}]


@settings(derandomize=True, deadline=None, database=None)
@given(*[st.text("ab \n", max_size=6)] * 3)
def test_splitting_loses_no_text(shared, first, second):
    pair = example_from_row({"chosen": shared + first, "rejected": shared + second}, Origin("f", 1))
    assert (pair.prompt + pair.replies[0], pair.prompt + pair.replies[1]) == (shared + first, shared + second)


def test_a_reply_may_hold_several_turns():
    longer = [GOOD, user("more"), assistant("yes")]
    pairs, _ = understand({"chosen": [Q, *longer], "rejected": [Q, GOOD]})
    assert texts(pairs) == [{"prompt": [Q], "chosen": longer, "rejected": [GOOD]}]


def test_text_rows_and_chat_rows_are_each_read_their_own_way():
    assert texts(understand(ROW, CHAT, ROW)[0]) == [ROW, CHAT, ROW]


def test_transcripts_become_alternating_turns():
    prompt = "\n\nHuman: a\n\nHuman: b\n\nAssistant: c\n\nHuman: d\n\nAssistant:"
    assert transcript_turns(prompt) == [user("a\n\nb"), assistant("c"), user("d")]
    assert transcript_turns("Human: a\n\nAssistant: it is") is None
    assert transcript_turns("What is a human?") is None


def test_sharegpt_function_calls_become_tool_calls():
    call = {"name": "f", "arguments": {"x": 1}}
    row = {**CHAT, "chosen": {"from": "function_call", "value": json.dumps(call)}, "tools": '[{"name": "f"}]'}
    (pair,), _ = understand(row)
    assert pair.replies[0] == [{**assistant(""), "tool_calls": [{"type": "function", "function": call}]}]
    assert pair.tools == [{"name": "f"}]


def test_openai_tools_are_kept():
    row = {"input": {"messages": [Q], "tools": [{"name": "f"}]}, "preferred_output": [GOOD], "rejected": [BAD]}
    assert understand(row)[0][0].tools == [{"name": "f"}]


@pytest.mark.parametrize(
    "scores",
    [
        {"score_chosen": 8.5, "score_rejected": 2},
        {"chosen-rating": "8,5", "rejected-rating": " 2 "},
        {"metadata": {"score_chosen": 8.5, "score_rejected": 2}},
    ],
)
def test_scores_are_kept(scores):
    (pair,), _ = understand({**ROW, **scores})
    assert (pair.numbers.get("score_chosen"), pair.numbers.get("score_rejected")) == (8.5, 2)


@pytest.mark.parametrize(
    ("first", "second", "winner"),
    [("a", "b", "B"), ("a", "b", "Model B"), ("a", "b", "response_b"), ("0", "1", 1), ("1", "2", "2.0")],
)
def test_a_winner_column_picks_the_chosen_reply(first, second, winner):
    row = {"prompt": "Q", f"response_{first}": "bad", f"response_{second}": "good", "winner": winner}
    assert texts(understand(row)[0]) == [{"prompt": "Q", **REPLIES}]


@pytest.mark.parametrize(
    "rows",
    [
        [{"responses": ["x", "y", "z"], "scores": [1, 3, 1]}],
        [{"responses": '["x", "y", "z"]', "ranks": "[1, 0, 1]"}],
        [{"completions": [{"response": r, "overall_score": s} for r, s in zip("xyz", (1, 3, 1), strict=True)]}],
        [{"answers": [{"answer": r, "rank": s} for r, s in zip("xyz", (2, 1, 2), strict=True)]}],
        [{"response_a": "x", "response_b": "y", "response_c": "z", "score_a": 1, "score_b": 3, "score_c": 1}],
        [{"response": r, "score": s} for r, s in zip("xyz", (1, 3, 1), strict=True)],
    ],
)
def test_scored_replies_expand_to_pairs_without_ties(rows):
    pairs, counts = understand(*({"prompt": prompt, **row} for prompt in "PQ" for row in rows))
    assert [pair.prompt + pair.replies[0] + pair.replies[1] for pair in pairs] == ["Pyx", "Pyz", "Qyx", "Qyz"]
    assert (counts.rows, counts.examples, counts.skipped.counts) == (2 * len(rows), 4, {"tie": 2})


def test_expanded_pairs_carry_scores_but_not_ranks():
    row = {"prompt": "Q", "responses": ["x", "y"]}
    (scored,), _ = understand({**row, "scores": [0, 3]})
    (ranked,), _ = understand({**row, "ranks": [2, 1]})
    assert (
        scored.numbers.get("score_chosen"),
        scored.numbers.get("score_rejected"),
        ranked.numbers.get("score_chosen"),
    ) == (3, 0, None)


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({**ROW, "chosen": None}, "missing reply"),
        ({**ROW, "chosen": float("nan")}, "missing reply"),
        ({**ROW, "rejected": " \n"}, "empty reply"),
        ({**CHAT, "rejected": [assistant(None)]}, "empty reply"),
        ({**WHOLE, "rejected": [Q]}, "empty reply"),
        ({**WHOLE, "rejected": []}, "empty reply"),
        ({**ROW, "rejected": ROW["chosen"]}, "identical replies"),
        ({**WHOLE, "rejected": [Q, GOOD]}, "identical replies"),
        ({**ROW, "prompt": None}, "missing prompt"),
        ({"system": "S", "question": "", **REPLIES}, "missing prompt"),
        ({"chosen": [GOOD], "rejected": [BAD]}, "missing prompt"),
        ({**WHOLE, "rejected": [user("other"), BAD]}, "replies to different prompts"),
        (
            {"chosen": "Human: a\n\nAssistant: x", "rejected": "Human: b\n\nAssistant: y"},
            "replies to different prompts",
        ),
        ({**CHAT, "prompt": EARLIER}, "prompt that ends with an answer of its own"),
        ({**CHAT, "prompt": [user(None)]}, "empty user turn"),
        ({**CHAT, "prompt": [Q, assistant(None), Q]}, "empty assistant turn in the prompt"),
        ({**ROW, "chosen": "half \ud83d"}, "broken Unicode character"),
        ({"prompt": "prompt", "chosen": "chosen", "rejected": "rejected"}, "repeated header"),
        ({"prompt": "Q", "response_a": "x", "response_b": "y", "winner": "tie (bothbad)"}, "tie"),
        ({"prompt": "Q", "response_a": "x", "response_b": "y", "winner": ""}, "no winner given"),
        ({"prompt": "Q", "responses": ["x"], "scores": [1]}, "only one reply"),
        ({"prompt": "Q", "responses": ["x", "y"], "scores": [1, "N/A"]}, "reply without a score"),
    ],
)
def test_a_row_without_a_preference_is_counted_by_reason(row, reason):
    pairs, counts = understand(row)
    assert (pairs, counts.rows, counts.skipped.places) == ([], 1, {reason: [Origin("f", 1)]})


def test_a_key_missing_from_the_first_row_does_not_decide_the_layout():
    pairs, counts = understand(REPLIES, {"prompt": "Q", "chosen": "x"}, ROW)
    assert texts(pairs) == [ROW]
    assert counts.describe_reading("f") == (
        "f: 1 pair from 3 rows (prompt -> chosen / rejected); "
        "skipped 1 missing prompt (f, line 1); 1 missing reply (f, line 2)."
    )


def test_a_column_that_first_appears_late_is_used():
    pairs, _ = understand(*[CHAT] * 150, {**CHAT, "system": "S"})
    assert pairs[-1].prompt == [system("S"), Q]


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ({**ROW, "rejected": 4}, '"rejected" is a number; expected text or a list of messages'),
        ({**CHAT, "chosen": [{"content": "x"}]}, 'message 1 of "chosen" has no "role"'),
        ({**CHAT, "chosen": [{"from": "bob", "value": "x"}]}, "is from 'bob'"),
        ({**CHAT, "prompt": [{"role": "usr", "content": "Q"}]}, "is from 'usr'"),
        ({**CHAT, "prompt": [{**Q, "video": "a.mp4"}]}, 'has "video"'),
        ({**CHAT, "prompt": {"messages": [Q], "images": ["a.png"]}}, 'has "images"'),
        ({**CHAT, "chosen": ["x"]}, "expected an object"),
        ({**CHAT, "chosen": '[{"role": "assistant", "content": "cut'}, "not valid JSON"),
        ({**CHAT, "prompt": [user([{"type": "video"}])]}, "not text .video."),
        ({**ROW, "audios": ["a.wav"]}, '"audios" holds audio'),
        ({**ROW, "score_chosen": "1,234"}, "expected a number such as 1234.5"),
        ({**ROW, "margin": float("inf")}, "finite"),
        ({"text": "x", "good": "y"}, 'The columns are "text", "good"'),
        ({"chosen_ids": [1], "rejected_ids": [2]}, "token ids"),
        ({"prompt": "Q", "response_a": "x", "response_b": "y"}, "which reply won"),
        ({"prompt": "Q", "response_a": "x", "response_b": "y", "winner": 1}, "response_0=response_a"),
        ({"prompt": "Q", "response_1": "x", "response_2": "y", "winner": -1}, "which reply won"),
        ({"prompt": "Q", "responses": ["x", "y"]}, "scores=COLUMN"),
        ({"prompt": "Q", "responses": ["x", "y"], "scores": [1]}, "1 values for 2 replies"),
        ({"prompt": "Q", "responses": ["x"] * 257, "scores": [1] * 257}, "limit of 256 replies"),
    ],
)
def test_an_unreadable_row_is_an_error_that_names_it(row, complaint):
    with pytest.raises(PrefPadError, match=f"^f, line 1: .*{complaint}"):
        understand(row)


@pytest.mark.parametrize(
    "columns",
    ["prompt=Frage, chosen=a.best,rejected=chosen", {"prompt": "frage", "chosen": "a.best", "rejected": "chosen"}],
)
def test_columns_give_roles_to_any_names(columns):
    pairs, _ = understand({"Frage": "Q", "a": {"best": "good"}, "chosen": "bad"}, columns=columns)
    assert texts(pairs) == [{"prompt": "Q", **REPLIES}]


def test_an_empty_column_turns_a_role_off_quietly(caplog):
    assert texts(understand({**ROW, "system": "S"}, columns="system=")[0]) == [ROW]
    assert not caplog.messages


@pytest.mark.parametrize(
    ("columns", "complaint"),
    [("prompt", "role=column"), ("good=chosen", 'unknown role "good"'), ("prompt=q", 'names "q"'), (["a"], "a dict")],
)
def test_wrong_columns_are_refused(columns, complaint):
    with pytest.raises(PrefPadError, match=complaint):
        understand(ROW, columns=columns)


@pytest.mark.parametrize(
    ("row", "warning"),
    [
        ({**ROW, "context": {"source": "the web"}}, '"context" is not used'),
        ({"prompt": "Another question", **WHOLE}, '"prompt" is not used'),
        ({"comment": "A close call", "chosen": "It is red", "rejected": "It is blue"}, '"comment" is not used'),
        ({**ROW, "prompt": ""}, "the prompt is empty"),
    ],
)
def test_a_doubtful_prompt_is_reported_once(row, warning, caplog):
    understand(row, row)
    assert warning in caplog.messages[0]
    assert len(caplog.messages) == len(set(caplog.messages))


def test_a_row_for_a_collator_may_have_empty_or_identical_replies():
    for row in ({**ROW, "chosen": ""}, {**CHAT, "chosen": [BAD]}):
        assert texts([example_from_row(row, Origin("batch", 0, "row"))]) == [row]


@pytest.mark.parametrize(
    "row", [{**ROW, "chosen": None}, {"text": "x"}, {"prompt": "Q", "responses": list("xyz"), "scores": [1, 2, 3]}]
)
def test_a_row_for_a_collator_must_be_one_pair(row):
    with pytest.raises(PrefPadError, match=r"^batch, row 3: "):
        example_from_row(row, Origin("batch", 3, "row"))


KEYS = "prompt chosen rejected system history input messages responses scores winner response_a response_b tools"
IGNORED = ("responses", "scores", "winner", "response_a", "response_b")  # beside a chosen and a rejected reply
TEXTS = ("prompt", "system", "input")
VALUES = st.recursive(
    st.sampled_from([None, True, 1, 0.5, "", "a", "b", "user", "[1]", Q, GOOD, BAD]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["role", "content", "messages"]), inner)
    ),
    max_leaves=4,
)


def is_read(row):
    """Whether the row gives a pair. If not, it must be counted, or refused by its line."""
    try:
        pairs, counts = understand(row)
    except PrefPadError as error:
        assert str(error).startswith("f, line 1: ")
        return False
    assert len(pairs) + counts.skipped.counts.total() >= 1
    assert all(type(pair.prompt) is type(pair.replies[0]) is type(pair.replies[1]) for pair in pairs)
    return bool(pairs)


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.sampled_from([{}, ROW, CHAT, WHOLE]), st.dictionaries(st.sampled_from(KEYS.split()), VALUES, max_size=3))
@example(ROW, {"system": "a", "winner": True})
@example(CHAT, {"input": "b", "history": None})
@example(WHOLE, {"prompt": "a", "scores": [1]})
def test_any_row_is_kept_skipped_or_refused_by_line(base, changes):
    harmless = all(
        key in IGNORED or (key in TEXTS and changes[key] in ("a", "b")) or (key not in base and changes[key] is None)
        for key in changes
    )
    assert is_read({**base, **changes}) or not (base and harmless)
