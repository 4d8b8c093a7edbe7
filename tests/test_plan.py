"""`prefpad plan` with no GPU and no weights. tests/gpu/test_plan.py compares its figures with real runs."""

import json

import pytest
from transformers import LlamaConfig

from prefpad.planning.run import Run
from tests.encode.samples import write_rows
from tests.tiny import text_pairs, tiny_model, tiny_tokenizer

WIDTH, MLP, LAYERS, VOCABULARY = 4096, 14336, 4, 128256
IN_LAYERS = LAYERS * WIDTH * (3 * MLP + 2 * WIDTH + 2 * 1024)
WEIGHTS = IN_LAYERS + 2 * VOCABULARY * WIDTH


@pytest.fixture
def flags(tmp_path):
    """Four layers of Llama 3 8B, as a config and a tokenizer alone."""
    sizes = {"hidden_size": WIDTH, "intermediate_size": MLP, "num_hidden_layers": LAYERS, "vocab_size": VOCABULARY}
    LlamaConfig(**sizes, num_key_value_heads=8).save_pretrained(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    data = write_rows(tmp_path / "pairs.jsonl", text_pairs(50))
    return ["--model_name_or_path", str(tmp_path / "base"), "--dataset_name", str(data)]


@pytest.fixture
def plan(prefpad, flags):
    def run(*more):
        status, output, errors = prefpad("plan", *flags, *more, "--json")
        assert status == 0, errors
        return json.loads(output)

    return run


def test_a_run_that_does_not_fit_gets_a_change_with_which_it_does(plan):
    found = plan("--gpu-memory", 8, "--num_train_epochs", 2)
    memory = [found["memory"][part] / WEIGHTS for part in ("weights", "gradients", "optimizer", "reference")]
    assert memory == pytest.approx([4, 4, 8, 4], rel=1e-3)
    assert (found["fits"], found["longest_that_fits"], found["steps"]) == (False, 0, 2 * (50 - 10) // 8)
    assert found["change"]["flags"] == ["--use_peft", "--dtype", "bfloat16"]
    changed = plan("--gpu-memory", 8, *found["change"]["flags"])
    assert (changed["fits"], changed["change"], changed["memory"]["reference"]) == (True, None, 0)
    assert changed["needed"] <= changed["peak"] <= changed["usable"] == 7.2e9
    assert changed["tokens"] < changed["trl_tokens"] and 0 < changed["hours"][0] < changed["hours"][1]


def test_groups_and_sft_are_planned(plan, tmp_path):
    rows = [{"prompt": "Q:" + " cat" * 50, "responses": [" a", " b", " c", " d"], "scores": [0, 1, 2, 3]}]
    rows = [{**rows[0], "prompt": f"{number}{rows[0]['prompt']}"} for number in range(8)]
    common = ["--dataset_name", write_rows(tmp_path / "ranked.jsonl", rows), "--validation_pairs", 0, "--use_peft"]
    common += ["--gpu-memory", 80, "--per_device_train_batch_size", 1, "--num_train_epochs", 1]
    pairs, groups, sft = (plan(*common, *more) for more in ([], ["--group_loss", "pairs"], ["--recipe", "sft"]))
    assert (pairs["steps"], groups["steps"], sft["steps"]) == (48, 8, 8)
    assert 5 < pairs["tokens"] / groups["tokens"] <= 6
    assert groups["trl_tokens"] == pytest.approx(pairs["trl_tokens"], rel=0.05)
    assert (sft["recipe"], sft["fits"], sft["memory"]["reference"]) == ("sft", True, 0)


def test_ddp_keeps_a_second_copy_of_the_gradients_and_fsdp_shards_what_does_not_fit(plan):
    common = ["--gpus", 8, "--dtype", "bfloat16", "--loss_type", "simpo", "--beta", 2]
    roomy, tight = (plan(*common, "--gpu-memory", size) for size in (80, 20))
    assert [(found["fits"], found["strategy"]) for found in (roomy, tight)] == [(True, "ddp"), (True, "fsdp")]
    for found, each in ((roomy, [2, 4, 4, 0]), (tight, [4 / 8, 4 / 8, 8 / 8, 0])):  # FSDP stores them in fp32
        assert [size / WEIGHTS for size in found["memory"].values()][:4] == pytest.approx(each, rel=1e-3)


def test_a_pair_that_is_too_long_is_offloaded_if_the_host_has_room_and_otherwise_cut(plan, prefpad, flags, tmp_path):
    row = {"prompt_ids": [7] * 12_000, "chosen_ids": [8] * 12_000, "rejected_ids": [9] * 12_000}
    long = ["--dataset_name", write_rows(tmp_path / "long.jsonl", [row] * 2), "--max_length", 24_000]
    long += ["--use_peft", "--load_in_4bit", "--dtype", "bfloat16", "--gpu-memory", 10.2]
    found = plan(*long)
    assert found["memory"]["weights"] == pytest.approx(2 * WEIGHTS - (2 - 0.5 - 4 / 64) * IN_LAYERS, rel=0.01)
    assert (found["fits"], found["offloaded"], found["tiled"]) == (True, LAYERS, True)
    status, output, _ = prefpad("plan", *flags, *long, "--host-memory", 0)
    assert status == 0 and "does not fit 1 GPU of 10.2 GB" in output and "add --max_length" in output


def test_experts_in_fp32_are_planned_and_a_table_of_positions_bounds_the_longest_pair(plan, saved):
    experts, gpt2 = (saved(family, tiny_model(family)) for family in ("qwen3_moe", "gpt2"))
    assert plan("--gpu-memory", 24, "--model_name_or_path", experts)["fits"]
    found = plan("--gpu-memory", 24, "--model_name_or_path", gpt2, "--recipe", "reward")
    assert found["longest_that_fits"] == tiny_model("gpt2").config.n_positions


@pytest.mark.parametrize(
    ("text", "recipe", "bf16"),
    [
        ("# accelerate launch recipes/kto.py --config run.yaml\nfp16: true", "kto", False),
        ("center_rewards_coefficient: 0.01\ntf32: true", "reward", True),
        ("beta: 0.2\nbf16: false", "dpo", False),
    ],
)
def test_a_yaml_file_tells_its_recipe_and_gets_the_precision_of_a_gpu(flags, tmp_path, text, recipe, bf16):
    (tmp_path / "run.yaml").write_text(text)
    run = Run(None, ["--config", str(tmp_path / "run.yaml"), *flags])
    assert (run.task, run.args.bf16) == (recipe, bf16)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--gpu-memory 0", "must be above 0"),
        ("--card Z80", "Choose the nearest of"),
        ("--card V100 --bf16 true", "The V100 has no bf16"),
        ("--config missing.yaml", "missing.yaml"),
        ("--load_in_4bit", "Add --use_peft"),
        ("--load_in_8bit --use_peft", "only bitsandbytes' 4 bits"),
        ("--use_peft --lora_target_modules nothing other", "not found"),
        ("--dataset_streaming", "needs `max_steps`"),
        ("--learning_rat_e 1", "learning_rat_e"),
    ],
)
def test_what_cannot_be_planned_is_refused(prefpad, flags, more, message):
    status, output, errors = prefpad("plan", "--gpu-memory", 24, *flags, *more.split())
    assert (status, output) == (1, "") and message in errors


def test_a_card_brings_its_memory_its_precision_and_its_rate(plan, prefpad, flags):
    t4, a100 = (plan("--use_peft", *more) for more in (["--gpu-memory", 16], ["--card", "A100 80GB"]))
    assert (t4["card"], t4["tflops"], t4["usable"]) == ("T4", 8.1, 15360 * 2**20 - 10**9)  # with no bf16, in fp32
    assert (a100["card"], a100["tflops"], a100["usable"]) == ("A100-80", 312, 80 * 2**30 - 10**9)
    status, output, _ = prefpad("plan", *flags, "--use_peft", "--gpu-memory", 80)
    assert status == 0 and "on 1 x H100" in output and "For the A100-80, give --card" in output


def test_deterministic_kernels_need_more_memory_and_a_shared_memory_gains_nothing_by_offloading(plan, tmp_path):
    row = {"prompt_ids": [7] * 12_000, "chosen_ids": [8] * 12_000, "rejected_ids": [9] * 12_000}
    long = ["--dataset_name", write_rows(tmp_path / "long.jsonl", [row] * 2), "--max_length", 24_000]
    long += ["--use_peft", "--dtype", "bfloat16", "--gpu-memory", 11]
    usual, strict = (plan(*long, "--card", "H100", "--full_determinism", on) for on in (False, True))
    copy_of_dq = 36_000 * WIDTH * 4
    assert strict["needed"] - usual["needed"] >= copy_of_dq
    assert usual["offloaded"] > 0 == plan(*long, "--card", "GB10")["offloaded"]
