"""The layouts that a model's structure rules out. A test on random sequences could miss these obstacles."""

from collections import Counter

from torch import nn
from transformers import PretrainedConfig

from prefpad.engine import structure
from prefpad.engine.heads import has_users_hook
from prefpad.engine.scorer import Scorer

_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}

OWN_HEAD = "its head does more than a linear layer"
UNFOLDED_DETAIL = (
    "Only the parts that mix tokens see the padding: MLPs and projections run once for each distinct token."
)


def needs_own_forward(scorer: Scorer) -> str | None:
    """Why the head cannot be run apart from the backbone, or None."""
    if scorer.base.config.is_encoder_decoder:
        return "it is an encoder-decoder model"
    if not scorer.head.generates:
        return None if hasattr(scorer.base, "score") else "it is an encoder, which attends both ways"
    head = scorer.base.get_output_embeddings()
    if not hasattr(head, "weight") or hasattr(head, "base_layer"):
        return "its LM head is not a plain linear layer"
    if has_users_hook(head):
        return "its LM head has a hook"
    return OWN_HEAD if _head_trains_more(scorer) else None


def obstacle_to_sharing(scorer: Scorer) -> str | None:
    """Why equal prefixes cannot be computed once in any part of the model, or None."""
    if scorer.virtual_tokens:
        return "prompt tuning puts virtual tokens before each row"
    return obstacle_to_merging(scorer.model)


def obstacle_to_merging(model: nn.Module) -> str | None:
    """Why the model is known to need each batch just as it was padded, or None. A trial step could miss these."""
    if any(getattr(c, "alora_invocation_tokens", None) for c in getattr(model, "peft_config", {}).values()):
        return "activated LoRA finds its trigger row by row"
    if any(getattr(getattr(module, "state", None), "threshold", 0) for module in model.modules()):
        return "8-bit layers pick their outlier columns by the whole batch"
    return None


def unfamiliar_adapter(model: nn.Module) -> str | None:
    """Names the model's adapter, unless it is plain LoRA or virtual tokens. Those treat each token by itself."""
    for config in getattr(model, "peft_config", {}).values():
        kind = type(config).__name__.removesuffix("Config")
        if kind == "Lora" and any(getattr(module, "lora_variant", None) for module in model.modules()):
            return "this variant of LoRA"
        if kind != "Lora" and not config.is_prompt_learning:
            return f"the {kind} adapter"
    return None


def obstacle_to_packing(scorer: Scorer) -> str | None:
    """Why the layers cannot take the tree as one row, or None."""
    layers = scorer.text_layers
    attending = [bool(structure.attention_modules(layer)) for layer in layers]
    mixing = [bool(structure.mixers([layer])) for layer in layers]
    if any(structure.attention_modules(mixer) for mixer in scorer.mixers):
        return "its attention has a convolution of its own"
    if not any(attending) and not any(mixing):
        return "its attention does not go through transformers' attention registry"
    if any(attending) and structure.counts_positions(scorer.base):
        return "it takes no position ids, and counts along the row"
    kinds = getattr(scorer.config, "layer_types", None) or ()
    others = {
        kind
        for kind, attends, mixes in zip(kinds, attending, mixing, strict=False)
        if kind not in _ATTENTION_LAYERS and not mixes and (attends or "attention" in kind)
    }
    return f"it has layers of type {', '.join(sorted(others))}" if others else None


def obstacle_seen(scorer: Scorer, *, whole: bool = True) -> str | None:
    """Why the latest packed pass rules out packing, or None. A pass that is not `whole` ran only the first layers."""
    route = scorer.last_route
    assert route is not None
    if route.unsupported:
        return f"its attention uses {' and '.join(sorted(route.unsupported))}"
    called = {module for module, _ in route.calls}
    attending = [found for layer in scorer.text_layers if (found := structure.attention_modules(layer))]
    reached = sum(not called.isdisjoint(found) for found in attending)
    if whole and reached < len(attending) and not getattr(scorer.config, "cross_attention_layers", None):
        return f"only {reached} of its {len(attending)} attention layers use the attention registry"
    conclusive = whole or not getattr(scorer.config, "layer_types", None)
    if conclusive and route.calls and _has_window(scorer.config) and not any(form.windowed for _, form in route.calls):
        return "its sliding window is known only to its attention mask"
    return None


def packed_detail(scorer: Scorer) -> str:
    """How the layers are served, once a packed pass has been made."""
    calls = scorer.last_route.calls if scorer.last_route else []
    counts = Counter(scorer.kernels.name_for(form) for _, form in calls)
    parts = [f"{count} by {name}" if len(counts) > 1 else f"by {name}" for name, count in counts.most_common()]
    sentences = [f"Its attention layers run on the tree, {' and '.join(parts)}."] if parts else []
    return " ".join(filter(None, [*sentences, mixers_detail(scorer), tower_detail(scorer)]))


def mixers_detail(scorer: Scorer) -> str:
    if not scorer.mixers:
        return ""
    return "Its recurrent or convolution layers run on each sequence's path, and their projections on the tree."


def tower_detail(scorer: Scorer) -> str:
    if scorer.tower is None:
        return ""
    if scorer.tower.trained:
        return "Its vision tower or projector is trained, so it runs on each distinct image in every pass."
    return "Its vision tower is frozen, so each image's features are computed once, and reused."


def rope_threshold(config: PretrainedConfig) -> int | None:
    """The length past which dynamic or long RoPE rescales every position in the batch, packed or padded."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return rope.get("original_max_position_embeddings")
    return config.max_position_embeddings if rope.get("rope_type") == "dynamic" else None


def _head_trains_more(scorer: Scorer) -> bool:
    """A scale on the logits that starts at 1 would pass any probe, and go wrong as soon as it is trained."""
    base = scorer.base
    head = scorer.base.get_output_embeddings()
    known = {p for name, p in head.named_parameters() if name.rpartition(".")[2] in ("weight", "bias", "_flat_param")}
    known.update(scorer.backbone.parameters())
    beside = head if "vision_config" in base.config.sub_configs else base  # an image tower may stand there too
    return any(p.requires_grad and p not in known for name, p in beside.named_parameters() if name != "_flat_param")


def _has_window(config: PretrainedConfig) -> bool:
    if kinds := getattr(config, "layer_types", None):
        return any("sliding" in kind for kind in kinds)
    return bool(getattr(config, "sliding_window", None)) and getattr(config, "use_sliding_window", True)
