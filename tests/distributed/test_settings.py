"""The shipped configs, and FSDP settings that are mended or refused before the model loads."""

import os
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from accelerate.commands.config.config_args import load_config_from_file
from accelerate.commands.launch import _validate_launch_command, launch_command_parser
from accelerate.utils import prepare_multi_gpu_env, prepare_simple_launcher_cmd_env
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from prefpad import PrefPadDPOConfig, PrefPadError, PrefPadRewardConfig
from prefpad.models import sharding
from prefpad.trainers import fsdp
from prefpad.trainers import setup as models
from prefpad.trainers.arguments import Recipe
from tests.distributed.launch import ROOT
from tests.tiny import tiny_model
from tests.trainers.twins import build, lora

CONFIGS = ["cpu", "single_gpu", "ddp", "fsdp", "fsdp_qlora", "fsdp_qlora_offload", "multi_node"]
CONFIGS += ["deepspeed_zero2", "deepspeed_zero3"]


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_opens_with_its_command_and_keeps_the_inherited_devices(name, monkeypatch):
    path = ROOT / f"accelerate_configs/{name}.yaml"
    assert path.read_text().startswith(f"# accelerate launch --config_file accelerate_configs/{name}.yaml ")
    config = load_config_from_file(str(path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "6,4")
    args = _validate_launch_command(launch_command_parser().parse_args(["--config_file", str(path), "recipes/dpo.py"]))[
        0
    ]
    environment = prepare_multi_gpu_env(args) if config.num_processes > 1 else prepare_simple_launcher_cmd_env(args)[1]
    assert environment["CUDA_VISIBLE_DEVICES"] == "6,4"
    assert environment.get("FSDP_VERSION") == ("2" if config.fsdp_config else None)


@pytest.mark.parametrize("name", ["dpo_qlora_8b", "dpo_qlora_70b", "reward_qlora_8b"])
def test_a_recipe_file_asks_for_nf4_with_double_quantization_and_lora_everywhere(name, tmp_path):
    config_class = PrefPadRewardConfig if name.startswith("reward") else PrefPadDPOConfig
    tiny_model().config.save_pretrained(tmp_path)
    flags = ["--config", str(ROOT / f"recipes/{name}.yaml"), "--model_name_or_path", str(tmp_path)]
    found = Recipe.parse(config_class, flags, defaults={}, without_model={}, without_data={}).model_arguments()
    quantization = found["quantization_config"]
    assert (quantization.bnb_4bit_quant_type, quantization.bnb_4bit_use_double_quant) == ("nf4", True)
    assert found["peft_config"].target_modules == "all-linear"


@pytest.fixture
def qlora(tmp_path, mocker):
    """Build a QLoRA trainer as a rank under an FSDP config would."""
    mocker.patch.dict(os.environ, ACCELERATE_USE_FSDP="true", FSDP_VERSION="2")
    tiny_model(hidden_size=64, head_dim=16).save_pretrained(tmp_path / "base")
    loads = mocker.spy(models, "load_model")

    def run(quantization=None, model=None, **settings):
        config = None if model else BitsAndBytesConfig(**{"load_in_4bit": True, **(quantization or {})})
        given = {"model": model or str(tmp_path / "base"), "quantization_config": config, "peft_config": lora()}
        return build(tmp_path, with_=given, **settings)

    run.loads = loads
    return run


@pytest.mark.parametrize(("bf16", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_quant_storage_follows_the_training_dtype(qlora, bf16, dtype, notices):
    stored = {p.dtype for p in qlora(bf16=bf16).model.parameters() if type(p).__name__ == "Params4bit"}
    assert stored == {dtype}
    assert "FSDP was asked for, but accelerate uses it only on several GPUs" in notices()


@pytest.mark.parametrize(
    ("quantization", "version", "message"),
    [
        ({"bnb_4bit_quant_storage": "float32"}, "2", "`bnb_4bit_quant_storage` is torch.float32, but training runs in"),
        ({"load_in_4bit": False, "load_in_8bit": True}, "2", "Use 4 bits"),
        ({}, "1", "FSDP1 loses a PEFT adapter"),
    ],
)
def test_what_would_fail_later_is_refused_before_the_model_loads(qlora, quantization, version, message):
    os.environ["FSDP_VERSION"] = version
    with pytest.raises(PrefPadError, match=message):
        qlora(quantization, bf16=True)
    assert not qlora.loads.called


def test_a_model_already_quantized_to_bytes_is_refused(qlora, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path / "base", quantization_config=BitsAndBytesConfig(load_in_4bit=True)
    )
    with pytest.raises(PrefPadError, match=r"stored as torch\.uint8, which FSDP cannot shard"):
        qlora(model=model)


def test_offload_is_refused_where_the_ranks_cannot_exchange_host_tensors(mocker):
    """As under `torchrun`, which lacks the variables that make accelerate add gloo to NCCL."""
    given = {"fsdp_version": 2, "cpu_offload": True, "auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}
    args = SimpleNamespace(fsdp_plugin_args=given, device=torch.device("cuda"), world_size=2)
    mend = partial(sharding.fix_fsdp_settings, args, peft=False, quantized=False, needs_whole_weights=False)
    mocker.patch("torch.distributed.is_initialized", return_value=True)
    mocker.patch("torch.distributed.get_backend_config", side_effect=["cuda:nccl,cpu:gloo", "cuda:nccl"])
    mend()
    with pytest.raises(PrefPadError, match="FSDP_OFFLOAD_PARAMS=true before `torchrun`"):
        mend()


@pytest.mark.parametrize(("launched", "runs"), [("bf16", "no"), ("fp16", "fp16")])
def test_without_fast_bf16_the_log_says_what_runs(tmp_path, mocker, notices, launched, runs):
    mocker.patch.dict(os.environ, ACCELERATE_MIXED_PRECISION=launched)
    mocker.patch("prefpad.trainers.config.has_fast_bf16", return_value=False)
    assert PrefPadDPOConfig(str(tmp_path)).mixed_precision == runs
    assert ("training runs in fp32" in notices()) == (runs == "no")


@pytest.mark.parametrize(
    ("options", "whole"),
    [
        ({}, False),
        ({"modules_to_save": ["lm_head"]}, False),
        ({"use_dora": True}, True),
        ({"init_lora_weights": "pissa"}, True),
    ],
)
def test_an_adapter_that_reads_the_weights_gets_a_whole_model(options, whole):
    assert (fsdp._why_whole(lora(**options)) is not None) == whole


def test_settings_that_clash_are_mended(qlora):
    os.environ.update(FSDP_ACTIVATION_CHECKPOINTING="true", FSDP_CPU_RAM_EFFICIENT_LOADING="true")
    assert not qlora().args.activation_checkpointing
    assert os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] == "False"
