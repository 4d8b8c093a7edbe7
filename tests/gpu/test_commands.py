"""The recipe and the commands on the GPU, against a CPU or plain transformers."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, Trainer

from prefpad.models.runs import Placement, load_run
from prefpad.recipes import dpo
from tests import simcuda
from tests.encode.samples import write_rows
from tests.gpu.cases import quantized, trainer_for
from tests.loop.rows import candidates, read
from tests.simcuda.__main__ import environment
from tests.tiny import logp_alone, text_pairs, tiny_model
from tests.trainers.twins import logged

pytestmark = pytest.mark.gpu

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture
def recipe(tmp_path, saved, mocker):
    data, spy = write_rows(tmp_path / "pairs.jsonl", text_pairs(15)), mocker.spy(Trainer, "train")
    common = ["--model_name_or_path", saved("base", tiny_model()), "--dataset_name", data, "--use_peft"]
    common += ["--per_device_train_batch_size", 4, "--learning_rate", 5e-3, "--logging_steps", 1]

    def run(*flags):
        dpo.main([*map(str, [*common, "--output_dir", tmp_path / "out", *flags])])
        return spy.call_args.args[0]

    return run


def test_a_resumed_run_with_dropout_equals_the_unbroken_one(recipe, tmp_path):
    flags = [
        "--max_steps",
        4,
        "--save_steps",
        2,
        "--disable_dropout",
        "false",
        "--lora_dropout",
        0.2,
        "--bf16",
        "false",
    ]
    whole = recipe(*flags)
    resumed = recipe(*flags, "--resume_from_checkpoint", tmp_path / "out/checkpoint-2")
    assert resumed.model.device.type == "cuda"
    assert logged(resumed) == pytest.approx(logged(whole), rel=1e-4)


@pytest.mark.parametrize("flags", [[], ["--fp16", "--dtype", "float16", "--lora_modules_to_save", "lm_head"]], ids=str)
def test_held_out_prompts_are_answered(recipe, capsys, mocker, flags):
    mocker.patch("prefpad.recipes.log._NEW_TOKENS", 8)
    assert recipe("--max_steps", 1, "--sample_prompts", 2, *flags).model.device.type == "cuda"
    assert len(re.findall(r"\nBefore  .*?\nAfter   ", capsys.readouterr().out, re.DOTALL)) == 2


def test_a_run_in_tf32_or_bf16_is_recognised_on_a_cpu(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr("prefpad.models.identity.uses_tf32", lambda: True)  # the switch itself is process-wide
    for bf16, precision in (("false", "float16"), ("true", "bfloat16")):
        recipe("--max_steps", 1, "--bf16", bf16, "--dtype", "float32")
        assert load_run(str(tmp_path / "out"), placement=Placement("cpu")).record.probes.precision == precision


def test_fsdp_in_a_single_process_trains_unsharded_and_says_so(recipe, monkeypatch, notices):
    monkeypatch.setattr(os, "environ", {**os.environ, "ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"})
    assert recipe("--max_steps", 1).state.global_step == 1
    assert "This run trains unsharded" in notices()


@pytest.mark.parametrize("task", ["dpo", "reward"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.05)])
def test_score_gives_what_it_gives_on_a_cpu(flash, prefpad, saved, tmp_path, task, dtype, tolerance):
    command = [
        "score",
        write_rows(tmp_path / "a.jsonl", text_pairs(6)),
        "--model",
        saved("model", tiny_model(task=task)),
    ]

    def scores(*flags):
        status, out, err = prefpad(*command, *flags)
        assert status == 0, err
        key = "chosen_logp" if task == "dpo" else "chosen_reward"
        return torch.tensor([json.loads(line)[key] for line in out.splitlines()])

    torch.cuda.reset_peak_memory_stats()
    before, found, expected = torch.cuda.memory_allocated(), scores("--dtype", dtype), scores("--device", "cpu")
    assert torch.cuda.max_memory_allocated() > before
    assert (found - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize("in_4_bits", [False, True])
def test_merge_gives_the_trained_model(prefpad, saved, tmp_path, in_4_bits):
    given = quantized(tmp_path) if in_4_bits else {"model": str(saved("base", tiny_model()))}
    trainer = trainer_for(tmp_path / "out", with_=given, max_steps=1)
    trainer.train()
    trainer.save_model()
    status, _, err = prefpad("merge", tmp_path / "out", "-o", tmp_path / "merged")
    assert status == 0, err
    models = AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), trainer.model.eval()
    merged, trained = (logp_alone(model, [5, 270, 41], [280, 9, 2]).item() for model in models)
    assert merged == pytest.approx(trained, abs=2e-3)


@pytest.mark.skipif(os.environ.get("HF_HUB_OFFLINE") == "1", reason="needs the Hub")
@pytest.mark.extended
def test_the_launched_recipe_trains_real_weights_in_bf16_as_a_cpu_does_in_fp32(flash, tmp_path, shared_data, mocker):
    lines = (shared_data / "hh-helpful.jsonl").read_text().splitlines()
    (tmp_path / "hh.jsonl").write_text("\n".join([line for line in lines if len(line) < 450][:2]))
    flags = ["--dataset_name", tmp_path / "hh.jsonl", "--validation_pairs", 0, "--max_steps", 3, "--logging_steps", 1]
    flags = [*map(str, flags), "--output_dir", str(tmp_path), "--lora_dropout", "0", "--learning_rate", "6e-4"]
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", "1", ROOT / "recipes/dpo.py"]
    device = environment() if simcuda.is_installed() else {}
    done = subprocess.run([*launch, *flags], env={**os.environ, **device}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert "by variable-length attention" in done.stderr
    # In bf16 each of this model's log-probs is off by about 0.2, which moves the loss of two pairs by about 0.02.
    spy = mocker.spy(Trainer, "train")
    dpo.main([*flags, "--use_cpu", "--bf16", "false", "--dtype", "float32"])
    expected = logged(spy.call_args.args[0])
    assert expected[-1] < 0.5
    assert list(map(float, re.findall(r"/3  loss (\S+)", done.stdout))) == pytest.approx(expected, abs=0.05)


def test_sample_and_rank_give_what_they_give_on_a_cpu(flash, prefpad, saved, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", candidates(3))
    sample = ["sample", data, "--model", saved("policy", tiny_model()), "--max-new-tokens", 4]
    rank = ["rank", data, "--model", saved("reward", tiny_model(task="reward"))]

    def rows(*command):
        status, _, err = prefpad(*command, tmp_path / "out.jsonl")
        assert status == 0, err
        return read(tmp_path / "out.jsonl")

    assert rows(*sample, "--temperature", 0, "-o") == rows(*sample, "--temperature", 0, "--device", "cpu", "-o")
    assert rows(*sample, "-o") == rows(*sample, "-o") != rows(*sample, "--seed", 1, "-o")
    found, expected = (
        torch.tensor([row["scores"] for row in rows(*rank, *flags, "--scores")])
        for flags in (["--dtype", "bfloat16"], ["--device", "cpu"])
    )
    assert 0 < (found - expected).norm() <= 0.05 * expected.norm()


def test_train_finds_the_gpus_that_only_torch_sees(prefpad, mocker, tmp_path):
    """As AMD's are, of which NVML knows nothing."""
    mocker.patch("prefpad.launching.launch.read_topology", return_value=None)
    mocker.patch("prefpad.launching.launch._AMD_DRIVER", tmp_path)
    status, line, errors = prefpad("train", "--dry-run")
    assert status == 0, errors
    assert line.startswith(f"CUDA_VISIBLE_DEVICES={','.join(map(str, range(torch.cuda.device_count())))} ")
    assert "cpu.yaml" not in line
