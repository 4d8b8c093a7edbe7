"""Whatever a trainer saved, `score`, `verify` and the trainers load it as it was in training."""

import shutil

import pytest
import torch
from huggingface_hub import constants
from peft import get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, BitsAndBytesConfig
from trl.trainer.utils import use_adapter

from prefpad import PrefPadError
from tests import test_score_and_verify as commands
from tests.test_score_and_verify import alone, column, records
from tests.tiny import FAMILIES, VOCAB, logp_alone, tiny_model, tiny_tokenizer
from tests.trainers.twins import build, logged, lora

data = commands.data

TEXT = {**FAMILIES["llama"], "vocab_size": VOCAB, "initializer_range": 0.2}
VISION = {"hidden_size": 16, "intermediate_size": 16}
HYBRID = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
MULTIMODAL = {
    "qwen3_5": {
        "text_config": {**TEXT, **HYBRID, "layer_types": ["linear_attention", "full_attention"]},
        "vision_config": {**VISION, "depth": 1, "num_heads": 2, "out_hidden_size": 32},
    },
    "mistral3": {
        "text_config": {**TEXT, "model_type": "mistral"},
        "vision_config": {**VISION, "model_type": "pixtral", "num_hidden_layers": 1, "num_attention_heads": 2},
        "image_token_index": VOCAB - 1,
    },
}


def trained(folder, **given):
    trainer = build(folder, with_={"processing_class": None, **given}, max_steps=1, learning_rate=1e-2)
    trainer.train()
    trainer.save_model()
    return trainer.model.eval()


def assert_scores_as_trained(prefpad, data, name, model, reference=None):
    status, out, err = prefpad("score", data, "--model", name)
    assert status == 0, err
    assert column(records(out), "logp") == alone(logp_alone, model)
    with use_adapter(model, reference):
        assert column(records(out), "ref_logp") == alone(logp_alone, model)
    assert all(abs(record["margin"]) > 1e-4 for record in records(out))


@pytest.mark.parametrize(("family", "text_only"), [("qwen3_5", False), ("qwen3_5", True), ("mistral3", False)])
@pytest.mark.sweep(2)
def test_an_adapter_on_a_multimodal_checkpoint(prefpad, saved, data, tmp_path, family, text_only):
    torch.manual_seed(0)
    base = saved("base", AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **MULTIMODAL[family])))
    given = AutoModelForCausalLM.from_pretrained(base) if text_only else str(base)
    model = trained(tmp_path / "out", model=given, peft_config=lora(target_modules=["q_proj", "up_proj"]))
    assert_scores_as_trained(prefpad, data, tmp_path / "out", model)
    again = build(tmp_path / "again", with_={"model": str(tmp_path / "out"), "processing_class": None}).model
    assert type(again.get_base_model()) is type(model.get_base_model())


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}, {"trainable_token_indices": [VOCAB + 1]}]
)
def test_an_adapter_with_added_tokens(prefpad, saved, data, tmp_path, options, tied):
    base = AutoModelForCausalLM.from_pretrained(saved("base", tiny_model(tie_word_embeddings=tied)))
    base.resize_token_embeddings(VOCAB + 2)
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<new>", "<newer>"])
    model = get_peft_model(base, lora(**options)).eval()
    assert_scores_as_trained(prefpad, data, saved("out", model, tokenizer), model)


def test_a_continued_adapter_is_scored_against_the_one_that_it_started_from(prefpad, saved, data, tmp_path):
    first = get_peft_model(AutoModelForCausalLM.from_pretrained(saved("base", tiny_model())), lora())
    model = trained(tmp_path / "out", model=str(saved("sft", first)))
    assert_scores_as_trained(prefpad, data, tmp_path / "out", model, "ref")
    assert prefpad("verify", "--model", tmp_path / "out")[0] == 0


def test_a_cached_hub_adapter_loads_offline(prefpad, saved, data, tmp_path, monkeypatch):
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(saved("base", tiny_model())), lora()).eval()
    repository, commit = tmp_path / "hub/models--someone--adapter", "1" * 40
    model.save_pretrained(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    assert_scores_as_trained(prefpad, data, "someone/adapter", model)


def test_an_adapter_that_does_not_attach_whole_is_an_error(prefpad, saved, data, tmp_path):
    base = saved("base", tiny_model())
    adapter = saved("adapter", get_peft_model(AutoModelForCausalLM.from_pretrained(base), lora()))
    weights = shutil.copytree(adapter, tmp_path / "cut") / "adapter_model.safetensors"
    save_file(dict(list(load_file(weights).items())[1:]), weights)
    cases = [
        ("has no place for 14 of its weights", saved("shallow", tiny_model(num_hidden_layers=1)), adapter),
        ("lacks 1 weights", base, weights.parent),
        ("size mismatch", saved("wide", tiny_model(intermediate_size=96)), adapter),
        ("Target modules", saved("other", tiny_model("gpt2")), adapter),
    ]
    for cause, model, on in cases:
        for command in ("score", "verify"):
            status, _, err = prefpad(command, data, "--model", model, "--adapter", on)
            assert (status, "does not attach whole" in err, cause in err) == (1, True, True), err
    with pytest.raises(PrefPadError, match="does not attach whole"):
        build(tmp_path, with_={"model": str(weights.parent)})
    with pytest.raises(PrefPadError, match="adapter of a language model, and a reward model is needed"):
        build(tmp_path, "reward", with_={"model": str(adapter)})


@pytest.mark.parametrize("task", ["dpo", "reward"])
def test_qlora_in_bf16_keeps_small_updates_and_continues_from_the_saved_values(saved, tmp_path, task):
    def qlora(model, **given):
        given |= {"model": str(model), "quantization_config": BitsAndBytesConfig(load_in_4bit=True)}
        settings = {"bf16": True, "model_init_kwargs": {"dtype": "bfloat16"}, "learning_rate": 1e-5, "max_steps": 1}
        trainer = build(tmp_path / "out", task, with_=given, **settings)
        return trainer, lambda: torch.cat([p.flatten() for p in trainer.model.parameters() if p.requires_grad])

    trainer, weights = qlora(saved("base", tiny_model(hidden_size=64, head_dim=16)), peft_config=lora(task))
    before = weights()
    trainer.train()
    trainer.save_model()
    assert logged(trainer, "grad_norm")[0] > 0
    assert (weights() != before).float().mean() > 0.99
    head = 64 if task == "reward" else 0  # it is loaded in the model's dtype
    assert (qlora(tmp_path / "out")[1]() != weights()).sum() <= head
