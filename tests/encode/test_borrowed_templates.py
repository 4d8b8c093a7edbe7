"""`chat_template` by name. The oracle is `from_pretrained` and `generate`, on what the trainer saved."""

import pytest
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer

from prefpad import PrefPadError
from prefpad.encode.settings import TURNS_REVISION, EncodeSettings
from prefpad.models.tokenizers import use_chat_template
from tests.encode.agents import tokenizer_for
from tests.encode.samples import chat, trl_template, turns
from tests.encode.test_every_template import NAMES, rendered
from tests.tiny import tiny_model, tiny_tokenizer
from tests.trainers.twins import build, parts_of


@pytest.mark.parametrize(("adapter", "given"), [(True, "name"), (True, "model"), (True, "text"), (False, "name")])
def test_a_base_model_learns_to_chat_and_stops(saved, tmp_path, adapter, given):
    has_marker = given != "name"
    tokenizer = tokenizer_for("qwen2_5") if has_marker else tiny_tokenizer()
    tokenizer.chat_template = None
    base = saved("base", tiny_model(vocab_size=len(tokenizer)), tokenizer)
    source = saved("instruct", tiny_model(), tokenizer_for("qwen2_5")) if given == "model" else "qwen2_5"
    source = trl_template(source) if given == "text" else source
    peft = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM") if adapter else None
    trainer = build(
        tmp_path / "run",
        rows=[chat("system:no", "why", chosen="the cat")],
        with_={"model": str(base), "processing_class": None, "peft_config": peft},
        chat_template=str(source),
        **{"loss_type": "sft", "learning_rate": 1e-2, "max_steps": 15, "self_check": False},
    )
    trainer.train()
    trainer.save_model()
    model, tokenizer = (kind.from_pretrained(tmp_path / "run") for kind in (AutoModelForCausalLM, AutoTokenizer))
    inputs = tokenizer.apply_chat_template(turns("system:no", "why"), add_generation_prompt=True, return_tensors="pt")
    text = tokenizer.decode(model.generate(**inputs, max_new_tokens=20)[0])
    assert text.startswith("<|im_start|>system") and text.endswith("<|im_start|>assistant\nthe cat</s>")


def test_an_earlier_run_of_an_adapter_resumes_with_the_template_as_it_was_given(tmp_path):
    given = {"peft_config": LoraConfig(task_type="CAUSAL_LM")}
    trainer = build(tmp_path, rows=[chat("why")], with_=given, chat_template=trl_template("qwen2_5"), self_check=False)
    assert "<|im_end|>" not in trainer.processing_class.chat_template
    assert parts_of(trainer).data.follow(EncodeSettings(revision=TURNS_REVISION - 1), 42)
    assert trainer.processing_class.chat_template == trl_template("qwen2_5")


def test_a_template_that_ends_where_the_model_stops_is_taken_as_it_is(saved):
    tokenizer = tokenizer_for("gemma3")
    model = tiny_model(vocab_size=len(tokenizer))
    model.generation_config.eos_token_id = [2, tokenizer.convert_tokens_to_ids("<end_of_turn>")]
    use_chat_template(tokenizer, "gemma3_training.jinja", str(saved("model", model, tokenizer)))
    assert tokenizer.chat_template == trl_template("gemma3_training")


@pytest.mark.sweep(20)
@pytest.mark.parametrize("name", NAMES)
def test_every_template_ends_a_reply_with_the_models_own_token(name):
    tokenizer = tiny_tokenizer()
    use_chat_template(tokenizer, name)
    assert "</s>" in rendered(turns("Ask0", "Say0"), tokenizer).partition("Say0")[2]
    assert not rendered(turns("Ask0"), tokenizer).endswith("</s>")


def test_a_wrong_name_gets_close_ones_and_a_model_needs_a_template(saved, tokenizer):
    with pytest.raises(PrefPadError, match="such as qwen2_5"):
        use_chat_template(tokenizer, "Qwen2.5")
    with pytest.raises(PrefPadError, match="has no chat template"):
        use_chat_template(tokenizer, str(saved("base", tiny_model(), tiny_tokenizer(chat_template=None))))
