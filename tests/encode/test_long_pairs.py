"""What is cut, what stays, and how it is counted."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig

from prefpad import PrefPadCollator, PrefPadError
from prefpad.encode import render
from prefpad.encode.settings import EncodeSettings, Frame, fit_to_model
from prefpad.encode.tokens import TokenExample
from prefpad.encode.truncate import truncate
from prefpad.errors import PrefPadWarning
from tests.encode import samples
from tests.encode.samples import chat, encode, encode_text, plain, real_tokenizer, spelled, turns
from tests.tiny import tiny_tokenizer

LONG = " cat" * 30
ROWS = [plain(" why"), plain(LONG), plain(" why", LONG), plain(LONG, LONG)]
TALK = ["system: red", " cat" * 5, " dog" * 5, " mat" * 5, " tree" * 5, " why"]


def test_each_kind_of_cut_is_counted_with_its_row(tokenizer):
    pairs, counts = encode(ROWS, tokenizer, max_length=10, strict=True)
    assert [(len(pair.prompt), len(pair.replies[0]), len(pair.replies[1])) for pair in pairs] == [
        (1, 2, 2),
        (8, 2, 2),
        (1, 9, 2),
        (5, 5, 2),
    ]
    assert counts.cut.describe() == (
        "1 in the prompt, to fit 10 tokens (dataset, row 1); 1 in the reply, to fit 10 tokens (dataset, row 2); "
        "1 in the prompt and reply, to fit 10 tokens (dataset, row 3)"
    )


def test_drop_counts_long_pairs_and_is_no_fault_under_strict(tokenizer):
    pairs, counts = encode(ROWS, tokenizer, max_length=10, overlong="drop", strict=True)
    assert (len(pairs), counts.skipped.counts, counts.cut.counts) == (1, {"longer than 10 tokens": 3}, {})


def test_error_names_the_first_long_pair(tokenizer):
    with pytest.raises(PrefPadError, match="row 1: the pair has 32 tokens, and `max_length` is 10"):
        encode(ROWS, tokenizer, max_length=10, overlong="error")


def test_a_pair_of_exactly_max_length_is_left_alone(tokenizer):
    assert encode_text(plain(LONG), tokenizer, max_length=32, overlong="error")[0] == LONG


def test_sides_that_a_cut_makes_equal_are_dropped_and_counted():
    answers = (f" The answer to that question is {digit}" for digit in "45")
    pairs, counts = encode([plain("Q:"), plain("Q: 2+2?", *answers)], real_tokenizer(samples.GPT2), max_length=10)
    assert len(pairs) == 1
    assert counts.skipped.describe() == "1 the replies differ only beyond 10 tokens (dataset, row 1)"


def test_a_reply_cut_before_the_assistant_speaks_is_dropped_and_counted(tokenizer):
    row = {**chat(" why"), "chosen": turns(f"tool:{LONG}", "assistant: yes")}
    _, counts = encode([chat(" why"), row], tokenizer, max_length=12)
    assert counts.skipped.counts == {"the assistant speaks only beyond 12 tokens": 1}


def test_a_long_prompt_loses_its_start_but_not_bos():
    texts = encode_text(plain(LONG + " dog why"), tiny_tokenizer("<s> $A"), max_length=6)
    assert texts == ("<s> cat dog why", " yes</s>", " no</s>")


CUTS = {"start": " cat cat dog why", "middle": " how red dog why", "end": " how red cat cat"}
QUESTION = " how red" + LONG + " dog why"


@pytest.mark.parametrize("part", CUTS)
@pytest.mark.parametrize("system", [None, " blue"])
def test_a_plain_prompt_loses_the_part_that_was_asked_for(part, system):
    tokenizer, opening = tiny_tokenizer("<s> $A"), f"<s>{system}\n\n" if system else "<s>"
    texts = encode_text(
        plain(QUESTION), tokenizer, max_length=10 if system else 7, system_prompt=system, prompt_truncation=part
    )
    assert texts == (opening + CUTS[part], " yes</s>", " no</s>")


@pytest.mark.parametrize(("part", "words"), [("middle", " how red cat why"), ("end", " how red cat cat")])
def test_a_chats_last_question_is_cut_likewise_and_still_calls_on_the_assistant(part, words, tokenizer):
    row = chat(*TALK[:-1], QUESTION, chosen=" yes", rejected=" no")
    prompt, _, _ = encode_text(row, tokenizer, max_length=12, prompt_truncation=part)
    assert prompt == f"<|system|> red</s><|user|>{words}</s><|assistant|>"


def test_a_cut_at_the_end_keeps_a_generation_prompt_that_the_template_shortens():
    tokenizer = tiny_tokenizer(chat_template=samples.trl_template("olmo3_think"))
    prompt, _, _ = encode_text(chat("system:a", QUESTION * 12), tokenizer, max_length=300, prompt_truncation="end")
    assert "user\n how red cat" in prompt and prompt.endswith("<|im_end|>\n<|im_start|>assistant\n")


def test_an_encoder_decoders_prompt_keeps_its_eos_when_its_end_is_cut():
    options = {"max_length": 6, "seq2seq": True, "prompt_truncation": "end"}
    assert encode_text(plain(QUESTION), real_tokenizer(samples.T5), **options)[0] == "how red cat</s>"


@pytest.mark.parametrize("part", CUTS)
def test_the_collator_takes_the_part_as_an_argument_or_from_a_config(part, tokenizer):
    options = {"max_length": 6, "prompt_truncation": part}
    row = {"prompt_ids": tokenizer(QUESTION).input_ids, "chosen_ids": [9, 2], "rejected_ids": [8, 2]}
    for collate in (
        PrefPadCollator(tokenizer, **options),
        PrefPadCollator.from_config(tokenizer, SimpleNamespace(**options)),
    ):
        with pytest.warns(PrefPadWarning, match="were cut"):
            assert tokenizer.decode(collate([row])["input_ids"][0, :4]) == CUTS[part]


def test_a_cut_reply_gets_no_eos(tokenizer):
    assert encode_text(plain(" why", LONG), tokenizer, max_length=4) == (" why", " cat cat cat", " no</s>")


def test_an_encoder_keeps_the_tokens_that_it_pools_at():
    texts = encode_text(plain(LONG, " dog" * 30), real_tokenizer(samples.DISTILBERT), max_length=6)
    assert texts == ("[CLS] cat cat", "dog dog [SEP]", "no [SEP]")


@pytest.mark.parametrize(("max_length", "first_kept"), [(37, 1), (36, 3), (23, 3), (22, 5), (9, 5)])
def test_a_chat_loses_as_few_whole_old_turns_as_will_do(max_length, first_kept, tokenizer):
    cut = encode_text(chat(*TALK, chosen=" yes", rejected=" no"), tokenizer, max_length=max_length)
    assert cut == encode_text(chat(TALK[0], *TALK[first_kept:], chosen=" yes", rejected=" no"), tokenizer)


@pytest.mark.parametrize("template", ["qwen3", "llama3", "gemma3"])
def test_real_templates_keep_the_system_message_and_last_question(template):
    tokenizer = tiny_tokenizer(chat_template=samples.trl_template(template))
    (short,), _ = encode([chat(TALK[0], TALK[-1])], tokenizer)
    assert encode_text(chat(*TALK), tokenizer, max_length=short.length + 3) == spelled(short, tokenizer)


def test_a_last_question_that_is_too_long_loses_its_start_after_the_system_message(tokenizer):
    row = chat(*TALK[:-1], LONG + " why", chosen=" yes", rejected=" no")
    assert (
        encode_text(row, tokenizer, max_length=12)[0] == "<|system|> red</s><|user|> cat cat cat why</s><|assistant|>"
    )


def test_a_system_prompt_outlives_the_cut_of_a_plain_prompt(tokenizer):
    prompt, _, _ = encode_text(plain("the" + LONG + " why"), tokenizer, max_length=10, system_prompt=" red")
    assert prompt == " red\n\n cat cat cat cat why"


def test_a_very_long_chat_is_not_tokenized_over_and_over(tokenizer, mocker):
    spy = mocker.spy(render, "text_ids")
    row = chat(*[LONG] * 1001, chosen=LONG * 1000, rejected=" dog" + LONG * 1000)
    (pair,), _ = encode([row], tokenizer, max_length=256)
    first, *later = (sum(map(len, call.args[1])) for call in spy.call_args_list)
    assert pair.length == 256 and sum(later) < 1.5 * first


def test_cut_pairs_that_lose_their_reference_log_probs_are_counted(tokenizer):
    _, counts = encode([plain(LONG, ref_chosen_logps=-1.0, ref_rejected_logps=-2.0)], tokenizer, max_length=8)
    assert "1 without their reference log-probs" in counts.remarks.describe()


@pytest.mark.parametrize(
    ("family", "given", "expected"),
    [("gpt2", 4096, 1024), ("gpt2", None, 1024), ("gpt2", 64, 64), ("roberta", 1024, 510), ("llama", 9999, 9999)],
)
def test_max_length_is_lowered_to_a_table_of_positions_and_that_is_said(family, given, expected, notices):
    fitted = fit_to_model(EncodeSettings(given), AutoConfig.for_model(family))
    assert (fitted.max_length, fitted.max_prompt_length) == (expected, expected // 2)
    assert ("is lowered" in notices()) == (given != expected)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.tuples(st.integers(0, 30), st.integers(1, 30), st.integers(1, 30)), st.integers(2, 40), st.data())
def test_truncation_keeps_the_prompts_end_and_the_replies_starts_and_wastes_no_room(sizes, limit, data):
    prompt, chosen, rejected = (
        np.arange(first, first + size) for first, size in zip((1, 100, 200), sizes, strict=True)
    )
    floor, bos = data.draw(st.integers(1, limit - 1)), data.draw(st.sampled_from([1, None]))
    whole = TokenExample(prompt, (chosen, rejected), None)
    cut = truncate(whole, EncodeSettings(limit, floor), Frame(bos=bos), start=False)
    assert cut.length == min(whole.length, limit)
    kept = int(bool(bos and len(prompt)))
    assert cut.prompt.tolist() == [*prompt[:kept], *prompt[len(prompt) - len(cut.prompt) + kept :]]
    assert len(cut.prompt) >= min(len(prompt), floor)
    for reply, short in ((chosen, cut.replies[0]), (rejected, cut.replies[1])):
        assert short.tolist() == reply[: limit - len(cut.prompt)].tolist()
        assert len(short) == len(reply) or len(cut.prompt) <= floor
