"""What a recipe's run leaves, and `prefpad train` as a process: its signals, its status and its sweeps."""

import gc
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, Trainer

from prefpad import progress
from prefpad.launching.sweep import _update_state, grid
from prefpad.recipes import dpo, kto, reward, sft
from prefpad.recipes.reporting import Reporter
from prefpad.recipes.run import RECIPES
from prefpad.report.summary import RunSummary
from tests.distributed.launch import ROOT, free_port, python_path, rank_environment
from tests.encode.samples import write_rows
from tests.tiny import logp_alone, text_pairs, tiny_model

HOSTILE = "<script>alert(1)</script>"


@pytest.fixture
def flags(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [row | {"prompt": HOSTILE + row["prompt"]} for row in text_pairs(40)]
    write_rows(tmp_path / "pairs.jsonl", [*rows, {"prompt": "a", "chosen": " same", "rejected": " same"}])
    saved("base", tiny_model())
    words = "--model_name_or_path base --dataset_name pairs.jsonl --output_dir out --bf16 false --dtype float32"
    return f"{words} --max_steps 2 --logging_steps 1 --learning_rate 1e-3 --self_check false".split()


@pytest.fixture
def run(flags, mocker):
    spy = mocker.spy(Trainer, "train")

    def recipe(*more, main=dpo.main):
        main([*flags, "--use_cpu", *map(str, more)])
        return spy.call_args.args[0]

    return recipe


def metrics(folder="out"):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("loss", ["sigmoid", "simpo"])
def test_the_report_holds_the_saved_models_scores(run, loss):
    trainer = run(
        "--loss_type", loss, "--beta", 2, "--sample_prompts", int(loss == "simpo"), "--hub_token", "hf_secret"
    )
    assert metrics() == trainer.state.log_history
    summary, page = RunSummary.read(Path("out")), Path("out/report.html").read_text()
    rows = [(row["prompt_ids"], row["chosen_ids"], row["rejected_ids"]) for row in trainer.eval_dataset]
    with torch.no_grad():
        before, after = (
            np.array([[logp_alone(model, prompt, reply).item() for reply in replies] for prompt, *replies in rows])
            for model in map(AutoModelForCausalLM.from_pretrained, ("base", "out"))
        )
    rewards = 2 * (after - before if loss == "sigmoid" else after / [list(map(len, row[1:])) for row in rows])
    assert summary.held_out.margins == pytest.approx(rewards[:, 0] - rewards[:, 1], abs=1e-3)
    assert list(summary.drift.values()) == pytest.approx((after - before).mean(0), abs=1e-3)
    assert re.search(r"<b>\d+\.\d% \[\d+%, \d+%\]</b>held-out accuracy", page)
    assert "Skipped: 1 identical replies" in page and "pairs a second" in page and page.count("<svg") == 6
    assert "<script" not in page and ("&lt;script&gt;" in page) == (loss == "simpo")
    assert not re.search(r"https?://|\bsrc=|\bhref=", page)
    assert "hf_secret" not in page + Path("out/prefpad_summary.json").read_text()
    assert summary.settings["pad_token"] is trainer.args.pad_token is None


@pytest.mark.parametrize("main", [pytest.param(kto.main, marks=pytest.mark.extended), reward.main])
def test_the_other_recipes_report_the_accuracy_that_score_gives(run, prefpad, tmp_path, main):
    write_rows(tmp_path / "test.jsonl", text_pairs(6, seed=1))
    run(
        "--eval_dataset_name",
        "test.jsonl",
        "--cache_reference",
        "--sample_prompts",
        int(main is reward.main),
        main=main,
    )
    summary = RunSummary.read(Path("out"))
    records = [json.loads(line) for line in prefpad("score", "test.jsonl", "--model", "out")[1].splitlines()]
    lines = [int(place.partition(":")[2]) - 1 for place in summary.held_out.places]
    margins = np.bincount(lines, summary.held_out.margins)  # for KTO, a pair is two replies
    assert margins == pytest.approx([record["margin"] for record in records], abs=1e-3)


def test_a_stopped_run_leaves_its_report_and_an_earlier_runs_report_is_kept(run, mocker):
    Path("out").mkdir()
    Path("out/report.html").write_text("mine")
    run("--max_steps", 1)
    first = metrics()
    mocker.patch.object(Reporter, "on_save", lambda *args, **kwargs: signal.raise_signal(signal.SIGTERM), create=True)
    saving = ["--save_steps", 1, "--eval_strategy", "steps", "--eval_steps", 1]
    with pytest.raises(SystemExit):
        run(*saving)
    page = Path("out/report.html").read_text()
    assert "<b>step 1 of 2</b>stopped" in page and re.search(r"last held-out accuracy</dt><dd>\S+ \[", page)
    assert [entry["step"] for entry in metrics()] == [1, 1]
    mocker.patch.object(Reporter, "on_save", lambda *args, **kwargs: None)
    trainer = run(*saving, "--resume_from_checkpoint", "true")
    assert metrics() == trainer.state.log_history and [entry["step"] for entry in metrics()][:3] == [1, 1, 2]
    (kept,) = Path("out").glob("_earlier-*/model.safetensors")
    assert metrics(kept.parent) == first and Path("out/report.html.bak1").read_text() == "mine"


def test_a_finished_run_frees_its_model_for_the_next(flags, mocker):
    models = []
    mocker.patch.object(Reporter, "on_train_end", lambda *args, model, **kwargs: models.append(weakref.ref(model)))
    dpo.main([*flags, "--use_cpu", "--max_steps", "1", "--self_check", "true"])
    gc.collect()
    assert [model() for model in models] == [None]


@pytest.mark.parametrize(
    ("words", "precomputes"),
    [
        ("dpo", True),
        ("kto", True),
        ("sft", False),
        ("dpo --loss_type simpo", False),
        ("dpo --sync_ref_model", False),
        ("dpo --dataset_streaming", False),
        ("dpo --precompute_ref_log_probs false", False),
    ],
)
def test_the_reference_is_cached_only_where_the_run_allows_it(flags, words, precomputes):
    name, *more = words.split()
    config = RECIPES[name].settings([*flags, "--use_cpu", "--cache_reference", *more]).config
    assert getattr(config, "precompute_ref_log_probs", False) == precomputes


@pytest.mark.extended
def test_a_tie_counts_for_no_accuracy(run, tmp_path):
    rows = [row | {"votes_chosen": 1 + at, "votes_rejected": 1} for at, row in enumerate(text_pairs(3))]
    run("--eval_dataset_name", write_rows(tmp_path / "test.jsonl", rows), "--soft_labels")
    assert RunSummary.read(Path("out")).held_out.places == ["test.jsonl:2", "test.jsonl:3"]


def test_a_bad_value_is_named_in_one_line(run, capsys):
    with pytest.raises(SystemExit):
        run("--beta", "high")
    (line,) = capsys.readouterr().err.splitlines()
    assert "--beta: invalid float value: 'high'" in line


def test_only_a_long_wait_is_announced(capsys, monkeypatch):
    with progress.waiting("Quick"):
        pass
    monkeypatch.setattr(progress, "_PATIENCE", 0)
    for _ in progress.tracked([1], "Slow"):
        for timer in [thread for thread in threading.enumerate() if isinstance(thread, threading.Timer)]:
            timer.join()
    assert capsys.readouterr().err == "prefpad: Slow...\n"


def start(*words, **variables):
    environment = {**os.environ, **python_path(ROOT), "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", **variables}
    command = [sys.executable, "-m", "prefpad", "train", *words]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def wait_for(path, process):
    while not Path(path).exists():
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.01)


@pytest.mark.slow
@pytest.mark.extended
def test_a_signal_reaches_the_run_and_its_status_comes_back(flags):
    process = start(*flags, "--max_steps", "100000", "--logging_steps", "1000")
    wait_for("out/report.html", process)
    process.terminate()
    assert "Stopped by SIGTERM" in process.communicate()[0] and process.returncode == 1
    assert RunSummary.read(Path("out")).status == "stopped"


@pytest.mark.slow
@pytest.mark.extended
def test_a_sweep_shares_its_work_outlives_a_failure_and_goes_on_where_it_stopped(flags, prefpad):
    words = [*flags, "--use_peft", "--max_steps", "40", "--save_steps", "5", "--logging_steps", "20"]
    words += ["--sweep", "lora_r=0,2", "--sweep", "seed=1,2"]
    process = start(*words)
    wait_for("out/lora_r=2,seed=2/checkpoint-5/trainer_state.json", process)
    process.terminate()
    log = process.communicate()[0]
    assert log.count("come from the cache") == 2 and "Traceback" not in log
    assert RunSummary.read(Path("out/lora_r=2,seed=2")).status == "stopped"

    process = start(*words[:-3], "lora_r=2,-x", *words[-2:])
    log = process.communicate()[0]
    assert "out/lora_r=2,seed=1 is finished already" in log and "Resuming from out/lora_r=2,seed=2/checkpoint" in log
    assert process.returncode == 1 and "Not finished, for the reasons above: lora_r=-x,seed=1; lora_r=-x,seed=2" in log
    assert "The best run" in Path("out/sweep.html").read_text()
    found = json.loads(prefpad("compare", "out", "--json")[1])
    assert (found["rows"], [bool(run["lead"]) for run in found["runs"]]) == (8, [False, True])


@pytest.mark.slow
@pytest.mark.extended
def test_a_sweep_on_two_sharded_ranks_reports_what_one_process_does(flags, run, tmp_path):
    config = yaml.safe_load((ROOT / "accelerate_configs/fsdp.yaml").read_text())
    config |= {"mixed_precision": "no", "main_process_ip": "127.0.0.1", "main_process_port": free_port()}
    Path("two.yaml").write_text(yaml.safe_dump(config))
    words = ["--accelerate-config", "two.yaml", "--per_device_train_batch_size", "4", "--sweep", "loss_type=simpo"]
    process = start(*flags, *words, **rank_environment(tmp_path / "reports"))
    log = process.communicate()[0]
    assert process.returncode == 0, log
    run("--loss_type", "simpo", "--output_dir", "one")
    one, two = (RunSummary.read(Path(name)) for name in ("one", "out/loss_type=simpo"))
    assert two.held_out.margins == pytest.approx(one.held_out.margins, abs=1e-3)
    assert two.drift == pytest.approx(one.drift, abs=1e-2) and len(metrics("out/loss_type=simpo")) == len(
        metrics("one")
    )


def test_a_sweep_reuses_a_run_only_while_its_inputs_are_the_same(flags):
    def status(*more):
        (found,) = grid("dpo", [*flags, *more], ["beta=0.1"])
        found.take_up("dpo")
        before = found.state()["status"]
        (found.folder / "model.safetensors").touch()
        _update_state(found.folder, status="finished")
        return before

    assert [status(), status(), status("--seed", "2"), status("--seed", "2")] == ["waiting", "finished"] * 2
    write_rows(Path("pairs.jsonl"), text_pairs(41))
    assert status("--seed", "2") == "waiting"


@pytest.mark.extended
@pytest.mark.parametrize(
    ("main", "more", "count"),
    [(dpo.main, ["--group_loss", "pairs"], 6), (dpo.main, ["--dataset_streaming"], 6), (sft.main, [], 2)],
    ids=["groups", "stream", "sft"],
)
def test_groups_streams_and_imitation_are_scored_too(run, tmp_path, capsys, main, more, count):
    rows = [{"prompt": word, "replies": [" cat", " red dog", " mat"], "scores": [1, 3, 2]} for word in ("how", "why")]
    trainer = run("--eval_dataset_name", write_rows(tmp_path / "test.jsonl", rows), *more, main=main)
    summary, last = RunSummary.read(Path("out")), trainer.state.log_history[-1]
    assert len(summary.held_out.margins) == count and summary.drift["chosen"]
    printed = capsys.readouterr().out
    assert "a second" in printed and ("  token accuracy" in printed) == (main is sft.main)
    assert ("best first" in printed) == ("--group_loss" in more)
    expected = -last["eval_loss"] if main is sft.main else last["eval_rewards/margins"]
    assert np.mean(summary.held_out.margins) == pytest.approx(expected, abs=1e-3)
