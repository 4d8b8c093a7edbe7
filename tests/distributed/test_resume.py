"""On two ranks, a resumed run equals the unbroken one, and what it saves is its best step."""

import pytest
import transformers
from safetensors.torch import load_file

from tests.distributed.launch import finish, start
from tests.tiny import tiny_model
from tests.tiny_vision import MODELS, tiny_vlm
from tests.trainers.test_resume import BEST_STEP, assert_same

pytestmark = pytest.mark.slow

RENAMED = ("gemma3", "llava", "qwen3_vl_moe", "qwen3_moe", "mixtral", "gpt_neox", "gpt_oss", "gpt2")
MORE = [f"{family}:{tuning}:lost" for family in RENAMED for tuning in ("full", "lora")]
SHARDS = ["gemma3:full:shards", "mixtral:full:shards", "mixtral:lora:shards"]


def saved_weights(folder):
    if (adapter := folder / "adapter_model.safetensors").exists():
        return load_file(adapter)
    (architecture,) = transformers.AutoConfig.from_pretrained(folder).architectures
    return getattr(transformers, architecture).from_pretrained(folder).state_dict()


@pytest.mark.parametrize(
    ("config", "cases"),
    [
        ("fsdp", ["gemma3:full:lost"]),
        ("fsdp", MORE),
        ("fsdp", SHARDS),
        ("ddp", ["gpt_neox:full", "mixtral:lora"]),
        ("deepspeed_zero2", ["gpt_neox:full", "gpt_neox:lora"]),
        ("deepspeed_zero3", ["gpt_neox:full", "gpt_neox:lora"]),
    ],
)
@pytest.mark.sweep(6)
def test_a_resumed_run_equals_the_unbroken_one_and_saves_its_best_step(tmp_path, config, cases):
    for family in {case.split(":")[0] for case in cases}:
        model = tiny_vlm(family) if family in MODELS else tiny_model(family)
        model.save_pretrained(tmp_path / family)
    finish(start(config, ["tests/distributed/resuming.py", tmp_path, *cases], tmp_path / "reports"), seconds=900)
    for case in cases:
        output = tmp_path / case.replace(":", "-")
        if not case.endswith("full:shards"):  # its checkpoints hold only FSDP's own files
            assert_same(saved_weights(output), saved_weights(output / f"checkpoint-{BEST_STEP}"))
