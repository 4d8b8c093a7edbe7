"""Tiny random vision-language models with their families' own processors, rows with images, and their oracle."""

import functools
import importlib
import sys
from unittest import mock

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.utils import is_torchvision_available

from prefpad.models.loading import auto_class
from tests.tiny import FAMILIES, text_pairs, tiny_tokenizer

VOCAB = 384
_LLAMA = FAMILIES["llama"]
_VIT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
_QWEN = {"hidden_size": 16, "intermediate_size": 16, "depth": 2, "num_heads": 2, "patch_size": 4, "out_hidden_size": 32}
_QWEN3 = {**_QWEN, "num_position_embeddings": 16}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
_TILES = {"text_config": {"model_type": "llama", **_LLAMA}, "vision_config": {**_VIT, "image_size": 16}}
_CLIP = {**_TILES, "vision_config": {**_VIT, "image_size": 8, "model_type": "clip_vision_model"}}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def _qwen(text, **vision):
    return {"text_config": {**text, "rope_parameters": _MROPE}, "vision_config": vision}


MODELS = {
    "qwen2_5_vl": _qwen(_LLAMA, **_QWEN, window_size=16, fullatt_block_indexes=[1]),
    "qwen3_vl": _qwen(_LLAMA, **_QWEN3, deepstack_visual_indexes=[0]),
    "qwen3_vl_moe": _qwen({**_LLAMA, **_EXPERTS}, **_QWEN3, deepstack_visual_indexes=[0]),
    "qwen3_5": _qwen(FAMILIES["qwen3_5_text"], **_QWEN3),
    "qwen3_5_moe": _qwen(FAMILIES["qwen3_5_moe_text"], **_QWEN3),
    "gemma3": {
        "text_config": FAMILIES["gemma3_text"],
        "vision_config": {**_VIT, "image_size": 24, "vision_use_head": False},
        "mm_tokens_per_image": 9,
    },
    "gemma4": {
        "text_config": {**FAMILIES["gemma4_text"], "vocab_size_per_layer_input": VOCAB}
        | {"use_bidirectional_attention": "vision"},
        "vision_config": {**_VIT, "num_key_value_heads": 2, "head_dim": 8, "pooling_kernel_size": 2}
        | {"position_embedding_size": 128},
    },
    "llava": _CLIP,
    "idefics3": _TILES,
    "smolvlm": _TILES,
    "mistral3": {
        "text_config": {"model_type": "mistral", **FAMILIES["mistral"]},
        "vision_config": {**_VIT, "model_type": "pixtral", "image_size": 32, "head_dim": 8},
    },
    "llava_next": {**_CLIP, "image_grid_pinpoints": [[8, 16], [16, 8]]},
}
IN_LANGUAGE_MODEL = r".*(language|text)_model.*(q|up)_proj"
PACKED = [family for family in MODELS if family != "llava_next"]
TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{% for part in m.content %}"
    "{% if part.type == 'image' %}PLACE{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}</s>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def _class(family, module, name):
    return getattr(importlib.import_module(f"transformers.models.{family}.{module}_{family}"), name)


def _images(family, name, **options):
    """The image processor of the backend that `AutoProcessor` picks here: torchvision's if that is installed."""
    if is_torchvision_available():
        return _class(family, "image_processing", f"{name}ImageProcessor")(**options)
    return _class(family, "image_processing_pil", f"{name}ImageProcessorPil")(**options)


@functools.cache
def _without_video(stock):
    """A video processor needs torchvision, which may be absent."""
    members = {"check_argument_for_proper_class": lambda *_: None, "to_json_string": _settings}
    return type(stock.__name__, (stock,), members)


def _settings(processor):
    return processor.image_processor.to_json_string()


@functools.cache
def _pixtral():
    """Its module takes one function from the image processor for torchvision. That for Pillow has it too."""
    name = "transformers.models.pixtral.image_processing_{}pixtral"
    if not is_torchvision_available():
        sys.modules[name.format("")] = importlib.import_module(name.format("pil_"))
    with mock.patch("transformers.utils.import_utils.requires", lambda **_: lambda found: found):
        return _class("pixtral", "processing", "PixtralProcessor")


def tiny_processor(family="llava"):
    def tokenizer(*others, place="<image>", **named):
        found = tiny_tokenizer(extra_special_tokens=named or None, chat_template=TEMPLATE.replace("PLACE", place))
        found.add_tokens(list(others), special_tokens=True)
        return found

    small = {"size": {"shortest_edge": 8}, "crop_size": {"height": 8, "width": 8}}
    if family.startswith("qwen"):
        marks = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"
        images = _images("qwen2_vl", "Qwen2VL", patch_size=4, size={"shortest_edge": 64, "longest_edge": 1024})
        stock = transformers.Qwen2_5_VLProcessor if family == "qwen2_5_vl" else transformers.Qwen3VLProcessor
        processor = _without_video(stock)(images, tokenizer(*marks, "<|video_pad|>", place="".join(marks)))
    elif family.startswith("gemma"):
        named = {"image_token": "<soft>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
        if family == "gemma3":
            images = _images(family, "Gemma3", size={"height": 24, "width": 24})
            processor = transformers.Gemma3Processor(images, tokenizer(place="<boi>", **named), image_seq_length=9)
        else:
            named |= {"audio_token": "<audio>", "boa_token": "<boa>", "eoa_token": "<eoa>"}
            images = _images(family, "Gemma4", patch_size=4, max_soft_tokens=70, pooling_kernel_size=2)
            processor = _without_video(transformers.Gemma4Processor)(
                None, images, tokenizer(place="<soft>", **named), None
            )
    elif family in ("idefics3", "smolvlm"):  # SmolVLM's own processor differs only for video
        images = _images("idefics3", "Idefics3", size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
        tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
        processor = transformers.Idefics3Processor(images, tokenizer("<global-img>", *tiles), image_seq_len=4)
    elif family == "mistral3":
        images = _images("pixtral", "Pixtral", size={"longest_edge": 32}, patch_size={"height": 4, "width": 4})
        marks = tokenizer("[IMG]", "[IMG_BREAK]", "[IMG_END]", place="[IMG]")
        processor = _pixtral()(images, marks, patch_size=4, spatial_merge_size=2)
    else:
        if family == "llava":
            stock, images = transformers.LlavaProcessor, _images("clip", "CLIP", **small)
        else:
            images = _images(family, "LlavaNext", **small, image_grid_pinpoints=MODELS[family]["image_grid_pinpoints"])
            stock = transformers.LlavaNextProcessor
        processor = stock(images, tokenizer("<image>"), 4, "default", num_additional_image_tokens=1)
    processor.chat_template = processor.tokenizer.chat_template
    return processor


def tiny_vlm(family="llava", task="dpo", seed=0, **options):
    """Weights are drawn wide, so that a wrong image, mask or position changes the scores by far more than rounding."""
    processor = tiny_processor(family)
    common = {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    image = processor.tokenizer.convert_tokens_to_ids("<soft>" if "gemma" in family else processor.image_token)
    settings = {name: dict(value) if isinstance(value, dict) else value for name, value in MODELS[family].items()}
    settings["text_config"] |= common
    settings["image_token_index" if family in ("llava", "llava_next", "gemma3", "mistral3") else "image_token_id"] = (
        image
    )
    config = AutoConfig.for_model(family, **settings, **({"num_labels": 1} if task == "reward" else {}))
    torch.manual_seed(seed)
    builder = auto_class(config, reward=True) if task == "reward" else AutoModelForImageTextToText
    model = getattr(builder, "from_config", getattr(builder, "_from_config", None))(config, **options)
    for weight in model.parameters():
        if weight.ndim > 1:
            weight.data.normal_(0, 0.2)
    return model.eval()


def freeze_tower(model):
    for name, weight in model.named_parameters():
        weight.requires_grad_(any(part in name for part in ("language_model", "text_model", "lm_head", "score")))
    return model


def picture(seed, size=(32, 24)):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(*size[::-1], 3), dtype=np.uint8))


def image_pairs(seed=0):
    """The first two rows differ only in their image, and the third has the first's. Then two images, and none."""
    shown = [[picture(0)], [picture(1)], [picture(0)], [picture(2, (16, 32)), picture(3)], []]
    texts = text_pairs(5, seed)
    texts[1], texts[2] = texts[0], {**texts[2], "prompt": texts[0]["prompt"]}

    def said(role, text, images=()):
        parts = [{"type": "image", "text": None} for _ in images]
        return [{"role": role, "content": [*parts[:1], {"type": "text", "text": text.strip()}, *parts[1:]]}]

    return [
        {"images": images, "prompt": said("user", row["prompt"], images)}
        | {side: said("assistant", row[side]) for side in ("chosen", "rejected")}
        for row, images in zip(texts, shown, strict=True)
    ]


def score_alone(model, processor, row, side):
    """A reply's summed log-probability, or its reward, from the processor and the model's own forward pass."""
    images = (row.get("rejected_images") if side == "rejected" else None) or row["images"]

    def inputs(messages, **options):
        text = processor.apply_chat_template(messages, **options)
        return processor(
            text=[text], images=[images] if images else None, add_special_tokens=False, return_tensors="pt"
        )

    start = inputs(row["prompt"], add_generation_prompt=True)["input_ids"].shape[1]
    whole = inputs(row["prompt"] + row[side]).to(model.device)
    logits = model(**whole, use_cache=False).logits[0].float()
    if logits.ndim == 1:
        return logits[0]
    return logits[start - 1 : -1].log_softmax(-1).gather(1, whole["input_ids"][0, start:, None]).sum()


def tower_inputs(model):
    """From now on, how many images each call of the model's tower has."""
    seen, backbone = [], getattr(model, "get_base_model", lambda: model)().base_model
    stock = backbone.get_image_features

    def counted(pixel_values, *args, **kwargs):
        grid = kwargs.get("image_grid_thw")
        seen.append(len(pixel_values if grid is None else grid))
        return stock(pixel_values, *args, **kwargs)

    backbone.get_image_features = counted
    return seen
