"""`prefpad rounds` and recipes/rounds.py, on tiny models."""

import importlib
import json
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from prefpad.cli import app
from prefpad.loop.rounds import RoundSettings, StepRecord
from tests.encode.samples import write_rows
from tests.loop.rows import candidates, read
from tests.tiny import logp_alone, tiny_model

SCRIPT = Path(__file__).resolve().parents[2] / "recipes/rounds.py"
TRAIN = "--use_peft --max_steps 2 --learning_rate 0.02 --validation_pairs 0 --per_device_train_batch_size 2"
ROUND = ["sample", "rank", "launch", "merge", "sample", "rank", "compare"]


@pytest.fixture
def steps(mocker):
    """The words of each step. It runs in this process, as it would spend far longer on its imports than on its work."""
    taken = []

    def run(command, **_):
        taken.append(words := command[3:])
        try:
            importlib.import_module(words[2]).main(words[3:]) if words[0] == "launch" else app(words)
        except SystemExit as stop:
            return subprocess.CompletedProcess(command, stop.code)
        return subprocess.CompletedProcess(command, 0)

    mocker.patch("prefpad.loop.rounds.subprocess", SimpleNamespace(run=run))
    return taken


@pytest.fixture
def given(saved, tmp_path):
    data = write_rows(tmp_path / "prompts.jsonl", [{"prompt": row["prompt"]} for row in candidates(6)])
    flags = ["--model", saved("start", tiny_model()), "--prompts", data, "--held-out", data]
    return [
        *flags,
        "--output",
        tmp_path / "rounds",
        "--pairs=--keep-cut",
        "--sample=--max-new-tokens 4",
        f"--train={TRAIN}",
    ]


@pytest.fixture
def command(given, tmp_path):
    (tmp_path / "grade.py").write_text("def even(completions): return [len(c[0]['content']) % 2 for c in completions]")
    return ["rounds", *given, "--reward", f"{tmp_path}/grade.py:even", "--rounds", 1]


def taken(steps):
    """The names of the steps since the last call."""
    names = [words[0] for words in steps]
    steps.clear()
    return names


def test_the_script_gives_the_reward_and_the_kl_and_repeats_no_step(
    steps, given, saved, tmp_path, tokenizer, monkeypatch
):
    folder = tmp_path / "rounds"
    monkeypatch.setattr(
        sys, "argv", [*map(str, [SCRIPT, *given, "--reward", saved("reward", tiny_model(task="reward"))])]
    )
    script = runpy.run_path(str(SCRIPT))["main"]
    script()
    assert str(folder / "round-1/model") in steps[-7] and str(folder / "round-1/scores.jsonl") in steps[-1]
    assert taken(steps) == ["sample", "rank", *ROUND, *ROUND]
    last = AutoModelForCausalLM.from_pretrained(folder / "round-2/model")
    start = tiny_model()
    rows = read(folder / "round-2/scores.jsonl")
    ratios = []
    for row in rows:
        prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, return_dict=False)
        for reply, reason in zip(row["replies"], row["finish_reasons"], strict=True):
            ids = tokenizer.encode(reply + ("</s>" if reason == "stop" else ""))
            ratios.append(logp_alone(last, prompt, ids) - logp_alone(start, prompt, ids))
    found = json.loads((folder / "results.json").read_text())
    assert [found[at]["kl"]["value"] for at in (0, 2)] == pytest.approx(
        [0, torch.stack(ratios).mean().item()], abs=1e-3
    )
    assert found[2]["reward"]["value"] == pytest.approx(torch.tensor([row["scores"] for row in rows]).mean().item())
    assert (folder / "reward-kl.png").exists()
    script()
    assert not steps


@pytest.mark.extended
@pytest.mark.parametrize("method", ["groups", "kto", "sft"])
def test_each_method_trains_on_what_rank_writes(said, steps, command, tmp_path, method):
    log = said(*command, "--method", method)
    assert taken(steps) == ["sample", "rank", *ROUND] and "Round 1: pass@1" in log
    assert json.loads((tmp_path / "rounds/results.json").read_text())[1]["kl"]["value"] != 0


@pytest.mark.extended
def test_only_the_steps_whose_inputs_changed_are_taken_again(said, refused, steps, command, tmp_path):
    assert "did not finish" in refused(*command, "--train=--no_such_flag")
    assert taken(steps) == ["sample", "rank", "sample", "rank", "launch"]
    said(*command)
    assert taken(steps) == ROUND[2:]
    (tmp_path / "grade.py").write_text((tmp_path / "grade.py").read_text() + "  # the same grades")
    assert "scores.jsonl.bak1" in said(*command)
    assert taken(steps) == ["rank"] * 3


@pytest.mark.extended
def test_replaced_weights_and_a_stopped_merge_are_noticed(said, prefpad, steps, command, saved, tmp_path, mocker):
    stop = mocker.patch("prefpad.models.merging.Merger._inherit", side_effect=KeyboardInterrupt)
    assert prefpad(*command)[0] and taken(steps)[-1] == "merge"
    mocker.stop(stop)
    said(*command)
    assert taken(steps) == ROUND[3:]
    saved("start", tiny_model(seed=1))
    said(*command)
    assert taken(steps) == ["sample", "rank", *ROUND] and (tmp_path / "rounds/round-1/model.bak1/config.json").exists()


@pytest.mark.extended
@pytest.mark.parametrize("train", [TRAIN, "--other"], ids=["same", "other training"])
def test_a_folder_of_version_1_goes_on(said, steps, given, saved, tmp_path, train):
    reward = saved("reward", tiny_model(task="reward"))
    command = ["rounds", *given, "--reward-model", reward, "--rounds", 1]
    said(*command)
    names = {"model": str(given[1]), "reward": str(reward), "prompts": str(given[3]), "held_out": str(given[3])}
    flags = {"sample": ["--max-new-tokens", "4"], "judge": [], "pairs": ["--keep-cut"], "train": train.split()}
    (tmp_path / "rounds/rounds.json").write_text(json.dumps({"version": 1, **names, **flags}))
    steps.clear()
    said(*command)
    assert taken(steps) == (["rank", "rank", "compare"] if train == TRAIN else ["rank", *ROUND[2:]])


def test_a_step_depends_on_the_files_that_it_names_and_on_no_folder_of_logs(tmp_path, monkeypatch, mocker):
    monkeypatch.chdir(tmp_path)
    run = mocker.patch("prefpad.loop.rounds._execute", side_effect=lambda _, result: result.write_text("made"))
    lists = {name: [] for name in ("functions", "graders", "sample", "rank", "pairs", "train")}
    settings = RoundSettings(model="m", prompts="a", held_out="b", method="dpo", reward_model=None, **lists)
    StepRecord(tmp_path, settings)
    words = ["prefpad", "rank", "lr=1/samples.jsonl", "--rubric=lr=1/rubric.txt", "--report_to", "wandb"]
    for at, (name, runs) in enumerate([("a", 1), ("wandb/debug.log", 1), (words[2], 2), ("lr=1/rubric.txt", 3)]):
        write_rows(tmp_path / name, [{"at": at}])
        StepRecord(tmp_path, settings).run(tmp_path / "result", words)
        assert run.call_count == runs


def test_bad_settings_stop_the_rounds_before_the_first_step(refused, steps, given, command, tmp_path):
    assert "Name a grader" in refused("rounds", *given)
    assert "no function odd" in refused(*command, "--reward", f"{tmp_path}/grade.py:odd")
    assert "no file or folder" in refused(*command, "--held-out", tmp_path / "absent.jsonl")
    assert "Check its quotes" in refused(*command, "--train='")
    write_rows(tmp_path / "mine/notes.jsonl", [{}])
    assert "is not empty" in refused(*command, "--output", tmp_path / "mine")
    assert not steps
