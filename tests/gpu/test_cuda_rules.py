"""What CUDA does and a CPU does not: its copies, its atomics, its choice of attention, and its compilers."""

import os
from inspect import isfunction

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoModelForCausalLM

from prefpad import PrefPadCollator
from prefpad.core.tree import plan_tree
from prefpad.engine.attention import Kernels, TreeAttention
from prefpad.engine.flash import find_varlen
from prefpad.engine.unfold import Paths
from prefpad.models.gather_check import GatherCheck
from prefpad.models.sharding import gather_packed_as_bytes
from tests.encode.samples import write_rows
from tests.gpu.cases import ON_GPU, quantized, trainer_for
from tests.tiny import text_pairs, tiny_model, tiny_tokenizer
from tests.trainers.twins import assert_same_step, build, lora, one_step, parts_of

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda")


@pytest.fixture
def first_of_ranks():
    """Call it to make this process rank 0 of so many, whose collective calls do nothing."""
    yield lambda count: dist.init_process_group("fake", rank=0, world_size=count, store=FakeStore())
    dist.destroy_process_group()


@pytest.mark.parity
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_fsdp_gathers_this_ranks_half_of_4_bit_weights_unchanged(tmp_path, first_of_ranks, dtype):
    """One real rank would not do, because FSDP then skips the copy that starts a gather."""
    given = quantized(tmp_path, dtype=dtype, intermediate_size=1024)
    given["quantization_config"].bnb_4bit_quant_storage = dtype
    model = AutoModelForCausalLM.from_pretrained(
        given["model"], quantization_config=given["quantization_config"], dtype=dtype, device_map={"": 0}
    )
    layer = model.model.layers[0]
    loaded = layer.mlp.up_proj.weight.data.chunk(2)[0].clone()
    assert loaded.isnan().sum() > 1
    first_of_ranks(2)
    fully_shard(layer, mesh=init_device_mesh("cuda", (2,)))
    gather_packed_as_bytes(model)
    for _ in range(2):
        layer.unshard()
        assert torch.equal(layer.mlp.up_proj.weight.chunk(2)[0].view(torch.uint8), loaded.view(torch.uint8))
        layer.reshard()


@pytest.mark.parametrize("wrap", [fully_shard, FullyShardedDataParallel], ids=["FSDP2", "FSDP1"])
def test_a_weight_that_sharding_has_changed_is_named(first_of_ranks, wrap):
    first_of_ranks(1)
    for damage in (0, 1):
        model = tiny_model().cuda()
        check = GatherCheck(model, torch.bfloat16, from_first_rank=False)
        model.model.norm.weight.data[3] += damage
        fault = check.fault(wrap(model))
        assert "1 of 21 differ, such as model.norm.weight" in fault if damage else fault is None


def shared_prefix(branches):
    return plan_tree([np.r_[np.arange(8), 100 + branch] for branch in range(branches)])


@pytest.mark.parity
def test_a_shared_prefixs_gradients_from_attention_are_summed_in_fp32(flash):
    """Every query attends evenly, so each of the 400 branches gives the prefix's values the same gradient."""
    tree = shared_prefix(400)
    query = torch.zeros(len(tree.input_ids), 1, 8, device="cuda", dtype=torch.bfloat16)
    value = torch.ones_like(query, requires_grad=True)
    output = TreeAttention(tree, CUDA, Kernels(find_varlen(CUDA, torch.bfloat16)))(query, query, value)
    (gradient,) = torch.autograd.grad(output[8:].sum(), value)
    assert gradient[:8].flatten().tolist() == pytest.approx([400 / 9] * 64, rel=0.01)


@pytest.mark.parity
def test_a_shared_prefixs_gradients_from_its_paths_are_summed_in_fp32(flash):
    tree = shared_prefix(400)
    (rows,) = Paths([torch.from_numpy(array).cuda() for array in Paths.in_rows(tree, 9)]).groups
    states = torch.ones(1, len(tree.input_ids), 8, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    (gradient,) = torch.autograd.grad(rows.from_tree(states).sum(), states)
    assert gradient[0, :8].unique().tolist() == [400]


def cudnn_calls(simulated):
    return sum(count for name, count in simulated.launches().items() if "cudnn" in name)


@pytest.mark.parametrize("path", ["padded", "TRL's own"])
def test_a_trainer_never_reaches_cudnns_attention(simulated, tmp_path, mocker, path):
    at_first = cudnn_calls(simulated)
    one_step(build(tmp_path, stock=True, bf16=True, **ON_GPU))
    assert cudnn_calls(simulated) > at_first
    if path == "TRL's own":
        mocker.patch("prefpad.trainers.engines.obstacle_to_merging", return_value="this test says so")
    before = cudnn_calls(simulated)
    trainer_for(tmp_path, bf16=True, packing=False, max_steps=1).train()
    assert cudnn_calls(simulated) == before


def test_sampling_never_reaches_cudnns_attention(simulated, prefpad, saved, tmp_path):
    model, data = saved("base", tiny_model().bfloat16()), write_rows(tmp_path / "pairs.jsonl", text_pairs(3))
    before = cudnn_calls(simulated)
    flags = ["--model", model, "--dtype", "bfloat16", "--max-new-tokens", 3, "--output", tmp_path / "replies.jsonl"]
    status, _, errors = prefpad("sample", data, *flags)
    assert status == 0, errors
    assert cudnn_calls(simulated) == before


@pytest.mark.parametrize("capability", [(8, 0), (9, 0), (10, 0), (12, 0)], ids=str)
def test_by_default_the_collator_rounds_a_batchs_width_as_trls_own_does(simulated, monkeypatch, tmp_path, capability):
    monkeypatch.setattr(simulated, "capability", capability)
    trainer = build(tmp_path, stock=True, with_={"peft_config": lora()}, **ON_GPU)
    rows = [{"prompt_ids": [7] * 60, "chosen_ids": [8] * 4, "rejected_ids": [9]}]
    assert PrefPadCollator(tiny_tokenizer())(rows)["input_ids"].shape == trainer.data_collator(rows)["input_ids"].shape
    assert PrefPadCollator(tiny_tokenizer(), pad_to_multiple_of=None)(rows)["input_ids"].shape == (2, 64)


def test_where_triton_cannot_launch_training_stays_packed_and_the_error_is_said_once(
    simulated, monkeypatch, tmp_path, notices
):
    expected = one_step(build(tmp_path, stock=True, **ON_GPU))
    monkeypatch.setattr(simulated, "triton_launches", False)
    trainer = build(tmp_path, **ON_GPU)
    assert_same_step(one_step(trainer), expected)
    assert parts_of(trainer).engines.packed
    assert notices().count("Failed to find C compiler") == 1


def test_a_card_that_shares_the_hosts_memory_is_planned_from_it_and_offloads_nothing(
    flash, tmp_path, notices, shared_memory
):
    roomy, tight = (trainer_for(tmp_path, max_steps=1, activation_offloading=asked) for asked in (False, True))
    shared_memory(200 << 20)
    roomy.train()
    assert parts_of(roomy).engines.policy.training_plan.room == pytest.approx(0.6 * (200 << 20), rel=0.02)
    shared_memory(100 << 10)
    tight.train()
    assert "run in tiles" in notices() and "wait in host memory" not in notices()
    assert "`activation_offloading` is ignored" in notices()


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_layers_are_compiled_without_cuda_graphs(tmp_path, mocker, notices, mode):
    mocker.patch.dict(os.environ)  # the config sets variables, for the rest of the process
    compiling = mocker.spy(torch, "compile")
    trainer_for(tmp_path, torch_compile=True, torch_compile_mode=mode, with_={"peft_config": None})
    modes = [call.kwargs.get("mode") for call in compiling.call_args_list if isfunction(call.args[0])]
    switches = [torch._inductor.list_mode_options(found or "default") for found in modes]
    assert switches and not any(found.get("triton.cudagraphs") for found in switches)
    assert all(found.get("max_autotune", False) == (mode == "max-autotune") for found in switches)
    assert notices().count("without CUDA graphs") == 1
