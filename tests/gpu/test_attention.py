"""The CUDA kernels against plain attention on each path, at lengths that span several of their tiles."""

import numpy as np
import pytest
import torch

from prefpad.core.tree import plan_tree
from prefpad.engine.attention import Kernels, TreeAttention
from prefpad.engine.check.kernel import attention_by_path
from prefpad.engine.flash import find_varlen
from tests import simcuda
from tests.engine.test_attention import conversation

pytestmark = [pytest.mark.gpu, pytest.mark.parity]

SHRINK = 5 if simcuda.is_installed() else 1  # the longest path still crosses a tile of 128
CUDA = torch.device("cuda")
TOLERANCE = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-5}


def long_tree():
    """Branches with one token, with fewer tokens than ancestors, with more, and with no ancestor."""
    a, b, c = (np.random.default_rng(n).integers(9, 9999, n // SHRINK) for n in (701, 333, 530))
    parts = [a[:-1], [1]], [a[: 603 // SHRINK], b[: 77 // SHRINK]], [a[: 131 // SHRINK], c]
    return plan_tree([a, *map(np.concatenate, parts), b, np.array([3])])


@pytest.mark.parametrize("window", [None, 200], ids=["whole", "window"])
@pytest.mark.parametrize(
    ("key_heads", "width", "value_width", "sinks"),
    [
        *((heads, width, width, False) for heads, width in [(4, 64), (2, 128), (1, 256), (2, 80), (1, 512)]),
        (4, 192, 128, False),
        (1, 64, 64, True),
        (2, 128, 128, True),
    ],
)
@pytest.mark.parametrize(
    ("back_end", "dtype"),
    [
        *(("varlen", dtype) for dtype in (torch.bfloat16, torch.float16)),
        *(("sdpa", dtype) for dtype in TOLERANCE),
        ("products", torch.float32),
    ],
    ids=str,
)
def test_outputs_and_gradients_equal_attention_on_each_path(
    flash, back_end, dtype, key_heads, width, value_width, sinks, window
):
    window = window and window // SHRINK
    tree, random = long_tree(), torch.Generator().manual_seed(0)
    shapes = [(4, value_width), (4, width), (key_heads, width), (key_heads, value_width)]
    weights, *inputs = (torch.randn(len(tree.input_ids), *shape, generator=random).to(CUDA, dtype) for shape in shapes)
    inputs += [torch.tensor([0.0, 3, 5, 7]).to(CUDA, dtype)] * sinks  # the last outweighs all keys together
    exact = [tensor.to(torch.float64).requires_grad_() for tensor in inputs]
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    kernels = Kernels(find_varlen(CUDA, dtype) if back_end == "varlen" else None, back_end == "products")
    assert (kernels.varlen is not None) == (back_end == "varlen")
    output = TreeAttention(tree, CUDA, kernels)(*leaves, window=window)
    expected = attention_by_path(exact, tree.paths, window)
    found = [output, *torch.autograd.grad(output, leaves, weights)]
    for got, want in zip(found, [expected, *torch.autograd.grad(expected, exact, weights.double())], strict=True):
        assert (got - want).norm() <= TOLERANCE[dtype] * (1 + 2 * sinks) * want.norm()


@pytest.mark.parametrize("back_end", ["varlen", "sdpa"])
def test_in_parts_a_long_conversation_equals_attention_on_each_path(flash, back_end):
    tree = conversation(24)
    random = torch.Generator().manual_seed(0)
    drawn = (torch.randn(len(tree.input_ids), heads, 64, generator=random) for heads in (4, 4, 2, 2))
    weights, *leaves = (tensor.to(CUDA, torch.bfloat16).requires_grad_() for tensor in drawn)
    exact = [tensor.detach().double().requires_grad_() for tensor in leaves]
    kernels = Kernels(find_varlen(CUDA, torch.bfloat16) if back_end == "varlen" else None)
    output = TreeAttention(tree, CUDA, kernels)(*leaves)
    expected = attention_by_path(exact, tree.paths, None)
    found = [output, *torch.autograd.grad(output, leaves, weights)]
    for got, want in zip(found, [expected, *torch.autograd.grad(expected, exact, weights.double())], strict=True):
        assert (got - want).norm() <= TOLERANCE[torch.bfloat16] * want.norm()
