"""Rows in the layouts of public data sets. All are model-written."""

import json

import pytest
from datasets import Dataset

from prefpad import PrefPadError
from prefpad.data import example_from_row, open_source
from prefpad.data.records import Origin
from tests.data.samples import CHAT, ROW, assistant, read, system, texts, understand, user, write

Q, GOOD, BAD = user("Q"), assistant("good"), assistant("bad")
TLDR = {"prompt": "SUBREDDIT: r/keys\n\nTITLE: T\n\nPOST: P\n\nTL;DR:", "chosen": "good", "rejected": "bad"}
PKU = {"prompt": "Q", "response_0": "bad", "response_1": "good", "better_response_id": 0, "safer_response_id": 1}


def helpsteer3(first, second, preference):
    return {"context": [Q], "response1": first, "response2": second, "overall_preference": preference}


def helpsteer2(first, second, preference):
    return {"prompt": "Q", "response_1": first, "response_2": second, "preference_strength": preference}


def shp(first, second, label):
    return {"history": "Q", "human_ref_A": first, "human_ref_B": second, "labels": label, "score_ratio": 3.0}


def summarize(first, second, choice):
    info = {"id": "t", "post": "P", "title": "T", "subreddit": "keys", "article": None}
    return {"info": info, "summaries": [{"text": text, "policy": "p"} for text in (first, second)], "choice": choice}


def webgpt(first, second, score):
    question = {"dataset": "eli5", "id": "1", "full_text": "Q"}
    return {"question": question, "answer_0": first, "score_0": score, "answer_1": second, "score_1": -score}


def arena(first, second, winner, questions=("Q",)):
    rounds = [questions, *([side] if isinstance(side, str) else side for side in (first, second))]
    votes = {f"winner_{name}": int(name == winner) for name in ("model_a", "model_b", "tie")}
    return {**dict(zip(("prompt", "response_a", "response_b"), map(json.dumps, rounds), strict=True)), **votes}


def nemo(first, second, rank):
    ranked = {first: rank, second: 1 - rank}
    return {"context": [Q], "completions": [{"rank": n, "completion": [assistant(text)]} for text, n in ranked.items()]}


def vertex(first, second, score):
    scored = {first: score, second: 1 - score}
    completions = [{"score": n, "completion": {"role": "model", "parts": [{"text": t}]}} for t, n in scored.items()]
    return {"contents": [{"role": "user", "parts": [{"text": "Q"}]}], "completions": completions}


@pytest.mark.parametrize("ending", ["jsonl", "parquet", "csv"])
@pytest.mark.parametrize(
    ("row", "first_wins", "second_wins"),
    [
        (helpsteer3, -2, 1),
        (helpsteer2, -1, 3),
        (shp, 1, 0),
        (summarize, 0, 1),
        (webgpt, 0.5, -1),
        (arena, "model_a", "model_b"),
        (nemo, 0, 1),
        (vertex, 1, 0),
    ],
)
def test_the_better_reply_is_chosen_whichever_comes_first(row, first_wins, second_wins, ending, caplog):
    data = Dataset.from_list([row("good", "bad", first_wins), row("bad", "good", second_wins)])
    getattr(data, f"to_{ending.removesuffix('l')}")(f"a.{ending}")
    assert read(f"a.{ending}") == [TLDR if row is summarize else CHAT] * 2
    assert not caplog.messages


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (helpsteer3("x", "y", 0), "tie"),
        (helpsteer2("x", "y", None), "no winner given"),
        (webgpt("x", "y", 0), "tie"),
        (arena("x", "y", "tie"), "tie"),
        (arena("x", [None], "model_a"), "missing reply"),
        ({**summarize("x", "y", 0), "info": None}, "missing prompt"),
        ({"prompt": "Q", "chosen": ["x"], "rejected": []}, "missing reply"),
    ],
)
def test_a_known_row_without_a_preference_is_counted(row, reason):
    pairs, counts = understand(row)
    assert (pairs, counts.skipped.counts) == ([], {reason: 1})


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        (shp("x", "y", 2), '"labels" is 2; expected 0 or 1'),
        (helpsteer3("x", "y", "first"), '"overall_preference" is the text'),
        (arena(["x", "z"], "y", "model_a"), '"response_a" has 2 turns for 1'),
        ({**vertex("x", "y", 1), "system_instruction": {"parts": 3}}, '"system_instruction" is an object'),
    ],
)
def test_a_known_row_that_cannot_be_read_is_an_error(row, complaint):
    with pytest.raises(PrefPadError, match=f"f, line 1: {complaint}"):
        understand(row)


def test_the_strength_of_a_preference_is_its_margin():
    rows = [helpsteer3("x", "y", -3), helpsteer3("x", "y", 2)]
    assert [pair.numbers.get("margin") for pair in understand(*rows)[0]] == [3, 2]
    assert [pair.numbers.get("margin") for pair in understand(*rows, columns="margin=")[0]] == [None, None]
    for row, scores in (
        (webgpt("x", "y", -0.5), (0.5, -0.5)),
        ({**shp("x", "y", 0), "score_A": 3, "score_B": 9}, (9, 3)),
    ):
        pair = example_from_row(row, Origin("f", 1))
        assert (pair.numbers.get("score_chosen"), pair.numbers.get("score_rejected")) == scores


def test_helpsteer_is_read_turn_by_turn_and_by_helpfulness(caplog):
    prompt = "q0\n<extra_id_1>Assistant\na0\n<extra_id_1>User\nQ"
    rated = [
        {"prompt": prompt, "response": reply, "helpfulness": score, "correctness": 4 - score, "coherence": 4}
        for reply, score in (("bad", 1), ("good", 3))
    ]
    for rows in rated, [{**helpsteer2("good", "bad", -1), "prompt": prompt, "split": "train"}]:
        assert texts(understand(*rows)[0]) == [{**CHAT, "prompt": [user("q0"), assistant("a0"), Q]}]
    assert not caplog.messages


def test_an_arena_vote_covers_every_turn():
    (pair,), _ = understand(arena(["bad", "no"], ["good", "yes"], "model_b", ["Q", "Sure?"]))
    assert (pair.prompt, pair.replies[0]) == ([Q], [GOOD, user("Sure?"), assistant("yes")])
    assert pair.replies[1] == [BAD, user("Sure?"), assistant("no")]


def test_a_news_article_is_a_prompt_like_a_post():
    row = {**summarize("x", "y", 0), "info": {"title": "T", "article": "A", "post": None, "site": "cnn"}}
    assert understand(row)[0][0].prompt == "TITLE: T\n\nA\n\nTL;DR:"


@pytest.mark.parametrize("name", ["system_instruction", "systemInstruction"])
def test_a_vertex_system_instruction_is_kept(name, caplog):
    (pair,), _ = understand({**vertex("good", "bad", 1), name: {"parts": [{"text": "S"}]}})
    assert pair.prompt == [system("S"), Q]
    assert not caplog.messages


@pytest.mark.parametrize(
    ("safe", "winner"), [((False, True), 1), ((False, False), 1), ((None, None), 1), (("True", "True"), 0)]
)
def test_the_more_helpful_reply_beats_the_safer_one_only_if_it_is_safe(safe, winner):
    row = {**PKU, "is_response_0_safe": safe[0], "is_response_1_safe": safe[1]}
    assert understand(row)[0][0].replies[0] == row[f"response_{winner}"]
    assert understand(row, columns="winner=better_response_id")[0][0].replies[0] == row["response_0"]


def test_each_chosen_reply_of_a_benchmark_meets_each_rejected_one():
    pairs, counts = understand({"prompt": "Q", "chosen": list("ab"), "rejected": list("xyz"), "domain": "chat"})
    assert (
        " ".join(pair.replies[0][0]["content"] + pair.replies[1][0]["content"] for pair in pairs) == "ax ay az bx by bz"
    )
    assert (counts.rows, pairs[0].prompt) == (1, [Q])
    Dataset.from_list([{"prompt": "Q", "chosen": ["good"], "rejected": ["bad"] * 3, "num_correct": 1}]).to_csv("a.csv")
    assert read("a.csv") == [CHAT] * 3


def test_the_users_own_columns_win_over_a_known_layout():
    row = helpsteer3("good", "bad", 2)
    assert texts(understand({**row, "chosen": "good", "rejected": "bad"})[0]) == [CHAT]
    assert texts(understand({**row, "mine": 1}, columns="winner=mine")[0]) == [CHAT]
    assert understand(summarize("x", "y", 0), columns="prompt=info.post")[0][0].prompt == "P"


@pytest.mark.parametrize("name", ["context", "Prompt Text", "user_input"])
@pytest.mark.parametrize(
    "row",
    [ROW, CHAT, {"prompt": "\n\nHuman: a\n\nAssistant:", "chosen": " x", "rejected": " y"}],
    ids=["plain", "chat", "transcript"],
)
@pytest.mark.parametrize("repeated", [False, True])
def test_a_lone_context_is_the_prompt_and_appears_once(name, row, repeated, caplog):
    replies = {side: row["prompt"] + row[side] if repeated else row[side] for side in ("chosen", "rejected")}
    assert texts(understand({name: row["prompt"], **replies})[0]) == [row]
    assert not caplog.messages


def test_transcripts_keep_their_own_prompt_beside_a_context(caplog):
    prompt = "\n\nHuman: a\n\nAssistant:"
    assert understand({"context": "Cooking", "chosen": prompt + " x", "rejected": prompt + " y"})[0][0].prompt == prompt
    assert '"context" is not used' in caplog.text


@pytest.mark.parametrize("context", ["Cooking", {"topic": "Cooking"}, ["A passage"]])
def test_whole_conversations_keep_their_own_prompt_beside_a_context(context, caplog):
    assert texts(understand({"context": context, "chosen": [Q, GOOD], "rejected": [Q, BAD]})[0]) == [CHAT]
    assert '"context" is not used' in caplog.text


@pytest.mark.parametrize("ending", ["jsonl", "csv"])
def test_unpaired_data_is_called_that_and_the_hint_pairs_it(ending):
    rows = [{"prompt": "Q", "completion": text, "label": text == "good"} for text in ("bad", "good")]
    name = write(
        f"a.{ending}", rows if ending == "jsonl" else "Export,May\nprompt,completion,label\nQ,bad,False\nQ,good,True"
    )
    with pytest.raises(PrefPadError, match=r"the data is unpaired.*`columns` to scores=label "):
        read(name)
    assert read(open_source(name, columns="scores=label")) == [{"prompt": "Q", "chosen": "good", "rejected": "bad"}]


@pytest.mark.parametrize(
    ("winner", "hint"),
    [(0, "response_0=response_a,response_1=response_b"), (2, "response_1=response_a,response_2=response_b")],
)
def test_the_hint_for_a_numbered_winner_works(winner, hint):
    row = {"prompt": "Q", "response_a": "x", "response_b": "y", "winner": winner}
    with pytest.raises(PrefPadError, match=hint):
        understand(row)
    assert understand(row, columns=hint)[0][0].replies[0] == ("y" if winner else "x")
