"""The spellings of reasoning, tool calls, tool results and tools, and the one form that they are read into."""

import copy
import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from prefpad import PrefPadError
from prefpad.data import example_from_row
from prefpad.data.records import Origin
from tests.data.samples import CHAT, assistant, understand, user

FUNCTION = {"name": "weather", "arguments": {"city": "Lima"}}
CALL = {"type": "function", "function": FUNCTION}
CALLING = {**assistant(""), "tool_calls": [CALL]}
SCHEMA = {"name": "weather", "parameters": {"type": "object"}}
AS_TEXT = {"name": "weather", "arguments": '{"city":"Lima"}'}
RESULT = {"role": "tool", "content": "18 C"}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def reply_of(*items):
    row = {**CHAT, "chosen": list(items)}
    before = copy.deepcopy(row)
    (pair,), _ = understand(row)
    assert row == before
    assert understand({**CHAT, "chosen": pair.replies[0]})[0][0].replies[0] == pair.replies[0]
    return pair.replies[0]


REASONING = {
    **{key: [{**assistant("Lima."), key: "Hm."}] for key in ("reasoning_content", "reasoning", "thinking")},
    "repeated": [{**assistant("Lima."), "reasoning_content": "Hm.", "reasoning": "Hm."}],
    "beside a blank": [{**assistant("Lima."), "reasoning_content": "", "thinking": "Hm."}],
    "text parts": [assistant([{"type": "reasoning", "text": "Hm."}, {"type": "text", "text": "Lima."}])],
    "value parts": [assistant([{"type": "reasoning", "value": "Hm."}, {"type": "text", "value": "Lima."}])],
    "thinking part": [assistant([{"type": "thinking", "thinking": "Hm.", "text": None}, "Lima."])],
    "nested parts": [assistant([{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, "Lima."])],
    "gemini": [{"role": "model", "parts": [{"text": "Hm.", "thought": True}, {"text": "Li"}, {"text": "ma."}]}],
    "own role": [said("reasoning", "Hm."), assistant("Lima.")],
    "no role": [{"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}, assistant("Lima.")],
}


@pytest.mark.parametrize("items", REASONING.values(), ids=REASONING)
def test_reasoning_is_read_apart_from_the_answer(items):
    assert reply_of(*items) == [{**assistant("Lima."), "reasoning_content": "Hm."}]


CALLS = {
    "arguments as text": said("assistant", None, tool_calls=[{"type": "function", "function": AS_TEXT}]),
    "flat": said("assistant", "", tool_calls=[FUNCTION]),
    "calls as text": said("assistant", "", tool_calls=json.dumps([CALL])),
    "old field": said("assistant", None, function_call=AS_TEXT),
    "own role": said("tool_call", json.dumps(FUNCTION)),
    "own role with tags": {"from": "function_call", "value": f"<tool_call>\n{json.dumps(FUNCTION)}\n</tool_call>"},
    "value part": assistant([{"type": "tool_call", "value": json.dumps(FUNCTION)}]),
    "anthropic": assistant([{"type": "tool_use", "name": "weather", "input": {"city": "Lima"}}]),
    "gemini": {"role": "model", "parts": [{"functionCall": {"name": "weather", "args": {"city": "Lima"}}}]},
    "no role": {"type": "function_call", **AS_TEXT},
}


@pytest.mark.parametrize("item", CALLS.values(), ids=CALLS)
def test_a_call_is_the_assistants_and_its_arguments_are_an_object(item):
    assert reply_of(item) == [CALLING]


RESULTS = {
    **{role: (said(role, "18 C"), RESULT) for role in ("tool_response", "function", "ipython", "observation")},
    "text parts": (said("tool", [{"type": "text", "text": "18 C"}]), RESULT),
    "a value": (said("tool", [{"°C": 18}]), said("tool", '[{"°C": 18}]')),
    "anthropic": (
        user([{"type": "tool_result", "tool_use_id": "a", "content": "18 C"}]),
        {**RESULT, "tool_call_id": "a"},
    ),
    "gemini": (
        {"role": "user", "parts": [{"functionResponse": {"name": "weather", "response": {"c": 18}}}]},
        said("tool", '{"c": 18}', name="weather"),
    ),
    "no role": ({"type": "function_call_output", "call_id": "a", "output": "18 C"}, {**RESULT, "tool_call_id": "a"}),
}


@pytest.mark.parametrize(("item", "expected"), RESULTS.values(), ids=RESULTS)
def test_a_result_is_the_tools_message(item, expected):
    assert reply_of(CALLING, item, assistant("Mild.")) == [CALLING, expected, assistant("Mild.")]


def test_results_in_one_message_stay_apart_from_each_other_and_from_the_users_words():
    results = [{"type": "tool_result", "content": text} for text in "ab"]
    assert reply_of(CALLING, user([*results, "Thanks."]))[1:] == [said("tool", "a"), said("tool", "b"), user("Thanks.")]


def test_calls_with_a_role_of_their_own_join_the_words_before_them():
    call = CALLS["own role"]
    assert reply_of(assistant("Wait."), call, call) == [{**assistant("Wait."), "tool_calls": [CALL, CALL]}]


@pytest.mark.parametrize("arguments", ['{"city": "Li', "{'city': 'Lima'}"])
def test_broken_arguments_are_kept_as_they_were_written(arguments):
    broken = {**assistant(""), "tool_calls": [{**CALL, "function": {"name": "weather", "arguments": arguments}}]}
    assert reply_of(broken) == [broken]


def test_a_refusal_is_the_replys_text():
    assert reply_of(said("assistant", None, refusal="I can't.")) == [assistant("I can't.")]


def test_inline_tags_stay_in_the_text():
    message = assistant(f"<think>Hm.</think><tool_call>{json.dumps(FUNCTION)}</tool_call>")
    assert reply_of(message) == [message]


def test_an_agents_whole_conversation_is_the_chosen_reply_and_nothing_is_reported_unused(caplog):
    messages = [user("Q"), CALLS["own role"], said("tool_response", "18 C"), assistant("Mild.")]
    (pair,), _ = understand({"messages": messages, "rejected_response": [assistant("No idea.")]})
    assert (pair.prompt, pair.replies[0]) == ([user("Q")], [CALLING, RESULT, assistant("Mild.")])
    assert not caplog.messages


@pytest.mark.parametrize(
    "tools",
    [
        [json.dumps(SCHEMA)],
        [{"name": "weather", "input_schema": {"type": "object"}}],
        [{"functionDeclarations": [SCHEMA]}],
    ],
)
def test_tools_are_read_as_schemas(tools):
    assert understand({**CHAT, "tools": tools})[0][0].tools == [SCHEMA]


@pytest.mark.parametrize("store", [dict, json.dumps])
def test_tools_inside_the_sides_are_kept_if_they_agree(store):
    def side(reply, schema=SCHEMA):
        return store({"messages": [user("Q"), reply], "tools": [schema]})

    rows = [{"chosen": side(CALLING), "rejected": side(assistant("No."), schema)} for schema in (SCHEMA, {"name": "x"})]
    (pair,), counts = understand(*rows)
    assert (pair.tools, counts.skipped.counts) == ([SCHEMA], {"replies to different prompts": 1})


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"chosen": [said("tool_call", "weather(Lima)")]}, 'message 1 of "chosen" has a tool call that cannot be read'),
        ({"chosen": [said("assistant", "", tool_calls=[{"id": "a"}])]}, "a tool call that cannot be read"),
        ({"chosen": [CALLING, said("tool", [{"type": "image"}])]}, "has a part that is not text"),
        ({"tools": ["weather"]}, r'"tools\[0\]" is the text'),
    ],
)
def test_what_cannot_be_read_is_an_error(changes, complaint):
    with pytest.raises(PrefPadError, match=f"^f, line 1: .*{complaint}"):
        understand({**CHAT, **changes})


HELLO, BYE = (json.dumps([assistant(word)]) for word in ("Hello", "Bye"))


def test_a_reply_that_spells_messages_beside_one_that_does_not_stays_text(caplog):
    row = {"question": "An example?", "chosen": HELLO, "rejected": "I can't"}
    assert understand(row)[0][0].replies[0] == example_from_row(row, Origin("f", 1)).replies[0] == [assistant(HELLO)]
    assert '"chosen" spells a list of messages, and is kept as text' in caplog.messages[0]


@pytest.mark.parametrize("place", [0, 150])
def test_cells_that_spell_messages_in_columns_of_text_stay_text(place):
    rows = [{"prompt": "Q", "chosen": "a", "rejected": "b"}] * 150
    rows.insert(place, {"prompt": HELLO, "chosen": HELLO[:-3], "rejected": BYE})
    pair = understand(*rows)[0][place]
    assert (pair.prompt, pair.replies[0], pair.replies[1]) == (HELLO, HELLO[:-3], BYE)
    assert type(pair.replies[0]) is str


def test_one_of_several_listed_replies_stays_text():
    (pair,), _ = understand({"prompt": "Q", "responses": [HELLO, "No."], "scores": [1, 0]})
    assert pair.replies[0] == HELLO


def test_a_whole_column_of_messages_is_read_as_messages_beside_one_of_text(caplog):
    pairs, _ = understand(*({"question": "Q", "chosen": text, "rejected": "No."} for text in (HELLO, BYE)))
    assert [pair.replies[0] for pair in pairs] == [[assistant("Hello")], [assistant("Bye")]]
    assert not caplog.messages


KEYS = "type role content text value parts thinking tool_calls function_call function name arguments tool_result"
WORDS = "assistant tool tool_call reasoning tool_result text {} <tool_call>"
ITEMS = st.recursive(
    st.sampled_from([None, 1, "", FUNCTION, *WORDS.split()]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=3),
    max_leaves=5,
)


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.sampled_from(WORDS.split()[:5]), st.dictionaries(st.sampled_from(KEYS.split()), ITEMS, max_size=3))
@example("assistant", {"content": "text"})
@example("assistant", {"value": "text", "thinking": "reasoning", "tool_calls": [FUNCTION]})
@example("assistant", {"parts": ["text", {"type": "tool_call", "value": FUNCTION}]})
def test_any_message_is_read_or_refused_by_line(role, fields):
    try:
        pair = example_from_row({**CHAT, "chosen": [{"role": role, **fields}]}, Origin("f", 1))
    except PrefPadError as error:
        assert str(error).startswith("f, line 1: ")
        assert not (role == "assistant" and holds_text(fields)), "a well-formed message was refused"
    else:
        assert all(isinstance(message["content"], str) for message in pair.replies[0])
        assert role != "assistant" or not holds_text(fields) or pair.replies[0][0]["content"] == "text"


def holds_text(fields):
    """Whether each field is well formed, and one has the content `text`."""
    contents = [{"content": "text"}, {"value": "text"}, {"parts": ["text", {"type": "tool_call", "value": FUNCTION}]}]
    others = {"thinking": "reasoning", "tool_calls": [FUNCTION]}
    return {key: value for key, value in fields.items() if (key, value) not in others.items()} in contents
