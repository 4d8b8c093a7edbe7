"""The self-check: each layout against every sequence scored alone, on the user's own model and device."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from prefpad.collate.pad import positions
from prefpad.collate.plan import Plan
from prefpad.data.records import Origin
from prefpad.encode.limits import position_limit, vocabulary_size
from prefpad.encode.settings import Frame
from prefpad.encode.tokens import TokenPair
from prefpad.modeling import support
from prefpad.modeling.attention import Kernels, TreeAttention, find_varlen, products_are_faster
from prefpad.modeling.dispatch import ROUTE_KEY, Route
from prefpad.modeling.memory import is_out_of_memory
from prefpad.modeling.scorer import Layout, Scorer
from prefpad.modeling.work import Work

# The mean difference allowed: a share of the scores' own spread, plus a constant. Rounding grows with both.
_TOLERANCE = {torch.bfloat16: (0.06, 0.01), torch.float16: (0.015, 0.003), torch.float32: (5e-5, 1e-5)}


@dataclass(frozen=True)
class Difference:
    """How far a layout's scores lie from those of the sequences alone."""

    largest: float
    mean: float
    allowed: float

    @property
    def ok(self) -> bool:
        return self.mean <= self.allowed  # False for NaN


@dataclass
class Verdict:
    """The layout that will be used, why it is not the packed one, and how near it came."""

    layout: Layout
    difference: Difference
    reason: str | None = None
    notes: list[str] = field(default_factory=list)


def probe_pairs(model: Any, tokenizer: Any, task: str) -> list[TokenPair]:
    """Random pairs that branch in every way: in the prompt, at the reply, inside it, and not at all."""
    seq2seq = task == "dpo" and model.config.is_encoder_decoder
    frame, random = Frame.of(tokenizer, seq2seq=seq2seq), np.random.default_rng(0)
    plain = np.setdiff1d(np.arange(min(len(tokenizer), vocabulary_size(model), 2000)), tokenizer.all_special_ids)
    unit = max(min((position_limit(model.config) or 64) // 10, 6), 1)
    start, end = (np.array(ids, dtype=np.int64) for ids in (frame.prefix, frame.suffix))
    a, b, c, d, e, f = (random.choice(plain, unit * size) for size in (2, 3, 1, 2, 3, 1))
    pairs = [([a, b], [d, c], [d, e]), ([a, b], [f], [f, d]), ([a, c], [e, f], [b]), ([f], [c], [e, a, d])]
    prompt_end, reply_end = end if seq2seq else end[:0], end if seq2seq or frame.encoder else end[:0]
    return [
        TokenPair(
            np.concatenate([start, *prompt, prompt_end]),
            np.concatenate([*chosen, reply_end]),
            np.concatenate([*rejected, reply_end]),
            Origin("the self-check", index, "row"),
            {},
        )
        for index, (prompt, chosen, rejected) in enumerate(pairs)
    ]


class SelfCheck:
    """Run it under the autocast that training uses. With several ranks, `everywhere` says whether all agree."""

    def __init__(
        self,
        scorer: Scorer,
        pairs: Sequence[TokenPair],
        device: torch.device,
        everywhere: Callable[[bool], bool] = bool,
    ) -> None:
        self.scorer, self.pairs, self.device, self.everywhere = scorer, pairs, device, everywhere
        self.plan = Plan.of_pairs(pairs, scorer.pad_id)
        self.dtype = compute_dtype(scorer.base, device)
        self._logit_size = 0.0
        with evaluating(scorer.model):
            self.alone = torch.cat([self._alone(row) for row in range(2 * len(pairs))])

    def choose(self, against_packing: str | None = None) -> Verdict:
        """Set the scorer to the fastest layout that is right. If none is, the verdict's difference is not `ok`."""
        notes: list[str] = []
        native = support.needs_own_forward(self.scorer)
        reason = native or against_packing or support.obstacle_to_packing(self.scorer)
        if reason is None:
            difference, reason = self._try_packed(notes)
            if self.everywhere(reason is None):
                assert difference is not None
                # On every rank or on none, because under FSDP a pass is a series of collective calls.
                if self.everywhere(products_are_faster(self.device, self.dtype)):
                    difference = self._try_products(difference, notes)
                return Verdict(Layout.PACKED, difference, None, notes)
            reason = reason or "the packed pass failed its check on another rank"
        if native is None:
            difference = self.measure(Layout.PADDED)
            if self.everywhere(difference.ok):
                return Verdict(Layout.PADDED, difference, reason, notes)
            notes.append("Its head does more than a linear layer, so whole logits are kept, which takes more memory.")
        return Verdict(Layout.NATIVE, self.measure(Layout.NATIVE), reason, notes)

    def _try_packed(self, notes: list[str]) -> tuple[Difference | None, str | None]:
        """The packed layout's difference, and the reason not to use it, if there is one."""
        try:
            difference = self.measure(Layout.PACKED)
        except Exception as error:  # whatever a model that is not built for this may raise
            if is_out_of_memory(error):
                raise
            if error.args == (ROUTE_KEY,):
                return None, "its layers do not pass the tree on to their attention"
            return None, f"a packed pass raised {type(error).__name__}: {error}"
        route = self.scorer.last_route
        assert route is not None
        if reason := support.obstacle_seen(self.scorer, route):
            return difference, reason
        if not difference.ok:
            return difference, f"packed scores differ from unpacked ones by up to {difference.largest:.3g}"
        if (varlen := find_varlen(self.device, self.dtype)) is not None:
            fault = varlen_fault(varlen, self.plan, route, self.device, self.dtype)
            if fault is None:
                self.scorer.use(Layout.PACKED, Kernels(varlen))
            else:
                notes.append(f"Variable-length attention {fault}, so the portable attention is used.")
        return difference, None

    def _try_products(self, with_sdpa: Difference, notes: list[str]) -> Difference:
        """Products round attention scores to bf16, which a model with very large scores does not bear."""
        difference = self.measure(Layout.PACKED, Kernels(products=True))
        if difference.ok:
            return difference
        notes.append("Attention by matrix products rounds too coarsely for this model, so the slower SDPA is used.")
        self.scorer.use(Layout.PACKED)
        return with_sdpa

    def measure(self, layout: Layout, kernels: Kernels | None = None) -> Difference:
        self.scorer.use(layout, kernels)
        with evaluating(self.scorer.model):
            scores = self.scorer.run(Work(self.plan), self.device).float().cpu()
        if self.scorer.task == "reward":
            return self._compare(scores[:, 0])
        return self._compare(scores[self.plan.targets.rows, self.plan.targets.columns - 1])

    def measure_left(self) -> Difference | None:
        """The model's own forward pass on a batch padded on the left, as `PrefPadCollator` would make it."""
        if self.scorer.base.config.is_encoder_decoder or self.scorer.virtual_tokens:
            return None
        plan = Plan.of_pairs(self.pairs, self.scorer.pad_id, left=True)
        arrays = {"input_ids": plan.input_ids, "attention_mask": plan.real, "position_ids": positions(plan.real)}
        inputs = {name: torch.from_numpy(array).long().to(self.device) for name, array in arrays.items()}
        with evaluating(self.scorer.model):
            logits = self.scorer.model(**inputs, use_cache=False).logits
        if self.scorer.task == "reward":
            return self._compare(logits[:, 0].float().cpu())
        return self._compare(_log_probs(logits[plan.targets.rows, plan.targets.columns - 1], plan.targets.ids))

    def _alone(self, row: int) -> Tensor:
        model, targets = self.scorer.model, self.plan.targets
        ids = torch.from_numpy(self.plan.sequences[row])[None].to(self.device)
        where, wanted = targets.positions[targets.rows == row], targets.ids[targets.rows == row]
        if self.scorer.task == "dpo" and self.scorer.base.config.is_encoder_decoder:
            prompt, reply = ids[:, : where[0]], ids[:, where[0] :].contiguous()
            return _log_probs(
                model(input_ids=prompt, labels=reply, use_cache=False).logits[0, where - where[0]], wanted
            )
        logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits[0]
        if self.scorer.task == "reward":
            return logits.float().cpu()
        self._logit_size = max(self._logit_size, logits[-1].amax().abs().item())
        return _log_probs(logits[-ids.shape[1] :][where - 1], wanted)

    def _compare(self, scores: Tensor) -> Difference:
        gaps = (scores - self.alone).abs()
        spread = self.alone.square().mean().sqrt() if self.scorer.task == "reward" else self.alone.std()
        tf32 = self.dtype == torch.float32 and self.device.type != "cpu" and _tf32_allowed()
        share, constant = _TOLERANCE.get(torch.float16 if tf32 else self.dtype, _TOLERANCE[torch.float32])
        # GPT-2's logits lie near -100, where bf16 takes steps of 0.5.
        constant += torch.finfo(self.dtype).eps / 4 * self._logit_size
        return Difference(gaps.max().item(), gaps.mean().item(), share * spread.item() + constant)


def varlen_fault(
    varlen: Callable[..., Any], plan: Plan, route: Route, device: torch.device, dtype: torch.dtype
) -> str | None:
    """Compare outputs and gradients with plain attention on each path, at every head shape that the model has.

    It runs apart from the model, so that it adds nothing to the gradients and makes no collective call.
    """
    tree, random = plan.tree, torch.Generator().manual_seed(0)
    # The model's window would not bite on so short a probe.
    for call in {call._replace(window=call.window and 5) for call in route.calls}:
        shapes = [(call.heads, call.head_dim), (call.key_heads, call.head_dim), (call.key_heads, call.value_dim)]
        shapes.append((call.heads, call.value_dim))
        *inputs, weights = (torch.randn(len(tree.input_ids), *shape, generator=random).to(dtype) for shape in shapes)
        with torch.enable_grad(), torch.autocast(device.type, enabled=False):
            exact = [tensor.float().requires_grad_() for tensor in inputs]
            expected = _attention_by_path(exact, tree.paths, call.window)
            wanted = [expected, *torch.autograd.grad(expected, exact, weights.float())]
            try:
                leaves = [tensor.to(device, copy=True).requires_grad_() for tensor in inputs]
                output = TreeAttention(tree, device, Kernels(varlen))(*leaves, window=call.window)
                found = [output, *torch.autograd.grad(output, leaves, weights.to(device))]
            except (RuntimeError, TypeError, ValueError) as error:
                return f"raised {type(error).__name__}: {error}"
        for name, got, want in zip(["output", *["gradient"] * 3], found, wanted, strict=True):
            if not (got.detach().float().cpu() - want.detach()).norm() <= 0.03 * want.detach().norm():
                return f"gave a wrong {name}"
    return None


def compute_dtype(model: Any, device: torch.device) -> torch.dtype:
    """The coarsest floating-point type that a forward pass goes through."""
    used = [model.dtype, *(getattr(module, "compute_dtype", None) for module in model.modules())]
    if torch.is_autocast_enabled(device.type):
        used.append(torch.get_autocast_dtype(device.type))
    return next((dtype for dtype in (torch.bfloat16, torch.float16) if dtype in used), torch.float32)


def _attention_by_path(inputs: list[Tensor], paths: list[np.ndarray], window: int | None) -> Tensor:
    query, _, value = inputs
    output = query.new_zeros(*query.shape[:2], value.shape[2])
    for path in map(torch.from_numpy, paths):
        seen = torch.ones(len(path), len(path), dtype=torch.bool).tril().triu(1 - (window or len(path)))
        q, k, v = (tensor[path].transpose(0, 1) for tensor in inputs)
        attended = F.scaled_dot_product_attention(q, k, v, attn_mask=seen, enable_gqa=True)
        output = output.index_copy(0, path, attended.transpose(0, 1))
    return output


def _log_probs(logits: Tensor, ids: np.ndarray) -> Tensor:
    return logits.float().log_softmax(-1).gather(1, torch.from_numpy(ids)[:, None].to(logits.device))[:, 0].cpu()


def _tf32_allowed() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """No dropout and no gradients; each module gets its mode back."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(modes[0][1])  # transformers swaps its kernels here, and some for inference have no backward pass
        for module, training in modes:
            module.training = training
