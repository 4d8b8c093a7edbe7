"""What a template would leave out of a pair is put back by a cure, or else the pair is skipped."""

from itertools import cycle

import pytest
from datasets import IterableDataset

from prefpad import PrefPadCollator, PrefPadError
from prefpad.data import open_source
from prefpad.data.counts import RowCounts
from prefpad.encode.encoder import Encoder
from prefpad.encode.prepared import open_prepared, prepare_cached, prepare_into
from prefpad.encode.settings import EARLIER_REVISION, EncodeSettings
from prefpad.encode.source import encode_source
from prefpad.errors import PrefPadWarning
from tests.encode.agents import answer, encode_rows, row, scored, tokenizer_for, user
from tests.encode.samples import SMOL, TOOLS, chat, real_tokenizer, write_rows
from tests.trainers.twins import build

ASK = [user("Peru?")]
CALLS = row(ASK, [answer("Let me check.", None, "Lima")], [answer("One moment.", None, "Quito")])
THINKING = row(ASK, [answer("Lima.", "Recall.")], [answer("Quito.", "Guess.")])
FOLLOWED_UP = row(
    ASK, [answer("Lima.", "Recall."), user("And Chile?"), answer("Santiago.", "Easy.")], THINKING["rejected"]
)
CLOSING = chat("Is nine prime?", chosen="Three divides it.\n</think>\n\nNo.", rejected="It is odd.\n</think>\n\nYes.")
EARLIER = EncodeSettings(revision=EARLIER_REVISION)


def served(values, tokenizer):
    return tokenizer.apply_chat_template(values["prompt"], add_generation_prompt=True, tokenize=False)


def written(values, tokenizer, settings=None):
    """The prompt, and what is scored of the chosen reply."""
    (pair,), _ = encode_rows(
        [values], Encoder(tokenizer, settings or EncodeSettings(by_turn=False)), strict=not settings
    )
    return tokenizer.decode(pair.prompt.tolist()), scored(pair, "chosen", tokenizer)


@pytest.mark.parametrize(
    ("name", "values", "reply", "said"),
    [
        ("smollm2", THINKING, "<think>\nRecall.\n</think>\n\nLima.<|im_end|>\n", "written with <think> tags, to keep"),
        ("qwen3", FOLLOWED_UP, "<think>\nRecall.\n</think>\n\nLima.<|im_end|>", 'template "qwen3_training", to keep'),
        ("glm5", FOLLOWED_UP, "Recall.</think>Lima.", '"clear_thinking" to false, to keep'),
        ("deepseek_r1_distill", THINKING, "Recall.\n</think>\n\nLima.", "deepseek_r1_distill_training"),
        ("deepseek_r1_distill_v2", THINKING, "<think>\nRecall.\n</think>\n\nLima.", "tags by TRL's template"),
    ],
)
def test_a_cure_that_keeps_the_served_prompt_is_applied_and_said(name, values, reply, said):
    tokenizer = tokenizer_for(name)
    prompt, chosen = written(values, tokenizer)
    assert prompt == served(values, tokenizer) and chosen.startswith(reply)
    assert said in encode_rows([values], tokenizer)[1].remarks.describe()


def test_a_cure_that_would_change_the_served_prompt_is_only_advised():
    tokenizer = tokenizer_for("qwen3")
    values = {**FOLLOWED_UP, "prompt": [user("Hi"), answer("Hello.", "Greet."), *ASK]}
    pairs, counts = encode_rows([values], tokenizer)
    (reason,) = counts.skipped.counts
    assert not pairs and reason.startswith(
        """would be trained without a reply's reasoning, which the chat template "qwen3" """
    )
    with open(reason.partition("TRL's training variant, ")[2], encoding="utf-8") as file:
        tokenizer.chat_template = file.read()
    assert "Recall." in written(values, tokenizer)[1]


def test_reasoning_is_not_put_after_a_prompt_that_turns_thinking_off():
    tokenizer = tokenizer_for("laguna_v3")
    pairs, counts = encode_rows([THINKING], tokenizer)
    assert not pairs and """set "enable_thinking" to true in the rows'""" in counts.skipped.describe()
    assert "Recall." in written({**THINKING, "chat_template_kwargs": {"enable_thinking": True}}, tokenizer)[1]


@pytest.mark.parametrize(
    ("values", "loss"),
    [(CALLS, "tool calls"), ({**chat("Hi"), "tools": TOOLS}, "their `tools`")],
)
def test_a_pair_with_no_cure_is_skipped_and_the_collator_refuses_it(values, loss):
    tokenizer = real_tokenizer(SMOL)
    pairs, counts = encode_rows([values, chat("Hi")], tokenizer)
    assert [pair.origin.number for pair in pairs] == [2]
    assert counts.skipped.describe().startswith(
        f'1 would be trained without {loss}, which the chat template "smollm2" leaves out'
    )
    with pytest.raises(PrefPadError, match=f"row 1: would be trained without {loss}"):
        PrefPadCollator(tokenizer)([chat("Hi"), values])


def test_the_collator_applies_a_cure_and_says_so():
    tokenizer = tokenizer_for("gemma3")
    with pytest.warns(PrefPadWarning, match="row 0, and any rows like it: written with <think> tags"):
        assert "Recall." in tokenizer.decode(PrefPadCollator(tokenizer)([THINKING])["input_ids"][0])


def test_a_run_stops_if_the_template_cannot_hold_most_pairs(tmp_path):
    def trainer(*rows):
        return build(tmp_path, with_={"train_dataset": str(write_rows(tmp_path / "a.jsonl", rows))})

    assert len(trainer(CALLS, chat("Hi")).train_dataset) == 1
    with pytest.raises(
        PrefPadError, match=r"cannot hold 2 of the 3 pairs .* line 2: would be trained without tool calls"
    ):
        trainer(chat("Hi"), CALLS, CALLS)


@pytest.mark.parametrize("endless", [True, False])
def test_a_stream_stops_too(endless, tokenizer):
    rows = [chat("Hi"), CALLS, CALLS]
    source = open_source(IterableDataset.from_generator(lambda: cycle(rows) if endless else iter(rows)))
    with pytest.raises(PrefPadError, match="The chat template cannot hold"):
        list(encode_source(source, Encoder(tokenizer, EncodeSettings()), RowCounts()))


def test_the_earlier_revision_keeps_its_ids_and_strict_refuses_them_also_when_stored(tmp_path):
    tokenizer = tokenizer_for("gemma3")
    assert written(THINKING, tokenizer, EARLIER)[1] == "Lima.<end_of_turn>\n"
    assert written(CLOSING, tokenizer_for("qwen3_8"), EARLIER)[1].count("</think>") == 2
    source = open_source(write_rows(tmp_path / "a.jsonl", [chat("Hi"), THINKING, CALLS]))
    refused = pytest.raises(PrefPadError, match=r"line 2: .* without a reply's reasoning, .*\"gemma3\".*`strict` off")
    with refused:
        prepare_cached(source, tokenizer, EARLIER, strict=True)
    assert prepare_into(tmp_path / "out", source, tokenizer, EARLIER).counts.kept == 3
    with refused:
        open_prepared(tmp_path / "out", tokenizer, EncodeSettings(), strict=True)


def test_reasoning_with_only_its_closing_tag_follows_the_prompts_opening_one():
    tokenizer = tokenizer_for("qwen3_8")
    assert written(CLOSING, tokenizer) == (served(CLOSING, tokenizer), "Three divides it.\n</think>\n\nNo.<|im_end|>\n")


def test_an_earlier_turns_closing_tag_is_read_as_its_reasoning_too():
    tokenizer = tokenizer_for("qwen3_8")
    tagged, field = (
        {**THINKING, "prompt": [user("Hi"), said, *ASK]}
        for said in (answer("Greet.\n</think>\n\nHello."), answer("Hello.", "Greet."))
    )
    assert written(tagged, tokenizer) == written(field, tokenizer)


def test_a_closing_tag_that_is_only_mentioned_stays_text_where_the_prompt_opens_none():
    tokenizer = tokenizer_for("gptoss")
    assert (
        "final<|message|>End it with </think>." in written(chat("How?", chosen="End it with </think>."), tokenizer)[1]
    )
    assert "analysis<|message|>Three divides it.<|end|>" in written(CLOSING, tokenizer)[1]
