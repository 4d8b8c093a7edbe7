"""The memory plan against the device's own count, under a limit, and when memory runs out."""

import pytest
import torch

from prefpad.engine.memory.free import free_memory
from tests.gpu.cases import SecondStep, adapter_for, even_pairs, quantized, scaled, sizes, trainer_for
from tests.tiny import tiny_model
from tests.trainers.twins import logged, parts_of, passes_of, peak_memory, plan_of

pytestmark = pytest.mark.gpu


KEEPING = {"activation_checkpointing": False}
GPT2 = {"n_embd": scaled(64), "n_layer": 4, "vocab_size": scaled(1024)}
HYBRID = {"layer_types": ["conv", "full_attention"] * 2}
# The method, the family and its sizes, what is trained, and the trainer's settings.
ESTIMATED = {
    "lora": ("dpo", "llama", sizes(), "lora", {}),
    "lora, nothing recomputed": ("dpo", "llama", sizes(), "lora", KEEPING),
    "lora on attention": ("dpo", "llama", sizes(), "attention", {}),
    "lora in fp32": ("dpo", "llama", sizes(), "lora", {"bf16": False}),
    "deep": ("dpo", "qwen3", sizes(32, layers=12), "lora", {}),
    "large vocabulary": ("dpo", "qwen3", sizes(vocabulary=8192), "lora", {}),
    "qlora": ("dpo", "llama", sizes(), "qlora", {}),
    "qlora, heavy weights": ("dpo", "llama", sizes(256, layers=2, vocabulary=4096), "qlora", {"length": 8}),
    "full": ("dpo", "llama", sizes(), "all", {}),
    "full, fp32 weights": ("simpo", "llama", sizes(), "all in fp32", {}),
    "full, tied, heavy weights": (
        "simpo",
        "llama",
        sizes(128, 2, 4096, tie_word_embeddings=True),
        "all",
        {"length": 8},
    ),
    "padded": ("dpo", "llama", sizes(), "lora", {"packing": False}),
    "kto": ("kto", "mistral", sizes(), "lora", {}),
    "orpo": ("orpo", "gemma3_text", sizes(layer_types=["sliding_attention", "full_attention"] * 2), "lora", {}),
    "reward": ("reward", "llama", sizes(), "lora", {}),
    "gpt2": ("dpo", "gpt2", GPT2, "lora", {}),
    "experts": (
        "simpo",
        "qwen3_moe",
        sizes(moe_intermediate_size=scaled(96)),
        "attention",
        {"router_aux_loss_coef": 0},
    ),
    "hybrid": ("dpo", "lfm2", sizes(**HYBRID), "lora", {}),
    "linear attention": ("dpo", "qwen3_5_text", sizes(layers=2), "lora", {}),
}


@pytest.mark.parametrize(("method", "family", "size", "trained", "settings"), ESTIMATED.values(), ids=ESTIMATED)
@pytest.mark.sweep(11)
def test_the_estimate_is_never_below_the_peak_and_at_most_a_quarter_above(
    flash, tmp_path, method, family, size, trained, settings
):
    settings = {"bf16": True, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, **settings}
    dtype = torch.bfloat16 if settings["bf16"] and trained != "all in fp32" else torch.float32
    if trained == "qlora":
        given, settings["model_init_kwargs"] = quantized(tmp_path, method, dtype, **size), {"dtype": dtype}
    else:
        targets = {"lora": "all-linear", "attention": ["q_proj", "v_proj"]}.get(trained)
        given = {"model": tiny_model(family, method, **size).to(dtype)}
        given["peft_config"] = targets and adapter_for(method, target_modules=targets)
    rows, given["callbacks"] = even_pairs(4, settings.pop("length", 64)), [step := SecondStep()]
    trainer = trainer_for(tmp_path, method, rows=rows, with_=given, max_steps=2, use_spare_memory=False, **settings)
    trainer.train()
    assert 1 <= parts_of(trainer).engines.policy.largest_estimate / step.peak <= 1.25


@pytest.mark.extended
@pytest.mark.parametrize("settings", [{}, KEEPING, {"bf16": False}], ids=["recomputed", "kept", "fp32"])
def test_past_the_budget_of_keys_the_estimate_still_covers_the_peak(flash, tmp_path, settings):
    settings = {"bf16": True, "per_device_train_batch_size": 16, **settings}
    rows = [{**pair, "prompt_ids": list(range(7, 263))} for pair in even_pairs(16, 8)]  # 16 keys for each token
    model = tiny_model(**sizes()).to(torch.bfloat16 if settings["bf16"] else torch.float32)
    given = {"model": model, "callbacks": [step := SecondStep()]}
    trainer = trainer_for(tmp_path, rows=rows, with_=given, max_steps=2, use_spare_memory=False, **settings)
    trainer.train()
    most = 1.25 if settings["bf16"] else 2  # for SDPA, it counts the masks of all parts as if they were held at once
    assert 1 <= parts_of(trainer).engines.policy.largest_estimate / step.peak <= most


def test_free_memory_follows_the_limit_and_is_unknown_on_other_accelerators(limit_memory):
    limit_memory(64 << 20)
    spare = torch.cuda.memory_reserved() - torch.cuda.memory_allocated() + (64 << 20)
    assert free_memory(torch.device("cuda:0")) == pytest.approx(spare, abs=1024)
    assert free_memory(torch.device("meta")) is None


def heavy_run(folder, layers=2, **settings):
    """One step of 4,608 tokens."""
    model = tiny_model(**sizes(32, layers, 320, intermediate_size=scaled(256)))
    settings = {"per_device_train_batch_size": 48, "max_steps": 1, "max_length": 64, **settings}
    return trainer_for(folder, rows=even_pairs(48, 32), with_={"model": model}, **settings)


@pytest.mark.parametrize("budget", [None, "auto"])
def test_a_batch_that_does_not_fit_is_split_and_keeps_its_gradient(tmp_path, notices, limit_memory, budget):
    roomy = heavy_run(tmp_path, **KEEPING)
    needed = peak_memory(roomy.train, "cuda")
    tight = heavy_run(tmp_path, max_batch_tokens=budget, use_spare_memory=False, **KEEPING)
    limit_memory(0.6 * needed)
    tight.train()
    assert ("Out of memory" in notices()) == (budget is None)
    assert 1_000 < plan_of(tight).split < 4_000
    for key in ("loss", "grad_norm"):
        assert logged(tight, key) == pytest.approx(logged(roomy, key), rel=1e-3)


@pytest.mark.parametrize("spare", [12, 40])
@pytest.mark.sweep(2)
def test_the_plan_uses_the_memory_that_there_is_and_no_more(flash, tmp_path, notices, limit_memory, spare):
    trainer = heavy_run(tmp_path, 6, per_device_train_batch_size=2, gradient_accumulation_steps=24, bf16=True)
    passes, spare = passes_of(trainer), scaled(spare << 20)
    limit_memory(spare)
    peak = peak_memory(trainer.train, "cuda")
    assert "Out of memory" not in notices()
    assert 0.5 * spare < peak < spare
    assert sum(seen.trains for seen in passes) < 12


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: out of memory",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "Triton Error [CUDA]: out of memory",
        "CUDA error: an illegal memory access was encountered",
    ],
)
@pytest.mark.sweep(2)
def test_a_librarys_own_shortage_of_memory_is_retried_and_no_other_error(tmp_path, notices, message):
    def fail(module, args):
        if torch.is_grad_enabled() and args[0].numel() > 70:
            raise RuntimeError(message)

    roomy, tight = (trainer_for(tmp_path, max_steps=1, pad_to_multiple_of=None) for _ in range(2))
    tight.model.get_input_embeddings().register_forward_pre_hook(fail)
    if "illegal" in message:
        with pytest.raises(RuntimeError, match="illegal"):
            tight.train()
        return
    roomy.train()
    tight.train()
    assert "Out of memory" in notices()
    assert logged(tight, "grad_norm") == pytest.approx(logged(roomy, "grad_norm"), rel=1e-4)
