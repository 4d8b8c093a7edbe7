"""On every template that TRL ships, what a reply holds is scored or its pair is skipped, and nothing else is scored.

Each piece of these pairs is a word of its own, which says what it is. So the decoded tokens show what became of it.
"""

import json
import re
from pathlib import Path

import pytest
import trl
from trl.data_utils import common_prefix_length

from prefpad.encode.encoder import Encoder
from prefpad.encode.settings import EARLIER_REVISION, EncodeSettings
from tests.encode.agents import answer, encode_rows, result, row, scored, tokenizer_for, user, whole
from tests.encode.samples import turns

NAMES = sorted(path.stem for path in (Path(trl.__file__).parent / "chat_templates").glob("*.jinja"))
WORD = re.compile(r"(Ask|Say|Think|City|Result|Rule)\d")
ASK = [user("Ask0")]
USED_A_TOOL = [*ASK, answer("", "Think0", "City0"), result("Result0")]

CHATS = {
    "plain": row(turns("Ask0", "Say0", "Ask1"), turns("assistant:Say1"), turns("assistant:Say2")),
    "several turns": row(ASK, turns("assistant:Say1", "Ask1", "Say2"), turns("assistant:Say3", "Ask1", "Say4")),
    "reasoning": row(ASK, [answer("Say1", "Think1")], [answer("<think>\nThink2\n</think>\n\nSay2")]),
    "reasoning in every turn": row(
        [*ASK, answer("Say0", "Think0"), user("Ask1")],
        [answer("Say1", "Think1"), user("Ask2"), answer("Say2", "Think2")],
        [answer("Say3", "Think3")],
    ),
}
AGENTS = {
    "system": row([{"role": "system", "content": "Rule0"}, *ASK], [answer("Say1")], [answer("Say2")], tools=True),
    "a call": row(ASK, [answer("", None, "City1")], [answer("Say1")]),
    "two calls": row(ASK, [answer("Say1", None, "City1", "City2")], [answer("Say2")], tools=True),
    "a tool in the prompt": row(USED_A_TOOL, [answer("Say1", "Think1")], [answer("", "Think2", "City1")], tools=True),
    "a tool in the reply": row(ASK, [*USED_A_TOOL[1:], answer("Say1", "Think1")], [answer("Say2")], tools=True),
    "words beside a call": row(
        ASK, [answer("Say0", None, "City0"), result("Result0"), answer("Say1")], [answer("Say2")], tools=True
    ),
    "a result first": row(USED_A_TOOL[:2], [result("Result0"), answer("Say1")], [result("Result1"), answer("Say2")]),
}
LOSSES = {
    "Say": "some of a reply's text",
    "Think": "a reply's reasoning",
    "City": "tool calls",
    "Result": "tool results",
    "Rule": "their system message",
}


def words(value):
    return {match[0] for match in WORD.finditer(value if isinstance(value, str) else json.dumps(value))}


def missing_pieces(pair, values, tokenizer):
    """Check that only the assistant's reply is scored, after one prompt. Returns the names of what is not there."""
    prompt, missing = tokenizer.decode(pair.prompt.tolist()), set()
    for side in ("chosen", "rejected"):
        spoken = words([message for message in values[side] if message["role"] == "assistant"])
        read, trained = whole(pair, side, tokenizer), scored(pair, side, tokenizer)
        assert words(trained) == spoken & words(read)
        # GLM's training templates end a turn with the next one's marker, and Muse addresses its answer.
        assert not re.search("user|environment|ipython", re.sub(r"<\|user\|>|to=user", "", trained), re.IGNORECASE)
        assert not re.search(r"""\\"City|{'city'|.type.: .(text|thinking)""", read)  # encoded twice, or printed raw
        assert {word for word in words(values["prompt"]) & words(read) if "Think" not in word} <= words(prompt)
        expected = words(values[side]) | {word for word in words(values["prompt"]) if "Think" not in word}
        missing |= {LOSSES[word[:-1]] for word in expected - words(read)}
    return missing | ({"their `tools`"} if values["tools"] and "Look at the sky" not in prompt else set())


def rendered(messages, tokenizer):
    """As TRL renders them. For a template that reads only typed parts, TRL needs the model's processor."""
    if "Ask0" not in tokenizer.apply_chat_template(ASK, tokenize=False):
        messages = [{**each, "content": [{"type": "text", "text": each["content"]}]} for each in messages]
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=messages[-1]["role"] == "user")


def trls_ids(values, tokenizer):
    texts = (rendered(values["prompt"] + more, tokenizer) for more in ([], values["chosen"], values["rejected"]))
    prompt, *sides = (tokenizer(text, add_special_tokens=False).input_ids for text in texts)
    at = min(common_prefix_length(prompt, side) for side in sides)
    return [prompt[:at], *(side[at:] for side in sides)]


def writes_calls(tokenizer):
    """Whether the template shows a call as transformers documents it, with its arguments as an object."""
    try:
        return "City1" in tokenizer.apply_chat_template([*ASK, answer("", None, "City1")], tokenize=False)
    except Exception:
        return False


def assert_is_not_held(case, values, reason, earlier):
    """The `earlier` encoder keeps a pair with whatever the template makes of it, and so shows what would be missing."""
    tokenizer = earlier.renderer.tokenizer
    pairs, _ = encode_rows([values], earlier)
    if pairs:
        assert set(re.findall(r"without (.+?), which", reason)) == missing_pieces(pairs[0], values, tokenizer), case
    else:
        assert case in AGENTS and (not writes_calls(tokenizer) or case == "two calls"), (case, reason)


@pytest.mark.parametrize("name", NAMES)
def test_a_replys_pieces_are_scored_or_skipped_and_no_others_are_scored(name):
    tokenizer = tokenizer_for(name)
    encoder = Encoder(tokenizer, EncodeSettings(max_length=None, by_turn=False))
    earlier = Encoder(tokenizer, EncodeSettings(max_length=None, revision=EARLIER_REVISION))
    for case, values in (CHATS | AGENTS).items():
        pairs, counts = encode_rows([values], encoder)
        if pairs:
            assert not missing_pieces(pairs[0], values, tokenizer), case
        else:
            (reason,) = counts.skipped.counts
            assert "refuses it" in reason or f'which the chat template "{name}" leaves out' in reason
            assert_is_not_held(case, values, reason, earlier)
        if case == "plain":
            asked, answered = (rendered(values["prompt"] + more, tokenizer) for more in ([], values["chosen"]))
            assert ("generation prompt" in counts.remarks.describe()) == (not answered.startswith(asked))
            (pair,), _ = encode_rows([values], encoder)  # a second pair of one shape takes the short cut
            for each in (pairs[0], pair):
                assert [each.prompt.tolist(), each.replies[0].tolist(), each.replies[1].tolist()] == trls_ids(
                    values, tokenizer
                )


@pytest.mark.parametrize("name", NAMES)
def test_a_reply_that_closes_the_prompts_open_thought_continues_that_prompt(name):
    tokenizer = tokenizer_for(name)
    served = rendered(ASK, tokenizer)
    closing = row(ASK, [answer("Think1\n</think>\n\nSay1")], [answer("Think2\n</think>\n\nSay2")])
    pairs, _ = encode_rows([closing], tokenizer)
    if served.rstrip().endswith("<think>"):
        assert tokenizer.decode(pairs[0].prompt.tolist()) == served
        assert re.match(r"Think1\s*</think>\s*Say1", scored(pairs[0], "chosen", tokenizer))
    assert all(not missing_pieces(pair, closing, tokenizer) for pair in pairs)
