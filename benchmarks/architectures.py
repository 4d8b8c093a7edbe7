"""The shapes of the models that the benchmarks build with random weights."""

from dataclasses import dataclass
from typing import Any

_SMOLLM2_TOKENS = {"vocab_size": 49152, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}

# Current architectures at a size that a CPU can train, for `AutoConfig.for_model(**entry)`. Each keeps its family's
# pattern of layers and the proportions of its widths, with SmolLM2's vocabulary.
ARCHITECTURES: dict[str, dict[str, Any]] = {
    # Qwen3.5-9B at a sixteenth of its width: three gated delta-rule layers to each of attention, an MLP three times as
    # wide as the model, and half as many key heads as value heads.
    "qwen3.5": {
        "model_type": "qwen3_5_text",
        **_SMOLLM2_TOKENS,
        "num_hidden_layers": 8,
        "layer_types": ["linear_attention", "linear_attention", "linear_attention", "full_attention"] * 2,
        "hidden_size": 256,
        "intermediate_size": 768,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 64,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [3, 3, 2],
        },
    },
    # gpt-oss-20b at a ninth of its width: a window of 128 in every other layer, sinks, eight query heads to a key head,
    # and 4 of 32 experts that are as wide as the model.
    "gpt-oss": {
        "model_type": "gpt_oss",
        **_SMOLLM2_TOKENS,
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention", "full_attention"] * 3,
        "sliding_window": 128,
        "hidden_size": 320,
        "intermediate_size": 320,
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
    },
}

_DIMENSIONS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
    "tie_word_embeddings",
)


def _dimensions(*values: int) -> dict[str, Any]:
    return dict(zip(_DIMENSIONS, values, strict=True))


LLAMA_1B = _dimensions(2048, 8192, 16, 32, 8, 64, 128256, True)
LLAMA_3B = _dimensions(3072, 8192, 28, 24, 8, 128, 128256, True)
LLAMA_8B = _dimensions(4096, 14336, 32, 32, 8, 128, 128256, False)


@dataclass(frozen=True)
class Shape:
    """A model that can be built with nothing from the Hub."""

    name: str
    family: str
    dimensions: dict[str, Any]
    parameters: int

    @property
    def config(self) -> dict[str, Any]:
        """The arguments of `AutoConfig.for_model`, with the special tokens of `synthetic.save_tokenizer`."""
        tokens = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": 1}
        return {"model_type": self.family, **self.dimensions, **tokens}


LARGE = (
    Shape("Llama 3 8B", "llama", LLAMA_8B, 8_030_261_248),
    Shape("Llama 3.2 3B", "llama", LLAMA_3B, 3_212_749_824),
    Shape("Llama 3.2 1B", "llama", LLAMA_1B, 1_235_814_400),
)
SMALL = Shape("Qwen3 0.6B", "qwen3", _dimensions(1024, 3072, 28, 16, 8, 128, 151936, True), 596_049_920)
TINY = (
    Shape("Tiny Llama", "llama", _dimensions(32, 64, 1, 4, 2, 8, 512, False), 42_080),
    Shape("Tiny Qwen3", "qwen3", _dimensions(32, 64, 1, 4, 2, 8, 512, True), 25_712),
)


@dataclass(frozen=True)
class VisionShape:
    """A Qwen3-VL, for `synthetic.processor`. The tower has heads of `head_dim` / 2, and an MLP four times its width."""

    name: str
    text: dict[str, Any]
    tower_width: int
    tower_layers: int

    @property
    def config(self) -> dict[str, Any]:
        text = self.text
        width = self.tower_width
        layers = self.tower_layers
        third = text["head_dim"] // 6
        rope = {
            "rope_type": "default",
            "rope_theta": 5e6,
            "mrope_section": [text["head_dim"] // 2 - 2 * third, third, third],
        }
        tower = {"hidden_size": width, "intermediate_size": 4 * width, "num_heads": 2 * width // text["head_dim"]}
        tower |= {"depth": layers, "out_hidden_size": text["hidden_size"]}
        return {
            "model_type": "qwen3_vl",
            "text_config": {**text, "rope_parameters": rope, "pad_token_id": 0, "eos_token_id": 1},
            "vision_config": {**tower, "deepstack_visual_indexes": sorted({layers * at // 4 for at in (1, 2, 3)})},
            "image_token_id": IMAGE_TOKEN_ID,
        }


IMAGE_TOKEN_ID = 503  # the first after the words of `synthetic.save_tokenizer`
QWEN3_VL = VisionShape("Qwen3-VL 2B", _dimensions(2048, 6144, 28, 16, 8, 128, 151936, True), 1024, 24)
QWEN3_VL_QUARTER = VisionShape(
    "Qwen3-VL 2B at a quarter of its width", _dimensions(512, 1536, 28, 4, 2, 128, 37984, True), 256, 24
)
TINY_VISION = VisionShape("Tiny Qwen3-VL", _dimensions(32, 64, 1, 2, 1, 16, 512, True), 16, 1)

# Beside 16-bit weights, a run needs this for the adapter, its optimizer, and TRL's checkpointed activations.
_HEADROOM = 5 << 30


def shapes_for(free_bytes: int) -> list[Shape]:
    """The largest Llama that a card can train, if any, and the small model."""
    fitting = [shape for shape in LARGE if 2 * shape.parameters + _HEADROOM <= free_bytes]
    return [*fitting[:1], SMALL]
