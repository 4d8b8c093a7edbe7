"""Making a model fit for FSDP. Settings that would fail late or silently not shard are fixed or refused first."""

import copy
import math
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from transformers import BitsAndBytesConfig, PreTrainedModel, Trainer, TrainingArguments
from transformers.modeling_layers import GradientCheckpointingLayer

from prefpad import compat
from prefpad.errors import PrefPadError
from prefpad.models.pieces import INTEGER_OF_SIZE
from prefpad.notices import say, warn
from prefpad.stack import release

MIXED_PRECISION = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}


class FsdpSettings:
    """They come from the trainer's `fsdp_config`, or else from the variables that `accelerate launch` sets."""

    def __init__(self, args: TrainingArguments) -> None:
        self.given = args.fsdp_plugin_args
        self.wanted = self.given is not None or os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"

    def get(self, name: str, default: str = "") -> str:
        value = (self.given or {}).get(name, os.environ.get(_variable(name), default))
        return {"1": "true", "0": "false"}.get(str(value), str(value).lower()) if name != "fsdp_version" else str(value)

    @property
    def offloads(self) -> bool:
        return "true" in (self.get("cpu_offload"), self.get("offload_params"))

    def set(self, name: str, value: str | bool) -> None:
        os.environ[_variable(name)] = str(value)
        if self.given is not None:
            self.given[name] = value


def uses_fsdp2(trainer: Trainer) -> bool:
    return trainer.is_fsdp_enabled and trainer.accelerator.is_fsdp2


def fix_fsdp_settings(args: TrainingArguments, *, peft: bool, quantized: bool, needs_whole_weights: bool) -> None:
    fsdp = FsdpSettings(args)
    if not fsdp.wanted:
        return
    if fsdp.get("fsdp_version", "1") == "1":
        if peft or quantized:
            raise PrefPadError(
                "FSDP1 loses a PEFT adapter when a run resumes. Set `fsdp_version: 2` in the accelerate config (the "
                "launcher's default is 1), or start from accelerate_configs/fsdp_qlora.yaml."
            )
        warn("prefpad is tested with FSDP2 alone. Set `fsdp_version: 2` in the accelerate config.")
    on_gpus_alone = dist.is_initialized() and args.device.type != "cpu" and "cpu:" not in dist.get_backend_config()
    if fsdp.offloads and on_gpus_alone and args.world_size > 1:
        raise PrefPadError(
            "Offloading keeps gradients in host memory, but the ranks were joined for GPU tensors alone. Set "
            "ACCELERATE_USE_FSDP=true and FSDP_OFFLOAD_PARAMS=true before `torchrun`, or start with `accelerate "
            "launch` and accelerate_configs/fsdp_qlora_offload.yaml."
        )
    if fsdp.get("auto_wrap_policy", "no_wrap") == "no_wrap":
        fsdp.set("auto_wrap_policy", "TRANSFORMER_BASED_WRAP")
        say("FSDP wraps each transformer layer; with no wrapping, every rank would gather the whole model at once.")
    if peft and fsdp.get("state_dict_type") != "full_state_dict":
        fsdp.set("state_dict_type", "FULL_STATE_DICT")
        say("FSDP saves a full state dict, which holds only the adapter, so that plain peft can load it.")
    if fsdp.get("cpu_ram_efficient_loading") == "true" and (quantized or needs_whole_weights):
        fsdp.set("cpu_ram_efficient_loading", False)
        say("`fsdp_cpu_ram_efficient_loading` is off: quantizing and reference models need real weights on each rank.")
    own = "activation_checkpointing" if release("transformers") >= (5, 23) else "gradient_checkpointing"
    if fsdp.get("activation_checkpointing") == "true" and getattr(args, own):
        args.activation_checkpointing = args.gradient_checkpointing = False
        say("FSDP checkpoints activations, so the trainer's own activation checkpointing is off.")


def shardable_quantization(
    args: TrainingArguments, config: BitsAndBytesConfig | None, dtype: str | torch.dtype
) -> tuple[BitsAndBytesConfig | None, str | torch.dtype]:
    """The quantization config and the dtype to load with, so that FSDP can shard the 4-bit weights."""
    if config is None or not FsdpSettings(args).wanted:
        return config, dtype
    if not getattr(config, "load_in_4bit", False):
        raise PrefPadError(
            "FSDP can shard 4-bit bitsandbytes weights, but no other quantized ones. Use 4 bits, or DDP."
        )
    named = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    training = MIXED_PRECISION.get(args.mixed_precision) or named or torch.float32
    storage = config.bnb_4bit_quant_storage
    if storage.is_floating_point and storage != training:
        raise PrefPadError(
            f"`bnb_4bit_quant_storage` is {storage}, but training runs in {training}, and FSDP would corrupt the "
            "packed weights by casting them. Leave `bnb_4bit_quant_storage` unset."
        )
    if {storage, named, config.bnb_4bit_compute_dtype} != {training}:
        say(f"The model's dtype, 4-bit storage and 4-bit compute are all {training}, so that FSDP can shard them.")
    config = copy.copy(config)
    config.bnb_4bit_quant_storage = config.bnb_4bit_compute_dtype = training
    return config, training


def check_shardable(args: TrainingArguments, model: PreTrainedModel) -> None:
    """Refuse a model whose weights are already quantized in a form that FSDP cannot shard."""
    if not FsdpSettings(args).wanted:
        return
    training = MIXED_PRECISION.get(args.mixed_precision, model.dtype)
    for parameter in model.parameters():
        if type(parameter).__name__ in ("Params4bit", "Int8Params") and parameter.dtype != training:
            raise PrefPadError(
                f"The model's quantized weights are stored as {parameter.dtype}, which FSDP cannot shard while "
                f"training in {training}. Load it in 4 bits with `bnb_4bit_quant_storage={training}`, or give the "
                "trainer an unquantized model's name and a `quantization_config`."
            )


def finish_fsdp(trainer: Trainer) -> None:
    """Called once the accelerator exists. Warns if nothing will be sharded, and names the layers to wrap."""
    if not trainer.is_fsdp_enabled:
        if FsdpSettings(trainer.args).wanted:
            processes = trainer.accelerator.num_processes
            how = f"as plain DDP, with the whole model on each of {processes} ranks" if processes > 1 else "unsharded"
            warn(f"FSDP was asked for, but accelerate uses it only on several GPUs. This run trains {how}.")
        if trainer.args.deepspeed_plugin is not None and not trainer.is_deepspeed_enabled:
            warn("DeepSpeed was asked for, but accelerate uses it only on GPUs. This run trains without it.")
        return
    plugin = trainer.accelerator.state.fsdp_plugin
    model = trainer.model
    present = {type(module).__name__ for module in model.modules()}
    if missing := set(plugin.transformer_cls_names_to_wrap or ()) - present:
        raise PrefPadError(
            f"FSDP is set to wrap {', '.join(sorted(missing))}, which this model does not have. Remove "
            "`fsdp_transformer_layer_cls_to_wrap` from the accelerate config, and it is derived from the model."
        )
    if not plugin.transformer_cls_names_to_wrap and not present & compat.layers_not_to_split(model):
        layers = {type(module).__name__ for module in model.modules() if isinstance(module, GradientCheckpointingLayer)}
        if not layers:
            raise PrefPadError("This model names no layers for FSDP. Set `fsdp_transformer_layer_cls_to_wrap`.")
        plugin.transformer_cls_names_to_wrap = sorted(layers)


def _variable(name: str) -> str:
    return "FSDP_" + name.removeprefix("fsdp_").upper()


class PackedShard(Tensor):
    """One rank's rows of a packed weight. The class stays when FSDP pads, pins or moves them.

    FSDP shards only floating-point weights, so bitsandbytes stores the packed codes in a float type. On CUDA, the copy
    that starts a gather passes each half-precision word through fp32, which rewrites every word that looks like a NaN.
    So the shards take FSDP's hooks for gathering a weight as bytes.
    """

    def fsdp_pre_all_gather(
        self, mesh: DeviceMesh, size: torch.Size, stride: tuple[int, ...], module: nn.Module, policy: object
    ) -> tuple[tuple[Tensor], torch.dtype]:
        shard = self.as_subclass(Tensor)
        if size[0] % mesh.size() == 0:
            return (shard.view(torch.uint8),), self.dtype
        # FSDP wants uneven shards padded to one shape, which must be the weight's own. Beside a layer's other weights,
        # it then copies and sends these integers as bytes.
        missing = math.ceil(size[0] / mesh.size()) - len(shard)
        return (F.pad(shard.view(INTEGER_OF_SIZE[self.itemsize]), (0, 0, 0, missing)),), self.dtype

    def fsdp_post_all_gather(
        self, outputs: tuple[Tensor, ...], stored: torch.dtype, compute: torch.dtype, *, out: Tensor | None = None
    ) -> tuple[Tensor, tuple[Tensor, ...]] | None:
        """After the first gather, `out` is that view, of memory which FSDP has filled again."""
        return (outputs[0].view(stored), ()) if out is None else None


def is_packed(module: nn.Module, name: str) -> bool:
    return name == "weight" and getattr(module, "quant_state", None) is not None


def gather_packed_as_bytes(model: nn.Module) -> None:
    """For a model that FSDP2 has sharded and not yet run. Moving it or loading weights gives it new shards."""
    layers = [module for module in model.modules() if is_packed(module, "weight")]

    def mark(*call: object) -> None:
        for weight in (layer.weight for layer in layers):
            if isinstance(weight, DTensor) and not isinstance(weight._local_tensor, PackedShard):
                weight._local_tensor = weight._local_tensor.as_subclass(PackedShard)

    if layers:
        mark()
        model.register_forward_pre_hook(mark, prepend=True)
