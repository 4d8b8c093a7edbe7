"""A saved run says how it was trained, and a model that is not the trained one is caught."""

import json
import random
import shutil

import numpy as np
import pytest
import torch
from datasets import Dataset
from huggingface_hub import constants
from peft import get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, modeling_utils

from prefpad import PrefPadError
from prefpad.models.loading import run_settings
from prefpad.models.runs import Placement, load_run
from tests import test_score_and_verify as commands
from tests.encode.samples import write_rows
from tests.test_score_and_verify import ROWS, alone, column, records
from tests.tiny import logp_alone, text_pairs, tiny_model, tiny_tokenizer
from tests.trainers import twins
from tests.trainers.twins import logged, lora, parts_of

data = commands.data
SAVING = {"save_strategy": "steps", "save_steps": 1, "per_device_train_batch_size": 2}


@pytest.fixture
def base(saved):
    return str(saved("base", tiny_model()))


def build(*args, **settings):
    """Packing has no part in this, and checking it takes time."""
    return twins.build(*args, packing=False, gradient_checkpointing=False, **settings)


def trained(folder, model, task="dpo", with_=None, **settings):
    given = {"model": model, "peft_config": lora(task), **(with_ or {})}
    trainer = build(folder, task, with_=given, **{"max_steps": 1, "learning_rate": 1e-2, **settings})
    trainer.train()
    trainer.save_model()
    return trainer


@pytest.mark.parametrize("loss", ["simpo", "orpo", "cpo", "ipo"])
@pytest.mark.sweep(2)
def test_score_gives_the_accuracy_and_margin_of_training(prefpad, base, data, tmp_path, loss):
    trainer = trained(tmp_path / "out", base, loss_type=[loss], beta=2.0, per_device_eval_batch_size=7)
    trainer.evaluate(Dataset.from_list(ROWS))
    found = records(prefpad("score", data, "--model", tmp_path / "out")[1])
    for name, metric in (("margin", "margins"), ("correct", "accuracies")):
        mean = np.mean([record[name] for record in found])
        assert mean == pytest.approx(logged(trainer, f"eval_rewards/{metric}")[0], rel=1e-4)
    if loss == "simpo":
        assert prefpad("merge", tmp_path / "out", "-o", tmp_path / "merged")[0] == 0
        merged = records(prefpad("score", data, "--model", tmp_path / "merged")[1])
        assert column(merged, "reward") == pytest.approx(column(found, "reward"), rel=1e-4)
        (tmp_path / "out/prefpad_settings.json").unlink()
        assert records(prefpad("score", data, "--model", tmp_path / "out", "--method", loss, "--beta", 2)[1]) == found


def assert_margin_of_training(prefpad, trainer, data, model):
    trainer.evaluate()
    status, out, err = prefpad("score", data, "--model", model)
    assert status == 0, err
    for name, metric in (("margin", "margins"), ("correct", "accuracies")):
        mean = np.mean([record[name] for record in records(out)])
        assert mean == pytest.approx(logged(trainer, f"eval_rewards/{metric}")[0], rel=1e-3)


@pytest.mark.sweep(5)
@pytest.mark.parametrize(
    "kind", ["full", "own reference", "precomputed", "merged", "ld_alpha", "merged twice", "merged qlora", "continued"]
)
def test_a_run_with_no_adapter_is_scored_against_its_recorded_reference(prefpad, saved, data, tmp_path, kind):
    base = str(saved("base", tiny_model(hidden_size=64, head_dim=16)))
    given = {} if kind.startswith("merged") else {"peft_config": None}
    settings = {"precomputed": {"precompute_ref_log_probs": True}, "ld_alpha": {"ld_alpha": 0.3}}.get(kind, {})
    if kind == "own reference":
        given["ref_model"] = AutoModelForCausalLM.from_pretrained(saved("other", tiny_model(seed=1)))
    if kind == "merged qlora":
        given["quantization_config"] = BitsAndBytesConfig(load_in_4bit=True)
    if kind == "continued":
        base = str(saved("sft", get_peft_model(AutoModelForCausalLM.from_pretrained(base), lora())))
    if kind == "merged twice":
        trained(tmp_path / "first", base)
        base = str(tmp_path / "first-merged")
        assert prefpad("merge", tmp_path / "first", "-o", base)[0] == 0
    given["eval_dataset"] = Dataset.from_list(ROWS)
    trainer = trained(out := tmp_path / "out", base, with_=given, per_device_eval_batch_size=7, **settings)
    if (out / "adapter_config.json").exists():
        assert prefpad("merge", out, "-o", tmp_path / "merged")[0] == 0
        out = tmp_path / "merged"
    assert_margin_of_training(prefpad, trainer, data, out)


@pytest.mark.parametrize("version", [2, 3])
def test_a_reference_that_was_replaced_or_moved_stops_score(prefpad, saved, base, data, tmp_path, version):
    given = {"peft_config": None, "eval_dataset": Dataset.from_list(ROWS)}
    trainer = trained(out := tmp_path / "out", base, with_=given, per_device_eval_batch_size=7)
    if version == 2:
        record = json.loads((out / "prefpad_settings.json").read_text())
        del record["reference"]
        (out / "prefpad_settings.json").write_text(json.dumps(record | {"version": 2}))
        assert_margin_of_training(prefpad, trainer, data, out)
    moved = shutil.move(base, tmp_path / "moved")
    status, printed, err = prefpad("score", data, "--model", out)
    assert (status, printed, "which is not there" in err) == (1, "", True)
    saved("base", tiny_model(seed=1))
    status, printed, err = prefpad("score", data, "--model", out)
    assert (status, printed, "is not the reference of training" in err) == (1, "", True)
    found = records(prefpad("score", data, "--model", out, "--reference", moved)[1])
    assert column(found, "ref_logp") == alone(logp_alone, tiny_model())


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("changed", "changed it in memory"),
        ("changed and precomputed", "changed it in memory"),
        ("synced", "moved in training"),
        ("nameless", "a model in memory"),
        ("unrecorded", "did not record its method"),
    ],
)
def test_a_reference_that_cannot_be_had_stops_score(prefpad, base, data, tmp_path, case, message):
    model = tiny_model() if case == "nameless" else AutoModelForCausalLM.from_pretrained(base)
    if case.startswith("changed"):
        model = get_peft_model(model, lora()).merge_and_unload().requires_grad_(True)
    settings = {"sync_ref_model": case == "synced", "precompute_ref_log_probs": case.endswith("precomputed")}
    trained(out := tmp_path / "out", model, with_={"peft_config": None}, **settings)
    if case == "unrecorded":
        (out / "prefpad_settings.json").unlink()
    status, printed, err = prefpad("score", data, "--model", out)
    assert (status, printed, message in err) == (1, "", True), err
    assert prefpad("score", data, "--model", out, "--method", "cpo")[0] == 0


def test_the_commit_that_was_trained_on_is_loaded_after_the_branch_has_moved(
    prefpad, saved, data, tmp_path, monkeypatch
):
    repository = tmp_path / "hub/models--someone--base"
    (repository / "refs").mkdir(parents=True)
    for seed, branch in enumerate(("main", "old")):
        saved(repository / "snapshots" / (str(seed) * 40), tiny_model(seed=seed))
        (repository / "refs" / branch).write_text(str(seed) * 40)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    model = trained(out := tmp_path / "out", "someone/base", model_init_kwargs={"revision": "old"}).model.eval()
    (repository / "refs/old").write_text("0" * 40)
    assert run_settings(str(out)).base.commit == "1" * 40
    merged = tmp_path / "merged"
    assert prefpad("merge", out, "-o", merged)[0] == 0
    assert column(records(prefpad("score", data, "--model", out)[1]), "logp") == alone(logp_alone, model)
    assert load_run("someone/base", str(out)).record.probes
    torch.testing.assert_close(load_run(str(merged)).model.lm_head.weight, tiny_model(seed=1).lm_head.weight)
    with pytest.raises(PrefPadError, match=f"trained on someone/base at commit {'1' * 40}"):
        load_run(str(repository / "snapshots" / ("0" * 40)), str(out))


def test_an_adapter_that_was_merged_in_memory_is_missed_until_it_is_saved(
    prefpad, saved, base, data, tmp_path, notices
):
    tuned = get_peft_model(AutoModelForCausalLM.from_pretrained(base), lora(lora_alpha=0.1)).merge_and_unload()
    whole = saved("sft", tuned)
    trained(out := tmp_path / "out", tuned)
    for command in (["score", data, "--model", out], ["merge", out, "-o", tmp_path / "merged"]):
        status, _, err = prefpad(*command)
        assert (status, "merging an SFT adapter" in err) == (1, True)
    assert load_run(str(whole), str(out)).record.probes
    assert "not load as" not in notices()
    assert prefpad("score", data, "--model", out, "--allow-mismatch")[0] == 0
    assert "not load as" in notices()


def test_an_adapter_from_a_random_svd_is_scored_and_merged_as_trained(prefpad, base, data, tmp_path):
    start = "pissa_niter_2"
    model = trained(out := tmp_path / "out", base, with_={"peft_config": lora(init_lora_weights=start)}).model.eval()
    merged = tmp_path / "merged"
    assert prefpad("merge", out, "-o", merged)[0] == 0
    for flags in (["--model", out], ["--model", merged, "--reference", base]):
        found = records(prefpad("score", data, *flags)[1])
        assert column(found, "logp") == alone(logp_alone, model)
        assert column(found, "ref_logp") == alone(logp_alone, tiny_model())
    shutil.rmtree(out / "ref")
    with pytest.raises(PrefPadError, match="random SVD"):
        load_run(str(out))


def test_each_change_to_a_run_is_named(saved, base, tmp_path):
    task = "reward"
    trained(out := tmp_path / "out", base, task)
    config = shutil.copytree(out, tmp_path / "edited") / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 16}))
    with pytest.raises(PrefPadError, match="`lora_alpha` is 8 there and 16 here"):
        load_run(str(config.parent))
    saved("base", tiny_model(seed=1))
    with pytest.raises(PrefPadError, match="base now has other weight files"):
        load_run(str(out), placement=Placement(dtype="bfloat16"))
    trained(full := tmp_path / "full", base, task, {"peft_config": None})
    tiny_model(task=task, seed=2).save_pretrained(full)
    with pytest.raises(PrefPadError, match="replaced after saving"):
        load_run(str(full))


@pytest.mark.parametrize(("task", "quantized"), [("dpo", False), ("reward", True)])
def test_another_dtype_or_quantization_is_no_mismatch(saved, tmp_path, task, quantized):
    base = str(saved("base", tiny_model(hidden_size=64, head_dim=16)))
    given = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True) if quantized else None}
    trained(tmp_path / "out", base, task, given)
    for dtype, small in (("bfloat16", quantized), ("float16", quantized), ("float32", not quantized)):
        run = load_run(str(tmp_path / "out"), placement=Placement(dtype=dtype, load_in_4bit=small))
        assert run.record.probes.quantized_from == ("float32" if quantized else None)


def test_qlora_is_scored_on_the_weights_of_training_and_another_base_is_refused(prefpad, saved, data, tmp_path):
    base = str(saved("base", tiny_model(hidden_size=64, head_dim=16)))
    given = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True)}
    model = trained(tmp_path / "out", base, with_=given).model.eval()
    assert column(records(prefpad("score", data, "--model", tmp_path / "out")[1]), "logp") == alone(logp_alone, model)
    saved("base", tiny_model(hidden_size=64, head_dim=16, seed=1))
    status, _, err = prefpad("score", data, "--model", tmp_path / "out", "--dtype", "bfloat16")
    assert (status, "other weight files" in err) == (1, True)


def test_a_model_that_magnifies_rounding_is_no_mismatch(tmp_path):
    model = tiny_model("gpt2")
    model.transformer.wte.weight.data[:, 0], model.transformer.ln_f.bias.data[0] = 1, -200  # as in the real GPT-2
    build(tmp_path, with_={"model": model}, loss_type=["cpo"], self_check=False).save_model()
    assert load_run(str(tmp_path), placement=Placement(dtype="bfloat16")).model.dtype == torch.bfloat16


def test_saving_leaves_the_random_state_and_the_mode_and_holds_none_of_the_data(tmp_path):
    first, second = (build(tmp_path / str(seed), rows=text_pairs(6, seed)) for seed in (0, 1))
    first.model.train().register_forward_pre_hook(lambda *_: torch.manual_seed(1) and random.seed(1))
    before = torch.get_rng_state(), random.getstate()
    first.save_model()
    assert torch.equal(torch.get_rng_state(), before[0])
    assert (random.getstate(), all(module.training for module in first.model.modules())) == (before[1], True)
    second.save_model()
    assert run_settings(str(tmp_path / "0")).probes == run_settings(str(tmp_path / "1")).probes is not None


def test_a_pushed_checkpoint_takes_its_record_along(base, tmp_path):
    trainer = trained(out := tmp_path / "out", base, max_steps=2, **SAVING)
    parts_of(trainer).checkpoints.follow_push(out / "checkpoint-1")
    assert run_settings(str(out)) == run_settings(str(out / "checkpoint-1")) != run_settings(str(out / "checkpoint-2"))


def test_a_head_that_is_lost_or_would_be_ignored_is_refused(prefpad, saved, base, data, tmp_path):
    weights = saved("lost", tiny_model(task="reward")) / "model.safetensors"
    save_file({key: value for key, value in load_file(weights).items() if "score" not in key}, weights)
    head, weights = {"v_head.summary.weight": torch.ones(1, 32)}, saved("inside", tiny_model()) / "model.safetensors"
    save_file(load_file(weights) | head, weights)
    save_file(head, saved("beside", tiny_model()) / "value_head.safetensors")
    trained(tmp_path / "unsaved", base, "reward", save_base_model=False)
    weights = tmp_path / "unsaved/adapter_model.safetensors"
    save_file({key: value for key, value in load_file(weights).items() if "score" not in key}, weights)
    cases = {"lost": "lacks its head's score.weight", "inside": "v_head.summary", "beside": "value_head.safetensors"}
    for name, message in (cases | {"unsaved": cases["lost"]}).items():
        status, out, err = prefpad("score", data, "--model", tmp_path / name)
        assert (status, out, message in err) == (1, "", True), err


def test_a_new_reward_head_gets_one_sentence_and_other_missing_weights_their_report(base, tmp_path, caplog, notices):
    modeling_utils.logger.addHandler(caplog.handler)
    try:
        build(tmp_path, "reward", with_={"model": base})
        assert (notices().count("starts with a new one"), "MISSING" in caplog.text) == (1, False)
        weights = tmp_path / "base/model.safetensors"
        save_file({key: value for key, value in load_file(weights).items() if key != "model.norm.weight"}, weights)
        build(tmp_path, "reward", with_={"model": base})
        assert "model.norm.weight" in caplog.text
    finally:
        modeling_utils.logger.removeHandler(caplog.handler)


def test_a_second_model_is_refused_and_rewardbench_is_told_apart(prefpad, base, data, tmp_path):
    status, _, err = prefpad("score", data, "--model", "a", "--model", "b")
    assert (status, "--model is given 2 times" in err) == (1, True)
    extra = {"chosen_model": "a", "rejected_model": "b", "subset": "chat", "id": 1}
    bench = write_rows(tmp_path / "bench.jsonl", [row | extra for row in ROWS])
    assert "as --as-chat --max-length 2048 would" in prefpad("score", bench, "--model", base)[2]
    assert "RewardBench" not in prefpad("score", data, "--model", base)[2]


def test_resuming_another_adapter_or_base_is_refused(saved, base, tmp_path):
    def resume(model=base, settings=None, **adapter):
        given = {"model": model, "peft_config": lora(**adapter) if adapter.get("r", 4) else None}
        trainer = build(tmp_path / "again", with_=given, max_steps=2, **SAVING, **(settings or {}))
        return trainer.train(str(tmp_path / "out/checkpoint-1"))

    trained(tmp_path / "out", base, **SAVING)
    other = str(saved("other", tiny_model(seed=1), tiny_tokenizer()))
    cases = {
        "`lora_alpha` is 8 there and 16 here": {"lora_alpha": 16},
        "`r` is 4 there and 2 here": {"r": 2},
        "`peft_type` is 'LORA' there and None here": {"r": 0},
        "other now has other weight files": {"model": other},
    }
    for message, change in cases.items():
        with pytest.raises(PrefPadError, match=message):
            resume(**change)
    assert resume(other, {"self_check": False}).global_step == 2


@pytest.mark.parametrize(
    ("task", "settings", "change", "message"),
    [
        ("dpo", {"sync_ref_model": True, "ref_model_sync_steps": 1}, {}, "which `sync_ref_model` has moved"),
        (
            *("kto", {"gradient_accumulation_steps": 2}),
            {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1},
            "batches: the batch size on each rank is 2 there and 4 here, and KTO",
        ),
    ],
)
def test_a_resume_that_cannot_equal_the_unbroken_run_is_refused(tmp_path, task, settings, change, message):
    build(tmp_path, task, max_steps=1, **SAVING, **settings).train()
    with pytest.raises(PrefPadError, match=message):
        build(tmp_path, task, max_steps=2, **(SAVING | settings | change)).train(True)
