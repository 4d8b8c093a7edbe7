"""The child of `gpu_check.py` that describes the card, and then measures each side that it is asked for.

All sides share this process, because the imports take as long as a side does.
"""

import gc
import math
import platform
import sys
import tempfile
import traceback
from argparse import Namespace
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version

import torch
from architectures import Shape, VisionShape
from contenders import checkpointing
from gpu_worker import Card, Result, Status, connect

PACKAGES = ("prefpad", "transformers", "trl", "peft", "accelerate", "bitsandbytes", "triton")
WINDOW_SECONDS = 3
LEAK_BYTES = 256 << 20  # cuBLAS keeps smaller workspaces for good


def find_card(tiny: bool) -> Card | str:
    """The card, or why there is none to use."""
    simcuda = import_module("tests.simcuda")
    if tiny and not torch.cuda.is_available():
        try:
            simcuda.install()
        except import_module("tests.simcuda.extension").Unavailable as error:
            return f"There is no GPU. {error}"
    if not torch.cuda.is_available() or (simcuda.is_installed() and not tiny):
        return (
            f"PyTorch {torch.__version__} finds no real CUDA GPU. "
            "To rehearse on a simulated one, run `python benchmarks/gpu_check.py --tiny`."
        )
    versions = {"Python": platform.python_version(), "torch": str(torch.__version__), "CUDA": str(torch.version.cuda)}
    for name in PACKAGES:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    free, total = torch.cuda.mem_get_info()
    return Card(
        name=torch.cuda.get_device_name(),
        capability="{}.{}".format(*torch.cuda.get_device_capability()),
        total_bytes=total,
        free_bytes=free,
        bf16=torch.cuda.is_bf16_supported(including_emulation=False),
        simulated=simcuda.is_installed(),
        versions=versions,
    )


def measure(shape: Shape | VisionShape, name: str, recompute: bool, *, bf16: bool, tiny: bool) -> Result:
    # These import transformers, which must come after the simulated device.
    import harness
    import steady
    import synthetic

    with tempfile.TemporaryDirectory() as folder:
        synthetic.save_tokenizer(folder)
        args = Namespace(
            model=folder,
            random_weights="own",
            dtype="bfloat16" if bf16 else "float16",
            task="dpo",
            batch_size=2,
            accumulation=2 if tiny else 8,
            group_by_prompt=False,
        )
        pairs = synthetic.sample(synthetic.HH_LENGTHS[:4] if tiny else synthetic.HH_LENGTHS, args.batch_size)
        job = harness.contender_job(args, pairs, name) | {"config": shape.config}
        if isinstance(shape, VisionShape):
            rows = synthetic.image_rows(4, size=(64, 64)) if tiny else synthetic.image_rows(16)
            job |= {"rows": rows, "processor": None}
        if recompute:
            job["settings"] |= checkpointing(True)
        figures = steady.measure(job, 0 if tiny else WINDOW_SECONDS)
    if not figures:
        return Result(Status.FAILED, "out of memory") if job["library"] == "prefpad" else Result(Status.OUT_OF_MEMORY)
    if not 0 < figures["loss"] < math.inf:  # transformers logs a NaN as 0
        return Result(Status.FAILED, f"the loss is {figures['loss']}")
    return Result(Status.PASSED, "with activation checkpointing" if recompute else "", figures)


def memory_is_free() -> bool:
    """Whatever one side leaves behind would count in the peak of the next."""
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_allocated() <= LEAK_BYTES


def main() -> None:
    connection = connect()
    tiny = "--tiny" in sys.argv
    card = find_card(tiny)
    if isinstance(card, str):
        connection.send(card)
        return
    import_module("side")  # so that no side's time limit is spent on imports
    connection.send(card)
    with suppress(EOFError):
        while request := connection.recv():
            try:
                result = measure(*request, bf16=card.bf16, tiny=tiny)
                result = replace(result, needs_restart=not memory_is_free())
            except Exception as error:
                traceback.print_exc()
                # The error may have left CUDA unusable.
                result = Result(Status.FAILED, f"{type(error).__name__}: {error}", needs_restart=True)
            connection.send(result)


if __name__ == "__main__":
    main()
