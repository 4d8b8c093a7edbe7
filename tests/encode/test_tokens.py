"""Special tokens, templates, the plain form, and rows that come as ids."""

import pytest

from prefpad import PrefPadError
from prefpad.encode.settings import EncodeSettings
from prefpad.models.tokenizers import use_chat_template
from tests.encode import samples
from tests.encode.samples import (
    TOOLS,
    chat,
    encode,
    encode_text,
    ids_of,
    plain,
    real_tokenizer,
    spelled,
    turns,
    write_rows,
)
from tests.tiny import TEMPLATE, tiny_tokenizer


def scored_text(ids, mask, tokenizer):
    return tokenizer.decode(ids[mask].tolist())


@pytest.mark.parametrize("frame", [None, "<s> $A", "<s> $A </s>"])
@pytest.mark.parametrize("settings", [{}, {"as_chat": True}, {"system_prompt": "Be brief."}])
def test_rendered_strings_keep_one_bos_and_one_eos(frame, settings):
    row, tokenizer = plain("<s><|user|>why<|assistant|>", "yes</s>", "no</s>\n"), tiny_tokenizer(frame)
    (pair,), counts = encode([row], tokenizer, **settings)
    assert spelled(pair, tokenizer) == tuple(row.values())
    assert ("already rendered" in counts.remarks.describe()) == bool(settings)
    assert "`as_chat` applies it" not in counts.remarks.describe()


@pytest.mark.parametrize("frame", ["<s> $A", "<s> $A </s>"])
def test_bare_strings_get_one_bos_and_one_eos(frame):
    assert encode_text(plain("why"), tiny_tokenizer(frame)) == ("<s>why", " yes</s>", " no</s>")


def test_replies_with_nothing_in_common_stay_whole():
    row = {"chosen": "Paris ", "rejected": "London"}
    expected = ("", "Paris <|endoftext|>", "London<|endoftext|>")
    assert [encode_text(each, real_tokenizer(samples.GPT2)) for each in (row, {**row, "prompt": ""})] == [expected] * 2


def test_a_space_that_fuses_with_the_reply_goes_to_the_reply():
    tokenizer = real_tokenizer(samples.GPT2)
    (pair,), counts = encode([plain("The sky is ", "blue", "green")], tokenizer)
    assert [*pair.prompt, *pair.replies[0]] == tokenizer("The sky is blue<|endoftext|>").input_ids
    assert spelled(pair, tokenizer)[:2] == ("The sky is", " blue<|endoftext|>")
    assert not counts.remarks.counts


def test_only_assistant_turns_of_a_reply_are_scored(tokenizer):
    reply = turns("assistant:one", "tool:result", "assistant:two", "user:more", "assistant:three")
    (pair,), _ = encode([{**chat("why"), "chosen": reply}], tokenizer)
    assert scored_text(pair.replies[0], pair.masks[0], tokenizer) == "one</s>two</s>three</s>"
    assert pair.masks[1] is None


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "smollm2", None])
def test_other_turns_are_not_scored_under_real_templates_or_the_plain_form(template):
    tokenizer = real_tokenizer(samples.SMOL, own=True)
    tokenizer.chat_template = template and samples.trl_template(template)
    reply = turns("assistant:First", "tool:Result", "assistant:Second", "user:More", "assistant:Third")
    (pair,), _ = encode([{**chat("Why"), "chosen": reply, "rejected": reply[:3]}], tokenizer)
    scored = scored_text(pair.replies[0], pair.masks[0], tokenizer)
    assert all(word in scored for word in ("First", "Second", "Third"))
    assert not any(word in scored.title() for word in ("Result", "More", "User", "Tool", "Assistant"))
    assert scored.count("<|im_end|>") == (3 if template else 1)


def test_a_template_that_strips_the_only_difference_is_named():
    tokenizer = tiny_tokenizer(chat_template=TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]"))
    row = chat("why", chosen="<think>a</think>yes", rejected="<think>b</think>yes")
    _, counts = encode([chat("why"), row], tokenizer)
    assert counts.skipped.describe().startswith(
        "1 would be trained without a reply's reasoning, which the chat template leaves out"
    )


def test_replies_that_a_template_renders_alike_are_skipped():
    tokenizer = tiny_tokenizer(chat_template=TEMPLATE.replace("m.content", "m.content | trim"))
    _, counts = encode([chat("why"), chat("why", chosen="yes", rejected="yes ")], tokenizer)
    assert counts.skipped.describe() == "1 the chat template renders both replies alike (dataset, row 1)"


def test_a_tokenizer_with_no_eos_frames_the_text_its_own_way():
    tokenizer = real_tokenizer(samples.DISTILBERT)
    pairs, counts = encode([plain("Is it?"), plain("Is it?", " Yes", " YES")], tokenizer)
    assert [[*pair.prompt, *pair.replies[0]] for pair in pairs] == [tokenizer("Is it? yes").input_ids]
    assert "the tokenizer encodes both replies alike" in counts.skipped.counts


def test_roberta_gets_its_own_frame_once():
    tokenizer = real_tokenizer(samples.ROBERTA)
    (pair,), _ = encode([plain("Is it?")], tokenizer)
    assert [*pair.prompt, *pair.replies[0]] == tokenizer("Is it? yes").input_ids


def test_an_encoder_decoder_gets_prompt_and_replies_apart():
    tokenizer = real_tokenizer(samples.T5)
    (pair,), counts = encode([chat("Is it?")], tokenizer, seq2seq=True)
    expected = tokenizer(["User: Is it?\n\nAssistant:", "yes", "no"]).input_ids
    assert [pair.prompt.tolist(), pair.replies[0].tolist(), pair.replies[1].tolist()] == expected
    assert "as the model is an encoder-decoder" in counts.remarks.describe()


def test_chat_rows_take_the_plain_form_where_there_is_no_template():
    tokenizer = tiny_tokenizer(chat_template=None)
    (pair,), counts = encode([chat("system:Be brief.", "why")], tokenizer)
    assert spelled(pair, tokenizer) == ("System: Be brief.\n\nUser: why\n\nAssistant:", " yes</s>", " no</s>")
    assert "for want of a chat template" in counts.remarks.describe()


def test_as_chat_wraps_plain_pairs_and_splits_transcripts(tokenizer):
    assert encode_text(plain("why"), tokenizer, as_chat=True) == encode_text(chat("why"), tokenizer)
    transcript = plain("\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant:")
    assert encode_text(transcript, tokenizer, as_chat=True) == encode_text(chat("a", "b", "c"), tokenizer)


def test_a_system_prompt_goes_to_rows_that_have_none(tokenizer):
    pairs, counts = encode([chat("why"), chat("system:own", "why")], tokenizer, system_prompt="given")
    assert [spelled(pair, tokenizer)[0].split("</s>")[0] for pair in pairs] == ["<|system|>given", "<|system|>own"]
    assert "1 kept their own system message" in counts.remarks.describe()
    assert encode_text(plain("why"), tokenizer, system_prompt="given")[0] == "given\n\nwhy"


def test_text_rows_and_chat_rows_in_one_file_are_each_right(tokenizer, tmp_path):
    pairs, counts = encode(write_rows(tmp_path / "mixed.jsonl", [plain("why"), chat("why")]), tokenizer)
    assert [spelled(pair, tokenizer) for pair in pairs] == [
        ("why", " yes</s>", " no</s>"),
        ("<|user|>why</s><|assistant|>", "yes</s>", "no</s>"),
    ]
    assert "1 in plain text that the replies continue, so without the chat template" in counts.remarks.describe()


def test_tools_beside_a_text_that_is_continued_are_counted(tokenizer):
    assert "without their `tools`" in encode([plain("why", tools=TOOLS)], tokenizer)[1].remarks.describe()


@pytest.mark.parametrize("failure", ["raise_exception('no systems')", "1 / 0", "messages[9].role.upper()"])
def test_a_row_that_the_template_fails_on_is_counted_or_refused(failure):
    guard = "{% if messages[0].role == 'system' %}{{ " + failure + " }}{% endif %}"
    tokenizer, rows = tiny_tokenizer(chat_template=guard + TEMPLATE), [chat("system:a", "why"), chat("why")]
    pairs, counts = encode(rows, tokenizer)
    assert [pair.origin.number for pair in pairs] == [1]
    assert "1 the chat template refuses it" in counts.skipped.describe()
    with pytest.raises(PrefPadError, match="row 0: the chat template refuses it"):
        encode(rows, tokenizer, strict=True)


def test_invalid_jinja_is_an_error_and_not_a_skip():
    with pytest.raises(PrefPadError, match="not valid Jinja, at line 2"):
        encode([chat("why")], tiny_tokenizer(chat_template="\n{% for %}"))


def test_a_template_is_taken_as_text_or_from_a_file(tokenizer, tmp_path):
    (path := tmp_path / "t.jinja").write_text("{{ 1 }}", encoding="utf-8-sig")
    for given, expected in ((path, "{{ 1 }}"), ("{{ 2 }}", "{{ 2 }}"), (None, "{{ 2 }}"), (str(path), "{{ 1 }}")):
        use_chat_template(tokenizer, given)
        assert tokenizer.chat_template == expected
    path.write_text("")
    with pytest.raises(PrefPadError, match="holds no Jinja"):
        use_chat_template(tokenizer, path)
    with pytest.raises(PrefPadError, match="neither Jinja text nor"):
        use_chat_template(tokenizer, "chatml")


def test_truncation_left_in_a_tokenizer_is_neither_applied_nor_lost(tokenizer):
    tokenizer(["a b c"], truncation=True, padding="max_length", max_length=2)
    before = tokenizer.backend_tokenizer.to_str()
    assert encode_text(plain("the cat sat on the mat"), tokenizer)[0] == "the cat sat on the mat"
    assert tokenizer.backend_tokenizer.to_str() == before


def test_token_rows_are_used_as_they_are(tokenizer, tmp_path):
    (path := tmp_path / "ids.csv").write_text('prompt_ids,chosen_ids,rejected_ids\n"[9, 8]",[7],[6]\n[9],[7],[7]\n')
    (pair,), counts = encode(path, tokenizer, as_chat=True)
    assert (pair.prompt.tolist(), pair.replies[0].tolist(), pair.replies[1].tolist()) == ([9, 8], [7], [6])
    assert counts.skipped.counts == {"identical replies": 1}
    assert "could not be checked" in counts.remarks.describe() and "already tokenized" in counts.remarks.describe()


@pytest.mark.parametrize("bad", [len(tiny_tokenizer()), 2**31, 2**40, -100])
def test_an_id_that_the_tokenizer_lacks_is_refused_with_its_row(bad, tokenizer):
    rows = [{"prompt_ids": [9], "chosen_ids": [7], "rejected_ids": [last]} for last in (6, bad)]
    with pytest.raises(
        PrefPadError, match=rf"Token id {bad} in dataset, row 1 is (negative|outside .* of {len(tokenizer)})"
    ):
        encode(rows, tokenizer)


@pytest.mark.parametrize("reply", ["Because the air scatters blue light.", "Unquestionably", "因为空气会散射蓝色的光"])
def test_ids_from_another_tokenizer_are_refused_though_in_range(reply):
    ours, other = real_tokenizer(samples.GPT2), real_tokenizer(samples.SMOL)

    def tokenized(tokenizer):
        (pair,), _ = encode([row := plain("Why is the sky blue? ", reply, "No idea.")], tokenizer)
        return [{**row, **{f"{part}_ids": ids_of(pair, part).tolist() for part in row}}]

    assert encode(tokenized(ours), ours)[1].kept == 1
    with pytest.raises(PrefPadError, match=r"row 0: the token ids do not spell .* \(vocabulary of 50257\)"):
        encode(tokenized(other), ours)


def test_a_source_with_no_pair_left_says_why(tokenizer, tmp_path):
    with pytest.raises(PrefPadError, match=r"no usable pair.* 1 identical replies.*`columns`"):
        encode([plain("why", " a", " a")], tokenizer)
    with pytest.raises(PrefPadError, match=r"no usable pair.* 1 longer than 2 tokens.*`max_length`"):
        encode([plain("why not")], tokenizer, max_length=2, overlong="drop")
    with pytest.raises(PrefPadError, match="no rows"):
        encode(write_rows(tmp_path / "empty.jsonl", []), tokenizer)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_length": 1}, "`max_length` is 1"),
        ({"max_length": "64"}, "`max_length` is '64'"),
        ({"max_prompt_length": 1024}, "leaves no room"),
        ({"max_length": None, "max_prompt_length": 8}, "Set both"),
        ({"overlong": "skip"}, "truncate, drop, error"),
        ({"prompt_truncation": "left"}, "start, middle, end"),
        ({"system_prompt": ["a"]}, "`system_prompt`"),
        ({"system_prompt": "\ud83d"}, "`system_prompt`"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(PrefPadError, match=message):
        EncodeSettings(**settings)
