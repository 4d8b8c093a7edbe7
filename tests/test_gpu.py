"""The CUDA path. These skip without a GPU."""

import pytest
import torch

from prefpad.modeling.check import SelfCheck, probe_pairs
from prefpad.modeling.scorer import Layout, Scorer
from tests.tiny import text_pairs, tiny_model
from tests.trainers.twins import assert_same_step, build, logged, lora, one_step

pytestmark = pytest.mark.gpu


def needs_flash_attention():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("variable-length attention needs an Ampere GPU or a later one")


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3_text", "gpt2"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_variable_length_attention_is_chosen_and_right(tokenizer, family, dtype):
    needs_flash_attention()
    scorer = Scorer(tiny_model(family).to("cuda", dtype), "dpo", 0)
    check = SelfCheck(scorer, probe_pairs(scorer.base, tokenizer, "dpo"), torch.device("cuda"))
    verdict = check.choose()
    assert (verdict.layout, verdict.notes) == (Layout.PACKED, [])
    assert scorer.kernels.varlen is not None
    assert check.measure(Layout.PACKED, scorer.kernels).ok


@pytest.mark.parametrize("task", ["dpo", "reward"])
@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-4), (True, 0.08)])
def test_a_step_equals_trls(tmp_path, task, bf16, tolerance):
    if bf16:
        needs_flash_attention()
    ours, theirs = (
        one_step(build(tmp_path, task, stock=stock, with_={"peft_config": lora(task)}, use_cpu=False, bf16=bf16))
        for stock in (False, True)
    )
    assert_same_step((*ours[:2], {}), (*theirs[:2], {}), tolerance)


def test_the_token_budget_is_fitted_to_gpu_memory(tmp_path):
    trainer = build(tmp_path, rows=text_pairs(12), use_cpu=False, max_batch_tokens="auto", max_steps=2)
    trainer.train()
    assert trainer._budget > 10_000
    assert len(logged(trainer)) == 2
