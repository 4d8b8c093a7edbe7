"""Groups, targets and weights, from a file to a batch. The oracle for the ids is the template on each reply alone."""

import numpy as np
import pytest
from datasets import Dataset

from prefpad import PrefPadCollator, PrefPadError
from prefpad.collate.images import IMAGES
from prefpad.data import open_source
from prefpad.data.counts import RowCounts
from prefpad.data.records import Comparison, DataKind, Origin, Reading, TextExample
from prefpad.encode.encoder import Encoder
from prefpad.encode.images import ImageEncoder
from prefpad.encode.prepared import open_prepared, prepare_cached, prepare_into
from prefpad.encode.settings import EncodeSettings
from prefpad.encode.store import load_reference, save_reference
from prefpad.encode.stream import EncodedStream
from prefpad.encode.table import any_ends_with, ids_fingerprint, with_reply_values
from tests.encode.samples import CALL, chat, turns, write_rows
from tests.tiny import tiny_model
from tests.tiny_vision import picture, tiny_processor

GROUPS = Reading(DataKind.GROUPS)
ROWS = [
    {"prompt": "why?", "responses": ["the cat", "a dog sat", "no"], "scores": [3, 2, 1]},
    {"prompt": "how?", "responses": ["red mat", "blue"], "scores": [5, 1]},
]


@pytest.fixture
def source(tmp_path):
    return open_source(write_rows(tmp_path / "a.jsonl", ROWS)).read_as(GROUPS)


def sequences(batch):
    return [ids[real == 1].tolist() for ids, real in zip(batch["input_ids"], batch["attention_mask"], strict=True)]


@pytest.mark.parametrize("task", ["dpo", "reward"])
@pytest.mark.parametrize("way", ["stored", "arrays", "streamed"])
def test_a_batch_has_a_row_for_each_reply_and_the_comparisons(source, tokenizer, way, task):
    rows = prepare_cached(source, tokenizer, EncodeSettings()).dataset.with_format("numpy" if way == "arrays" else None)
    if way == "streamed":
        rows = EncodedStream(source, Encoder(tokenizer, EncodeSettings()))
    rows = list(rows)
    batch = PrefPadCollator(tokenizer, task=task)(rows)
    talks = [turns(row["prompt"], reply) for row in ROWS for reply in row["responses"]]
    alone = [tokenizer.apply_chat_template(talk, return_dict=False) for talk in talks]
    assert sequences(batch) == alone and batch["reply_counts"].tolist() == [3, 2]
    assert tokenizer.decode(batch["input_ids"][4][batch["completion_mask"][4] == 1]) == "blue</s>"
    assert sorted(batch["comparisons"].tolist()) == [[0, 0, 1], [0, 0, 2], [0, 1, 2], [1, 0, 1]]
    assert [batch[key].tolist() for key in ("target", "weight", "margin")] == [[1] * 4, [1] * 4, [0] * 4]
    prompt = len(rows[0]["prompt_ids"])
    assert (rows[0]["length"], rows[0]["tokens"]) == (max(map(len, alone[:3])), sum(map(len, alone[:3])) - 2 * prompt)


def ranked(tokenizer, *replies, prompt=("why",), strict=False, **settings):
    said = tuple([reply] if isinstance(reply, dict) else turns(f"assistant:{reply}") for reply in replies)
    pairs = [(better, worse) for better in range(len(said)) for worse in range(better + 1, len(said))]
    comparisons = tuple(Comparison(better, worse, weight=10 * better + worse) for better, worse in pairs)
    example = TextExample(turns(*prompt), said, Origin("f", 1), comparisons=comparisons)
    counts = RowCounts(strict=strict)
    return next(Encoder(tokenizer, EncodeSettings(**settings)).encode([example], counts), None), counts


@pytest.mark.parametrize(
    ("second", "settings", "reason"),
    [
        (CALL, {}, "would be empty without tool calls"),
        ("the cat " * 20, {"max_length": 30, "overlong": "drop"}, "longer than 30 tokens"),
        ("yes the cat sat on a mat under a tree", {"max_length": 10}, "the replies differ only beyond 10 tokens"),
    ],
)
def test_a_reply_that_cannot_be_kept_leaves_with_its_comparisons(tokenizer, second, settings, reason):
    found, counts = ranked(tokenizer, "yes the cat sat on a mat under a dog", second, "no", **settings)
    assert [(*each[:2], each.weight) for each in found.fitted.comparisons] == [(0, 1, 2)]
    assert counts.kept == 1 and counts.skipped.counts.total() == 1
    assert "left out of a group" in counts.skipped.describe() and reason in counts.skipped.describe()
    assert [tokenizer.decode(each.replies[1]) for each in (found.whole, found.fitted)] == ["no</s>"] * 2
    assert found.example.replies[1] == turns("assistant:no") and len(found.example.replies) == 2


def test_a_group_with_no_comparison_left_is_skipped_once_and_strict_names_a_lost_reply(tokenizer):
    found, counts = ranked(tokenizer, "yes", CALL, CALL | {"content": " "})
    assert found is None and counts.skipped.counts.total() == 1 and "group" not in counts.skipped.describe()
    with pytest.raises(PrefPadError, match="line 1: left out of a group"):
        ranked(tokenizer, "yes", CALL, "no", strict=True)


def test_a_long_group_shares_one_shortened_prompt(tokenizer):
    prompt = ("the cat " * 20, "a dog", "how")
    found, counts = ranked(tokenizer, "yes", CALL, "no " * 30, "red", prompt=prompt, max_length=20)
    assert tokenizer.decode(found.fitted.prompt) == "<|user|>how</s><|assistant|>" and found.fitted.length == 20
    assert [tokenizer.decode(reply)[:3] for reply in found.fitted.replies] == ["yes", "no ", "red"]
    assert "1 in the prompt and reply" in counts.cut.describe()


def test_reference_log_probs_have_a_number_for_each_reply(source, tokenizer):
    rows = prepare_cached(source, tokenizer, EncodeSettings()).dataset
    save_reference("key", -np.arange(5, dtype=np.float32)[None], ("ref_logps",))
    scored = with_reply_values(rows, "ref_logps", load_reference("key")[0])
    assert list(scored["ref_logps"]) == [[0, -1, -2], [-3, -4]]
    assert PrefPadCollator(tokenizer)([scored[1], scored[0]])["ref_logps"].tolist() == [-3, -4, 0, -1, -2]
    with pytest.raises(PrefPadError, match='line 2: "ref_logps" must list a number for each'):
        PrefPadCollator(tokenizer)([scored[0], rows[1]])
    assert any_ends_with(rows, tokenizer.eos_token_id) and not any_ends_with(rows, rows[0]["reply_ids"][0])


def test_the_fingerprint_follows_the_comparisons_and_where_replies_end():
    row = {
        "prompt_ids": [1],
        "reply_ids": [5, 6, 7],
        "reply_lengths": [1, 2],
        "comparisons": [{"better": 0, "worse": 1}],
    }
    changes = ({}, {"reply_lengths": [2, 1]}, {"comparisons": [{"better": 1, "worse": 0}]})
    assert len({ids_fingerprint(Dataset.from_list([row | change])) for change in changes}) == 3
    for change in ({"reply_lengths": [1, 1]}, {"comparisons": [{"better": 0, "worse": 2}]}, {"comparisons": [3]}):
        with pytest.raises(PrefPadError, match=f'row 0: "{next(iter(change))}" must'):
            PrefPadCollator(pad_token_id=0)([row | change])


def test_targets_and_weights_reach_a_batch_of_pairs_only_when_they_are_asked_for(tmp_path, tokenizer):
    source = open_source(Dataset.from_list([chat("why", weight=2.5, votes_chosen=3, votes_rejected=1)]))
    asked = source.read_as(Reading(DataKind.PAIRS, soft_labels=True, weight_column="weight"))
    batch = PrefPadCollator(tokenizer)(list(prepare_cached(asked, tokenizer, EncodeSettings()).dataset))
    assert (batch["target"].tolist(), batch["weight"].tolist()) == ([0.75], [2.5])
    rows = list(EncodedStream(source, Encoder(tokenizer, EncodeSettings())))
    assert rows[0]["weight"] == 2.5 and "weight" not in PrefPadCollator(tokenizer)(rows)


def test_pairs_of_ids_become_groups_of_two(tokenizer):
    row = {"prompt_ids": [9], "chosen_ids": [10, 11], "rejected_ids": [12], "w": 3, "margin": 0.5}
    source = open_source(Dataset.from_list([row]))
    stream = EncodedStream(
        source.read_as(Reading(DataKind.GROUPS, weight_column="w")), Encoder(tokenizer, EncodeSettings())
    )
    batch = PrefPadCollator(tokenizer, task="dpo")(list(stream))
    assert sequences(batch) == [[9, 10, 11], [9, 12]] and (batch["weight"].item(), batch["margin"].item()) == (3, 0.5)
    for reading, words in (
        (Reading(soft_labels=True), "is missing"),
        (Reading(DataKind.SUPERVISED), "holds token ids"),
    ):
        with pytest.raises(PrefPadError, match=words):
            prepare_cached(source.read_as(reading), tokenizer, EncodeSettings())


def test_every_reply_of_a_group_sees_its_images():
    processor = tiny_processor()
    rows = Dataset.from_list([{**row, "image": picture(number)} for number, row in enumerate(ROWS)])
    prepared = prepare_cached(
        open_source(rows).read_as(GROUPS), processor.tokenizer, EncodeSettings(), processor=processor
    )
    collate = PrefPadCollator(processor)
    pixels = collate(list(prepared.dataset))["pixel_values"]
    own = [
        processor.image_processor(picture(number), return_tensors="pt")["pixel_values"][0] for number in (0, 0, 0, 1, 1)
    ]
    assert all(found.equal(wanted) for found, wanted in zip(pixels, own, strict=True))
    shared = collate.sharing_images(ImageEncoder(processor))(list(prepared.dataset))[IMAGES]
    assert len(shared.rows) == 5 and len({id(image) for (image,) in shared.rows}) == 2


def test_a_prepared_folder_is_only_for_a_run_that_reads_it_the_same_way(prefpad, source, tmp_path, tokenizer):
    tiny_model().config.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    command = ("prepare", source.files[0], "--model", tmp_path / "model", "-o", tmp_path / "out")
    assert not prefpad(*command, "--group-loss", "pairs", "--soft-labels")[0]
    reading = Reading(DataKind.GROUPS, soft_labels=True)
    prepared = open_prepared(tmp_path / "out", tokenizer, EncodeSettings(), reading=reading)
    assert "gave 2 groups" in prepared.counts.describe("") and len(prepared.dataset[0]["comparisons"]) == 3
    with pytest.raises(PrefPadError, match="read as groups with `soft_labels=True`, and is wanted as pairs"):
        open_prepared(tmp_path / "out", tokenizer, EncodeSettings(), reading=Reading(DataKind.PAIRS))
    with pytest.raises(PrefPadError, match="prepared otherwise"):
        prepare_into(tmp_path / "out", source, tokenizer, EncodeSettings())
