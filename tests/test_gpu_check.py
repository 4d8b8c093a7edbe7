"""The program behind `make gpu-check`."""

import os
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path

import psutil
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tests.simcuda.extension import Unavailable, build

BENCHMARKS = Path(__file__).resolve().parents[1] / "benchmarks"

CHILD = """
import os, subprocess, sys, time
from gpu_worker import Result, Status, connect

connection = connect()
connection.send("ready")
while request := connection.recv():
    if request == "crash":
        os._exit(3)
    if request == "hang":
        time.sleep(100)
    note = ""
    if request == "launch":
        note = str(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"], process_group=0).pid)
    connection.send(Result(Status.PASSED, note))
"""


@pytest.fixture
def script(monkeypatch):
    """Call it to import a module of `benchmarks/`."""
    monkeypatch.syspath_prepend(BENCHMARKS)
    return import_module


@pytest.fixture
def worker(script, tmp_path):
    (tmp_path / "child.py").write_text(CHILD)
    environment = {**os.environ, "PYTHONPATH": str(BENCHMARKS)}
    worker = script("gpu_worker").Worker(str(tmp_path / "child.py"), [], environment, tmp_path / "log.txt")
    yield worker
    worker.stop()


def run_check(folder, *flags, **variables):
    command = [sys.executable, BENCHMARKS / "gpu_check.py", "--output", folder, *flags]
    return subprocess.run(command, env={**os.environ, **variables}, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("free_gib", "large"),
    [(5.5, None), (7.5, "3.2 1B"), (14.5, "3.2 3B"), (21.7, "3 8B"), (39, "3 8B"), (78.6, "3 8B")],
    ids=["6 GB", "8 GB", "16 GB", "24 GB", "40 GB", "80 GB"],
)
def test_a_card_gets_the_largest_model_that_fits(script, free_gib, large):
    names = [shape.name for shape in script("architectures").shapes_for(int(free_gib * 2**30))]
    assert names == [f"Llama {large}"] * bool(large) + ["Qwen3 0.6B"]


def test_each_shape_has_its_stated_number_of_parameters(script):
    shapes = script("architectures")
    for shape in (*shapes.LARGE, shapes.SMALL, *shapes.TINY):
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape.config))
        assert model.num_parameters() == shape.parameters, shape.name


def test_synthetic_pairs_have_exactly_the_stored_lengths(script, tmp_path):
    from prefpad import PrefPadCollator

    synthetic = script("synthetic")
    synthetic.save_tokenizer(tmp_path)
    collate = PrefPadCollator(AutoTokenizer.from_pretrained(tmp_path))
    lengths = []
    for row in synthetic.sample(synthetic.HH_LENGTHS, 2).shuffled:
        batch = collate([row])
        chosen, rejected = batch["completion_mask"].sum(1).tolist()
        lengths.append((int(batch["attention_mask"][0].sum()) - chosen, chosen, rejected))
    assert sorted(lengths) == sorted(synthetic.HH_LENGTHS)


@pytest.mark.parametrize(
    ("request_", "seconds", "left", "status", "note"),
    [
        ("crash", 30, 60, "FAILED", "its process ended with status 3"),
        ("hang", 0.1, 60, "FAILED", "it did not end within 0.1 seconds"),
        ("hang", 30, 0.3, "not run", "cut off at the deadline"),
        ("work", 30, 0, "not run", "no time was left"),
    ],
)
def test_a_lost_request_is_reported_and_the_next_one_runs(worker, request_, seconds, left, status, note):
    worker.start(time.monotonic() + 60)
    result = worker.ask(request_, seconds, time.monotonic() + left)
    assert (result.status, result.note) == (status, note)
    assert worker.ask("work", 30, time.monotonic() + 60).status == "passed"


def test_stopping_a_worker_ends_what_it_has_launched(worker):
    launched = psutil.Process(int(worker.ask("launch", 30, time.monotonic() + 60).note))
    worker.stop()
    _, alive = psutil.wait_procs([launched], timeout=1)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


def test_the_table_accounts_for_every_side_on_a_small_old_card(script, tmp_path, mocker):
    check, records = script("gpu_check"), script("gpu_worker")
    Result, Status = records.Result, records.Status

    def ask(request, seconds, deadline):
        shape, side, recompute = request
        if shape.name == "Qwen3 0.6B":
            return Result(Status.NOT_RUN, "no time was left")
        if side == "prefpad, no spare memory":
            return Result(Status.FAILED, "RuntimeError: a | b\nmore")
        if side.startswith("TRL, ") and not recompute:
            return Result(Status.OUT_OF_MEMORY)
        rate = {"prefpad": 8, "TRL default": 2, "TRL, sorted batches": 4, "TRL, one pair a batch": 3}[side]
        figures = {"pairs_per_second": rate, "slowest": rate - 1, "fastest": rate + 1, "peak_mib": 1024, "loss": 0.7}
        figures |= {"later_pairs_per_second": 9, "later_slowest": 9, "later_fastest": 9}
        return Result(Status.PASSED, figures=figures | ({"estimated_mib": 1536} if side == "prefpad" else {}))

    card = records.Card("Tesla T4", "7.5", 15 << 30, 14 << 30, False, False, {"torch": "2.13"})
    report = check.Report(tmp_path)
    check.introduce(report, card, tiny=False)
    check.compare_speed(mocker.Mock(ask=ask), report, card, time.monotonic(), tiny=False)
    report.finish(card, 100)
    text = report.path.read_text()
    assert report.failures == ["Llama 3.2 3B: prefpad, no spare memory"]
    assert "Llama 3 8B was not run" in text and "measured in fp16" in text
    assert "| prefpad | 8.00 (7.00–9.00) | 4.00 (2.33–9.00) | 2.00 (1.40–3.00) | 1.00 | 1.50 | 0.7000 |" in text
    assert "| FAILED: RuntimeError: a \\| b |" in text
    assert text.count("| not run: no time was left |") == 5
    assert text.endswith("| Tesla T4, 15 GiB, compute capability 7.5 | fp16 | torch 2.13 | 100 |\n")


@pytest.mark.slow
def test_without_a_gpu_it_names_the_rehearsal(tmp_path):
    done = run_check(tmp_path, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 2
    assert "no real CUDA GPU" in done.stdout and "gpu_check.py --tiny" in done.stdout


@pytest.mark.slow
@pytest.mark.extended
def test_the_rehearsal_goes_through_all_three_parts(tmp_path, request):
    simulated = not torch.cuda.is_available()
    try:
        if simulated:
            build()
    except Unavailable as error:
        (pytest.fail if request.config.option.gpu_required else pytest.skip)(str(error))
    done = run_check(tmp_path, "--tiny")
    assert done.returncode == 0, done.stdout + done.stderr + (tmp_path / "log.txt").read_text()[-5000:]
    report = (tmp_path / "report.md").read_text()
    assert done.stdout.endswith(report)
    assert ("The device is simulated on a CPU, so these times mean nothing." in report) == simulated
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in report.splitlines() if line.startswith("| ")]
    passed = [int(row[1]) for row in rows if row[0][0].isdigit()]
    assert passed[0] == 12 and min(passed[1:]) > 0
    for model in ("Tiny Llama", "Tiny Qwen3"):
        sides = {row[1]: row for row in rows if row[0] == model}
        assert all(sides["prefpad"][2:8]), "a figure is missing"
        losses = [float(row[7]) for row in sides.values()]
        assert losses == pytest.approx([losses[0]] * 7, abs=0.002)
    with_images = [float(row[7]) for row in rows if row[0] == "Tiny Qwen3-VL"]
    assert with_images == pytest.approx([with_images[0]] * 3, abs=0.002)
    assert f"torch {torch.__version__}" in rows[-1][2]
