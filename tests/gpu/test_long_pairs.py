"""One pair that does not fit with every layer recomputed."""

import numpy as np
import pytest
import torch

from prefpad import PrefPadError
from prefpad.engine.memory import free as memory
from prefpad.engine.memory import offload
from tests.gpu.cases import SecondStep, scaled, sizes, trainer_for
from tests.tiny import tiny_model
from tests.trainers.twins import assert_same_step, logged, one_step, parts_of, peak_memory

pytestmark = pytest.mark.gpu
HIDDEN = scaled(64)


def long_run(folder, layers=6, lengths=(368, 8, 8), family="llama", with_=None, **settings):
    ids = [np.random.default_rng(part).integers(7, 300, length).tolist() for part, length in enumerate(lengths)]
    rows = [dict(zip(("prompt_ids", "chosen_ids", "rejected_ids"), ids, strict=True))]
    size = sizes(64, layers, 320, num_key_value_heads=1)
    model = tiny_model(family, **size).to(torch.bfloat16)
    settings = {"bf16": True, "max_length": None, "max_steps": 1, "per_device_train_batch_size": 1, **settings}
    return trainer_for(folder, rows=rows, with_={"model": model, **(with_ or {})}, **settings)


@pytest.fixture
def no_room(mocker):
    """The plan believes that the device is full, so every pass saves all that it can."""
    mocker.patch.object(memory, "free_memory", return_value=1)


@pytest.mark.parametrize("method", ["dpo", "kto", "reward", "simpo"])
@pytest.mark.sweep(5)
def test_every_method_keeps_its_loss_and_gradient(tmp_path, mocker, notices, method):
    expected = one_step(trainer_for(tmp_path, method, per_device_train_batch_size=2))
    mocker.patch.object(memory, "free_memory", return_value=1)
    mocker.patch.object(offload, "_BLOCK_BYTES", 1024)
    assert_same_step(one_step(trainer_for(tmp_path, method, per_device_train_batch_size=2)), expected)
    assert notices().count("2 of 2 layers wait in host memory, and MLPs and norms run in tiles") == 1


@pytest.mark.parametrize(
    ("family", "layers", "lengths"),
    [("llama", 2, (368, 8, 8)), ("qwen3", 6, (8, 188, 188))],
)
@pytest.mark.sweep(2)
def test_the_peak_is_under_23_hidden_states_a_token_at_any_depth(flash, tmp_path, no_room, family, layers, lengths):
    trainer = long_run(tmp_path, layers, lengths, family, with_={"callbacks": [step := SecondStep()]}, max_steps=2)
    trainer.train()
    assert step.peak <= 23 * sum(lengths) * HIDDEN * 2
    assert 1 <= parts_of(trainer).engines.policy.largest_estimate / step.peak <= 1.4


def states(count):
    return count * 384 * HIDDEN * 2


@pytest.mark.parametrize("foreseen", [True, False], ids=["by the plan", "by running out"])
def test_a_pair_goes_on_until_it_fits_a_memory_fraction(flash, tmp_path, mocker, notices, limit_memory, foreseen):
    roomy, tight = (long_run(tmp_path, 3, optim="sgd") for _ in range(2))
    assert peak_memory(roomy.train, "cuda") > states(28)
    assert "host memory" not in notices()
    if not foreseen:
        mocker.patch.object(memory, "free_memory", return_value=states(100))
    parts_of(tight).engines.check()
    limit_memory(states(25))
    tight.train()
    assert ("Out of memory" in notices()) != foreseen
    assert "run in tiles" in notices()
    assert logged(tight, "grad_norm") == pytest.approx(logged(roomy, "grad_norm"), rel=0.02)


def test_a_pair_that_cannot_fit_is_named_and_the_host_is_not_overfilled(flash, tmp_path, mocker, limit_memory):
    mocker.patch.object(memory, "free_host_memory", return_value=1.5 * offload.pinned_bytes(states(1)))
    trainer = long_run(tmp_path, 3)
    parts_of(trainer).engines.check()
    limit_memory(states(12))
    with pytest.raises(PrefPadError, match=r"row 0: out of memory on this one pair of 384 .* of 3 layers, so more RAM"):
        trainer.train()
    assert 0 < parts_of(trainer).engines.policy.scorer.host.most <= 2 * offload.pinned_bytes(states(1))


@pytest.mark.parametrize("adapter", [True, False])
def test_the_pair_is_named_by_its_own_tokens_and_the_advice_is_new_to_the_run(flash, tmp_path, limit_memory, adapter):
    trainer = long_run(tmp_path, 2, (300, 8, 3), with_=None if adapter else {"peft_config": None})
    parts_of(trainer).engines.check()
    limit_memory(states(8))
    with pytest.raises(PrefPadError, match="pair of 311 tokens, whose longest sequence has 308") as error:
        trainer.train()
    assert ("LoRA" in str(error.value)) != adapter and "checkpointing" not in str(error.value)


def test_inputs_stay_on_the_device_once_the_host_is_full():
    host, inputs = (
        offload.HostMemory(free=3000),
        [torch.randn(256, device="cuda", requires_grad=True) for _ in range(4)],
    )
    waiting, total = offload.Offload(host), 0
    for each in inputs:
        with waiting.of(each):
            total = total + each.sin().sum()
    assert (len(host.waiting), host.most) == (2, 2048)
    assert all(block.is_pinned() for held in host.waiting for block in held.on_host)
    total.backward()
    assert not host.waiting
    torch.testing.assert_close([each.grad for each in inputs], [each.cos() for each in inputs])


@pytest.mark.parametrize("reentrant", [False, True])
def test_trls_setting_offloads_a_pair_that_would_fit(tmp_path, notices, reentrant):
    settings = {"max_steps": 1, "activation_checkpointing_kwargs": {"use_reentrant": reentrant}}
    plain, asked = (trainer_for(tmp_path, activation_offloading=on, **settings) for on in (False, True))
    plain.train()
    asked.train()
    assert "`activation_offloading` is on, so the inputs of 2 of 2 layers wait in host memory." in notices()
    assert logged(asked, "grad_norm") == pytest.approx(logged(plain, "grad_norm"), rel=1e-5)
