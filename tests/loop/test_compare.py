"""`prefpad compare`, and the coverage of its interval."""

import json
import random
import tracemalloc

import numpy as np
import pytest

from prefpad.report.estimates import difference
from tests.encode.samples import write_rows
from tests.loop.rows import read
from tests.tiny import text_pairs, tiny_model

MARKUP = "<script>alert(1)</script>"


def pairs(margins, each=1):
    """Records as `prefpad score` writes them, with `each` pairs to a prompt."""
    return [
        {"hash": f"{at:x}", "prompt_hash": f"p{at // each}", "margin": margin, "subset": "ab"[at % 2]}
        for at, margin in enumerate(margins)
    ]


@pytest.fixture
def files(tmp_path):
    return lambda a, b: ["compare", write_rows(tmp_path / "a.jsonl", a), write_rows(tmp_path / "b.jsonl", b)]


@pytest.fixture
def figures(prefpad, files):
    def run(a, b):
        status, output, errors = prefpad(*files(a, b), "--json")
        assert status == 0, errors
        return json.loads(output)

    return run


def test_accuracy_overall_and_by_subset(figures):
    a, b = pairs([-1, 1] * 40 + [1, 0] * 10), pairs([1, 1] * 40 + [1, 0] * 10)
    found = figures(a, b)
    assert (found["a"], found["b"], found["difference"]["value"]) == pytest.approx((0.55, 0.95, 0.4))
    assert [(part["difference"]["value"], part["verdict"]) for part in found["subsets"].values()] == [
        (0.8, "B is better"),
        (0, "no clear difference"),
    ]
    assert (found["verdict"], figures(b, a)["verdict"]) == ("B is better", "A is better")


def test_rows_are_matched_by_content_and_the_others_are_counted(figures, notices):
    a, b = pairs([-1, 1, 1] * 9), pairs([1, -1, 1] * 9 + [1, 1])
    found = figures(a, random.Random(0).sample(b[1:], 28))
    assert found.pop("unmatched") == {"a": 1, "b": 2}
    assert found.items() < figures(a[1:], b[1:27]).items()
    assert "1 pair that only A has" in notices() and "2 pairs that only B has" in notices()


def test_pairs_of_one_prompt_are_not_independent(figures):
    a, b = [-1] * 30 + [1] * 70, [1] * 100
    assert figures(pairs(a), pairs(b))["verdict"] == "B is better"
    assert figures(pairs(a, 10), pairs(b, 10))["verdict"] == "no clear difference"


@pytest.mark.parametrize(("prompts", "most"), [(15, 1), (30, 6), (200, 1), (200, 10)])
@pytest.mark.parametrize(("up", "down"), [(0.2, 0.2), (0.03, 0), (0.35, 0.1)])
def test_the_interval_covers_the_true_difference(prompts, most, up, down):
    """Half of a prompt's pairs change together. Up to `most` pairs have one prompt."""
    chance, covered, runs = np.random.default_rng(0), 0, 1000
    for _ in range(runs):
        groups = np.repeat(np.arange(prompts), chance.integers(1, most + 1, prompts))
        shared, own = (chance.choice([1, -1, 0], n, p=[up, down, 1 - up - down]) for n in (prompts, len(groups)))
        found = difference(np.where(chance.random(len(groups)) < 0.5, shared[groups], own), groups)
        covered += found.low <= up - down <= found.high
    assert covered / runs >= 0.93
    assert covered / runs <= 0.985 or prompts * (up + down) < 50  # with few changes, it errs on the safe side


def samples(*sides):
    return [
        {"prompt": f"q{at}", "replies": [*replies], "scores": [*replies.values()], "reward_model": "r"}
        for at, replies in enumerate(sides)
    ]


def test_the_win_rate_is_also_given_at_similar_length(figures, said, files):
    a, b = samples(*[{"abcd": 1, "abce": 2}] * 20), samples(*[{"much longer": 5, "also long": 6, "abcf": 1}] * 20)
    found = figures(a, b)
    assert found["win_rate"]["value"] == pytest.approx(4.5 / 6)
    assert (found["similar_length"]["win_rate"]["value"], found["reward_change"]["value"]) == (0.25, 2.5)
    assert (found["verdict"], found["similar_length"]["verdict"]) == ("B is better", "A is better")
    assert "may not be comparable" in said(*files(a, [row | {"reward_model": "other"} for row in b]))


def test_replies_stay_text_on_the_page(said, files, tmp_path):
    a, b = samples({"plain": 0}, {"fine": 3}), samples({MARKUP: 2}, {"worse": 1})
    said(*files(a, [row | {"subset": f"{MARKUP}\x1b[2J"} for row in b]), "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "<script" not in page and "\x1b" not in page and page.count("<svg") == 3
    gained, lost = page.split("Where B gained")[1].split("Where B lost")
    assert "plain" in gained and "&lt;script&gt;alert(1)" in gained and "worse" in lost


def test_two_real_score_files_are_compared_with_their_text(said, saved, tmp_path):
    rows = [row | {"topic": at % 2} for at, row in enumerate(text_pairs(24))]
    for seed, order in enumerate((rows, rows[::-1])):
        data, model = write_rows(tmp_path / f"data{seed}.jsonl", order), tiny_model(task="reward", seed=seed)
        said("score", data, "--model", saved(f"m{seed}", model), "--by", "topic", "-o", tmp_path / f"{seed}.jsonl")
    a, b = read(tmp_path / "0.jsonl"), read(tmp_path / "1.jsonl")[::-1]
    log = said("compare", tmp_path / "0.jsonl", tmp_path / "1.jsonl", "--html", tmp_path / "page.html")
    before, after = (np.mean([record["correct"] for record in side]) for side in (a, b))
    assert f"On 24 pairs, accuracy goes from {before:.1%} in A to {after:.1%} in B" in log
    gained = next(row for row, x, y in zip(rows, a, b, strict=True) if y["correct"] > x["correct"])
    assert gained["chosen"] in (tmp_path / "page.html").read_text().split("Where B lost")[0]


def test_scores_of_token_ids_serve_compare_and_convert(said, saved, tokenizer, tmp_path):
    rows = [row | {f"{name}_ids": tokenizer.encode(text) for name, text in row.items()} for row in text_pairs(8)]
    data, scores = write_rows(tmp_path / "data.jsonl", rows), tmp_path / "scores.jsonl"
    said("score", data, "--model", saved("model", tiny_model()), "-o", scores)
    assert "token_hash" in read(scores)[0]
    assert "No clear difference. On 8 pairs" in said("compare", scores, scores)
    said("convert", data, "--scores", scores, "--min-margin", 0, "-o", tmp_path / "kept.jsonl")
    assert 0 < len(read(tmp_path / "kept.jsonl")) == sum(record["correct"] for record in read(scores)) < 8


def test_records_of_an_earlier_release_are_compared_with_a_warning(said, files):
    old = [{"hash": row["hash"], "margin": row["margin"]} for row in pairs([1, -1])]
    assert "may be too narrow" in said(*files(old, old))
    assert "may be too narrow" not in said(*files(old, pairs([1, 1])))


@pytest.mark.parametrize(
    ("b", "words"),
    [
        (samples({"a": 1}), "Give two of one kind"),
        (pairs([1, 1, 1])[2:], "no pair in common"),
        (text_pairs(1), "Give a file from `prefpad score`"),
        (pairs([float("inf")]), 'b.jsonl, line 1: "margin"'),
        ([{"prompt": "a", "replies": ["b"]}], "prefpad rank --scores"),
        ([], "b.jsonl"),
    ],
)
def test_bad_input_is_explained(refused, files, b, words):
    assert words in refused(*files(pairs([1, -1]), b))


def scored(margins, chosen, reference=-100.0):
    logps = {"chosen_logp": chosen, "rejected_logp": chosen - 20}
    if reference:
        logps |= {"chosen_ref_logp": reference, "rejected_ref_logp": reference, "chosen_reward": 0.0}
    return [row | logps for row in pairs(margins)]


@pytest.mark.parametrize("reference", [-100.0, None])
def test_a_collapsed_model_gets_no_verdict_and_the_drift_is_shown(figures, said, files, reference):
    healthy, collapsed = scored([1, -1] * 50, -108.0, reference), scored([1] * 100, -202.0, reference)
    assert figures(healthy, scored([1] * 100, -120.0, reference))["verdict"] == "B is better"
    for found in (figures(healthy, collapsed), figures(collapsed, healthy)):
        assert {part["verdict"] for part in (found, *found["subsets"].values())} == {"no verdict"}
    log = " ".join(said(*files(healthy, collapsed)).split())
    assert "No verdict. B may have collapsed" in log and "-202 for a chosen reply" in log
    assert ("(-102 from the reference)" in log) == bool(reference)


def test_scores_that_measure_different_things_get_no_verdict(figures):
    assert figures(scored([-1] * 50, -108.0, None), scored([1] * 50, -108.0))["verdict"] == "no verdict"
    other = [row | {"reward_model": "other"} for row in samples(*[{"a": 5}] * 20)]
    assert figures(samples(*[{"a": 1}] * 20), other)["verdict"] == "no verdict"


def test_a_prompt_of_many_rows_is_compared_in_little_memory(figures):
    draw = np.random.default_rng(0)
    lengths, scores = draw.integers(1, 30, (2, 2000)), draw.integers(0, 9, (2, 2000))
    a, b = (
        [
            {"prompt": "q", "replies": ["x" * n for n in row], "scores": own.tolist()}
            for row, own in zip(*side, strict=True)
        ]
        for side in zip(lengths.reshape(2, -1, 20), scores.reshape(2, -1, 20), strict=True)
    )
    figures(a[:1], b[:1])  # for the imports
    tracemalloc.start()
    found = figures(a, b)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    wins = (np.sign(np.subtract.outer(scores[1], scores[0])) + 1) / 2
    similar = np.minimum.outer(*lengths[::-1]) >= 0.8 * np.maximum.outer(*lengths[::-1])
    assert found["win_rate"]["value"] == pytest.approx(wins.mean())
    assert found["similar_length"]["win_rate"]["value"] == pytest.approx(wins[similar].mean())
    assert peak < wins.nbytes / 4


def test_the_largest_gains_show_replies_that_differ(said, files, tmp_path):
    a = samples({"wrong a": 0, "wrong b": 0, "wrong c": 0}) * 2
    b = samples({"wrong d": 0, "right": 1, "wrong e": 0}) + samples({"wrong f": 0, "wrong g": 0})
    for order, heading in (((a, b), "Where B gained"), ((b, a), "Where B lost")):
        said(*files(*order), "--html", tmp_path / "page.html")
        shown = (tmp_path / "page.html").read_text().split(heading)[1].split("</section>")[0]
        assert ">right<" in shown and ">wrong a<" in shown
