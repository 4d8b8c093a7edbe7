"""Rankings, votes and weights, against their formulas on each sequence scored alone."""

import math
import random
import re
from itertools import combinations, permutations

import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset
from transformers import TrainerCallback

from prefpad import PrefPadError
from tests.encode.samples import write_rows
from tests.tiny import WORDS, logp_alone, reward_alone, text_pairs, tiny_model, tiny_tokenizer
from tests.trainers.twins import (
    assert_same_gradients,
    assert_same_step,
    build,
    logged,
    lora,
    one_step,
    passes_of,
)

SCORES = [[3, 1, 2], [1, 1, 0, 2, 2], [0, 1], [4, 3, 2, 1]]
BETA = 0.3


def ranked_rows(scores=SCORES):
    draw = random.Random(0)

    def words(most):
        return "".join(" " + draw.choice(WORDS) for _ in range(draw.randint(2, most)))

    return [
        {"prompt": f"Q{n}:{words(12)}", "responses": [f" {WORDS[k]}{words(9)}" for k in range(len(own))], "scores": own}
        | {"w": 0.5 + n}
        for n, own in enumerate(scores)
    ]


ROWS = ranked_rows()


def ids_of(text, end=True):
    return tiny_tokenizer()(text).input_ids + [2] * end


def scores_alone(task, model, prompt, replies):
    """The s of the formulas, and the replies' log-probs and lengths."""
    start = ids_of(prompt, end=False)
    if task == "reward":
        return torch.stack([reward_alone(model, start + ids_of(reply)) for reply in replies]), None
    logps = torch.stack([logp_alone(model, start, ids_of(reply)) for reply in replies])
    reference = torch.stack([logp_alone(tiny_model(seed=1), start, ids_of(reply)) for reply in replies]).detach()
    return BETA * (logps - reference), logps / torch.tensor([len(ids_of(reply)) for reply in replies])


def ordered_pairs(scores):
    return [(a, b) for a, b in permutations(range(len(scores)), 2) if scores[a] > scores[b]]


def pairs_loss(s, means, row):
    return torch.stack([-F.logsigmoid(s[a] - s[b]) for a, b in ordered_pairs(row["scores"])]).mean()


def plackett_luce(s, means, row):
    worse = {k: [b for a, b in ordered_pairs(row["scores"]) if a == k] for k in range(len(s))}
    return torch.stack([s[[k, *others]].logsumexp(0) - s[k] for k, others in worse.items() if others]).mean()


def simpo(s, means, row):
    return torch.stack(
        [-F.logsigmoid(BETA * (means[a] - means[b]) - 0.5) for a, b in ordered_pairs(row["scores"])]
    ).mean()


def hinge(s, means, row):
    return torch.stack([F.relu(1 - s[a] + s[b]) for a, b in ordered_pairs(row["scores"])]).mean()


def soft_loss(lead, share):
    return -share * F.logsigmoid(lead) - (1 - share) * F.logsigmoid(-lead)


def with_ties(s, means, row):
    scores = row["scores"]
    shares = {
        (a, b): 0.5 + math.copysign(0.5, scores[a] - scores[b]) * (scores[a] != scores[b])
        for a, b in combinations(range(len(s)), 2)
    }
    return torch.stack([soft_loss(s[a] - s[b], share) for (a, b), share in shares.items()]).mean()


def weighted(formula):
    return lambda s, means, row: row["w"] * formula(s, means, row)


def expected(task, formula, rows=ROWS):
    model = tiny_model(task=task)
    losses = [formula(*scores_alone(task, model, row["prompt"], row["responses"]), row) for row in rows]
    (loss := torch.stack(losses).mean()).backward()
    return loss.item(), {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def ours(folder, task="dpo", rows=ROWS, **settings):
    own = {"beta": BETA} if task == "dpo" else {}
    if settings.get("loss_type") == ["simpo"]:
        settings["with_"] = {"ref_model": None}
    return build(folder, task, rows=rows, as_chat=False, **own | settings)


def assert_step(trainer, task, formula, rows=ROWS):
    loss, gradients, metrics = one_step(trainer)
    wanted, wanted_gradients = expected(task, formula, rows)
    assert loss == pytest.approx(wanted, rel=2e-5)
    assert_same_gradients(gradients, wanted_gradients, 5e-5)
    return metrics


class SeesEachBatch(TrainerCallback):
    def on_substep_end(self, *args, **kwargs):
        pass


@pytest.mark.parametrize(
    ("task", "settings", "formula"),
    [
        ("dpo", {"group_loss": "pairs"}, pairs_loss),
        ("dpo", {"group_loss": "plackett_luce"}, plackett_luce),
        ("reward", {"group_loss": "plackett_luce", "weight_column": "w"}, weighted(plackett_luce)),
        ("reward", {"group_loss": "pairs", "soft_labels": True}, with_ties),
        ("dpo", {"group_loss": "pairs", "loss_type": ["simpo"]}, simpo),
        ("dpo", {"group_loss": "pairs", "loss_type": ["hinge"], "precompute_ref_log_probs": True}, hinge),
        ("dpo", {"group_loss": "pairs", "soft_labels": True, "weight_column": "w"}, weighted(with_ties)),
        ("dpo", {"group_loss": "plackett_luce", "packing": False}, plackett_luce),
    ],
    ids=lambda value: "-".join(map(str, value.values())) if isinstance(value, dict) else None,
)
@pytest.mark.parametrize("way", ["whole", "cut", "served"])
@pytest.mark.sweep(2)
def test_loss_and_gradient_are_the_formulas(tmp_path, task, settings, formula, way):
    trainer = ours(tmp_path, task, **settings, max_batch_tokens=28 if way == "cut" else None)
    if way == "served":
        trainer.add_callback(SeesEachBatch())
    passes = passes_of(trainer)
    assert_step(trainer, task, formula)
    assert way != "cut" or max(seen.rows * seen.width for seen in passes) <= 2 * 28


def test_a_cut_group_gets_the_gradient_of_the_loss_that_dropout_gave(tmp_path):
    assert_gradient_of_one_dropout(tmp_path)


def assert_gradient_of_one_dropout(folder, **settings):
    """A step against the gradient changes that same loss by the gradient's square."""
    given = {"peft_config": lora(lora_dropout=0.3)}
    trainer = ours(
        folder, with_=given, group_loss="plackett_luce", max_batch_tokens=28, disable_dropout=False, **settings
    )
    batch = next(iter(trainer.get_train_dataloader()))

    def step():
        torch.manual_seed(0)
        trainer.model.zero_grad()
        return one_step(trainer, batch)[:2]

    step()  # the first also makes the plan
    loss, gradients = step()
    size = 2e-4 / sum(gradient.square().sum().item() for gradient in gradients.values())
    for name, weight in trainer.model.named_parameters():
        if name in gradients:
            weight.data -= size * gradients[name]
    assert loss - step()[0] == pytest.approx(2e-4, rel=0.03)


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        ("dpo", {"group_loss": "plackett_luce"}),
        ("reward", {"group_loss": "plackett_luce", "center_rewards_coefficient": 0.1}),
        ("dpo", {"group_loss": "pairs", "loss_type": ["ipo", "sft"], "ld_alpha": 0.5}),
        ("reward", {"group_loss": "pairs"}),
    ],
    ids=str,
)
def test_with_two_replies_it_is_trls(tmp_path, task, settings):
    rows = [{**row, "prompt": f"{n} {row['prompt']}", "margin": n / 4} for n, row in enumerate(text_pairs(6))]
    stock = {name: value for name, value in settings.items() if name != "group_loss"}
    loss, gradients, metrics = one_step(build(tmp_path, task, rows=rows, **settings))
    first = metrics.pop("rewards/best_first" if task == "dpo" else "best_first")
    assert_same_step((loss, gradients, metrics), one_step(build(tmp_path, task, stock=True, rows=rows, **stock)))
    assert first == metrics["rewards/accuracies" if task == "dpo" else "accuracy"]


@pytest.mark.parametrize("loss_type", ["orpo", "cpo"])
def test_with_two_replies_a_likelihood_term_is_that_of_pairs(tmp_path, loss_type):
    rows = [{**row, "prompt": f"{n} {row['prompt']}"} for n, row in enumerate(text_pairs(6))]
    settings = {"rows": rows, "loss_type": [loss_type], "with_": {"ref_model": None}}
    found, wanted = (one_step(build(tmp_path, group_loss=name, **settings)) for name in ("pairs", None))
    assert_same_step((*found[:2], {}), (*wanted[:2], {}))


@pytest.mark.parametrize("task", ["dpo", "reward"])
def test_votes_become_targets_and_a_column_weights(tmp_path, notices, task):
    votes = [(3, 1), (0, 2), (2, 2), (5, 0)]
    rows = [
        {"prompt": row["prompt"], "response_a": row["responses"][0], "response_b": row["responses"][1], "w": row["w"]}
        | {"votes_a": a, "votes_b": b}
        for row, (a, b) in zip(ROWS, votes, strict=True)
    ]
    trainer = ours(tmp_path, task, rows, soft_labels=True, weight_column="w")
    shares = {row["prompt"]: a / (a + b) for row, (a, b) in zip(ROWS, votes, strict=True)}
    assert_step(trainer, task, lambda s, means, row: row["w"] * soft_loss(s[0] - s[1], shares[row["prompt"]]))
    assert "does not use the column" not in notices()


def test_a_column_that_the_loss_does_not_use_is_named_once(tmp_path, notices):
    rows = [{**row, "weight": 2, "margin": 1} for row in text_pairs(6)]
    build(tmp_path, rows=rows, validation_pairs=1)
    assert re.findall('does not use the column "(.*?)"', notices()) == ["weight", "margin"]


@pytest.mark.parametrize("task", ["dpo", "reward"])
def test_evaluation_counts_each_pair_once_and_finds_the_best_reply(tmp_path, task):
    rows = ranked_rows([*SCORES, [1, 0, 0], [0, 2, 1, 1], [2, 0]])
    given = {"eval_dataset": Dataset.from_list(rows)}
    trainer = ours(tmp_path, task, with_=given, group_loss="pairs", per_device_eval_batch_size=3)
    found = trainer.evaluate() | trainer.state.log_history[-1]
    model = tiny_model(task=task)
    alone = [scores_alone(task, model, row["prompt"], row["responses"])[0].tolist() for row in rows]
    right = [s[a] > s[b] for s, row in zip(alone, rows, strict=True) for a, b in ordered_pairs(row["scores"])]
    first = [row["scores"][s.index(max(s))] == max(row["scores"]) for s, row in zip(alone, rows, strict=True)]
    names = (
        ("eval_rewards/accuracies", "eval_rewards/best_first")
        if task == "dpo"
        else ("eval_accuracy", "eval_best_first")
    )
    assert [found[name] for name in names] == pytest.approx([sum(right) / len(right), sum(first) / len(first)])
    assert 0 < sum(first) < len(first)
    assert found["eval_loss"] == pytest.approx(expected(task, pairs_loss, rows)[0], rel=1e-5)
    rewards = [sorted(row["reward"]) for row in trainer.score_rows(trainer.eval_dataset)]
    assert rewards == [pytest.approx(sorted(s), abs=1e-4) for s in alone]


def test_replies_that_tie_for_the_top_share_it(tmp_path):
    """Before training the model is its own reference, so all rewards are 0."""
    trainer = ours(tmp_path, with_={"ref_model": tiny_model()}, group_loss="pairs")
    assert one_step(trainer)[2]["rewards/best_first"] == pytest.approx((1 / 3 + 2 / 5 + 1 / 2 + 1 / 4) / 4)


def test_a_loss_fn_gets_the_columns_of_votes_that_stand_apart(tmp_path):
    """The later rows outvote the first, so the pairs no longer follow their rows' order."""
    votes = [("Q", " a", " b"), ("R", " a", " b"), ("Q", " b", " a"), ("Q", " b", " a")]
    rows = [{"prompt": q, "chosen": a, "rejected": b, "id": n} for n, (q, a, b) in enumerate(votes)]
    seen = set()

    def loss_fn(pairs):
        seen.update(row["id"] for row in pairs.rows)
        return pairs.rejected.logps - pairs.chosen.logps

    given = {"train_dataset": str(write_rows(tmp_path / "votes.jsonl", rows)), "loss_fn": loss_fn}
    one_step(build(tmp_path / "run", with_=given, soft_labels=True))
    assert seen == {1, 2}


def test_a_group_costs_its_tree_and_the_log_says_what_that_would_save(tmp_path, notices):
    ours(tmp_path)
    assert '`group_loss="pairs"` would compute each prompt and each reply once, and save about' in notices()
    trainer = ours(tmp_path, group_loss="pairs", max_steps=1)
    trainer.train()
    sequences = [ids_of(row["prompt"] + reply) for row in ROWS for reply in row["responses"]]
    tree = {tuple(ids[:end]) for ids in sequences for end in range(1, len(ids) + 1)}
    assert (logged(trainer, "tokens/computed")[0], logged(trainer, "groups")[0]) == (len(tree), len(ROWS))


def test_the_reference_of_groups_is_scored_once_and_cached(tmp_path, notices):
    reference = tiny_model(seed=1)
    trainer = ours(tmp_path, with_={"ref_model": reference}, group_loss="pairs", num_train_epochs=3)
    passes = passes_of(None, reference)
    trainer.train()
    assert len(passes) == 1
    for _ in range(2):
        trainer = ours(tmp_path, group_loss="plackett_luce", precompute_ref_log_probs=True)
    assert "Reference log-probs for the train data come from the cache" in notices()
    assert_step(trainer, "dpo", plackett_luce)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_run_of_groups_resumes(tmp_path, streamed):
    write_rows(path := tmp_path / "ranked.jsonl", ROWS)

    def run(folder, checkpoint=None):
        data = Dataset.from_list(ROWS).to_iterable_dataset() if streamed else str(path)
        steps = {"per_device_train_batch_size": 1, "max_steps": 4, "save_strategy": "steps", "save_steps": 2}
        trainer = ours(tmp_path / folder, with_={"train_dataset": data}, group_loss="pairs", **steps)
        trainer.train(checkpoint)
        return trainer.model.state_dict()

    whole = run("whole")
    torch.testing.assert_close(run("resumed", str(tmp_path / "whole/checkpoint-2")), whole)


@pytest.mark.parametrize("settings", [{}, {"group_loss": "pairs", "max_batch_tokens": 28}], ids=["pairs", "groups"])
def test_a_reward_model_takes_a_loss_fn(tmp_path, settings):
    def per_token(pairs):
        lead = pairs.chosen.rewards - pairs.rejected.rewards
        return pairs.numbers("w") * F.relu(1 - lead) / pairs.chosen.lengths, {"lead": lead}

    def formula(s, means, row):
        lengths = [len(ids_of(row["prompt"] + reply)) for reply in row["responses"]]
        return torch.stack(
            [row["w"] * F.relu(1 - s[a] + s[b]) / lengths[a] for a, b in ordered_pairs(row["scores"])]
        ).mean()

    rows = ROWS if settings else ranked_rows([[1, 0], [0, 1], [2, 1]])
    assert "lead" in assert_step(
        ours(tmp_path, "reward", rows, with_={"loss_fn": per_token}, **settings), "reward", formula, rows
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"group_loss": "listwise"}, "expected 'pairs' or 'plackett_luce'"),
        ({"group_loss": "pairs", "loss_type": ["aot"]}, "`group_loss` cannot be used, because the 'aot' loss sorts"),
        ({"group_loss": "plackett_luce", "loss_type": ["ipo"]}, "is a loss of its own"),
        ({"group_loss": "plackett_luce", "soft_labels": True}, "applies to pairs"),
        ({"group_loss": "pairs", "ld_alpha": 0.5, "precompute_ref_log_probs": True}, "cannot be precomputed"),
        ({"group_loss": "pairs", "with_": {"data_collator": list}}, "need prefpad's own reading and collator"),
        ({"group_loss": "pairs", "with_": {"compute_metrics": dict}}, "expects two rows"),
    ],
)
def test_what_cannot_go_with_groups_is_refused(tmp_path, settings, message):
    with pytest.raises(PrefPadError, match=re.escape(message)):
        ours(tmp_path, **settings)
