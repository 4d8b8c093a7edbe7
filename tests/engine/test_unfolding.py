"""Recurrent layers on the paths of a packed model, and MLPs on the tree of a padded one."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from prefpad.compat import with_forwards
from prefpad.core.groups import groups_of
from prefpad.core.paths import group_by_length, lay_out
from prefpad.core.tree import plan_tree
from prefpad.encode.tokens import TokenExample
from prefpad.engine import unfold
from prefpad.engine.fusions import compiled_layers
from prefpad.engine.passes import Pass
from prefpad.engine.scorer import Layout
from tests.engine.oracle import HYBRIDS, LAYOUTS, assert_equals_alone, branching_pairs, chosen_layout, one_pass
from tests.stacks import checkpoint_activations
from tests.tiny import tiny_model
from tests.trainers.twins import assert_same_step, build, lora, one_step, parts_of


@pytest.fixture
def many_groups(mocker):
    mocker.patch.object(unfold, "_CPU_OVERHEAD", 2)


def adapter(family):
    """PEFT refuses an adapter on some of Mamba's layers."""
    mamba = family in ("mamba", "nemotron_h", "granitemoehybrid")
    return lora(
        target_modules=["in_proj", "x_proj", "q_proj"] if mamba else r".*(_proj(_\w+)?|c_fc|dense|query_key_value)"
    )


def uneven_pairs():
    """One prompt of 200 tokens and three of 10, each with replies of 3 and 2."""
    prompts = [np.arange(start, start + size) for start, size in ((7, 200), (8, 10), (9, 10), (10, 10))]
    return [TokenExample(prompt, (np.array([5, 6, 2]), np.array([4, 2])), None) for prompt in prompts]


def shapes_seen(module):
    """At the weights of a linear layer, beneath anything that prefpad puts around it."""
    seen, own = [], module.forward
    module.forward = lambda states: seen.append(tuple(states.shape[:-1])) or own(states)
    return seen


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=9), min_size=1, max_size=6), st.sampled_from([None, 3])
)
def test_each_place_finds_its_token_among_the_owners_so_far(sequences, count):
    tree = plan_tree([np.array(ids) for ids in sequences], multiple=4)
    members = group_by_length([len(path) for path in tree.contexts], 1, count)
    groups, places = lay_out([[tree.contexts[index] for index in group] for group in members])
    assert count in (None, len(groups))
    owned = np.empty(0, dtype=int)
    for group in groups:
        owned = np.r_[owned, group.slots.flat[group.owners]]
        assert owned[group.sources].tolist() == group.slots.ravel().tolist()
    assert owned[places].tolist() == list(range(len(tree.input_ids)))


@pytest.mark.parametrize("family", [*HYBRIDS, "gpt_oss", "gemma4_text", "falcon", "bloom", "llama4_text", "llama4"])
def test_a_step_with_lora_and_activation_checkpointing_equals_the_sequences_alone(many_groups, family):
    model = tiny_model(family).train()
    checkpoint_activations(model)
    scorer, verdict = chosen_layout(get_peft_model(model, adapter(family)))
    assert verdict.layout is LAYOUTS[family]
    assert all(parameter.grad is None for parameter in model.parameters())
    assert_equals_alone(scorer, tolerance=3e-5)


@pytest.mark.parametrize("family", ["qwen3_5_text", "gpt_oss", "mamba", "bloom"])
def test_a_trainer_equals_stock_trl_and_says_what_the_model_gets(tmp_path, notices, family):
    def trainer(stock):
        return build(tmp_path, stock=stock, family=family, with_={"peft_config": adapter(family)})

    assert_same_step(one_step(trainer(False)), one_step(trainer(True)), 1e-4)
    said = {"gpt_oss": "attention layers run on the tree", "bloom": "MLPs and projections run once"}
    assert said.get(family, "recurrent or convolution layers run on each sequence's path") in notices()


@pytest.mark.parametrize("family", ["llama4", "llama4_text"])
def test_llama_4_trains(tmp_path, family):
    trainer = build(tmp_path, family=family, max_steps=1)
    assert np.isfinite(trainer.train().training_loss)
    assert parts_of(trainer).engines.policy.scorer.layout is Layout.UNFOLDED


@pytest.mark.parametrize("wrapped", ["layer", "mixer", "checkpointed layer"])
def test_a_layer_that_drops_the_route_is_recomputed_on_it_under_the_wrapper_of_fsdp(many_groups, wrapped):
    model = tiny_model("mamba")
    scorer, layers = chosen_layout(model)[0], model.backbone.layers
    if wrapped == "checkpointed layer":
        checkpoint_activations(model.train())
    if wrapped != "mixer":
        layers[0] = checkpoint_wrapper(layers[0])
    else:
        layers[0].mixer = checkpoint_wrapper(layers[0].mixer)
    assert_equals_alone(scorer)


def test_a_mixer_pads_by_length_and_its_projections_see_each_token_once():
    model = tiny_model("qwen3_5_text")
    scorer, layer, rows = chosen_layout(model)[0], model.model.layers[0], []
    mixer, own = layer.linear_attn, layer.linear_attn.forward
    first, last, mlp = map(shapes_seen, (mixer.in_proj_qkv, mixer.out_proj, layer.mlp.up_proj))
    # A fast kernel from the Hub is put in place in just this way.
    mixer.forward = kernel = lambda **given: rows.append(given["hidden_states"].shape[:2]) or own(**given)
    one_pass(scorer, uneven_pairs())
    assert rows == [(2, 203), (6, 13)]
    assert (first, last, mlp) == ([(1, 205), (1, 45)], [(1, 205), (1, 45)], [(1, 250)])
    assert mixer.forward.forward is kernel


def test_a_fused_kernel_that_reads_the_weights_of_the_projections_is_right(many_groups):
    model = tiny_model("lfm2")
    mixer = model.model.layers[0].conv

    def fused(hidden_states, **rest):
        b, c, x = mixer.in_proj(hidden_states).mT.chunk(3, dim=1)
        return (c * mixer.conv(b * x)[..., : x.shape[-1]]).mT @ mixer.out_proj.weight.T

    mixer.forward = fused
    scorer, verdict = chosen_layout(model)
    assert verdict.layout is Layout.PACKED
    assert_equals_alone(scorer)


def test_an_adapter_on_the_convolution_does_not_hide_the_mixer():
    model = get_peft_model(tiny_model("lfm2"), LoraConfig(target_modules=["q_proj"], modules_to_save=["conv.conv"]))
    assert [type(mixer).__name__ for mixer in chosen_layout(model)[0].mixers] == ["Lfm2ShortConv"]


def test_where_projections_gather_their_weights_any_batch_calls_them_equally_often():
    model = tiny_model("lfm2")
    projection = model.model.layers[0].conv.in_proj
    projection.weight.ds_tensor = None  # how ZeRO-3 marks a partitioned weight
    scorer, seen = chosen_layout(model)[0], shapes_seen(projection)
    for pairs in (uneven_pairs(), uneven_pairs()[:1]):
        seen.clear()
        one_pass(scorer, pairs)
        assert len(seen) == 3
    assert_equals_alone(scorer)


def test_in_a_padded_model_the_mlp_and_the_projections_see_each_token_once():
    model = tiny_model("bloom")
    scorer, layer = chosen_layout(model)[0], model.transformer.h[0]
    seen = [shapes_seen(part) for part in (layer.self_attention.query_key_value, layer.mlp.dense_4h_to_h)]
    one_pass(scorer, uneven_pairs())
    assert seen == [[(1, 250)], [(1, 250)]]


def test_routers_on_the_distinct_tokens_give_the_load_balancing_loss_of_the_padded_batch():
    scorer, losses = chosen_layout(tiny_model("mixtral"))[0], []
    for layout in (Layout.PADDED, Layout.UNFOLDED):
        scorer.use(layout)
        losses.append(scorer.run(Pass(groups_of(branching_pairs()), 8, [3, 5])).aux_loss)
    torch.testing.assert_close(*losses)


@pytest.mark.parametrize("family", ["lfm2", "bloom"])
def test_a_pass_leaves_the_model_as_it_was(family):
    model = tiny_model(family).train()
    checkpoint_activations(model)
    scorer = chosen_layout(model)[0]
    before = [copy.copy(vars(module)) for module in model.modules()]
    one_pass(scorer, branching_pairs()).sum().backward()
    assert [vars(module) for module in model.modules()] == before


@pytest.mark.slow
@pytest.mark.parametrize("family", ["lfm2", "bloom"])
def test_compiled_layers_are_right_and_serve_other_trees(many_groups, family):
    model = tiny_model(family).train()
    checkpoint_activations(model)
    scorer = chosen_layout(model)[0]
    torch.compiler.reset()
    with with_forwards(compiled_layers(scorer.layers, {"backend": "eager"})):
        found = one_pass(scorer, branching_pairs())
        found.sum().backward()
        with torch.compiler.set_stance("fail_on_recompile"):
            one_pass(scorer, uneven_pairs()).sum().backward()
    torch.testing.assert_close(found, one_pass(scorer, branching_pairs()))
