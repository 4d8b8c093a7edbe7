"""Both attention back ends against a dense mask built from the tree's paths."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from prefpad.core.groups import Sample
from prefpad.core.tree import Slots, plan_tree
from prefpad.engine import attention
from prefpad.engine.attention import Kernels, TreeAttention
from prefpad.engine.check import layout as check
from prefpad.engine.check.layout import SelfCheck
from prefpad.engine.check.probes import Probes
from prefpad.engine.flash import flash
from prefpad.engine.heads import TokenHead
from prefpad.engine.scorer import Layout, Scorer
from tests.engine.contract import flash_on_the_cpu
from tests.engine.oracle import assert_equals_alone, chosen_layout
from tests.tiny import tiny_model
from tests.trainers.twins import peak_memory

CPU = torch.device("cpu")
SEQUENCES = st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=14), min_size=1, max_size=6)


def dense(tree, query, key, value, sinks=None, *, window, softcap):
    seen = torch.eye(len(query), dtype=torch.bool)
    for path in tree.paths:
        for depth, slot in enumerate(path):
            seen[slot, path[max(depth + 1 - (window or 99), 0) : depth + 1]] = True
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * 0.3
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    weights = scores.exp() * seen
    total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", weights / total, value)


@pytest.mark.parametrize("sinks", [False, True])
@pytest.mark.parametrize("back_end", ["sdpa", "products", "varlen"])
@settings(derandomize=True, max_examples=50, deadline=None)
@given(SEQUENCES, st.sampled_from([None, 1, 4]), st.sampled_from([None, 1.5]), st.sampled_from([1, 2, 4]))
def test_outputs_and_gradients_equal_dense_attention(back_end, sinks, sequences, window, softcap, key_heads):
    tree, random = plan_tree([np.array(ids) for ids in sequences], multiple=4), torch.Generator().manual_seed(0)
    real = max(path.max() for path in tree.paths) + 1
    size = len(tree.input_ids)
    shapes = [(size, 4, 8), (size, key_heads, 8), (size, key_heads, 8 if key_heads < 4 else 6), *[(4,)] * sinks]
    inputs = [torch.randn(shape, generator=random).requires_grad_() for shape in shapes]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "_BLOCK", 3)  # so that short segments span several blocks
        patch.setattr(attention, "_CPU_BLOCK", 3)
        kernels = Kernels(flash if back_end == "varlen" else None, back_end == "products")
        with flash_on_the_cpu():
            found = TreeAttention(tree, CPU, kernels)(*inputs, scale=0.3, window=window, softcap=softcap)[:real]
            gradients = torch.autograd.grad(found, inputs, weights := torch.randn(found.shape, generator=random))
    expected = dense(tree, *inputs, window=window, softcap=softcap)[:real]
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, inputs, weights))


@pytest.mark.parametrize("window", [None, 4])
def test_off_the_cpu_each_row_of_a_mask_is_aligned_for_the_kernels(mocker, window):
    sdpa, meta = mocker.spy(attention.F, "scaled_dot_product_attention"), torch.device("meta")
    tree = plan_tree([np.arange(21), np.r_[:17, 0, 0, 0], np.r_[:11, 0]])
    tree_attention = TreeAttention(tree, meta, Kernels())
    query, key = (torch.empty(n, 2, 8, device=meta) for n in (len(tree.input_ids), len(tree_attention.key_slots)))
    tree_attention._by_sdpa(query, key, key, 1.0, window, 0.0)
    masks = [call.args[3] for call in sdpa.call_args_list if len(call.args) > 3]
    assert len(masks) >= 2
    assert {(mask.storage_offset(), mask.stride(0) % 16) for mask in masks} == {(0, 0)}


@pytest.fixture
def as_on_a_gpu(mocker):
    mocker.patch.object(check, "find_varlen", return_value=flash)


@pytest.mark.parametrize("family", ["gemma3_text", "gpt_oss"])
@pytest.mark.parametrize(
    ("kernel", "note"),
    [
        ({}, None),
        ({"corner": "upper"}, "gave a wrong output"),
        ({"query_gradient": 0.8}, "gave a wrong gradient"),
        (None, "raised NotImplementedError"),  # the real operator, which has no CPU kernel
    ],
)
def test_the_self_check_takes_the_variable_length_kernel_only_if_it_is_right(as_on_a_gpu, family, kernel, note):
    with nullcontext() if kernel is None else flash_on_the_cpu(**kernel):
        scorer, verdict = chosen_layout(tiny_model(family))
        assert (verdict.layout, scorer.kernels.varlen) == (Layout.PACKED, None if note else flash)
        assert [note in text for text in verdict.notes] == ([True] if note else [])
        assert_equals_alone(scorer)


def test_a_kernel_that_goes_wrong_only_above_128_queries_is_not_taken(mocker):
    def by_size(query, key, value, sinks, segments, scale, window):
        return flash(query, key, value, sinks, segments, scale * (2 if segments.most_queries > 128 else 1), window)

    mocker.patch.object(check, "find_varlen", return_value=by_size)
    with flash_on_the_cpu():
        scorer, verdict = chosen_layout(tiny_model())
    assert scorer.kernels.varlen is None
    assert "gave a wrong output" in verdict.notes[0]


@pytest.mark.parametrize(("head_size", "widest", "notes"), [(512, 256, 0), (16, 8, 1)])
def test_one_wide_layer_leaves_the_fast_kernel_to_the_others(as_on_a_gpu, mocker, head_size, widest, notes):
    with flash_on_the_cpu(widest=widest):
        scorer, verdict = chosen_layout(tiny_model("gemma4_text", global_head_dim=head_size))
        assert "2 by variable-length attention and 1 by SDPA" in verdict.detail
        assert len(verdict.notes) == notes
        portable = mocker.spy(TreeAttention, "_by_sdpa")
        assert_equals_alone(scorer, tolerance=1e-4)
    assert [call.args[1].shape[-1] for call in portable.call_args_list] == [head_size]


@pytest.mark.parametrize("offset", [0.0, 600.0])
def test_matrix_products_are_used_only_where_bf16_scores_are_fine_enough(mocker, tokenizer, offset):
    mocker.patch.object(check, "products_are_faster", return_value=True)  # stands in for such a CPU
    model = tiny_model("gpt2")
    for block in model.transformer.h:  # a bias on the keys adds the same large number to all of a query's scores
        block.attn.c_attn.bias.data[32:64] = offset
    scorer = Scorer(model.bfloat16(), TokenHead(), 0)
    verdict = SelfCheck(scorer, Probes(scorer, tokenizer).branching()).choose()
    assert (verdict.layout, scorer.kernels.products, bool(verdict.notes)) == (Layout.PACKED, not offset, bool(offset))


def test_in_bf16_matrix_products_err_little_more_than_sdpa():
    tree, random = plan_tree([np.arange(60), np.r_[:30, 99:130]]), torch.Generator().manual_seed(0)
    inputs = [(3 * torch.randn(len(tree.input_ids), 4, 16, generator=random)).bfloat16() for _ in range(3)]
    exact = dense(tree, *(tensor.double() for tensor in inputs), window=None, softcap=None)
    sdpa, products = (
        (TreeAttention(tree, CPU, Kernels(products=use))(*inputs, scale=0.3) - exact).norm() for use in (False, True)
    )
    assert products < 2 * sdpa  # each rounds its output; products also round their weights


def conversation(turns, question=6, thought=10):
    """Each turn's thought is left out of the history, so each is a branch whose path holds all the earlier turns."""
    history = np.arange(turns * question) + 1000
    return plan_tree([np.r_[history[: (turn + 1) * question], np.full(thought, turn)] for turn in range(turns)])


@pytest.mark.parametrize(("window", "softcap", "sinks"), [(None, None, False), (9, None, True), (None, 1.5, False)])
@pytest.mark.parametrize("back_end", ["sdpa", "products", "varlen"])
def test_past_the_budget_of_keys_the_parts_give_the_same(mocker, back_end, window, softcap, sinks):
    tree = conversation(16, question=4, thought=2)
    random = torch.Generator().manual_seed(0)
    shapes = [(len(tree.input_ids), heads, 8) for heads in (4, 2, 2)] + [(4,)] * sinks
    inputs = [torch.randn(shape, generator=random).requires_grad_() for shape in shapes]
    weights = torch.randn(shapes[0], generator=random)
    gather = mocker.spy(attention, "gather_rows")
    kernels = Kernels(flash if back_end == "varlen" else None, back_end == "products")
    with flash_on_the_cpu():
        found = TreeAttention(tree, CPU, kernels)(*inputs, scale=0.3, window=window, softcap=softcap)
        gradients = torch.autograd.grad(found, inputs, weights)
    assert max(len(call.args[1]) for call in gather.call_args_list) <= 2 * len(tree.input_ids)
    expected = dense(tree, *inputs, window=window, softcap=softcap)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, inputs, weights))


def test_the_parts_drop_the_same_weights_when_they_run_again():
    tree = conversation(16, question=4, thought=2)
    query, key, value = (torch.randn(len(tree.input_ids), 2, 8).requires_grad_() for _ in range(3))
    output = TreeAttention(tree, CPU, Kernels(products=True))(query, key, value, dropout=0.5).sum()
    # The output is linear in the values, so only the right gradient gives it back.
    torch.testing.assert_close((torch.autograd.grad(output, value)[0] * value).sum(), output, rtol=1e-4, atol=1e-3)


def test_memory_grows_with_the_trees_tokens_and_not_with_turns_times_history(mocker):
    def bytes_a_token(turns):
        tree = conversation(turns)
        inputs = [torch.randn(len(tree.input_ids), 4, 64).requires_grad_() for _ in range(3)]
        attend = TreeAttention(tree, CPU, Kernels())
        return peak_memory(lambda: attend(*inputs).sum().backward()) / len(tree.input_ids)

    few, many = bytes_a_token(10), bytes_a_token(100)
    mocker.patch.object(attention, "attention_parts", lambda keys, tokens: [range(len(keys))])
    unbounded = bytes_a_token(100)
    print(f"Bytes a token: {few:.0f} at 10 turns, {many:.0f} at 100, and {unbounded:.0f} at 100 with no budget.")
    assert many < 1.2 * few and unbounded > 4 * many
    tree = conversation(100)
    size = Slots(packed=True).size([Sample(tree.input_ids[path], np.array([1])) for path in tree.paths])
    assert size.keys == 3 * size.tokens < sum(map(len, tree.contexts))
