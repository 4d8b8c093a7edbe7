"""What the other tests rely on the simulated device for. A real card keeps the same promises, where a test can ask."""

import math
import threading

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.trainers.twins import peak_memory

pytestmark = pytest.mark.gpu


def test_tensors_are_on_the_device_and_compute_what_a_cpu_does():
    a = torch.randn(5, 5)
    on_device = a.cuda().requires_grad_()
    (on_device @ on_device).sum().backward()
    assert (on_device.is_cuda, on_device.grad.device) == (True, torch.device("cuda:0"))
    torch.testing.assert_close(on_device.grad.cpu(), a.sum(1)[None] + a.sum(0)[:, None])


def test_tensors_on_different_devices_do_not_mix_but_host_scalars_and_indices_do(two_gpus):
    here = torch.ones(3, device="cuda:0")
    for other in ("cpu", "cuda:1"):
        with pytest.raises(RuntimeError, match="same device"):
            here + torch.ones(3, device=other)
    assert (here * torch.tensor(2.0))[torch.tensor([1])].tolist() == [2.0]


def test_memory_is_charged_in_blocks_until_it_is_freed_and_views_are_free():
    torch.cuda.reset_peak_memory_stats()
    before, block = torch.cuda.memory_allocated(), torch.empty(1000, dtype=torch.uint8, device="cuda")
    view = block[10:]
    del block
    assert torch.cuda.memory_allocated() - before == 1024
    del view
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (before, before + 1024)


def test_a_limit_raises_the_allocators_error_also_inside_an_operator(limit_memory):
    limit_memory(96 << 20)
    kept = torch.empty(64 << 20, dtype=torch.uint8, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        kept + 1


def test_each_device_has_a_backward_thread(two_gpus):
    threads, leaves = set(), [torch.ones(1, device=index, requires_grad=True) for index in (0, 1)]
    for leaf in leaves:
        leaf.register_hook(lambda _: threads.add(threading.get_ident()))
    (leaves[0] * leaves[1].to(0)).backward()
    assert len(threads - {threading.get_ident()}) == 2


def test_autocast_follows_cudas_rules(flash):
    x = torch.ones(2, 2, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        assert ((x @ x).dtype, (x @ x).softmax(-1).dtype) == (torch.bfloat16, torch.float32)


def test_the_device_has_random_numbers_of_its_own():
    host, state, first = torch.get_rng_state(), torch.cuda.get_rng_state(), torch.rand(4, device="cuda")
    torch.cuda.set_rng_state(state)
    assert torch.equal(torch.rand(4, device="cuda"), first) and torch.equal(torch.get_rng_state(), host)


def test_launches_and_waits_are_counted(simulated):
    x = torch.ones(4, device="cuda")
    launches, syncs = simulated.launches(), simulated.syncs()
    (x.view(2, 2).T * 2).sum().item()
    torch.ones(4).pin_memory().to("cuda", non_blocking=True)
    x.cpu()
    assert simulated.launches() - launches == {"mul": 1, "sum": 1, "_local_scalar_dense": 1, "copy_": 2}
    assert simulated.syncs() - syncs == {"_local_scalar_dense": 1, "copy_": 1}


@pytest.mark.parametrize("back_end", [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION])
def test_fused_attention_equals_the_plain_one_and_keeps_no_scores(flash, back_end):
    inputs = [torch.randn(1, 2, 600, 8, device="cuda", dtype=torch.float16, requires_grad=True) for _ in range(3)]

    def run(kind):
        before = torch.cuda.memory_allocated()
        with sdpa_kernel(kind):
            output = F.scaled_dot_product_attention(*inputs, is_causal=True)
        return torch.cuda.memory_allocated() - before, (output, *torch.autograd.grad(output.sum(), inputs))

    (kept, found), (_, expected) = run(back_end), run(SDPBackend.MATH)
    torch.testing.assert_close(found, expected, rtol=5e-3, atol=5e-3)
    assert kept < 600 * 600


def test_flash_attention_refuses_what_the_real_kernel_refuses(simulated, monkeypatch):
    def attend(width=8, dtype=torch.float16, offset=0):
        x = torch.ones(4 * width + offset, device="cuda", dtype=dtype)[offset:].view(1, 4, 1, width)
        torch.ops.aten._flash_attention_forward(x, x, x, None, None, 4, 4, 0.0, True, False)

    attend()
    refused = {"fp16 and bf16": {"dtype": torch.float32}, "at most 256": {"width": 264}, "misaligned": {"offset": 1}}
    for message, options in refused.items():
        with pytest.raises(RuntimeError, match=message):
            attend(**options)
    monkeypatch.setattr(simulated, "capability", (7, 5))
    with pytest.raises(RuntimeError, match="Ampere"):
        attend()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_fused_copy_of_floats_rewrites_the_words_that_look_like_nan(dtype):
    words = torch.tensor([0x7FFB, 0x7FFC, -2, 0x3C00], dtype=torch.int16, device="cuda")
    for kind, distinct in ((dtype, 2), (torch.uint8, 4)):
        copied = torch.zeros_like(words)
        torch._foreach_copy_([copied.view(kind)], [words.view(kind)])
        assert (len(set(copied.tolist())), copied[3].item()) == (distinct, 0x3C00)


def test_half_precision_atomics_round_at_every_add(flash):
    ones, index = torch.ones(1000, 64, device="cuda", dtype=torch.bfloat16), torch.zeros(1000, device="cuda").long()
    assert ones.new_zeros(1, 64).index_add_(0, index, ones).unique().tolist() == [256]


@pytest.mark.parametrize("deterministic", [False, True])
def test_flash_attentions_backward_pass_has_a_workspace(flash, deterministic):
    query = torch.randn(1, 4, 256, 32, device="cuda", dtype=torch.float16, requires_grad=True)
    key = torch.randn(1, 1, 256, 32, device="cuda", dtype=torch.float16, requires_grad=True)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        output = F.scaled_dot_product_attention(query, key, key, is_causal=True, enable_gqa=True)
    torch.use_deterministic_algorithms(deterministic)
    try:
        peak = peak_memory(lambda: torch.autograd.grad(output, [query, key], output), "cuda")
    finally:
        torch.use_deterministic_algorithms(False)
    splits = math.ceil(torch.cuda.get_device_properties(0).multi_processor_count / 4) if deterministic else 1
    assert peak >= query.nbytes * (1 + 2 * splits + 2)  # dq, its fp32 sums, and dk and dv for every head


@pytest.mark.parametrize(
    ("capability", "width", "finite"), [((9, 0), 64, False), ((9, 0), 128, True), ((8, 0), 64, True)]
)
def test_an_h100_picks_cudnn_whose_gradient_overflows_at_some_widths(simulated, monkeypatch, capability, width, finite):
    monkeypatch.setattr(simulated, "capability", capability)
    query = torch.ones(1, 1, width, 8, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    mask, before = torch.ones(width, width, device="cuda", dtype=torch.bool), simulated.launches()
    output = F.scaled_dot_product_attention(query, -50 * query.detach(), query.detach(), mask)
    assert torch.autograd.grad(output.sum(), query)[0].isfinite().all() == finite
    assert any("cudnn" in name for name in simulated.launches() - before) == (capability == (9, 0))


def test_a_card_that_shares_the_hosts_memory_counts_page_cache_and_pinned_memory_as_used(shared_memory):
    shared_memory(100 << 20)
    assert torch.cuda.get_device_properties(0).is_integrated
    assert torch.cuda.mem_get_info()[0] == 1 << 20
    _pinned = torch.empty(1 << 19, dtype=torch.uint8, pin_memory=True)
    assert torch.cuda.mem_get_info()[0] == 1 << 19
