"""A prompt with all its replies, votes, weights, and an agent's trials."""

import json
from datetime import date

import pytest
from datasets import Dataset, IterableDataset

from prefpad import PrefPadError, load_pairs
from prefpad.data import open_source
from prefpad.data.counts import RowCounts
from prefpad.data.messages import Verbatim
from prefpad.data.records import Comparison, DataKind, Origin, Reading, TextExample
from prefpad.data.storage import spooled
from tests.data.samples import INPUTS, ROW, assistant, converted, draw, examples, system, user, write

GROUPS, PAIRS = DataKind.GROUPS, DataKind.PAIRS
VOTES = INPUTS / "a_row_for_each_vote.jsonl"
SIDES = {"prompt": "Q", "response_a": "a", "response_b": "b"}


def pair(chosen, rejected, prompt="Q", **more):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected, **more}


def wins(group):
    """Each comparison as the two replies' texts, with its target."""
    return {group.replies[each.better] + group.replies[each.worse]: each.target for each in group.comparisons}


RANKINGS = {
    "scores": [{"prompt": "Q", "responses": ["b", "a", "c"], "scores": [2, 3, 1]}],
    "ranks": [{"prompt": "Q", "responses": ["b", "a", "c"], "ranks": [2, 1, 3]}],
    "objects": [{"prompt": "Q", "answers": [{"answer": text, "rank": at} for at, text in enumerate("abc")]}],
    "side by side": [{**SIDES, "response_c": "c", "score_a": 3, "score_b": 2, "score_c": 1}],
    "with an empty column": [
        {**SIDES, "response_c": "c", "response_d": None, "rank_a": 1, "rank_b": 2, "rank_c": 3, "rank_d": None}
    ],
    "a row each": [{"prompt": "Q", "response": text, "score": -at} for at, text in enumerate("abc")],
    "sampled": [{"prompt": "Q", "replies": [*"abc"], "scores": [3, 2, 1], "finish_reasons": ["stop"] * 3}],
    "pairs": [pair("a", "b"), pair("a", "c"), pair("b", "c")],
}


@pytest.mark.parametrize("rows", RANKINGS.values(), ids=RANKINGS)
def test_every_layout_of_a_ranking_is_one_group(rows):
    (group,), counts = examples(rows, GROUPS)
    assert (group.kind, group.prompt, sorted(group.replies)) == (GROUPS, "Q", ["a", "b", "c"])
    assert wins(group) == {"ab": 1, "ac": 1, "bc": 1}
    assert (counts.kind, counts.examples, counts.skipped.counts) == (GROUPS, 1, {})


def test_a_group_has_only_the_comparisons_that_the_data_lists():
    assert wins(examples([{**SIDES, "response_c": "c", "winner": "b"}], GROUPS)[0][0]) == {"ba": 1, "bc": 1}
    assert wins(examples([pair("a", "b"), pair("c", "d")], GROUPS)[0][0]) == {"ab": 1, "cd": 1}


def test_the_pairs_of_a_prompt_are_found_anywhere_but_in_a_stream():
    rows = [pair("a", "b"), pair("a", "b", "Other"), pair("b", "c"), pair("c", "d")]
    assert [len(group.replies) for group in examples(rows, GROUPS)[0]] == [4, 2]
    stream = open_source(Dataset.from_list(rows).to_iterable_dataset()).read_as(Reading(GROUPS))
    assert [len(group.replies) for group in stream.examples(RowCounts())] == [2, 2, 3]


def test_an_endless_stream_of_one_prompt_gives_groups_of_the_limit():
    def endless():
        for number in range(1 << 62):
            yield pair(f"a{number}", f"b{number}")

    source = open_source(IterableDataset.from_generator(endless)).read_as(Reading(GROUPS))
    assert len(next(source.examples(RowCounts())).replies) == 256


def test_pairs_that_only_start_alike_or_see_other_images_stay_apart():
    assert len(examples([{"chosen": f"The {word}", "rejected": "The end"} for word in "xy"], GROUPS)[0]) == 2
    red, blue = draw("r.png"), draw("b.png", "blue")
    rows = [pair("a", "b", image=red), pair("b", "c", image=blue), pair("a", "a", image=red, rejected_image=blue)]
    groups, _ = examples(rows, GROUPS)
    assert [group.replies for group in groups] == [("a", "b"), ("b", "c"), ("a", "a")]
    assert groups[2].image_keys[0] != groups[2].image_keys[1]


def test_what_cannot_be_compared_is_left_out_and_counted():
    lists = [
        (["a"], [1]),
        (["a", "b"], [1, 1]),
        (["a", "a"], [2, 1]),
        (["a", "", None, "b", "\ud800", "c", "d"], [5, 4, 3, None, 2, 1, 1]),
    ]
    rows = [{"prompt": f"Q{at}", "responses": texts, "scores": scores} for at, (texts, scores) in enumerate(lists)]
    (group,), counts = examples(rows, GROUPS)
    assert wins(group) == {"ac": 1, "ad": 1}
    assert {reason: [place.number for place in places] for reason, places in counts.skipped.places.items()} == {
        "only one reply": [1],
        "tie": [2],
        "identical replies": [3],
        **{reason: [4] for reason in ("empty reply", "missing reply", "reply without a score")},
        "broken Unicode character": [4],
    }
    assert list(map(wins, examples(rows, GROUPS, soft_labels=True)[0])) == [{"ab": 0.5}, {"ac": 1, "ad": 1, "cd": 0.5}]


@pytest.mark.parametrize("kind", [PAIRS, GROUPS])
def test_an_unfinished_reply_wins_nothing(kind):
    row = {"prompt": "Q", "replies": [*"abc"], "scores": [3, 2, 1], "finish_reasons": ["length", "stop", "tool_calls"]}
    (found,), counts = examples([row], kind)
    assert (found.replies, list(counts.skipped.counts)) == (("b", "c"), ["unfinished reply"])


@pytest.mark.parametrize(
    ("rows", "chosen", "target"),
    [
        ([{**SIDES, "winner": vote} for vote in ("a", "b", "tie", "b")], "b", 0.625),
        ([pair("a", "b"), pair("b", "a"), pair("b", "a")], "b", 2 / 3),
        ([{**SIDES, "votes_a": 1, "votes_b": 3}], "b", 0.75),
        ([{**SIDES, "votes_a": "2", "votes_b": "1", "votes_tie": "1", "winner": "a"}], "a", 0.625),
        ([pair("a", "b", votes_chosen=3, votes_rejected=1, votes_tied=0), pair("b", "a")], "a", 0.6),
        ([{**SIDES, "probability": 0.25}], "b", 0.75),
        ([pair("a", "b", prob_chosen=0.9)], "a", 0.9),
        ([pair("a", "b", score_chosen=7, score_rejected=7)], "a", 0.5),
        ([{**SIDES, "winner": "tie"}], "a", 0.5),
    ],
)
def test_votes_become_a_target(rows, chosen, target):
    (found,), _ = examples(rows, PAIRS, soft_labels=True)
    assert (found.replies[0], found.numbers["target"]) == (chosen, pytest.approx(target))
    (group,), _ = examples(rows, GROUPS, soft_labels=True)
    assert wins(group) == {"".join(found.replies): pytest.approx(target)}


def test_without_soft_labels_the_majority_wins_and_a_pair_carries_no_target():
    rows = [{**SIDES, "votes_a": 1, "votes_b": 3}, {**SIDES, "prompt": "Even", "votes_a": 2, "votes_b": 2}]
    (found,), counts = examples(rows, PAIRS)
    assert (found.replies, "target" in found.numbers, counts.skipped.counts) == (("b", "a"), False, {"tie": 1})
    assert wins(examples([pair("a", "b"), pair("b", "a"), pair("b", "a")], GROUPS)[0][0]) == {"ba": 1}


def test_columns_that_only_look_like_votes_change_nothing_unasked():
    row = pair("a", "b", votes_chosen=-2, votes_rejected=-2, probability=70)
    assert converted(write("a.jsonl", [row]), "--keep-columns", "all") == [row]


def test_weights_and_margins_reach_each_comparison():
    rows = [pair("a", "b", w=2, margin=1), pair("b", "c", w=0, margin=3), pair("a", "b", w=4, margin=2)]
    assert [found.numbers["weight"] for found in examples(rows, PAIRS, weight_column="w")[0]] == [2, 0, 4]
    assert examples(rows, PAIRS, weight_column="W")[0][0].numbers["weight"] == 2
    assert "weight" not in examples(rows, PAIRS)[0][0].numbers
    (group,), _ = examples(rows, GROUPS, weight_column="w")
    assert group.comparisons == (Comparison(0, 1, 1, 3, 1.5), Comparison(1, 2, 1, 0, 3))
    rows = [{"prompt": "Q", "response": text, "score": score, "w": score} for text, score in [("a", 5), ("b", 1)]]
    (group,), _ = examples(rows, GROUPS, weight_column="w", margin_from_scores=True)
    assert group.comparisons == (Comparison(0, 1, 1, 3, 4),)


@pytest.mark.parametrize(
    ("row", "settings", "complaint"),
    [
        ({"prompt": "Q", "responses": [*"abc"], "scores": [1, 2]}, {}, '"scores" has 2 values for 3 replies'),
        ({**SIDES, "votes_a": -1, "votes_b": 2}, {}, '"votes_a" is -1; expected 0 or more'),
        ({**SIDES, "probability": 1.5}, {}, "from 0 to 1"),
        ({**SIDES, "winner": 0.8}, {}, "probability=winner"),
        (pair("a", "b", w=float("inf")), {"weight_column": "w"}, "finite"),
        (pair("a", "b", w=float("nan")), {"weight_column": "w"}, "finite"),
        (pair("a", "b", w=1e300), {"weight_column": "w"}, "finite"),
        (pair("a", "b", w=-1), {"weight_column": "w"}, "0 or more"),
        (pair("a", "b"), {"weight_column": "w"}, '`weight_column` names "w", but the columns are'),
        (pair("a", "b"), {"margin_from_scores": True}, "has no score"),
        ({"prompt": "Q", "completion": "a", "label": True}, {}, "unpaired"),
    ],
)
def test_a_bad_number_is_refused_with_its_row(row, settings, complaint):
    with pytest.raises(PrefPadError, match=rf"a\.jsonl, line 1: .*{complaint}"):
        examples([row], GROUPS, **settings)


def test_a_margin_that_a_row_lacks_is_not_taken_for_zero():
    with pytest.raises(PrefPadError, match='line 2: "margin" is missing'):
        examples([pair("a", "b", margin=1), pair("b", "c")], GROUPS)


def test_each_way_of_reading_has_its_own_fingerprint_and_plain_pairs_keep_theirs():
    source = open_source(write("a.jsonl", [pair("a", "b", w=1)]))
    readings = [Reading(kind) for kind in (PAIRS, GROUPS, DataKind.SUPERVISED)]
    readings += [Reading(PAIRS, soft_labels=True), Reading(PAIRS, weight_column="w")]
    assert len({source.read_as(reading).fingerprint() for reading in readings}) == len(readings)
    assert source.pairs_only().fingerprint() == source.fingerprint()


def test_a_column_that_the_loss_ignores_is_named_once(caplog):
    source = open_source(write("a.jsonl", [{**ROW, "weight": 2, "margin": 1}]))
    source.read_as(Reading(PAIRS, weight_column="weight")).name_unused_columns(uses_margin=True)
    assert not caplog.messages
    for _ in range(2):
        source.name_unused_columns(uses_margin=False)
    assert [message.split('"')[1] for message in caplog.messages] == ["weight", "margin"]


@pytest.mark.parametrize("output", ["b.jsonl", "b.parquet"])
def test_merged_votes_train_as_the_rows_did(output):
    rows = VOTES.read_text().splitlines(keepends=True)
    by_annotator = write("a.jsonl", "".join(sorted(rows, key=lambda row: json.loads(row)["annotator"])))
    converted(by_annotator, "--merge-votes", "-o", output)
    merged = converted(output, "--merge-votes")
    tallies = [
        (row["chosen"][0]["content"], row["votes_chosen"], row["votes_rejected"], row["votes_tied"]) for row in merged
    ]
    assert tallies == [("A lime.", 4, 1, 0), ("Large.", 2, 2, 1), ("56.", 5, 0, 0)]
    assert [found.numbers["target"] for found in examples(output, PAIRS, soft_labels=True)[0]] == [0.8, 0.5, 1]
    assert load_pairs(output).to_list() == converted(VOTES, "--merge-votes", "--drop", "ties") == merged[::2]


def trial(task, reward, opening):
    turns = [user(opening), assistant("Which?"), user("That."), assistant(f"Done {reward}."), user("Bye.")]
    return {"task_id": task, "reward": reward, "messages": [system("Policy"), *turns]}


TRIALS = [trial(0, 1, "Hi"), trial(1, 0, "Yo"), trial(0, 0, "Hello"), trial(1, 0, "Hey"), trial(0, 0.0, "Ho")]


def test_trials_are_compared_within_their_task_from_their_first_difference():
    rests = [row["messages"][1:] for row in TRIALS]
    pairs, counts = examples(TRIALS, PAIRS)
    assert [(each.prompt, *each.replies) for each in pairs] == [
        ([system("Policy")], rests[0], rests[at]) for at in (2, 4)
    ]
    assert (counts.rows, counts.skipped.counts) == (5, {"tie": 2})
    groups, _ = examples(TRIALS, GROUPS, soft_labels=True)
    assert [list(group.replies) for group in groups] == [rests[::2], rests[1::2]]


def test_a_trial_is_labelled_by_its_reward_and_every_turn_is_in_its_reply():
    for found, _ in examples(TRIALS, DataKind.UNPAIRED), examples(TRIALS, None, columns="label=reward"):
        assert [(each.prompt, *each.replies, each.label) for each in found] == [
            (row["messages"][:2], row["messages"][2:], row["reward"] == 1) for row in TRIALS
        ]


def test_trials_with_no_known_task_column_go_by_their_opening_or_by_columns():
    rows = [{"job": row["task_id"], "reward": row["reward"], "messages": row["messages"]} for row in TRIALS]
    assert len(examples(rows, PAIRS, columns="task=job")[0]) == 2
    (found,), counts = examples([*rows, {**rows[2], "messages": trial(0, 0, "Hi")["messages"]}], PAIRS)
    assert (found.prompt, counts.skipped.counts) == ([system("Policy"), user("Hi")], {"only one reply": 4})


def test_converted_trials_read_back_as_they_were():
    rows = [*TRIALS, trial(1, 1, "Oi")]
    converted(write("trials.jsonl", rows), "-o", "b.jsonl")
    for kind in PAIRS, GROUPS:
        found = [examples(source, kind)[0] for source in ("trials.jsonl", "b.jsonl", load_pairs("trials.jsonl"))]
        shapes = [[(each.prompt, sorted(map(json.dumps, each.replies))) for each in side] for side in found]
        assert shapes[0] == shapes[1] == shapes[2] != []


def test_a_mixture_shares_out_whole_groups_with_their_votes_and_weights():
    from trl import DatasetMixtureConfig

    from prefpad.trainers import mixture

    ranked = [{"prompt": f"Q{at}", "responses": [*"abc"], "scores": [2, 1, 1], "w": 3} for at in range(4)]
    entries = [{"path": write("r.jsonl", ranked)}, {"path": write("t.jsonl", [row | {"w": 3} for row in TRIALS])}]
    reading = Reading(GROUPS, soft_labels=True, weight_column="w")
    parts = mixture.converted(
        DatasetMixtureConfig(entries, test_split_size=0.5), None, 0, reading=reading, strict=False
    )
    train, test = (list(part.read_as(reading).examples(RowCounts())) for part in parts)
    found = [sorted((each.target, each.weight) for each in group.comparisons) for group in train + test]
    assert (len(train), sorted(found)) == (3, [[(0.5, 3)], *[[(0.5, 3), (1, 3), (1, 3)]] * 5])


def test_what_waits_in_a_spool_comes_back_with_its_types():
    values = {
        "day": date(2024, 1, 2),
        "raw": b"\xff\n",
        3: (1.5, [None, True]),
        "text": "\ud83d\né",
        "cell": Verbatim("x"),
    }
    group = TextExample("Q", ("a", "b"), Origin("f", 1), row=values, comparisons=(Comparison(0, 1, 0.75),))
    with spooled([b"", group]) as spool:
        assert (spool[1], spool[1].row, spool[0]) == (group, values, b"")
        assert spool[1].comparisons[0].target == 0.75 and type(spool[1].row["cell"]) is Verbatim
