"""The special tokens around a model's text: those that it was trained with, or that its own tokenizer gives."""

import json

import pytest
import torch
from datasets import Dataset
from tokenizers.processors import TemplateProcessing
from transformers import AutoModelForSequenceClassification, AutoTokenizer, LlamaTokenizer

from prefpad import PrefPadError
from tests.encode.samples import write_rows
from tests.test_handover import CHAT, SIDES, trained_rewards
from tests.test_score_and_verify import column, records
from tests.tiny import reward_alone, text_pairs, tiny_model, tiny_tokenizer
from tests.trainers.twins import build, lora

ROWS = text_pairs(4)
SPIDER = {
    "prompt": "How many legs does a spider have?",
    "chosen": "A spider has eight legs.",
    "rejected": "Paris is the capital of France.",
}


@pytest.fixture
def data(tmp_path):
    return write_rows(tmp_path / "pairs.jsonl", ROWS)


def pair_tokenizer(family="bert"):
    """BERT tells its segments apart by their type, and RoBERTa by two separators."""
    names = ["input_ids", "attention_mask", *(["token_type_ids"] if family == "bert" else [])]
    tokenizer = tiny_tokenizer(
        cls_token="<s>", sep_token="</s>", eos_token=None, chat_template=None, model_input_names=names
    )
    pair = "<s> $A </s> $B:1 </s>:1" if family == "bert" else "<s> $A </s> </s> $B </s>"
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A </s>", pair, [("<s>", 1), ("</s>", 2)])
    return tokenizer


def by_transformers(folder, texts):
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    rewards = [model(**tokenizer(*each, return_tensors="pt")).logits.item() for each in texts]
    return pytest.approx(rewards, abs=1e-4)


def segments(rows):
    return [(row["prompt"], row[side]) for row in rows for side in SIDES]


def joined(rows):
    return [(prompt + reply,) for prompt, reply in segments(rows)]


def scored(prefpad, data, model, *flags):
    status, out, err = prefpad("score", data, "--model", model, *flags)
    assert status == 0, err
    return column(records(out), "reward")


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_a_cross_encoder_gets_two_segments(prefpad, saved, data, tmp_path, family):
    folder = saved("judge", tiny_model(family, "reward"), pair_tokenizer(family))
    assert scored(prefpad, data, folder) == by_transformers(folder, segments(ROWS))
    assert scored(prefpad, data, folder, "--framing", "trl") == by_transformers(folder, joined(ROWS))
    questions = [(row["prompt"][0]["content"], row[side][0]["content"]) for row in CHAT for side in SIDES]
    assert scored(prefpad, write_rows(tmp_path / "chat.jsonl", CHAT), folder) == by_transformers(folder, questions)

    replies = [{"prompt": row["prompt"], "replies": [row[side] for side in SIDES]} for row in ROWS]
    words = [write_rows(tmp_path / "replies.jsonl", replies), "--model", folder, "--scores", tmp_path / "scores.jsonl"]
    assert prefpad("rank", *words)[0] == 0
    ranked = [score for row in records((tmp_path / "scores.jsonl").read_text()) for score in row["scores"]]
    assert ranked == by_transformers(folder, segments(ROWS))


@pytest.mark.extended
def test_a_published_cross_encoder_gives_its_own_scores(prefpad, tmp_path):
    found = scored(prefpad, write_rows(tmp_path / "spider.jsonl", [SPIDER]), "cross-encoder/ms-marco-MiniLM-L6-v2")
    assert found == pytest.approx([10.12, -11.30], abs=0.01)


@pytest.mark.sweep(2)
@pytest.mark.parametrize("cut", ["start", "middle", "end"])
def test_a_cut_prompt_keeps_the_tokens_between_the_segments(saved, tmp_path, cut):
    folder = saved("judge", tiny_model("roberta", "reward"), pair_tokenizer("roberta"))
    given = {"model": str(folder), "processing_class": None}
    rows = [{"prompt": " the cat" * 20, "chosen": " yes", "rejected": " no"}]
    trainer = build(tmp_path, "reward", rows=rows, with_=given, framing=None, max_length=12, prompt_truncation=cut)
    ids = trainer.train_dataset[0]["chosen_ids"]
    assert (len(ids), ids[0], ids[-4:]) == (12, 1, [2, 2, *pair_tokenizer().encode(" yes")[1:]])


@pytest.mark.sweep(2)
@pytest.mark.parametrize("adapted", [True, False])
def test_a_cross_encoder_is_trained_further_on_its_segments(prefpad, saved, data, tmp_path, adapted):
    folder, out = saved("judge", tiny_model("bert", "reward"), pair_tokenizer()), tmp_path / "out"
    given = {"model": str(folder), "processing_class": None, "peft_config": lora("reward") if adapted else None}
    trainer = build(out, "reward", rows=ROWS, with_=given, framing=None, max_steps=1)
    trainer.train()
    trainer.save_model()
    assert trained_rewards(trainer) == by_transformers(out, segments(ROWS))
    assert scored(prefpad, data, out) == by_transformers(out, segments(ROWS))


@pytest.mark.sweep(2)
@pytest.mark.parametrize("record", ["version 2", "none"])
@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_model_from_an_earlier_release_keeps_its_trained_rewards(prefpad, saved, tmp_path, family, record):
    tokenizer = pair_tokenizer() if family == "bert" else tiny_tokenizer("<s> $A")
    base, out = saved("base", tiny_model(family, "reward"), tokenizer), tmp_path / "out"
    given = {"model": str(base), "processing_class": None, "peft_config": lora("reward")}
    as_it_was = {"framing": "trl", "as_chat": False, "save_base_model": False}
    trainer = build(out, "reward", rows=[SPIDER], with_=given, **as_it_was)
    trainer.save_model()
    stored = json.loads((out / "prefpad_settings.json").read_text())
    del stored["reference"], stored["encoding"]["framing"], stored["encoding"]["revision"]
    (out / "prefpad_settings.json").write_text(json.dumps(stored | {"version": 2}))
    if record == "none":
        (out / "prefpad_settings.json").unlink()
    texts = [SPIDER["prompt"] + SPIDER[side] + (tokenizer.eos_token or "") for side in SIDES]
    expected = [reward_alone(trainer.model.eval(), tokenizer.encode(text)).item() for text in texts]
    data = write_rows(tmp_path / "spider.jsonl", [SPIDER])
    assert prefpad("merge", out, "-o", tmp_path / "merged")[0] == 0
    for folder in (out, tmp_path / "merged"):
        assert scored(prefpad, data, folder) == pytest.approx(expected, abs=1e-4)


def test_a_resumed_run_keeps_its_framing(tmp_path):
    def run(folder, framing, checkpoint=None):
        given = {"processing_class": tiny_tokenizer("<s> $A")}
        settings = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1, "packing": False}
        trainer = build(tmp_path / folder, "reward", with_=given, framing=framing, **settings)
        trainer.train(checkpoint)
        trainer.save_model()
        return trainer.model.state_dict()

    unbroken = run("first", "trl")
    torch.testing.assert_close(run("again", None, str(tmp_path / "first/checkpoint-1")), unbroken)
    assert AutoTokenizer.from_pretrained(tmp_path / "again").encode("a")[0] == 1


def test_plain_text_that_was_prepared_for_dpo_is_not_trained_on_with_its_eos(prefpad, saved, data, tmp_path):
    base, chat = saved("base", tiny_model()), write_rows(tmp_path / "chat.jsonl", CHAT)

    def last_token(source, task, framing=None):
        folder = tmp_path / f"{source.stem}-{task}"
        assert prefpad("prepare", source, "--model", base, "--task", task, "-o", folder)[0] == 0
        trainer = build(tmp_path, "reward", with_={"train_dataset": str(folder)}, framing=framing, packing=False)
        return trainer.train_dataset[0]["chosen_ids"][-1]

    with pytest.raises(PrefPadError, match="--task reward"):
        last_token(data, "dpo")
    assert last_token(data, "reward") == tiny_tokenizer().encode(ROWS[0]["chosen"])[-1]
    assert last_token(data, "dpo", "trl") == last_token(chat, "dpo") == 2


def test_segments_are_refused_where_the_tokenizer_has_none(prefpad, saved, data):
    status, _, err = prefpad(
        "score", data, "--model", saved("judge", tiny_model(task="reward")), "--framing", "segments"
    )
    assert (status, "between two texts" in err) == (1, True)


def sentencepiece():
    letters = ["<unk>", "<s>", "</s>", "▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    return LlamaTokenizer(vocab={piece: at for at, piece in enumerate(letters)}, merges=[], add_bos_token=True)


@pytest.mark.sweep(3)
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("make", [lambda: tiny_tokenizer(chat_template=None), sentencepiece], ids=["bpe", "pieces"])
def test_the_saved_fallback_template_gives_the_ids_of_training(tmp_path, make, streamed):
    call = {"type": "function", "function": {"name": "add", "arguments": {"é": "<1>"}}}
    prompt = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Add them."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "4"},
    ]
    reply = [{"role": "assistant", "content": "It is 4.", "reasoning_content": "Read it."}]
    tools = [{"type": "function", "function": {"name": "add", "description": "Adds."}}]
    row = {"prompt": prompt, "chosen": reply, "rejected": CHAT[0]["rejected"], "tools": tools}
    rows = Dataset.from_list([{name: json.dumps(value) for name, value in row.items()}])
    given = {"processing_class": make(), "train_dataset": rows.to_iterable_dataset() if streamed else rows}
    trainer = build(tmp_path, with_=given, max_steps=1, packing=False)
    trainer.save_model()
    trained, tokenizer = next(iter(trainer.train_dataset)), AutoTokenizer.from_pretrained(tmp_path)
    asked = tokenizer.apply_chat_template(prompt, tools=tools, add_generation_prompt=True)["input_ids"]
    assert asked == torch.as_tensor(trained["prompt_ids"]).tolist()
    assert tokenizer.apply_chat_template(prompt + reply, tools=tools)["input_ids"] == [*asked, *trained["chosen_ids"]]


def test_a_model_that_saw_no_conversation_gets_no_template(tmp_path):
    build(tmp_path, with_={"processing_class": tiny_tokenizer(chat_template=None)}, packing=False).save_model()
    assert AutoTokenizer.from_pretrained(tmp_path).chat_template is None
