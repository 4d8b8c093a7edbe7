"""The batch script, from Slurm's signal to the end of the requeued job."""

import signal
import sys

import pytest

from prefpad.recipes.run import train_until_stopped
from tests.distributed.launch import ROOT, finish
from tests.distributed.runs import FP32, Run
from tests.distributed.slurm import Job
from tests.trainers.twins import build

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Slurm runs on Linux")

CONFIGS, RECIPE = ROOT / "accelerate_configs", ROOT / "recipes/dpo.py"


@pytest.mark.slow
def test_a_job_that_saves_on_the_signal_and_is_requeued_equals_an_unbroken_run(tmp_path, mocker):
    """It starts on two nodes with a rank each, and goes on with two ranks on one node."""
    folder = tmp_path / "a $(folder)"
    run = Run(folder, "dpo", 11, *FP32, "--use_peft", "--save_strategy", "no", qlora=False)
    arguments = [CONFIGS / "ddp.yaml", "--mixed_precision", "no", RECIPE, *run.flags]
    arguments += ["--output_dir", folder / "two", "--per_device_train_batch_size", 2]

    first = Job(folder, arguments, nodes=2)
    first.launches()
    first.shell.send_signal(signal.SIGUSR1)
    first.wait_for(folder / "slurm-77.state/stop")
    assert "Stopped at step 1 of 6" in first.train()
    assert first.requeued
    left = {path.name for path in (folder / "two").iterdir()} - {"README.md"}
    assert left == {"checkpoint-1", "metrics.jsonl", "report.html", "prefpad_summary.json"}

    second = Job(folder, arguments, restarts=1, SLURM_GPUS_ON_NODE="2", CUDA_VISIBLE_DEVICES="6,4,3")
    assert second.launches()[0][1]["CUDA_VISIBLE_DEVICES"] == "6,4"
    assert f"Resuming from {folder}/two/checkpoint-1" in second.train()
    assert not second.requeued
    assert not (folder / "slurm-77.state").exists()
    run.assert_equals_one_process(mocker, steps=6, held=1.0)


@pytest.mark.parametrize(("restarts", "saved"), [(0, True), (1, False)])
def test_a_job_resumes_only_what_it_saved_and_is_not_requeued_if_it_fails(tmp_path, restarts, saved):
    (tmp_path / "slurm-77.state").mkdir()
    for name in ("stop", "stopped", *["checkpoint"] * saved):
        (tmp_path / "slurm-77.state" / name).write_text("left behind")
    job = Job(tmp_path, [CONFIGS / "ddp.yaml", RECIPE], restarts=restarts)
    assert job.launches()[0][0][-1] == str(RECIPE)
    assert not list((tmp_path / "slurm-77.state").iterdir())
    job.shell.send_signal(signal.SIGUSR1)
    job.wait_for(tmp_path / "slurm-77.state/stop")
    assert ("starts over" in job.end(3)) == bool(restarts)
    assert (job.shell.returncode, job.requeued) == (3, False)


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        ([RECIPE, "--use_peft"], "Give an accelerate config"),
        (["missing.yaml", RECIPE], "Give an accelerate config"),
        ([CONFIGS / "single_gpu.yaml", RECIPE], "is for one process, and the job has 2"),
    ],
)
def test_wrong_arguments_are_refused(tmp_path, arguments, told):
    assert told in finish(Job(tmp_path, arguments, nodes=2).started, succeeds=False)


@pytest.mark.parametrize(("steps", "stop"), [(2, False), (1, True)], ids=["no signal", "a signal in the last step"])
def test_a_run_that_completes_only_notes_its_checkpoint(tmp_path, monkeypatch, steps, stop):
    monkeypatch.setenv("PREFPAD_JOB_DIR", str(tmp_path))
    if stop:
        (tmp_path / "stop").touch()
    trainer = build(tmp_path, max_steps=steps, save_strategy="steps", save_steps=1)
    assert train_until_stopped(trainer)
    assert (tmp_path / "checkpoint").read_text() == f"{trainer.args.output_dir}/checkpoint-{steps}"
    assert not (tmp_path / "stopped").exists()
