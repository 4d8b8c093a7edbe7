"""accelerate's `gpu_ids` would overwrite the chosen devices. The oracle is a worker that the launcher starts."""

import os

import pytest
from accelerate.commands import launch

from prefpad import PrefPadError
from prefpad.devices.launch import keeping_devices

CUDA = "CUDA_VISIBLE_DEVICES"
CHOSEN = {CUDA: "6,4"}


@pytest.mark.parametrize(
    "command",
    [
        "accelerate launch --gpu_ids 0,1 train.py",
        "uv run accelerate launch --multi_gpu --num_processes 2 --gpu-ids=0,1 train.py",
        "bin/accelerate-launch --config_file open.yaml --gpu_ids 0,1 train.py",
        "python -m accelerate.commands.launch --gpu_ids 0,1 -m train",
    ],
)
def test_an_option_that_names_other_devices_is_refused(command):
    with pytest.raises(PrefPadError, match=f"--gpu_ids 0,1 conflicts with --devices, which chose {CUDA}='6,4'"):
        keeping_devices(command.split(), CHOSEN)


@pytest.mark.parametrize(
    "rest",
    ["train.py", "--gpu_ids 6,4 train.py", "--gpu_ids all train.py", "train.py --gpu_ids 0,1", "-m train --gpu_ids 0"],
)
def test_the_workers_get_the_chosen_devices_whatever_the_config_says(tmp_path, monkeypatch, mocker, rest):
    config = tmp_path / "pinned.yaml"
    config.write_text("compute_environment: LOCAL_MACHINE\ndistributed_type: 'NO'\nnum_processes: 1\ngpu_ids: '0'\n")
    mocker.patch.dict(os.environ, CHOSEN)
    mocker.patch("accelerate.utils.launch.get_torch_accelerator_backend", return_value=("cuda", None), create=True)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(f"import os; open('seen', 'w').write(os.environ['{CUDA}'])")

    def devices_of_a_worker(command):
        launch.launch_command(launch.launch_command_parser().parse_args(command[2:]))
        return (tmp_path / "seen").read_text()

    launcher = ["accelerate", "launch", "--config_file", str(config)]
    assert devices_of_a_worker([*launcher, "train.py"]) == "0"
    assert devices_of_a_worker(keeping_devices([*launcher, *rest.split()], CHOSEN)) == "6,4"


def test_another_command_is_left_as_it_is():
    command = ["python", "train.py", "launch", "--gpu_ids", "0,1"]
    assert keeping_devices(command, CHOSEN) == command
