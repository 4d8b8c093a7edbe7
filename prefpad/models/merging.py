"""An adapter and its base model as one model, whose saved copy is compared with them before it is kept."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.modeling_layers import GradientCheckpointingLayer

from prefpad import compat
from prefpad.atomic import staged, writing_to
from prefpad.encode.saved import REFERENCE, ReferenceModel, RunSettings
from prefpad.encode.settings import EncodeSettings, fit_to_model, vocabulary_size
from prefpad.errors import PrefPadError
from prefpad.guard import MODEL_FILES, make_way, model_files
from prefpad.models.framing import framing_of, from_first_release, takes_segments
from prefpad.models.identity import base_weights, probe_ids, quantization_of, score_probes, scores_alone
from prefpad.models.inherited import complete_weights, copy_companions, local_folder
from prefpad.models.loading import (
    adapter_config,
    auto_class,
    is_classifier,
    is_reward_model,
    load_config,
    load_reference_adapter,
    run_settings,
)
from prefpad.models.runs import Placement, device_named, load_run
from prefpad.models.tokenizers import saving_stop_tokens, tokenizer_and_processor, warn_if_endless
from prefpad.models.weights import as_reference
from prefpad.notices import repeating, say, warn

_LAST_IDS = 16  # this many of the highest ids are compared too, since added tokens are among them
# The mean difference in a score that rounding the weights may cause.
_ROUNDING = {"float32": 1e-3, "float16": 0.05, "bfloat16": 0.25}
_SHARD_SIZE = "5GB"  # a shard that takes weights from the base is held in memory once more
_NOTICEABLE = 0.02  # rounding may move the scores by less than this share of what training did


@dataclass(frozen=True)
class MergeCheck:
    """How far the merged model's scores lie from the adapter's. `effect` is the mean change that training made."""

    what: str
    count: int
    mean: float
    largest: float
    effect: float

    @property
    def keeps_training(self) -> bool:
        """With no effect to be seen, as for an adapter on a vision tower, nothing shows that."""
        return self.mean < _NOTICEABLE * self.effect


class _RoundedAwayError(Exception):
    """The base model's dtype is too coarse for the adapter's update."""


class Merger:
    """`base` takes the place of the model that the adapter records. Only one copy of the weights is held at a time."""

    def __init__(self, adapter: str, base: str | None, placement: Placement) -> None:
        if (config := adapter_config(adapter)) is None:
            raise PrefPadError(
                f"{adapter} is not an adapter: it has no adapter_config.json. A full model needs no merge."
                if Path(adapter).exists()
                else f"There is no folder {adapter}, and the Hub gave no adapter of that name. Check the path."
            )
        if config.is_prompt_learning:
            raise PrefPadError(f"{adapter} holds virtual tokens, which cannot go into weights. Load it with peft.")
        if base is not None and adapter_config(base) is not None:
            raise PrefPadError(f"{base} is itself an adapter. Give its base model as --model, or merge it first.")
        self.adapter = adapter
        self.placement = placement
        self._names: tuple[str, str | None] = (base, adapter) if base else (adapter, None)
        self.recorded_base: str = config.base_model_name_or_path
        self.base_name = base or self.recorded_base
        self._revision = config.revision if self.base_name == self.recorded_base else None
        self.remote: dict[str, Any] = {"trust_remote_code": placement.trust_remote_code}
        self.reward = is_reward_model(*self._names, **self.remote)
        self.device = device_named(placement.device)
        self.tokenizer = tokenizer_and_processor(*self._names, **self.remote)[0]
        self.settings = run_settings(adapter)
        self._base_config = load_config(self.base_name, revision=self._revision, **self.remote)
        stored = str(self._base_config.dtype).removeprefix("torch.")
        self._stored = stored if stored in _ROUNDING else "float32"
        self.dtype = placement.dtype or self._stored

    @property
    def _loaded_as(self) -> str:
        return self._stored if self._stored == self.dtype else "float32"

    def write(self, output: Path) -> MergeCheck:
        """Unless a dtype was asked for, the weights stay in fp32 where the base's dtype would lose training."""
        try:
            return self._write(output)
        except _RoundedAwayError:
            say(f"Rounding to {self.dtype} would lose part of the training, so the model is saved in float32.")
        self.dtype = "float32"
        gc.collect()
        try:
            with repeating():
                return self._write(output)
        except torch.OutOfMemoryError:
            raise PrefPadError(f"In float32, the model does not fit on {self.device}. Add --device cpu.") from None

    def _write(self, output: Path) -> MergeCheck:
        adapted = self._load(dequantize=False)
        load_reference_adapter(adapted, self.adapter)
        scores = partial(
            scores_alone, rows=_probe_rows(self.tokenizer, adapted), device=self.device, reward=self.reward
        )
        expected = scores(_computing_in_float32(adapted))
        effect = self._effect(adapted, scores, expected)
        record = self._record(adapted)
        # Quantized weights stand for values that are themselves rounded to the checkpoint's dtype.
        allowed = max(_ROUNDING[self.dtype], _ROUNDING["float16"] if getattr(adapted, "is_quantized", False) else 0)
        del adapted
        gc.collect()
        replaces = MODEL_FILES if model_files(output) else None
        with writing_to(output), staged(output, ".partial", last="config.json", replaces=replaces) as stage:
            builder = self._save(stage)
            if record.encoding or record.method:
                record.write(stage)
            gc.collect()
            saved = builder.from_pretrained(stage, dtype="auto", device_map=self.device, **self.remote)
            gaps = (scores(_computing_in_float32(saved)) - expected).abs()
            what = "rewards" if self.reward else "token log-probs"
            found = MergeCheck(what, len(gaps), gaps.mean().item(), gaps.max().item(), effect)
            self._check_agreement(found, allowed)
            make_way(output, stage)
        return found

    def _effect(self, adapted: PeftModel, scores: Callable[[PeftModel], Tensor], trained: Tensor) -> float:
        if self.reward:  # it may have started with a random head, and only differences between rewards count
            return (trained - trained.mean()).abs().mean().item()
        with as_reference(adapted):
            return (trained - scores(adapted)).abs().mean().item()

    def _record(self, adapted: PeftModel) -> RunSettings:
        """The merged model's. It has no adapter to turn off, so its reference becomes a model of its own."""
        run = self.settings
        base = run.base if self.base_name == self.recorded_base else None
        record = RunSettings(run.encoding, method=run.method, base=base, reference=run.reference)
        if run.encoding is None:
            record = replace(record, encoding=self._unrecorded_encoding())
        if run.method is None or run.method.reference != "":
            return record
        ids = probe_ids(self.tokenizer, adapted)
        with as_reference(adapted):
            probes = score_probes(adapted, ids, self.device, reward=False)
        weights = base or base_weights(self.base_name, self._revision)
        random_svd = "niter" in str(getattr(adapted.active_peft_config, "init_lora_weights", ""))
        if REFERENCE in adapted.peft_config and not random_svd:  # that one starts as the base, and cannot load alone
            weights = base_weights(f"{self.adapter}/{REFERENCE}", None)
        reference = ReferenceModel(weights, quantization_of(adapted), probes)
        return replace(record, method=replace(run.method, reference=weights.name), reference=reference)

    def _unrecorded_encoding(self) -> EncodeSettings | None:
        """What only a trainer's own files tell of an adapter, since those do not go into the merged model."""
        config = self._base_config
        if from_first_release(self.adapter):
            settings = EncodeSettings(as_chat=False)
        elif self.reward and takes_segments(self.tokenizer):
            settings = EncodeSettings(framing=framing_of(self.adapter, config, self.tokenizer))
        else:
            return None
        return fit_to_model(settings, config, generates=not self.reward, quiet=True)

    def _load(self, *, dequantize: bool) -> PeftModel:
        placement = replace(self.placement, dtype=self._loaded_as)
        with torch.random.fork_rng(devices=[] if self.device.type == "cpu" else [self.device]):
            torch.manual_seed(0)  # for new embedding rows that the adapter does not hold
            run = load_run(*self._names, placement, tokenizer=self.tokenizer, dequantize=dequantize)
        # An adapter has no config of its own, so the merged model gets the pad token that it was trained with.
        base = run.model.get_base_model()
        self.tokenizer.pad_token_id = run.pad_id
        base.config.get_text_config().pad_token_id = run.pad_id
        if not self.reward:
            base.generation_config.pad_token_id = run.pad_id
        return run.model

    def _save(self, folder: Path) -> type[PreTrainedModel]:
        with repeating():
            adapted = self._load(dequantize=True)
        try:
            with _untied(adapted.get_base_model()):
                merged = adapted.merge_and_unload(safe_merge=True)
        except torch.OutOfMemoryError:
            raise
        except (ValueError, RuntimeError) as error:
            raise PrefPadError(
                f"peft cannot merge {self.adapter}: {str(error).rstrip('.')}. Load it as an adapter."
            ) from error
        for name, weight in merged.state_dict(keep_vars=True).items() if self._loaded_as != self.dtype else ():
            if weight.is_floating_point() and not compat.stays_in_fp32(merged, name, self.dtype):
                weight.data = weight.data.to(getattr(torch, self.dtype))
        warn_if_endless(merged, self.tokenizer)
        with saving_stop_tokens(merged, self.tokenizer, folder):
            merged.save_pretrained(folder, max_shard_size=_SHARD_SIZE)
        self.tokenizer.save_pretrained(folder)
        self._inherit(merged, folder)
        return type(merged)

    def _inherit(self, merged: PreTrainedModel, folder: Path) -> None:
        config = self._base_config
        base = local_folder(self.base_name, self._revision)
        text_alone = "vision_config" in config.sub_configs and "vision_config" not in merged.config.sub_configs
        adapter = local_folder(self.adapter, None, "adapter_config.json")
        copy_companions(base, adapter, folder, self.tokenizer, processor=not text_alone)
        if self.reward and auto_class(merged.config, reward=True) is type(merged):
            say(f"transformers has no {type(merged).__name__}, so load it with `prefpad.load_run`.")
        if text_alone:
            say(f"The adapter was trained on the text part of {self.base_name}, so the merged model takes no images.")
        elif getattr(config, "quantization_config", None):
            say(f"{self.base_name} is stored quantized, so only the weights that transformers loads are kept.")
        elif self.reward == is_classifier(config):  # a new reward model has no use for a language model's heads
            layers = {name for name, _ in merged.named_modules()}
            mixed = config.dtype not in (None, torch.float32)
            complete_weights(base, folder, layers=layers, prefix=merged.base_model_prefix, keep_fp32=mixed)

    def _check_agreement(self, found: MergeCheck, allowed: float) -> None:
        narrow = self.dtype != "float32"
        if narrow and not self.placement.dtype and not (found.keeps_training and found.mean <= allowed):
            raise _RoundedAwayError
        if not found.mean <= allowed:
            advice = "Leave --dtype out, or use" if narrow else "Use"
            raise PrefPadError(
                f"The merged model's {found.what} differ from the adapter's by {found.mean:.3g} on average. Rounding "
                f"explains {allowed:g} at most, so it was not kept. {advice} the adapter as it is."
            )
        if narrow and found.effect and not found.keeps_training:
            warn(
                f"Rounding to {self.dtype} moves the scores {found.mean / found.effect:.0%} as far as the adapter "
                "does, so part of the training is lost. Without --dtype, all of it is kept."
            )


def _probe_rows(tokenizer: PreTrainedTokenizerBase, model: PreTrainedModel) -> list[list[int]]:
    rows = probe_ids(tokenizer, model)
    end = min(len(tokenizer), vocabulary_size(model))
    return [*rows, [*rows[0][:4], *range(max(end - _LAST_IDS, 0), end), *rows[0][-2:]]]


def _computing_in_float32(model: nn.Module) -> nn.Module:
    """So that a comparison shows the rounding of the weights alone. A layer is widened only while it runs."""
    stored = {weight: weight.data for weight in model.parameters() if weight.dtype in (torch.float16, torch.bfloat16)}

    def cast(module: nn.Module, *passed: object, wide: bool) -> None:
        for weight in stored.keys() & set(module.parameters()):
            weight.data = stored[weight].float() if wide else stored[weight]

    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    for module in model.modules():
        if hasattr(module, "compute_dtype"):  # of a 4-bit layer
            vars(module)["compute_dtype"] = torch.float32
    for layer in layers:
        layer.register_forward_pre_hook(partial(cast, wide=True))
        layer.register_forward_hook(partial(cast, wide=False))
    for weight in stored.keys() - {weight for layer in layers for weight in layer.parameters()}:
        weight.data = stored.pop(weight).float()
    return model


@contextmanager
def _untied(model: PreTrainedModel) -> Iterator[None]:
    """An adapter may change the embedding and the head in different ways. They stay one weight only if it does not."""
    head = model.get_output_embeddings()
    embedding = model.get_input_embeddings()
    inputs = {id(weight) for name, weight in embedding.named_parameters() if name.endswith("weight")}
    shared = [
        part for part in (head.modules() if head else ()) if inputs & set(map(id, part.parameters(recurse=False)))
    ]
    for module in shared:
        module.weight = nn.Parameter(module.weight.detach().clone(), requires_grad=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Input and output embeddings are no longer tied")  # settled below
        yield
    if shared:
        head = model.get_output_embeddings()
        embedding = model.get_input_embeddings()
        if tied := torch.equal(head.weight, embedding.weight):
            head.weight = embedding.weight
        else:
            say("The adapter changes the tied embedding and head in different ways, so the model stores both.")
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = tied
