"""The pixels of each mode and format that is read. The oracle is the model's own processor, given the opened file."""

import datasets
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps, features
from transformers.image_transforms import convert_to_rgb

from prefpad import PrefPadCollator
from prefpad.encode.settings import EARLIER_REVISION, EncodeSettings
from tests.tiny_vision import picture, tiny_processor, tiny_vlm
from tests.trainers.twins import build, parts_of

ROW = {"prompt": "why", "chosen": "a red cat", "rejected": "a blue dog"}
MODES = {
    "PNG": (
        "1",
        "L",
        "LA",
        "P",
        "RGB",
        "RGBA",
        "P with a clear colour",
        "L with a clear colour",
        "RGB with a clear colour",
    ),
    "JPEG": ("L", "RGB", "CMYK"),
    "WEBP": ("RGB", "RGBA"),
    "GIF": ("L", "P", "P with a clear colour"),
    "BMP": ("1", "L", "P", "RGB"),
    "TIFF": ("1", "L", "LA", "P", "PA", "RGB", "RGBA", "CMYK", "YCbCr", "I;16", "I", "F"),
    "PPM": ("1", "L", "RGB"),
    "AVIF": ("RGB", "RGBA"),
}
SHADES = np.random.default_rng(0).integers(256, size=(24, 32))


def drawn(mode):
    image = picture(0)
    if mode.endswith("A"):
        image = image.convert(mode[:-1]).convert(mode)
        image.putalpha(picture(1).convert("L"))
    elif mode.endswith("colour"):
        image = image.convert(mode.split()[0])
        image.info["transparency"] = image.getpixel((0, 0))
        image.paste(image.getpixel((0, 0)), (0, 0, 16, 24))
    else:
        image = image.convert("L").convert(mode) if mode[0] in "IF" else image.convert(mode)
    return image


def clear_with_a_bar():
    image = Image.new("RGBA", (32, 24), (0, 0, 0, 0))
    image.paste((0, 0, 0, 255), (0, 0, 8, 24))
    return image


def white_with_a_bar():
    image = Image.new("RGB", (32, 24), "white")
    image.paste((0, 0, 0), (0, 0, 8, 24))
    return image


def own_pixels(processor, image):
    if image.has_transparency_data and np.asarray(convert_to_rgb(clear_with_a_bar())).max() == 0:
        pytest.skip("the processors of this transformers drop transparency")
    return processor.image_processor([[image], [image]], return_tensors="pt")["pixel_values"]


def assert_shown_as(value, image, processor):
    found = PrefPadCollator(processor)([{**ROW, "image": value}])["pixel_values"]
    assert torch.equal(found, own_pixels(processor, image))


@pytest.mark.parametrize(("form", "mode"), [(form, mode) for form, modes in MODES.items() for mode in modes])
def test_pixels_equal_the_processors_own(form, mode, tmp_path):
    if form == "AVIF" and "avif" not in features.get_supported():
        pytest.skip("this Pillow reads no AVIF")
    path, processor = tmp_path / "picture", tiny_processor("idefics3")
    drawn(mode).save(path, form)
    with Image.open(path) as opened:
        for value in (str(path), path.read_bytes(), opened):
            assert_shown_as(value, opened, processor)


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_turned_photograph_is_upright_and_has_the_tokens_of_that_shape(form, tmp_path):
    exif, path, processor = Image.Exif(), tmp_path / "picture", tiny_processor("idefics3")
    exif[0x0112] = 6
    picture(0, (32, 12)).save(path, form, exif=exif)
    with Image.open(path) as opened:
        upright = ImageOps.exif_transpose(opened)
    assert upright.size == (12, 32)
    assert_shown_as(str(path), upright, processor)
    turned, expected = (PrefPadCollator(processor)([{**ROW, "image": value}]) for value in (str(path), upright))
    assert torch.equal(turned["input_ids"], expected["input_ids"])


@pytest.mark.parametrize("form", ["GIF", "WEBP", "PNG", "TIFF"])
def test_an_animation_is_its_first_frame(form, tmp_path):
    picture(0).save(path := tmp_path / "picture", form, save_all=True, append_images=[picture(1)])
    with Image.open(path) as opened:
        assert_shown_as(str(path), opened, tiny_processor())


@pytest.mark.parametrize(
    ("form", "values"),
    [
        *((form, (SHADES * 257).astype("<u2")) for form in ("PNG", "TIFF", "PPM")),
        ("TIFF", (SHADES * 257).astype(">u2")),
        ("TIFF", (SHADES * 257).astype(np.int32)),
        ("TIFF", (SHADES / 255).astype(np.float32)),
    ],
)
def test_deep_grey_is_the_same_picture_in_eight_bits(form, values, tmp_path):
    Image.fromarray(values).save(path := tmp_path / "picture", form)
    with Image.open(path) as opened:
        for value in (str(path), opened):
            assert_shown_as(value, Image.fromarray(SHADES.astype(np.uint8)), tiny_processor("idefics3"))


def test_deep_grey_keeps_its_clear_shade(tmp_path):
    Image.fromarray((SHADES * 257).astype("<u2")).save(tmp_path / "a.png", transparency=int(SHADES[0, 0]) * 257)
    expected = np.where(SHADES[0, 0] == SHADES, 255, SHADES).astype(np.uint8)
    assert_shown_as(str(tmp_path / "a.png"), Image.fromarray(expected), tiny_processor("idefics3"))


@pytest.mark.parametrize("converts", [True, False])
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "gemma4", "llava", "idefics3", "mistral3"])
def test_transparency_is_white_whether_or_not_the_processor_converts_colours(family, converts):
    processor = tiny_processor(family)
    processor.image_processor.do_convert_rgb = converts
    assert_shown_as(clear_with_a_bar(), white_with_a_bar(), processor)


def test_a_processor_with_a_background_of_its_own_keeps_that():
    processor = tiny_processor()

    class OnGreen(type(processor.image_processor)):
        def process_image(self, image, *args, **options):
            green = Image.new("RGBA", image.size, "green")
            return super().process_image(Image.alpha_composite(green, image.convert("RGBA")), *args, **options)

    processor.image_processor.__class__ = OnGreen
    assert_shown_as(clear_with_a_bar(), clear_with_a_bar(), processor)


def vision_trainer(folder, data):
    given = {"model": tiny_vlm(), "ref_model": tiny_vlm(seed=1), "processing_class": tiny_processor()}
    return build(folder, with_={**given, "train_dataset": data}, max_steps=1)


def test_a_trainer_shows_white_unless_it_follows_a_run_that_saw_black(tmp_path):
    trainer = vision_trainer(tmp_path, datasets.Dataset.from_list([{**ROW, "image": clear_with_a_bar()}]))

    def shown():
        return trainer.data_collator([trainer.train_dataset[0]])["prompt_images"].rows[0][0]

    today = shown()
    assert torch.equal(today.inputs["pixel_values"], own_pixels(tiny_processor(), white_with_a_bar())[:1])
    parts_of(trainer).data.follow(EncodeSettings(revision=EARLIER_REVISION), split_seed=0)
    assert torch.equal(shown().inputs["pixel_values"], own_pixels(tiny_processor(), Image.new("RGB", (32, 24)))[:1])
    assert shown().key != today.key
