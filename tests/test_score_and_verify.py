import copy
import json

import pytest
import torch
from peft import get_peft_model

from prefpad.engine.memory import free as memory
from prefpad.engine.scorer import Scorer
from tests.encode.samples import write_rows
from tests.tiny import logp_alone, reward_alone, text_pairs, tiny_model, tiny_tokenizer
from tests.trainers.twins import build, lora

ROWS = text_pairs(7)
SIDES = ("chosen", "rejected")


@pytest.fixture
def data(tmp_path):
    """Line 3 is a pair that is skipped."""
    rows = [*ROWS[:2], {"prompt": "Q", "chosen": " a", "rejected": " a"}, *ROWS[2:]]
    return write_rows(tmp_path / "pairs.jsonl", rows)


def records(text):
    return [json.loads(line) for line in text.splitlines()]


def column(found, name):
    return [record[f"{side}_{name}"] for record in found for side in SIDES]


def alone(score, model, anew=False):
    """With `anew`, each sequence gets a copy of the model that has never been called."""
    ids = lambda text: tiny_tokenizer()(text)["input_ids"]  # noqa: E731
    pieces = [(ids(row["prompt"]), ids(row[side] + "</s>")) for row in ROWS for side in SIDES]
    models = [copy.deepcopy(model) if anew else model for _ in pieces]
    values = [
        score(m, p, r) if score is logp_alone else score(m, p + r) for m, (p, r) in zip(models, pieces, strict=True)
    ]
    return pytest.approx([value.item() for value in values], rel=1e-5, abs=1e-5)


@pytest.mark.parametrize("family", ["llama", "gpt_neo"])
@pytest.mark.parametrize("budget", ["8192", "40", "auto"])
def test_log_probs_come_in_input_order_with_their_lines(prefpad, saved, data, notices, family, budget):
    model = saved("policy", tiny_model(family))
    status, out, err = prefpad("score", data, "--model", model, "--batch-size", 3, "--max-batch-tokens", budget)
    found = records(out)
    assert (status, [record["line"] for record in found]) == (0, [1, 2, 4, 5, 6, 7, 8])
    assert column(found, "logp") == alone(logp_alone, tiny_model(family))
    assert f"7 pairs: accuracy {sum(record['correct'] for record in found) / 7:.1%}" in err
    assert "1 identical replies" in notices()
    assert ("Batches are padded" in notices()) == (family == "gpt_neo")


def test_implicit_rewards_against_a_reference_go_to_a_file(prefpad, saved, data, tmp_path):
    models = ["--model", saved("policy", tiny_model()), "--reference", saved("reference", tiny_model(seed=1))]
    status, out, _ = prefpad("score", data, *models, "--beta", 0.5, "-o", tmp_path / "scores.jsonl")
    found = records((tmp_path / "scores.jsonl").read_text())
    assert column(found, "ref_logp") == alone(logp_alone, tiny_model(seed=1))
    rewards = [0.5 * (own - ref) for own, ref in zip(column(found, "logp"), column(found, "ref_logp"), strict=True)]
    assert column(found, "reward") == pytest.approx(rewards)
    assert status == 0
    assert f"mean margin {(sum(rewards[::2]) - sum(rewards[1::2])) / 7:.4g}" in out


def test_an_adapter_is_scored_against_its_base(prefpad, saved, data, tmp_path):
    base = saved("base", tiny_model())
    adapted = get_peft_model(type(tiny_model()).from_pretrained(base), lora())
    adapted.save_pretrained(tmp_path / "adapter")
    for models in (["--model", base, "--adapter", tmp_path / "adapter"], ["--model", tmp_path / "adapter"]):
        found = records(prefpad("score", data, *models)[1])
        assert column(found, "logp") == alone(logp_alone, adapted)
        assert column(found, "ref_logp") == alone(logp_alone, tiny_model())


@pytest.mark.parametrize("adapted", [False, True])
def test_a_trained_reward_model_gives_its_rewards(prefpad, saved, data, tmp_path, adapted):
    base = saved("base", tiny_model(pad_token_id=2), tiny_tokenizer(pad_token="</s>"))
    given = {"model": str(base), "processing_class": None, "peft_config": lora("reward") if adapted else None}
    trainer = build(tmp_path / "out", "reward", with_=given, max_steps=1)
    trainer.train()
    trainer.save_model()
    found = records(prefpad("score", data, "--model", tmp_path / "out")[1])
    assert column(found, "reward") == alone(reward_alone, trainer.model.eval())


@pytest.mark.parametrize("family", ["llama", "gpt_neo"])
@pytest.mark.parametrize(("configured", "pad"), [(None, None), (None, "</s>"), (None, "<pad>"), (2, "</s>")])
def test_a_reward_model_from_elsewhere_is_read_where_transformers_reads_it(
    prefpad, saved, data, family, configured, pad
):
    model = tiny_model(family, "reward", pad_token_id=configured)
    found = records(prefpad("score", data, "--model", saved("reward", model, tiny_tokenizer(pad_token=pad)))[1])
    assert column(found, "reward") == alone(reward_alone, model)


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_a_row_past_the_threshold_of_rope_does_not_rescale_the_others(prefpad, saved, data, kind):
    rope = {"rope_type": kind, "factor": 2.0, "rope_theta": 1e4}
    if kind == "longrope":
        rope |= {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4, "original_max_position_embeddings": 20}
    model = tiny_model(rope_parameters=rope, max_position_embeddings=20 if kind == "dynamic" else 40)
    found = records(prefpad("score", data, "--model", saved("policy", model))[1])
    lengths = [record["prompt_length"] + record["chosen_length"] for record in found]
    assert min(lengths) < 20 < max(lengths)
    assert column(found, "logp") == alone(logp_alone, model, anew=True)


def test_scoring_splits_a_batch_that_runs_out_of_memory(prefpad, saved, data, mocker, notices):
    def limited(self, work, run=Scorer.run, **options):  # stands in for a small GPU
        if sum(group.noun == "pair" for group in work.groups) > 3:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return run(self, work, **options)

    mocker.patch.object(Scorer, "run", limited)
    found = records(prefpad("score", data, "--model", saved("policy", tiny_model()))[1])
    assert column(found, "logp") == alone(logp_alone, tiny_model())
    assert "Out of memory" in notices()
    assert not memory.is_out_of_memory(RuntimeError("shapes differ"))


def test_what_cannot_be_scored_is_explained(prefpad, saved, data):
    policy, other = saved("policy", tiny_model()), tiny_tokenizer()
    other.add_tokens(["new"])
    cases = {
        "is also the input": ["--model", policy, "-o", data],
        "has no reference": ["--model", saved("reward", tiny_model(task="reward")), "--reference", policy],
        "has another vocabulary": ["--model", policy, "--reference", saved("other", tiny_model(), other)],
        "outside the model's vocabulary of 270": ["--model", saved("small", tiny_model(vocab_size=270))],
        "The device 'gpu' cannot be used": ["--model", policy, "--device", "gpu"],
    }
    for message, flags in cases.items():
        status, out, err = prefpad("score", data, *flags)
        assert (status, out) == (1, "")
        assert message in err


def verdicts(out):
    return {line.split()[0]: line.split()[-1] for line in out.splitlines()[2:5]}


@pytest.mark.parametrize("with_data", [False, True])
def test_verify_shows_each_layout_and_the_one_that_training_uses(prefpad, saved, data, with_data):
    status, out, _ = prefpad("verify", "--model", saved("model", tiny_model("gpt2")), *([data] if with_data else []))
    assert (status, verdicts(out)) == (0, {"right": "ok", "left": "ok", "packed": "ok"})
    assert "Training will be packed" in out


def test_verify_passes_when_only_an_unused_layout_is_wrong(prefpad, saved):
    status, out, _ = prefpad("verify", "--model", saved("model", tiny_model("roberta", "reward")))
    assert (status, verdicts(out)["right"], verdicts(out)["left"]) == (0, "ok", "WRONG")
    assert "Training will be padded on the right: it is an encoder" in out


def test_verify_fails_when_the_layout_of_training_is_wrong(prefpad, saved):
    status, out, err = prefpad("verify", "--model", saved("model", tiny_model("fnet", "reward")))
    assert (status, verdicts(out)["right"]) == (1, "WRONG")
    assert "depends on its batch" in err
