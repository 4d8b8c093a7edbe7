import copy
import pickle
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from trl import DPOConfig, DPOTrainer, RewardConfig, RewardTrainer

from prefpad import PrefPadCollator, PrefPadError
from prefpad.errors import PrefPadWarning
from tests.encode.samples import DISTILBERT, GPT2, chat, plain, real_tokenizer, turns
from tests.tiny import logp_alone, reward_alone, text_pairs, tiny_model, tiny_tokenizer

quiet = pytest.mark.filterwarnings("ignore::prefpad.errors.PrefPadWarning")


@pytest.fixture(autouse=True)
def unexpected_warnings_fail(request):
    if not request.node.get_closest_marker("filterwarnings"):
        warnings.simplefilter("error", PrefPadWarning)


def ids(prompt, chosen, rejected, **more):
    return {"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected, **more}


def lists(batch):
    return {key: value.tolist() for key, value in batch.items()}


def config(kind, folder, **options):
    fixed = {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
    return kind(str(folder), **{"max_steps": 2, "per_device_train_batch_size": 3, **fixed, **options})


VOCAB = len(tiny_tokenizer())
ROWS = [ids([11, 12], [13, 2], [14]), ids([15], [16], [17, 0, 18, 2])]
WHOLE = [{f"{side}_ids": row["prompt_ids"] + row[f"{side}_ids"] for side in ("chosen", "rejected")} for row in ROWS]
RIGHT = [[11, 12, 13, 2, 0], [15, 16, 0, 0, 0], [11, 12, 14, 0, 0], [15, 17, 0, 18, 2]]
RIGHT_MASK = [[1, 1, 1, 1, 0], [1, 1, 0, 0, 0], [1, 1, 1, 0, 0], [1, 1, 1, 1, 1]]
ON_THE_RIGHT = {"input_ids": RIGHT, "attention_mask": RIGHT_MASK}


@pytest.mark.parametrize("form", [list, tuple, np.array, np.uint16, torch.tensor, lambda x: torch.tensor([x]).int()])
def test_dpo_rows_of_any_container_are_padded_chosen_first(form):
    batch = PrefPadCollator(pad_token_id=0)([{key: form(value) for key, value in row.items()} for row in ROWS])
    scored = [[0, 0, 1, 1, 0], [0, 1, 0, 0, 0], [0, 0, 1, 0, 0], [0, 1, 1, 1, 1]]
    assert lists(batch) == {**ON_THE_RIGHT, "completion_mask": scored}
    assert {value.dtype for value in batch.values()} == {torch.int64}


def test_left_padding_comes_with_positions():
    assert lists(PrefPadCollator(pad_token_id=9, padding_side="left", pad_to_multiple_of=3)(ROWS[:1])) == {
        "input_ids": [[9, 9, 11, 12, 13, 2], [9, 9, 9, 11, 12, 14]],
        "attention_mask": [[0, 0, 1, 1, 1, 1], [0, 0, 0, 1, 1, 1]],
        "completion_mask": [[0, 0, 0, 0, 1, 1], [0, 0, 0, 0, 0, 1]],
        "position_ids": [[0, 0, 0, 1, 2, 3], [0, 0, 0, 0, 1, 2]],
    }


def test_reference_log_probs_and_margins_are_passed_on():
    collate = PrefPadCollator(pad_token_id=0)
    batch = collate([{**row, "ref_chosen_logps": torch.tensor(-1.5), "ref_rejected_logps": -2} for row in ROWS])
    assert batch["ref_chosen_logps"].tolist() == [-1.5, -1.5] and batch["ref_rejected_logps"].dtype == torch.float32
    rows = [{**row, "margin": margin} for row, margin in zip(WHOLE, (0, np.float64(0.5)), strict=True)]
    assert lists(collate(rows)) == {**ON_THE_RIGHT, "margin": [0.0, 0.5]}


@pytest.mark.parametrize("key", ["{}_ids", "input_ids_{}", "{}_input_ids"])
def test_whole_sequences_are_reward_rows_under_any_name(key):
    rows = [{key.format(side): row[f"{side}_ids"] for side in ("chosen", "rejected")} for row in WHOLE]
    assert lists(PrefPadCollator(pad_token_id=0)(rows)) == ON_THE_RIGHT


def test_rows_that_were_padded_before_are_stripped_by_mask():
    keys = ("input_ids_chosen", "attention_mask_chosen", "input_ids_rejected", "attention_mask_rejected")
    rows = [
        ([7, 7, 7, 11, 12, 13, 2], [0, 0, 0, 1, 1, 1, 1], [11, 12, 14, 7], torch.tensor([1, 1, 1, 0]).bool()),
        ([15, 16] + [0] * 2000, [1, 1] + [0] * 2000, [15, 17, 0, 18, 2], None),
    ]
    assert lists(PrefPadCollator(pad_token_id=0)([dict(zip(keys, row, strict=True)) for row in rows])) == ON_THE_RIGHT


def test_early_trl_rows_do_not_get_their_prompt_twice():
    row = {
        "prompt_input_ids": [5],
        "chosen_input_ids": [5, 6],
        "rejected_input_ids": [5, 7],
        "chosen_labels": [-100, 6],
    }
    assert PrefPadCollator(pad_token_id=0)([row])["input_ids"].tolist() == [[5, 6], [5, 7]]


def test_text_and_chat_rows_are_tokenized_and_only_the_assistant_is_scored(tokenizer):
    talk = {**chat("why"), "chosen": np.array(turns("assistant:a", "tool:b", "assistant:c"))}
    batch = PrefPadCollator(tokenizer)([plain("why"), talk, {"chosen": "the cat", "rejected": "the dog"}])
    scored = [
        tokenizer.decode(row[mask == 1]) for row, mask in zip(batch["input_ids"], batch["completion_mask"], strict=True)
    ]
    assert scored == [" yes</s>", "a</s>c</s>", " cat</s>", " no</s>", "no</s>", " dog</s>"]


def test_text_rows_are_for_a_reward_model_by_their_margin_or_by_task(tokenizer):
    assert list(PrefPadCollator(tokenizer)([plain("why", margin=1)])) == ["input_ids", "attention_mask", "margin"]
    assert list(PrefPadCollator(tokenizer, task="reward")([plain("why")])) == ["input_ids", "attention_mask"]


def test_empty_and_equal_replies_are_not_dropped(tokenizer):
    rows = [plain("why", " a", " a"), plain("why", ""), ids([5], [], [6])]
    assert len(PrefPadCollator(tokenizer)(rows)["input_ids"]) == 6


@quiet
def test_rows_and_tokenizer_are_left_unchanged():
    tokenizer = tiny_tokenizer(pad_token=None, padding_side="left")
    tokenizer("a b c", truncation=True, max_length=2)
    rows = [chat("a", "b", "c d e f"), plain(""), ids(np.arange(5, 25), torch.arange(5, 25), [6])]
    before = copy.deepcopy(rows), tokenizer.backend_tokenizer.to_str()
    for tensor in PrefPadCollator(tokenizer, max_length=8)(rows).values():
        tensor.zero_()
    assert (repr(rows), tokenizer.backend_tokenizer.to_str()) == (repr(before[0]), before[1])
    assert (tokenizer.pad_token, tokenizer.padding_side) == (None, "left")


def test_every_token_of_a_reply_with_no_prompt_is_scored():
    batch = PrefPadCollator(real_tokenizer(GPT2))([plain("", "Yes", "No")])
    assert batch["input_ids"].tolist() == [[50256, 5297, 50256], [50256, 2949, 50256]]
    assert batch["completion_mask"].tolist() == [[0, 1, 1], [0, 1, 1]]


def test_a_first_token_is_never_scored_from_the_padding_before_it():
    with pytest.warns(PrefPadWarning, match="first token is not scored"):
        batch = PrefPadCollator(pad_token_id=0, padding_side="left")([ids([], [5, 6, 7], [8, 9])])
    assert batch["completion_mask"].tolist() == [[0, 1, 1], [0, 0, 1]]


def test_a_long_pair_is_cut_as_a_unit_with_one_warning(tokenizer):
    collate, row = PrefPadCollator(tokenizer, max_length=6), ids([1, 10, 11, 12, 13], [20, 21, 22, 2], [30, 2])
    with pytest.warns(PrefPadWarning, match="row 1: 9 tokens were cut") as caught:
        batches = [collate([ROWS[0], row]) for _ in range(2)]
    assert len(caught) == 1
    assert batches[1]["input_ids"][1::2].tolist() == [[1, 12, 13, 20, 21, 22], [1, 12, 13, 30, 2, 0]]


@pytest.mark.parametrize(
    ("tokenizer_options", "options", "message"),
    [({"pad_token": None}, {}, "pad == EOS"), ({}, {"pad_token_id": 9}, "read on the padding")],
)
def test_a_batch_whose_rewards_would_be_read_at_another_token_is_refused(tokenizer_options, options, message):
    with pytest.raises(PrefPadError, match=message):
        PrefPadCollator(tiny_tokenizer(**tokenizer_options), **options)([WHOLE[0]])


def test_reward_rows_of_exactly_max_length_keep_their_eos(tokenizer):
    batch = PrefPadCollator(tokenizer, max_length=3)([{"chosen_ids": [10, 11, 2], "rejected_ids": [12, 13, 2]}])
    assert batch["input_ids"].tolist() == [[10, 11, 2], [12, 13, 2]]


@pytest.mark.parametrize(
    ("tokenizer_options", "options", "row", "message"),
    [
        ({}, {"max_length": 2}, ids([5], [6, 7], [6, 8]), "both sides equal"),
        ({}, {"max_length": 2}, {**ROWS[0], "ref_chosen_logps": 0, "ref_rejected_logps": 0}, "reference log-probs"),
        ({}, {}, {**ROWS[0], "margin": 1}, '"margin" is left out'),
        ({"chat_template": None}, {}, chat("why"), "for want of a chat template"),
    ],
)
def test_what_may_spoil_a_run_is_warned_of(tokenizer_options, options, row, message):
    with warnings.catch_warnings(record=True, action="always") as caught:
        PrefPadCollator(tiny_tokenizer(**tokenizer_options), **options)([row, row])
    assert sum(message in str(warning.message) for warning in caught) == 1


replies = st.lists(st.integers(0, 5), min_size=1, max_size=12)


@quiet
@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(
    st.lists(st.builds(ids, replies, replies, replies), min_size=1, max_size=4),
    st.fixed_dictionaries(
        {
            "pad_token_id": st.integers(0, 5),
            "padding_side": st.sampled_from(["left", "right"]),
            "pad_to_multiple_of": st.none() | st.integers(1, 9),
            "max_length": st.none() | st.integers(2, 24),
        }
    ),
)
def test_any_batch_holds_each_pair_whole_or_cut_alike_and_no_surplus_padding(rows, options):
    batch = lists(PrefPadCollator(**options)(rows))
    width, multiple = len(batch["input_ids"][0]), options["pad_to_multiple_of"] or 1
    assert width % multiple == 0 and width - max(map(sum, batch["attention_mask"])) < multiple
    for index, row in enumerate(rows):
        limit = options["max_length"] or 99
        room = max(limit // 2, limit - max(len(row["chosen_ids"]), len(row["rejected_ids"])))
        prompt = row["prompt_ids"][-room:]
        for at, side in ((index, "chosen_ids"), (index + len(rows), "rejected_ids")):
            reply = row[side][: limit - len(prompt)]
            expected = {
                "input_ids": (prompt + reply, options["pad_token_id"]),
                "attention_mask": ([1] * len(prompt + reply), 0),
                "completion_mask": ([0] * len(prompt) + [1] * len(reply), 0),
                "position_ids": (list(range(len(prompt + reply))), 0),
            }
            for key in batch:
                real, filler = expected[key]
                padding = [filler] * (width - len(real))
                assert batch[key][at] == (padding + real if options["padding_side"] == "left" else real + padding)


@torch.no_grad()
@pytest.mark.parametrize("family", ["gpt2", "gpt_neo", "opt", "llama"])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("pad_id", [0, 2, 17])
def test_log_probs_equal_those_of_each_sequence_alone(family, side, pad_id):
    model, batch = (
        tiny_model(family),
        PrefPadCollator(pad_token_id=pad_id, padding_side=side, pad_to_multiple_of=4)(ROWS),
    )
    scored = batch.pop("completion_mask")[:, 1:]
    logps = model(**batch).logits[:, :-1].log_softmax(-1).gather(2, batch["input_ids"][:, 1:, None])[..., 0]
    alone = [logp_alone(model, row["prompt_ids"], row[key]) for key in ("chosen_ids", "rejected_ids") for row in ROWS]
    torch.testing.assert_close((logps * scored).sum(1), torch.stack(alone))


@quiet
@torch.no_grad()
@pytest.mark.parametrize("family", ["gpt2", "gpt_neo", "llama", "roberta", "bert", "distilbert"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_rewards_equal_those_of_each_sequence_alone(family, side):
    tokenizer = tiny_tokenizer("<s> $A </s>", cls_token="<s>") if "bert" in family else tiny_tokenizer()
    model, rows = tiny_model(family, "reward"), text_pairs(3)
    batch = PrefPadCollator(tokenizer, padding_side=side, pad_to_multiple_of=8, task="reward")(rows)
    texts = [
        row["prompt"] + row[key] + "</s>" * ("bert" not in family) for key in ("chosen", "rejected") for row in rows
    ]
    alone = [reward_alone(model, tokenizer(text).input_ids) for text in texts]
    torch.testing.assert_close(model(**batch).logits[:, 0], torch.stack(alone))


def test_an_encoder_is_padded_on_the_right_and_that_is_said():
    with pytest.warns(PrefPadWarning, match="Padding on the right"):
        collate = PrefPadCollator(real_tokenizer(DISTILBERT), padding_side="left")
    assert lists(collate(WHOLE)) == ON_THE_RIGHT


@pytest.mark.parametrize(
    ("task", "side", "options"),
    [
        ("dpo", "right", {}),
        ("dpo", "left", {}),
        ("dpo", "left", {"precompute_ref_log_probs": True}),
        ("dpo", "right", {"remove_unused_columns": False}),
        ("reward", "right", {}),
        ("reward", "left", {"remove_unused_columns": False}),
    ],
)
def test_trls_trainers_learn_the_same_as_with_their_own_collators(task, side, options, tokenizer, tmp_path):
    def log(collator):
        model = tiny_model("gpt2", task, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
        data = Dataset.from_list([{**row, "margin": 0.5} if task == "reward" else row for row in text_pairs(6)])
        common = {"train_dataset": data, "processing_class": tokenizer, "data_collator": collator}
        args = config(DPOConfig if task == "dpo" else RewardConfig, tmp_path, logging_steps=1, **options)
        if task == "dpo":
            trainer = DPOTrainer(model, tiny_model("gpt2", seed=1), args, **common)
        else:
            trainer = RewardTrainer(model, args, **common)
        trainer.train()
        return [step[key] for step in trainer.state.log_history[:2] for key in ("loss", "grad_norm", "num_tokens")]

    assert log(PrefPadCollator(tokenizer, padding_side=side)) == pytest.approx(log(None), rel=1e-4)


@quiet
@pytest.mark.parametrize("kind", [DPOConfig, RewardConfig])
def test_from_config_applies_the_configs_length_and_multiple(kind, tokenizer, tmp_path):
    collate = PrefPadCollator.from_config(tokenizer, config(kind, tmp_path, max_length=30, pad_to_multiple_of=16))
    batch = collate([plain(" cat" * 100)])
    assert batch["attention_mask"].tolist() == [[1] * 30 + [0] * 2] * 2
    assert ("completion_mask" in batch) == (kind is DPOConfig)


@quiet
def test_from_config_keeps_within_the_models_positions_and_vocabulary(tokenizer, tmp_path):
    model, args = tiny_model("gpt2", n_positions=20, vocab_size=50), config(DPOConfig, tmp_path, pad_to_multiple_of=16)
    collate = PrefPadCollator.from_config(SimpleNamespace(tokenizer=tokenizer), args, model)
    assert collate([ids([10] * 100, [11], [12])])["input_ids"].shape == (2, 20)
    with pytest.raises(PrefPadError, match="vocabulary of 50"):
        collate([ids([50], [11], [12])])


def test_from_config_obeys_or_reports_every_setting_that_concerns_it(tokenizer):
    def collator(**args):
        return PrefPadCollator.from_config(tokenizer, SimpleNamespace(max_length=4, **args))

    assert collator(pad_token="<s>").pad_token_id == 1
    with pytest.raises(PrefPadError, match="which the tokenizer lacks"):
        collator(pad_token="[PAD]")
    with pytest.raises(PrefPadError, match="row 1: the pair has 5 tokens"):
        collator(overlong="error")(ROWS)
    with pytest.warns(PrefPadWarning, match="cannot drop rows|were cut") as caught:
        collator(overlong="drop")(ROWS)
    assert len(caught) == 2
    with pytest.warns(PrefPadWarning, match="`truncation_mode` is ignored"):
        collator(truncation_mode="keep_end")
    with pytest.raises(PrefPadError, match="expected a `DPOConfig`"):
        PrefPadCollator.from_config(tokenizer, {"max_length": 4})


def test_dataloader_workers_give_the_same_batches_and_a_pickled_copy_does(tokenizer):
    rows, collate = [*text_pairs(5), chat("why")], PrefPadCollator(tokenizer, padding_side="left")
    expected = [lists(collate(rows[start : start + 2])) for start in (0, 2, 4)]
    assert list(map(lists, DataLoader(rows, 2, collate_fn=collate, num_workers=2))) == expected
    assert lists(pickle.loads(pickle.dumps(collate))(rows[:2])) == expected[0]


def test_workers_do_not_repeat_a_warning_in_later_epochs():
    collate = PrefPadCollator(pad_token_id=0, max_length=4)

    def count_warnings(rows):
        with warnings.catch_warnings(record=True, action="always") as caught:
            collate(rows)
        return len(caught)

    loader = DataLoader(ROWS, collate_fn=count_warnings, num_workers=2)
    assert [*loader, *loader] == [0, 1, 0, 0]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "The batch is empty"),
        (ROWS[0], "The batch is a dict"),
        (iter(ROWS), "The batch is a list_iterator"),
        ([ROWS[0], None], "Row 1 of the batch is a NoneType"),
        ([ROWS[0], WHOLE[0]], "Row 0 of the batch is a DPO row, and row 1 a reward row"),
        ([{"prompt_ids": [5], "chosen_ids": [6]}], 'row 0: "rejected_ids" is missing'),
        ([{"text": "a"}], "row 0: .*text"),
        ([{}], "row 0: "),
        ([ROWS[0], ids([5], [-100], [6])], "Token id -100 in the batch, row 1 is negative"),
        ([ids([5], [6], [VOCAB])], f"Token id {VOCAB} in the batch, row 0 is outside .* of {VOCAB}"),
        ([ids([5], [2**40], [6])], "outside the model's vocabulary"),
        *(([ids([5], bad, [6])], "whole-number token ids") for bad in ([1.5], "ab", 7, [[1], [2]], [None], [True])),
        *(([ids([5], [huge], [6])], "whole-number token ids") for huge in (2**63, 2**70)),
        *(([{**WHOLE[0], "attention_mask_chosen": bad}], "a 0 or a 1 for each of the 4") for bad in ([1], [2] * 4)),
        ([{"chosen_ids": [], "rejected_ids": [6]}], "a sequence has no tokens"),
        *(([{**WHOLE[0], "margin": bad}], '"margin" is .* number') for bad in (np.nan, np.inf, 1e300, "x", [1, 2])),
        ([{**WHOLE[0], "margin": 1}, WHOLE[1]], 'row 1: "margin" is missing'),
        ([{**ROWS[0], "ref_chosen_logps": -1}], '"ref_rejected_logps" is missing'),
        ([plain("why", None)], "row 0: "),
        ([plain("why \ud83d")], "row 0: broken Unicode"),
        ([chat("why \ud83d")], "row 0: broken Unicode"),
    ],
)
def test_a_bad_batch_is_refused_with_its_row(rows, message, tokenizer):
    with pytest.raises(PrefPadError, match=message):
        PrefPadCollator(tokenizer)(rows)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pad_token_id": None}, "There is no pad id"),
        ({"pad_token_id": None, "tokenizer": tiny_tokenizer(pad_token=None, eos_token=None)}, "There is no pad id"),
        ({"pad_token_id": -1}, "`pad_token_id` is -1"),
        ({"pad_token_id": 9, "vocab_size": 9}, "outside the vocabulary of 9"),
        ({"tokenizer": "gpt2"}, "expected a tokenizer"),
        ({"padding_side": "both"}, "`padding_side`"),
        ({"pad_to_multiple_of": 0}, "`pad_to_multiple_of` is 0"),
        ({"max_length": 8, "max_prompt_length": 8}, "leaves no room"),
        ({"task": "kto"}, "`task`"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(PrefPadError, match=message):
        PrefPadCollator(**{"pad_token_id": 0, **options})


def test_text_needs_a_tokenizer():
    with pytest.raises(PrefPadError, match="give the collator a tokenizer"):
        PrefPadCollator(pad_token_id=0)([plain("why")])
