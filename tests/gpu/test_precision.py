"""fp16 and its gradient scaler, evaluation in half precision, TF32, and cards without bf16."""

import math

import pytest
import torch
from datasets import Dataset
from transformers.utils.import_utils import enable_tf32

from prefpad import PrefPadDPOConfig, PrefPadError
from prefpad.models.precision import uses_tf32
from tests.gpu.cases import adapter_for, trainer_for
from tests.tiny import text_pairs, tiny_model
from tests.trainers.twins import logged, parts_of

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("method", "options"),
    [("reward", {}), ("dpo", {"modules_to_save": ["lm_head"], "target_modules": ["q_proj"]}), ("dpo", {"bias": "all"})],
    ids=["reward head", "LM head", "biases"],
)
def test_an_adapter_on_fp16_weights_trains_under_the_scaler(tmp_path, method, options):
    model = tiny_model("qwen2", method).half()
    trainer = trainer_for(
        tmp_path, method, with_={"model": model, "peft_config": adapter_for(method, **options)}, fp16=True, max_steps=4
    )
    trainer.accelerator.scaler = torch.amp.GradScaler(init_scale=64.0)
    trainer.train()
    assert logged(trainer)[-1] < logged(trainer)[0]


def test_training_all_of_a_models_fp16_weights_under_the_scaler_is_refused_at_the_start(tmp_path):
    with pytest.raises(PrefPadError, match="must be fp32"):
        trainer_for(
            tmp_path, "reward", with_={"model": tiny_model(task="reward").half(), "peft_config": None}, fp16=True
        )


def test_the_scaler_skips_steps_that_overflow_and_training_goes_on(tmp_path):
    trainer = trainer_for(tmp_path, fp16=True, max_steps=6)
    trainer.accelerator.scaler = scaler = torch.amp.GradScaler(init_scale=2.0**30, backoff_factor=2.0**-12)
    trainer.train()
    first, second, *_, last = logged(trainer)
    assert first == pytest.approx(second, abs=1e-3) and last < first
    assert scaler.get_scale() < 2.0**30


@pytest.mark.parametrize("precompute", [False, True])
@pytest.mark.parametrize("setting", ["bf16_full_eval", "fp16_full_eval"])
def test_evaluation_in_half_precision_works_before_training(flash, tmp_path, setting, precompute):
    given = {
        "peft_config": adapter_for("dpo", init_lora_weights=True),
        "eval_dataset": Dataset.from_list(text_pairs(4)),
    }
    trainer = trainer_for(tmp_path, with_=given, precompute_ref_log_probs=precompute, **{setting: True})
    assert trainer.evaluate()["eval_loss"] == pytest.approx(math.log(2), abs=0.02 if precompute else 1e-3)
    assert parts_of(trainer).engines.packed


@pytest.mark.parametrize(
    ("settings", "stays_on"), [({"bf16": True}, False), ({}, False), ({"tf32": True}, True)], ids=str
)
@pytest.mark.parametrize("earlier", ["none", "ieee"])
def test_compiling_turns_tf32_on_only_if_that_is_asked_for(
    flash, tmp_path, monkeypatch, request, settings, stays_on, earlier
):
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "no")  # an older config sets it, for the rest of the process
    monkeypatch.setattr(torch.backends, "fp32_precision", earlier)  # `tf32=False` leaves "ieee"
    request.addfinalizer(enable_tf32.cache_clear)
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "none"))
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False))
    before = torch.backends.cudnn.conv.fp32_precision
    trainer_for(tmp_path, torch_compile=True, torch_compile_backend="eager", **settings)
    assert uses_tf32() == stays_on
    assert stays_on or (torch.get_float32_matmul_precision(), torch.backends.cudnn.conv.fp32_precision) == (
        "highest",
        before,
    )


def test_a_card_without_bf16_trains_in_fp32_by_default(old_card, tmp_path, notices):
    assert not PrefPadDPOConfig(str(tmp_path)).bf16
    assert "no fast bf16" in notices()


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_card_without_flash_attention_stays_packed_in_fp16(old_card, tmp_path, notices, family):
    losses = []
    for stock in (False, True):
        trainer = trainer_for(tmp_path, stock=stock, family=family, fp16=True, max_steps=2, optim="sgd")
        trainer.accelerator.scaler = torch.amp.GradScaler(init_scale=64.0)
        trainer.train()
        losses.append(logged(trainer) + logged(trainer, "grad_norm"))
    assert "run on the tree, by SDPA" in notices()
    assert losses[0] == pytest.approx(losses[1], rel=0.02)
