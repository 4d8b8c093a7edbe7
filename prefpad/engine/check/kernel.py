"""Each CUDA kernel against the plain code that it replaces, in outputs and gradients.

A kernel runs apart from the model, so that it adds nothing to the gradients and makes no collective call.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from prefpad.core.tree import Tree, plan_tree
from prefpad.engine.attention import Form, Kernels, TreeAttention
from prefpad.engine.flash import Varlen
from prefpad.engine.fusions import KernelCall, KernelCase, Operation
from prefpad.engine.logprobs import Kernel, LogitMap, chunked_head
from prefpad.engine.memory.free import is_out_of_memory

_WINDOW = 5  # a model's own window is longer than a probe, and a long one would hide an error of one token
_TOLERANCE = 0.03
_LAYER_TOLERANCE = {torch.bfloat16: 0.015, torch.float16: 0.002, torch.float32: 1e-4}


def checked_kernels(
    varlen: Varlen, forms: Iterable[Form], device: torch.device, dtype: torch.dtype
) -> tuple[Kernels, list[str]]:
    """The kernel for every form of attention that it computes rightly, and what went wrong with the others."""
    faults = {form: _fault(varlen, form, device, dtype) for form in set(forms) if form.suits_varlen}
    barred = frozenset(form for form, fault in faults.items() if fault is not None)
    notes = {
        f"Variable-length attention {faults[form]}, so layers with heads of size {form.head_dim}"
        f"{' and sinks' if form.sinks else ''} use the portable attention."
        for form in barred
    }
    return Kernels() if len(barred) == len(faults) else Kernels(varlen, barred=barred), sorted(notes)


def checked_layer_kernels(calls: Mapping[KernelCase, KernelCall]) -> tuple[dict[KernelCase, Operation], list[str]]:
    """The kernel for each case that has a right one, and a line for each kernel that failed or is missing."""
    trusted: dict[KernelCase, Operation] = {}
    failed: dict[str, list[str]] = defaultdict(list)
    for case, call in calls.items():
        found = {kernel: _layer_fault(kernel, call) for kernel in call.candidates}
        if right := [kernel for kernel, fault in found.items() if fault is None]:
            trusted[case] = right[0]
        elif found:
            failed[str(found[call.candidates[0]])].append(case.name)
    named = {fault: " and ".join(dict.fromkeys(names)) for fault, names in failed.items()}
    return trusted, [f"Liger's {name} kernel {fault}, so the plain layer is used." for fault, name in named.items()]


def head_fault(kernel: Kernel, device: torch.device, dtype: torch.dtype) -> str | None:
    """What goes wrong when the kernel scores a few tokens of a small, random head, or None."""

    def outcome(head: Kernel) -> list[Tensor]:
        random = torch.Generator().manual_seed(0)
        hidden = torch.randn(16, 64, generator=random).to(device, dtype).requires_grad_()
        weight = (torch.randn(256, 64, generator=random) / 8).to(device, dtype)
        scores = head(hidden, weight, None, torch.arange(16, device=device), LogitMap(), True).log_probs
        return [scores, *torch.autograd.grad(scores.sum(), hidden)]

    with torch.inference_mode(False), torch.enable_grad():
        try:
            found = outcome(kernel)
        except Exception as error:  # Triton has errors of its own, as where it finds no C compiler
            if is_out_of_memory(error):
                raise
            return _raised(error)
        number = _first_mismatch(found, outcome(chunked_head), _TOLERANCE)
    return None if number is None else f"gave a wrong {'gradient' if number else 'output'}"


def attention_by_path(inputs: list[Tensor], paths: list[np.ndarray], window: int | None) -> Tensor:
    """`inputs` holds the queries, keys and values, and the sinks if there are any."""
    query, key, value, *sinks = inputs
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    output = query.new_zeros(*query.shape[:2], value.shape[2])
    for path in (torch.from_numpy(path).to(query.device) for path in paths):
        seen = query.new_ones(len(path), len(path), dtype=torch.bool).tril().triu(1 - (window or len(path)))
        q, k, v = (tensor[path].transpose(0, 1) for tensor in (query, key, value))
        scores = (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(~seen, -torch.inf)
        scores = torch.cat([scores, *(sink[:, None, None].expand(-1, len(path), 1) for sink in sinks)], dim=-1)
        output = output.index_copy(0, path, (scores.softmax(-1)[..., : len(path)] @ v).transpose(0, 1))
    return output


def _trees() -> list[Tree]:
    """One tree fits in a kernel's tile of 128 tokens. The other has more queries and more ancestors than that."""
    stem = np.arange(140)
    return [
        plan_tree([stem[:20], np.r_[stem[:13], 0, 0, 0], np.r_[stem[:3], stem[:9]], stem[5:6]]),
        plan_tree([stem, np.r_[stem[:133], 0, 0, 0], np.r_[stem[:7], stem[:131]]]),
    ]


def _fault(varlen: Varlen, form: Form, device: torch.device, dtype: torch.dtype) -> str | None:
    random = torch.Generator().manual_seed(0)
    window = _WINDOW if form.windowed else None
    shapes = [(form.heads, form.head_dim), (form.key_heads, form.head_dim), (form.key_heads, form.value_dim)]
    for tree in _trees():
        weights, *inputs = (
            torch.randn(len(tree.input_ids), *shape, generator=random).to(device, dtype)
            for shape in [(form.heads, form.value_dim), *shapes]
        )
        inputs += [torch.linspace(0, 4, form.heads).to(device, dtype)] * form.sinks
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
            exact = [tensor.to(torch.float32, copy=True).requires_grad_() for tensor in inputs]
            expected = attention_by_path(exact, tree.paths, window)
            wanted = [expected, *torch.autograd.grad(expected, exact, weights.float())]
            try:
                leaves = [tensor.clone().requires_grad_() for tensor in inputs]
                output = TreeAttention(tree, device, Kernels(varlen))(*leaves, window=window)
                found = [output, *torch.autograd.grad(output, leaves, weights)]
            except (RuntimeError, TypeError, ValueError, AttributeError) as error:
                return _raised(error)
        if (number := _first_mismatch(found, wanted, _TOLERANCE)) is not None:
            return f"gave a wrong {'gradient' if number else 'output'}"
    return None


def _layer_fault(kernel: Operation, call: KernelCall) -> str | None:
    """The inputs are random, with the shapes and strides of the model's own. RoPE's tables are the model's."""

    def outcome(operation: Operation) -> list[Tensor]:
        random = torch.Generator().manual_seed(0)

        def like(tensor: Tensor) -> Tensor:
            return torch.empty_like(tensor).copy_(2 * torch.randn(tensor.shape, generator=random))

        leaves = [like(tensor).requires_grad_() for tensor in call.inputs[:2]]
        result = operation(*(tensor.clone() for tensor in (*leaves, *call.inputs[2:])))
        outputs = [result] if isinstance(result, Tensor) else list(result)
        return [*outputs, *torch.autograd.grad(outputs, leaves, [like(output) for output in outputs])]

    with torch.inference_mode(False), torch.enable_grad():
        try:
            found = outcome(kernel)
            wanted = outcome(call.plain)
        except Exception as error:  # Triton's compiler has errors of its own, and Liger may not be installed
            return _raised(error)
    number = _first_mismatch(found, wanted, max(_LAYER_TOLERANCE.get(tensor.dtype, 0) for tensor in call.inputs))
    if number is None:
        return None
    return f"differs from the model's own code in its {'output' if number < len(found) - 2 else 'gradient'}"


def _first_mismatch(found: Sequence[Tensor], wanted: Sequence[Tensor], tolerance: float) -> int | None:
    pairs = ((got.detach().float(), want.detach().float()) for got, want in zip(found, wanted, strict=True))
    right = [got.shape == want.shape and bool((got - want).norm() <= tolerance * want.norm()) for got, want in pairs]
    return None if all(right) else right.index(False)


def _raised(error: Exception) -> str:
    return f"raised {type(error).__name__}: {str(error).partition(chr(10))[0].rstrip('.')}"
