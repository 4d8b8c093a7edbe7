"""What a recipe saves works for whoever receives it. transformers, peft and TRL are the oracles, with no arguments."""

import json
import shutil

import pytest
import torch
from datasets import Dataset
from peft import AutoPeftModelForSequenceClassification
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BitsAndBytesConfig,
    pipeline,
)
from trl import GRPOConfig, GRPOTrainer

import prefpad.recipes.run
from prefpad.models.loading import keep_quantized_weights_trainable
from prefpad.recipes import dpo, kto, reward
from tests.encode.samples import write_rows
from tests.stacks import in_this_stack
from tests.tiny import TEMPLATE, VOCAB, logp_alone, reward_alone, text_pairs, tiny_model, tiny_tokenizer
from tests.trainers.twins import QUIET, build, lora

PLAIN = text_pairs(4)
CHAT = [
    {
        "prompt": [{"role": "user", "content": row["prompt"]}],
        "chosen": [{"role": "assistant", "content": row["chosen"].strip()}],
        "rejected": [{"role": "assistant", "content": row["rejected"].strip()}],
    }
    for row in PLAIN
]
SIDES = ("chosen", "rejected")
# A base model's pad id and tokenizer. The template ends a conversation with EOS.
BASES = {
    "pads with EOS": (2, {"pad_token": "</s>"}),
    "adds BOS, no template": (None, {"pad_token": None, "frame": "<s> $A", "chat_template": None}),
    "own pad token": (0, {}),
    "adds BOS and EOS": (0, {"frame": "<s> $A </s>", "chat_template": "<s>" + TEMPLATE}),
}


@pytest.fixture
def run_recipe(saved, tmp_path, mocker):
    """Returns the recipe's trainer, which has saved to `out`."""

    def run(recipe, base, rows, *flags):
        pad, settings = BASES[base]
        folder = saved("base", tiny_model(pad_token_id=pad), tiny_tokenizer(**settings))
        words = ["--model_name_or_path", folder, "--dataset_name", write_rows(tmp_path / "rows.jsonl", rows)]
        words += ["--output_dir", tmp_path / "out", "--max_steps", 2, "--learning_rate", 0.01, "--bf16", False]
        words += ["--validation_pairs", 0, "--save_strategy", "no", "--packing", False, "--use_cpu", True, *flags]
        spy = mocker.spy(prefpad.recipes.run, "train_and_save")
        recipe.main(list(map(str, words)))
        return spy.call_args.args[0]

    return run


def trained_rewards(trainer):
    """Of each pair's two sides, on the ids that it was trained on."""
    model = trainer.model.eval()
    return [reward_alone(model, row[f"{side}_ids"]).item() for row in trainer.train_dataset for side in SIDES]


def rewards_in_grpo(folder, rows, scratch):
    """The rewards of one step of GRPO, in which the policy happens to write each pair's replies."""
    tokenizer, replies = tiny_tokenizer(), {str(row["prompt"]): [] for row in rows}
    for row in rows:
        replies[str(row["prompt"])] += [row[side] for side in SIDES]

    def text(reply):
        return reply if isinstance(reply, str) else reply[0]["content"]

    def rollout(prompts, trainer):
        written = [tokenizer(text(replies[str(prompt)].pop(0)) + "</s>")["input_ids"] for prompt in prompts]
        logprobs = [[0.0] * len(ids) for ids in written]
        return {"prompt_ids": [[1]] * len(prompts), "completion_ids": written, "logprobs": logprobs}

    settings = {"num_generations": 2, "per_device_train_batch_size": 2 * len(rows), "shuffle_dataset": False}
    trainer = GRPOTrainer(
        tiny_model(),
        reward_funcs=str(folder),
        args=GRPOConfig(str(scratch), max_steps=1, save_strategy="no", **in_this_stack(QUIET), **settings),
        train_dataset=Dataset.from_list([{"prompt": row["prompt"]} for row in rows]),
        processing_class=tokenizer,
        rollout_func=rollout,
    )
    found = []
    trainer.reward_funcs[0].register_forward_hook(lambda _, args, output: found.extend(output.logits[:, 0].tolist()))
    trainer.train()
    return found


def texts_of(rows, tokenizer):
    wholes = [row["prompt"] + row[side] for row in rows for side in SIDES]
    return wholes if rows is PLAIN else tokenizer.apply_chat_template(wholes, tokenize=False)


@pytest.mark.sweep(3)
@pytest.mark.parametrize("rows", [PLAIN, CHAT], ids=["plain", "chat"])
@pytest.mark.parametrize("adapted", [True, False], ids=["lora", "full"])
@pytest.mark.parametrize("base", BASES)
def test_a_reward_model_gives_its_trained_rewards_wherever_it_is_called(
    prefpad, run_recipe, tmp_path, base, adapted, rows
):
    trainer = run_recipe(reward, base, rows, "--use_peft", adapted)
    out, expected = tmp_path / "out", pytest.approx(trained_rewards(trainer), abs=1e-4)
    if rows is CHAT:  # so that finishing can be rewarded
        assert trainer.train_dataset[0]["chosen_ids"][-1] == 2 != trainer.model.config.pad_token_id
    assert rewards_in_grpo(out, rows, tmp_path / "grpo") == expected

    tokenizer = AutoTokenizer.from_pretrained(out)
    texts = texts_of(rows, tokenizer)
    classify = pipeline("text-classification", str(out), function_to_apply="none", device="cpu")
    assert [found["score"] for found in classify(texts, batch_size=4)] == expected
    scored = map(json.loads, prefpad("score", tmp_path / "rows.jsonl", "--model", out)[1].splitlines())
    assert [record[f"{side}_reward"] for record in scored for side in SIDES] == expected
    if not adapted:
        return

    batch = tokenizer(texts, padding=True, return_tensors="pt")
    assert AutoPeftModelForSequenceClassification.from_pretrained(out)(**batch).logits[:, 0].tolist() == expected
    assert prefpad("merge", out, "-o", tmp_path / "merged")[0] == 0
    assert rewards_in_grpo(tmp_path / "merged", rows, tmp_path / "grpo") == expected
    moved = shutil.move(out, tmp_path / "moved")
    shutil.rmtree(tmp_path / "base")
    assert AutoModelForSequenceClassification.from_pretrained(moved)(**batch).logits[:, 0].tolist() == expected


@pytest.mark.sweep(3)
@pytest.mark.parametrize("adapted", [True, False], ids=["lora", "full"])
@pytest.mark.parametrize("recipe", [dpo, kto], ids=["dpo", "kto"])
@pytest.mark.parametrize("base", ["adds BOS, no template", "pads with EOS"])
def test_a_language_model_gives_its_trained_scores_and_chats(run_recipe, tmp_path, base, recipe, adapted):
    trainer = run_recipe(recipe, base, CHAT, "--use_peft", adapted, "--per_device_train_batch_size", 4)
    trained, out = trainer.model.eval(), tmp_path / "out"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(out), AutoTokenizer.from_pretrained(out)
    replies = {}
    for row in trainer.train_dataset:
        own = (row[f"{side}_ids"] for side in (*SIDES, "completion") if f"{side}_ids" in row)
        replies.setdefault(tuple(row["prompt_ids"]), []).extend(own)

    question = CHAT[0]["prompt"]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    reply = tokenizer.apply_chat_template(question + CHAT[0]["chosen"])["input_ids"][len(prompt) :]
    assert reply in replies[tuple(prompt)]
    assert reply[-1] in torch.tensor(model.generation_config.eos_token_id).flatten()
    expected = logp_alone(trained, prompt, reply).item()
    assert logp_alone(model, prompt, reply).item() == pytest.approx(expected, abs=1e-4)
    assert expected != pytest.approx(logp_alone(tiny_model(), prompt, reply).item(), abs=1e-2)

    greedy = {"max_new_tokens": 5, "do_sample": False}
    written = trained.generate(input_ids=torch.tensor([prompt]), **greedy)[0, len(prompt) :]
    (answer,) = pipeline("text-generation", str(out), tokenizer=tokenizer, device="cpu")(question, **greedy)
    assert answer["generated_text"][-1]["content"] == tokenizer.decode(written, skip_special_tokens=True)


def saved_adapter(folder, model, with_=None, **settings):
    given = {"model": str(model), "processing_class": None, "peft_config": lora("reward"), **(with_ or {})}
    trainer = build(folder, "reward", with_=given, max_steps=1, packing=False, framing=None, **settings)
    trainer.train()
    trainer.save_model()
    return trainer


def loaded_rewards(folder, trainer):
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    keep_quantized_weights_trainable(model)  # bitsandbytes' kernel for some CPUs takes no layer as narrow as these
    return [reward_alone(model, row[f"{side}_ids"]).item() for row in trainer.train_dataset for side in SIDES]


@pytest.mark.sweep(3)
@pytest.mark.parametrize("kind", ["qlora", "stored in bf16", "gpt2", "mixtral", "bert", "pissa", "added tokens"])
def test_a_reward_adapter_loads_on_the_weights_that_it_was_trained_on(saved, tmp_path, kind):
    model = tiny_model(kind, "reward") if kind in ("gpt2", "mixtral", "bert") else tiny_model(hidden_size=64)
    base, given = saved("base", model.bfloat16() if kind == "stored in bf16" else model), {}
    if kind == "qlora":
        given["quantization_config"] = BitsAndBytesConfig(load_in_4bit=True)
    if kind == "pissa":
        given["peft_config"] = lora("reward", init_lora_weights="pissa")
    if kind == "added tokens":
        given["model"] = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
        given["model"].resize_token_embeddings(model.config.vocab_size + 2)
    trainer = saved_adapter(tmp_path / "out", base, given)
    assert loaded_rewards(tmp_path / "out", trainer) == pytest.approx(trained_rewards(trainer), abs=1e-3)


def test_a_new_pooler_that_the_adapter_does_not_hold_is_kept(prefpad, saved, tmp_path):
    sizes = {"hidden_size": 32, "pooler_hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    config = AutoConfig.for_model("deberta-v2", vocab_size=VOCAB, num_hidden_layers=1, initializer_range=0.2, **sizes)
    trainer = saved_adapter(tmp_path / "out", saved("base", AutoModel.from_config(config)))
    expected = pytest.approx(trained_rewards(trainer), abs=1e-4)
    assert loaded_rewards(tmp_path / "out", trainer) == expected
    assert prefpad("merge", tmp_path / "out", "-o", tmp_path / "merged")[0] == 0
    assert loaded_rewards(tmp_path / "merged", trainer) == expected


def test_the_copy_of_the_base_follows_each_save_and_is_no_part_of_a_later_run(saved, tmp_path):
    def base_of(folder):
        return json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"]

    base, out = saved("base", tiny_model()), tmp_path / "out"
    saved_adapter(out, saved("other", tiny_model(seed=1)))
    trainer = saved_adapter(out, base, save_strategy="steps", save_steps=1)
    assert loaded_rewards(out, trainer) == pytest.approx(trained_rewards(trainer), abs=1e-4)
    assert not (out / "checkpoint-1/config.json").exists()
    saved_adapter(tmp_path / "further", out, {"peft_config": None}, save_base_model=False)
    assert base_of(tmp_path / "further") == str(base)
    saved_adapter(out, base, save_base_model=False)
    assert base_of(out) == str(base)
    assert not {"config.json", "prefpad_base", "model.safetensors.index.json"} & {path.name for path in out.iterdir()}
