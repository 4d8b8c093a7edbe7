"""Replies of many turns: the work is linear, and the short cuts change no mask."""

import numpy as np
import pytest

from prefpad.encode import render
from prefpad.encode.chat import check
from tests.encode.agents import answer, encode_rows, result, row, tokenizer_for, user
from tests.encode.samples import SMOL, real_tokenizer
from tests.tiny import tiny_tokenizer

NUMBERED = "{% for m in messages %}{{ m.role }}: {{ m.content }} ({{ loop.index }})\n{% endfor %}assistant:"


def talk(rounds, tools=False, thinks=True):
    reply = [answer("Say", "Think" * thinks)]
    for n in range(rounds):
        reply += [user(f"Ask{n} <|im_end|>"), *[answer("", None, f"City{n}"), result(f"Sky{n}")] * tools]
        reply += [answer(f"Say {n}.", f"Think{n}" * thinks)]
    return row([user("Ask")], reply, [answer("No.")], tools=tools)


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "llama3_1", "gemma3", "numbered", "real"])
def test_the_mask_is_that_of_whole_prefixes(name, monkeypatch):
    own = {"numbered": lambda: tiny_tokenizer(chat_template=NUMBERED), "real": lambda: real_tokenizer(SMOL)}
    tokenizer = own[name]() if name in own else tokenizer_for(name)
    rows = [talk(8), talk(5, tools=True), talk(8, thinks=False)]
    quick, _ = encode_rows(rows, tokenizer)
    monkeypatch.setattr(render, "_NEIGHBOURS", 1000)
    monkeypatch.setattr(check, "_ANSWERS_KEPT", 1000)
    slow, _ = encode_rows(rows, tokenizer)
    assert quick
    assert all(np.array_equal(a.masks[0], b.masks[0]) for a, b in zip(quick, slow, strict=True))


@pytest.mark.parametrize("name", ["qwen3", "gptoss"])
def test_the_work_is_linear_in_the_turns(name, mocker):
    tokenizer = tokenizer_for(name)
    rendering, tokenizing = mocker.spy(check.Template, "write"), mocker.spy(render.Renderer, "tokenize")

    def work(rounds):
        rendering.reset_mock(), tokenizing.reset_mock()
        encode_rows([talk(rounds, thinks=name != "gptoss")], tokenizer)
        messages = sum(len(call.args[1]) for call in rendering.call_args_list)
        return np.array(
            [messages, sum(len(text.content) for call in tokenizing.call_args_list for text in call.args[1])]
        )

    assert all(work(80) < 5 * work(20))
