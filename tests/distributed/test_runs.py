"""The real recipes with the shipped configs on two ranks, against one process at the same global batch."""

import math
import re

import pytest
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from prefpad.models.loading import keep_quantized_weights_trainable, run_settings
from tests.distributed.launch import finish, free_port, read_reports, start
from tests.distributed.runs import FP32, Run, series
from tests.tiny import reward_alone

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("task", ["dpo", "reward"])
@pytest.mark.sweep(2)
def test_fsdp_qlora_killed_while_saving_resumes_and_equals_one_process(tmp_path, mocker, task):
    # Of 13 pairs, the last round has one, so rank 1 is left without; the small budget makes passes differ by rank.
    run = Run(tmp_path, task, 13, *FP32, "--save_steps", 3)
    finish(run.start("fsdp_qlora", "--max_batch_tokens", 50, env={"TEST_DIE_AT": "6"}), succeeds=False)
    assert (tmp_path / "two/checkpoint-6/adapter_model.safetensors").exists()
    resume = ["--max_batch_tokens", 50, "--resume_from_checkpoint", "true"]
    output = finish(run.start("fsdp_qlora", *resume, fresh=task == "dpo"))
    assert "checkpoint-6 was not written to the end" in output
    assert "Resuming from" in output
    assert all(report["quantized"] == 14 for report in read_reports(run.reports))
    run.assert_equals_one_process(mocker, steps=8, held=0.5)

    builder, told = (
        (AutoModelForSequenceClassification, {"num_labels": 1}) if task == "reward" else (AutoModelForCausalLM, {})
    )
    loaded = PeftModel.from_pretrained(builder.from_pretrained(tmp_path / "base", **told), tmp_path / "two")
    assert all(weight.abs().sum() > 0 for name, weight in loaded.named_parameters() if "lora_B" in name)
    if task == "reward":
        probes, whole = run_settings(str(tmp_path / "two")).probes, builder.from_pretrained(tmp_path / "two")
        keep_quantized_weights_trainable(whole)  # on some CPUs, bitsandbytes would otherwise compute in bf16
        assert [reward_alone(whole, ids).item() for ids in probes.ids] == pytest.approx(probes.scores, abs=1e-3)


def test_two_nodes_with_no_shared_cache_precompute_the_reference(tmp_path, mocker):
    run, port = Run(tmp_path, "dpo", 11, *FP32, "--precompute_ref_log_probs", "true"), free_port()
    nodes = [
        run.start(
            "multi_node",
            launcher=["--machine_rank", node, "--fsdp_state_dict_type", "SHARDED_STATE_DICT"],
            port=port,
            env={"PREFPAD_CACHE": str(tmp_path / f"cache{node}")},
        )
        for node in (0, 1)
    ]
    assert "FSDP saves a full state dict" in finish(nodes[0])
    finish(nodes[1])
    assert [len(list((tmp_path / f"cache{node}/pairs").glob("*/*.arrow"))) for node in (0, 1)] == [1, 1]
    run.assert_equals_one_process(mocker, steps=6, held=0.5)


@pytest.mark.extended
def test_fsdp_qlora_with_offload_trains_and_evaluates_in_bf16(tmp_path):
    run = Run(tmp_path, "dpo", 20, "--bf16", "true", "--validation_pairs", 3, "--eval_strategy", "epoch")
    output = finish(run.start("fsdp_qlora_offload", "--max_batch_tokens", "auto", precision="bf16"))
    assert "4-bit storage and 4-bit compute are all torch.bfloat16" in output
    for report in read_reports(run.reports):
        losses = series(report["history"], "loss")
        assert (report["packed"], report["held"]) == (True, pytest.approx(0.5, abs=0.02))
        assert losses[0] == pytest.approx(math.log(2), abs=1e-3)
        assert sum(losses[5:]) < 0.8 * sum(losses[:5])
        assert len(series(report["history"], "eval_loss")) == 2


def test_fsdp_full_fine_tuning_with_a_sharded_state_dict_saves_a_whole_model(tmp_path, mocker):
    run = Run(tmp_path, "dpo", 14, *FP32, "--gradient_accumulation_steps", 2, "--learning_rate", 1e-4, qlora=False)
    launcher = ["--fsdp_state_dict_type", "SHARDED_STATE_DICT", "--fsdp_auto_wrap_policy", "NO_WRAP"]
    assert "FSDP wraps each transformer layer" in finish(run.start("fsdp", launcher=launcher))
    run.assert_equals_one_process(mocker, steps=4, held=0.5, weights="model")


@pytest.mark.extended
def test_ddp_reads_a_stream(tmp_path, mocker):
    flags = ["--dataset_streaming", "true", "--max_steps", 5, "--use_peft", "--lora_dropout", 0]
    run = Run(tmp_path, "dpo", 12, *FP32, *flags, qlora=False)
    finish(run.start("ddp", "--max_batch_tokens", 50, fresh=True))  # DDP can hang as the interpreter shuts down
    run.assert_equals_one_process(mocker, steps=5, held=1.0)


def test_ranks_agree_on_fallbacks_and_errors(tmp_path):
    output = finish(
        start("fsdp", ["tests/distributed/ranks_disagree.py", tmp_path], tmp_path / "reports", promote=False)
    )
    assert "This run trains as plain DDP, with the whole model on each of 2 ranks" in output
    assert "the packed pass failed its check on another rank" in output
    assert sorted(re.findall(r"grouped: (.*)", output)) == ["[0, 4]", "[1, 5]", "[2, 6]", "[3, 7]"]
    for rank in (0, 1):
        assert f"[{rank}] packed: False" in output
        assert f"[{rank}] bad id: Token id 9" in output
        assert f"[{rank}] bad loss: The loss is nan at step 1, on dataset, row" in output
        assert f"[{rank}] first loss: 0.6931" in output
        assert f"[{rank}] no cache: Cannot write" in output
