"""Sampling and judging against `transformers serve` and llama.cpp. The models are made to write a known text."""

import json
from contextlib import nullcontext

import pytest
from trl.chat_template_utils import add_response_schema

from tests.encode.agents import tokenizer_for
from tests.encode.samples import CALL, TOOLS, encode, turns, write_rows
from tests.loop.fakes import chain_model
from tests.loop.llama_cpp import llama_server
from tests.loop.rows import read
from tests.tiny import tiny_model, tiny_tokenizer
from tests.trainers.twins import build, lora

pytestmark = [pytest.mark.slow, pytest.mark.extended]


@pytest.fixture(params=["transformers", "llama.cpp"])
def serving(request):
    """Gives a context in which a folder is served, with the server's URL."""
    return (
        llama_server if request.param == "llama.cpp" else lambda folder: nullcontext(request.getfixturevalue("server"))
    )


def writing(saved, name, tokenizer, pieces, end):
    """A model that answers anything with these pieces, each of which is made one token."""
    tokenizer.add_tokens([piece for piece in pieces if piece not in tokenizer.get_vocab()])
    model = chain_model(tokenizer, tokenizer.convert_tokens_to_ids([*pieces, end]))
    tokenizer.eos_token = end
    model.config.eos_token_id = model.generation_config.eos_token_id = tokenizer.eos_token_id
    return saved(name, model, tokenizer)


def test_llama_cpp_serves_a_merged_model_as_it_runs_here(said, saved, tmp_path):
    model = tiny_model(tie_word_embeddings=False)
    tokenizer = tiny_tokenizer()
    words = [token for token in range(len(tokenizer)) if tokenizer.decode([token]).strip().isalpha()]
    model.lm_head.weight.data[sorted(set(range(model.config.vocab_size)) - set(words))] = 0  # llama.cpp wants UTF-8
    given = {"model": str(saved("base", model)), "peft_config": lora()}
    trainer = build(tmp_path / "run", with_=given, max_steps=2, learning_rate=0.05)
    trainer.train()
    trainer.save_model()
    said("merge", tmp_path / "run", "-o", tmp_path / "merged")
    data = write_rows(
        tmp_path / "a.jsonl", [{"prompt": turns(text)} for text in ("why", "how the cat sat", "yes", "no")]
    )
    command = ["sample", data, "--max-new-tokens", 4, "--temperature", 0, "-n", 2]
    for name in ("base", "run"):
        said(*command, "--model", tmp_path / name, "-o", tmp_path / f"{name}.jsonl")
    with llama_server(tmp_path / "merged") as url:
        said(*command, "--model", "merged", "--endpoint", url, "-o", tmp_path / "served.jsonl")
    assert read(tmp_path / "served.jsonl") == read(tmp_path / "run.jsonl") != read(tmp_path / "base.jsonl")


def test_reasoning_and_a_call_come_back_as_the_ids_that_were_written(said, serving, saved, tmp_path):
    tokenizer = tokenizer_for("qwen3")
    add_response_schema(tokenizer)  # `transformers serve` parses a reply by this
    thought = ["<think>", "\nAdd them.\n", "</think>", "\n\n"]
    call = ["<tool_call>", '\n{"name": "weather", "arguments": {"city": "Oslo"}}\n', "</tool_call>"]
    folder = writing(saved, "caller", tokenizer, thought + call, "<|im_end|>")
    data = write_rows(tmp_path / "a.jsonl", [{"prompt": turns("why"), "tools": TOOLS}])
    command = ["sample", data, "--model", folder, "--temperature", 0, "-n", 1, "--max-new-tokens", 12]
    said(*command, "-o", tmp_path / "local.jsonl")
    with serving(folder) as url:
        said(*command, "--endpoint", url, "-o", tmp_path / "served.jsonl")
    for name in ("local", "served"):
        (row,) = read(tmp_path / f"{name}.jsonl")
        ((reply,),) = row["replies"]
        assert (reply["reasoning_content"].strip(), reply["tool_calls"]) == ("Add them.", CALL["tool_calls"])
        more = {"replies": [[reply], "No."], "finish_reasons": [*row["finish_reasons"], "stop"], "scores": [1, 0]}
        said("rank", write_rows(tmp_path / "scored.jsonl", [row | more]), "-o", tmp_path / "pairs.jsonl")
        (pair,), _ = encode(tmp_path / "pairs.jsonl", tokenizer)
        assert pair.replies[0].tolist()[:8] == tokenizer.convert_tokens_to_ids([*thought, *call, "<|im_end|>"])


def test_a_served_judge_scores_and_chooses(prefpad, said, serving, saved, tmp_path):
    rows = [{"prompt": "why", "replies": ["yes", "no"]}]
    data = write_rows(tmp_path / "a.jsonl", rows)
    folder = writing(saved, "scorer", tiny_tokenizer(), ["Fine.", "Score:7"], "</s>")
    with serving(folder) as url:
        said("rank", data, "--judge", folder, "--endpoint", url, "--scores", tmp_path / "scores.jsonl")
    assert read(tmp_path / "scores.jsonl")[0]["scores"] == [7, 7]
    other = write_rows(tmp_path / "b.jsonl", [rows[0] | {"replies": ["maybe"]}])
    folder = writing(saved, "chooser", tiny_tokenizer(), ["Winner:A"], "</s>")
    with serving(folder) as url:
        found = json.loads(prefpad("compare", data, other, "--judge", folder, "--endpoint", url, "--json")[1])
    assert (found["win_rate"]["value"], found["judge"]["decided_by_order"]) == (0.5, 1)
