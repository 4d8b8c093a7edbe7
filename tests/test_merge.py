"""`prefpad merge`: what plain transformers loads from its folder scores as the trained model did."""

import json
import re

import pytest
import torch
from peft import PeftModel, PromptTuningConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BitsAndBytesConfig,
)

from tests.encode.samples import write_rows
from tests.tiny import TEMPLATE, VOCAB, logp_alone, reward_alone, text_pairs, tiny_model, tiny_tokenizer
from tests.trainers.twins import build, lora

PROMPT, REPLY = [5, 270, 41], [280, 9, 2]


@pytest.fixture
def merge(prefpad, tmp_path):
    def run(adapter, *flags):
        status, out, err = prefpad("merge", adapter, "-o", tmp_path / "merged", *flags)
        assert status == 0, err
        assert not {"adapter_config.json", ".partial"} & {path.name for path in (tmp_path / "merged").iterdir()}
        return tmp_path / "merged", float(re.search(r"from the adapter by (\S+)", out)[1])

    return run


@pytest.fixture
def adapter(saved):
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(saved("base", tiny_model())), lora())
    return saved("adapter", model)


def trained(folder, task, base, **given):
    given = {"model": str(base), "processing_class": None, "peft_config": lora(task), **given}
    trainer = build(folder, task, with_=given, max_steps=1, system_prompt="Be brief.", chat_template=TEMPLATE + " ")
    trainer.train()
    trainer.save_model()
    return trainer.model.eval()


def close(value):
    return pytest.approx(value.item(), abs=1e-4)


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_5_text"])
@pytest.mark.sweep(2)
def test_a_language_model_keeps_its_scores_template_and_pad_token(merge, saved, tmp_path, family):
    base = saved("base", tiny_model(family, pad_token_id=None), tiny_tokenizer(pad_token=None))
    model = trained(tmp_path / "out", "dpo", base)
    folder, gap = merge(tmp_path / "out")
    merged, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    assert logp_alone(merged, PROMPT, REPLY).item() == close(logp_alone(model, PROMPT, REPLY))
    assert gap < 1e-4
    assert tokenizer.chat_template == TEMPLATE + " "
    assert tokenizer.pad_token_id == merged.generation_config.pad_token_id == merged.config.pad_token_id == 2
    assert json.loads((folder / "prefpad_settings.json").read_text())["encoding"]["system_prompt"] == "Be brief."


def test_a_reward_model_loads_with_no_arguments_and_reads_a_padded_batch_at_its_last_tokens(merge, saved, tmp_path):
    model = trained(
        tmp_path / "out", "reward", saved("base", tiny_model(pad_token_id=2), tiny_tokenizer(pad_token="</s>"))
    )
    folder, _ = merge(tmp_path / "out")
    merged, tokenizer = (
        AutoModelForSequenceClassification.from_pretrained(folder),
        AutoTokenizer.from_pretrained(folder),
    )
    texts = [" yes</s>", " the cat sat on the mat</s>"]
    rewards = merged(**tokenizer(texts, padding=True, return_tensors="pt")).logits[:, 0].tolist()
    assert rewards == [close(reward_alone(model, tokenizer(text).input_ids)) for text in texts]


@pytest.mark.parametrize(
    ("task", "kind", "nested"), [("dpo", "fp4", False), ("dpo", "nf4", True), ("reward", "nf4", False)]
)
@pytest.mark.sweep(2)
def test_qlora_is_merged_into_the_weights_that_it_was_trained_on(merge, saved, tmp_path, task, kind, nested):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=nested)
    base = saved("base", tiny_model(hidden_size=64, head_dim=16))
    model = trained(tmp_path / "out", task, base, quantization_config=config)
    builder = AutoModelForCausalLM if task == "dpo" else AutoModelForSequenceClassification

    def score(model):
        return logp_alone(model, PROMPT, REPLY) if task == "dpo" else reward_alone(model, PROMPT + REPLY)

    merged = builder.from_pretrained(merge(tmp_path / "out")[0])
    assert score(merged).item() == pytest.approx(score(model).item(), abs=1e-3)
    assert "quantization_config" not in merged.config.to_dict()
    original = builder.from_pretrained(merge(tmp_path / "out", "--no-load-in-4bit", "--overwrite")[0])
    on_original = PeftModel.from_pretrained(builder.from_pretrained(base, num_labels=1), tmp_path / "out")
    assert score(original).item() == close(score(on_original)) != score(model).item()


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"trainable_token_indices": [VOCAB + 1]},
        {"target_modules": ["embed_tokens", "q_proj"]},
        {"target_modules": ["lm_head"], "use_dora": True},
    ],
)
@pytest.mark.sweep(2)
def test_added_tokens_and_a_changed_embedding_or_head(merge, saved, notices, options, tied):
    base = AutoModelForCausalLM.from_pretrained(saved("base", tiny_model(tie_word_embeddings=tied)))
    base.resize_token_embeddings(VOCAB + 2)
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([f"<new{number}>" for number in range(VOCAB + 2 - len(tokenizer))])
    model = get_peft_model(base, lora(**options)).eval()
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight) * weight.requires_grad
    folder, _ = merge(saved("out", model, tokenizer))
    merged, reply = AutoModelForCausalLM.from_pretrained(folder), [VOCAB + 1, VOCAB, 2]
    lost = "target_modules" in options and not tied  # peft then saves only the layer that is targeted
    assert notices().count("so those are random") == lost
    assert (logp_alone(merged, PROMPT, reply).item() == close(logp_alone(model, PROMPT, reply))) != lost
    assert len(AutoTokenizer.from_pretrained(folder)) == merged.config.vocab_size == VOCAB + 2
    assert merged.config.tie_word_embeddings == (tied and options.keys() <= {"trainable_token_indices"})


def test_an_encoder_decoder(merge, saved):
    base = AutoModelForSeq2SeqLM.from_pretrained(saved("base", tiny_model("t5")))
    model = get_peft_model(base, lora(task_type="SEQ_2_SEQ_LM")).eval()
    merged = AutoModelForSeq2SeqLM.from_pretrained(merge(saved("out", model))[0])
    assert logp_alone(merged, PROMPT, REPLY).item() == close(logp_alone(model, PROMPT, REPLY))


@pytest.mark.parametrize(
    ("family", "task"),
    [*((name, "dpo") for name in ("gemma2", "gpt_oss", "mixtral", "qwen3_5", "lfm2", "t5")), ("roberta", "reward")],
)
@pytest.mark.sweep(2)
def test_a_merge_in_bf16_comes_near(merge, saved, family, task):
    builder = type(base := tiny_model(family, task).bfloat16())
    kind = {"task_type": "SEQ_2_SEQ_LM"} if family == "t5" else {}
    model = get_peft_model(builder.from_pretrained(saved("base", base), dtype="float32"), lora(task, **kind)).eval()
    merged = builder.from_pretrained(merge(saved("out", model), "--dtype", "bfloat16")[0])
    assert merged.dtype == torch.bfloat16
    score = (lambda m: logp_alone(m, PROMPT, REPLY)) if task == "dpo" else (lambda m: reward_alone(m, PROMPT))
    assert abs(score(merged.float()) - score(model)) < abs(score(base.float()) - score(model)) / 3


def test_a_base_that_is_stored_in_4_bits_is_restored(merge, saved):
    name, config = saved("base", tiny_model(hidden_size=64, head_dim=16)), BitsAndBytesConfig(load_in_4bit=True)
    stored = saved("small", AutoModelForCausalLM.from_pretrained(name, quantization_config=config, device_map="cpu"))
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(stored, device_map="cpu"), lora()).train()
    merged = AutoModelForCausalLM.from_pretrained(merge(saved("out", model))[0])
    assert logp_alone(merged, PROMPT, REPLY).item() == close(logp_alone(model, PROMPT, REPLY))


@pytest.mark.parametrize("start", [True, "pissa"])
@pytest.mark.sweep(2)
def test_a_light_update_of_a_bf16_base_keeps_its_margins(merge, saved, notices, tmp_path, start):
    base = saved("base", tiny_model().bfloat16())
    given = {"model": str(base), "peft_config": lora(init_lora_weights=start)}
    trainer = build(tmp_path / "out", with_=given, max_steps=1, learning_rate=1e-4, packing=False)
    trainer.train()
    trainer.save_model()

    def change(model):
        return (
            logp_alone(model.eval(), PROMPT, REPLY) - logp_alone(tiny_model().bfloat16().float(), PROMPT, REPLY)
        ).item()

    merged = AutoModelForCausalLM.from_pretrained(merge(tmp_path / "out")[0])
    assert merged.dtype == torch.float32
    assert change(merged) == pytest.approx(change(trainer.model), rel=0.02)
    asked = AutoModelForCausalLM.from_pretrained(merge(tmp_path / "out", "--dtype", "bfloat16", "--overwrite")[0])
    assert asked.dtype == torch.bfloat16
    assert notices().count("part of the training is lost") == 1


def test_an_update_that_bf16_holds_stays_in_bf16(merge, saved):
    base = AutoModelForCausalLM.from_pretrained(saved("base", tiny_model().bfloat16()))
    large = saved("out", get_peft_model(base, lora(target_modules=["lm_head"], lora_alpha=32)))
    assert AutoModelForCausalLM.from_pretrained(merge(large)[0]).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("content", "cause"), [("{", "Expecting"), ("{}", "lacks 'version'"), ('{"version": 99}', "from a newer prefpad")]
)
def test_settings_that_cannot_be_read_are_not_passed_over(prefpad, adapter, tmp_path, content, cause):
    (adapter / "prefpad_settings.json").write_text(content)
    status, _, err = prefpad("merge", adapter, "-o", tmp_path / "merged")
    assert (status, "prefpad_settings.json" in err, cause in err) == (1, True, True)


def test_a_merge_that_scores_otherwise_is_not_kept(prefpad, adapter, tmp_path, monkeypatch):
    monkeypatch.setattr(PeftModel, "merge_and_unload", lambda self, **options: self.unload(), raising=False)
    status, _, err = prefpad("merge", adapter, "-o", tmp_path / "merged")
    assert (status, "was not kept" in err, (tmp_path / "merged").exists()) == (1, True, False)


def test_a_folder_is_replaced_only_on_request_and_keeps_its_other_files(prefpad, merge, adapter, tmp_path):
    tiny_model(seed=1).save_pretrained(folder := tmp_path / "merged", max_shard_size="20KB")
    (folder / "notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    status, _, err = prefpad("merge", adapter, "-o", folder)
    assert (status, "--overwrite" in err) == (1, True)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    merge(adapter, "--overwrite")
    assert [path.name for path in folder.glob("model*")] == ["model.safetensors"]
    assert (folder / "notes.txt").read_text() == "mine"


def test_a_base_that_has_moved_is_named_with_model(prefpad, merge, adapter, tmp_path):
    assert merge(adapter, "--model", moved := (tmp_path / "base").rename(tmp_path / "moved"))[1] < 1e-4
    data = write_rows(tmp_path / "a.jsonl", text_pairs(2))
    for command in ("score", "verify"):
        assert prefpad(command, data, "--model", moved, "--adapter", adapter)[0] == 0


def test_what_cannot_be_merged_is_explained(prefpad, adapter, saved, tmp_path):
    base, new = tmp_path / "base", tmp_path / "new"
    virtual = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    tuned = saved("tuned", get_peft_model(AutoModelForCausalLM.from_pretrained(base), virtual))
    biased = saved("biased", get_peft_model(AutoModelForCausalLM.from_pretrained(base), lora(lora_bias=True)))
    cases = {
        "has no bias. Load it as an adapter": [biased, "-o", tmp_path / "empty"],
        "is not an adapter": [base, "-o", new],
        "There is no folder outputs/gone": ["outputs/gone", "-o", new],
        "There is no such folder": ["./gone", "-o", new],
        "holds virtual tokens": [tuned, "-o", new],
        "holds the model": [adapter, "-o", base, "--overwrite"],
        "holds an adapter": [adapter, "-o", adapter, "--overwrite"],
        "is a file": [adapter, "-o", base / "config.json"],
        "does not attach whole": [adapter, "-o", new, "--model", saved("other", tiny_model("gpt2"))],
    }
    for message, words in cases.items():
        status, _, err = prefpad("merge", *words)
        assert (status, message in err) == (1, True), err
    assert not new.exists()
