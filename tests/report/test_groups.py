"""`inspect` and `score` on groups, votes and conversations of several turns."""

import json
import re
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

import prefpad
from prefpad.cli import app
from tests.data.samples import INPUTS, assistant, converted, user, write
from tests.report.rows import row
from tests.tiny import reward_alone, tiny_model, tiny_tokenizer

VOTES = INPUTS / "a_row_for_each_vote.jsonl"
RANKED = [
    {"prompt": "The sky is", "responses": [" green", " blue", " a cat", " no"], "scores": [2, 3, 1, 1]},
    {"prompt": "Say", "responses": [" yes", " no", " blue"], "scores": [1, 0, 1]},
    {"prompt": "Tied", "responses": [" yes", " no"], "scores": [1, 1]},
]
THINKING = [
    user("Q1"),
    assistant("A1") | {"reasoning_content": "r1"},
    user("Q2"),
    assistant("A2") | {"reasoning_content": "r2"},
]
# Like Qwen3's, it keeps the reasoning of the last turn only.
FORGETFUL = (
    "{% for m in messages %}[{{ m.role }}]{% if loop.last and m.reasoning_content %}({{ m.reasoning_content }})"
    "{% endif %}{{ m.content }}</s>{% endfor %}{{ '[assistant]' if add_generation_prompt }}"
)


@pytest.mark.parametrize("flags", [(), ("--soft-labels",), ("--group-loss", "pairs")])
def test_votes_are_summed_up_and_the_advice_loses_no_pair(run, report, flags):
    found = report(VOTES, *flags)
    agreement = pytest.approx((12 / 20 + 4 / 20 + 1) / 3)
    assert found["votes"] == {
        "pairs": 3,
        "votes": 15,
        "unanimous": 1,
        "even": 1,
        "agreement": agreement,
        "merged": False,
    }
    assert "agree 60% of the time" in run(VOTES, *flags, "--html", "a.html")
    assert "agree 60%" in Path("a.html").read_text()
    *_, output = words = shlex.split(found["clean_command"])[2:]
    converted(*words)
    assert len(Path(output).read_text().splitlines()) == 3
    assert report(output)["votes"] == found["votes"] | {"merged": True}


def test_a_stray_contradiction_is_no_vote(report):
    found = report([row("Q", " a", " b"), row("Q", " b", " a"), row(), row(), row()])
    assert (found["votes"], "--drop duplicates,contradictions" in found["clean_command"]) == (None, True)


def test_groups_are_counted_and_shown_from_the_best_down(run, report):
    found = report(RANKED, "--group-loss", "pairs")
    assert (found["kind"], found["kept"], found["skipped"][0]["reason"]) == ("groups", 2, "tie")
    assert found["groups"] == {"replies": 7, "most_replies": 4, "comparisons": 7, "ties": 0}
    assert [(part["name"], part["spans"][0]["text"]) for part in found["example"]["parts"][:2]] == [
        ("Reply 2, wins 3 of 3", " blue"),
        ("Reply 1, wins 2 of 3", " green"),
    ]
    assert "10 comparisons, of which 3 are ties" in run(
        RANKED, "--group-loss", "pairs", "--soft-labels", "--html", "a.html"
    )


def test_what_groups_would_save_is_what_they_take(report, model, tokenizer):
    rows = [{"prompt": f"{n} sky", "responses": ["a", "b", "c", "d"], "ranks": [1, 2, 3, 4]} for n in "xyz"]
    flags = "--model", model, "--batch-size", 1, "--no-as-chat"
    pairs = report(rows, *flags)["slots"]
    groups = report(rows, *flags, "--group-loss", "plackett_luce")["slots"]
    trees = 0
    for each in rows:
        sequences = [tokenizer(f"{each['prompt']}{reply}</s>").input_ids for reply in each["responses"]]
        trees += len({tuple(ids[: end + 1]) for ids in sequences for end in range(len(ids))})
    assert pairs["as_groups"] == groups["packed"] == trees < pairs["grouped"]
    assert groups["as_pairs"] == pairs["padded"] == 3 * groups["padded"]


def test_each_turn_is_shown_in_its_own_context(run, report, model):
    flags = "--model", model, "--task", "sft", "--chat-template", FORGETFUL
    found = report([{"messages": THINKING}], *flags)
    assert [[(span["mark"], span["text"]) for span in part["spans"]] for part in found["example"]["parts"]] == [
        [("scored", "(r1)A1</s>")],
        [
            ("shared", "[user]Q1</s>[assistant]"),
            ("unscored", "A1</s>[user]Q2</s>[assistant]"),
            ("scored", "(r2)A2</s>"),
        ],
    ]
    assert found["slots"]["packed"] < found["slots"]["tokens"] <= found["slots"]["padded"]
    assert "Reply, sequence 2" in run("a.jsonl", *flags, "--html", "a.html")
    cut = report("a.jsonl", *flags, "--max-length", found["lengths"]["pair"]["max"] - 12)["example"]
    assert [span["mark"] for span in cut["chosen"]] == ["scored", "cut"]


def test_score_on_groups_has_the_records_of_their_pairs_and_says_how_often_the_best_is_first(tokenizer):
    model = tiny_model(task="reward")
    model.save_pretrained("reward")
    tokenizer.save_pretrained("reward")

    def score(*flags):
        words = ["score", write("a.jsonl", RANKED), "--model", "reward", "--no-as-chat", "--framing", "trl", *flags]
        result = CliRunner().invoke(app, words, catch_exceptions=False)
        return {record["hash"]: record for record in map(json.loads, result.stdout.splitlines())}, result.stderr

    pairs, _ = score()
    groups, summary = score("--group-loss", "pairs")
    assert len(groups) == 7
    assert groups == {key: pytest.approx(record, abs=1e-4) for key, record in pairs.items()}
    firsts = 0
    for each in RANKED[:2]:
        texts = [f"{each['prompt']}{reply}</s>" for reply in each["responses"]]
        rewards = [reward_alone(model, tokenizer(text).input_ids).item() for text in texts]
        firsts += each["scores"][rewards.index(max(rewards))] == max(each["scores"])
    assert f"A best reply comes first in {firsts / 2:.1%}" in summary


@pytest.mark.parametrize(
    ("kind", "rows", "settings", "figures"),
    [
        ("SFT", [{"messages": THINKING}, {"text": "The sky is blue"}], {}, {"eval_loss": r"loss (\S+)"}),
        (
            "Reward",
            RANKED,
            {"group_loss": "pairs"},
            {"eval_accuracy": r"accuracy (\S+)%", "eval_best_first": r"first in (\S+)%"},
        ),
        (
            "DPO",
            RANKED,
            {"group_loss": "pairs", "ld_alpha": 0.2},
            {"eval_rewards/best_first": r"first in (\S+)%"},
        ),
    ],
)
def test_score_reads_the_data_as_its_run_did_and_agrees_with_its_evaluation(kind, rows, settings, figures):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = FORGETFUL
    data = write("a.jsonl", rows)
    config = getattr(prefpad, f"PrefPad{kind}Config")("run", use_cpu=True, bf16=False, report_to="none", **settings)
    model = tiny_model(task="reward") if kind == "Reward" else tiny_model()
    given = {"train_dataset": data, "eval_dataset": data, "processing_class": tokenizer}
    if kind == "DPO":
        tiny_model(seed=1).save_pretrained("reference")
        given["ref_model"] = type(model).from_pretrained("reference")
    trainer = getattr(prefpad, f"PrefPad{kind}Trainer")(model, args=config, **given)
    logged = trainer.evaluate() | trainer.state.log_history[-1]
    trainer.save_model("run")
    words = ["score", data, "--model", "run", "--html", "a.html"]
    summary = CliRunner().invoke(app, words, catch_exceptions=False).stderr
    for key, pattern in figures.items():
        scale = 100 if "%" in pattern else 1
        assert float(re.search(pattern, summary)[1]) / scale == pytest.approx(logged[key], abs=1e-3)
