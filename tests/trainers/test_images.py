"""Training on images: against stock TRL where it can do the same, and otherwise against each sequence alone."""

import json
import runpy
from collections import Counter
from itertools import combinations
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset, IterableDataset

from prefpad import PrefPadCollator, PrefPadError
from prefpad.encode.settings import EARLIER_REVISION, REVISION
from prefpad.engine import tower
from prefpad.models.loading import load_model
from prefpad.models.tokenizers import load_processor
from prefpad.recipes import dpo
from prefpad.trainers.setup import check_image_attention
from tests.tiny_vision import (
    IN_LANGUAGE_MODEL,
    MODELS,
    PACKED,
    freeze_tower,
    image_pairs,
    picture,
    score_alone,
    tiny_processor,
    tiny_vlm,
    tower_inputs,
)
from tests.trainers.twins import (
    assert_same_gradients,
    assert_same_step,
    build,
    logged,
    lora,
    one_step,
    parts_of,
    passes_of,
    peak_memory,
)

ROOT = Path(__file__).resolve().parents[2]
SIDES = ("chosen", "rejected")


def trainer_of(folder, family="llava", task="dpo", *, with_=None, rows=None, reference=True, **settings):
    given = {"processing_class": tiny_processor(family), **(with_ or {})}
    given.setdefault("model", tiny_vlm(family, task))
    if reference and task != "reward" and "peft_config" not in given:
        given.setdefault("ref_model", tiny_vlm(family, seed=1))
    return build(folder, task, rows=rows or image_pairs(), with_=given, **settings)


def scores_alone(model, family, rows):
    processor = tiny_processor(family)
    return [torch.stack([score_alone(model, processor, row, side) for row in rows]) for side in SIDES]


def assert_dpo_step_is_that_of_sequences_alone(trainer, family, rows, tolerance=2e-4):
    loss, gradients, _ = one_step(trainer)
    model = tiny_vlm(family)
    (chosen, rejected), known = scores_alone(model, family, rows), scores_alone(tiny_vlm(family, seed=1), family, rows)
    expected = -F.logsigmoid(0.1 * (chosen - rejected - known[0] + known[1])).mean()
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=tolerance)
    wanted = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    assert_same_gradients(gradients, wanted, tolerance)
    seeing = [name for name in wanted if "language_model" not in name and "text_model" not in name]
    assert_same_gradients(
        *({name: each[name] for name in seeing if "lm_head" not in name} for each in (gradients, wanted)), tolerance
    )


@pytest.mark.parametrize("family", PACKED)
@pytest.mark.sweep(3)
def test_each_family_is_packed_and_its_trained_tower_gets_the_right_gradient(tmp_path, notices, family):
    trainer = trainer_of(tmp_path, family, pad_to_multiple_of=8)
    passes = passes_of(trainer)
    trainer.aux_loss_enabled = False
    assert_dpo_step_is_that_of_sequences_alone(trainer, family, image_pairs())
    assert "Packing is on for the model" in notices() and [seen.rows for seen in passes] == [1]


def test_a_groups_replies_share_their_images(tmp_path):
    third = [{"role": "assistant", "content": [{"type": "text", "text": "the red mat"}]}]
    row = image_pairs()[0]
    pairs = [{**row, "chosen": a, "rejected": b} for a, b in combinations((row["chosen"], row["rejected"], third), 2)]
    trainer = trainer_of(tmp_path, rows=pairs, group_loss="pairs")
    assert len(trainer.train_dataset) == 1
    assert_dpo_step_is_that_of_sequences_alone(trainer, "llava", pairs)


def test_sft_with_images_is_the_mean_over_the_replies_tokens(tmp_path):
    trainer = trainer_of(tmp_path, task="sft", reference=False)
    tokens = (next(iter(trainer.get_train_dataloader()))["labels"] != -100).sum()
    loss, gradients, _ = one_step(trainer)
    model = tiny_vlm("llava")
    (expected := -scores_alone(model, "llava", image_pairs())[0].sum() / tokens).backward()
    assert loss == pytest.approx(expected.item(), rel=2e-4)
    assert_same_gradients(gradients, {n: p.grad for n, p in model.named_parameters() if p.grad is not None}, 2e-4)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_padded_rows_get_their_positions_and_masks(tmp_path, family):
    assert_dpo_step_is_that_of_sequences_alone(trainer_of(tmp_path, family, packing=False), family, image_pairs())


def test_a_stream_and_a_given_collator_of_ours_are_packed_too(tmp_path):
    stream = Dataset.from_list(image_pairs()).to_iterable_dataset()
    given = {"train_dataset": stream, "data_collator": PrefPadCollator(tiny_processor()), "processing_class": None}
    passes = passes_of(trainer := trainer_of(tmp_path, with_=given, max_steps=1))
    assert_dpo_step_is_that_of_sequences_alone(trainer, "llava", image_pairs())
    assert [seen.rows for seen in passes] == [1]


@pytest.mark.parametrize("place", ["column", "message"])
def test_a_streams_images_are_seen_wherever_its_rows_hold_them(tmp_path, place):
    rows = image_pairs()[:2]

    def streamed():
        for row in rows:
            (image,) = row["images"]
            replies = {side: row[side] for side in SIDES}
            if place == "column":
                yield {"img": image, "prompt": row["prompt"], **replies}
            else:
                parts = [{"type": "image", "image": image}, row["prompt"][0]["content"][1]]
                yield {"prompt": [{"role": "user", "content": parts}], **replies}

    trainer = trainer_of(tmp_path, with_={"train_dataset": IterableDataset.from_generator(streamed)}, max_steps=1)
    passes = passes_of(trainer)
    assert_dpo_step_is_that_of_sequences_alone(trainer, "llava", rows)
    assert [seen.rows for seen in passes] == [1]


def test_another_family_trains_padded_and_the_log_says_why(tmp_path, notices):
    assert_dpo_step_is_that_of_sequences_alone(trainer_of(tmp_path, "llava_next"), "llava_next", image_pairs())
    assert "because prefpad cannot pack the images of a llava_next model" in notices()


def test_a_rejected_reply_may_see_another_image_of_any_size(tmp_path):
    rows = [
        {**row, "rejected": row["chosen"], "rejected_images": [picture(7, size)]}
        for row, size in zip(image_pairs(), [(32, 24), (16, 16)], strict=False)
    ]
    assert_dpo_step_is_that_of_sequences_alone(trainer_of(tmp_path, "qwen3_vl", rows=rows), "qwen3_vl", rows)
    with pytest.raises(PrefPadError, match="KTO cannot take `rejected_images`"):
        trainer_of(tmp_path, task="kto", rows=rows)


@pytest.mark.parametrize("loss", [["sigmoid", "sft", "ipo"], ["aot"]])
def test_dpo_equals_trl_also_with_our_collator_in_trls_trainer(tmp_path, loss):
    def step(stock, **more):
        given = {"peft_config": lora(), **more}
        return one_step(trainer_of(tmp_path, "qwen2_5_vl", stock=stock, with_=given, loss_type=loss))

    expected = step(stock=True)
    assert_same_step(step(stock=False), expected)
    assert_same_step(step(stock=True, data_collator=PrefPadCollator(tiny_processor("qwen2_5_vl"))), expected)


def labelled_rows():
    return [
        {"images": row["images"], "prompt": row["prompt"], "completion": row[SIDES[at % 2]], "label": not at % 2}
        for at, row in enumerate(image_pairs())
    ]


@pytest.mark.parametrize(("family", "seeds"), [("qwen3_vl", (0, 1)), ("llava_next", (1, 0))])
def test_kto_equals_trl_with_a_live_and_a_precomputed_reference(tmp_path, family, seeds):
    def step(rows=None, **settings):
        given = {"model": tiny_vlm(family, seed=seeds[0]), "ref_model": tiny_vlm(family, seed=seeds[1])}
        return one_step(trainer_of(tmp_path, family, "kto", rows=rows or labelled_rows(), with_=given, **settings))

    order = Dataset.from_dict({"at": range(5)}).shuffle(seed=42)["at"]  # TRL shuffles only text
    expected = step([labelled_rows()[at] for at in order], stock=True)
    assert expected[2]["kl"] > 0
    assert_same_step(step(), expected, 1e-4)
    assert_same_step(step(precompute_ref_log_probs=True), expected, 1e-4)


def test_losses_without_a_reference_predict_no_prompt_that_holds_an_image(tmp_path):
    rows = image_pairs()[:4]
    orpo, cpo = (one_step(trainer_of(tmp_path, rows=rows, reference=False, loss_type=n))[2] for n in ("orpo", "cpo"))
    assert orpo["nll_loss"] == pytest.approx(cpo["nll_loss"])
    assert cpo["logps/chosen"] == pytest.approx(scores_alone(tiny_vlm(), "llava", rows)[0].mean().item(), rel=1e-5)


def test_a_loss_fn_reads_the_rows_own_columns(tmp_path):
    rows = [{**row, "weight": float(at)} for at, row in enumerate(image_pairs())]
    given = {"loss_fn": lambda pairs: -pairs.chosen.logps * pairs.numbers("weight"), "reference_free": True}
    loss, _, _ = one_step(trainer_of(tmp_path, rows=rows, with_=given, reference=False))
    assert loss == pytest.approx(
        (-scores_alone(tiny_vlm(), "llava", rows)[0] * torch.arange(5)).mean().item(), rel=1e-5
    )


@pytest.mark.parametrize("family", ["llava", "gemma3"])
def test_a_reward_model_is_made_of_a_checkpoint_and_saved_with_its_processor(tmp_path, family):
    original = tiny_vlm(family)
    for part in (original, tiny_processor(family)):
        part.save_pretrained(tmp_path / "base")
    given = {"model": str(tmp_path / "base"), "processing_class": None}
    trainer = trainer_of(tmp_path, family, "reward", with_=given)
    torch.testing.assert_close(trainer.model.model.state_dict(), original.model.state_dict())
    loss, gradients, _ = one_step(trainer)
    trainer.save_model(tmp_path / "saved")
    model = load_model(str(tmp_path / "saved"), reward=True)
    chosen, rejected = scores_alone(model, family, image_pairs())
    (expected := -F.logsigmoid(chosen - rejected).mean()).backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    assert_same_gradients(gradients, {n: p.grad for n, p in model.named_parameters() if p.grad is not None}, 1e-4)
    assert type(load_processor(str(tmp_path / "saved"))) is type(tiny_processor(family))


@pytest.mark.parametrize("adapter", [True, False])
def test_a_frozen_tower_sees_each_image_once_for_both_models_and_all_epochs(tmp_path, adapter):
    def run(stock):
        given = {"model": freeze_tower(tiny_vlm()), "ref_model": freeze_tower(tiny_vlm())}
        given = {"peft_config": lora(target_modules=IN_LANGUAGE_MODEL)} if adapter else given
        settings = {"num_train_epochs": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
        trainer = trainer_of(tmp_path, stock=stock, with_=given, optim="sgd", learning_rate=0.05, **settings)
        seen = [tower_inputs(model) for model in (trainer.model, trainer.ref_model) if model is not None]
        trainer.train()
        return logged(trainer), sum(map(sum, seen))

    (losses, images), (expected, _) = run(stock=False), run(stock=True)
    assert losses == pytest.approx(expected, rel=1e-4) and images == 4


def test_features_stay_within_their_bound_and_go_when_the_tower_changes(tmp_path, notices):
    trainer = trainer_of(tmp_path, with_={"peft_config": lora(target_modules=IN_LANGUAGE_MODEL)})
    cache = tower.FeatureCache(room=2 * 400)
    for key in range(3):
        cache.put(key, tower.Features(torch.zeros(1, 1, 100), None))
    cache.put(3, tower.Features(torch.zeros(1, 1, 1).expand(1, 1, 1 << 27), None))
    assert [cache.get(key) is not None for key in range(4)] == [True, True, False, True]
    assert "The features of 2 images fill" in notices()

    rows = Dataset.from_list(image_pairs())
    trainer.evaluate(rows)
    trainer.model.model.model.multi_modal_projector.linear_1.weight.data.mul_(2)
    expected = scores_alone(trainer.model, "llava", image_pairs())[0].mean().item()
    assert trainer.evaluate(rows)["eval_logps/chosen"] == pytest.approx(expected, rel=1e-5)


def test_the_reference_cache_follows_the_images_content_and_the_processors_settings(tmp_path, notices):
    def known(rows, mean=0.5):
        processor = tiny_processor()
        processor.image_processor.image_mean = [mean] * 3
        trainer = trainer_of(tmp_path, rows=rows, with_={"processing_class": processor}, precompute_ref_log_probs=True)
        found, reference = trainer.train_dataset["ref_chosen_logps"][0], tiny_vlm(seed=1)
        assert found == pytest.approx(score_alone(reference, processor, rows[0], "chosen").item(), rel=1e-5)
        return notices().count("come from the cache")

    first, second = ([row] for row in image_pairs()[:2])
    assert [known(first), known(second), known(first, mean=0.1), known(first)] == [0, 0, 0, 1]


def test_the_reference_cache_follows_the_revision_of_the_pixels(tmp_path, notices, monkeypatch):
    for revision in (EARLIER_REVISION, REVISION, REVISION):
        monkeypatch.setattr("prefpad.encode.images.REVISION", revision)
        trainer_of(tmp_path, rows=image_pairs()[:1], precompute_ref_log_probs=True)
    assert notices().count("come from the cache") == 1


def test_images_are_decoded_in_the_loaders_workers_and_whole_logits_still_see_them(tmp_path):
    seen = []
    given = {"compute_metrics": lambda found: seen.append(found.predictions) or {}}
    trainer = trainer_of(tmp_path, "idefics3", with_=given, dataloader_num_workers=1)
    batch = next(iter(trainer.get_train_dataloader()))
    assert not any(callable(image._inputs) for row in batch["prompt_images"].rows for image in row)
    trainer.args.dataloader_num_workers, rows = 0, Dataset.from_list(image_pairs())
    trainer.evaluate(rows)
    trainer_of(tmp_path, "idefics3", stock=True, with_=given).evaluate(rows)
    torch.testing.assert_close(seen[0][:4, :30], seen[1][:4, :30], atol=1e-4, rtol=1e-4)


def test_a_subclass_and_a_collator_of_ones_own_get_what_trl_gives_them(tmp_path, notices):
    from trl.trainer.dpo_trainer import DataCollatorForVisionPreference

    def reading_pixels(trainer):
        class Reading(trainer):
            def compute_loss(self, model, inputs, *args, **kwargs):
                return super().compute_loss(model, inputs, *args, **kwargs) + inputs["pixel_values"].mean()

        return Reading

    expected = one_step(trainer_of(tmp_path, stock=True, subclass=reading_pixels))
    assert_same_step(one_step(trainer_of(tmp_path, subclass=reading_pixels)), expected)
    assert "Reading overrides `compute_loss`, which may read a batch's `pixel_values`" in notices()
    given = {"data_collator": DataCollatorForVisionPreference(tiny_processor())}
    assert_same_step(one_step(trainer_of(tmp_path, subclass=reading_pixels, with_=given)), expected)
    assert "The images take TRL's own path" in notices()


def test_the_self_check_notices_images_that_are_packed_wrongly(tmp_path, monkeypatch, notices):
    monkeypatch.setattr("prefpad.engine.images.both_ways", lambda config: None)
    assert_dpo_step_is_that_of_sequences_alone(trainer_of(tmp_path, "gemma3"), "gemma3", image_pairs())
    assert "Batches are padded for the model: packed scores differ" in notices()


def test_flash_attention_is_refused_where_it_would_make_an_image_causal():
    model = tiny_vlm("gemma3")
    model.config.get_text_config()._attn_implementation = "flash_attention_2"
    with pytest.raises(PrefPadError, match="attends both ways inside an image"):
        check_image_attention(model)


@pytest.mark.parametrize("trained", [False, True])
def test_the_memory_plan_counts_the_tower(tmp_path, monkeypatch, trained):
    wide = {**MODELS["idefics3"]["vision_config"], "hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 4}
    monkeypatch.setitem(MODELS, "idefics3", {**MODELS["idefics3"], "vision_config": wide})
    rows = [{**image_pairs()[0], "images": [picture(seed)]} for seed in range(6)]
    model = tiny_vlm("idefics3") if trained else freeze_tower(tiny_vlm("idefics3"))
    given = {"rows": rows, "with_": {"model": model}, "reference": False, "gradient_checkpointing": False}
    trainer = trainer_of(tmp_path, "idefics3", loss_type="simpo", activation_checkpointing=False, **given)
    gradients = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
    batch = next(iter(trainer.get_train_dataloader()))
    peak = peak_memory(lambda: one_step(trainer, batch)) - gradients
    assert peak <= parts_of(trainer).engines.policy.largest_estimate <= 2.5 * peak


def test_the_recipe_trains_on_the_drawn_sample_and_saves_the_processor_as_it_was_set(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["draw_pairs.py", str(tmp_path / "shapes")])
    runpy.run_path(str(ROOT / "recipes/draw_pairs.py"), run_name="__main__")
    rows = [json.loads(line) for line in (tmp_path / "shapes/test.jsonl").read_text().splitlines()]
    assert Counter((r["prompt"], r["chosen"], r["rejected"]) for r in rows) == Counter(
        (r["prompt"], r["rejected"], r["chosen"]) for r in rows
    )
    for part in (tiny_vlm("idefics3"), tiny_processor("idefics3")):
        part.save_pretrained(tmp_path / "base")
    flags = {"config": ROOT / "recipes/dpo_images.yaml", "max_steps": 1, "eval_on_start": False, "bf16": False}
    flags |= {
        "model_name_or_path": tmp_path / "base",
        "dataset_name": tmp_path / "shapes",
        "output_dir": tmp_path / "out",
    }
    argv = [word for name, value in flags.items() for word in (f"--{name}", str(value))]
    dpo.main(argv)
    assert load_processor(str(tmp_path / "out")).image_processor.do_image_splitting is False
    with pytest.raises(PrefPadError, match="has no setting 'do_tiles'"):
        load_processor(str(tmp_path / "base"), settings='{"do_tiles": false}')
