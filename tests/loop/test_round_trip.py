"""Sample, rank and encode: training gets the ids that the model wrote, with reasoning and calls as fields.

What a model writes is what its template renders after the generation prompt, in plain transformers.
"""

import json
from contextlib import suppress

import pytest
import torch
from transformers import GenerationMixin

from tests.encode.agents import tokenizer_for
from tests.encode.samples import encode, turns, write_rows
from tests.encode.test_every_template import NAMES
from tests.loop.fakes import chain_model, says
from tests.loop.rows import read
from tests.tiny import tiny_model

PROPERTIES = {name: {"type": kind, "description": "It."} for name, kind in (("city", "string"), ("days", "integer"))}
PROPERTIES |= {"metric": {"type": "boolean", "description": "It."}, "zip": {"type": "string", "description": "It."}}
PROPERTIES["hours"] = {"type": "array", "items": {"type": "string"}, "description": "It."}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "Look.", "parameters": {"type": "object", "properties": found}},
    }
    for name, found in (("weather", PROPERTIES), ("clock", {}))
]
OSLO = {"city": "Oslo, by the weather", "days": 3, "hours": ["am", "pm"], "metric": True, "zip": "0150"}
THOUGHT = "Add them.\nThen check."


def calls(*functions):
    return [{"type": "function", "function": {"name": name, "arguments": arguments}} for name, arguments in functions]


MESSAGES = [
    {"content": "It is 4."},
    {"content": "It is 5.", "reasoning_content": THOUGHT},
    {"content": "", "tool_calls": calls(("weather", OSLO))},
    {"content": "", "tool_calls": calls(("clock", {}))},
    {"content": "", "reasoning_content": THOUGHT, "tool_calls": calls(("weather", {"city": "Oslo"}))},
    {"content": "One moment.", "tool_calls": calls(("weather", {"days": 2}), ("weather", {"city": "Bergen"}))},
]
BY_PLACE = "def first(completions): return [-at for at in range(len(completions))]"


def pieces(message):
    functions = [call["function"] for call in message.get("tool_calls", ())]
    words = [word for function in functions for word in (function["name"], *function["arguments"])]
    return [message["content"], message.get("reasoning_content", ""), *words]


def rendered(tokenizer, messages, tools):
    """A template for images wants typed parts."""
    if "why" not in tokenizer.apply_chat_template(turns("why"), tokenize=False):
        messages = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
    return tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, add_generation_prompt=not messages[1:])


def as_the_template_writes(tokenizer, message, tools):
    """The context in training and the reply's text, or None if the template has no way to write this message."""
    prompt = rendered(tokenizer, turns("why"), tools)
    for field in ("reasoning_content", "thinking", "reasoning"):
        spelled = {field if key == "reasoning_content" else key: value for key, value in message.items()}
        with suppress(Exception):
            text = rendered(tokenizer, [*turns("why"), {"role": "assistant", **spelled}], tools)
            # Gemma 4 prompts with an empty thought, and leaves that out of a reply.
            context = prompt if text.startswith(prompt) else prompt.removesuffix("<|channel>thought\n<channel|>")
            thinks_unasked = context != prompt and "reasoning_content" in message
            if text.startswith(context) and all(piece in text[len(context) :] for piece in pieces(message)):
                return None if thinks_unasked else (prompt, text[len(context) :])
    if prompt.rstrip().endswith("<think>") and message.keys() == {
        "content",
        "reasoning_content",
    }:  # as DeepSeek-R1 writes
        ending = rendered(tokenizer, turns("why", "probe"), tools).partition("probe")[2]
        opening = "" if prompt.endswith("\n") else "\n"
        return prompt, f"{opening}{THOUGHT}\n</think>\n\n{message['content']}{ending}"
    return None


def cases(name):
    """The tokenizer, the row, and the messages that the template can write, each with its context and text."""
    tokenizer = tokenizer_for(name)
    tools = None
    with suppress(Exception):
        tools = TOOLS if "Look." in rendered(tokenizer, turns("why"), TOOLS) else None
    possible = [message for message in MESSAGES if tools or "tool_calls" not in message]
    written = [(message, as_the_template_writes(tokenizer, message, tools)) for message in possible]
    return tokenizer, {"prompt": turns("why"), "tools": tools}, [(message, *text) for message, text in written if text]


def assert_trains_on(said, tmp_path, tokenizer, written):
    """Each reply is ranked into pairs, which are encoded for training."""
    (row,) = read(tmp_path / "out.jsonl")
    found = [reply[0] if isinstance(reply, list) else {"content": reply} for reply in row["replies"]]
    for reply, (message, *_) in zip(found, written, strict=True):
        functions = [[call["function"] for call in each.get("tool_calls", ())] for each in (reply, message)]
        assert functions[0] == functions[1]
        assert all(reply.get(key, "").strip() == message.get(key, "") for key in ("content", "reasoning_content"))
    (tmp_path / "grade.py").write_text(BY_PLACE)
    write_rows(tmp_path / "out.jsonl", [row | {"replies": [*row["replies"], "No."], "finish_reasons": None}])
    said(
        "rank",
        tmp_path / "out.jsonl",
        "--reward",
        f"{tmp_path}/grade.py:first",
        "--all-pairs",
        "-o",
        tmp_path / "p.jsonl",
    )
    pairs, _ = encode(tmp_path / "p.jsonl", tokenizer, max_length=None)
    trained = [[*pair.prompt.tolist(), *pair.replies[0].tolist()] for pair in pairs]
    for _, prompt, text in written:
        assert tokenizer.encode(prompt + text, add_special_tokens=False) in trained, text


def sample_locally(said, saved, tmp_path, mocker, tokenizer, row, texts, *flags):
    """`generate` gives these texts, each up to the special token that closes it."""
    rows = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
    lasts = [tokenizer.encode(text.rstrip(), add_special_tokens=False)[-1] for text in texts]
    ends = [token for token in {*lasts, 2} if token in tokenizer.added_tokens_decoder]
    ends = [end for end in ends if all(end not in ids[:-2] for ids in rows)]
    width = max(map(len, rows)) + 1
    new = torch.tensor([ids + [2] * (width - len(ids)) for ids in rows])
    mocker.patch.object(GenerationMixin, "generate", lambda self, input_ids, **_: torch.cat([input_ids, new], 1))
    model = tiny_model(vocab_size=len(tokenizer), max_position_embeddings=8192)
    model.generation_config.eos_token_id = ends
    data = write_rows(tmp_path / "a.jsonl", [row])
    return said(
        "sample", data, "--model", saved("m", model, tokenizer), "-n", len(texts), "-o", tmp_path / "out.jsonl", *flags
    )


@pytest.mark.sweep(16)
@pytest.mark.parametrize("name", NAMES)
def test_a_local_reply_is_trained_on_as_it_was_written(said, saved, tmp_path, mocker, name):
    tokenizer, row, written = cases(name)
    sample_locally(said, saved, tmp_path, mocker, tokenizer, row, [text for *_, text in written])
    assert_trains_on(said, tmp_path, tokenizer, written)


@pytest.mark.sweep(32)
@pytest.mark.parametrize("name", NAMES)
def test_a_served_reply_is_trained_on_as_it_was_written(said, fake, tmp_path, name):
    tokenizer, row, written = cases(name)
    choices = []
    for message, *_ in written:
        found = [call["function"] for call in message.get("tool_calls", ())]
        spelled = [{"id": "call_1", "function": each | {"arguments": json.dumps(each["arguments"])}} for each in found]
        fields = {"reasoning": message.get("reasoning_content"), "tool_calls": spelled}
        choices += says(message["content"] or None, "tool_calls" if found else "stop", **fields)[1]["choices"]
    fake.respond = lambda body: (200, {"choices": choices})
    write_rows(tmp_path / "prompts.jsonl", [row])
    said(*fake.command, "-n", len(written))
    assert_trains_on(said, tmp_path, tokenizer, written)


THINKING = {"content": "It is 4.", "reasoning_content": "Add them."}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (
            "gptoss",
            "<|channel|>analysis<|message|>Add them.<|end|>"
            "<|start|>assistant<|channel|>final<|message|>It is 4.<|return|>",
            THINKING,
        ),
        ("mistral_medium_3_5", "[THINK]Add them.[/THINK]It is 4.</s>", THINKING),
        ("qwen3_8", "Add them.\n</think>\n\nIt is 4.<|im_end|>\n", THINKING),
        (
            "qwen2_5_vl",
            "<|vision_start|>(1,2)<|vision_end|><|im_end|>\n",
            {"content": "<|vision_start|>(1,2)<|vision_end|>"},
        ),
        ("smollm2", " It is 4.\n<|im_end|>\n", {"content": " It is 4.\n"}),
    ],
    ids=["channels", "think marks", "open thought", "box marks", "white space"],
)
def test_special_tokens_are_kept(said, saved, tmp_path, mocker, name, text, message):
    tokenizer = tokenizer_for(name)
    log = sample_locally(said, saved, tmp_path, mocker, tokenizer, {"prompt": turns("why")}, [text])
    assert "token for token" not in log
    prompt = rendered(tokenizer, turns("why"), None)
    assert_trains_on(said, tmp_path, tokenizer, [(message | {"content": message["content"].strip()}, prompt, text)])


def test_a_call_that_its_field_would_not_give_back_stays_text(said, saved, tmp_path, mocker):
    texts = [
        '<tool_call>{"name":"weather","arguments":{"city":"Oslo"}}</tool_call>',
        "<tool_call>\n{broken</tool_call>.",
    ]
    row = {"prompt": turns("why"), "tools": TOOLS}
    log = sample_locally(
        said, saved, tmp_path, mocker, tokenizer_for("qwen2_5"), row, [f"{text}<|im_end|>" for text in texts]
    )
    assert read(tmp_path / "out.jsonl")[0]["replies"] == texts and "token for token" not in log


def test_a_call_that_the_template_cannot_write_that_way_is_read_and_counted(said, saved, tmp_path, mocker):
    text = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary to=functions.weather json"
    text += '<|message|>{"city":"Oslo"}<|call|>'
    row = {"prompt": turns("why"), "tools": TOOLS}
    log = sample_locally(said, saved, tmp_path, mocker, tokenizer_for("gptoss"), row, [text])
    assert "1 replies that training will not encode token for token" in log
    fields = {"reasoning_content": "Hm.", "tool_calls": calls(("weather", {"city": "Oslo"}))}
    assert read(tmp_path / "out.jsonl")[0]["replies"] == [[{"role": "assistant", "content": "", **fields}]]


def test_a_thought_that_is_cut_is_not_taken_for_the_answer(said, saved, tmp_path):
    tokenizer = tokenizer_for("qwen3_8")
    model = saved("m", chain_model(tokenizer, tokenizer.encode(" the cat sat")), tokenizer)
    data = write_rows(tmp_path / "a.jsonl", [{"prompt": turns("why")}])
    said("sample", data, "--model", model, "-n", 1, "--max-new-tokens", 2, "-o", tmp_path / "out.jsonl")
    (row,) = read(tmp_path / "out.jsonl")
    assert row["finish_reasons"] == ["length"]
    assert row["replies"] == [[{"role": "assistant", "content": "", "reasoning_content": " the cat"}]]
