"""A run's model as the trainer would have it, with tensors that have a shape and a dtype but no memory.

The trainer's own measurement runs on it. The tensors claim to be on the CPU, because the meta device has no autocast
and PyTorch may have no CUDA. `_AsOnAGpu` covers the few operators that keep other tensors on a GPU.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import cache, partial
from typing import Any

import bitsandbytes as bnb
import numpy as np
import torch
import torch.nn.functional as F
from peft import PeftModel, get_peft_model
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.quantizers import AutoHfQuantizer

from prefpad import compat
from prefpad.encode.images import ImageEncoder
from prefpad.engine.attention import Kernels
from prefpad.engine.check import support
from prefpad.engine.check.forecast import forecast
from prefpad.engine.check.probes import Probes
from prefpad.engine.flash import flash
from prefpad.engine.heads import RewardHead, TokenHead
from prefpad.engine.logprobs import TokenScores
from prefpad.engine.memory.footprint import measure_footprint
from prefpad.engine.memory.plan import Footprint
from prefpad.engine.scorer import Layout, Scorer
from prefpad.engine.tower import FeatureCache, Tower, obstacle_to_tower
from prefpad.errors import PrefPadError
from prefpad.models.loading import check_dtype, class_for, disable_functional_dropout
from prefpad.planning.cards import CARDS
from prefpad.planning.run import Run
from prefpad.trainers.targets import give_default_targets

# CUDA's autocast computes these in fp32, and the CPU's leaves them as they are.
_IN_FP32 = {"softmax", "log_softmax", "layer_norm", "group_norm", "softplus", "pow", "__pow__", "rsqrt", "exp", "log"}
_IN_FP32 |= {"sum", "cumsum", "norm"}


def build(run: Run, *, sharded: bool) -> PreTrainedModel | PeftModel:
    """Under FSDP, a 4-bit model is loaded in the dtype that it computes in."""
    config = copy.deepcopy(run.config)
    quantization = run.quantization
    name = run.loading.get("dtype", "float32")
    check_dtype(name)
    dtype = (config.dtype or torch.float32) if name == "auto" else getattr(torch, name)
    dtype = (quantization and sharded and run.mixed) or dtype
    config.num_labels = config.num_labels if run.generates else 1
    kind = class_for(None, config, not run.generates)
    fake = compat.fake_tensors()
    remote = {"trust_remote_code": run.args.trust_remote_code} if hasattr(kind, "from_config") else {}
    # FlashAttention need not be installed here, and SDPA keeps no less than it.
    attention = "eager" if run.loading.get("attn_implementation") == "eager" else None
    with torch.device("meta"):
        model = compat.model_from_config(kind, config, dtype=dtype, attn_implementation=attention, **remote)
        if quantization:
            quantizer = AutoHfQuantizer.from_config(quantization, pre_quantized=False)
            quantizer.preprocess_model(model, dtype=dtype, device_map=None)
            quantizer.postprocess_model(model)
        try:
            adapter = copy.deepcopy(run.adapter)
            give_default_targets(adapter, model)
            model = get_peft_model(model, adapter) if adapter else model
        except ValueError as error:
            raise PrefPadError(str(error)) from error

    @cache
    def faked(tensor: Tensor) -> Tensor:  # tied weights stay tied
        with fake:
            empty = torch.empty(tensor.shape, dtype=tensor.dtype)
        return nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty

    @cache
    def quantized(shape: torch.Size) -> tuple[Tensor, bnb.functional.QuantState]:
        options = {"compress_statistics": quantization and quantization.bnb_4bit_use_double_quant}
        return bnb.functional.quantize_4bit(faked(torch.empty(shape, dtype=dtype, device="meta")), **options)

    for module in model.modules():
        own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        for key, tensor in own:
            setattr(module, key, faked(tensor))
        if isinstance(module, bnb.nn.Linear4bit):
            packed, module.quant_state = quantized(module.weight.shape)
            module.weight = nn.Parameter(packed, requires_grad=False)
            module.weight.quant_state = module.quant_state
            module.support_avx512bf16_for_cpu = False
            module.compute_dtype = dtype if sharded else module.compute_dtype
        elif isinstance(module, nn.Dropout) and getattr(run.args, "disable_dropout", False):
            module.p = 0
    if getattr(run.args, "disable_dropout", False):
        disable_functional_dropout(model)
    return model.train()


def cast_weights(model: nn.Module, dtype: torch.dtype) -> None:
    cast = cache(lambda weight: nn.Parameter(weight.detach().to(dtype), weight.requires_grad))
    for module in model.modules():
        for key, weight in list(module.named_parameters(recurse=False)):
            if weight.is_floating_point() and weight.dtype != dtype:
                setattr(module, key, cast(weight))


def scorer_for(run: Run, model: PreTrainedModel | PeftModel, pad_id: int, images: ImageEncoder | None = None) -> Scorer:
    """In the layout that the self-check is expected to choose, with the kernels that the run's card has."""
    mixed = run.mixed
    head = TokenHead(_like_trls_kernel) if run.generates else RewardHead()
    scorer = Scorer(model, head, pad_id, torch.device("cpu"), partial(torch.autocast, "cpu", mixed, bool(mixed)))
    scorer.config.pad_token_id = pad_id
    if images is not None:
        if reason := obstacle_to_tower(scorer.base):
            raise PrefPadError(f"The run would take TRL's own path, which has no plan, because {reason}.")
        scorer.tower = Tower(scorer.base, images, FeatureCache(0), sharded=False)
    config = copy.deepcopy(run.config)
    layout = forecast(config, head, images=images is not None, trust_remote_code=run.args.trust_remote_code).layout
    if support.needs_own_forward(scorer):
        layout = Layout.NATIVE
    elif layout is not Layout.NATIVE and (not run.args.packing or run.args.neftune_noise_alpha is not None):
        layout = Layout.PADDED
    in_half = mixed or scorer.base.dtype.itemsize == 2
    scorer.use(layout, Kernels(flash if in_half and CARDS[run.card].bf16 else None))
    return scorer


def measure(scorer: Scorer, tokenizer: PreTrainedTokenizerBase) -> Footprint:
    with scorer.fusions.applied(scorer.layout is Layout.PACKED), _two_of_a_kind(scorer) as like, _AsOnAGpu():
        try:
            found = measure_footprint(scorer, Probes(scorer, tokenizer), "cuda")
        except (RuntimeError, NotImplementedError) as error:
            raise PrefPadError(
                f"A {type(scorer.base).__name__} cannot be run without its weights ({error!s:.200}), so it has no plan "
                "ahead of time. The trainer makes one at its first step."
            ) from error
    values = {field.name: getattr(found, field.name) for field in fields(found)}
    return replace(found, **{name: rows[like] for name, rows in values.items() if np.ndim(rows) == 2})


@contextmanager
def _two_of_a_kind(scorer: Scorer) -> Iterator[list[int]]:
    """Later layers of a kind only repeat the second one's output. Yields the layer whose figures each should get.

    The first would not do, because it is charged for what all layers share.
    """
    kinds = dict(zip(scorer.text_layers, getattr(scorer.config, "layer_types", None) or (), strict=False))
    alike = defaultdict[object, list[int]](list)
    like = list[int]()
    outputs = dict[int, object]()
    for number, layer in enumerate(scorer.layers):
        weights = tuple((name, weight.shape, weight.requires_grad) for name, weight in layer.named_parameters())
        (group := alike[kinds.get(layer), weights]).append(number)
        like.append(group[:2][-1])

    def forward(number: int, own: Callable[..., object], *args: object, **kwargs: object) -> object:
        if like[number] == number:
            outputs[number] = own(*args, **kwargs)
        return outputs[like[number]]

    with compat.with_forwards({layer: partial(forward, n, layer.forward) for n, layer in enumerate(scorer.layers)}):
        yield like


class _AsOnAGpu(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if func is F.scaled_dot_product_attention and kwargs.get("enable_gqa"):
            query, key, value, *others = args
            args = query, *(x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value)), *others
        if name == "_grouped_mm":  # without values it takes bf16 alone. One expert's product keeps the same
            with torch.autocast("cpu", enabled=False):
                return args[0] @ args[1][0]
        if name in _IN_FP32 and torch.is_autocast_enabled("cpu"):
            args = [_widened(value) for value in args]
            kwargs = {key: _widened(kwargs[key]) for key in kwargs}
        return func(*args, **kwargs)


def _widened(value: object) -> object:
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value


def _like_trls_kernel(hidden: Tensor, *others: object) -> TokenScores:
    """It keeps its input for the backward pass. The footprint knows its working memory."""
    return TokenScores(hidden.sin()[:, 0].float())
