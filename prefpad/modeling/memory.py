"""How many tokens one pass can hold: a line fitted to the model's own peak memory, against the memory that is free."""

import gc
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import torch

from prefpad.collate.plan import Plan
from prefpad.data.records import Origin
from prefpad.encode.limits import vocabulary_size
from prefpad.encode.settings import require_int
from prefpad.encode.tokens import TokenPair
from prefpad.errors import PrefPadError
from prefpad.modeling.scorer import Layout, Scorer
from prefpad.modeling.work import Work
from prefpad.notices import warn

_MARGIN = 0.75  # the share of free memory that is planned with; the rest covers fragmentation
_PROBE_LENGTH = 512


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def halved_budget(work: Work, packed: bool) -> int:
    """The budget to try after `work`'s current pass ran out of memory. Call it once the exception has been let go."""
    slots = work.part.cost(packed)
    if work.part.pairs == 1:
        raise PrefPadError(
            f"{work.part.origins[0]}: out of memory on this one pair of {slots} tokens. Lower `max_length`, or free "
            "memory with activation checkpointing, LoRA or 4-bit weights."
        )
    warn(f"Out of memory at {slots} tokens in a pass. Trying again with `max_batch_tokens={slots // 2}`.")
    gc.collect()
    if torch.accelerator.is_available():
        torch.accelerator.empty_cache()
    return slots // 2


def parse_budget(value: int | str | None) -> int | str | None:
    """`max_batch_tokens` as None, "auto" or a number, which a command line gives as text."""
    value = int(value) if isinstance(value, str) and value.isdecimal() else value
    if value != "auto":
        require_int("max_batch_tokens", value, 1)
    return value


def fit_token_budget(scorer: Scorer, device: torch.device, max_length: int | None, *, training: bool) -> int:
    """Probe with one, two and three pairs. In training this leaves the gradients cleared."""
    if device.type not in ("cpu", "cuda"):
        raise PrefPadError(f'`max_batch_tokens="auto"` cannot measure memory on {device.type}. Give a number.')
    random, length = np.random.default_rng(0), min(max_length or _PROBE_LENGTH, _PROBE_LENGTH)
    trained = [parameter for parameter in scorer.model.parameters() if parameter.requires_grad] if training else []

    def one_pass(plan: Plan) -> None:
        with torch.set_grad_enabled(training):
            scores = scorer.run(Work(plan), device)
        if training:
            scores.sum().backward()

    slots, peaks = [], []
    for count in (1, 2, 3):
        ids = random.integers(vocabulary_size(scorer.base), size=(count, 2, length - 1))
        if scorer.base.config.is_encoder_decoder:
            ids[:, :, -1] = scorer.config.eos_token_id
        split = length // 2 if scorer.base.config.is_encoder_decoder else 1
        pairs = [TokenPair(a[:split], a[split - 1 :], b[split - 1 :], Origin("a probe", 0), {}) for a, b in ids]
        plan = Plan.of_pairs(pairs, scorer.pad_id)
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            peaks.append(peak_memory(lambda plan=plan: one_pass(plan), device))  # type: ignore[misc]
        slots.append(plan.cost(scorer.layout is Layout.PACKED))
        for parameter in trained:
            parameter.grad = None
    # The steeper of the two slopes is the safe one: a fixed peak elsewhere in the pass can hide the first.
    per_token = max(float((np.diff(peaks) / np.diff(slots)).max()), peaks[-1] / slots[-1] / 8)
    fixed = max(peaks[-1] - per_token * slots[-1], 0)
    optimizer = 8 * sum(getattr(p, "_local_tensor", p).numel() for p in trained)  # Adam's two moments, still to come
    return max(int((_MARGIN * free_memory(device) - optimizer - fixed) / per_token), 1)


def peak_memory(run: Callable[[], object], device: torch.device) -> int:
    """The most bytes of tensors that `run` held at once, beyond those that were there before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        run()
    assert profile.kineto_results is not None
    events = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    return int(np.cumsum([0, *(change for _, change in events)]).max())


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(device.index))
        return min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container's limit, where there is one
        limit, used = (int(Path("/sys/fs/cgroup", name).read_text()) for name in ("memory.max", "memory.current"))
        free = min(free, limit - used)
    return free
