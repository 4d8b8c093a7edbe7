"""A stopped run goes on as the unbroken one does, and ends with its best step, in every family."""

import shutil

import pytest
import torch
from datasets import Dataset
from peft import get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, LlamaForCausalLM, TrainerCallback

from prefpad import PrefPadError
from tests.engine import sweep
from tests.engine.test_families import listed_layouts
from tests.shrink import shrunk_config, shrunk_model
from tests.tiny import FAMILIES, text_pairs, tiny_model, tiny_tokenizer
from tests.tiny_vision import MODELS, image_pairs, tiny_processor, tiny_vlm
from tests.trainers.twins import build, logged, lora

SAVING = {"save_strategy": "steps", "save_steps": 1, "per_device_train_batch_size": 2}
# The step that is called best comes before the stop, and is neither the first nor the last.
BEST_STEP, STOP, LAST_STEP = 2, 3, 4
BEST = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True, "metric_for_best_model": "rank"}
ENCODERS = ("bert", "roberta", "distilbert")
# Shrunk, these cannot be saved and opened again by transformers itself.
NOT_SAVABLE = ("emu3", "mllama", "inkling2_text", "inkling2_loop_text")
# These change their embeddings' output in place, which fails in a trainer.
NOT_TRAINABLE = ("ctrl", "git")
# peft cannot adapt every linear layer of these, and it cannot load its own adapter for Laguna's shared experts.
FEW_TARGETS = {
    **dict.fromkeys(["mamba", "mamba2", "falcon_mamba"], ("in_proj",)),
    **dict.fromkeys(["nemotron_h", "falcon_h1", "llama4", "llama4_text", "phimoe", "laguna"], ("q_proj", "v_proj")),
    "deepseek_v4": ("q_b_proj",),
}
IN_CI = {
    ("vision", "gemma3", "full"),
    ("tiny", "qwen3_moe", "full"),
    ("tiny", "mixtral", "lora"),
    ("tiny", "gpt_neox", "full"),
}


class Watch(TrainerCallback):
    """Keeps the weights after each step, and ranks `BEST_STEP` highest."""

    def __init__(self):
        self.weights = {}

    def weights_of(self, model):
        return {name: tensor.clone() for name, tensor in model.state_dict().items()}

    def on_step_end(self, args, state, control, model, **kwargs):
        self.weights[state.global_step] = self.weights_of(model)

    def on_evaluate(self, args, state, control, metrics, **kwargs):
        metrics["eval_rank"] = -abs(state.global_step - BEST_STEP)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)


def assert_resumes_and_keeps_the_best(folder, given, task="dpo", rows=None, **settings):
    """`given` makes the trainer's arguments anew for each run."""

    def run(checkpoint):
        watch = Watch()
        pairs = rows or text_pairs(8)
        arguments = {**given(), "callbacks": [watch], "eval_dataset": Dataset.from_list(pairs[:1])}
        trainer = build(folder, task, rows=pairs, with_=arguments, max_steps=LAST_STEP, **(SAVING | BEST | settings))
        trainer.train(checkpoint)
        return watch.weights, watch.weights_of(trainer.model)

    whole, best = run(None)
    with pytest.raises(AssertionError, match="not close"):
        assert_same(whole[BEST_STEP], whole[LAST_STEP])
    assert_same(best, whole[BEST_STEP])
    shutil.rmtree(folder / f"checkpoint-{LAST_STEP}")
    resumed, best = run(True)
    assert list(resumed) == list(range(STOP + 1, LAST_STEP + 1))
    assert_same(resumed[LAST_STEP], whole[LAST_STEP])
    assert_same(best, whole[BEST_STEP])


def every_family():
    trainable = [name for name, layout in listed_layouts().items() if layout not in ("refused", "not tested")]
    families = [
        *(("tiny", name) for name in FAMILIES if name != "fnet"),  # padding changes its scores, so it is refused
        *(("vision", name) for name in MODELS),
        *(("shrunk", name) for name in trainable if name not in (*FAMILIES, *NOT_SAVABLE, *NOT_TRAINABLE)),
    ]
    for kind, family in families:
        for tuning in ("full", "lora"):
            marks = () if (kind, family, tuning) in IN_CI else pytest.mark.extended
            yield pytest.param(kind, family, tuning, marks=marks)


@pytest.mark.parametrize(("kind", "family", "tuning"), list(every_family()))
def test_a_resumed_run_equals_the_unbroken_one_and_ends_with_its_best_step(tmp_path, mocker, kind, family, tuning):
    """The model is loaded by name, since the names that it is saved under follow those that it was loaded from."""
    task = "reward" if family in ENCODERS else "dpo"
    processor = tiny_tokenizer("$A </s>", bos_token=None) if family == "t5" else tiny_tokenizer()
    if kind == "vision":
        model = tiny_vlm(family)
        processor = tiny_processor(family)
        mocker.patch.object(type(processor), "save_pretrained")  # some need a video processor, and so torchvision
    elif kind == "shrunk":
        overrides = sweep.OVERRIDES.get(family, {})
        if vars(shrunk_config(family, **overrides)).get("kv_lora_rank"):  # latent attention shares no key heads
            overrides = {"num_key_value_heads": 4, **overrides}
        model = shrunk_model(shrunk_config(family, **overrides))
    else:
        model = tiny_model(family, task)
    model.save_pretrained(tmp_path / "base")

    def given():
        targets = list(FEW_TARGETS[family]) if family in FEW_TARGETS else "all-linear"
        adapter = lora(task, target_modules=targets) if tuning == "lora" else None
        return {"model": str(tmp_path / "base"), "processing_class": processor, "peft_config": adapter}

    rows = image_pairs() if kind == "vision" else None
    settings = {} if model.supports_gradient_checkpointing else {"gradient_checkpointing": False}
    assert_resumes_and_keeps_the_best(tmp_path / "out", given, task, rows, **settings)


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        ("reward", {}),
        ("kto", {}),
        ("dpo", {"pad_vocab_to_multiple_of": 128}),
        ("dpo", {"precompute_ref_log_probs": True}),
        ("dpo", {"bf16": True}),
    ],
)
@pytest.mark.sweep(5)
def test_a_model_that_was_made_in_memory_resumes_too(tmp_path, task, settings):
    def given():
        model = tiny_model("mixtral", task)
        if settings.get("bf16"):  # its head keeps digits that the other weights do not have
            model.model.bfloat16()
        return {"model": model} if task == "reward" else {"model": model, "ref_model": tiny_model("mixtral", seed=1)}

    assert_resumes_and_keeps_the_best(tmp_path, given, task, **settings)


@pytest.mark.parametrize(("task", "name"), [("dpo", "default"), ("reward", "mine")])
@pytest.mark.sweep(2)
def test_an_adapter_that_is_trained_further_resumes_under_any_name(tmp_path, task, name):
    def given():
        return {"model": get_peft_model(tiny_model(task=task), lora(task), name)}

    assert_resumes_and_keeps_the_best(tmp_path, given, task)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.extended
def test_weights_that_a_script_has_added_are_restored(tmp_path, family):
    class WithScale(LlamaForCausalLM):
        def __init__(self, config, needed):
            super().__init__(config)

    def run(checkpoint, value):
        model = WithScale(tiny_model().config, needed=1) if family == "llama" else tiny_model(family)
        model.scale = torch.nn.Parameter(torch.tensor([value]), requires_grad=False)
        build(tmp_path, with_={"model": model, "ref_model": tiny_model(family)}, max_steps=1, **SAVING).train(
            checkpoint
        )
        return model.scale.item()

    run(None, 3.0)
    assert run(True, 1.0) == 3.0


def test_the_best_step_is_kept_if_it_falls_between_two_checkpoints(tmp_path):
    watch = Watch()
    given = {"callbacks": [watch], "eval_dataset": Dataset.from_list(text_pairs(1))}
    trainer = build(tmp_path, with_=given, max_steps=LAST_STEP, **(SAVING | BEST | {"save_steps": LAST_STEP}))
    trainer.train()
    trainer.save_model()
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), watch.weights[BEST_STEP])


def test_a_checkpoint_of_stock_trl_in_several_files_resumes(tmp_path):
    settings = {"family": "qwen3_moe", "max_steps": 2, "optim": "sgd", "learning_rate": 0.02, **SAVING}
    whole = build(tmp_path / "trl", stock=True, **settings)
    whole.train()
    checkpoint = tmp_path / "trl/checkpoint-1"
    model = AutoModelForCausalLM.from_pretrained(shutil.copytree(checkpoint, tmp_path / "copy"))
    (checkpoint / "model.safetensors").unlink()
    model.save_pretrained(checkpoint, max_shard_size="50KB")
    resumed = build(tmp_path / "ours", **settings)
    resumed.train(str(checkpoint))
    assert logged(resumed) == pytest.approx(logged(whole), rel=1e-4)
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("family", "adapted", "lost"),
    [("llama", False, "1.mlp.up_proj"), ("llama", True, "1.mlp.up_proj"), ("gpt_neox", False, "final_layer_norm")],
)
def test_a_checkpoint_that_lacks_a_weight_or_is_cut_short_is_refused(tmp_path, family, adapted, lost):
    def trainer():
        given = {"peft_config": lora()} if adapted else {}
        return build(tmp_path, family=family, with_=given, max_steps=2, self_check=False, **SAVING)

    trainer().train()
    (file,) = (tmp_path / "checkpoint-1").glob("*.safetensors")
    save_file({name: tensor.clone() for name, tensor in load_file(file).items() if lost not in name}, file)
    refused = trainer()
    with pytest.raises(PrefPadError, match=rf"checkpoint-1 lacks \d of the model's weights, such as .*{lost}"):
        refused.train(str(file.parent))
    assert all(weight.isfinite().all() for weight in refused.model.parameters())
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(PrefPadError, match=r"Cannot restore the weights in .*checkpoint-1"):
        refused.train(str(file.parent))
