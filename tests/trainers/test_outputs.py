"""The model stays an ordinary one, in memory and on disk."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, TrainerCallback

from prefpad import PrefPadError
from tests.tiny import VOCAB, tiny_model
from tests.trainers.twins import assert_same_step, build, logged, lora, one_step

PROMPTS = {
    "input_ids": torch.tensor([[0, 0, 9, 8], [5, 6, 7, 8]]),
    "attention_mask": torch.tensor([[0, 0, 1, 1], [1] * 4]),
}


def generated(model):
    return model.eval().generate(**PROMPTS, max_new_tokens=6, do_sample=False, use_cache=True).tolist()


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_generate_works_during_and_after_training_as_in_a_plain_model(tmp_path, family):
    outputs = []

    class Generate(TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            outputs.append(generated(model))

    trainer = build(tmp_path, family=family, with_={"callbacks": [Generate()]}, max_steps=2)
    trainer.train()
    trainer.save_model()
    plain = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    assert outputs[-1] == generated(trainer.model) == generated(plain)
    assert trainer.model.config._attn_implementation == tiny_model(family).config._attn_implementation
    assert "prefpad" not in (tmp_path / "config.json").read_text()


def test_the_log_counts_tokens_computed_against_padded_slots(tmp_path):
    rows = [{"prompt_ids": [5] * 10, "chosen_ids": [6, 7, 8], "rejected_ids": [6, 9]}]
    trainer = build(tmp_path, rows=rows, max_steps=2)
    trainer.train()
    assert (logged(trainer, "tokens/computed")[:2], logged(trainer, "tokens/padded")[:2]) == ([14, 28], [26, 52])


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
@pytest.mark.sweep(2)
def test_a_padded_vocabulary_changes_nothing_that_can_be_seen(tmp_path, family):
    settings = {"family": family, "max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    plain, padded = build(tmp_path / "a", **settings), build(tmp_path / "b", pad_vocab_to_multiple_of=128, **settings)
    model = padded.model
    assert len(model.get_input_embeddings().weight) == len(model.lm_head.weight) == 384
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == (family != "llama")
    plain.train()
    padded.train()
    assert logged(padded) == pytest.approx(logged(plain), rel=1e-4)
    assert generated(model) == generated(plain.model)
    assert model(**PROMPTS, labels=PROMPTS["input_ids"]).logits.shape[-1] == VOCAB

    loaded = type(model).from_pretrained(tmp_path / "b/checkpoint-4")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())
    resumed = build(tmp_path / "b", pad_vocab_to_multiple_of=128, **settings)
    resumed.train(str(tmp_path / "b/checkpoint-2"))
    assert logged(resumed) == pytest.approx(logged(plain), rel=1e-4)


def test_a_padded_vocabulary_under_lora_equals_trl(tmp_path):
    padded = build(tmp_path, with_={"peft_config": lora()}, pad_vocab_to_multiple_of=128)
    assert_same_step(one_step(padded), one_step(build(tmp_path, stock=True, with_={"peft_config": lora()})))


def test_a_half_written_checkpoint_is_never_resumed_from(tmp_path, notices):
    build(tmp_path, max_steps=2, save_strategy="steps", save_steps=1).train()
    state = tmp_path / "checkpoint-2/trainer_state.json"
    state.write_text(state.read_text()[:100])
    with pytest.raises(PrefPadError, match="checkpoint-2 is not a whole checkpoint"):
        build(tmp_path, max_steps=3).train(str(state.parent))
    build(tmp_path, max_steps=3).train(True)
    assert f"Resuming from {tmp_path / 'checkpoint-1'}" in notices()
    with pytest.raises(PrefPadError, match="no whole checkpoint"):
        build(tmp_path / "empty").train(True)


def test_a_save_that_fails_leaves_the_previous_model_whole(tmp_path):
    trainer = build(tmp_path, max_steps=1)
    trainer.save_model()
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    trainer.train()
    trainer.args.unsavable = lambda: None  # the arguments are written last, after the weights
    with pytest.raises(Exception, match="local object"):
        trainer.save_model()
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_the_chat_template_that_was_trained_with_is_saved(tmp_path):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    trainer = build(tmp_path, chat_template=template, as_chat=True)
    trainer.save_model()
    assert (tmp_path / "chat_template.jinja").read_text() == template
    assert json.loads((tmp_path / "config.json").read_text())["vocab_size"] == VOCAB
