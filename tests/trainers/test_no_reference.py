"""SimPO, CPO and ORPO against TRL's experimental trainers, on the same ids."""

import copy

import pytest
import torch
from datasets import Dataset
from peft import PromptTuningConfig, get_peft_model
from trl import DPOConfig
from trl.experimental.cpo import CPOConfig, CPOTrainer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

from prefpad import PrefPadCollator, PrefPadDPOConfig, PrefPadDPOTrainer, PrefPadError
from prefpad.engine import heads
from prefpad.engine.scorer import Scorer
from prefpad.trainers.arguments import Recipe
from tests.distributed.launch import ROOT
from tests.tiny import VOCAB, logp_alone, text_pairs, tiny_model, tiny_tokenizer
from tests.trainers.twins import DEFAULTS, QUIET, assert_same_gradients, assert_same_step, build, logged, lora, one_step

pytestmark = pytest.mark.filterwarnings("ignore:.*trl.experimental")

CASES = {
    "simpo": {"loss_type": "simpo", "beta": 2.5, "simpo_gamma": 1.4},
    "simpo with nll": {"loss_type": "simpo", "beta": 2.0, "cpo_alpha": 0.3, "label_smoothing": 0.1},
    "cpo": {"loss_type": "cpo"},
    "orpo": {"loss_type": "orpo", "beta": 0.7},
}
STEPS = {
    **{"per_device_train_batch_size": 3, "per_device_eval_batch_size": 3, "gradient_accumulation_steps": 2},
    **{"num_train_epochs": 1, "optim": "sgd", "learning_rate": 0.02, "train_sampling_strategy": "sequential"},
}


def stock(folder, model, rows, loss_type, **settings):
    trainer, config = (ORPOTrainer, ORPOConfig) if loss_type == "orpo" else (CPOTrainer, CPOConfig)
    own = {"simpo": {"loss_type": "simpo", "cpo_alpha": 0.0}}.get(loss_type, {})
    args = config(str(folder), **{**QUIET, **DEFAULTS, **own, **settings})
    data = Dataset.from_list(rows)
    return trainer(model, args=args, train_dataset=data, eval_dataset=data, processing_class=tiny_tokenizer())


def ids_of(trainer):
    def split(row):
        start = row["chosen_labels"].count(-100)
        replies = {f"{side}_ids": row[f"{side}_input_ids"][start:] for side in ("chosen", "rejected")}
        return {"prompt_ids": row["chosen_input_ids"][:start], **replies}

    return Dataset.from_list([split(row) for row in trainer.train_dataset])


def ours(folder, model, data=None, kind=PrefPadDPOTrainer, with_=None, **settings):
    data = data or Dataset.from_list(text_pairs(6))
    args = PrefPadDPOConfig(str(folder), **{**QUIET, **DEFAULTS, **settings})
    given = {"train_dataset": data, "eval_dataset": data, "processing_class": tiny_tokenizer(), **(with_ or {})}
    return kind(model, args=args, **given)


def change_of(trainer):
    before = copy.deepcopy(trainer.model.state_dict())
    trainer.train()
    return {name: weight - before[name] for name, weight in trainer.model.state_dict().items()}


class CallsSuper(PrefPadDPOTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return super().compute_loss(model, dict(inputs), return_outputs, num_items_in_batch)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.sweep(2)
def test_every_way_of_running_two_steps_equals_trl(tmp_path, case):
    theirs = stock(tmp_path, tiny_model(), text_pairs(12), **CASES[case], **STEPS)
    data, change, scores = ids_of(theirs), change_of(theirs), theirs.evaluate()
    # TRL averages its logits over the padding too, and logs a likelihood of 0 where it has none.
    left_out = ("logits", "runtime", "second", *["nll_loss"] * (case == "simpo"))
    ways = [{}, {"max_batch_tokens": 40}, {"packing": False}, {"kind": CallsSuper, "max_batch_tokens": 40}]
    for way in ways if case in ("simpo with nll", "orpo") else ways[:1]:
        trainer = ours(tmp_path, tiny_model(), data, **CASES[case], **STEPS, **way)
        assert_same_gradients(change_of(trainer), change, 2e-4)
        found = [*trainer.state.log_history[:2], trainer.evaluate()]
        for got, want in zip(found, [*theirs.state.log_history[:2], scores], strict=True):
            keys = [key for key in want if not any(word in key for word in left_out)]
            assert {key: got[key] for key in keys} == pytest.approx({key: want[key] for key in keys}, 1e-4, 1e-5), way


def test_orpo_with_prompt_tuning_is_the_same_through_a_subclass(tmp_path):
    tuned = {"peft_config": PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM")}
    merged, called = (
        one_step(ours(tmp_path, tiny_model(), None, kind, tuned, loss_type="orpo"))
        for kind in (PrefPadDPOTrainer, CallsSuper)
    )
    assert_same_step(merged, called)


def test_the_token_metrics_are_those_of_dpo(tmp_path):
    *_, expected = one_step(build(tmp_path, stock=True))
    *_, metrics = one_step(ours(tmp_path, tiny_model(), loss_type="orpo"))
    keys = ["entropy", "logits/chosen", "logits/rejected", "mean_token_accuracy", "num_tokens"]
    assert [metrics[key] for key in keys] == pytest.approx([expected[key] for key in keys], rel=1e-4)


def test_orpo_scores_a_prompt_once_and_computes_no_more_tokens_than_simpo(tmp_path, mocker):
    data = Dataset.from_list([{"prompt_ids": [5, 6, 7, 8], "chosen_ids": [9, 10], "rejected_ids": [11, 12, 13]}])
    placed = mocker.spy(heads, "_repeated")
    for name, scored in (("simpo", 5), ("orpo", 8)):
        trainer = ours(tmp_path, tiny_model(), data, loss_type=name, max_steps=1)
        trainer.train()
        assert (logged(trainer, "tokens/computed")[0], len(placed.call_args.args[0].log_probs)) == (9, scored)


def test_orpo_is_the_same_padded_on_the_left_and_on_the_models_own_path(tmp_path):
    def marking(rows):
        batch = PrefPadCollator(pad_token_id=0)(rows)
        return {**batch, "output_hidden_states": True}

    loss, gradients, _ = one_step(ours(tmp_path, tiny_model(), loss_type="orpo"))
    for collator in (PrefPadCollator(pad_token_id=0, padding_side="left"), marking):
        found = one_step(ours(tmp_path, tiny_model(), with_={"data_collator": collator}, loss_type="orpo"))
        assert found[0] == pytest.approx(loss, rel=1e-5)
        assert_same_gradients(found[1], gradients)


def test_orpo_on_an_encoder_decoder_takes_the_likelihood_of_the_reply_alone(tmp_path):
    trainer = ours(tmp_path, tiny_model("t5"), loss_type="orpo")
    rows = list(trainer.train_dataset)
    total = sum(logp_alone(trainer.model, row["prompt_ids"], row["chosen_ids"]).item() for row in rows)
    assert one_step(trainer)[2]["nll_loss"] == pytest.approx(-total / sum(len(r["chosen_ids"]) for r in rows), rel=1e-4)


def test_a_mixture_of_experts_gets_its_load_balancing_loss(tmp_path):
    theirs = stock(tmp_path, tiny_model("mixtral", output_router_logits=True), text_pairs(6), "cpo", **STEPS)
    change = change_of(theirs)
    for kind in (PrefPadDPOTrainer, CallsSuper):
        trainer = ours(tmp_path, tiny_model("mixtral"), ids_of(theirs), kind, loss_type="cpo", **STEPS)
        assert_same_gradients(change_of(trainer), change, 2e-4)
        assert logged(trainer) == pytest.approx(logged(theirs), rel=1e-5)


@pytest.mark.parametrize("adapted", [False, True])
def test_no_reference_is_loaded_copied_or_run(tmp_path, mocker, adapted):
    model = get_peft_model(tiny_model(), lora()) if adapted else tiny_model()
    copies = mocker.spy(copy, "deepcopy")
    trainer = ours(tmp_path, model, loss_type="cpo", max_steps=1)  # the model has no name to be loaded by
    assert not any(isinstance(call.args[0], torch.nn.Module) for call in copies.call_args_list)
    assert (trainer.ref_model, list(getattr(model, "peft_config", ["default"]))) == (None, ["default"])
    passes = mocker.spy(Scorer, "run_inside")
    trainer.train()
    trainer.evaluate()
    assert passes.call_count == 2


def test_compute_metrics_gets_logits_and_the_model_card_names_the_method(tmp_path):
    shapes = {"compute_metrics": lambda found: {"vocabulary": found.predictions.shape[-1]}}
    trainer = ours(tmp_path, tiny_model(), with_=shapes, loss_type="simpo")
    assert trainer.evaluate()["eval_vocabulary"] == VOCAB
    trainer.create_model_card()
    assert f'model="{tmp_path}"' in (tmp_path / "README.md").read_text()
    assert "trained with SimPO" in (tmp_path / "README.md").read_text()


def test_simpo_has_a_beta_of_its_own_unless_one_is_given(tmp_path):
    theirs = stock(tmp_path, tiny_model(), text_pairs(6), "simpo", beta=2.0, max_steps=1)
    trainer = ours(tmp_path, tiny_model(), ids_of(theirs), loss_type="simpo", max_steps=1)
    assert trainer.train().training_loss == pytest.approx(theirs.train().training_loss, rel=1e-5)
    assert ours(tmp_path, tiny_model(), loss_type="simpo", beta=0.1).beta == 0.1
    assert PrefPadDPOConfig(str(tmp_path), **QUIET).beta == 0.1


def test_simpo_is_refused_with_the_beta_that_trls_config_has_by_default(tmp_path):
    args, data = DPOConfig(str(tmp_path), loss_type="simpo", **QUIET), Dataset.from_list(text_pairs(6))
    with pytest.raises(PrefPadError, match=r"`beta` is 0\.1, DPO's default.* Set it to about 2"):
        PrefPadDPOTrainer(tiny_model(), args=args, train_dataset=data, processing_class=tiny_tokenizer())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss_type": "simpo", "precompute_ref_log_probs": True}, "`precompute_ref_log_probs` has no meaning"),
        ({"loss_type": "orpo", "sync_ref_model": True}, "'orpo', which has no reference model"),
        ({"loss_type": "cpo", "f_divergence_type": "forward_kl", "ld_alpha": 0.5}, "`ld_alpha`, `f_div.* have no"),
        ({"loss_type": "orpo", "label_smoothing": 0.1}, "`label_smoothing` has no meaning"),
        ({"loss_type": "cpo", "simpo_gamma": 1.0}, "`simpo_gamma` has no meaning with `loss_type` 'cpo'"),
        ({"cpo_alpha": 1.0}, "`cpo_alpha` has no meaning with `loss_type` 'sigmoid'"),
        ({"loss_type": ["simpo", "sft"]}, "cannot be combined .* set `cpo_alpha`"),
        ({"loss_type": "cpo", "cpo_alpha": -1.0}, "`cpo_alpha` is -1.0; expected a number of at least 0"),
        ({"loss_type": "simpo", "label_smoothing": 0.5}, "below 0.5"),
    ],
)
def test_a_setting_with_no_meaning_is_refused_at_once(tmp_path, settings, message):
    with pytest.raises(PrefPadError, match=message):
        PrefPadDPOConfig(str(tmp_path), **QUIET, **settings)


def test_a_reference_model_is_refused(tmp_path):
    with pytest.raises(PrefPadError, match="`ref_model` has no meaning"):
        build(tmp_path, loss_type="orpo")


@pytest.mark.parametrize(("name", "beta"), [("simpo", 2.5), ("cpo", 0.1), ("orpo", 0.1)])
def test_a_recipe_file_parses(name, beta):
    flags = ["--config", str(ROOT / f"recipes/{name}.yaml"), "--bf16", "false"]
    config = Recipe.parse(PrefPadDPOConfig, flags, defaults={}, without_model={}, without_data={}).config
    assert (config.loss_type, config.beta) == ([name], beta)
