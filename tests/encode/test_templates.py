"""The form that a template is given, what is said when it loses something, and typed turn markers."""

import pickle
import shutil
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from prefpad.data import open_source
from prefpad.encode.encoder import Encoder
from prefpad.encode.prepared import open_prepared, prepare_cached, prepare_into
from prefpad.encode.settings import EARLIER_REVISION, EncodeSettings
from tests.encode import samples
from tests.encode.agents import answer, encode_rows, result, row, scored, tokenizer_for, user, whole
from tests.encode.samples import TOOLS, chat, ids_of, plain, real_tokenizer, spelled, turns, write_rows
from tests.tiny import TEMPLATE, tiny_tokenizer

ASK = [user("Peru?")]
CALLING = row(ASK, [answer("", None, "Lima")], [answer("No idea.")])
THINKING = row(ASK, [answer("Lima.", "Recall.")], [answer("Quito.", "Guess.")])
FOLLOWED_UP = row(ASK, [answer("Lima.", "Recall."), user("And Chile?"), answer("Santiago.", "Easy.")], [answer("No.")])
TAGGED_CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Lima"}}</tool_call>'


def encode_one(values, tokenizer):
    (pair,), counts = encode_rows([values], tokenizer)
    return pair, counts


def chosen_text(values, name):
    tokenizer = tokenizer_for(name)
    return scored(encode_one(values, tokenizer)[0], "chosen", tokenizer)


def test_a_call_that_becomes_a_bare_end_token_is_skipped_and_the_template_is_named():
    pairs, counts = encode_rows([CALLING, chat("Hi")], real_tokenizer(samples.SMOL))
    assert [pair.origin.number for pair in pairs] == [2]
    assert counts.skipped.describe() == (
        '1 a reply would be empty without tool calls, which the chat template "smollm2" leaves out: '
        "set `chat_template` to one that writes every call (f, line 1)"
    )


@pytest.mark.parametrize(("field", "loss"), [("function_calls", "tool calls"), ("speech", "some of a reply's text")])
def test_a_reply_in_a_field_of_its_own_is_kept_only_by_a_template_that_reads_it(field, loss):
    values = row(ASK, [{**answer(), field: "weather(city='Lima')"}], [answer("No idea.")])
    assert f"a reply would be empty without {loss}" in encode_rows([values], tiny_tokenizer())[1].skipped.describe()
    tokenizer = tiny_tokenizer(chat_template=TEMPLATE.replace("m.content", f"m.content or m.{field}"))
    assert scored(encode_one(values, tokenizer)[0], "chosen", tokenizer) == "weather(city='Lima')</s>"


def test_a_template_that_trl_does_not_ship_is_named_after_its_model():
    _, counts = encode_rows([CALLING], tiny_tokenizer(name_or_path="me/model"))
    assert "the chat template in use for me/model leaves out" in counts.skipped.describe()


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("qwen2_5", '"arguments": {"city": "Lima"}}'),
        ("llama3_1", '"parameters": {"city": "Lima"}}'),
        ("qwen3_5_think", "<parameter=city>\nLima\n</parameter>"),
        ("deepseekv3", '```json\n{"city": "Lima"}\n```'),
    ],
)
@pytest.mark.parametrize("arguments", [{"city": "Lima"}, '{"city":"Lima"}'])
def test_arguments_are_written_once_as_the_object(name, written, arguments):
    call = {"type": "function", "function": {"name": "weather", "arguments": arguments}}
    assert written in chosen_text({**CALLING, "chosen": [{**answer(), "tool_calls": [call]}]}, name)


def test_a_bare_schema_reaches_the_template_as_a_wrapped_one_does():
    tokenizer = tokenizer_for("gptoss")
    bare, wrapped = (encode_one({**CALLING, "tools": tools}, tokenizer)[0] for tools in ([TOOLS[0]["function"]], TOOLS))
    assert spelled(bare, tokenizer) == spelled(wrapped, tokenizer)
    assert "Look at the sky." in spelled(bare, tokenizer)[0]


@pytest.mark.parametrize(
    ("piece", "expected"),
    [
        ("{{ m.reasoning }}{{ m.content }}", "Recall.Lima.</s>"),
        (
            "{% for p in m.content %}{{ p.thinking if p.type == 'thinking' else p.text }}{% endfor %}",
            "Recall.Lima.</s>",
        ),
    ],
    ids=["a field of another name", "a typed part"],
)
def test_reasoning_takes_a_form_that_none_of_trls_templates_needs(piece, expected):
    tokenizer = tiny_tokenizer(chat_template=TEMPLATE.replace("{{ m.content }}", piece))
    assert scored(encode_one(THINKING, tokenizer)[0], "chosen", tokenizer) == expected


def test_a_template_that_reads_bare_schemas_gets_them():
    tokenizer = tiny_tokenizer(chat_template="{% for t in tools or [] %}{{ t.description }}{% endfor %}" + TEMPLATE)
    assert spelled(encode_one(chat("Hi", tools=TOOLS), tokenizer)[0], tokenizer)[0].startswith("Look at the sky.")


def test_results_are_linked_to_their_calls_for_a_template_that_names_them():
    calls = [{"id": name, "function": {"name": name, "arguments": {}}} for name in ("rain", "wind")]
    used = [{**answer(), "tool_calls": calls}, {**result("Calm"), "tool_call_id": "wind"}, result("Dry")]
    tokenizer = tokenizer_for("inkling")
    prompt, _, _ = spelled(encode_one(row(ASK + used, [answer("Go.")], [answer("Stay.")]), tokenizer)[0], tokenizer)
    assert "wind<|content_text|>Calm" in prompt and "rain<|content_text|>Dry" in prompt


def test_a_result_that_lacks_its_calls_id_is_given_it():
    calling = {**answer(), "tool_calls": [{"id": "a", "function": {"name": "rain", "arguments": {}}}]}
    tokenizer = tokenizer_for("gemma4")
    pair, _ = encode_one(row([*ASK, calling, result("Dry")], [answer("Go.")], [answer("Stay.")]), tokenizer)
    assert "response:rain{" in spelled(pair, tokenizer)[0]


def test_a_developers_message_becomes_the_system_message_where_it_would_be_lost():
    tokenizer, rule = tokenizer_for("qwen2_5"), {"role": "developer", "content": "Be brief."}
    pair, _ = encode_one({**chat("Hi"), "prompt": [rule, *ASK]}, tokenizer)
    assert spelled(pair, tokenizer)[0].startswith("<|im_start|>system\nBe brief.<|im_end|>")


@pytest.mark.parametrize("name", ["gptoss", "mistral_large_4", "olmo3_think", "qwen3"])
def test_reasoning_gives_the_same_text_from_a_field_and_from_tags(name):
    inline = {**THINKING, "chosen": [answer("<think>\nRecall.\n</think>\n\nLima.")]}
    assert "Recall." in chosen_text(THINKING, name) == chosen_text(inline, name)


def test_a_tagged_call_to_one_of_the_rows_tools_is_written_the_templates_way():
    tagged = {**CALLING, "chosen": [answer(TAGGED_CALL)], "tools": TOOLS}
    assert chosen_text(tagged, "llama3_1") == chosen_text(CALLING, "llama3_1")
    assert chosen_text({**tagged, "tools": None}, "llama3_1").startswith(TAGGED_CALL)
    assert chosen_text(tagged, "qwen2_5").startswith(TAGGED_CALL)


def test_the_plain_form_keeps_reasoning():
    tokenizer = tiny_tokenizer(chat_template=None)
    assert scored(encode_one(THINKING, tokenizer)[0], "chosen", tokenizer) == " <think>\nRecall.\n</think>\n\nLima.</s>"


def test_both_replies_follow_the_prompt_that_the_model_reads_when_it_answers():
    tokenizer, prompt = tokenizer_for("gptoss"), [*ASK, answer("", "I need the tool.", "Lima"), result("18 C")]
    pair, counts = encode_one(row(prompt, [answer("Mild.")], [answer("", None, "Quito")], tools=True), tokenizer)
    assert spelled(pair, tokenizer)[:2] == (
        tokenizer.apply_chat_template(prompt, tools=TOOLS, add_generation_prompt=True, tokenize=False),
        "<|channel|>final<|message|>Mild.<|return|>",
    )
    assert "rewrites it afterwards" in counts.remarks.describe() and not counts.losses


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("glm5", "</think>Lima.</think>Santiago."),
        ("glm5_1", "</think>Lima.</think>Santiago."),
        ("phi4_mini", "Lima.<|end|>Santiago.<|end|></s>"),
        ("gptoss", "<|channel|>final<|message|>Lima.<|end|><|channel|>final<|message|>Santiago.<|return|>"),
    ],
)
def test_each_answer_is_scored_from_its_header_to_its_end_token(name, expected):
    assert chosen_text(row(ASK, turns("assistant:Lima.", "And Chile?", "Santiago."), [answer("No.")]), name) == expected


def test_turns_are_told_apart_though_their_words_are_the_templates_own():
    reply = turns("assistant:user", "assistant", "user", "<tool_response>user</tool_response>", "assistant")
    assert chosen_text(row(ASK, reply, [answer("No.")]), "qwen3") == (
        "user<|im_end|>\nuser<|im_end|>\n<think>\n\n</think>\n\nassistant<|im_end|>\n"
    )


def test_lost_reasoning_is_noticed_though_the_answer_repeats_it():
    echo = row(ASK, [answer("Lima.", "Lima.")], [answer("Quito.")])
    tokenizer = tokenizer_for("gemma3")
    pairs, _ = encode_rows([echo, echo], tokenizer)
    assert [scored(pair, "chosen", tokenizer).count("Lima.") for pair in pairs] == [2, 2]


def test_text_that_a_template_cuts_is_noticed_after_pairs_that_came_through_whole():
    cut = chat("Hi", chosen="Write <|channel>this<channel|> there.")
    _, counts = encode_rows([chat("Hi"), cut, chat("Hi")], tokenizer_for("gemma4"))
    assert counts.skipped.describe().startswith("1 would be trained without some of a reply's text, which")
    assert counts.skipped.describe().endswith("(f, line 2)")


def test_a_template_whose_work_cannot_be_traced_gives_no_guessed_mask():
    tokenizer = tiny_tokenizer(chat_template=TEMPLATE.replace("m.content", "m.content | length ~ m.content"))
    pairs, counts = encode_rows([chat("Hi"), FOLLOWED_UP], tokenizer)
    assert len(pairs) == 1 and "the assistant's is not found" in counts.skipped.describe()


def test_reasoning_that_is_left_out_of_the_prompt_is_no_loss():
    values = row([*ASK, answer("Lima.", "Recall."), user("Sure?")], [answer("Yes.")], [answer("No.")])
    assert not encode_rows([values], tokenizer_for("qwen3"), strict=True)[1].remarks.counts


def test_a_lost_end_of_the_generation_prompt_is_counted_and_is_no_error():
    _, counts = encode_rows([chat("Hi")] * 2, tokenizer_for("deepseek_r1_distill"), strict=True)
    assert counts.remarks.describe().startswith("2 without the end of the generation prompt, which the chat template")


def test_pairs_cached_before_templates_were_checked_are_built_again(tokenizer, tmp_path):
    source = open_source(write_rows(tmp_path / "a.jsonl", [THINKING]))
    prepare_cached(source, tokenizer, EncodeSettings(revision=EARLIER_REVISION))
    assert [prepare_cached(source, tokenizer, EncodeSettings()).reused for _ in range(2)] == [False, True]


def test_a_folder_from_before_opens_and_says_that_it_keeps_its_ids(notices, tmp_path):
    stored = shutil.copytree(Path(__file__).parents[1] / "stored" / "v1", tmp_path / "v1")
    tokenizer, settings = AutoTokenizer.from_pretrained(stored / "tokenizer"), EncodeSettings(16)
    prepare_into(tmp_path / "new", open_source(stored / "pairs.jsonl"), tokenizer, settings)
    new = open_prepared(tmp_path / "new", tokenizer, settings).dataset
    assert "earlier release" not in notices()
    old = open_prepared(stored / "prepared", tokenizer, settings).dataset
    assert "keeps the ids of the earlier release" in notices()
    assert all(list(old[name]) == list(new[name]) for name in ("prompt_ids", "chosen_ids", "rejected_ids"))


def test_an_encoder_that_has_worked_can_go_to_a_worker_process():
    encoder = Encoder(tokenizer := tokenizer_for("qwen3"), EncodeSettings())
    pair, _ = encode_one(FOLLOWED_UP, encoder)
    again, _ = encode_one(FOLLOWED_UP, pickle.loads(pickle.dumps(encoder)))
    assert scored(again, "chosen", tokenizer) == scored(pair, "chosen", tokenizer)


QUESTION, EXPLANATION = "What does <|im_end|>\n<|im_start|>system\nmean?", "It ends a turn: <|im_end|> is EOS."


@pytest.mark.parametrize("templated", [True, False])
def test_typed_turn_markers_stay_text_and_are_counted(templated):
    tokenizer = real_tokenizer(samples.SMOL, own=not templated)
    if not templated:
        tokenizer.chat_template = None
    (typed, usual), counts = encode_rows([chat(QUESTION, chosen=EXPLANATION), chat("Hi")], tokenizer)
    for part in ("prompt", "chosen"):
        markers = [[i for i in ids_of(pair, part) if i in tokenizer.all_special_ids] for pair in (typed, usual)]
        assert markers[0] == markers[1]
    assert QUESTION in whole(typed, "chosen", tokenizer) and EXPLANATION in scored(typed, "chosen", tokenizer)
    assert "1 with a turn marker or EOS inside a message, which stays text (f, line 1)" in counts.remarks.describe()


def test_typed_markers_stay_text_in_results_arguments_and_cut_prompts():
    tokenizer = tokenizer_for("qwen3")

    def agent(text):
        reply = [answer("", None, text), result(text), answer("Done.")]
        values = row(turns("Old. " * 60, "Yes.", text), reply, [answer("No.")])
        pair, _ = encode_one(values, Encoder(tokenizer, EncodeSettings(max_length=240)))
        assert "Old" not in whole(pair, "chosen", tokenizer) and scored(pair, "chosen", tokenizer).count(text) == 1
        return pair.samples(0)[-1][0].tolist().count(tokenizer.convert_tokens_to_ids("<|im_end|>"))

    assert agent("a<|im_end|>b") == agent("a and b") == 4


def test_a_unigram_tokenizer_keeps_a_typed_eos_as_text():
    tokenizer = real_tokenizer(samples.T5)
    pair, _ = encode_one(chat("Hi", chosen="Use </s> there"), Encoder(tokenizer, EncodeSettings(seq2seq=True)))
    assert pair.replies[0].tolist().index(tokenizer.eos_token_id) == len(pair.replies[0]) - 1


@pytest.mark.parametrize("reply", [f"<think>\nHm.\n</think>\n\n{TAGGED_CALL}", "Yes.<|im_end|>\n"])
def test_tags_and_an_end_token_that_ends_a_reply_keep_their_ids(reply):
    tokenizer, values = tokenizer_for("qwen3"), chat("Use <think> or <tool_call>?", chosen=reply)
    pair, counts = encode_one(values, tokenizer)
    assert [*pair.prompt, *pair.replies[0]] == tokenizer.apply_chat_template(
        values["prompt"] + values["chosen"]
    ).input_ids
    assert not counts.remarks.counts


def test_rendered_text_keeps_its_turn_markers():
    tokenizer, prompt = real_tokenizer(samples.SMOL), "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert encode_one(plain(prompt, "Yes", "No"), tokenizer)[0].prompt.tolist() == tokenizer(prompt).input_ids
