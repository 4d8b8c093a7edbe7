"""One model on two devices, as with `device_map="auto"`. Each device has a backward thread of its own."""

import threading
import time

import pytest
import torch
from accelerate import dispatch_model

from tests.gpu.cases import ON_GPU
from tests.tiny import text_pairs, tiny_model
from tests.trainers.twins import assert_same_step, build, logged, lora, one_step, parts_of

pytestmark = pytest.mark.gpu


def spread(model):
    """The second half of the layers, the final norm and the head go to the second GPU."""
    layers = len(model.model.layers)
    places = {f"model.layers.{number}": int(number >= layers // 2) for number in range(layers)}
    places |= {f"model.{name}": int("norm" in name) for name, _ in model.model.named_children() if name != "layers"}
    return dispatch_model(model, places | {name: 1 for name, _ in model.named_children() if name != "model"})


@pytest.mark.parametrize("task", ["dpo", "reward"])
@pytest.mark.sweep(2)
def test_a_model_that_is_loaded_by_name_takes_both_gpus_and_trains_as_on_one(two_gpus, tmp_path, saved, task):
    folder, losses = saved("base", tiny_model(task=task, num_hidden_layers=4)), []
    for places, count in (({"": 0}, 1), (spread(tiny_model(task=task, num_hidden_layers=4)).hf_device_map, 2)):
        given = {"model": str(folder), "peft_config": lora(task)}
        trainer = build(tmp_path, task, with_=given, model_init_kwargs={"device_map": places}, **ON_GPU)
        trainer.train()
        assert parts_of(trainer).engines.packed
        assert len({weight.device for weight in trainer.model.parameters()}) == count
        losses.append(logged(trainer))
    assert losses[1] == pytest.approx(losses[0], rel=1e-3)


@pytest.mark.parametrize("family", ["lfm2", "llama"])
@pytest.mark.sweep(2)
def test_backward_threads_that_recompute_different_passes_at_once_give_trls_gradient(two_gpus, tmp_path, family):
    def with_its_own_loss(base):
        return type("Own", (base,), {"compute_loss": lambda self, *args, **kw: base.compute_loss(self, *args, **kw)})

    inside, together = set(), []

    def dawdle(module, args):
        if (thread := threading.get_ident()) != threading.main_thread().ident:
            inside.add(thread)
            time.sleep(0.004)
            together.append(len(inside))
            inside.remove(thread)

    steps = []
    for stock in (True, False):
        kinds = {"layer_types": ["conv", "full_attention"] * 2} if family == "lfm2" else {}
        model = tiny_model(family, num_hidden_layers=4, tie_word_embeddings=False, **kinds)
        model = model if stock else spread(model)  # TRL's own loss does not take scores from a second device
        given, budget = (
            {"model": model, "peft_config": lora()},
            {} if stock else {"max_batch_tokens": 40, "use_spare_memory": False},
        )
        trainer = build(
            tmp_path, stock=stock, rows=text_pairs(6), with_=given, subclass=with_its_own_loss, **budget, **ON_GPU
        )
        for name, module in () if stock else model.named_modules():
            if name.endswith(("in_proj", "out_proj", "q_proj", "o_proj", "norm")):
                module.register_forward_pre_hook(dawdle)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            loss, gradients, metrics = one_step(trainer)
        steps.append((loss, {name: gradient.cpu() for name, gradient in gradients.items()}, metrics))
    assert max(together) == 2
    assert_same_step(steps[1], steps[0], 1e-4)
    assert model.config._attn_implementation == "sdpa"
    assert all(layer.gradient_checkpointing for layer in model.model.layers)
