"""The reward trainer: equal to TRL where TRL is right, and right where it is not."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from trl.trainer.reward_trainer import DataCollatorForPreference

from prefpad import PrefPadCollator, PrefPadError
from tests.tiny import reward_alone, text_pairs, tiny_model, tiny_tokenizer
from tests.trainers.twins import assert_same_step, build, lora, one_step, parts_of

SCORED = [{**row, "score_chosen": 2.0 + index, "score_rejected": 1.5} for index, row in enumerate(text_pairs(6))]
WITH_MARGINS = [{**row, "margin": 0.5 + index} for index, row in enumerate(text_pairs(6))]
FRAMES = {
    "bert": {"frame": "<s> $A </s>", "cls_token": "<s>", "sep_token": "</s>", "eos_token": None, "chat_template": None},
    "t5": {"frame": "$A </s>", "bos_token": None, "chat_template": None},
}


def trained_rewards(trainer):
    """The sequences of the first batch, and the rewards that the trainer's own pass gives them."""
    batch = next(iter(trainer.get_train_dataloader()))
    trainer.model.eval()
    with torch.no_grad():
        rewards = trainer.compute_loss(trainer.model, batch, return_outputs=True)[1].logits[:, 0]
    return [
        ids[real].tolist() for ids, real in zip(batch["input_ids"], batch["attention_mask"].bool(), strict=True)
    ], rewards


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neo"])
@pytest.mark.parametrize("adapted", [False, True], ids=["full", "lora"])
def test_loss_gradients_and_metrics_equal_trls(tmp_path, family, adapted):
    settings = {"family": family, "rows": WITH_MARGINS, "center_rewards_coefficient": 0.1}
    ours, theirs = (
        build(tmp_path, "reward", stock=stock, with_={"peft_config": lora("reward")} if adapted else {}, **settings)
        for stock in (False, True)
    )
    assert_same_step(one_step(ours), one_step(theirs))
    assert parts_of(ours).engines.packed == (family != "gpt_neo")


@pytest.mark.parametrize(
    "collator", [DataCollatorForPreference(0), PrefPadCollator(tiny_tokenizer())], ids=["trl", "ours"]
)
def test_a_given_collator_gets_whole_sequences_and_margins(tmp_path, collator):
    ours = build(tmp_path, "reward", rows=WITH_MARGINS, with_={"data_collator": collator})
    assert_same_step(one_step(ours), one_step(build(tmp_path, "reward", stock=True, rows=WITH_MARGINS)))


def test_scores_become_margins_only_on_request(tmp_path):
    asked = one_step(build(tmp_path, "reward", rows=SCORED, margin_from_scores=True))
    assert_same_step(asked, one_step(build(tmp_path, "reward", stock=True, rows=WITH_MARGINS)))
    assert_same_step(one_step(build(tmp_path, "reward", rows=SCORED)), one_step(build(tmp_path, "reward", stock=True)))


def test_a_pair_with_no_margin_is_named_before_training(tmp_path):
    with pytest.raises(PrefPadError, match=r'row 0: "score_chosen" is missing'):
        build(tmp_path, "reward", margin_from_scores=True)
    with pytest.raises(PrefPadError, match=r'row 2: "margin" is missing'):
        build(tmp_path, "reward", rows=[*WITH_MARGINS[:2], {**WITH_MARGINS[2], "margin": None}])


@pytest.mark.parametrize("pad", ["</s>", None])
@pytest.mark.parametrize("adapted", [False, True], ids=["full", "lora"])
def test_with_pad_equal_to_eos_the_saved_model_gives_the_rewards_of_training(tmp_path, pad, adapted):
    tiny_model("llama", "reward", pad_token_id=2).save_pretrained(tmp_path / "base")
    tiny_tokenizer(pad_token=pad).save_pretrained(tmp_path / "base")
    given = {
        "model": str(tmp_path / "base"),
        "processing_class": None,
        "peft_config": lora("reward") if adapted else None,
    }
    trainer = build(tmp_path / "out", "reward", with_=given, max_steps=2)
    trainer.train()
    trainer.save_model()
    sequences, rewards = trained_rewards(trainer)
    assert all(ids[-1] == 2 for ids in sequences)

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    saved = AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(torch.stack([reward_alone(saved, ids) for ids in sequences]), rewards)
    torch.testing.assert_close(
        saved(**tokenizer.pad({"input_ids": sequences}, return_tensors="pt")).logits[:, 0], rewards
    )
    at_eos = saved.score(saved.model(torch.tensor(sequences[:1])).last_hidden_state[0, -1])
    torch.testing.assert_close(at_eos[0], rewards[0])


def test_an_adapter_keeps_its_base_models_pad_token_where_no_sequence_ends_with_it(tmp_path):
    tokenizer = tiny_tokenizer(
        pad_token="</s>", chat_template="{% for m in messages %}{{ m.content }}</s>.{% endfor %}"
    )
    given = {"processing_class": tokenizer, "peft_config": lora("reward")}
    trainer = build(tmp_path, "reward", with_=given, as_chat=True)
    assert tokenizer.pad_token_id == trainer.model.config.pad_token_id == 2
    sequences, rewards = trained_rewards(trainer)
    torch.testing.assert_close(torch.stack([reward_alone(trainer.model, ids) for ids in sequences]), rewards)


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta", "t5"])
def test_encoders_are_padded_and_keep_their_special_tokens_when_cut(tmp_path, family, notices):
    rows = [*text_pairs(5), {"prompt": "Q:", "chosen": " a </s> cat", "rejected": " a dog"}]
    tokenizer = tiny_tokenizer(**FRAMES.get(family, FRAMES["bert"]))
    trainer = build(tmp_path, "reward", family=family, rows=rows, with_={"processing_class": tokenizer}, max_length=14)
    sequences, rewards = trained_rewards(trainer)
    assert max(map(len, sequences)) == 14
    assert all(ids[-1] == 2 != ids[-2] for ids in sequences)
    torch.testing.assert_close(torch.stack([reward_alone(trainer.model, ids) for ids in sequences]), rewards)
    assert "Batches are padded for the model: it is an encoder" in notices()
    assert one_step(trainer)[1]


def test_a_model_whose_rewards_depend_on_padding_is_refused(tmp_path, notices):
    settings = {"family": "fnet", "activation_checkpointing": False}
    with pytest.raises(PrefPadError, match="Even padded, the model scores a batch differently"):
        build(tmp_path, "reward", **settings)
    build(tmp_path, "reward", self_check=False, **settings)
    assert "Even padded" in notices()


def test_an_adapter_with_the_wrong_task_still_trains_the_head(tmp_path):
    trainer = build(tmp_path, "reward", with_={"peft_config": lora("dpo")})
    assert any("score" in name for name in one_step(trainer)[1])
