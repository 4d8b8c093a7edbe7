"""`prefpad sample` with a local model. The oracle is plain `generate` on each prompt alone."""

import json

import pytest
import torch
from transformers import AutoProcessor, GenerationMixin

from prefpad.data import open_source
from prefpad.loop.local import LocalSampler
from tests.encode.samples import encode, turns, write_rows
from tests.loop.rows import candidates, read
from tests.tiny import text_pairs, tiny_model, tiny_tokenizer
from tests.tiny_vision import picture, tiny_processor, tiny_vlm
from tests.trainers.twins import build, lora

PROMPTS = [{"prompt": row["prompt"], "id": at} for at, row in enumerate(candidates(6))]


@pytest.fixture
def command(saved, tmp_path):
    """The last value of an option counts, so a test adds what it wants otherwise."""
    write_rows(tmp_path / "prompts.jsonl", PROMPTS)

    def build(source="prompts.jsonl", output="out.jsonl", model=None):
        model = model or saved("model", tiny_model())
        return ["sample", tmp_path / source, "--model", model, "--max-new-tokens", 6, "-o", tmp_path / output]

    return build


def greedy(model, tokenizer, **inputs):
    ids = model.generate(**inputs, max_new_tokens=6, do_sample=False)[0]
    new = ids[1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1] :]
    return tokenizer.decode(new).removesuffix(tokenizer.eos_token)


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5"])
def test_a_batch_gives_each_prompt_the_reply_that_it_gets_alone(said, command, saved, tmp_path, family):
    model, tokenizer = tiny_model(family), tiny_tokenizer("$A </s>" if family == "t5" else None)
    said(*command(model=saved(family, model, tokenizer)), "--temperature", 0, "-n", 1, "--no-as-chat")
    alone = [greedy(model, tokenizer, input_ids=torch.tensor([tokenizer.encode(row["prompt"])])) for row in PROMPTS]
    found = read(tmp_path / "out.jsonl")
    assert [row["replies"] for row in found] == [[text] for text in alone]
    assert [{"prompt": row["prompt"], "id": row["id"]} for row in found] == PROMPTS


@pytest.mark.parametrize(
    ("row", "templated"),
    [({"prompt": "why"}, True), ({"prompt": "why", "chosen": " yes", "rejected": " no"}, False)],
    ids=["question", "continued text"],
)
def test_plain_prompts_get_the_template_where_training_gives_it(said, command, tmp_path, mocker, row, templated):
    spy, tokenizer = mocker.spy(GenerationMixin, "generate"), tiny_tokenizer()
    write_rows(tmp_path / "one.jsonl", [row])
    assert ("get the chat template" in said(*command("one.jsonl"), "-n", 1)) == templated
    text = tokenizer.apply_chat_template(turns("why"), add_generation_prompt=True, tokenize=False)
    assert tokenizer.decode(spy.call_args.kwargs["input_ids"][0]) == (text if templated else "why")


def test_the_seed_decides_the_file(said, command, tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        said(*command(output=f"{name}.jsonl"), "--seed", seed, "-n", 3)
    a, b, c = (read(tmp_path / f"{name}.jsonl") for name in "abc")
    assert a == b != c
    assert all(len(set(row["replies"])) == len(row["finish_reasons"]) == 3 for row in a)


def test_only_the_options_shape_the_replies(said, command, saved, tmp_path):
    said(*command(output="plain.jsonl"))
    shaped = saved("shaped", tiny_model())
    (shaped / "generation_config.json").write_text('{"eos_token_id": 2, "do_sample": true, "top_k": 1}')
    assert "own top_k is unused" in said(*command(model=shaped))
    assert read(tmp_path / "out.jsonl") == read(tmp_path / "plain.jsonl")
    assert "all replies are the same" in said(*command(), "--top-p", 1e-6)


def test_a_reply_that_hit_the_limit_is_marked(said, command, saved, tmp_path):
    model = saved("ending", tiny_model())
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [*range(2, 40)]}))
    log = said(*command(model=model))
    reasons = [reason for row in read(tmp_path / "out.jsonl") for reason in row["finish_reasons"]]
    assert set(reasons) == {"stop", "length"}
    assert f"24 replies to {tmp_path}/out.jsonl, of which {reasons.count('length')} hit the token limit" in log


@pytest.mark.parametrize("torn", [b"", b'[4, ["ha', b'[4, ["x"], ["stop"]]'])
def test_a_stopped_run_goes_on_to_the_file_of_an_unbroken_one(said, refused, command, tmp_path, mocker, torn):
    said(*command(output="whole.jsonl"), "--batch-size", 8)
    generate, calls = LocalSampler._generate, []

    def failing(self, batch, remarks):
        calls.append(batch)
        for at, drawn in enumerate(generate(self, batch, remarks)):
            if (len(calls), at) == (2, 1):
                raise ZeroDivisionError
            yield drawn

    mocker.patch.object(LocalSampler, "_generate", failing)
    with pytest.raises(ZeroDivisionError):
        said(*command(), "--batch-size", 8)
    assert not (tmp_path / "out.jsonl").exists()
    with (tmp_path / "out.jsonl.partial").open("ab") as file:
        file.write(torn)
    assert "`seed` is 0 there and 1 here" in refused(*command(), "--seed", 1)
    assert "the replies to 3 of 6 prompts" in said(*command(), "--batch-size", 8)
    assert read(tmp_path / "out.jsonl") == read(tmp_path / "whole.jsonl")
    assert len(calls) == 4 and not (tmp_path / "out.jsonl.partial").exists()


def stopped(said, command, mocker):
    """Leaves a journal with every prompt's replies."""
    failing = mocker.patch("prefpad.cli.sample._write", side_effect=ZeroDivisionError)
    with pytest.raises(ZeroDivisionError):
        said(*command)
    mocker.stop(failing)


def test_replies_stay_with_their_prompts_when_the_source_is_edited(said, command, tmp_path, mocker):
    run = [*command(), "--temperature", 0, "-n", 1]
    said(*run)
    whole = read(tmp_path / "out.jsonl")
    write_rows(tmp_path / "prompts.jsonl", [{"prompt": None}, *PROMPTS[1:]])
    stopped(said, run, mocker)
    write_rows(tmp_path / "prompts.jsonl", PROMPTS)
    generate = LocalSampler._generate

    def editing(self, batch, remarks):
        write_rows(tmp_path / "prompts.jsonl", PROMPTS[::-1])
        return generate(self, batch, remarks)

    mocker.patch.object(LocalSampler, "_generate", editing)
    assert "the replies to 5 of 6 prompts" in said(*run)
    assert read(tmp_path / "out.jsonl") == whole


def test_the_replies_of_replaced_weights_are_drawn_anew(said, command, saved, tmp_path, mocker):
    run = command()
    stopped(said, run, mocker)
    saved("model", tiny_model(seed=1))
    assert "6 entries" in said(*run)
    said(*run, "-o", tmp_path / "fresh.jsonl")
    assert read(tmp_path / "out.jsonl") == read(tmp_path / "fresh.jsonl")


@pytest.mark.parametrize("chat", ["--as-chat", "--no-as-chat"])
def test_training_sees_the_prompt_that_the_model_saw_without_the_flags(said, command, tmp_path, mocker, chat):
    spy = mocker.spy(GenerationMixin, "generate")
    write_rows(tmp_path / "a.jsonl", [{"prompt": "why?", "chosen": "old", "rejected": "older", "margin": 3}])
    said(*command("a.jsonl"), chat, "--system-prompt", "be brief", "-n", 2)
    (row,) = read(tmp_path / "out.jsonl")
    assert not row.keys() & {"chosen", "rejected", "margin"}
    write_rows(
        tmp_path / "own.jsonl", [row | {"replies": ["Yes", "No"], "finish_reasons": ["stop"] * 2, "scores": [1, 0]}]
    )
    said("rank", tmp_path / "own.jsonl", "-o", tmp_path / "pairs.jsonl")
    for name in ("own.jsonl", "pairs.jsonl"):
        for system_prompt in (None, "be brief"):  # given again, it is not doubled
            (pair,), _ = encode(tmp_path / name, tiny_tokenizer(), system_prompt=system_prompt)
            assert pair.prompt.tolist() == spy.call_args.kwargs["input_ids"][0].tolist()
            assert tiny_tokenizer().decode(pair.replies[0]).startswith("Yes")


def test_samples_under_two_system_prompts_can_be_compared(said, command, tmp_path):
    (tmp_path / "grade.py").write_text("def long(completions): return [len(str(each)) for each in completions]")
    said(*command(output="a.jsonl"), "--no-as-chat")
    said(*command(output="b.jsonl"), "--system-prompt", "be brief")
    files = (tmp_path / "a.jsonl", tmp_path / "b.jsonl")
    assert "On 6 prompts" in said("compare", *files, "--reward", f"{tmp_path}/grade.py:long", "--keep-cut")


def test_a_journal_of_version_1_is_read(said, command, tmp_path):
    header = {"format": "prefpad replies in progress", "version": 1, "data": "fdc67710cad0103f5f3307a32f571eb9"}
    header |= {"training": "7ba02b399c91aabfca2a3a03b9b8a75b", "n": 1, "system_prompt": None, "as_chat": True}
    write_rows(tmp_path / "out.jsonl.partial", [header, [1, [" kept"], ["stop"]]])
    write_rows(tmp_path / "a.jsonl", [{"prompt": "why"}, {"prompt": "how"}])
    said(*command("a.jsonl"), "-n", 1)
    assert read(tmp_path / "out.jsonl")[1]["replies"] == [" kept"]


def test_a_journal_that_numbered_held_out_rows_too_is_refused(refused, command, tmp_path):
    write_rows(tmp_path / "a.jsonl", [{"prompt": "why", "split": "test"}, {"prompt": "how", "split": "train"}])
    header = {
        "format": "prefpad replies in progress",
        "version": 1,
        "data": open_source(tmp_path / "a.jsonl").fingerprint(),
    }
    write_rows(tmp_path / "out.jsonl.partial", [header, [0, [" because"], ["stop"]]])
    assert "other settings" in refused(*command("a.jsonl"), "-n", 1)


def test_an_adapter_is_prompted_as_it_was_trained(said, command, saved, tmp_path, mocker):
    given = {"model": str(saved("base", tiny_model())), "peft_config": lora()}
    template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    template += "{% if add_generation_prompt %}[assistant]{% endif %}"
    settings = {"system_prompt": "be brief", "as_chat": True, "chat_template": template, "learning_rate": 0.05}
    trainer = build(tmp_path / "run", with_=given, max_steps=1, **settings)
    trainer.train()
    trainer.save_model()
    spy, tokenizer = mocker.spy(GenerationMixin, "generate"), tiny_tokenizer()
    write_rows(tmp_path / "one.jsonl", [{"prompt": "why"}])
    log = said(*command("one.jsonl", model=tmp_path / "run"), "--temperature", 0, "-n", 1)
    assert "As in training" in log
    assert read(tmp_path / "out.jsonl")[0]["prompt"] == [{"role": "system", "content": "be brief"}, *turns("why")]
    ids = spy.call_args.kwargs["input_ids"]
    assert tokenizer.decode(ids[0]) == "[system]be brief</s>[user]why</s>[assistant]"
    assert read(tmp_path / "out.jsonl")[0]["replies"] == [greedy(trainer.model.eval(), tokenizer, input_ids=ids)]


@pytest.mark.parametrize("family", ["llava", "qwen3_vl"])
def test_prompts_with_images_are_answered_as_they_are_alone(said, command, saved, tmp_path, mocker, family):
    model, processor, rows, alone = tiny_vlm(family), tiny_processor(family), [], []
    for at, question in enumerate(["why", "how the cat sat"]):
        picture(at, (32, 24 + 8 * at)).save(tmp_path / f"{at}.png")
        parts = [{"type": "image", "image": picture(at, (32, 24 + 8 * at))}, {"type": "text", "text": question}]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template([{"role": "user", "content": parts}], **options)
        alone.append([greedy(model, processor.tokenizer, **inputs)])
        rows.append({"prompt": turns(question), "image": f"{at}.png"})
    write_rows(tmp_path / "images.jsonl", rows)
    mocker.patch.object(AutoProcessor, "from_pretrained", return_value=processor)  # Qwen's needs torchvision to load
    processor.image_processor.save_pretrained(folder := saved(family, model, processor.tokenizer))
    said(*command("images.jsonl", model=folder), "--temperature", 0, "-n", 1)
    assert [(row["replies"], row["images"]) for row in read(tmp_path / "out.jsonl")] == [
        (alone[0], ["0.png"]),
        (alone[1], ["1.png"]),
    ]


HH = "\n\nHuman: why\n\nAssistant:"


@pytest.mark.parametrize(
    ("name", "text", "first"),
    [
        ("a.txt", "why, and how\r\n\r\nyes\r\n", {"prompt": "why, and how"}),
        ("a.csv", "\ufeffQuestion,topic\nwhy,cats\n", {"prompt": turns("why"), "topic": "cats"}),
        ("a.txt", "```text\nwhy\n```\n", {"prompt": "why"}),
        ("a.csv", "prompt\nwhy\n", {"prompt": "why"}),
        ("a.jsonl", json.dumps({"chosen": f"{HH} yes", "rejected": f"{HH} no"}), {"prompt": HH}),
        ("a.jsonl", json.dumps({"messages": turns("why", "yes")}), {"prompt": turns("why")}),
        (
            "a.jsonl",
            json.dumps({"prompt": "why", "replies": ["a"], "scores": [1], "id": 7}),
            {"prompt": "why", "id": 7},
        ),
        ("a.json", json.dumps(text_pairs(1)), {"prompt": text_pairs(1)[0]["prompt"]}),
    ],
)
def test_prompts_come_from_any_file(said, command, tmp_path, name, text, first):
    (tmp_path / name).write_bytes(text.encode())
    said(*command(name), "--no-as-chat")
    found = read(tmp_path / "out.jsonl")[0]
    assert len(found.pop("replies")) == len(found.pop("finish_reasons")) == 4
    assert {key: value for key, value in found.items() if key != "whole_texts"} == first


def test_blank_and_overlong_prompts_are_counted(said, command, saved, tmp_path):
    write_rows(tmp_path / "a.jsonl", [{"prompt": "why"}, {"prompt": " "}, {"prompt": " cat" * 60}])
    log = said(*command("a.jsonl", model=saved("short", tiny_model("gpt2", n_positions=64))))
    assert "3 rows" in log and "too long for the model's 64 positions" in log and "line 2" in log
    assert len(read(tmp_path / "out.jsonl")) == 1


def test_bad_input_is_explained_and_leaves_no_file(refused, command, saved, tmp_path):
    write_rows(tmp_path / "a.jsonl", [{"foo": "why"}])
    assert "--columns prompt=COLUMN" in refused(*command("a.jsonl"))
    assert "is a reward model" in refused(*command(model=saved("reward", tiny_model(task="reward"))))
    assert "without --endpoint" in refused(*command(), "--retries", 1)
    assert "--top-p must be above 0" in refused(*command(), "--top-p", 0)
    assert "prompts.jsonl" in refused(*command(output="prompts.jsonl"))
    assert not list(tmp_path.glob("out.*")) and read(tmp_path / "prompts.jsonl") == PROMPTS
    (tmp_path / "out.jsonl.partial").write_text("my notes")
    assert "not a file that this prefpad wrote" in refused(*command())
    assert (tmp_path / "out.jsonl.partial").read_text() == "my notes"
