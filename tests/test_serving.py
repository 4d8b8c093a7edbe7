"""A saved model stops at the end of its turn, and a merged one has all that its base has."""

import json
import shutil

import pytest
import torch
from huggingface_hub import constants
from peft import get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from trl import chat_template_utils

from prefpad.cli import app
from prefpad.models import merging
from prefpad.models.tokenizers import end_tokens, warn_if_endless
from tests.server import chat
from tests.tiny import FAMILIES, TEMPLATE, VOCAB, tiny_model, tiny_tokenizer
from tests.trainers.twins import build, lora

END = "<|tool|>"  # it closes a turn, while the tokenizer's EOS stays </s>
ASK = [{"role": "user", "content": "why"}]


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    """A base model with no template, taught to answer " yes": as a full model, and as an adapter that is merged."""
    folder = tmp_path_factory.mktemp("taught")
    tiny_model(pad_token_id=None).save_pretrained(folder / "base")
    tiny_tokenizer(chat_template=None).save_pretrained(folder / "base")
    (folder / "base/generation_config.json").write_text('{"eos_token_id": 2, "temperature": 0.7, "do_sample": false}')
    replies = {"chosen": " yes", "rejected": " no"}
    rows = [{"prompt": ASK, **{side: [{"role": "assistant", "content": text}] for side, text in replies.items()}}]
    settings = {"chat_template": TEMPLATE.replace("</s>", END + "\n"), "loss_type": "orpo", "learning_rate": 0.02}
    for name, adapter in (("full", None), ("adapter", lora(modules_to_save=["lm_head"]))):
        given = {"model": str(folder / "base"), "processing_class": None, "peft_config": adapter}
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PREFPAD_CACHE", str(folder / "cache"))
            trainer = build(folder / name, rows=rows, with_=given, max_steps=12, **settings)
        trainer.train()
        trainer.save_model()
    app(["merge", str(folder / "adapter"), "-o", str(folder / "merged")], standalone_mode=False)
    return folder


@pytest.mark.parametrize("name", ["full", "merged"])
def test_plain_transformers_stops_at_the_end_of_the_turn(taught, name):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(taught / name), AutoTokenizer.from_pretrained(taught / name)
    prompt = tokenizer.apply_chat_template(ASK, add_generation_prompt=True, return_tensors="pt")
    written = model.generate(**prompt, max_new_tokens=20)[0, prompt.input_ids.shape[1] :]
    assert tokenizer.decode(written) == f" yes{END}"
    assert (model.generation_config.temperature, tokenizer.eos_token) == (0.7, "</s>")


@pytest.mark.slow
@pytest.mark.extended
def test_transformers_serve_stops_at_the_end_of_the_turn(taught, server):
    (choice,) = chat(server, taught / "merged", "why", max_tokens=20)["choices"]
    assert (choice["message"]["content"].strip(), choice["finish_reason"]) == ("yes", "stop")


@pytest.mark.parametrize(
    ("name", "end"),
    [("qwen3", "<|im_end|>"), ("llama3", "<|eot_id|>"), ("gemma", "<end_of_turn>"), ("gptoss", "<|return|>")],
)
def test_the_end_of_a_turn_is_found_in_published_templates(notices, name, end):
    if not (template := getattr(chat_template_utils, f"{name}_chat_template", None)):
        pytest.skip("this TRL does not bundle the template")
    model, tokenizer = tiny_model(), tiny_tokenizer(chat_template=template)
    assert end_tokens(model, tokenizer) == [2]
    warn_if_endless(model, tokenizer)
    tokenizer.add_tokens(["<|im_start|>", "<|end|>", "<think>", "</think>", end], special_tokens=True)
    assert tokenizer.convert_ids_to_tokens(end_tokens(model, tokenizer)) == ["</s>", end]
    warn_if_endless(model, tokenizer)
    assert notices().count("does not learn to stop") == 1


def weights(folder):
    return {key: value for path in folder.glob("*.safetensors") for key, value in load_file(path).items()}


def merged(prefpad, saved, base, *flags, **options):
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), lora(**options))
    adapter = saved("adapter", model, tiny_tokenizer(pad_token="<|tool|>"))
    status, _, err = prefpad("merge", adapter, "-o", adapter.parent / "merged", *flags)
    assert status == 0, err
    return adapter.parent / "merged"


@pytest.mark.parametrize(
    ("family", "extra", "shard"),
    [("qwen3_5_text", "mtp.fc.weight", "5GB"), ("llama", "model.layers.2.eh_proj.weight", "20KB")],
)
def test_weights_that_transformers_skips_or_rounds_are_kept(prefpad, saved, monkeypatch, family, extra, shard):
    monkeypatch.setattr(merging, "_SHARD_SIZE", shard)
    base = saved("base", tiny_model(family).bfloat16())
    exact = next(key for key in weights(base) if key.endswith("layers.0.input_layernorm.weight"))
    stored = weights(base) | {extra: torch.randn(4, 4).bfloat16(), exact: 1 + torch.rand(32) / 10}
    save_file(stored, base / "model.safetensors", {"format": "pt"})
    found = weights(folder := merged(prefpad, saved, base))
    assert {key: value.dtype for key, value in found.items()} == {key: value.dtype for key, value in stored.items()}
    assert torch.equal(found[extra], stored[extra]) and torch.equal(found[exact], stored[exact])
    if shard == "20KB":
        index = json.loads((folder / "model.safetensors.index.json").read_text())
        assert extra in load_file(folder / index["weight_map"][extra])
        assert index["metadata"]["total_size"] == sum(value.nbytes for value in found.values())


def test_old_names_and_a_stored_tied_head_are_no_extra_weights(prefpad, saved):
    base = saved("base", tiny_model("gpt2"))
    stored = {key.removeprefix("transformer."): value for key, value in weights(base).items()}
    old = {"h.0.attn.bias": torch.ones(1), "lm_head.weight": stored["wte.weight"].clone(), "mtp.weight": torch.ones(1)}
    save_file(stored | old, base / "model.safetensors", {"format": "pt"})
    assert weights(merged(prefpad, saved, base)).keys() == {"mtp.weight", *(f"transformer.{key}" for key in stored)}


def test_a_narrower_dtype_spares_what_must_stay_in_fp32(prefpad, saved):
    sizes = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "vocab_size": VOCAB}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("glm4_moe", **FAMILIES["llama"], **sizes))
    bias = model.model.layers[1].mlp.gate.e_score_correction_bias.normal_()
    found = weights(merged(prefpad, saved, saved("base", model), "--dtype", "bfloat16", target_modules=["q_proj"]))
    assert torch.equal(found["model.layers.1.mlp.gate.e_score_correction_bias"], bias)
    assert found["lm_head.weight"].dtype == torch.bfloat16


@pytest.mark.parametrize("cached", [False, True])
def test_the_bases_other_files_are_kept_and_do_not_overrule_training(prefpad, saved, tmp_path, monkeypatch, cached):
    base = saved("base", tiny_model())
    kept = {"tokenizer.model": "pieces", "preprocessor_config.json": '{"size": 3}', "LICENSE": "terms"}
    others = {"special_tokens_map.json": '{"pad_token": "<pad>"}', "chat_template.json": '{"chat_template": "old"}'}
    for name, text in {**kept, **others, "optimizer.pt": ""}.items():
        (base / name).write_text(text)
    if cached:
        repository = tmp_path / "hub/models--owner--name"
        shutil.copytree(base, repository / "snapshots" / (commit := "a" * 40))
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(commit)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repository.parent))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    folder = merged(prefpad, saved, "owner/name" if cached else base)
    assert {name: (folder / name).read_text() for name in kept} == kept
    assert not (folder / "optimizer.pt").exists() and not (folder / "chat_template.json").exists()
    assert AutoTokenizer.from_pretrained(folder).pad_token == "<|tool|>"
    assert json.loads((folder / "special_tokens_map.json").read_text())["pad_token"] == "<|tool|>"


def test_an_eos_that_is_also_the_unknown_token_ends_a_turn(notices):
    warn_if_endless(tiny_model(), tiny_tokenizer(unk_token="</s>"))
    assert not notices()
