"""Whether a model is the one that was trained. Its scores on a few probes decide, and the record explains a failure."""

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import xxhash
from huggingface_hub import constants, try_to_load_from_cache
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PreTrainedModel, PreTrainedTokenizerBase

from prefpad import compat
from prefpad.encode.saved import BaseWeights, ProbeScores, RunSettings, differences
from prefpad.encode.settings import position_limit, vocabulary_size
from prefpad.models.precision import compute_dtype, uses_tf32
from prefpad.models.weights import reshard
from prefpad.notices import warn

if TYPE_CHECKING:
    from peft import PeftConfig

_TEXTS = (
    "Question: Why is the sky blue? Answer: Air scatters blue light more than red.",
    "Could you help me write to my landlord? I would rather not get into it.",
    "def double(x):\n    return 2 * x",
    "Thank you. That settles it: 17 + 25 = 42.",
    "Sorry, no. Der Zug fährt um acht, and nobody knows where it stops.",
)
_LONGEST_PROBE = 24
# The median difference that rounding explains: a share of the scores' spread, plus a constant. Finest first.
_ALLOWED = {"float32": (2e-4, 2e-4), "float16": (0.01, 0.005), "bfloat16": (0.03, 0.02)}
_QUANTIZED_OTHERWISE = (0.3, 0.1)
_NOISE_ALLOWED = 3  # for a model that magnifies rounding, as a multiple of its own noise
_BLOCKS = 256  # read from each weight file
_NOT_SETTINGS = ("base_model_name_or_path", "revision", "inference_mode", "peft_version", "auto_mapping")


def base_weights(name: str, revision: str | None, cache: str | None = None) -> BaseWeights:
    """Asks only the disk. With no `revision`, a Hub model's commit is known if the cache holds just one."""
    if name and Path(name).is_dir():
        hasher = xxhash.xxh3_128()
        for path in sorted([*Path(name).glob("model*.safetensors"), *Path(name).glob("pytorch_model*.bin")]):
            with path.open("rb") as file:
                for start in range(0, size := path.stat().st_size, size // _BLOCKS + 1):
                    file.seek(start)
                    hasher.update(file.read(1024))
        return BaseWeights(name, fingerprint=hasher.hexdigest())
    folder = Path(cache or constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    found: list[Any] = list(folder.glob("snapshots/*/config.json"))
    if found and revision:
        found = [try_to_load_from_cache(name, "config.json", cache, revision)]
    return BaseWeights(
        name, Path(found[0]).parent.name if len(found) == 1 and isinstance(found[0], str | Path) else None
    )


def adapter_settings(config: "PeftConfig | None") -> dict[str, Any]:
    """In a form that is the same before and after saving."""
    settings = {"peft_type": None} if config is None else config.to_dict()
    for name, value in settings.items():
        if isinstance(value, set | list) and "modules" in name:
            settings[name] = sorted(set(value))
    return {
        key: value for key, value in json.loads(json.dumps(settings, default=str)).items() if key not in _NOT_SETTINGS
    }


def quantization_of(model: PreTrainedModel) -> dict[str, Any] | None:
    found = getattr(model.config, "quantization_config", None)
    return found.to_dict() if isinstance(found, BitsAndBytesConfig) else None


def probe_ids(tokenizer: PreTrainedTokenizerBase, model: PreTrainedModel) -> list[list[int]]:
    """A cut probe keeps its last token, at which a reward may be read."""
    size = vocabulary_size(model)
    longest = min(position_limit(model.config) or _LONGEST_PROBE, _LONGEST_PROBE)
    rows = ([token for token in tokenizer(text)["input_ids"] if token < size] for text in _TEXTS)
    return [[*row[:-1][: longest - 1], row[-1]] for row in rows if len(row) > 1]


@torch.no_grad()
def scores_alone(model: PreTrainedModel, rows: list[list[int]], device: torch.device, *, reward: bool) -> Tensor:
    """Each row's reward or token log-probs, by plain calls. All ranks of a sharded model take part."""
    found = []
    with compat.training_only(model, ()):
        for row in rows:
            ids = torch.tensor([row], device=device)
            seq2seq = model.config.is_encoder_decoder and not reward
            inputs = {
                "attention_mask": torch.ones_like(ids),
                "use_cache": False,
                **({"labels": ids} if seq2seq else {}),
            }
            logits = model(input_ids=ids, **inputs).logits[0].float()
            if not reward:  # prompt tuning puts logits of its own in front
                logits, targets = (logits, ids.T) if seq2seq else (logits[-len(row) : -1], ids.T[1:])
                logits = logits.log_softmax(-1).gather(1, targets.to(logits.device))[:, 0]
            found.append(logits.cpu())
    reshard(model)
    return torch.cat(found)


def score_probes(model: PreTrainedModel, ids: list[list[int]], device: torch.device, *, reward: bool) -> ProbeScores:
    precision = str(compute_dtype(model, device)).removeprefix("torch.")
    if precision == "float32" and device.type != "cpu" and uses_tf32():
        precision = "float16"  # it has as many digits
    scores = scores_alone(model, ids, device, reward=reward)
    step = torch.finfo(getattr(torch, precision)).eps / 2

    def nudge(module: nn.Module, args: object, states: Tensor) -> Tensor:
        return (states * (1 + step * torch.arange(states.shape[-1], device=states.device).cos())).to(states.dtype)

    def note_logits(module: nn.Module, args: object, output: Any) -> None:
        noises.append(step / 4 * output.logits.amax(-1).abs().max().item())  # bf16 holds GPT-2's in steps of 0.5

    noises: list[float] = []
    with model.get_input_embeddings().register_forward_hook(nudge), model.register_forward_hook(note_logits):
        noises.append((scores_alone(model, ids, device, reward=reward) - scores).abs().median().item())
    noise = max(filter(math.isfinite, noises), default=0.0)
    quantized_from = str(model.dtype).removeprefix("torch.") if getattr(model, "is_quantized", False) else None
    return ProbeScores(ids, scores.tolist(), precision, noise, quantized_from)


def mismatch(model: PreTrainedModel, record: RunSettings, device: torch.device, *, reward: bool) -> str | None:
    """Why `model` is not the one that the record describes, and how to mend that. None if it is, or may be."""
    if (saved := record.probes) is None:
        return None
    if max(map(max, saved.ids)) >= vocabulary_size(model):
        return f"its vocabulary is smaller. {_cause(model, record)}"
    now = score_probes(model, saved.ids, device, reward=reward)
    expected, found = (torch.tensor(probes.scores) for probes in (saved, now))
    gap = (found - expected).abs().median().item() if found.shape == expected.shape else torch.inf
    spread = (expected.square().mean().sqrt() if reward else expected.std()).item()
    share, constant = max(_ALLOWED.get(probes.precision, _ALLOWED["bfloat16"]) for probes in (saved, now))
    if now.quantized_from != saved.quantized_from:
        share, constant = _QUANTIZED_OTHERWISE
    allowed = max(share * spread + constant, _NOISE_ALLOWED * max(saved.noise, now.noise))
    if gap <= allowed:
        return None
    what = "rewards" if reward else "token log-probs"
    problem = f"on the saved probes, its {what} differ by {gap:.2g} at the median, and rounding explains {allowed:.2g}."
    if (now.quantized_from is None) != (saved.quantized_from is None):  # which happens only on request
        warn(f"This may not be the trained model: {problem} To be sure, load it with its run's quantization.")
        return None
    return f"{problem} {_cause(model, record)}"


def _cause(model: PreTrainedModel, record: RunSettings) -> str:
    config = getattr(model, "active_peft_config", None)
    if record.adapter and (changed := differences(record.adapter, adapter_settings(config))):
        return f"The adapter has other settings than in training: {changed}. Put them back."
    if config is None or record.base is None:
        return "Its weights or config were replaced after saving, or it was trained with a hook or a class of its own."
    base = record.base
    now = base_weights(model.config.name_or_path, config.revision or "main")
    if not base.commit and not base.fingerprint:
        return (
            f"The revision of {base.name or 'its base'} is not known. Save the one that you trained on, and use that."
        )
    if (base.commit, base.fingerprint) != (now.commit, now.fingerprint):
        was = f"at commit {base.commit}" if base.commit else "as that folder was then"
        return f"It was trained on {base.name} {was}, and {now.name} now has other weight files. Use those of training."
    return (
        "The base model's files are those of training. If that model was changed in memory, as by merging an SFT "
        "adapter, repeat the change, save the result, and use it as the base. Or the adapter's files were replaced."
    )
