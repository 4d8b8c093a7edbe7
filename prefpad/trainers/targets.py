"""Where an adapter goes if neither its config nor PEFT says so."""

import re

from peft import PEFT_TYPE_TO_TUNER_MAPPING, PeftConfig
from transformers import PreTrainedModel

from prefpad.engine import structure
from prefpad.notices import say


def give_default_targets(adapter: PeftConfig | None, model: PreTrainedModel) -> None:
    """The language model's linear layers. A vision tower then stays frozen, so its features can be reused."""
    if adapter is None or not hasattr(adapter, "target_modules"):
        return
    if adapter.target_modules is not None or getattr(adapter, "target_parameters", None):
        return
    defaults = getattr(PEFT_TYPE_TO_TUNER_MAPPING.get(adapter.peft_type), "target_module_mapping", None)
    # Other adapters go on norms or on whole layers, or need more settings for each target.
    if not defaults or "q_proj" not in defaults.get("llama", ()) or model.config.model_type in defaults:
        return
    linear = {part for layer in structure.text_layers(model) for part in structure.projections(layer)}
    paths = {name: module in linear for name, module in model.named_modules()}
    wanted = [path for path, is_target in paths.items() if is_target]
    names = {path.rpartition(".")[2] for path in wanted}
    if any(path.rpartition(".")[2] in names for path, is_target in paths.items() if not is_target):
        patterns = {re.sub(r"(?<=\.)\d+(?=\\\.)", r"\\d+", re.escape(path)) for path in wanted}
        adapter.target_modules = "|".join(sorted(patterns))
    else:
        adapter.target_modules = names
    say(
        f"PEFT has no default layers for {model.config.model_type}, so the adapter goes on the language model's "
        f"{', '.join(sorted(names))}. To choose others, set `target_modules` (--lora_target_modules)."
    )
