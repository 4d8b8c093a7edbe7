"""The model and tokenizer as objects, before TRL sees them, so that nothing is later reloaded by name."""

from typing import Any

import torch
from accelerate.utils import is_peft_model
from peft import PeftModel
from torch import Tensor
from transformers import AutoProcessor
from trl.kernels import ChunkedLogProbFunction
from trl.trainer.utils import create_model_from_path, model_accepts_images

from prefpad.errors import PrefPadError
from prefpad.modeling.head import LogitMap, TokenScores, chunked_head
from prefpad.modeling.loading import adapter_config, load_config, load_tokenizer, loading, model_class
from prefpad.notices import warn
from prefpad.trainers.sharding import check_shardable, mend_fsdp, shardable_quantization


def resolve_model(model: Any, args: Any, task: str, quantization: Any, *, peft: bool, needs_whole_weights: bool) -> Any:
    """Load `model` if it is a name. An adapter's name gives its base model with the adapter ready to train."""
    options = {"trust_remote_code": args.trust_remote_code, **(args.model_init_kwargs or {})}
    if not isinstance(model, str):
        if quantization is not None:
            raise PrefPadError("`quantization_config` applies only to a model given by name, and this one is loaded.")
        if args.model_init_kwargs:
            warn("`model_init_kwargs` is ignored, because the model is already loaded.")
        quantized = getattr(model, "is_quantized", False)
        mend_fsdp(args, peft=peft or is_peft_model(model), quantized=quantized, needs_whole_weights=False)
        check_shardable(args, model)
        return model

    if quantization is not None and options.get("quantization_config") is not None:
        raise PrefPadError("`quantization_config` is given to the trainer and in `model_init_kwargs`. Keep one.")
    quantization = options.pop("quantization_config", None) or quantization
    revision = options.get("revision")
    adapter = adapter_config(model, revision)
    if adapter is not None and peft:
        raise PrefPadError(f"{model} is already an adapter. Leave out `peft_config` (--use_peft) to train it further.")
    peft = peft or adapter is not None
    if quantization is not None and not peft:
        raise PrefPadError("Quantized weights cannot be trained themselves. Add `peft_config` (--use_peft) for QLoRA.")
    mend_fsdp(args, peft=peft, quantized=quantization is not None, needs_whole_weights=needs_whole_weights)
    quantization, options["dtype"] = shardable_quantization(args, quantization, options.get("dtype", "float32"))
    if quantization is not None:
        options["quantization_config"] = quantization
    if args.use_cpu:
        options.setdefault("device_map", None if quantization is None else "cpu")
    elif args.world_size > 1:
        options["device_map"] = None

    config = load_config(model, revision=revision, trust_remote_code=options["trust_remote_code"])
    # For a model that also takes images, None stands for the checkpoint's own class.
    builder = None if task == "dpo" and "vision_config" in config.sub_configs else model_class(config, task)
    if task == "reward":
        options["num_labels"] = 1
    name = model
    if adapter is not None:
        name, options["revision"] = adapter.base_model_name_or_path, adapter.revision
    with loading("model", name):
        loaded = create_model_from_path(name, builder, **options)
        if adapter is not None:
            loaded = PeftModel.from_pretrained(loaded, model, is_trainable=True, revision=revision)
    check_shardable(args, loaded)
    return loaded


def resolve_processor(given: Any, collator: Any, name: Any, model: Any, args: Any) -> Any:
    """The tokenizer or processor that was given, or the collator's. Only failing both is one loaded by name."""
    for candidate in (given, getattr(collator, "tokenizer", None)):
        if candidate is not None:
            return candidate
    revision = (args.model_init_kwargs or {}).get("revision") if isinstance(name, str) else None
    name = name if isinstance(name, str) else model.config.name_or_path
    if not name:
        raise PrefPadError("The model was not loaded from anywhere, so pass its tokenizer as `processing_class`.")
    if model_accepts_images(model):
        with loading("processor of", name):
            return AutoProcessor.from_pretrained(name, revision=revision, trust_remote_code=args.trust_remote_code)
    return load_tokenizer(name, revision=revision, trust_remote_code=args.trust_remote_code)


def fastest_head(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, logit_map: LogitMap
) -> TokenScores:
    """TRL's head is a Triton kernel on a GPU. Elsewhere, or with a padded vocabulary, ours is used."""
    head = trl_head if hidden.device.type in ("cuda", "xpu") and logit_map.vocabulary is None else chunked_head
    return head(hidden, weight, bias, targets, logit_map)


def trl_head(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, logit_map: LogitMap) -> TokenScores:
    temperature, columns_at_once = 1.0, 1 << 15
    outputs: tuple[torch.Tensor, ...] = ChunkedLogProbFunction.apply(
        *(hidden, weight, bias, targets, temperature, columns_at_once),
        *(logit_map.softcap, logit_map.scale, TokenScores._fields, None, None),
    )
    return TokenScores(outputs[0], *(column.detach() for column in outputs[1:5]))
