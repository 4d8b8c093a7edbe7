"""The model and tokenizer as objects, before TRL sees them, so that nothing is later reloaded by name."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeAlias

import torch
from accelerate.utils import extract_model_from_parallel, is_compiled_module, is_peft_model
from peft import PeftConfig, PeftModel, get_peft_model
from transformers import (
    BitsAndBytesConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
    Trainer,
    TrainingArguments,
)

from prefpad import compat, ranks
from prefpad.collate.collator import PrefPadCollator
from prefpad.encode.images import ImageEncoder
from prefpad.encode.saved import REFERENCE
from prefpad.engine.tower import both_ways
from prefpad.errors import PrefPadError
from prefpad.models.loading import (
    adapter_config,
    disable_functional_dropout,
    keep_quantized_weights_trainable,
    load_model,
)
from prefpad.models.sharding import FsdpSettings, check_shardable, fix_fsdp_settings, shardable_quantization
from prefpad.models.tokenizers import load_processor, load_tokenizer, use_chat_template
from prefpad.models.vocab import pad_vocabulary
from prefpad.models.weights import base_model, is_partitioned
from prefpad.notices import say, warn
from prefpad.stack import release
from prefpad.trainers.config import Options
from prefpad.trainers.fsdp import loading_for_fsdp

Arguments = dict[str, Any]  # those of a TRL trainer's constructor, by name
Processor: TypeAlias = PreTrainedTokenizerBase | ProcessorMixin
_STARTS_AT_ZERO = ("gaussian", "eva", "orthogonal")


def resolve(
    given: Arguments, options: Options, *, reward: bool, trls_collator: bool
) -> tuple[PreTrainedTokenizerBase, list[PreTrainedModel]]:
    """Put objects in place of the names among a trainer's arguments. Returns the text tokenizer and the models."""
    args = given["args"]
    name = given["model"]
    with ranks.failing_together():  # one node may have to download what the others have
        model = _model(name, args, reward, given.pop("quantization_config"), given["peft_config"], trls_collator)
    processor = _processor(given, "vision_config" in model.config.sub_configs or "image" in model.input_modalities)
    given.update(model=model, processing_class=processor)
    tokenizer = getattr(processor, "tokenizer", processor)
    tokenizer.chat_template = tokenizer.chat_template or processor.chat_template
    loading = {"revision": (args.model_init_kwargs or {}).get("revision"), "trust_remote_code": args.trust_remote_code}
    use_chat_template(tokenizer, options.chat_template, model.config.name_or_path, **loading)
    if options.chat_template is not None:
        processor.chat_template = tokenizer.chat_template
    models = [found for found in (model, given.get("ref_model")) if found is not None]
    for found in models:
        if is_compiled_module(found):
            say("A model compiled as a whole would recompile for each tree, so it runs eagerly. Set `torch_compile`.")
        compat.forget_earlier_trainers(base_model(extract_model_from_parallel(found, keep_torch_compile=False)))
        keep_quantized_weights_trainable(found)
        if getattr(args, "disable_dropout", False):
            disable_functional_dropout(found)
    return tokenizer, models


def pad_vocabulary_of(model: PreTrainedModel | PeftModel, args: TrainingArguments, multiple: int | None) -> None:
    if multiple is None:
        return
    if FsdpSettings(args).wanted or args.deepspeed_plugin is not None:
        raise PrefPadError("`pad_vocab_to_multiple_of` cannot trim sharded checkpoints. Leave it unset, or use DDP.")
    before, after = pad_vocabulary(base_model(model), multiple)
    say(f"The vocabulary of {before} takes {after} rows in memory; logits and checkpoints keep {before}.")


def keep_adapter_precise(model: PreTrainedModel | PeftModel, args: TrainingArguments) -> Callable[[], None]:
    """TRL rounds a QLoRA adapter to bf16, which loses most small updates. Returns a function that undoes that.

    A saved adapter also gets its exact values back. DeepSpeed keeps fp32 copies of its own. Before 1.20, TRL does so
    also without mixed precision, where a trained head has to get the model's own dtype back.
    """
    rounds = getattr(model, "is_quantized", False) and args.deepspeed_plugin is None
    rounds = rounds and (args.bf16 or release("trl") < (1, 20))
    dtype = model.dtype
    exact = {
        weight: weight.data for weight in model.parameters() if rounds and is_peft_model(model) and weight.requires_grad
    }

    def restore() -> None:
        for name, weight in model.named_parameters() if rounds else ():
            if weight.requires_grad:
                wanted = dtype if "modules_to_save" in name and not args.bf16 and not args.fp16 else torch.float32
                weight.data = exact.pop(weight, weight.data).to(weight.device, wanted)

    return restore


def upcast_trainable_fp16(trainer: Trainer) -> None:
    """The scaler refuses fp16 gradients. peft widens an adapter's own weights, but not a trained head or bias."""
    narrow = [weight for weight in trainer.model.parameters() if weight.requires_grad and weight.dtype == torch.float16]
    if not narrow or trainer.accelerator.scaler is None or trainer.is_fsdp_enabled:
        return
    if not is_peft_model(trainer.model):
        raise PrefPadError(
            "With `fp16=True`, the weights that are trained must be fp32, and this model's are fp16. Load it with "
            '`dtype="float32"`, or train an adapter.'
        )
    for weight in narrow:
        weight.data = weight.data.float()


def put_on_device(trainer: Trainer) -> None:
    """With settings such as `bf16_full_eval`, transformers moves the model only on first use. We need it sooner."""
    placed_by_others = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or trainer.is_model_parallel
    if not placed_by_others and all(weight.is_cpu for weight in trainer.model.parameters()):
        compat.move_to_device(trainer)


def _model(
    model: str | PreTrainedModel | PeftModel,
    args: TrainingArguments,
    reward: bool,
    quantization: BitsAndBytesConfig | None,
    adapter: PeftConfig | None,
    trls_collator: bool,
) -> PreTrainedModel | PeftModel:
    """Load `model` if it is a name. An adapter's name gives its base model with the adapter ready to train."""
    peft = adapter is not None
    if not isinstance(model, str):
        if quantization is not None:
            raise PrefPadError("`quantization_config` applies only to a model given by name, and this one is loaded.")
        if args.model_init_kwargs:
            warn("`model_init_kwargs` is ignored, because the model is already loaded.")
        quantized = getattr(model, "is_quantized", False)
        fix_fsdp_settings(args, peft=peft or is_peft_model(model), quantized=quantized, needs_whole_weights=False)
        check_shardable(args, model)
        return model

    options = _loading_options(args)
    if quantization is not None and options.get("quantization_config") is not None:
        raise PrefPadError("`quantization_config` is given to the trainer and in `model_init_kwargs`. Keep one.")
    quantization = options.pop("quantization_config", None) or quantization
    whole = hasattr(args, "precompute_ref_log_probs") and (args.precompute_ref_log_probs or not peft)
    if (saved := adapter_config(model, options.get("revision"))) is not None:
        if peft:
            raise PrefPadError(
                f"{model} is already an adapter. Leave out `peft_config` (--use_peft) to train it further."
            )
        peft = True
        adapter = saved
    quantized = quantization is not None and not getattr(quantization, "dequantize", False)
    if quantized and not peft:
        raise PrefPadError("Quantized weights cannot be trained themselves. Add `peft_config` (--use_peft) for QLoRA.")
    fix_fsdp_settings(args, peft=peft, quantized=quantized, needs_whole_weights=whole)
    options.setdefault("dtype", "float32")
    if quantized:
        quantization, options["dtype"] = shardable_quantization(args, quantization, options["dtype"])
    if quantization is not None:
        options["quantization_config"] = quantization
    if args.device.type in ("cpu", "mps"):
        options.setdefault("device_map", "cpu" if quantization is not None and args.use_cpu else None)
    else:
        options["device_map"] = None if args.world_size > 1 else options.get("device_map", "auto")
    with loading_for_fsdp(args, adapter, trls_collator=trls_collator):
        loaded = load_model(model, reward=reward, trainable=True, **options)
    check_shardable(args, loaded)
    return loaded


def _processor(given: Arguments, takes_images: bool) -> Processor:
    """The tokenizer or processor that was given, to the trainer or its collator. Failing that, the model's own."""
    args = given["args"]
    model = given["model"]
    collator = given["data_collator"]
    held = (given["processing_class"], *(getattr(collator, name, None) for name in ("processor", "tokenizer")))
    if (found := next((each for each in held if each is not None), None)) is not None:
        return found
    revision = (args.model_init_kwargs or {}).get("revision") if isinstance(model, str) else None
    if not (name := model if isinstance(model, str) else model.config.name_or_path):
        raise PrefPadError("The model was not loaded from anywhere, so pass its tokenizer as `processing_class`.")
    options = {"revision": revision, "trust_remote_code": args.trust_remote_code}
    settings = getattr(args, "processor_kwargs", None)
    return (load_processor(name, None, settings, **options) if takes_images else None) or load_tokenizer(
        name, **options
    )


def why_unread(trainer: Trainer, given: Arguments, *, images: bool) -> str | None:
    """Why a dataset must reach the collator unread, as one with `images` does in TRL, or None."""
    if (getattr(given["args"], "dataset_kwargs", None) or {}).get("skip_prepare_dataset"):
        return "`skip_prepare_dataset` is set"
    if not images:
        return None
    if not isinstance(given["data_collator"], PrefPadCollator | None):
        return "a `data_collator` is given"
    if compat.overridden(trainer, compat.DATASET_METHOD):
        return f"{type(trainer).__name__} overrides `{compat.DATASET_METHOD}`"
    given["processing_class"] = _processor(given, takes_images=True)
    encoder = ImageEncoder.of(given["processing_class"])
    return encoder.fault if encoder else None


def check_image_attention(model: PreTrainedModel) -> None:
    if both_ways(model.config) and "flash" in compat.attention_of(model.config.get_text_config()):
        raise PrefPadError(
            "This model attends both ways inside an image, which flash attention does not. Load it with "
            '`attn_implementation="sdpa"`; packed batches use their own kernel either way.'
        )


def check_encoder_decoder(given: Arguments) -> None:
    model = given["model"]
    if model.config.is_encoder_decoder:
        configs = [given["peft_config"], *getattr(model, "peft_config", {}).values()]
        if given["compute_metrics"] or any(config and config.is_prompt_learning for config in configs):
            raise PrefPadError("An encoder-decoder model takes neither `compute_metrics` nor prompt tuning.")


def provide_reference(given: Arguments, blocks: ExitStack) -> None:
    """The reference is the model as training finds it: a copy, or the model itself with its adapter off or frozen."""
    args = given["args"]
    model = given["model"]
    adapted = given["peft_config"] is not None or is_peft_model(model)
    sharded = FsdpSettings(args).wanted
    needs_copy = not adapted and (not args.precompute_ref_log_probs or sharded)
    if given["ref_model"] is None and needs_copy:
        given["ref_model"] = _copy_of(model, args).requires_grad_(False).eval()
    config = given["peft_config"] or getattr(model, "peft_config", {}).get("default")
    start = getattr(config, "init_lora_weights", True)
    if given["ref_model"] is None and isinstance(start, str) and start not in _STARTS_AT_ZERO:
        # PiSSA and its kin move part of the base into the adapter, so turning that off would give a damaged model.
        # TRL freezes a copy of an adapter that it is handed, but must not initialise that copy in the same way.
        if given["peft_config"] is not None:
            given["model"] = get_peft_model(model, config)
            given["peft_config"] = None
        configs = given["model"].peft_config
        blocks.enter_context(compat.swapped(configs["default"], init_lora_weights=True))
        blocks.callback(
            lambda: configs.update({REFERENCE: copy.copy(configs["default"])} if REFERENCE in configs else {})
        )


def _copy_of(model: PreTrainedModel, args: TrainingArguments) -> PreTrainedModel:
    """ZeRO-3's partitioned weights cannot be copied, so such a model is loaded again."""
    if not is_partitioned(model):
        return copy.deepcopy(model)
    return load_model(model.name_or_path, **{"dtype": model.dtype, **_loading_options(args), "device_map": None})


def _loading_options(args: TrainingArguments) -> Arguments:
    return {"trust_remote_code": args.trust_remote_code, **(args.model_init_kwargs or {})}
