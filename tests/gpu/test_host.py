"""What a step asks of the host: waits for the GPU, and compilations."""

import warnings
from importlib import import_module
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters
from transformers import TrainerCallback

from tests.gpu.cases import METHODS, ON_GPU, trainer_for
from tests.tiny import text_pairs
from tests.trainers.twins import build, logged, lora, parts_of, passes_of

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("method", "precision"), [*((method, "bf16") for method in METHODS), ("dpo", "fp16")])
@pytest.mark.sweep(3)
def test_a_step_of_eight_micro_batches_waits_for_the_gpu_a_few_times(flash, tmp_path, method, precision):
    """The count covers the loader too, and the second epoch, in which the reference's scores are recalled."""
    marks = []

    class Watch(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            torch.cuda.set_sync_debug_mode("warn" if state.global_step < state.max_steps else "default")
            marks.append(sum("synchronizing" in str(warning.message) for warning in caught))

    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 8, "max_steps": 3, precision: True}
    rows, given = text_pairs(32), {"callbacks": [Watch()]}
    trainer = trainer_for(tmp_path, method, rows=rows, with_=given, logging_steps=100, **settings)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.train()
    assert 0 < min(np.diff(marks)) <= max(np.diff(marks)) <= 8


def test_trls_offloading_sees_one_backward_pass_for_each_pass(flash, tmp_path, mocker):
    """It frees what it has brought back only in the first backward pass that it sees, which must be the model's."""
    trainer = trainer_for(tmp_path, max_steps=1, max_batch_tokens=60, activation_offloading=True)
    offloading, seen = trainer.maybe_activation_offload_context, set()

    def unpack(saved, stock=offloading.unpack_hook):
        seen.add(torch._C._current_graph_task_id())
        return stock(saved)

    offloading.unpack_hook, backward = unpack, mocker.spy(trainer.accelerator, "backward")
    trainer.train()
    assert len(seen) == backward.call_count > 1


@pytest.mark.real_gpu("a compiler for Triton kernels")
def test_inductor_compiles_the_layers_once(flash, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "no")  # the config sets it, for the rest of the process
    graphs = []

    class Count(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            graphs.append(counters["stats"]["unique_graphs"])

    settings = {"rows": text_pairs(48), "gradient_accumulation_steps": 2, "num_train_epochs": 1, "bf16": True}
    settings |= {"pad_to_multiple_of": None, "learning_rate": 0.0, **ON_GPU}
    eager = build(tmp_path, with_={"peft_config": lora()}, **settings)
    eager.train()
    compiled = build(tmp_path, with_={"peft_config": lora(), "callbacks": [Count()]}, torch_compile=True, **settings)
    compiled.train()
    assert parts_of(compiled).engines.packed
    assert graphs == [graphs[0]] * 4 != [0] * 4
    assert logged(compiled, "grad_norm") == pytest.approx(logged(eager, "grad_norm"), rel=0.1)


def test_the_checks_windows_are_long_enough_and_only_the_later_ones_reuse_the_reference(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    steady, clock = import_module("steady"), count()
    monkeypatch.setattr(steady.side, "now", lambda: next(clock))  # so that an epoch takes one second
    windows = steady.Windows(2, with_later=True)
    trainer = build(tmp_path, with_={"peft_config": lora(), "callbacks": [windows]}, num_train_epochs=99, **ON_GPU)
    windows.engines, passes = parts_of(trainer).engines, passes_of(trainer)
    trainer.train()
    assert (windows.first, windows.later) == ([1] * 3, [1] * 3)
    assert [seen.trains for seen in passes] == [False, True] * (1 + 6) + [True] * 6
