"""Loading a model by name, for trainers and commands: from the Hub or a folder, with or without an adapter."""

from __future__ import annotations

import copy
import json
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from traceback import walk_tb
from typing import TYPE_CHECKING, Any

import transformers
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from safetensors import safe_open
from transformers.utils import find_adapter_config_file

from prefpad.encode.saved import FILE as SETTINGS_FILE
from prefpad.encode.saved import REFERENCE, RunSettings
from prefpad.errors import PrefPadError, hub_advice
from prefpad.notices import say

if TYPE_CHECKING:
    from peft import PeftConfig, PeftModel
    from transformers import PretrainedConfig, PreTrainedModel

    from prefpad.models.adapters import SavedAdapter

BASE_COPY = "prefpad_base"  # the folder in which a reward adapter has a copy of its base model
INDEX = "model.safetensors.index.json"
WEIGHT_FILES = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors|model\.safetensors\.index\.json")
_SHARDS = "pytorch_model_fsdp_0"  # accelerate's folder for a checkpoint's SHARDED_STATE_DICT
_DTYPES = ("auto", "bfloat16", "float16", "float32")
# Checkpoints in these formats have no backward pass, so their weights are restored to the model's dtype.
RESTORED = {"mxfp4": "Mxfp4Config", "fp8": "FineGrainedFP8Config"}
HEAD = re.compile(r"(^|\.)(score|pooler|cls|\w*classifier|classification_head|lm_head)\.")
_REWARD_HEAD = re.compile(r"(score|v_head|value_head|reward_head)\.")


@contextmanager
def loading(what: str, name: str) -> Iterator[None]:
    """Turn a failure to find or read `name` into an error for the user."""
    try:
        yield
    except PrefPadError:
        raise
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
        advice = hub_advice(error)
        if advice.startswith("Check the name") and not Path(name).exists():
            is_path = name.startswith((".", "/", "~")) or name.count("/") > 1
            cause = "There is no such folder." if is_path else f"There is no such folder, and on the Hub: {cause}"
        if any(frame.f_globals.get("__name__", "").startswith("kernels.") for frame, _ in walk_tb(error.__traceback__)):
            advice = "On a GPU, transformers fetches kernels from the Hub. To do without them, set USE_HUB_KERNELS=NO."
        raise PrefPadError(f"Cannot load the {what} {name!r}: {cause} {advice}".strip()) from error


def adapter_config(name: str, revision: str | None = None) -> PeftConfig | None:
    """The PEFT config if `name` is an adapter, or else None. It names the base of training, and not a copy of that."""
    with loading("model", name):
        if find_adapter_config_file(name, revision=revision) is None:
            return None
        from peft import PeftConfig

        config = PeftConfig.from_pretrained(name, revision=revision)
    if Path(config.base_model_name_or_path or "").name == BASE_COPY and (base := run_settings(name, revision).base):
        config.base_model_name_or_path = base.name
        return config
    return None if Path(name, "config.json").exists() else config


def load_config(name: str, **options: Any) -> PretrainedConfig:
    adapter = adapter_config(name, options.get("revision"))
    if adapter is not None:
        name = adapter.base_model_name_or_path
        options = {**options, "revision": adapter.revision}
    with loading("model", name):
        return transformers.AutoConfig.from_pretrained(name, **options)


def run_settings(name: str, revision: str | None = None) -> RunSettings:
    """Empty for a model that prefpad's trainers did not save."""
    path = find_file(name, SETTINGS_FILE, revision)
    return RunSettings() if path is None else RunSettings.read(path)


def saved_with(config_class: str, name: str) -> bool:
    """A trainer pickles its config, and so writes the name of its class. The pickle is searched, and never run."""
    arguments = find_file(name, "training_args.bin", None)
    return arguments is not None and config_class.encode() in arguments.read_bytes()


def check_dtype(dtype: object) -> None:
    if isinstance(dtype, str) and dtype not in _DTYPES:
        raise PrefPadError(f"`dtype` is {dtype!r}; expected one of {', '.join(_DTYPES)}.")


def load_model(
    name: str,
    *,
    reward: bool = False,
    adapter: str | None = None,
    trainable: bool = False,
    dequantize: bool = False,
    all_labels: bool = False,
    complain: Callable[[str], None] | None = None,
    **options: Any,
) -> PreTrainedModel | PeftModel:
    """The model `name` with `adapter` on it. Where `name` is itself an adapter, its base model is loaded too.

    `options` go to `from_pretrained`. With `trainable`, the adapter is ready to be trained further. With `dequantize`,
    quantized weights are replaced by the values that they stand for. `complain` is told of a head that is not the saved
    one, which is in order only for training. With `all_labels`, a classifier may have several.
    """
    from prefpad.models.precision import forbid_cudnn_attention  # commands that need no weights import no torch

    forbid_cudnn_attention()
    revision = None
    if (own := adapter_config(name, options.get("revision"))) is not None:
        adapter = name
        name = own.base_model_name_or_path
        revision = options.get("revision")
        options["revision"] = own.revision
    elif adapter is not None and (own := adapter_config(adapter)) and own.base_model_name_or_path == name:
        options["revision"] = options.get("revision") or own.revision
    check_dtype(options.get("dtype"))
    config = load_config(name, **{key: options[key] for key in ("revision", "trust_remote_code") if key in options})
    stored_as = (config.to_dict().get("quantization_config") or {}).get("quant_method")
    if stored_as in RESTORED and "quantization_config" not in options:
        options["quantization_config"] = getattr(transformers, RESTORED[stored_as])(dequantize=True)
    if reward and not all_labels:
        if is_classifier(config) and config.num_labels != 1 and not options.get("ignore_mismatched_sizes"):
            raise PrefPadError(f"{name} has {config.num_labels} labels; a reward model has one. Name another model.")
        options["num_labels"] = 1
    saved = None if adapter is None else _saved_adapter(adapter, revision, reward)
    with loading("model", name), _load_report() as report:
        model, keys = _from_pretrained(class_for(saved, config, reward), name, config, options)
        missing = keys["missing_keys"]
        unused = keys["unexpected_keys"]
        if reward and not keys["mismatched_keys"] and all(map(HEAD.search, [*missing, *unused])):
            report.clear()
    new = sorted(key for key in missing if HEAD.search(key) and not (saved and key in saved.shapes))
    if saved is not None:
        new = _take_from_base_copy(model, Path(saved.name), new)
    if new:
        if complain:
            complain(f"{adapter or name} lacks its head's {new[0]}, so its scores would be random. Save it with that.")
        elif reward:
            say(f"{name} has no reward head, so training starts with a new one.")
    if complain:
        apart = (f"value_head.{kind}" for kind in ("safetensors", "bin"))
        heads = [*filter(_REWARD_HEAD.match, unused), *(f for f in apart if find_file(adapter or name, f, revision))]
        if heads:
            complain(
                f"{adapter or name} has a head in {min(heads)}, which a {type(model).__name__} would ignore. Save it "
                "as a sequence classifier with one label, and with that head as its `score`."
            )
    if dequantize and getattr(model, "is_quantized", False):
        try:
            model = model.dequantize()
        except NotImplementedError:
            raise PrefPadError(
                f"{name} is stored as {stored_as}, which cannot be undone. Name the original model."
            ) from None
    keep_quantized_weights_trainable(model)
    if saved is None:
        return model
    frozen_copy = find_file(saved.name, f"{REFERENCE}/adapter_config.json", revision)
    return saved.attach(model, trainable=trainable, start=REFERENCE if frozen_copy else None)


def _take_from_base_copy(model: PreTrainedModel, adapter: Path, keys: list[str]) -> list[str]:
    """peft leaves out a head's frozen part, such as DeBERTa's pooler. Returns the keys that the copy lacks too."""
    found: dict[str, Any] = {}
    for path in (adapter / BASE_COPY).glob("model*.safetensors") if keys else ():
        with safe_open(path, "pt") as file:
            found |= {key: file.get_tensor(key) for key in set(keys) & set(file.keys())}
    if found:
        model.load_state_dict(found, strict=False)
    return [key for key in keys if key not in found]


def load_reference_adapter(model: PeftModel, name: str) -> bool:
    """If the adapter `name` was trained further from an earlier one, add that one to `model` as `REFERENCE`."""
    if not find_file(name, f"{REFERENCE}/adapter_config.json", None):
        return False
    from prefpad.models.adapters import QUIET_ABOUT_KEYS

    with loading("adapter", f"{name}/{REFERENCE}"):
        missing = model.load_adapter(name, REFERENCE, subfolder=REFERENCE, **QUIET_ABOUT_KEYS).missing_keys
    if missing:
        raise PrefPadError(
            f"{name}/{REFERENCE}, the adapter that training started from, lacks {len(missing)} weights. Copy that "
            "adapter's files there."
        )
    return True


def _saved_adapter(name: str, revision: str | None, reward: bool) -> SavedAdapter:
    from prefpad.models.adapters import SavedAdapter  # peft takes seconds to import

    with loading("adapter", name):
        saved = SavedAdapter(name, revision)
    saved.config = adapter_config(name, revision) or saved.config
    if (task := saved.config.task_type) is not None and (task == "SEQ_CLS") != reward:
        kind, wanted = ("language", "reward") if reward else ("reward", "language")
        raise PrefPadError(
            f"{name} is the adapter of a {kind} model, and a {wanted} model is needed here. Name another, or merge "
            "this one into its base model first."
        )
    return saved


def class_for(adapter: SavedAdapter | None, config: PretrainedConfig, reward: bool) -> Any:
    """A model that also takes images keeps its checkpoint's class, so that weights and adapters keep their names.

    The exception is an adapter that was trained on the text part alone.
    """
    text: Any = auto_class(config, reward)
    if reward or "vision_config" not in config.sub_configs:
        return text
    if not (own := getattr(transformers, (config.architectures or [""])[0], None)):
        remote = "AutoModelForImageTextToText" in (getattr(config, "auto_map", None) or ())
        return transformers.AutoModelForImageTextToText if remote else text
    if adapter is None or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return own
    import torch

    with torch.device("meta"):
        whole = own(copy.deepcopy(config))
        part = text.from_config(copy.deepcopy(config))
    return text if adapter.places_in(part) > adapter.places_in(whole) else own


@contextmanager
def _load_report() -> Iterator[list[logging.LogRecord]]:
    """Holds back transformers' table of missing and unused weights until the block ends, so that it can be dropped."""
    logger = logging.getLogger("transformers.modeling_utils")
    held = list[logging.LogRecord]()

    def passes(record: logging.LogRecord) -> bool:
        if "LOAD REPORT" in str(record.msg):
            held.append(record)
        return record not in held

    logger.addFilter(passes)
    try:
        yield held
    finally:
        logger.removeFilter(passes)
        for record in held:
            logger.handle(record)


def _from_pretrained(
    builder: Any, name: str, config: PretrainedConfig, options: dict[str, Any]
) -> tuple[PreTrainedModel, dict[str, Any]]:
    """The model, and its missing and unused keys. FSDP's shards are joined in a temporary folder."""
    options = {**options, "output_loading_info": True}
    if not Path(name, _SHARDS).is_dir() or any(Path(name).glob("model*.safetensors")):
        return builder.from_pretrained(name, **options)
    import torch
    import torch.distributed.checkpoint as dcp
    from safetensors.torch import save_file

    reader = dcp.FileSystemReader(Path(name, _SHARDS))
    stored: dict[str, Any] = reader.read_metadata().state_dict_metadata
    state = {key: torch.empty(entry.size, dtype=entry.properties.dtype) for key, entry in stored.items()}
    dcp.load(state, storage_reader=reader, no_dist=True)
    with TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        save_file({key.removeprefix("model."): state.pop(key) for key in stored}, Path(folder, "model.safetensors"))
        model, keys = builder.from_pretrained(folder, **options)
    model.name_or_path = model.config.name_or_path = name
    return model, keys


def is_classifier(config: PretrainedConfig) -> bool:
    return any(found.endswith("ForSequenceClassification") for found in config.architectures or ())


def auto_class(config: PretrainedConfig, reward: bool) -> type:
    if reward and "vision_config" in config.sub_configs and (own := _reward_class(config.model_type)):
        return own
    if reward:
        return transformers.AutoModelForSequenceClassification
    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


@cache
def _reward_class(model_type: str) -> type | None:
    """transformers has a sequence classifier for few vision-language models. The others get one of the same kind."""
    from transformers.modeling_layers import GenericForSequenceClassification

    if model_type not in transformers.CONFIG_MAPPING:  # its code comes with its checkpoint
        return None
    config_class = transformers.CONFIG_MAPPING[model_type]
    backbone = transformers.MODEL_MAPPING.get(config_class, None)
    if backbone is None or config_class in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return None
    family = next(kind for kind in backbone.__mro__ if kind.__name__.endswith("PreTrainedModel"))
    name = f"{backbone.__name__.removesuffix('Model')}ForSequenceClassification"
    members = {"config_class": config_class, "__module__": family.__module__}
    return type(name, (GenericForSequenceClassification, family), members)


def is_reward_model(name: str, adapter: str | None = None, *, trust_remote_code: bool = False) -> bool:
    """Whether it is a sequence classifier, or an adapter for one."""
    if (config := adapter_config(adapter or name)) is not None and config.task_type == "SEQ_CLS":
        return True
    return is_classifier(load_config(name, trust_remote_code=trust_remote_code))


def keep_quantized_weights_trainable(model: PreTrainedModel) -> None:
    """On an AVX512-BF16 CPU, bitsandbytes repacks 4-bit weights in evaluation mode, and gradients are wrong after."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False


def disable_functional_dropout(model: PreTrainedModel) -> None:
    """T5, OPT and BART keep some dropout rates as plain numbers, which TRL's `disable_dropout` does not reach."""
    for module in model.modules():
        for name in ("dropout", "attention_dropout", "activation_dropout", "hidden_dropout"):
            if isinstance(vars(module).get(name), float):
                setattr(module, name, 0.0)


def find_file(name: str, file: str, revision: str | None) -> Path | None:
    """Without a connection, the cache answers for the Hub."""
    if Path(name).is_dir():
        return Path(name, file) if Path(name, file).exists() else None
    with loading("model", name):
        try:
            return Path(hf_hub_download(name, file, revision=revision))
        except EntryNotFoundError:
            return None


def weight_files(folder: Path) -> dict[str, Path]:
    """The file that holds each weight of a saved model."""
    if (single := folder / "model.safetensors").exists():
        with safe_open(single, "pt") as file:
            return dict.fromkeys(file.keys(), single)
    names = json.loads((folder / INDEX).read_bytes())["weight_map"] if (folder / INDEX).exists() else {}
    return {key: folder / name for key, name in names.items()}
