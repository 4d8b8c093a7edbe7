"""accelerate's `gpu_ids` overwrites the visible devices, so a launch that has it draws a warning."""

import os

import pytest

from prefpad.devices.launch import warn_of_gpu_ids

CUDA = "CUDA_VISIBLE_DEVICES"


@pytest.fixture
def warnings_for(caplog, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pinned.yaml").write_text("gpu_ids: 0,1\n")
    (tmp_path / "pinned.json").write_text('{"gpu_ids": "0,1"}')
    (tmp_path / "open.yaml").write_text("gpu_ids: all\n")
    (tmp_path / "broken.yaml").write_text("gpu_ids: [\n")

    def check(command, **variables):
        caplog.clear()
        warn_of_gpu_ids(command.split(), {CUDA: "6,4"} | variables)
        return caplog.messages

    return check


@pytest.mark.parametrize(
    "command",
    [
        "accelerate launch --gpu_ids 0,1 train.py",
        "uv run accelerate launch --multi_gpu --num_processes 2 --gpu-ids=0,1 train.py",
        "bin/accelerate-launch --config_file open.yaml --gpu_ids 0,1 train.py",
        "python -m accelerate.commands.launch --gpu_ids 0,1 -m train",
        "accelerate launch --config_file pinned.yaml train.py",
        "accelerate launch --config-file=pinned.json train.py",
    ],
)
def test_gpu_ids_draws_one_warning_with_its_remedy(warnings_for, command):
    [warning] = warnings_for(command)
    assert f"is '0,1' and will overwrite {CUDA}='6,4'" in warning
    assert "--gpu_ids all" in warning


@pytest.mark.parametrize(
    "command",
    [
        "accelerate launch train.py",
        "accelerate launch --gpu_ids 6,4 train.py",
        "accelerate launch --config_file open.yaml train.py",
        "accelerate launch --config_file pinned.yaml --gpu_ids all train.py",
        "accelerate launch --multi_gpu train.py --gpu_ids 0,1",
        "accelerate launch -m train --config_file pinned.yaml",
        "python train.py launch --gpu_ids 0,1",
    ],
)
def test_a_launch_that_keeps_the_devices_draws_none(warnings_for, command):
    assert warnings_for(command) == []


@pytest.mark.parametrize(("variable", "folder"), [("HF_HOME", ""), ("HOME", ".cache/huggingface")])
def test_accelerates_default_config_is_read_unless_another_is_named(warnings_for, tmp_path, variable, folder):
    os.environ[variable] = str(tmp_path / "home")
    default = tmp_path / "home" / folder / "accelerate/default_config.yaml"
    default.parent.mkdir(parents=True)
    default.write_text("gpu_ids: '0'\n")
    [warning] = warnings_for("accelerate launch train.py")
    assert warning.startswith(f"gpu_ids in {default} is '0'")
    assert warnings_for("accelerate launch --config_file open.yaml train.py") == []


def test_an_unreadable_config_is_reported_as_unchecked(warnings_for):
    [warning] = warnings_for("accelerate launch --config_file broken.yaml train.py")
    assert "not checked for gpu_ids" in warning


def test_on_rocm_gpu_ids_is_reported_as_having_no_effect(warnings_for):
    [warning] = warnings_for("accelerate launch --gpu_ids 0 train.py", HIP_VISIBLE_DEVICES="6,4")
    assert "no effect" in warning
