"""When a trainer's models are sharded, and the check that sharding has left their weights as they were."""

import dataclasses
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any, TypeVar
from weakref import WeakSet

import torch.distributed as dist
from peft import LoraConfig, PeftConfig
from peft.utils import ModulesToSaveWrapper
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule
from transformers import PreTrainedModel, Trainer, TrainingArguments
from transformers.modeling_layers import GradientCheckpointingLayer
from trl.models import prepare_fsdp

from prefpad import compat, ranks
from prefpad.models import pieces
from prefpad.models.gather_check import GatherCheck
from prefpad.models.sharding import MIXED_PRECISION, FsdpSettings, finish_fsdp, gather_packed_as_bytes, uses_fsdp2
from prefpad.notices import say, warn

T = TypeVar("T")

# LoRA's settings that need nothing of a layer's weights but their shapes.
_SHAPE_ONLY_SETTINGS = {
    *("r", "target_modules", "target_parameters", "exclude_modules", "modules_to_save", "trainable_token_indices"),
    *("lora_alpha", "lora_dropout", "lora_bias", "bias", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("fan_in_fan_out", "layers_to_transform", "layers_pattern", "ensure_weight_tying", "alora_invocation_tokens"),
    *(field.name for field in dataclasses.fields(PeftConfig)),
}


def loading_for_fsdp(
    args: TrainingArguments, adapter: PeftConfig | None, *, trls_collator: bool
) -> AbstractContextManager[None]:
    """The block in which to load a model by its name. Under FSDP2, a rank keeps only its part of each layer."""
    fsdp = FsdpSettings(args)
    if not fsdp.wanted or fsdp.get("fsdp_version", "1") == "1" or not dist.is_initialized():
        return nullcontext()
    if reason := "its images take TRL's own path" if trls_collator else _why_whole(adapter):
        warn(f"Each rank loads the whole model before it is sharded, because {reason}.")
        return nullcontext()
    if fsdp.get("cpu_ram_efficient_loading") == "true":
        fsdp.set("cpu_ram_efficient_loading", False)
        say("`fsdp_cpu_ram_efficient_loading` is off: each rank keeps only its own part of the model as it loads.")
    return pieces.in_pieces(args.device, MIXED_PRECISION.get(args.mixed_precision), offload=fsdp.offloads)


class Sharder:
    """transformers shards the policy only when training starts, and TRL makes one unit of a whole reference."""

    def __init__(self, trainer: Trainer, reference: nn.Module | None, *, hides_weights: bool, strict: bool) -> None:
        """Unless it is `strict`, a run whose weights do not survive sharding goes on with a warning."""
        self.trainer = trainer
        self.reference = reference
        self.hides_weights = hides_weights
        self.strict = strict
        self._hidden = ExitStack()
        self._reference_check: GatherCheck | None = None
        self._sharded = WeakSet[nn.Module]()

    def begin(self) -> None:
        """Called once the accelerator exists, while TRL's constructor is still running."""
        trainer = self.trainer
        reference = self.reference
        self.reference = None
        finish_fsdp(trainer)
        models = [model for model in (trainer.model, reference) if model is not None]
        if not uses_fsdp2(trainer) or trainer.accelerator.state.fsdp_plugin.ignored_modules:
            if uses_fsdp2(trainer) and pieces.is_in_pieces(trainer.model):
                warn("Each rank gathers the whole model before it is sharded, because FSDP has modules to ignore.")
            for model in models:
                pieces.make_whole(model)
        if not trainer.is_fsdp_enabled and not self._uses_zero3:
            return
        # The Trainer shards on its first use, in training or evaluation, and has no hook before or after that.
        trainer.accelerator.prepare = partial(self._prepare, trainer.accelerator.prepare)
        if uses_fsdp2(trainer):
            _untie_frozen_originals(trainer.model)
            for model in models if trainer.model.config.is_encoder_decoder else ():
                _use_one_embedding(model)
        if reference is not None:
            self._reference_check = self._check_of(reference)
        if not uses_fsdp2(trainer):
            return
        if reference is not None:
            self._shard(partial(self._shard_by_layer, reference), reference)
        if self.hides_weights:  # TRL would read every weight for a cache key that is never used
            for model in models:
                self._hidden.enter_context(model.register_state_dict_post_hook(_hide_weights))

    def check_reference(self) -> None:
        """Called once TRL has prepared it, because under ZeRO-3 and FSDP1 that is what shards it."""
        check = self._reference_check
        self._reference_check = None
        if check is not None and self.trainer.ref_model is not None:
            self._conclude(check, self.trainer.ref_model)

    def finish(self) -> None:
        """Shard the policy now if it is in pieces, or if the reference's log-probs are about to be computed."""
        self._hidden.close()
        trainer = self.trainer
        model = self.trainer.model
        if uses_fsdp2(trainer) and (
            pieces.is_in_pieces(model) or getattr(trainer.args, "precompute_ref_log_probs", False)
        ):
            trainer.accelerator.prepare(model)

    @property
    def _uses_zero3(self) -> bool:
        return self.trainer.is_deepspeed_enabled and self.trainer.accelerator.state.deepspeed_plugin.zero_stage == 3

    def _prepare(self, stock: Callable[..., Any], *given: Any, **options: Any) -> Any:
        """Stands for `Accelerator.prepare`, which is also given loaders, optimizers and models that it has sharded."""
        prepare = partial(stock, *given, **options)
        if not given or not isinstance(model := given[0], nn.Module) or model in self._sharded:
            return prepare()
        check = self._check_of(model)
        prepared = self._shard(prepare, model)
        outermost = prepared if len(given) == 1 else prepared[0]
        self._sharded.update([model, outermost])
        self._conclude(check, outermost)
        return prepared

    def _shard(self, shard: Callable[[], T], model: nn.Module) -> T:
        if not uses_fsdp2(self.trainer):
            return shard()
        offloads = isinstance(self.trainer.accelerator.state.fsdp_plugin.cpu_offload, CPUOffloadPolicy)
        sharded = pieces.fill_after(shard, model, offload=offloads)
        gather_packed_as_bytes(model)
        return sharded

    def _check_of(self, model: nn.Module) -> GatherCheck:
        accelerator = self.trainer.accelerator
        if self._uses_zero3:
            return GatherCheck(model, MIXED_PRECISION.get(accelerator.mixed_precision), from_first_rank=True)
        plugin = accelerator.state.fsdp_plugin
        compute_dtype = getattr(plugin.mixed_precision_policy, "param_dtype", None)
        return GatherCheck(model, compute_dtype, from_first_rank=bool(plugin.cpu_ram_efficient_loading))

    def _conclude(self, check: GatherCheck, model: nn.Module) -> None:
        fault = check.fault(model)
        if self.strict:
            ranks.raise_together(fault and f"{fault} To go on all the same, set `self_check=False`.")
        elif fault:
            warn(fault)

    def _shard_by_layer(self, model: nn.Module) -> None:
        if isinstance(model, FSDPModule):
            return
        plugin = self.trainer.accelerator.state.fsdp_plugin
        names = {*compat.layers_not_to_split(model), *(plugin.transformer_cls_names_to_wrap or ())}
        for module in reversed(list(model.modules())):
            if module is model or type(module).__name__ in names or isinstance(module, GradientCheckpointingLayer):
                prepare_fsdp(module, self.trainer.accelerator)


def _why_whole(adapter: PeftConfig | None) -> str | None:
    if adapter is None or adapter.is_prompt_learning:
        return None
    if type(adapter) is not LoraConfig:
        return f"a {type(adapter).__name__} may read the model's weights"
    plain = vars(LoraConfig())
    own = [name for name in plain.keys() - _SHAPE_ONLY_SETTINGS if getattr(adapter, name) != plain[name]]
    if adapter.init_lora_weights in (False, "gaussian"):
        own.remove("init_lora_weights")
    return f"the adapter's `{min(own)}` may read the model's weights" if own else None


def _untie_frozen_originals(model: nn.Module) -> None:
    """peft keeps the original of a head or embedding that it trains. FSDP cannot have one weight in two units."""
    for original in [module.original_module for module in model.modules() if isinstance(module, ModulesToSaveWrapper)]:
        weight = getattr(original, "weight", None)
        if sum(found is weight for _, found in model.named_parameters(remove_duplicate=False)) > 1:
            original.weight = nn.Parameter(original.weight.detach().clone(), requires_grad=False)


def _use_one_embedding(model: PreTrainedModel) -> None:
    """T5's encoder and decoder each have an embedding with the same weight. FSDP would put them in different units."""
    shared = model.get_input_embeddings() if hasattr(model, "config") else None  # a loss may need no reference
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(shared, nn.Embedding) and type(child) is type(shared) and child.weight is shared.weight:
                setattr(parent, name, shared)


def _hide_weights(module: nn.Module, state: dict[str, object], prefix: str, metadata: Mapping[str, object]) -> None:
    state.clear()
