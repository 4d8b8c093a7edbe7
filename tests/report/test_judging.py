"""What `prefpad score` sums up, against rewards that plain transformers gives each sequence alone."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from peft import get_peft_model
from transformers import AutoModelForCausalLM

from prefpad.report import estimates
from tests.encode.samples import write_rows
from tests.report.rows import row
from tests.tiny import WORDS, reward_alone, text_pairs, tiny_model, tiny_tokenizer, unpaired_rows
from tests.trainers.twins import build, lora

ROWS = [{**pair, "meta": {"topic": "ab"[at % 2]} if at else {}} for at, pair in enumerate(text_pairs(21))]


@pytest.fixture
def score(prefpad, saved, tmp_path):
    def run(rows, *flags, model=None):
        write_rows(tmp_path / "a.jsonl", rows)
        model = model or saved("reward", tiny_model(task="reward"))
        status, out, err = prefpad("score", "a.jsonl", "--model", model, "-o", "s.jsonl", *flags)
        assert status == 0, err
        return out, [json.loads(line) for line in Path("s.jsonl").read_text().splitlines()]

    return run


def cells(out, name):
    return re.split(r"\s{2,}", re.search(rf"^  {re.escape(name)}\s\s+(.*)", out, re.MULTILINE)[1])


def test_each_subset_and_each_length_has_its_accuracy_and_margin(score, tokenizer):
    out, found = score(ROWS, "--by", "meta.topic")
    model, ids = tiny_model(task="reward"), lambda text: tokenizer(text).input_ids
    sides = [[ids(pair[side] + "</s>") for side in ("chosen", "rejected")] for pair in ROWS]
    rewards = [
        [reward_alone(model, ids(p["prompt"]) + s).item() for s in both] for p, both in zip(ROWS, sides, strict=True)
    ]
    lengths = np.array([list(map(len, both)) for both in sides])
    margins, extra, at = -np.diff(rewards)[:, 0], -np.diff(lengths)[:, 0], np.arange(21)
    assert [[record["chosen_length"], record["rejected_length"]] for record in found] == lengths.tolist()
    assert [record["subset"] for record in found[:3]] == [None, "b", "a"]
    groups = {"a": (at % 2 == 0) & (at > 0), "b": at % 2 == 1, "(none)": at == 0, "all": at >= 0}
    for name, own in (groups | {"chosen is shorter": extra < 0, "chosen is longer": extra > 0}).items():
        count, accuracy, margin = cells(out, name)
        assert (int(count), accuracy.split()[0]) == (own.sum(), f"{(margins[own] > 0).mean():.1%}")
        assert float(margin.split()[0]) == pytest.approx(margins[own].mean(), rel=0.01)
    assert f"extra length is {np.corrcoef(extra, margins)[0, 1]:+.2f}" in out


def test_best_of_k_needs_the_chosen_reply_to_beat_all_the_others(score, monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")  # narrower than the table
    rows = [{"prompt": word, "chosen": ["yes"], "rejected": ["no", "cat", "dog"], "subset": "s"} for word in WORDS]
    out, found = score(rows, "--by", "subset")
    wins = np.array([record["correct"] for record in found]).reshape(-1, 3)
    assert 0 < wins.all(axis=1).mean() < wins.mean()
    assert re.search(rf"Best-of-K accuracy is {wins.all(axis=1).mean():.1%} \[.*on 16 prompts", out)
    assert cells(out, "s")[-1].startswith(f"{wins.all(axis=1).mean():.1%}")


def test_an_untrained_adapter_ties_everywhere(score, saved):
    base = AutoModelForCausalLM.from_pretrained(saved("base", tiny_model()))
    out, _ = score(
        ROWS,
        "--by",
        "meta.topic",
        "--html",
        "a.html",
        model=saved("new", get_peft_model(base, lora(init_lora_weights=True))),
    )
    assert "21 pairs: every one is a tie" in out and "0%" not in out
    assert cells(out, "b")[:3] == ["10", "all tied", "10"]
    assert "<b>all tied</b>" in Path("a.html").read_text()


def test_intervals_cover_the_truth_although_a_prompts_pairs_agree():
    draw, prompts = np.random.default_rng(0), np.repeat(np.arange(12), 6)
    samples = [0.5244 + draw.normal(size=12)[prompts] for _ in range(600)]  # above 0 seven times in ten
    means = [estimates.mean(sample, prompts) for sample in samples]
    shares = [estimates.accuracy(sample > 0, prompts) for sample in samples]
    assert 0.93 < np.mean([found.low < 0.5244 < found.high for found in means]) < 0.97
    assert 0.92 < np.mean([found.low < 0.7 < found.high for found in shares]) < 0.98


def test_the_page_shows_the_lowest_margins_and_keeps_text_as_text(score):
    hostile = "<script>alert(1)</script>\x1b[2J"
    rows = [{**pair, "prompt": hostile + pair["prompt"], "topic": f"{hostile}[/]"} for pair in text_pairs(70)]
    out, found = score(rows, "--by", "topic", "--html", "a.html")
    page = Path("a.html").read_text()
    worst = sorted((record for record in found if record["margin"] < 0), key=lambda record: record["margin"])
    assert len(worst) > 20
    assert list(map(int, re.findall(r"<h3>a.jsonl, line (\d+)", page))) == [record["line"] for record in worst[:20]]
    assert "<script" not in page and "&lt;script&gt;" in page and "\x1b" not in page + out
    bars = re.findall(r'<rect[^>]*?( class="wrong")?>\s*<title>.*: (\d+)</title>', page)
    assert (sum(int(n) for _, n in bars), sum(int(n) for wrong, n in bars if wrong)) == (70, len(worst))


@pytest.mark.parametrize("rows", [unpaired_rows(10), [{"chosen_ids": [5, 6, 7], "rejected_ids": [5, 8]}]])
def test_other_kinds_of_data_have_subsets_and_a_page_too(score, rows):
    out, _ = score([{**each, "part": 7} for each in rows], "--by", "part", "--html", "a.html")
    assert cells(out, "7")[0] == str(len(rows))
    assert Path("a.html").read_text().count("<svg") >= 2


def test_a_missing_column_is_named_before_any_model_is_loaded(prefpad, tmp_path):
    write_rows(tmp_path / "a.jsonl", [row(subset="a")])
    status, _, err = prefpad("score", "a.jsonl", "--model", "missing", "--by", "topic")
    assert (status, '"topic"' in err, '"subset"' in err) == (1, True, True)


def test_a_run_is_scored_with_the_settings_that_it_was_trained_with(score, saved, tmp_path, notices):
    given = {"model": str(saved("base", tiny_model())), "peft_config": lora(), "processing_class": tiny_tokenizer()}
    settings = {"system_prompt": "Be brief.", "as_chat": True, "max_length": 40, "prompt_truncation": "middle"}
    trainer = build(tmp_path / "out", with_=given, max_steps=1, save_strategy="steps", save_steps=1, **settings)
    trainer.train()
    trainer.save_model()
    rows, flags = (
        text_pairs(6),
        ["--system-prompt", "Be brief.", "--as-chat", "--max-length", 40, "--prompt-truncation", "middle"],
    )
    found = score(rows, model="out")[1]
    assert [record["prompt_length"] for record in found] == list(map(len, trainer.train_dataset["prompt_ids"]))
    assert "system_prompt='Be brief.'" in notices()
    assert score(rows, model="out/checkpoint-1")[1] == found
    undone = score(
        rows, "--system-prompt", "", "--no-as-chat", "--max-length", 16, "--prompt-truncation", "start", model="out"
    )[1]
    Path("out/prefpad_settings.json").unlink()
    assert score(rows, *flags, model="out")[1] == found
    assert score(rows, "--max-length", 16, model="out")[1] == undone != found


@pytest.mark.parametrize("shared", [0, 0.5, 1])
@pytest.mark.parametrize("sizes", [[1] * 200 + [190] * 2, [1] * 200 + [190], [1] * 50 + [45] * 5])
def test_the_margins_interval_holds_where_a_few_prompts_have_most_pairs(sizes, shared):
    draw, prompts = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    own, common = draw.normal(size=(500, len(prompts))), draw.normal(size=(500, len(sizes)))[:, prompts]
    means = [estimates.mean(sample, prompts) for sample in shared**0.5 * common + (1 - shared) ** 0.5 * own]
    assert np.mean([found.low < 0 < found.high for found in means]) >= 0.93


def test_rewardbench_2s_ties_are_scored_by_its_rule(score, tokenizer):
    model = tiny_model(task="reward")

    def reward(prompt, reply):
        chat = [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
        return reward_alone(model, tokenizer.apply_chat_template(chat)["input_ids"]).item()

    rows, accurate, preferred, hard, bonus = [], [], [], [], []
    for number, word in enumerate(WORDS[:6]):
        alone = {reply: reward(word, reply) for reply in WORDS[6:]}
        ranked = sorted(alone, key=alone.get, reverse=number > 0)
        right, wrong = ranked[: 2 + number], ranked[2 + number :]
        for kind, chosen in (("ref", right[:1]), ("tied", right)):
            rows.append(
                {"id": f"{kind}:{number}", "prompt": word, "subset": "Ties", "chosen": chosen, "rejected": wrong}
            )
        rewards, top = [alone[reply] for reply in right], max(map(alone.get, wrong))
        gap, spread = min(rewards) - top, max(rewards) - min(rewards)
        accurate += [rewards[0] > top, gap > 0]
        preferred.append(gap > spread)
        hard.append(min(gap, rewards[0] - top) > spread)
        bonus.append(np.tanh(min(gap, rewards[0] - top) / spread - 1))
    expected = 0.6 * np.mean(accurate) + 0.2 * np.mean(preferred) + 0.2 * np.mean(hard) + 0.01 * np.mean(bonus)
    other = {"id": "0", "prompt": "so", "chosen": ["yes"], "rejected": ["no", "cat"], "subset": "Math"}
    out, found = score([*rows, other], "--by", "subset")
    math = all(record["correct"] for record in found[-2:])
    assert f"Ties subset scores {expected:.1%}" in out
    assert f"RewardBench 2's score is {(expected + math) / 2:.1%}" in " ".join(out.split())
