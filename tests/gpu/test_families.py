"""Each family on a GPU, with the trainers' head, against the sequences alone."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from prefpad.engine.scorer import Layout
from prefpad.trainers.engines import fastest_head
from tests.engine.oracle import (
    FAMILIES_AND_TASKS,
    HYBRIDS,
    LAYOUTS,
    PACKED,
    alone,
    assert_equals_alone,
    batched,
    chosen_layout,
)
from tests.stacks import checkpoint_activations
from tests.tiny import tiny_model

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def convolutions_in_full_precision():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("family", [*HYBRIDS, "gpt_oss", "falcon", "bloom"])
@pytest.mark.sweep(2)
def test_layers_are_recomputed_on_the_same_route_in_the_backward_thread(family):
    with_mamba = family in ("mamba", "nemotron_h", "granitemoehybrid")  # peft refuses some of those layers
    targets = ["in_proj", "x_proj", "q_proj"] if with_mamba else "all-linear"
    model = tiny_model(family).cuda().train()
    checkpoint_activations(model)
    model = get_peft_model(model, LoraConfig(r=4, target_modules=targets, init_lora_weights=False))
    scorer, verdict = chosen_layout(model)
    assert verdict.layout is LAYOUTS[family]
    assert_equals_alone(scorer, tolerance=1e-4)


@pytest.mark.parametrize(("family", "task"), FAMILIES_AND_TASKS)
@pytest.mark.sweep(3)
def test_fp32_scores_and_gradients_equal_each_sequence_alone(family, task):
    scorer, verdict = chosen_layout(tiny_model(family, task).cuda(), task, head=fastest_head)
    assert verdict.layout is LAYOUTS[family]
    assert_equals_alone(scorer, tolerance=5e-5)


@pytest.mark.parametrize("family", PACKED)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.sweep(5)
def test_variable_length_attention_is_chosen_and_rounds_no_worse_than_the_model(flash, family, dtype):
    def model():
        """A pad embedding of zeros, which no trained model has, makes a norm's gradient overflow in fp16."""
        found = tiny_model(family)
        for table in (module for module in found.modules() if isinstance(module, torch.nn.Embedding)):
            table.weight.data[0] = table.weight.data[3:5].mean(0)
        return found.to("cuda", dtype)

    scorer, verdict = chosen_layout(model(), head=fastest_head)
    assert (verdict.layout, verdict.notes) == (Layout.PACKED, [])
    assert (scorer.kernels.varlen is None) == (family in ("gemma2", "mamba"))  # soft-capped, and without attention

    def flat(scores, gradients):
        return scores.float(), torch.cat([gradient.flatten().float() for gradient in gradients.values()])

    exact = flat(*alone(model().float(), "dpo"))
    for packed, own, want in zip(flat(*batched(scorer)), flat(*alone(scorer.model, "dpo")), exact, strict=True):
        assert (packed - want).norm() <= 3 * (own - want).norm()
