"""Every PEFT method trains as it does in stock TRL, and the manual says how each one is run."""

import functools
import math

import peft
import pytest
import torch
from datasets import Dataset
from peft import get_peft_model

from tests.tiny import text_pairs, tiny_model, uneven_pairs
from tests.tiny_vision import tiny_vlm
from tests.trainers import adapters
from tests.trainers.twins import build, logged, lora, parts_of, whole_run


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    return functools.cache(lambda name: adapters.outcome(name, tmp_path_factory.mktemp("adapter")))


@pytest.mark.slow
@pytest.mark.parametrize("name", adapters.ADAPTERS)
@pytest.mark.sweep(2)
def test_an_adapter_trains_as_in_trl_and_on_the_path_that_the_manual_lists(outcome, name):
    found = outcome(name)
    if found.path == adapters.UNTESTED:
        pytest.skip(found.why)
    if f"of peft {peft.__version__}:" in (page := adapters.MANUAL.read_text()):
        assert adapters.paths_in(page).get(name) in (found.path, adapters.UNTESTED), (
            "Run `python -m tests.trainers.adapters`."
        )


def test_the_manual_lists_every_adapter():
    page = adapters.MANUAL.read_text()
    listed = sorted(adapters.paths_in(page))
    assert "lora" in listed
    if f"of peft {peft.__version__}:" not in page:
        pytest.skip("the manual's table is for another release of peft")
    assert listed == adapters.ADAPTERS


def test_the_table_can_be_read_back():
    outcomes = {path.split()[0].lower(): adapters.Outcome(path, "a `b` | c") for path in adapters.PATHS}
    outcomes |= {"lora": adapters.Outcome(adapters.PACKED), "lora+dora": adapters.Outcome(adapters.PACKED)}
    page = adapters.START + adapters.table(outcomes) + adapters.END
    assert adapters.paths_in(page) == {name: found.path for name, found in outcomes.items()}


@pytest.mark.parametrize("name", ["lora", "lora+dora", "lora+rslora", "ia3"])
def test_the_common_adapters_stay_packed(outcome, name):
    assert outcome(name).path == adapters.PACKED


@pytest.mark.parametrize(("task", "ours"), [("dpo", {}), ("dpo", {"packing": False}), ("kto", {})])
def test_an_adapter_that_starts_at_given_tokens_takes_trls_path(tmp_path, notices, task, ours):
    def given():
        return {"peft_config": adapters.adapter_config("lora+alora", tmp_path)}

    # peft refuses KTO's second call of an aLoRA model under activation checkpointing.
    settings = {"rows": uneven_pairs(), "num_train_epochs": 2, "gradient_checkpointing": task == "dpo"}
    whole_run(tmp_path, task, with_=given, ours=ours, **settings)
    assert notices().count("Training takes TRL's own path, because") == 1


@pytest.mark.parametrize("precomputed", [False, True], ids=["live", "precomputed"])
@pytest.mark.parametrize("ready", [False, True], ids=["peft_config", "PeftModel"])
@pytest.mark.parametrize("start", ["pissa", "pissa_niter_2", "olora"])
@pytest.mark.sweep(3)
def test_an_adapter_that_is_cut_out_of_the_base_has_the_whole_base_as_reference(tmp_path, start, ready, precomputed):
    config = lora(init_lora_weights=start)
    given = {"model": get_peft_model(tiny_model(), config)} if ready else {"peft_config": config}
    trainer = build(tmp_path, with_=given, max_steps=2, precompute_ref_log_probs=precomputed)
    trainer.train()
    first, second = logged(trainer)
    assert first == pytest.approx(math.log(2), abs=1e-4)
    assert second < first - 0.01


def test_kto_has_the_whole_base_as_reference_too(tmp_path):
    given = {"peft_config": lora(init_lora_weights="pissa"), "eval_dataset": Dataset.from_list(text_pairs(4, seed=1))}
    found = build(tmp_path, "kto", with_=given).evaluate()
    assert (found["eval_rewards/chosen"], found["eval_rewards/rejected"]) == pytest.approx((0, 0), abs=1e-4)


def test_an_adapter_that_mixes_rows_by_less_than_bf16_rounds_is_not_packed(tmp_path):
    given = {"model": tiny_model().bfloat16(), "peft_config": adapters.adapter_config("lily", tmp_path)}
    assert not parts_of(build(tmp_path, with_=given, bf16=True)).engines.packed


@pytest.mark.parametrize("family", ["idefics3", "olmo2"])
def test_where_peft_has_no_default_the_adapter_goes_on_the_language_models_linear_layers(tmp_path, notices, family):
    def model():
        return tiny_vlm(family) if family == "idefics3" else tiny_model(family)

    with pytest.raises(ValueError, match="target_modules"):
        get_peft_model(model(), peft.LoraConfig())
    build(tmp_path, with_={"model": model(), "peft_config": peft.LoraConfig()}).save_model()
    loaded = peft.PeftModel.from_pretrained(model(), tmp_path)
    linear = [name for name, part in model().get_decoder().named_modules() if isinstance(part, torch.nn.Linear)]
    assert len(loaded.targeted_module_names) == len(linear) == 14
    assert not any("vision" in name for name in loaded.targeted_module_names)
    assert notices().count("PEFT has no default layers") == 1
