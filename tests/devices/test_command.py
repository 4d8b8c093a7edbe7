"""`prefpad env`. Whatever involves streams, signals or exit statuses runs in a real process."""

import json
import os
import shutil
import signal
import subprocess
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from prefpad import PrefPadError
from prefpad.cli import app
from tests.devices.conftest import PREFPAD_ENV

CUDA = "CUDA_VISIBLE_DEVICES"


@pytest.fixture(autouse=True)
def allocation(bare_machine):
    os.environ[CUDA] = "6,4,3"


def run(*arguments):
    return subprocess.run([*PREFPAD_ENV, *arguments], capture_output=True, text=True, timeout=60)


def output(*arguments):
    return CliRunner().invoke(app, ["env", *arguments], catch_exceptions=False).stdout


def test_exports_go_to_stdout_and_reasons_to_stderr():
    result = run("--devices", "0,2,1", "--p2p", "off")
    assert result.stdout == f"export {CUDA}=6,3,4\nexport NCCL_P2P_DISABLE=1\n"
    assert "NCCL_P2P_DISABLE=1, because" in result.stderr


def test_an_error_prints_nothing_to_evaluate_and_runs_nothing():
    result = run("--devices", "3", "--", "echo", "ran")
    assert (result.returncode, result.stdout) == (1, "")
    assert "prefpad: error: Device 3 is out of range" in result.stderr
    assert "Traceback" not in result.stderr


def test_json_holds_the_same_variables():
    assert json.loads(output("--devices", "0,2,1", "--json")) == {CUDA: "6,3,4"}


@pytest.mark.parametrize(("devices", "expected"), [("0", "GPU-a'; echo $HOME `id` [red]"), ("cpu", "")])
def test_a_shell_reads_the_exports_back_exactly(devices, expected):
    os.environ[CUDA] = "GPU-a'; echo $HOME `id` [red]"
    script = f'{output("--devices", devices)}printf %s "${CUDA}"'
    assert subprocess.check_output(["sh", "-c", script], text=True) == expected


def test_control_characters_never_reach_the_terminal():
    os.environ[CUDA] = "GPU-[red]\x1b[2J"
    assert "GPU-[red]\\x1b[2J" in output()
    assert "\x1b" not in output() + output("--devices", "0", "--json")
    with pytest.raises(PrefPadError, match="unprintable"):
        output("--devices", "0")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--json", "need --devices"),
        ("--p2p off", "need --devices"),
        ("-- no-such-command", "need --devices"),
        ("--devices 0 --json -- no-such-command", "one or the other"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(arguments, message):
    with pytest.raises(PrefPadError, match=message):
        output(*arguments.split())


@pytest.mark.parametrize("separator", [["--"], []])
def test_the_command_gets_the_variables_and_its_arguments_and_sets_the_status(separator):
    script = f'printf "%s|" "${CUDA}" "$@"; exit 7'
    result = run("--devices", "0,2,1", *separator, "sh", "-c", script, "sh", "--json", "a b", "--", "--help")
    assert (result.returncode, result.stdout) == (7, "6,3,4|--json|a b|--|--help|")


def test_a_signal_reaches_the_commands_own_handler():
    script = "trap 'exit 42' TERM; echo ready; while :; do sleep 0.05; done"
    command = [*PREFPAD_ENV, "--devices", "0", "--", "sh", "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"ready\n"
            process.terminate()
            assert process.wait(timeout=60) == 42
        finally:
            process.kill()


def test_the_command_can_die_of_a_signal_that_python_ignores():
    assert run("--devices", "0", "--", "sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE


@pytest.mark.parametrize(("name", "status"), [("absent", 127), ("not-executable", 126)])
def test_a_command_that_cannot_start_ends_with_the_shells_status(name, status, tmp_path):
    (tmp_path / "not-executable").touch()
    result = run("--devices", "0", "--", str(tmp_path / name))
    assert result.returncode == status
    assert f"prefpad: error: Cannot run '{tmp_path / name}'" in result.stderr


def test_a_launch_with_other_gpu_ids_is_refused(tmp_path):
    launcher = tmp_path / "accelerate"
    launcher.write_text('#!/bin/sh\necho "$@"\n')
    launcher.chmod(0o755)
    result = run("--devices", "0,1", "--", str(launcher), "launch", "--gpu_ids", "0,1", "train.py")
    assert (result.returncode, result.stdout) == (1, "")
    assert f"prefpad: error: --gpu_ids 0,1 conflicts with --devices, which chose {CUDA}='6,4'" in result.stderr


def test_the_overview_shows_devices_links_and_settings(install_gpus):
    install_gpus(["A100"] * 8, nvlink=[(4, 6)], iommu="DMA")
    os.environ["NCCL_DEBUG"] = "WARN"
    lines = [" ".join(line.split()) for line in output().splitlines()]
    assert "cuda:1 4 4 A100 GPU-4f00d" in lines
    assert "cuda:0 - NVLink PCIe" in lines
    assert "NCCL_DEBUG=WARN from the environment" in lines
    assert any("ACS" in line for line in lines)
    assert any("An IOMMU translates" in line for line in lines)


def test_the_overview_does_not_guess_the_order_of_mixed_models(install_gpus):
    install_gpus(["A100", "H100"] * 4)
    assert "Not known: the GPUs are of several models" in output()
    assert "A100" not in output()


def test_the_overview_works_with_no_gpu():
    os.environ[CUDA] = "NoDevFiles"
    assert "No GPU is visible." in output()
    del os.environ[CUDA]
    assert "No GPU is known." in output()


@pytest.mark.parametrize(("mebibytes", "small"), [(64, True), (16384, False)])
def test_the_overview_flags_a_small_shared_memory(mocker, mebibytes, small):
    mocker.patch.object(shutil, "disk_usage", return_value=SimpleNamespace(free=mebibytes << 20))
    assert f"/dev/shm has {mebibytes} MiB free" in output()
    assert ("--shm-size" in output()) == small
