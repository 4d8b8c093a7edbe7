"""The commands on data with images. Scores are compared with each sequence alone in plain transformers."""

import json
import re
import sys
from base64 import b64decode
from io import BytesIO

import pytest
from peft import get_peft_model
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, AutoTokenizer, LlavaConfig

from prefpad import PrefPadError
from prefpad.data.images import ImageFile
from prefpad.engine.tower import Tower
from prefpad.models.loading import load_model
from prefpad.models.runs import load_run
from tests.encode.samples import write_rows
from tests.tiny import tiny_model
from tests.tiny_vision import image_pairs, picture, score_alone, tiny_processor, tiny_vlm
from tests.trainers.twins import build, lora

ROWS, SIDES = image_pairs(), ("chosen", "rejected")
IN_LANGUAGE_MODEL = r".*(language|text)_model.*(q|up)_proj"


@pytest.fixture
def data(tmp_path):
    """The second row's image is stored in the file, and the others lie beside it."""
    rows = []
    for number, row in enumerate(ROWS):
        names = [f"{number}-{at}.png" for at in range(len(row["images"]))]
        for name, image in zip(names, row["images"], strict=True):
            image.save(tmp_path / name)
        rows.append(row | {"images": [ImageFile.of(row["images"][0]).address()] if number == 1 else names})
    return write_rows(tmp_path / "pairs.jsonl", rows)


@pytest.fixture
def vlm(saved):
    return lambda family="llava", task="dpo": saved(family, tiny_vlm(family, task), tiny_processor(family))


@pytest.fixture
def ok(prefpad):
    def run(*arguments):
        status, output, errors = prefpad(*arguments)
        assert status == 0, errors
        return output

    return run


def records(text):
    return [json.loads(line) for line in text.splitlines()]


def assert_as_alone(found, name, model, family, rows=ROWS):
    processor = tiny_processor(family)
    expected = [score_alone(model, processor, row, side).item() for row in rows for side in SIDES]
    assert [record[f"{side}_{name}"] for record in found for side in SIDES] == pytest.approx(expected, abs=2e-4)


def test_inspect_counts_images_and_their_tokens(ok, vlm, data, tmp_path):
    model = vlm("gemma3")
    report = json.loads(ok("inspect", data, "--model", model, "--json", "--html", tmp_path / "page.html"))
    counts = [report["images"][key] for key in ("pairs", "count", "distinct", "tokens", "most_tokens")]
    assert counts == [4, 5, 4, 45, 9] and report["duplicates"]["count"] == 0
    assert "⟨9 of <soft>⟩" in report["example"]["prompt"][0]["text"] and "will be packed" in report["training"]
    assert report["example"]["images"][0]["path"] == str(tmp_path / "0-0.png")
    shown = re.findall(r'<img src="data:image/jpeg;base64,([^"]+)"', (tmp_path / "page.html").read_text())
    assert [Image.open(BytesIO(b64decode(each))).size for each in shown] == [(32, 24)] * 2 + [(16, 32)] + [(32, 24)] * 2
    assert re.search(r"images +5 +4 distinct", ok("inspect", data))


def test_inspect_shares_no_slots_between_different_images(ok, vlm, data, tmp_path):
    model, (first, second, *_) = vlm(), records(data.read_text())
    slots = [
        json.loads(ok("inspect", write_rows(tmp_path / "two.jsonl", rows), "--model", model, "--json"))["slots"]
        for rows in ([first, first], [first, second])
    ]
    assert slots[1]["packed"] > 1.9 * slots[0]["packed"]


def test_a_rejected_image_of_another_size_does_not_lengthen_the_replies(ok, vlm, data):
    row = records(data.read_text())[0]
    write_rows(data, [row, row | {"rejected_images": ["3-0.png"]}])
    lengths = json.loads(ok("inspect", data, "--model", vlm("idefics3"), "--json"))["lengths"]
    assert all(lengths[side]["p50"] == lengths[side]["max"] for side in SIDES)


def test_inspect_names_the_rows_whose_images_fill_max_length(ok, prefpad, vlm, data, tmp_path):
    model, rows = vlm("idefics3"), records(data.read_text())
    short = write_rows(tmp_path / "short.jsonl", [{"prompt": "Q", "chosen": "a", "rejected": "b"}, rows[3]])
    assert re.search(r"fill max_length +1 +line 2", ok("inspect", short, "--model", model, "--max-length", 24))
    untiled = ["--processor-kwargs", '{"do_image_splitting": false}', "--json"]
    assert json.loads(ok("inspect", data, "--model", model, *untiled))["images"]["most_tokens"] == 4
    status, _, errors = prefpad("inspect", write_rows(short, rows[:1]), "--model", model, "--max-length", 24)
    assert status == 1 and re.search(r"up to 20 tokens, so try --max-length \d+", " ".join(errors.split()))


def test_convert_keeps_rows_that_differ_only_in_their_image(ok, vlm, data):
    data.write_text(data.read_text() + data.read_text().splitlines()[0])
    assert len(records(ok("convert", data, "--model", vlm(), "--drop", "duplicates"))) == len(ROWS)


def test_a_prepared_folder_trains_until_the_processor_or_an_image_changes(ok, prefpad, vlm, data, tmp_path):
    model, folder = vlm(), tmp_path / "prepared"
    ok("prepare", data, "--model", model, "-o", folder)

    def trainer(**given):
        given = {"model": str(model), "processing_class": None, "train_dataset": str(folder), **given}
        return build(tmp_path / "out", with_=given, max_steps=1, validation_pairs=0)

    assert trainer().train().training_loss == pytest.approx(0.6931, abs=1e-3)
    other = AutoProcessor.from_pretrained(model, do_normalize=False)
    with pytest.raises(PrefPadError, match="the image processor, or its settings, differ"):
        trainer(processing_class=other)
    picture(9).save(tmp_path / "0-0.png")
    with pytest.raises(PrefPadError, match=r"0-0\.png, which has changed"):
        trainer()
    assert "image files" in " ".join(prefpad("prepare", data, "--model", model, "-o", folder)[2].split())


def test_verify_checks_the_images(ok, vlm, data, mocker):
    tower = mocker.spy(Tower, "features")
    assert re.search(r"packed .* ok\nTraining will be packed", ok("verify", data, "--model", vlm()))
    assert len({image.key for image in tower.call_args.args[1]}) == 4
    assert "TRL's own path" in ok("verify", data, "--model", vlm("llava_next"))


@pytest.mark.parametrize(("family", "task"), [("gemma3", "dpo"), ("idefics3", "reward"), ("llava_next", "dpo")])
def test_scores_of_an_adapter_are_those_of_each_sequence_alone(ok, vlm, data, tmp_path, notices, family, task):
    base = load_model(str(vlm(family, task)), reward=task == "reward")
    adapted = get_peft_model(base, lora(task, target_modules=IN_LANGUAGE_MODEL))
    adapted.save_pretrained(tmp_path / "adapter")
    found = records(ok("score", data, "--model", tmp_path / "adapter", "--batch-size", 4))
    assert_as_alone(found, "reward" if task == "reward" else "logp", adapted, family)
    if task == "dpo":
        assert_as_alone(found, "ref_logp", tiny_vlm(family), family)
    assert ("which is slower" in notices()) == (family == "llava_next")


def test_records_keep_their_images_also_when_text_comes_first(ok, vlm, saved, data, tmp_path):
    rows = records(data.read_text())[::-1]
    rows[-1]["rejected_images"] = ["3-0.png"]
    models = ["--model", vlm(), "--reference", saved("reference", tiny_vlm(seed=1), tiny_processor())]
    found = records(ok("score", write_rows(data, rows), *models, "--batch-size", 1, "--html", tmp_path / "page.html"))
    as_given = [*ROWS[:0:-1], ROWS[0] | {"rejected_images": ROWS[3]["images"][:1]}]
    assert_as_alone(found, "logp", tiny_vlm(), "llava", as_given)
    assert_as_alone(found, "ref_logp", tiny_vlm(seed=1), "llava", as_given)
    assert "images" not in found[0] and found[3]["images"] == rows[3]["images"]
    assert [found[4]["images"], found[4]["rejected_images"]] == [[str(tmp_path / f"{n}-0.png")] for n in (0, 3)]
    assert len({record["hash"] for record in found}) == 5
    assert "data:image/jpeg" in (tmp_path / "page.html").read_text()


def test_a_reference_that_takes_no_images_is_refused(prefpad, vlm, saved, data):
    blind = saved("blind", tiny_model(vocab_size=384), tiny_processor().tokenizer)
    status, _, errors = prefpad("score", data, "--model", vlm(), "--reference", blind)
    assert status == 1 and "takes only text" in " ".join(errors.split())


@pytest.mark.parametrize("task", ["dpo", "reward"])
@pytest.mark.sweep(2)
def test_a_trained_run_merges_with_its_processor(ok, vlm, data, tmp_path, task):
    run, merged = tmp_path / "run", tmp_path / "merged"
    given = {"model": str(vlm()), "processing_class": None, "train_dataset": str(data), "peft_config": lora(task)}
    trainer = build(run, task, with_=given, max_steps=1, validation_pairs=0)
    trainer.train()
    trainer.save_model()
    loaded = load_run(str(run))
    assert loaded.record.probes and loaded.processor.tokenizer is loaded.tokenizer
    ok("merge", run, "-o", merged)
    assert AutoProcessor.from_pretrained(merged).to_json_string() == loaded.processor.to_json_string()
    found = records(ok("score", data, "--model", merged))
    assert_as_alone(found, "reward" if task == "reward" else "logp", loaded.model, "llava")


@pytest.mark.parametrize("own", [None, "{% for m in messages %}{{ m.content }}</s>{% endfor %}"])
def test_a_bare_adapter_gets_its_bases_processor_with_the_template_for_images(ok, vlm, tmp_path, own):
    base, template = vlm(), tiny_processor().chat_template
    (base / "chat_template.jinja").unlink()
    (base / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    settings = base / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"chat_template": own}))
    adapted = get_peft_model(load_model(str(base)), lora())
    adapted.save_pretrained(tmp_path / "adapter")
    ok("merge", tmp_path / "adapter", "-o", merged := tmp_path / "merged")
    assert AutoTokenizer.from_pretrained(merged).chat_template == (own or template)
    model, processor = AutoModelForImageTextToText.from_pretrained(merged), AutoProcessor.from_pretrained(merged)
    expected = score_alone(adapted, tiny_processor(), ROWS[0], "chosen").item()
    assert score_alone(model, processor, ROWS[0], "chosen").item() == pytest.approx(expected, abs=1e-3)


@pytest.mark.extended
def test_plan_counts_a_frozen_and_a_trained_tower_with_no_weights_or_pixels(ok, prefpad, vlm, data, tmp_path, mocker):
    config = tiny_vlm().config.to_dict() | {"architectures": ["LlavaForConditionalGeneration"]}
    config["vision_config"] |= {"hidden_size": 1024, "intermediate_size": 16384}
    LlavaConfig(**config).save_pretrained(tmp_path / "base")
    tiny_processor().save_pretrained(tmp_path / "base")
    flags = ["plan", "--gpu-memory", 24, "--dataset_name", data, "--validation_pairs", 0, "--json", "--use_peft"]
    flags += ["--model_name_or_path", tmp_path / "base"]
    opened = mocker.spy(ImageFile, "open")
    frozen, trained = (json.loads(ok(*flags, "--lora_target_modules", names)) for names in ("up_proj", "all-linear"))
    assert (frozen["tower"], trained["tower"], frozen["layout"], opened.call_count) == (
        "frozen",
        "trained",
        "packed",
        0,
    )
    narrow = json.loads(ok(*flags, "--lora_target_modules", "up_proj", "--model_name_or_path", vlm()))
    assert narrow["memory"]["activations"] < frozen["memory"]["activations"] < trained["memory"]["activations"]
    assert 3 * frozen["hours"][0] < trained["hours"][0]
    flags.remove("--use_peft")
    assert json.loads(ok(*flags, "--gpu-memory", 0.6))["change"]["flags"] == ["--use_peft"]
    status, _, errors = prefpad(*flags, "--model_name_or_path", vlm("llava_next"))
    assert status == 1 and "cannot pack the images of a llava_next model" in " ".join(errors.split())


def test_text_needs_neither_the_processor_nor_pillow(ok, prefpad, vlm, data, tmp_path, monkeypatch, mocker):
    model, text = vlm(), write_rows(tmp_path / "text.jsonl", ROWS[-1:])
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    mocker.patch.object(AutoProcessor, "from_pretrained", side_effect=ImportError("It needs the PIL library."))
    found = records(ok("score", text, "--model", model))
    report = json.loads(ok("inspect", text, "--model", model, "--json", "--html", tmp_path / "page.html"))
    assert report["images"] is None
    monkeypatch.setitem(sys.modules, "PIL.Image", Image)
    assert_as_alone(found, "logp", tiny_vlm(), "llava", ROWS[-1:])
    status, _, errors = prefpad("score", data, "--model", model)
    assert status == 1 and "line 1: the row has an image" in " ".join(errors.split())
