"""What the trainers take as data and as models, and what they refuse."""

import json
import math

import pytest
import torch
from datasets import Dataset, IterableDataset
from peft import get_peft_model
from transformers import BitsAndBytesConfig

from prefpad import PrefPadCollator, PrefPadDPOTrainer, PrefPadError
from prefpad.data import open_source
from prefpad.encode.prepared import prepare_into
from prefpad.encode.settings import EncodeSettings
from prefpad.models.loading import loading
from prefpad.stack import release
from tests.tiny import logp_alone, text_pairs, tiny_model, tiny_tokenizer
from tests.trainers.twins import QUIET, assert_same_gradients, assert_same_step, build, logged, lora, one_step, parts_of


@pytest.fixture
def pairs_file(tmp_path):
    path = tmp_path / "pairs.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in text_pairs(6)))
    return path


@pytest.fixture
def saved_model(tmp_path):
    tiny_model(hidden_size=64, intermediate_size=128, head_dim=16).save_pretrained(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    return str(tmp_path / "base")


def test_a_file_a_stream_a_prepared_folder_and_token_ids_train_alike(tmp_path, pairs_file, tokenizer):
    expected = one_step(build(tmp_path, stock=True))
    folder = prepare_into(tmp_path / "ready", open_source(pairs_file), tokenizer, EncodeSettings()).folder
    ids = build(tmp_path, stock=True).train_dataset.select_columns(["prompt_ids", "chosen_ids", "rejected_ids"])
    for data in (str(pairs_file), pairs_file, Dataset.from_list(text_pairs(6)).to_iterable_dataset(), folder, ids):
        assert_same_step(one_step(build(tmp_path, with_={"train_dataset": data}, max_steps=1)), expected)


def test_a_prepared_folder_is_refused_with_other_settings_and_left_untouched(tmp_path, pairs_file, tokenizer):
    folder = prepare_into(tmp_path / "ready", open_source(pairs_file), tokenizer, EncodeSettings()).folder
    before = sorted(folder.iterdir())
    with pytest.raises(PrefPadError, match="`max_length` is 1024 there and 64 here"):
        build(tmp_path, with_={"train_dataset": folder}, max_length=64)
    build(tmp_path, with_={"train_dataset": folder}, validation_pairs=1, precompute_ref_log_probs=True).evaluate()
    assert sorted(folder.iterdir()) == before


def test_both_trainers_share_the_cache_and_report_counts_for_each_dataset(tmp_path, notices):
    rows = [*text_pairs(6), {"prompt": "Q", "chosen": " a", "rejected": " a"}]
    build(tmp_path, rows=rows, with_={"eval_dataset": Dataset.from_list(text_pairs(4, seed=1))}, max_length=20)
    assert "Train data, dataset: 7 rows" in notices()
    assert "1 identical replies (dataset, row 6)" in notices()
    assert "to fit 20 tokens" in next(line for line in notices().splitlines() if line.startswith("Eval data"))
    build(tmp_path, "reward", rows=rows, max_length=20)
    assert "Train data, dataset (cached): 7 rows" in notices()


@pytest.mark.parametrize("streaming", [False, True])
def test_validation_pairs_are_held_out_of_training(tmp_path, streaming):
    data = Dataset.from_list(text_pairs(30))
    trainer = build(
        tmp_path,
        with_={"train_dataset": data.to_iterable_dataset() if streaming else data},
        validation_pairs=4,
        max_steps=1,
    )
    trained, held = ([row["origin_number"] for row in part] for part in (trainer.train_dataset, trainer.eval_dataset))
    assert (len(held), sorted(trained + held)) == (4, list(range(30)))
    assert trainer.evaluate()["eval_loss"] > 0


def test_an_endless_stream_is_read_only_as_far_as_needed(tmp_path):
    def endless():
        while True:
            yield from text_pairs(6)

    trainer = build(tmp_path, with_={"train_dataset": IterableDataset.from_generator(endless)}, max_steps=3)
    trainer.train()
    assert len(logged(trainer)) == 3


def test_other_columns_reach_a_given_collator_when_asked(tmp_path):
    seen, collate = [], PrefPadCollator(tiny_tokenizer())
    rows = [{"prompt": "Q", "chosen": "", "rejected": " a"}, *text_pairs(3)]
    rows = [{**row, "topic": index} for index, row in enumerate(rows)]
    given = {"data_collator": lambda batch: seen.extend(batch) or collate(batch)}
    one_step(build(tmp_path, rows=rows, with_=given, remove_unused_columns=False))
    assert sorted((row["origin_number"], row["topic"]) for row in seen) == [(1, 1), (2, 2), (3, 3)]


def test_a_collator_with_inputs_of_its_own_takes_trls_path(tmp_path, notices):
    def with_types(rows, collate=PrefPadCollator(tiny_tokenizer())):  # noqa: B008
        batch = collate(rows)
        return {**batch, "token_type_ids": batch["completion_mask"]}

    ours, theirs = (build(tmp_path, stock=s, family="gpt2", with_={"data_collator": with_types}) for s in (False, True))
    assert_same_step(one_step(ours), one_step(theirs))
    assert "The collator adds ['token_type_ids']" in notices()


def test_user_and_tool_turns_inside_a_reply_are_not_scored(tmp_path, tokenizer):
    turns = [("assistant", "a cat"), ("tool", "red mat"), ("assistant", "yes")]
    reply = [{"role": role, "content": text} for role, text in turns]
    rows = [{"prompt": [{"role": "user", "content": "why"}], "chosen": reply, "rejected": reply[2:]}]
    ids = lambda text: tokenizer(text)["input_ids"]  # noqa: E731
    start, model = "<|user|>why</s><|assistant|>", tiny_model()
    first = logp_alone(model, ids(start), ids("a cat</s>"))
    second = logp_alone(model, ids(f"{start}a cat</s><|tool|>red mat</s><|assistant|>"), ids("yes</s>"))
    assert one_step(build(tmp_path, rows=rows))[2]["logps/chosen"] == pytest.approx((first + second).item(), rel=1e-5)


def test_ids_beyond_the_embedding_are_refused_at_set_up(tmp_path):
    with pytest.raises(PrefPadError, match=r"Token id \d+ in dataset, row 0 is outside the model's vocabulary of 270"):
        build(tmp_path, with_={"model": tiny_model(vocab_size=270)})


def test_a_loss_that_is_not_finite_stops_training_and_names_the_row(tmp_path, tokenizer):
    rows = [*text_pairs(5), {"prompt": "Q:", "chosen": " a <|tool|>", "rejected": " no"}]
    trainer = build(tmp_path, rows=rows)
    with torch.no_grad():
        trainer.model.model.embed_tokens.weight[tokenizer.convert_tokens_to_ids("<|tool|>")] = torch.nan
    with pytest.raises(PrefPadError, match=r"The loss is nan at step 1, on dataset, row 5\. "):
        trainer.train()
    assert trainer.model.lm_head.weight.isfinite().all()


def test_a_model_that_exists_only_in_memory_is_its_own_reference(tmp_path):
    model = tiny_model()
    model.config._name_or_path = str(tmp_path / "nowhere")
    trainer = build(tmp_path, with_={"model": model})
    assert one_step(trainer)[0] == pytest.approx(math.log(2))
    assert trainer.ref_model is not model


def test_the_collators_tokenizer_serves_and_none_at_all_is_explained(tmp_path, tokenizer):
    assert (
        build(tmp_path, with_={"processing_class": None, "data_collator": PrefPadCollator(tokenizer)}).processing_class
        is tokenizer
    )
    with pytest.raises(PrefPadError, match="pass its tokenizer as `processing_class`"):
        build(tmp_path, with_={"processing_class": None})


def test_an_adapter_with_no_tokenizer_files_trains_further_by_name(tmp_path, saved_model):
    adapted = get_peft_model(type(tiny_model()).from_pretrained(saved_model), lora())
    adapted.save_pretrained(tmp_path / "adapter")
    by_name = build(tmp_path, with_={"model": str(tmp_path / "adapter"), "processing_class": None})
    assert_same_step(one_step(by_name), one_step(build(tmp_path, stock=True, with_={"model": adapted})))


def test_no_config_and_no_gpu_is_enough(tmp_path, monkeypatch, saved_model, pairs_file):
    monkeypatch.chdir(tmp_path)
    assert PrefPadDPOTrainer(saved_model, train_dataset=pairs_file).train().global_step == 3


def test_hub_kernels_that_are_out_of_reach_are_not_blamed_on_the_models_name(mocker):
    kernels = pytest.importorskip("kernels", exc_type=ImportError)
    mocker.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(PrefPadError, match=r"offline mode.*set USE_HUB_KERNELS=NO"), loading("model", "base"):
        kernels.get_kernel("prefpad-tests/absent", version=1)


def test_a_plain_trl_config_is_packed(tmp_path, saved_model, pairs_file):
    from trl import DPOConfig

    trainer = PrefPadDPOTrainer(saved_model, args=DPOConfig(str(tmp_path), **QUIET), train_dataset=pairs_file)
    assert parts_of(trainer).engines.packed


@pytest.mark.skipif(release("trl") < (1, 20), reason="an older TRL rounds the adapter to bf16")
def test_qlora_gradients_are_unchanged_by_an_evaluation(tmp_path, saved_model):
    def gradients(stock):
        quantized = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        given = {"model": saved_model, "quantization_config": quantized, "peft_config": lora(init_lora_weights=True)}
        trainer = build(tmp_path, stock=stock, with_=given, model_init_kwargs={"device_map": "cpu"})
        if not stock:
            trainer.evaluate(Dataset.from_list(text_pairs(2)))
        return one_step(trainer)[1]

    assert_same_gradients(gradients(stock=False), gradients(stock=True), 1e-4)


def test_max_length_is_lowered_to_the_models_positions(tmp_path, notices):
    trainer = build(tmp_path, with_={"model": tiny_model("gpt2", n_positions=20)}, packing=False, pad_to_multiple_of=16)
    assert one_step(trainer)[0] == pytest.approx(math.log(2))
    assert max(trainer.train_dataset["length"]) == 20
    assert "`max_length` is lowered from 1024 to 20" in notices()


@pytest.mark.parametrize(
    ("loss", "message"), [("exo_pair", "Label smoothing must be"), ("sigmiod", "Unknown loss type")]
)
def test_a_setting_that_trl_refuses_is_a_prefpad_error(tmp_path, loss, message):
    with pytest.raises(PrefPadError, match=message):
        build(tmp_path, loss_type=[loss]).train()


@pytest.mark.parametrize("compiled", ["model", "ref_model"])
def test_a_model_that_the_user_compiled_trains_as_in_trl(tmp_path, compiled):
    def step(stock):
        models = {"model": tiny_model(), "ref_model": tiny_model(seed=1)}
        models[compiled] = torch.compile(models[compiled], backend="eager")
        return one_step(build(tmp_path, stock=stock, with_=models))

    assert_same_step(step(stock=False), step(stock=True))
