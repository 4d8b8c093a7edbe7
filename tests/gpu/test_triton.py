"""Our calls of TRL's Triton head and of Liger's kernels. Without a real card, Triton's interpreter runs the kernels."""

import importlib.util
import sys

import numpy as np
import pytest
import torch

from prefpad.engine.check.kernel import checked_layer_kernels
from prefpad.engine.fusions import Fusions
from prefpad.engine.logprobs import LogitMap, scores_from_logits
from prefpad.trainers.engines import fastest_head
from tests import simcuda
from tests.tiny import tiny_model

pytestmark = [pytest.mark.gpu, pytest.mark.parity]


@pytest.fixture
def real_kernels(monkeypatch):
    """Loads a module of kernels. The simulated device puts plain twins in their place, so it gets a fresh copy."""
    triton = pytest.importorskip("triton")

    def load(path):
        module = importlib.import_module(path)
        if not simcuda.is_installed():
            return module
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        # Triton's own reductions were compiled for a card when it was imported, and its interpreter has no libdevice.
        for name, function in list(vars(triton.language).items()):
            if isinstance(function, triton.JITFunction):
                monkeypatch.setattr(triton.language, name, triton.jit(function.fn))
        monkeypatch.setattr(triton.language.extra.libdevice, "expm1", lambda x: triton.language.exp(x) - 1)
        monkeypatch.setattr(triton.language.extra.libdevice, "tanh", lambda x: 2 * triton.language.sigmoid(2 * x) - 1)
        spec = importlib.util.spec_from_file_location(path, module.__file__)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        monkeypatch.setitem(sys.modules, path, module)
        return module

    return load


@pytest.fixture
def kernels(real_kernels, monkeypatch):
    module = real_kernels("trl.kernels.chunked_logprob")
    monkeypatch.setattr(sys.modules["trl.kernels"], "ChunkedLogProbFunction", module.ChunkedLogProbFunction)
    return module


@pytest.mark.parametrize(("logit_map", "frozen"), [(LogitMap(), True), (LogitMap(0.5, 2.0), False)])
def test_scores_and_gradients_equal_those_of_whole_logits(kernels, mocker, logit_map, frozen):
    launches = [mocker.spy(kernel, "run") for kernel in (kernels._forward_kernel, kernels._backward_kernel)]
    torch.manual_seed(0)
    hidden = torch.randn(5, 8, device="cuda", requires_grad=True)
    weight, bias = (torch.randn(shape, device="cuda", requires_grad=not frozen) for shape in ((1100, 8), (1100,)))
    logits = (hidden @ weight.T + bias) * logit_map.scale
    logits = logit_map.softcap * torch.tanh(logits / logit_map.softcap) if logit_map.softcap else logits
    targets = torch.cat([logits[:2].argmax(-1), torch.tensor([0, 500, 1099], device="cuda")])
    found, expected = fastest_head(hidden, weight, bias, targets, logit_map), scores_from_logits(logits, targets)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    leaves, grad = [hidden] if frozen else [hidden, weight, bias], torch.randn(5, device="cuda")
    gradients = [torch.autograd.grad(s.log_probs @ grad + s.entropy.sum(), leaves) for s in (found, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
    assert [spy.call_count for spy in launches] == [1, 1]


@pytest.mark.parametrize(
    ("family", "gate"), [("qwen3", ["SwiGLU"]), ("gemma2", ["GeGLU"]), ("gpt_neox", []), ("gpt_oss", [])]
)
def test_ligers_own_kernels_pass_the_self_check(real_kernels, monkeypatch, family, gate):
    """Gemma has another activation, GPT-NeoX rotates a part of each head, and gpt-oss does not repeat its angles."""
    model = tiny_model(family).cuda()
    with (fusions := Fusions(model)).applied(), fusions.kernels.observed() as calls, torch.no_grad():
        model(torch.arange(7, 10, device="cuda")[None])
    # The interpreter hands a kernel its floats as Python's, and the compiler as tensors.
    from triton.runtime import interpreter

    def converted(value, stock=interpreter._implicit_cvt, tl=interpreter.tl):
        if not isinstance(value, float):
            return stock(value)
        return tl.tensor(interpreter.TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)

    monkeypatch.setattr(interpreter, "_implicit_cvt", converted)
    for name in ("rope", "swiglu", "geglu"):
        real_kernels(f"liger_kernel.ops.{name}")
    trusted, notes = checked_layer_kernels(calls)
    assert ([case.name for case in trusted], notes) == (["RoPE", *gate], [])
