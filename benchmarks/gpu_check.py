"""The evidence from one GPU, in at most 8 minutes and with no network. The most valuable results come first.

    python benchmarks/gpu_check.py [--tiny]

1. DPO's speed and peak memory against TRL, with random weights, LoRA, and 2 x 8 pairs of HH's lengths a step.
   Then the same for 16 pairs with images, on a Qwen3-VL. Each side is timed three times, for 3 seconds or more.
2. The tests that compare losses and gradients on the card's kernels, and FSDP's gather of 4-bit weights.
3. The other GPU tests.

Each result is printed and appended to report.md as it comes. Whatever a deadline leaves out is listed as not run.
The exit status is 1 if anything failed, and 2 if there is no GPU.
"""

import argparse
import os
import signal
import sys
import time
from pathlib import Path

from architectures import LARGE, QWEN3_VL, TINY, TINY_VISION, shapes_for
from contenders import DEFAULT, LEAN, OURS, TUNED
from gpu_report import OTHERS, PARITY, SPEED, Report
from gpu_worker import ROOT, Card, GpuTest, Result, Status, Worker, WorkerEnded

# These deadlines are in seconds from the start, so time that one part leaves goes to the next. The last of them leaves
# 15 seconds of the 8 minutes for ending the processes.
LARGE_MODEL_ENDS = 190
TEXT_ENDS = 280
SPEED_ENDS = 330
PARITY_ENDS = 415
ALL_ENDS = 465
SIDE_SECONDS = 90
TEST_SECONDS = 45
SLOW_TEST_SECONDS = 120
RESTART_SECONDS = 60  # a test may have to wait this long for its process to import everything

CACHES = {
    "HF_HOME": "huggingface",
    "HF_HUB_CACHE": "huggingface/hub",
    "HF_DATASETS_CACHE": "huggingface/datasets",
    "PREFPAD_CACHE": "prefpad",
    "TRITON_HOME": "triton",
    "TRITON_CACHE_DIR": "triton/cache",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TORCH_EXTENSIONS_DIR": "extensions",
    "CUDA_CACHE_PATH": "cuda",
}
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "USE_HUB_KERNELS": "NO"}


def offline_environment(tiny: bool) -> dict[str, str]:
    folders = {name: ROOT / "outputs/cache" / folder for name, folder in CACHES.items()}
    if not tiny:  # a rehearsal shares the test suite's build of the simulated device, which is kept there
        folders["XDG_CACHE_HOME"] = ROOT / "outputs/cache"
    if len(str(ROOT)) < 60:  # sockets are made there too, and their paths may have only 107 characters
        folders["TMPDIR"] = ROOT / "outputs/tmp"
    for folder in folders.values():
        folder.mkdir(parents=True, exist_ok=True)
    paths = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))
    own = {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1", "PYTEST_ADDOPTS": ""}
    return {**os.environ, **OFFLINE, **own, **{name: str(folder) for name, folder in folders.items()}}


def compare_speed(worker: Worker, report: Report, card: Card, start: float, tiny: bool) -> None:
    shapes = list(TINY) if tiny else shapes_for(card.free_bytes)
    if not tiny and shapes[0] != LARGE[0]:
        free = f"{card.free_bytes / 2**30:.1f} GiB"
        report.note(f"{LARGE[0].name} was not run, as the card has only {free} free. The largest is {shapes[0].name}.")
    for shape in shapes:
        deadline = start + (TEXT_ENDS if shape == shapes[-1] else LARGE_MODEL_ENDS)
        for side in (OURS, DEFAULT, *TUNED, LEAN):
            result = worker.ask((shape, side, False), SIDE_SECONDS, deadline)
            if result.status is Status.OUT_OF_MEMORY and side in TUNED:
                report.add_side(shape.name, side, result)
                result = worker.ask((shape, side, True), SIDE_SECONDS, deadline)
            report.add_side(shape.name, side, result)
    vision = TINY_VISION if tiny else QWEN3_VL
    for side in (OURS, DEFAULT):
        report.add_side(vision.name, side, worker.ask((vision, side, False), SIDE_SECONDS, start + SPEED_ENDS))


def run_tests(worker: Worker, report: Report, start: float, tiny: bool) -> None:
    """A parity test that starts before its part's deadline may finish, since stopping it would cost a restart."""
    try:
        tests, uncollected = worker.start(start + PARITY_ENDS)
    except (TimeoutError, WorkerEnded) as error:
        for part in (PARITY, OTHERS):
            report.add(part, "tests/gpu", Result(Status.FAILED, f"pytest listed no tests: {error}"))
        return
    for name in uncollected:
        report.add(PARITY, name, Result(Status.FAILED, "pytest could not collect it"))
    for part, ends in ((PARITY, PARITY_ENDS), (OTHERS, ALL_ENDS)):
        chosen = [test for test in tests if test.parity == (part == PARITY)]
        if not chosen:
            report.add(part, "tests/gpu", Result(Status.FAILED, "no test belongs to this part"))
        for test in rehearsed(chosen) if tiny else chosen:
            seconds = SLOW_TEST_SECONDS if test.slow else TEST_SECONDS
            deadline = start + (ALL_ENDS if time.monotonic() < start + ends else ends)
            report.add(part, test.name, worker.ask((test.name, seconds), seconds + RESTART_SECONDS, deadline))


def rehearsed(tests: list[GpuTest]) -> list[GpuTest]:
    return [test for test in tests if not test.slow][:2]


def introduce(report: Report, card: Card, tiny: bool) -> None:
    report.say(f"# prefpad on {card.name}")
    if card.simulated:
        report.note("**The device is simulated on a CPU, so these times mean nothing.**")
    if tiny:
        report.note("This is a rehearsal, with tiny models, a few pairs and only a few of the tests.")
    if not card.bf16:
        report.note("This card has no bf16, so speed and memory are measured in fp16.")


def main() -> int:
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="Rehearse, on a simulated device if there is no GPU.")
    folder = ROOT / "outputs/gpu-check" / time.strftime("%Y%m%d-%H%M%S")
    parser.add_argument("--output", type=Path, default=folder, help="The folder for report.md and log.txt.")
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    report = Report(args.output)
    environment = offline_environment(args.tiny)
    print(f"The report goes to {report.path}, and all other output to {report.log.name} beside it.\n", flush=True)

    # With several cards in sight, transformers would spread each batch over them.
    first_card = {"CUDA_VISIBLE_DEVICES": os.getenv("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    speed = Worker("gpu_speed.py", ["--tiny"] * args.tiny, environment | first_card, report.log)
    tests = Worker("gpu_tests.py", [], environment, report.log)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    card: Card | str | None = None
    try:
        card = speed.start(start + SPEED_ENDS)
        if not isinstance(card, Card):
            report.say(str(card))
            return 2
        introduce(report, card, args.tiny)
        compare_speed(speed, report, card, start, args.tiny)
        speed.stop()
        run_tests(tests, report, start, args.tiny)
    except (TimeoutError, WorkerEnded) as error:
        report.say(f"The check could not start: {error}. The end of {report.log.name}:", "")
        report.say(report.log.read_text(errors="replace")[-2000:])
    except KeyboardInterrupt:
        part = next((part for part in (OTHERS, PARITY) if report.parts[part]), SPEED)
        report.add(part, "the rest of the check", Result(Status.FAILED, "it was interrupted, and nothing more ran"))
    finally:
        speed.stop()
        tests.stop()
    if not isinstance(card, Card):
        return 1
    report.finish(card, time.monotonic() - start)
    return 1 if report.failures else 0


if __name__ == "__main__":
    sys.exit(main())
