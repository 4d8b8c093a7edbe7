import json
import os
import pickle
from pathlib import Path

import pytest
from datasets import Dataset, IterableDataset

from prefpad import PrefPadError, load_pairs
from tests.data.samples import CHAT, ROW, assistant, converted, read, write

TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"minimum": 0.3}}}]


def calling(arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return {**CHAT, "chosen": [{**assistant(""), "tool_calls": [call]}]}


TOOL_ROWS = [CHAT, calling({"a": 1}), calling({"a": "one", "b": None})]


@pytest.mark.parametrize("rows", [[ROW], [CHAT], TOOL_ROWS], ids=["plain", "chat", "tool calls"])
def test_rows_come_back_with_no_column_or_key_added(rows):
    dataset = load_pairs(write("a.jsonl", rows))
    assert isinstance(dataset, Dataset)
    assert list(dataset) == list(pickle.loads(pickle.dumps(dataset))) == read(dataset) == rows


def test_optional_columns_that_appear_late_are_kept():
    last = {**CHAT, "tools": TOOLS, "chat_template_kwargs": {"think": False}, "score_chosen": 2}
    dataset = load_pairs(write("a.jsonl", [CHAT] * 1100 + [last]))
    assert dataset[0] == {**CHAT, "tools": None, "chat_template_kwargs": {}, "score_chosen": None}
    assert dataset[-1] == {**last, "tools": json.dumps(TOOLS)}


def test_a_margin_that_some_rows_lack_is_refused():
    assert list(load_pairs(write("a.jsonl", [{**ROW, "margin": 1}]))["margin"]) == [1]
    with pytest.raises(PrefPadError, match='"margin" is missing from 1 of 2 pairs'):
        load_pairs(write("a.jsonl", [{**ROW, "margin": 1}, ROW]))
    assert load_pairs("a.jsonl", columns="margin=").to_list() == [ROW, ROW]


DECIMALS = {"x": 0.3, "at": [-122.419416, 0.7, 1e-7, 2.5e20, 0.1 + 0.2, 3.0, 3], "text": 'a "0.3" b'}


def test_decimals_come_back_exactly_from_datasets_and_from_parquet():
    rows = [calling(DECIMALS) | {"chat_template_kwargs": DECIMALS}]
    converted(write("a.jsonl", rows), "-o", "a.parquet")
    for dataset in load_pairs("a.jsonl"), Dataset.from_parquet("a.parquet"):
        assert json.dumps(dataset[0]) == json.dumps(rows[0])
    assert converted("a.parquet") == rows


def test_stock_trl_tokenizes_a_decimal_as_it_was_written():
    from trl import DPOConfig, DPOTrainer

    from tests.tiny import tiny_model, tiny_tokenizer

    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{{ m.get('tool_calls', '') }}{% endfor %}"
    pairs = load_pairs(write("a.jsonl", [calling({"x": 0.3}), calling({"x": 0.7})]))
    config = DPOConfig("run", bf16=False, use_cpu=True, report_to="none")
    trainer = DPOTrainer(tiny_model(), tiny_model(), config, train_dataset=pairs, processing_class=tokenizer)
    texts = [tokenizer.decode(row["chosen_ids"]) for row in trainer.train_dataset]
    assert "{'x': 0.3}" in texts[0] and "{'x': 0.7}" in texts[1]


def test_a_changed_file_is_never_stale_even_with_the_same_size_and_time():
    def shout(row):
        return {"prompt": row["prompt"].upper()}

    before = load_pairs(write("a.jsonl", [{**ROW, "prompt": "a"}]))
    assert before.map(shout)[0]["prompt"] == "A"
    times = os.stat("a.jsonl")
    os.utime(write("a.jsonl", [{**ROW, "prompt": "b"}]), ns=(times.st_atime_ns, times.st_mtime_ns))
    assert load_pairs("a.jsonl").map(shout)[0]["prompt"] == "B"
    assert before[0]["prompt"] == "a"


def test_equal_results_share_one_file_and_a_damaged_one_is_replaced():
    path = Path(load_pairs(write("a.jsonl", [ROW])).cache_files[0]["filename"])
    path.write_bytes(path.read_bytes().replace(b"blue", b"pink"))
    assert list(load_pairs(write("b.jsonl", [ROW]))) == [ROW]
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("streaming", [False, True])
def test_the_counts_are_said_once(streaming, caplog):
    dataset = load_pairs(write("a.jsonl", [CHAT, {**CHAT, "chosen": None}, calling({})]), streaming=streaming)
    assert list(dataset) == list(dataset) == [CHAT, calling({})]
    assert caplog.messages == [
        "a.jsonl: 2 pairs from 3 rows (prompt -> chosen / rejected); skipped 1 missing reply (a.jsonl, line 2)."
    ]


@pytest.mark.parametrize("streaming", [False, True])
def test_each_pair_keeps_the_columns_that_are_asked_for(streaming):
    row = {"prompt": "Q", "chosen": ["good"], "rejected": ["bad"] * 3, "subset": "Math", "meta": {"id": 7}, "other": 1}
    pairs = load_pairs(write("a.jsonl", [row, CHAT]), keep_columns=["subset", "meta.id"], streaming=streaming)
    assert list(pairs) == [{**CHAT, "subset": "Math", "meta.id": 7}] * 3 + [{**CHAT, "subset": None, "meta.id": None}]


def test_a_change_in_a_kept_column_alone_is_not_stale():
    for subset in ("a", "b"):
        pairs = load_pairs(write("a.jsonl", [{**ROW, "subset": subset}]), keep_columns="subset")
        assert pairs.map(lambda row: {"copy": row["subset"]})[0]["copy"] == subset


def test_a_kept_column_of_mixed_types_becomes_json_text(caplog):
    pairs = load_pairs(write("a.jsonl", [{**ROW, "id": 1}, {**ROW, "id": "x"}]), keep_columns="id")
    assert list(pairs["id"]) == ["1", '"x"']
    assert '"id" is kept as JSON text' in caplog.text


@pytest.mark.parametrize(
    ("keep", "complaint"), [("subest", '"subest", but the columns'), ("prompt", "of their own"), (True, "takes names")]
)
def test_a_column_that_cannot_be_kept_is_refused(keep, complaint):
    with pytest.raises(PrefPadError, match=complaint):
        load_pairs(write("a.jsonl", [{**ROW, "subset": "a"}]), keep_columns=keep)


def test_strict_makes_a_skip_an_error():
    with pytest.raises(PrefPadError, match="line 2: empty reply"):
        load_pairs(write("a.jsonl", [ROW, {**ROW, "chosen": ""}]), strict=True)


def test_a_mix_of_text_and_chat_is_refused_at_the_first_such_row():
    with pytest.raises(PrefPadError, match=r"line 3: this row is a conversation, but a\.jsonl, line 1 is plain text"):
        load_pairs(write("a.jsonl", [ROW, ROW, CHAT, CHAT]))


def test_an_endless_stream_stays_a_stream():
    def endless():
        while True:
            yield {"question": "Q", "chosen": "good", "rejected": "bad"}

    stream = load_pairs(IterableDataset.from_generator(endless))
    assert isinstance(stream, IterableDataset)
    assert list(stream.take(2)) == [CHAT, CHAT]


@pytest.fixture(scope="module")
def tokenizer():
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE({chr(code): code for code in range(128)}, []))
    backend.decoder = decoders.Fuse()
    template = (
        "{{ tools | tojson if tools }}{{ mood }}{% for m in messages %}<{{ m.role }}>{{ m.content }}"
        "{% if 'tool_calls' in m %}{{ m.tool_calls[0].function.arguments | tojson }}{% endif %}{% endfor %}"
        "{{ '<assistant>' if add_generation_prompt }}"
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="\x01", pad_token="\x00", chat_template=template)


@pytest.mark.slow
@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("kind", ["DPO", "Reward"])
def test_stock_trl_renders_tool_calls_as_they_were_written(kind, streaming, tokenizer):
    import transformers
    import trl

    rows = [*TOOL_ROWS, {**CHAT, "tools": TOOLS, "chat_template_kwargs": {"mood": "calm"}}]
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=128, num_labels=1, **sizes)
    if kind == "DPO":
        models = {name: transformers.LlamaForCausalLM(config) for name in ("model", "ref_model")}
    else:
        models = {"model": transformers.LlamaForSequenceClassification(config)}
    trainer = getattr(trl, f"{kind}Trainer")(
        **models,
        args=getattr(trl, f"{kind}Config")("out", use_cpu=True, bf16=False, max_steps=1, report_to=[]),
        train_dataset=load_pairs(write("a.jsonl", rows), streaming=streaming),
        processing_class=tokenizer,
    )
    assert [tokenizer.decode(row.get("prompt_ids", []) + row["chosen_ids"]) for row in trainer.train_dataset] == [
        "<user>Q<assistant>good",
        '<user>Q<assistant>{"a": 1}',
        '<user>Q<assistant>{"a": "one", "b": null}',
        f"{json.dumps(TOOLS)}calm<user>Q<assistant>good",
    ]
