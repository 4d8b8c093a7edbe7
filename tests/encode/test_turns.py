"""Each assistant turn is scored after the prompt that is served for it. The oracle is `apply_chat_template`."""

import gzip
import json

import numpy as np
import pytest
from trl import KTOConfig
from trl.data_utils import common_prefix_length

from prefpad import PrefPadCollator, PrefPadError
from prefpad.collate.pad import mismatched
from prefpad.data import open_source
from prefpad.data.counts import RowCounts
from prefpad.data.records import DataKind, Origin, Reading, TextExample
from prefpad.encode.encoder import Encoder
from prefpad.encode.prepared import open_prepared, prepare_cached, prepare_into
from prefpad.encode.settings import TURNS_REVISION, EncodeSettings
from prefpad.encode.source import encode_source
from prefpad.trainers.kto_rows import as_kto_rows
from tests.encode.agents import answer, encode_rows, result, row, tokenizer_for, user
from tests.encode.samples import TOOLS, write_rows
from tests.encode.test_every_template import NAMES, rendered, words
from tests.trainers.twins import QUIET

ASK = [user("Ask0")]
RULE = [{"role": "system", "content": "Rule0"}]
PLAIN = [answer("Say1"), user("Ask1"), answer("Say2"), user("Ask2"), answer("Say3")]
THINKING = [answer("Say1", "Think1"), user("Ask1"), answer("Say2", "Think2"), user("Ask2"), answer("Say3", "Think3")]
AGENT = [answer("", "Think1", "City1"), result("Result1"), answer("Say1", "Think2"), user("Ask1"), answer("Say2")]
SHORT = [answer("Say9")]


def encoded(values, tokenizer, **settings):
    (pair,), counts = encode_rows([values], Encoder(tokenizer, EncodeSettings(**{"max_length": None, **settings})))
    return pair, counts


def served(prompt, reply, tokenizer, render=None, **options):
    """For each assistant turn, the ids up to its end, and where it starts."""

    def ids(messages, waits):
        messages = [{key: value for key, value in each.items() if value is not None} for each in messages]
        if render:
            return tokenizer(render(messages, tokenizer), add_special_tokens=False).input_ids
        return tokenizer.apply_chat_template(messages, add_generation_prompt=waits, return_dict=False, **options)

    turns = [index for index, message in enumerate(reply) if message["role"] == "assistant"]
    found = [(ids(prompt + reply[:index], True), ids(prompt + reply[: index + 1], False)) for index in turns]
    thought = tokenizer.encode("<|channel>thought\n<channel|>", add_special_tokens=False)
    for context, whole in found:
        # Gemma 4 serves it, and most of its templates leave it out of a reply.
        if context[-len(thought) :] == thought and whole[: len(context)] != context:
            whole[: len(context) - len(thought)] = context
    return [(whole, common_prefix_length(context, whole)) for context, whole in found]


def predictions(samples):
    """Each scored token with all that precedes it, which is what decides the log-prob."""
    return [tuple(ids[: position + 1]) for ids, positions in samples for position in positions]


def expected(turns):
    return predictions((ids, range(start, len(ids))) for ids, start in turns)


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "qwen3_5_think", "gemma4_v10", "glm5", "mistral_v3", "qwen2_5"])
def test_a_plain_conversation_gets_the_ids_of_each_turn(name):
    assert_gets_the_ids_of_each_turn(name)


@pytest.mark.sweep(20)
@pytest.mark.parametrize("name", NAMES)
def test_so_it_does_on_every_template(name):
    assert_gets_the_ids_of_each_turn(name)


def assert_gets_the_ids_of_each_turn(name):
    tokenizer = tokenizer_for(name)
    pair, _ = encoded(row(ASK, PLAIN, SHORT), tokenizer)
    turns = served(ASK, PLAIN, tokenizer, rendered)
    if pair.rewinds[0] is None:  # an EOS that closes the document follows only the last turn
        whole = turns[-1][0]
        assert [*pair.prompt, *pair.replies[0]] == whole
        turns = [(ids if whole[: len(ids)] == ids else ids[:-1], start) for ids, start in turns]
    assert predictions(pair.samples(0)) == expected(turns)

    for reply in (THINKING, AGENT):
        pairs, counts = encode_rows(
            [row(ASK, reply, SHORT, tools=reply is AGENT)], Encoder(tokenizer, EncodeSettings(None))
        )
        if not pairs:
            assert "leaves out" in counts.skipped.describe() or "refuses it" in counts.skipped.describe()
            continue
        samples = pairs[0].samples(0)
        trained = [tokenizer.decode(ids[positions].tolist()) for ids, positions in samples]
        assert words(trained) == words([each for each in reply if each["role"] == "assistant"])


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "glm5", "nemotron_3_nano"])
@pytest.mark.parametrize("reply", [THINKING, AGENT], ids=["reasoning", "tools"])
def test_reasoning_is_scored_in_its_own_turn_and_left_out_of_later_ones(name, reply):
    tokenizer = tokenizer_for(name)
    reply = [*reply[:-1], answer("Say8", "Think8")]
    pair, counts = encoded(row(ASK, reply, [answer("Say9", "Think9")], tools=True), tokenizer)
    assert predictions(pair.samples(0)) == expected(served(ASK, reply, tokenizer, tools=TOOLS))
    assert "Think1" not in tokenizer.decode(pair.samples(0)[-1][0]) and "turn by turn" in counts.remarks.describe()


def test_only_a_model_that_generates_gets_the_empty_thought_of_its_prompt(tmp_path):
    tokenizer = tokenizer_for("gemma4_v10")
    source = open_source(write_rows(tmp_path / "a.jsonl", [row(ASK, PLAIN[:1], SHORT)]))
    for by_turn in (False, True):
        (stored,) = prepare_cached(source, tokenizer, EncodeSettings(by_turn=by_turn)).dataset
        assert tokenizer.decode(stored["prompt_ids"]).endswith("<|channel>thought\n<channel|>") == by_turn
        assert tokenizer.decode(stored["chosen_ids"]) == "Say1<turn|>\n"


def test_a_cure_does_not_put_reasoning_into_a_history_that_is_served_without_it():
    tokenizer = tokenizer_for("deepseek_r1_distill")
    pair, _ = encoded(row(ASK, THINKING, [answer("Say9", "Think9")]), tokenizer)
    thoughts = [{word for word in words(tokenizer.decode(ids)) if "Think" in word} for ids, _ in pair.samples(0)]
    assert thoughts == [{"Think1"}, {"Think2"}, {"Think3"}]


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "phi3", "smollm2", "gemma3"])
def test_where_the_template_keeps_its_history_nothing_changes(name):
    tokenizer = tokenizer_for(name)
    for reply in (PLAIN, THINKING, [*PLAIN, user("Bye")]):
        now, _ = encoded(row(ASK, reply, SHORT), tokenizer)
        before, _ = encoded(row(ASK, reply, SHORT), tokenizer, revision=TURNS_REVISION - 1)
        assert now.rewinds == (None, None)
        np.testing.assert_equal((now.prompt, now.replies, now.masks), (before.prompt, before.replies, before.masks))


def test_a_reward_model_an_earlier_run_and_the_collator_read_one_rendering():
    tokenizer = tokenizer_for("qwen3")
    values = row(ASK, PLAIN, SHORT)
    whole = served(ASK, PLAIN, tokenizer)[-1][0]
    for settings in ({"by_turn": False}, {"revision": TURNS_REVISION - 1}):
        pair, _ = encoded(values, tokenizer, **settings)
        assert [*pair.prompt, *pair.replies[0]] == whole
    batch = PrefPadCollator(tokenizer)([values])
    assert "sample_index" not in batch and batch["input_ids"][0].tolist() == whole


@pytest.mark.parametrize("name", ["qwen3_5_think", "llama3_1", "qwen2_5"])
@pytest.mark.parametrize("prompt", [RULE, []], ids=["system", "none"])
def test_trials_that_open_differently_need_no_prompt_that_the_template_would_render(name, prompt):
    tokenizer = tokenizer_for(name)
    replies = [user("Ask5"), answer("Say5", "Think5"), user("Bye")], [user("Ask6"), answer("Say6", "Think6")]
    replies = tuple([{"role": each["role"], "content": each["content"]} for each in reply] for reply in replies)
    example = TextExample(prompt, replies, Origin("f", 1), tools=TOOLS)
    by_turn, whole = (Encoder(tokenizer, EncodeSettings(None, by_turn=on)).encode_one(example) for on in (True, False))
    for index, reply in enumerate(replies):
        assert predictions(by_turn.fitted.samples(index)) == expected(served(prompt, reply, tokenizer, tools=TOOLS))
        ids = tokenizer.apply_chat_template(prompt + reply, tools=TOOLS, return_dict=False)
        assert whole.fitted.samples(index)[0][0].tolist() == ids


def long_talk(turns):
    rounds = ([user(f"Ask{number} the cat"), answer(f"Say{number}", f"Think{number} a dog")] for number in range(turns))
    return [message for messages in rounds for message in messages][1:]


def test_what_is_stored_grows_with_the_turns_and_not_with_their_histories():
    tokenizer = tokenizer_for("qwen3")
    few, many = (encoded(row(ASK, long_talk(turns), SHORT), tokenizer)[0] for turns in (5, 20))
    prefixes = {tuple(ids[: end + 1]) for side in (0, 1) for ids, _ in few.samples(side) for end in range(len(ids))}
    assert 0 <= few.size - len(prefixes) < 4  # the two replies open alike
    assert many.size < 4.5 * few.size and many.length == max(len(ids) for ids, _ in many.samples(0))


@pytest.mark.parametrize("name", ["qwen3_5_think", "qwen2_5"])
def test_an_overlong_conversation_loses_its_last_turns_and_keeps_its_prompt(name):
    tokenizer = tokenizer_for(name)
    values = row([user("why the cat " * 60)], long_talk(12), [answer("Say9", "Think9")])
    whole, _ = encoded(values, tokenizer)
    limit = len(whole.prompt) + 150
    cut, counts = encoded(values, tokenizer, max_length=limit)
    kept = predictions(cut.samples(0))
    assert len(cut.turn_ends(0)) > 1 and kept == predictions(whole.samples(0))[: len(kept)] and cut.length <= limit
    assert counts.cut.describe().startswith(f"1 in the last turns, to fit {limit} tokens")


def test_a_cut_prompt_keeps_the_turns_that_take_back_only_its_end():
    tokenizer = tokenizer_for("qwen3_5_think")
    values = row([user("why the cat " * 60)], long_talk(2), [answer("Say9", "Think9 " * 12)])
    cut, _ = encoded(values, tokenizer, max_length=200)
    first, second = (tokenizer.decode(ids) for ids, _ in cut.samples(0))
    assert second.startswith(first.partition("<think>")[0] + "Say0")


def split(batch, row, kind=""):
    """A row's samples, as a trainer reads them."""
    real = batch[f"{kind}attention_mask"][row] == 1
    ids, mask, numbers = (batch[kind + key][row][real] for key in ("input_ids", "completion_mask", "sample_index"))
    return [(ids[numbers == n].tolist(), mask[numbers == n].nonzero()[:, 0].tolist()) for n in numbers.unique()]


def test_stored_turns_reach_the_batch_end_to_end(tmp_path):
    tokenizer = tokenizer_for("qwen3")
    source = open_source(write_rows(tmp_path / "a.jsonl", [row(ASK, SHORT, THINKING), row(ASK, SHORT, PLAIN[:1])]))
    rows = prepare_cached(source, tokenizer, EncodeSettings()).dataset
    collate = PrefPadCollator(tokenizer, padding_side="left")
    for form in (None, "numpy"):
        batch = collate(list(rows.with_format(form)))
        for index, reply in enumerate((SHORT, SHORT, THINKING, PLAIN[:1])):
            assert predictions(split(batch, index)) == expected(served(ASK, reply, tokenizer))
    assert "position_ids" not in batch and "sample_index" not in collate([rows[1]])


def test_a_kl_row_has_the_other_replys_turns_after_its_own_prompt():
    tokenizer = tokenizer_for("qwen3_5_think")
    rows = [{"prompt": [user(text)], "completion": THINKING, "label": True} for text in ("why", "how the cat")]
    (own, other), _ = encode_rows(rows, Encoder(tokenizer, EncodeSettings()))
    assert predictions(mismatched(own, other, None).samples(0)) == expected(served([user("why")], THINKING, tokenizer))
    assert len(mismatched(own, other, own.length - 30).samples(0)) == 2


def test_a_folder_for_one_task_is_refused_by_the_other_only_if_turns_matter(tmp_path):
    source = open_source(write_rows(tmp_path / "a.jsonl", [row(ASK, PLAIN, SHORT)]))
    for name in ("qwen3", "qwen2_5"):
        prepare_into(tmp_path / name, source, tokenizer_for(name), EncodeSettings())
    assert (
        len(open_prepared(tmp_path / "qwen2_5", tokenizer_for("qwen2_5"), EncodeSettings(by_turn=False)).dataset) == 1
    )
    with pytest.raises(PrefPadError, match="`--task reward` encodes the turns"):
        open_prepared(tmp_path / "qwen3", tokenizer_for("qwen3"), EncodeSettings(by_turn=False))


@pytest.mark.extended
def test_qwen3_keeps_every_block_of_the_real_traces(shared_data):
    tokenizer = tokenizer_for("qwen3")
    path = shared_data / "reasoning-traces.jsonl.gz"
    source = open_source(path).read_as(Reading(DataKind.SUPERVISED))
    examples = encode_source(source, Encoder(tokenizer, EncodeSettings(None)), RowCounts(strict=True))
    kept = 0
    with gzip.open(path, "rt", encoding="utf-8") as lines:
        for line, example in zip(lines, examples, strict=True):
            trained = "".join(tokenizer.decode(ids[positions]) for ids, positions in example.fitted.samples(0))
            parts = (part for message in json.loads(line)["messages"] for part in message["content"])
            kept += sum(part["value"].strip() in trained for part in parts if part["type"] == "reasoning")
    assert kept == 112


@pytest.mark.parametrize("limit", [None, 110])
def test_kto_gives_each_row_its_neighbours_turns(tmp_path, limit):
    tokenizer = tokenizer_for("qwen3_5_think")
    replies = (THINKING, [answer("Say9", "Think9")])
    source = open_source(write_rows(tmp_path / "a.jsonl", [row(ASK, *replies)]))
    args = KTOConfig(str(tmp_path), per_device_train_batch_size=2, **QUIET)
    rows = as_kto_rows(prepare_cached(source, tokenizer, EncodeSettings(limit)).dataset, "eval", args, limit, print)
    batch = PrefPadCollator(tokenizer, max_length=None)(list(rows))
    for kind, order in (("", replies), ("KL_", replies[::-1])):
        for index, reply in enumerate(order):
            wanted = [ids for ids in expected(served(ASK, reply, tokenizer)) if len(ids) <= (limit or 999)]
            assert predictions(split(batch, index, kind)) == wanted[: len(predictions(split(batch, index, kind)))]
            assert limit or len(predictions(split(batch, index, kind))) == len(wanted)
    assert list(rows["length"]) == [max(len(ids) for ids, _ in split(batch, 0))] * 2


def test_the_cache_keeps_one_rendering_apart_from_turns(tmp_path):
    source = open_source(write_rows(tmp_path / "a.jsonl", [row(ASK, PLAIN, SHORT)]))
    found = [prepare_cached(source, tokenizer_for("qwen3"), EncodeSettings(by_turn=on)) for on in (False, True) * 2]
    assert [each.reused for each in found] == [False, False, True, True]
    assert ["chosen_rewinds" in each.dataset.column_names for each in found] == [False, True] * 2
