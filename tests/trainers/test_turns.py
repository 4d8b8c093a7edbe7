"""Each assistant turn is trained in the context that the served model sees. The oracle is each turn scored alone."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import trl
from datasets import Dataset
from peft import PromptTuningConfig
from transformers import DataCollatorForSeq2Seq
from trl.trainer.dpo_trainer import DataCollatorForPreference

from prefpad import PrefPadError
from tests.encode.samples import SMOL, real_tokenizer
from tests.tiny import logp_alone, text_pairs, tiny_model, tiny_tokenizer
from tests.trainers.test_groups import SeesEachBatch
from tests.trainers.test_subclasses import overriding
from tests.trainers.twins import (
    assert_same_gradients,
    assert_same_log,
    build,
    logged,
    lora,
    one_step,
    parts_of,
    passes_of,
)

# It keeps reasoning only in the last message, as Qwen3's does after the user's last words.
FORGETFUL = (
    "{% for m in messages %}<|{{ m.role }}|>{% if loop.last and m.reasoning_content %}({{ m.reasoning_content }})"
    "{% endif %}{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
TEMPLATES = sorted((Path(trl.__file__).parent / "chat_templates").glob("*.jinja"))


def conversation(*words):
    """A question and its answer for each of the words."""
    return [
        message
        for word in words
        for message in (
            {"role": "user", "content": f"why the {word}"},
            {"role": "assistant", "reasoning_content": f"a red {word}", "content": f"the {word} sat"},
        )
    ]


CHATS = [conversation("cat", "dog", "tree"), conversation("mat"), conversation("cat", "mat"), conversation("dog", "no")]
PAIRS = [
    {"prompt": better[:1], "chosen": better[1:], "rejected": worse[1:]}
    for better, worse in [(CHATS[0], CHATS[2]), (CHATS[3], conversation("dog", "blue", "yes"))]
]


def turns_alone(model, tokenizer, messages):
    """The log-prob of the assistant's turns, and their tokens."""
    total = tokens = 0
    for at in (
        at for at, message in enumerate(messages) if message["role"] == "assistant" and message.get("weight") != 0
    ):
        prompt = tokenizer.apply_chat_template(messages[:at], add_generation_prompt=True, return_dict=False)
        whole = tokenizer.apply_chat_template(messages[: at + 1], return_dict=False)
        total += logp_alone(model, prompt, whole[len(prompt) :])
        tokens += len(whole) - len(prompt)
    return total, tokens


def forgetful(folder, task, rows, family="llama", with_=None, **settings):
    given = {"processing_class": tiny_tokenizer(chat_template=FORGETFUL), **(with_ or {})}
    return build(folder, task, rows=rows, family=family, with_=given, **settings)


def assert_step(trainer, model, loss):
    loss.backward()
    found, gradients, _ = one_step(trainer)
    assert found == pytest.approx(loss.item(), rel=5e-5)
    assert_same_gradients(gradients, {name: p.grad for name, p in model.named_parameters() if p.grad is not None}, 1e-4)


WAYS = {
    "fast": {},
    "cut": {"max_batch_tokens": 60},
    "served": {"with_": {"callbacks": [SeesEachBatch()]}},
    "precomputed": {"precompute_ref_log_probs": True},
    "hybrid": {"family": "qwen3_5_text"},
}


@pytest.mark.parametrize("way", WAYS)
def test_a_replys_log_prob_is_the_sum_over_its_turns(tmp_path, way):
    family = WAYS[way].get("family", "llama")
    policy, reference, tokenizer = (
        tiny_model(family),
        tiny_model(family, seed=1),
        tiny_tokenizer(chat_template=FORGETFUL),
    )

    def log_ratio(messages):
        return turns_alone(policy, tokenizer, messages)[0] - turns_alone(reference, tokenizer, messages)[0].detach()

    leads = [log_ratio(row["prompt"] + row["chosen"]) - log_ratio(row["prompt"] + row["rejected"]) for row in PAIRS]
    assert_step(forgetful(tmp_path, "dpo", PAIRS, **WAYS[way]), policy, -F.logsigmoid(0.1 * torch.stack(leads)).mean())


def test_simpo_averages_over_the_tokens_of_all_turns(tmp_path):
    policy, tokenizer = tiny_model(), tiny_tokenizer(chat_template=FORGETFUL)
    sides = [
        [turns_alone(policy, tokenizer, row["prompt"] + row[side]) for side in ("chosen", "rejected")] for row in PAIRS
    ]
    leads = torch.stack([chosen[0] / chosen[1] - rejected[0] / rejected[1] for chosen, rejected in sides])
    trainer = forgetful(tmp_path, "dpo", PAIRS, with_={"ref_model": None}, loss_type=["simpo"], beta=2.0)
    assert_step(trainer, policy, -F.logsigmoid(2 * leads - 0.5).mean())


@pytest.mark.parametrize("way", ["fast", "cut", "served"])
def test_kto_scores_each_turn_and_its_kl_replies_too(tmp_path, way):
    chats = [CHATS[0], CHATS[3]]
    policy, reference, tokenizer = tiny_model(seed=1), tiny_model(), tiny_tokenizer(chat_template=FORGETFUL)

    def log_ratio(messages):
        return turns_alone(policy, tokenizer, messages)[0] - turns_alone(reference, tokenizer, messages)[0].detach()

    kl = (log_ratio(chats[0][:1] + chats[1][1:]) + log_ratio(chats[1][:1] + chats[0][1:])).detach() / 2
    kl, policy, reference = (kl, policy, reference) if kl > 0 else (-kl, reference, policy)
    loss = (torch.sigmoid(0.1 * (kl - log_ratio(chats[0]))) + torch.sigmoid(0.1 * (log_ratio(chats[1]) - kl))) / 2
    rows = [{"prompt": chat[:1], "completion": chat[1:], "label": chat is chats[0]} for chat in chats]
    settings = {**WAYS[way], "per_device_train_batch_size": 2}
    models = {"model": tiny_model(), "ref_model": tiny_model()}
    models["model"].load_state_dict(policy.state_dict())
    models["ref_model"].load_state_dict(reference.state_dict())
    assert_step(forgetful(tmp_path, "kto", rows, with_=models | settings.pop("with_", {}), **settings), policy, loss)


def test_compute_metrics_gets_the_logits_of_each_turn_in_its_own_context(tmp_path):
    seen = []
    given = {"eval_dataset": Dataset.from_list(PAIRS), "compute_metrics": lambda found: seen.append(found) or {}}
    forgetful(tmp_path, "dpo", PAIRS, with_=given).evaluate()
    tokenizer = tiny_tokenizer(chat_template=FORGETFUL)
    first, second = (tokenizer.apply_chat_template(CHATS[0][:end], return_dict=False) for end in (2, 4))
    place = slice(len(first), len(first) + len(second))
    assert seen[0].label_ids[0, place].tolist() == second
    alone = tiny_model()(torch.tensor([second])).logits[0]
    torch.testing.assert_close(torch.from_numpy(seen[0].predictions[0, place]), alone, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("way", "cause"),
    [
        ({"with_": {"data_collator": DataCollatorForPreference(0)}}, "a `data_collator` is given"),
        ({"subclass": overriding(compute_loss=lambda stock, self, *a, **k: stock(*a, **k))}, "Mine overrides"),
    ],
)
def test_code_that_reads_a_row_as_one_sequence_gets_one_rendering(tmp_path, notices, way, cause):
    """Like Qwen3's, this template gives the last turn an empty thought, so its history is not what was written."""
    tokenizer = tiny_tokenizer(chat_template=FORGETFUL.replace("and m.reasoning_content", "and m.role == 'assistant'"))
    chosen, rejected = ([{key: turn[key] for key in ("role", "content")} for turn in chat] for chat in CHATS[::2])
    given = {"processing_class": tokenizer, **way.get("with_", {})}
    rows = [{"prompt": chosen[:1], "chosen": chosen[1:], "rejected": rejected[1:]}]
    batch = next(iter(build(tmp_path, rows=rows, with_=given, subclass=way.get("subclass")).get_train_dataloader()))
    assert batch["input_ids"][0].tolist() == tokenizer.apply_chat_template(chosen, return_dict=False)
    assert notices().count(f"not turn by turn, as {cause}") == 1


@pytest.mark.parametrize(
    "way",
    [WAYS["fast"], WAYS["cut"], WAYS["served"], WAYS["hybrid"], {"share_prefixes": False}],
    ids=["fast", "cut", "served", "hybrid", "padded"],
)
def test_sft_is_the_mean_over_the_tokens_of_every_turn(tmp_path, way):
    chats = [*CHATS, [*CHATS[2][:1], {**CHATS[2][1], "weight": 0}, *CHATS[3][2:]]]
    policy, tokenizer = tiny_model(way.get("family", "llama")), tiny_tokenizer(chat_template=FORGETFUL)
    logps, tokens = zip(*(turns_alone(policy, tokenizer, chat) for chat in chats), strict=True)
    trainer = forgetful(tmp_path, "sft", [{"messages": chat} for chat in chats], **way)
    scored = trainer.score_rows(trainer.train_dataset)
    assert [row["tokens"] for row in scored] == [[count] for count in tokens]
    assert_step(trainer, policy, -sum(logps) / sum(tokens))
    assert getattr(trainer, "ref_model", None) is None


def sft_with(folder, template, chats):
    tokenizer = tiny_tokenizer(chat_template=template.read_text())
    given = {"processing_class": tokenizer, "model": tiny_model(max_position_embeddings=8192)}
    return build(folder, "sft", rows=[{"messages": chat} for chat in chats], with_=given, max_length=None)


@pytest.mark.skipif(
    not hasattr(trl.chat_template_utils, "get_chat_template_end_of_turn_token_id"), reason="this TRL tries no template"
)
def test_a_template_on_which_trl_fails_is_refused(tmp_path):
    """It reads only typed parts, which TRL gives only to a processor."""
    (template,) = (path for path in TEMPLATES if path.stem == "llava_next")
    with pytest.raises(PrefPadError, match="with its model's processor"):
        sft_with(tmp_path, template, CHATS)


@pytest.mark.parametrize(
    "template", [path for path in TEMPLATES if not path.stem.startswith("llava_next")], ids=lambda path: path.stem
)
@pytest.mark.sweep(12)
def test_sft_on_each_template_of_trls(tmp_path, template):
    """The encoder's tests compare these ids with the template's. Here each sample is scored alone."""
    policy = tiny_model(max_position_embeddings=8192)
    try:
        trainer = sft_with(tmp_path, template, CHATS[::2])
    except PrefPadError as error:  # the template serves a prompt that rules reasoning out
        assert "without a reply's reasoning" in str(error)
        plain = [[{"role": each["role"], "content": each["content"]} for each in chat] for chat in CHATS[::2]]
        trainer = sft_with(tmp_path, template, plain)
    batch = next(iter(trainer.get_train_dataloader()))
    losses = []
    for ids, mask, labels in zip(batch["input_ids"], batch["attention_mask"], batch["labels"], strict=True):
        losses.append(policy(ids[mask == 1][None], labels=labels[mask == 1][None], num_items_in_batch=1).loss)
    assert_step(trainer, policy, sum(losses) / (batch["labels"] != -100).sum())


def completions(count=11, seed=0):
    return [{"prompt": row["prompt"], "completion": row["chosen"]} for row in text_pairs(count, seed)]


def chats_of(rows):
    return [
        {
            "messages": [
                {"role": "user", "content": row["prompt"]},
                {"role": "assistant", "content": row["completion"]},
            ]
            * 2
        }
        for row in rows
    ]


MARKED = (
    "{% for m in messages %}<|{{ m.role }}|>{% if m.role == 'assistant' %}{% generation %}{{ m.content }}</s>"
    "{% endgeneration %}{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
LIKE_TRL = {
    "completions": {},
    "conversations": {"shape": chats_of, "assistant_only_loss": True},
    "text": {
        "shape": lambda rows: [{"body": row["prompt"] + row["completion"]} for row in rows],
        "dataset_text_field": "body",
    },
    "dft": {"loss_type": "dft"},
    "experts": {"family": "mixtral"},
    "formatted": {
        "shape": lambda rows: [{"q": row["prompt"]} for row in rows],
        "given": {"formatting_func": lambda row: row["q"] + " yes"},
    },
    "smoothed": {"label_smoothing_factor": 0.1},
    "whole": {"completion_only_loss": False},
    "blocks": {"packing": True, "max_length": 64},
    "collator": {"given": {"data_collator": DataCollatorForSeq2Seq(tiny_tokenizer())}},
    "prompt tuning": {"adapter": lambda: PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)},
    "subclass": {"subclass": overriding(compute_loss=lambda stock, self, *a, **k: 2 * stock(*a, **k))},
}


@pytest.mark.parametrize("case", LIKE_TRL)
def test_where_the_history_is_kept_sft_is_trls(tmp_path, case):
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "num_train_epochs": 1}
    settings |= {"optim": "sgd", "learning_rate": 0.02, "eval_strategy": "epoch", **LIKE_TRL[case]}
    shape, own, adapter = settings.pop("shape", list), settings.pop("given", {}), settings.pop("adapter", lora)
    trainers = []
    for stock in (True, False):
        given = {"processing_class": tiny_tokenizer(chat_template=MARKED), "peft_config": adapter(), **own}
        given["eval_dataset"] = Dataset.from_list(shape(completions(3, seed=1)))
        plain = {} if stock else {"as_chat": False}
        trainers.append(
            build(tmp_path, "sft", stock=stock, rows=shape(completions()), with_=given, **settings, **plain)
        )
        trainers[-1].train()
    theirs, ours = trainers
    assert_same_log(ours.state.log_history, theirs.state.log_history)
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict(), rtol=1e-4, atol=1e-5)
    assert parts_of(ours).engines.mismatch is None
    assert parts_of(ours).engines.uses_stock_trl == (case in ("whole", "blocks", "collator"))


def test_a_history_is_computed_once_for_all_its_turns(tmp_path):
    trainer = forgetful(tmp_path, "sft", [{"messages": CHATS[0]}], max_steps=1)
    passes = passes_of(trainer)
    trainer.train()
    turns = [trainer.processing_class.apply_chat_template(CHATS[0][:end], return_dict=False) for end in (2, 4, 6)]
    tree = {tuple(ids[:end]) for ids in turns for end in range(1, len(ids) + 1)}
    assert [(seen.rows, seen.width) for seen in passes] == [(1, len(tree))]
    assert logged(trainer, "examples")[0] == 1


@pytest.mark.parametrize("task", ["sft", "dpo"])
def test_a_history_that_is_longer_than_a_usual_pass_is_still_computed_once(tmp_path, task):
    system = [{"role": "system", "content": " cat" * 2100}]
    rows = [{**PAIRS[0], "prompt": system + PAIRS[0]["prompt"]}]
    trainer = forgetful(tmp_path, task, rows, max_length=None, max_steps=1)
    trainer.train()
    assert 2100 < logged(trainer, "tokens/computed")[0] < 2400


def test_held_out_trials_are_of_other_tasks_than_those_that_are_trained_on(tmp_path):
    rules = [{"role": "system", "content": "no"}]
    rows = [
        {"task_id": task, "messages": rules + conversation(word), "reward": float(word == "cat")}
        for task in range(5)
        for word in ("cat", "dog", "mat")
    ]
    trainer = forgetful(tmp_path, "dpo", rows, validation_pairs=2, self_check=False)
    held, kept = (set(data["task_id"]) for data in (trainer.eval_dataset, trainer.train_dataset))
    assert (len(held), len(kept)) == (1, 4)


def test_compute_metrics_gets_every_turn_of_sft(tmp_path):
    seen = []
    rows = [{"messages": chat} for chat in CHATS]
    given = {"eval_dataset": Dataset.from_list(rows), "compute_metrics": lambda found: seen.append(found) or {}}
    forgetful(tmp_path, "sft", rows, with_=given, per_device_eval_batch_size=3, self_check=False).evaluate()
    assert len(seen[0].predictions) == len(seen[0].label_ids) == sum(map(len, CHATS)) // 2


def test_sft_refuses_an_encoder_decoder(tmp_path):
    with pytest.raises(PrefPadError, match="SFT trains decoders"):
        build(tmp_path, "sft", family="t5", rows=completions())


@pytest.mark.extended
@pytest.mark.parametrize(
    ("task", "settings"), [("kto", {}), ("dpo", {}), ("dpo", {"group_loss": "pairs"}), ("sft", {})]
)
def test_an_agents_trials_train_with_no_option(tmp_path, shared_data, task, settings):
    tokenizer = real_tokenizer(SMOL)
    tokenizer.chat_template = next(path for path in TEMPLATES if path.stem == "qwen3").read_text()
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 32768, "initializer_range": 0.02}
    given = {"model": tiny_model(**sizes), "processing_class": tokenizer, "peft_config": lora()}
    given["train_dataset"] = str(shared_data / "tau-airline.jsonl.gz")
    trainer = build(
        tmp_path, task, with_=given, max_length=5000, max_steps=1, per_device_train_batch_size=2, **settings
    )
    trainer.train()
    assert logged(trainer, "grad_norm")[0] > 0
    assert logged(trainer, "tokens/computed")[0] < logged(trainer, "tokens/padded")[0] / 2
