"""Stored reference scores are used only while a new pass would give the same ones."""

import pytest
import torch
from peft import get_peft_model
from peft.tuners.lora import LoraLayer
from transformers import TrainerCallback

from prefpad.engine import reference
from tests.tiny import text_pairs, tiny_model, tiny_tokenizer, unpaired_rows
from tests.trainers.twins import After, build, lora, passes_of, same_losses

# Two steps make an epoch, so a change after step 3 comes in the middle of an epoch whose scores are all stored.
EPOCHS = {"rows": text_pairs(4), "per_device_train_batch_size": 2, "num_train_epochs": 3}
FIRST_TOKEN = tiny_tokenizer()("Q")["input_ids"][0]


def with_adapter():
    return {"peft_config": lora()}


def with_trained_adapter():
    return {"model": get_peft_model(tiny_model(), lora())}


def changing(change, step):
    def script(trainer):
        trainer.add_callback(After(step, lambda: change(trainer)))
        trainer.train()

    return script


def base_of(trainer):
    return trainer.model.get_base_model() if trainer.ref_model is None else trainer.ref_model


def edit_one_row(trainer):
    base_of(trainer).get_input_embeddings().weight.data[FIRST_TOKEN].neg_()


def edit_one_value(trainer):
    base_of(trainer).model.layers[0].mlp.down_proj.weight.data[3, 5] += 3


def swap_two_rows(trainer):
    """The weight's sum and norm stay as they were."""
    weight = base_of(trainer).model.layers[0].mlp.down_proj.weight.data
    weight[[3, 4]] = weight[[4, 3]]


def edit_a_buffer(trainer):
    base_of(trainer).model.rotary_emb.inv_freq.data.mul_(0.5)


def edit_an_attribute(trainer):
    base_of(trainer).model.layers[0].self_attn.scaling *= 2


def add_a_hook(trainer):
    base_of(trainer).model.layers[0].mlp.register_forward_hook(lambda module, args, output: output / 2)


@pytest.mark.parametrize("change", [edit_one_row, edit_one_value, swap_two_rows, edit_a_buffer, edit_an_attribute])
@pytest.mark.parametrize("with_", [dict, with_adapter], ids=["a reference model", "an adapter's base"])
@pytest.mark.sweep(5)
def test_a_reference_that_is_edited_within_an_epoch_is_scored_anew(tmp_path, with_, change):
    same_losses(tmp_path, script=changing(change, 3), with_=with_, **EPOCHS)


def test_a_change_that_no_weight_shows_is_caught_by_the_next_spot_check(tmp_path, monkeypatch, notices):
    monkeypatch.setattr(reference, "_SPOT_CHECK_EVERY", 2)  # the fourth step is the second that reuses scores
    same_losses(tmp_path, with_=with_adapter, **EPOCHS)
    assert "have changed" not in notices()
    same_losses(tmp_path, script=changing(add_a_hook, 3), with_=with_adapter, **EPOCHS)
    assert "The reference's scores have changed" in notices()


def test_ktos_reference_is_scored_anew_too(tmp_path):
    same_losses(tmp_path, "kto", script=changing(edit_one_row, 3), **{**EPOCHS, "rows": unpaired_rows(4)})


@pytest.mark.parametrize("when", ["before training", "after an epoch"])
def test_a_base_weight_that_a_fused_optimizer_trains_changes_the_reference(tmp_path, when):
    """A fused optimizer leaves a weight's version counter as it is. As in a large vocabulary, few rows are trained."""

    def unfreeze(trainer):
        weight = trainer.model.get_input_embeddings().weight.requires_grad_()
        one_row = torch.arange(len(weight))[:, None] == FIRST_TOKEN
        weight.register_hook(lambda gradient: gradient * one_row)
        if trainer.optimizer is not None:
            trainer.optimizer.param_groups[0]["params"].append(weight)

    def at_once(trainer):
        unfreeze(trainer)
        trainer.train()

    script = at_once if when == "before training" else changing(unfreeze, 2)
    settings = {"optim": "adamw_torch_fused", "learning_rate": 1e-2, "adam_epsilon": 1e-4}
    same_losses(tmp_path, script=script, with_=with_adapter, **settings, **EPOCHS)


def rescale_the_reference_adapter(trainer):
    for layer in trainer.model.modules():
        if isinstance(layer, LoraLayer):
            layer.set_scale("ref", 0.5)


def add_a_reference_adapter(trainer):
    torch.manual_seed(5)
    trainer.model.add_adapter("ref", lora())


def delete_the_reference_adapter(trainer):
    trainer.model.delete_adapter("ref")


@pytest.mark.parametrize(
    ("with_", "change"),
    [
        (with_trained_adapter, rescale_the_reference_adapter),
        (with_trained_adapter, delete_the_reference_adapter),
        (with_adapter, add_a_reference_adapter),
    ],
)
@pytest.mark.parametrize("when", ["within an epoch", "between two runs"])
@pytest.mark.sweep(2)
def test_the_reference_is_the_adapter_named_ref_as_it_is_now(tmp_path, with_, change, when):
    def twice(trainer):
        trainer.train()
        change(trainer)
        trainer.train()

    same_losses(tmp_path, script=twice if when == "between two runs" else changing(change, 3), with_=with_, **EPOCHS)


class ReferencePasses(TrainerCallback):
    """Counts each epoch's passes without gradients."""

    def __init__(self, trainer):
        self.seen, self.counts = passes_of(trainer), []

    def on_epoch_begin(self, *args, **kwargs):
        self.seen.clear()

    def on_epoch_end(self, *args, **kwargs):
        self.counts.append(sum(not seen.trains for seen in self.seen))


def with_noisy_hook():
    model = tiny_model()
    model.model.norm.register_forward_hook(lambda norm, _, out: out + norm.training * 0.1 * torch.randn_like(out))
    return model


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        (tiny_model, {"neftune_noise_alpha": 5.0}),
        (lambda: tiny_model("mixtral", router_jitter_noise=0.1), {}),
        (with_noisy_hook, {}),
    ],
    ids=["NEFTune", "router jitter", "a user's noise"],
)
def test_a_noisy_reference_is_run_in_every_epoch(tmp_path, model, settings):
    given = {"model": model(), "peft_config": lora(target_modules=["q_proj"])}
    trainer = build(tmp_path, with_=given, **EPOCHS, **settings)
    trainer.add_callback(passes := ReferencePasses(trainer))
    trainer.train()
    assert len(passes.counts) == 3
    assert min(passes.counts) >= 2, passes.counts
