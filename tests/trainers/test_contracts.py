"""The internals of TRL, transformers and accelerate that prefpad relies on. After an upgrade, start with these."""

import ast
import copy
import inspect
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import trl
from datasets import Dataset
from transformers import PreTrainedTokenizerFast, Trainer
from transformers.masking_utils import create_causal_mask
from trl import DPOTrainer, KTOTrainer, RewardTrainer, SFTTrainer
from trl.trainer.utils import FusedCausalLMOutput, add_fused_lm_head

import prefpad
from prefpad import PrefPadDPOTrainer, PrefPadError, PrefPadKTOTrainer, PrefPadRewardTrainer, PrefPadSFTTrainer, compat
from prefpad.engine.logprobs import TokenScores
from prefpad.engine.passes import Scores
from prefpad.engine.route import Route
from prefpad.trainers.trl import Overrides
from tests.stacks import checkpoint_activations
from tests.tiny import text_pairs, tiny_model
from tests.trainers.twins import build, lora, one_step

PREPARE = ["dataset", "processing_class", "args", "dataset_name"]
TWINS = [
    (PrefPadDPOTrainer, DPOTrainer),
    (PrefPadKTOTrainer, KTOTrainer),
    (PrefPadRewardTrainer, RewardTrainer),
    (PrefPadSFTTrainer, SFTTrainer),
]
ADDED = {
    DPOTrainer: ["packing", "loss_fn", "reference_free"],
    KTOTrainer: ["packing"],
    RewardTrainer: ["packing", "loss_fn"],
    SFTTrainer: [],
}


@pytest.mark.parametrize(
    ("owner", "method", "leading"),
    [
        (DPOTrainer, "_prepare_dataset", PREPARE),
        (RewardTrainer, "_prepare_dataset", PREPARE),
        (DPOTrainer, "_precompute_ref_logps", ["dataset", "name", "batch_size"]),
        (DPOTrainer, "_compute_loss", ["model", "inputs", "return_outputs"]),
        (DPOTrainer, "compute_ref_log_probs", ["model", "inputs"]),
        (DPOTrainer, "_set_signature_columns_if_needed", []),
        (KTOTrainer, "_prepare_dataset", PREPARE),
        (KTOTrainer, "_precompute_ref_logps", ["dataset", "name", "batch_size"]),
        (KTOTrainer, "_compute_loss", ["model", "inputs", "return_outputs"]),
        (KTOTrainer, compat.KL_METHOD, ["model", "batch"]),
        (Trainer, "_get_dataloader", ["dataset"]),
        (Trainer, "_remove_unused_columns", ["dataset", "description"]),
        (Trainer, "_prepare_inputs", ["inputs"]),
        (Trainer, "_prepare_input", ["data"]),
        (Trainer, "_inner_training_loop", []),
        (PreTrainedTokenizerFast, "_encode_plus", ["text"]),
        (Trainer, "_run_epoch", ["model", "epoch"]),
        (Trainer, "_save", ["output_dir", "state_dict"]),
        (Trainer, "_save_checkpoint", ["model", "trial"]),
        (Trainer, "_save_rng_state", ["output_dir"]),
        (Trainer, "_get_output_dir", ["trial"]),
        (Trainer, "save_model", ["output_dir", "_internal_call"]),
    ],
)
def test_the_methods_that_we_override_or_call_keep_their_arguments(owner, method, leading):
    assert list(inspect.signature(getattr(owner, method)).parameters)[1 : len(leading) + 1] == leading


@pytest.mark.parametrize(("ours", "theirs"), TWINS)
def test_our_constructors_take_trls_arguments_in_trls_order(ours, theirs):
    added = ADDED[theirs]
    assert list(inspect.signature(ours).parameters) == [*inspect.signature(theirs).parameters, *added]


@pytest.mark.parametrize(("task", "calls"), [("dpo", 2), ("reward", 1)])
def test_trl_hands_unknown_batch_keys_to_the_policy_and_then_the_reference(tmp_path, task, calls):
    trainer, seen = build(tmp_path, task, stock=True, with_={"peft_config": lora(task)}), []
    trainer.model.register_forward_pre_hook(
        lambda m, a, kw: seen.append((kw, torch.is_grad_enabled())), with_kwargs=True
    )
    one_step(trainer, {**next(iter(trainer.get_train_dataloader())), "marker": "here"})
    assert [(kwargs["marker"], "labels" in kwargs, grad) for kwargs, grad in seen] == [
        ("here", task == "dpo", True),
        ("here", True, False),
    ][:calls]


def test_trls_fused_output_has_the_fields_that_our_scores_have():
    assert Scores._fields[1:] == (*TokenScores._fields[1:], "aux_loss")
    assert {*TokenScores._fields, "aux_loss"} <= set(FusedCausalLMOutput.__dataclass_fields__)


@pytest.mark.parametrize(("ours", "theirs"), TWINS)
def test_every_method_that_we_override_takes_what_trls_takes(ours, theirs):
    overridden = [
        name
        for name, method in inspect.getmembers(ours, inspect.isfunction)
        if name != "__init__" and getattr(theirs, name, method) is not method
    ]
    assert {"compute_loss", "training_step", "prediction_step", "_prepare_dataset", "save_model"} <= set(overridden)
    required = compat.library_methods(Overrides, with_reference=theirs in (DPOTrainer, KTOTrainer))
    assert set(overridden) - {"end"} == set(required)
    for name in overridden:
        stock = getattr(Trainer if name == "training_step" else theirs, name)  # TRL's own takes *args
        names = list(inspect.signature(stock).parameters)
        inspect.signature(getattr(ours, name)).bind(*names)
        inspect.signature(getattr(ours, name)).bind(**dict.fromkeys(names))


@pytest.mark.parametrize(
    ("task", "owner", "name"),
    [("dpo", Trainer, "_run_epoch"), ("reward", Trainer, "_save_rng_state"), ("kto", KTOTrainer, "_compute_loss")],
)
def test_a_trainer_is_not_built_on_a_library_that_has_renamed_what_we_override(
    tmp_path, monkeypatch, task, owner, name
):
    monkeypatch.delattr(owner, name)
    with pytest.raises(PrefPadError, match=f"prefpad overrides `{name}`, which the trainers of TRL"):
        build(tmp_path, task)


def test_a_model_is_built_from_its_config_and_fake_tensors_take_no_memory():
    model = tiny_model()
    assert compat.model_from_config(type(model), model.config, dtype=torch.float16).dtype == torch.float16
    with compat.fake_tensors():
        huge = torch.empty(1 << 24, 1 << 24)
    assert (huge + torch.ones(1)).untyped_storage().nbytes() == 1 << 50


def test_the_triton_heads_arguments_stand_in_the_order_that_we_pass_them():
    module = ast.parse((Path(trl.__file__).parent / "kernels/chunked_logprob.py").read_text())  # it may need Triton
    (head,) = (node for node in module.body if getattr(node, "name", "") == "ChunkedLogProbFunction")
    (forward,) = (node for node in head.body if getattr(node, "name", "") == "forward")
    assert len(forward.args.args) - len(forward.args.defaults) <= 10
    assert [argument.arg for argument in forward.args.args[1:10]] == [
        *("hidden", "weight", "bias", "targets", "temperature", "chunk_size", "final_logit_softcapping"),
        *("logit_scale", "outputs"),
    ]


def test_a_stock_trainer_has_the_attributes_that_we_read(tmp_path):
    trainer = build(tmp_path, stock=True, per_device_train_batch_size=3)
    assert compat.train_batch_size(trainer) == 3
    assert (trainer._tp_size, trainer._name, trainer._tag_names[0]) == (1, "DPO", "trl")
    assert {"title", "id"} <= trainer._paper.keys()
    assert "chosen_ids" in compat.signature_columns(trainer)
    methods = {*compat.BATCH_METHODS, *compat.LOADER_METHODS, *compat.LOOP_METHODS} - {compat.KL_METHOD}
    assert all(callable(getattr(trainer, name)) for name in methods)


def test_a_model_has_the_attributes_that_we_read():
    model = tiny_model()
    assert compat.layers_not_to_split(model) == {"LlamaDecoderLayer"}
    assert set(compat.IDLE_CONFIG_KEYS) <= model.config.to_dict().keys()
    checkpoint_activations(model)
    layer = model.model.layers[0]
    assert compat.checkpoint_function(layer).func is torch.utils.checkpoint.checkpoint
    assert "self_attn" in inspect.getsource(compat.forward_without_checkpointing(type(layer)))


@pytest.mark.parametrize("autocast", [False, True])
def test_we_find_the_forward_beneath_trls_fused_head_and_accelerates_autocast(tmp_path, autocast):
    model, ids = tiny_model(), torch.tensor([[5, 6]])
    add_fused_lm_head(model)
    if autocast:
        build(tmp_path, stock=True, bf16=True).accelerator.prepare(model)
        assert model._is_accelerate_prepared
    snapshot = copy.deepcopy(model)
    model.lm_head.weight.data.zero_()
    assert not snapshot(ids).logits.any()
    compat.forget_earlier_trainers(snapshot)
    torch.testing.assert_close(snapshot(ids).logits, tiny_model()(ids).logits)


def test_no_other_file_uses_a_private_name_of_trl_or_transformers(tmp_path):
    trainers = [build(tmp_path, task, stock=True) for task in ("dpo", "kto", "reward")]
    model, plain = trainers[0].model, set(dir(torch.nn.Module()))
    checkpoint_activations(model)
    owners = [*trainers, model, model.config, model.model.layers[0], trainers[0].processing_class]
    private = {name for owner in owners for name in dir(owner) if re.match("_[a-z]", name)} - plain
    found = set()
    for path in Path(prefpad.__file__).parent.rglob("*.py"):
        tree = ast.parse(path.read_text())
        is_trainer = any(re.search("PrefPad.*Trainer|Overrides", getattr(node, "name", "")) for node in tree.body)
        for node in ast.walk(tree):
            own = isinstance(node, ast.FunctionDef) or getattr(getattr(node, "value", None), "id", "") == "self"
            name = getattr(
                node, {ast.Attribute: "attr", ast.FunctionDef: "name", ast.Constant: "value"}.get(type(node), ""), None
            )
            if name in private and (is_trainer or not own):
                found.add((path.name, name))
    assert {file for file, _ in found} == {"compat.py", "trl.py"}, found


def test_trl_prepares_the_training_data_first_and_precomputes_inside_its_constructor(tmp_path, mocker):
    prepare, precompute = (mocker.spy(DPOTrainer, name) for name in ("_prepare_dataset", "_precompute_ref_logps"))
    build(tmp_path, stock=True, with_={"eval_dataset": Dataset.from_list(text_pairs(2))}, precompute_ref_log_probs=True)
    assert [call.args[4] for call in prepare.call_args_list] == ["train", "eval"]
    assert [call.args[2] for call in precompute.call_args_list] == ["train", "eval"]


@pytest.mark.parametrize("task", ["dpo", "reward"])
def test_trl_keeps_its_running_metrics_where_we_restore_them_and_gathers_through_the_accelerator(
    tmp_path, mocker, task
):
    trainer = build(tmp_path, task, stock=True)
    gather = mocker.spy(trainer.accelerator, "gather")
    one_step(trainer)
    assert trainer._metrics["train"]["num_tokens"] == [trainer._total_train_tokens] != [0]
    assert gather.call_count >= 3
    assert trainer.loss_is_scaled_for_ga is False


def test_transformers_writes_the_trainer_state_last(tmp_path, mocker):
    trainer, found = build(tmp_path, stock=True, max_steps=1, save_strategy="steps", save_steps=1), []
    mocker.patch.object(trainer, "_save_rng_state", lambda folder: found.extend(p.name for p in tmp_path.glob("*/*")))
    trainer.train()
    assert {path.name for path in tmp_path.glob("*/*")} - set(found) == {"trainer_state.json"}


def test_transformers_builds_no_mask_for_our_attention_and_other_threads_keep_theirs():
    config, inputs = tiny_model("gemma2").config, (torch.zeros(1, 4, 32), torch.ones(1, 4), None)
    with Route(object(), {}, ()).taken(), ThreadPoolExecutor() as others:
        assert create_causal_mask(config, *inputs) is None
        assert others.submit(create_causal_mask, config, *inputs).result() is not None
    assert create_causal_mask(config, *inputs).shape == (1, 1, 4, 4)


def test_from_pretrained_marks_each_weight_that_it_reads_and_can_read_one_at_a_time(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    read, threads = set(), set()

    def note(module, name, weight):
        threads.update(thread.name for thread in set(threading.enumerate()) - before)
        read.update([weight] if compat.was_read_from_checkpoint(weight) else [])

    before, builder = set(threading.enumerate()), type(tiny_model(task="reward"))
    with torch.nn.modules.module.register_module_parameter_registration_hook(note), compat.one_weight_at_a_time():
        model = builder.from_pretrained(tmp_path, num_labels=1)
    assert [name for name, weight in model.named_parameters() if weight not in read] == ["score.weight"]
    assert not any(name.startswith("ThreadPool") for name in threads)
    assert "caching_allocator_warmup(" in inspect.getsource(builder._load_pretrained_model)


@pytest.mark.parametrize("retained", [False, True])
def test_a_backward_pass_knows_whether_it_retains_its_graph(retained):
    x, seen = torch.ones((), requires_grad=True), []
    x.register_hook(lambda grad: seen.append(compat.retains_graph()))
    (2 * x).backward(retain_graph=retained)
    assert seen == [retained]


def test_a_copy_of_an_attentions_forward_calls_another_rope(mocker):
    attention, rope = tiny_model().model.layers[0].self_attn, mocker.Mock(side_effect=lambda q, k, cos, sin: (q, k))
    inputs = torch.randn(1, 3, 32), (torch.ones(1, 3, 8), torch.zeros(1, 3, 8)), None
    copied = compat.with_globals(type(attention).forward, {"apply_rotary_pos_emb": rope})
    assert torch.equal(copied(attention, *inputs)[0], attention(*inputs)[0])
    assert rope.call_count == 1
