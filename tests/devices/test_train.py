"""`prefpad train` chooses a launch for the GPUs that NVML reports. accelerate's own parser reads the printed line."""

import os
import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest
import yaml
from accelerate.commands.launch import launch_command_parser
from transformers import LlamaConfig

from prefpad import __version__
from prefpad.recipes.run import RECIPES
from prefpad.recipes.shipped import CONFIGS, LAUNCHERS, NAMES, recipe_for
from tests.encode.samples import write_rows
from tests.tiny import text_pairs, tiny_tokenizer

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture
def cards(install_gpus, mocker):
    def install(name, mebibytes, count, **links):
        install_gpus([name] * count, **links)
        mocker.patch.object(pynvml, "nvmlDeviceGetMemoryInfo", return_value=SimpleNamespace(total=mebibytes << 20))

    return install


@pytest.fixture
def flags(tmp_path):
    """Four layers of Llama 3 8B, with no weights to load."""
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 4, "vocab_size": 128256}
    LlamaConfig(**sizes, num_key_value_heads=8).save_pretrained(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    data = write_rows(tmp_path / "my pairs.jsonl", text_pairs(10))
    return ["--model_name_or_path", str(tmp_path / "base"), "--dataset_name", str(data), "--loss_type", "simpo"]


def read_line(line):
    variables, _, rest = line.strip().partition("accelerate launch ")
    args = launch_command_parser().parse_args(shlex.split(rest))
    args.stored = yaml.safe_load(Path(args.config_file).read_text())
    args.variables = dict(word.split("=") for word in shlex.split(variables))
    return args


@pytest.fixture
def launch(prefpad):
    def run(*words):
        status, output, errors = prefpad("train", *words, "--dry-run")
        assert status == 0, errors
        return read_line(output)

    return run


def test_the_version(prefpad):
    assert prefpad("--version")[:2] == (0, f"prefpad {__version__}\n")


def test_each_top_level_file_ships_as_a_link_to_it():
    for shipped, folder in ((CONFIGS, "recipes"), (LAUNCHERS, "accelerate_configs")):
        assert {path.resolve() for path in shipped.iterdir()} == set((ROOT / folder).glob("*.yaml"))
    assert set(NAMES) == RECIPES.keys()


def test_with_no_gpu_a_shipped_recipe_runs_on_the_cpu(launch):
    args = launch("--config", "kto_qlora_8b", "--beta", "0.2")
    assert (args.stored["use_cpu"], args.module, args.training_script) == (True, True, "prefpad.recipes.kto")
    assert args.training_script_args == ["--config", str(ROOT / "recipes/kto_qlora_8b.yaml"), "--beta", "0.2"]
    assert launch("reward", "--config", "cpo").training_script == "prefpad.recipes.reward"


def test_a_file_with_no_comment_is_known_by_its_settings(tmp_path):
    for text, recipe in (("beta: 0.1", "dpo"), ("desirable_weight: 2", "kto"), ("learning_rate: 1", "dpo")):
        (tmp_path / "run.yaml").write_text(text)
        assert recipe_for(str(tmp_path / "run.yaml")) == recipe


@pytest.mark.parametrize(
    ("name", "mebibytes", "count", "kind"),
    [
        pytest.param("NVIDIA H100 80GB HBM3", 81559, 1, "NO", marks=pytest.mark.extended),
        pytest.param("NVIDIA H100 80GB HBM3", 81559, 2, "MULTI_GPU", marks=pytest.mark.extended),
        ("NVIDIA L4", 23034, 4, "FSDP"),
    ],
)
def test_the_plan_picks_the_strategy_and_prints_the_same_line(
    launch, prefpad, cards, flags, name, mebibytes, count, kind
):
    cards(name, mebibytes, 8, iommu="DMA")
    os.environ["CUDA_VISIBLE_DEVICES"] = visible = ",".join("7531"[:count])
    args = launch(*flags)
    assert (args.stored["distributed_type"], args.num_processes or 1, args.training_script_args) == (kind, count, flags)
    assert args.variables == {"CUDA_VISIBLE_DEVICES": visible} | ({"NCCL_P2P_LEVEL": "NVL"} if count > 1 else {})
    assert os.environ["CUDA_VISIBLE_DEVICES"] == visible
    planned = read_line(prefpad("plan", "--card", name, "--gpus", count, *flags)[1].splitlines()[-1])
    assert vars(planned) == vars(args) | {"variables": {}}


def test_a_run_that_cannot_fit_is_stopped_with_the_change_and_can_be_forced(launch, prefpad, cards, flags):
    cards("Tesla T4", 15360, 1)
    status, output, errors = prefpad("train", *flags)
    assert (status, output) == (1, "")
    assert re.search(r"does not fit 1 GPU of 16 GB.*add --use_peft.*--force", errors)
    forced = launch(*flags, "--force")
    assert (forced.stored["distributed_type"], forced.mixed_precision) == ("NO", "no")


def test_a_config_of_the_users_choice_gets_the_chosen_devices(launch, cards, flags, notices):
    cards("NVIDIA H100 80GB HBM3", 81559, 4)
    args = launch(*flags, "--accelerate-config", "deepspeed_zero3", "--devices", "3,0,1")
    assert (args.stored["distributed_type"], args.num_processes) == ("DEEPSPEED", 3)
    assert args.variables == {"CUDA_VISIBLE_DEVICES": "3,0,1"} and "not checked" in notices()
    assert launch(*flags, "--use_cpu").variables == {"CUDA_VISIBLE_DEVICES": ""}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["dop"], "There is no recipe dop"),
        (["--config", "simp"], "one of these names: cpo"),
        (["--accelerate-config", "fdsp"], "one of these names: cpu, ddp"),
        (["--sweep", "beta"], "Write it as --sweep beta=0.05,0.1"),
        (["--sweep", "beta=1,1"], "Give each once"),
        (["--sweep", "output_dir=a,b"], "cannot be swept"),
        (["--sweep", "beta=1,2", "--push_to_hub"], "upload the best run afterwards"),
    ],
)
def test_bad_input_is_explained(prefpad, words, message):
    status, _, errors = prefpad("train", *words, "--dry-run")
    assert (status, message in errors) == (1, True)
