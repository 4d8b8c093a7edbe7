"""recipes/rounds.py, on tiny models."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from prefpad import PrefPadError
from prefpad.cli import app
from prefpad.recipes import dpo
from tests.encode.samples import write_rows
from tests.loop.rows import candidates, read
from tests.tiny import logp_alone, tiny_model

SCRIPT = Path(__file__).resolve().parents[2] / "recipes/rounds.py"


def test_two_rounds_give_the_reward_and_the_kl_and_a_second_call_repeats_no_step(
    saved, tmp_path, tokenizer, monkeypatch
):
    steps, folder, start = [], tmp_path / "rounds", tiny_model()

    def in_this_process(command, **_):
        """Each step would spend far longer on its imports than on its work."""
        steps.append(words := command[3:])
        dpo.main(words[3:]) if words[0] == "launch" else app(words, standalone_mode=False)
        return subprocess.CompletedProcess(command, 0)

    def run(*flags):
        monkeypatch.setattr(sys, "argv", [*map(str, [SCRIPT, *given, *flags])])
        script = runpy.run_path(str(SCRIPT))["main"]
        script.__globals__["subprocess"] = type("Steps", (), {"run": in_this_process})
        script()

    data = write_rows(tmp_path / "prompts.jsonl", [{"prompt": row["prompt"]} for row in candidates(6)])
    given = ["--model", saved("start", start), "--reward", saved("reward", tiny_model(task="reward"))]
    given += ["--prompts", data, "--held-out", data, "--output", folder, "--pairs=--keep-cut"]
    given += [
        "--sample=--max-new-tokens 4",
        "--train=--use_peft --max_steps 2 --learning_rate 0.02 --validation_pairs 0",
    ]
    run()
    assert [words[0] for words in steps[-7:]] == ["sample", "rank", "launch", "merge", "sample", "rank", "compare"]
    assert str(folder / "round-1/model") in steps[-7] and str(folder / "round-1/scores.jsonl") in steps[-1]
    last, rows = AutoModelForCausalLM.from_pretrained(folder / "round-2/model"), read(folder / "round-2/scores.jsonl")
    ratios = []
    for row in rows:
        for reply, reason in zip(row["replies"], row["finish_reasons"], strict=True):
            talk = [{"role": "user", "content": row["prompt"].strip()}, {"role": "assistant", "content": reply.strip()}]
            prompt = tokenizer.apply_chat_template(talk[:1], add_generation_prompt=True, return_dict=False)
            ended = tokenizer.apply_chat_template(talk, return_dict=False)[len(prompt) :]
            ids = ended if reason == "stop" else tokenizer.encode(reply.strip())
            ratios.append(logp_alone(last, prompt, ids) - logp_alone(start, prompt, ids))
    found = json.loads((folder / "results.json").read_text())
    assert [found[at]["kl"]["value"] for at in (0, 2)] == pytest.approx(
        [0, torch.stack(ratios).mean().item()], abs=1e-3
    )
    assert found[2]["reward"]["value"] == pytest.approx(torch.tensor([row["scores"] for row in rows]).mean().item())
    assert (folder / "reward-kl.png").exists()
    run()
    assert len(steps) == 16
    with pytest.raises(PrefPadError, match="holds rounds with other settings: `sample`"):
        run("--sample=-n 2")
