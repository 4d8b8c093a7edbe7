"""A model's forward pass on a planned batch: per-token log-probs for DPO, or one reward for each sequence.

`Scorer` wraps `forward` on the model instance, inside any PEFT, DDP or FSDP wrapper, and steps in only for calls that
carry a `Work`. What it returns has the padded batch's shape, so TRL's losses and metrics run unchanged.
"""

import functools
import types
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import numpy as np
import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.utils.rnn import pad_sequence
from transformers.modeling_outputs import BaseModelOutput, SequenceClassifierOutput
from transformers.utils import ModelOutput

from prefpad.collate.pad import round_up
from prefpad.collate.plan import Plan
from prefpad.encode.limits import position_limit
from prefpad.modeling import dispatch
from prefpad.modeling.attention import Kernels
from prefpad.modeling.head import LogitMap, TokenScores, chunked_head, scores_from_logits
from prefpad.modeling.work import WORK_KEY, Work

Head = Callable[[Tensor, Tensor, Tensor | None, Tensor, LogitMap], TokenScores]


class Layout(StrEnum):
    PACKED = "packed"  # one row; the head reads the wanted hidden states alone
    PADDED = "padded"  # rows padded on the right; the same head
    NATIVE = "native"  # rows padded on the right, through the model's own forward pass


@dataclass
class TokenOutput(ModelOutput):
    """`[2 * pairs, width - 1]` tensors that are zero where no token is scored."""

    log_probs: Tensor | None = None
    entropy: Tensor | None = None
    log_sum_sq_probs: Tensor | None = None
    mean_logits: Tensor | None = None
    is_top1: Tensor | None = None
    aux_loss: Tensor | None = None


class Scorer:
    def __init__(
        self, model: Any, task: str, pad_id: int, head: Head = chunked_head, autocast: Callable[[], Any] = nullcontext
    ) -> None:
        """`model` is a transformers model, or a PEFT model around one. `task` is "dpo" or "reward"."""
        self.model = model
        self.base = (
            model.get_base_model() if hasattr(model, "peft_config") and hasattr(model, "get_base_model") else model
        )
        self.config = self.base.config.get_text_config()
        self.task, self.pad_id, self.head = task, pad_id, head
        self.layout = Layout.NATIVE
        self.device = torch.device("cpu")  # follows each batch
        self.kernels = Kernels()
        self.last_route: dispatch.Route | None = None
        self.virtual_tokens = self.base is not model and model.active_peft_config.is_prompt_learning
        self.attention_modules = dispatch.attention_modules(self.base)
        self._own_forward = own_forward = self.base.forward
        # A copy of the model must run on its own weights, so the wrapper calls a method with the `self` that it gets.
        unbound = own_forward.__func__ if getattr(own_forward, "__self__", None) is self.base else None

        @functools.wraps(type(self.base).forward)
        def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            work = kwargs.pop(WORK_KEY, None)
            if work is not None and module is self.base and (task == "reward" or kwargs.get("labels") is not None):
                with autocast():
                    return self._score(work, kwargs)
            return unbound(module, *args, **kwargs) if unbound else own_forward(*args, **kwargs)

        self.base.forward = types.MethodType(forward, self.base)

    def use(self, layout: Layout, kernels: Kernels | None = None) -> None:
        self.layout, self.kernels = layout, kernels or Kernels()
        if layout is Layout.PACKED:
            dispatch.add_hooks(self.attention_modules)

    def run(self, work: Work, device: torch.device, model: Any = None) -> Tensor:
        """Per-token log-probs `[rows, width - 1]` or rewards `[rows, 1]`, through all of the model's wrappers."""
        ids, mask = (torch.from_numpy(array).long().to(device) for array in (work.plan.input_ids, work.plan.real))
        inputs = {"input_ids": ids, "attention_mask": mask, "use_cache": False, WORK_KEY: work}
        model = self.model if model is None else model
        return model(**inputs).logits if self.task == "reward" else model(**inputs, labels=ids).log_probs

    def _score(self, work: Work, given: dict[str, Any]) -> ModelOutput:
        self.device = given["attention_mask"].device
        plan, (rows, width) = work.part, work.plan.input_ids.shape
        if self.task == "reward":
            rewards = self._rewards(work, given)
            (logits,) = work.place([rewards], [work.rows], (rows, 1))
            return SequenceClassifierOutput(logits=logits)
        scores, aux_loss = self._token_scores(work, given)
        index = [work.rows[plan.targets.rows], plan.targets.columns - 1]
        return TokenOutput(*work.place(scores, index, (rows, width - 1)), aux_loss=aux_loss)

    def _token_scores(self, work: Work, given: dict[str, Any]) -> tuple[TokenScores, Tensor | None]:
        plan, targets = work.part, work.part.targets
        ids = self._tensor(targets.ids)
        if self.base.config.is_encoder_decoder:
            return scores_from_logits(self._decoder_logits(plan), ids), None
        routed = {"output_router_logits": True} if given.get("output_router_logits") else {}
        if self.layout is Layout.NATIVE:
            inputs, slots = self._padded(plan, given)
            output = self._own_forward(**inputs, **routed)
            logits = self._select(output.logits, _pick(slots, targets.rows, targets.positions - 1))
            return scores_from_logits(logits, ids.to(logits.device)), getattr(output, "aux_loss", None)
        output, slots = self._backbone(work, given, routed)
        # Replies that start alike, or that several pairs share, have their common tokens scored once.
        _, first, repeat = np.unique(_pick(slots, targets.rows, targets.positions), True, True)
        before = _pick(slots, targets.rows[first], targets.positions[first] - 1)
        scores = self._lm_head(self._select(output.last_hidden_state, before), self._tensor(targets.ids[first]))
        spread = self._tensor(repeat).to(scores.log_probs.device)
        return TokenScores(*(column[spread] for column in scores)), self._aux_loss(output, slots) if routed else None

    def _rewards(self, work: Work, given: dict[str, Any]) -> Tensor:
        plan = work.part
        if self.layout is not Layout.NATIVE:
            output, slots = self._backbone(work, given, {})
            # The token that transformers reads: the last that is not the model's pad token.
            ends = [np.flatnonzero(ids != self.config.pad_token_id).max(initial=0) for ids in plan.sequences]
            last = _pick(slots, np.arange(len(slots)), np.array(ends))
            return self.base.score(self._select(output.last_hidden_state, last))
        inputs, _ = self._padded(plan, given)
        if not self.base.config.is_encoder_decoder:
            return self._own_forward(**inputs).logits
        # T5 and BART pool at the last EOS, and refuse a batch whose rows hold different numbers of them.
        counts = np.array([(ids == self.config.eos_token_id).sum() for ids in plan.sequences])
        groups = [self._tensor(np.flatnonzero(counts == count)) for count in np.unique(counts)]
        parts = [
            self._own_forward(inputs["input_ids"][g], inputs["attention_mask"][g], use_cache=False) for g in groups
        ]
        return torch.cat([part.logits for part in parts])[torch.cat(groups).argsort()]

    def _backbone(self, work: Work, given: dict[str, Any], extra: dict[str, Any]) -> tuple[Any, list[np.ndarray]]:
        """The backbone's output, and where each sequence's tokens stand in it once flattened."""
        if self.layout is Layout.PADDED:
            inputs, slots = self._padded(work.part, given)
            return self.base.base_model(**inputs, **extra), slots
        tree = work.part.tree
        self.last_route = route = dispatch.Route(work.attention(self.device, self.kernels))
        inputs = {
            "input_ids": self._tensor(tree.input_ids)[None],
            "position_ids": self._tensor(tree.position_ids)[None],
        }
        # A mask of ones says that the row holds no padding; some models would otherwise scan it for the pad id.
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        with dispatch.without_masks(self.config):
            return self.base.base_model(**inputs, **extra, use_cache=False, **{dispatch.ROUTE_KEY: route}), tree.paths

    def _padded(self, plan: Plan, given: dict[str, Any]) -> tuple[dict[str, Any], list[np.ndarray]]:
        if self.virtual_tokens:  # PEFT has already put them in front, so its inputs must be used as they are
            names = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "past_key_values", "cache")
            inputs = {name: given[name] for name in names if given.get(name) is not None}
            width = inputs["inputs_embeds" if "inputs_embeds" in inputs else "input_ids"].shape[1]
            columns = [np.flatnonzero(real) + width - len(real) for real in plan.real]
        else:
            inputs = self._pad_right(plan.sequences, plan.multiple)
            width = inputs["input_ids"].shape[1]
            columns = [np.arange(len(ids)) for ids in plan.sequences]
        return {**inputs, "use_cache": False}, [row * width + found for row, found in enumerate(columns)]

    def _pad_right(self, sequences: list[np.ndarray], multiple: int | None) -> dict[str, Any]:
        lengths = np.array([len(ids) for ids in sequences])
        width = min(round_up(lengths.max(), multiple), max(position_limit(self.config) or np.inf, lengths.max()))
        mask = np.arange(width) < lengths[:, None]
        ids = np.full(mask.shape, self.pad_id)
        ids[mask] = np.concatenate(sequences)
        return {"input_ids": self._tensor(ids), "attention_mask": self._tensor(mask.astype(np.int64))}

    def _decoder_logits(self, plan: Plan) -> Tensor:
        """A row's unscored start is the encoder's input, which is encoded once however many replies it has."""
        starts = (plan.real & (plan.scored.cumsum(axis=1) == 0)).sum(axis=1)
        prompts = {ids[:start].tobytes(): ids[:start] for ids, start in zip(plan.sequences, starts, strict=True)}
        numbers = {key: number for number, key in enumerate(prompts)}
        which = self._tensor(
            np.array([numbers[ids[:n].tobytes()] for ids, n in zip(plan.sequences, starts, strict=True)])
        )
        inputs = self._pad_right(list(prompts.values()), plan.multiple)
        encoded = self.base.get_encoder()(**inputs).last_hidden_state
        replies = [torch.from_numpy(ids[start:]) for ids, start in zip(plan.sequences, starts, strict=True)]
        logits = self._own_forward(
            encoder_outputs=BaseModelOutput(last_hidden_state=encoded[which.to(encoded.device)]),
            attention_mask=inputs["attention_mask"][which],
            labels=pad_sequence(replies, batch_first=True, padding_value=-100).to(self.device),
            use_cache=False,
        ).logits
        rows = plan.targets.rows
        return self._select(logits, rows * logits.shape[1] + plan.targets.positions - starts[rows])

    def _lm_head(self, hidden: Tensor, targets: Tensor) -> TokenScores:
        head = self.base.get_output_embeddings()
        with align_module_device(head):
            # With FSDP's offload, the shards lie in host memory.
            weight, bias = (
                p.full_tensor().to(hidden.device) if isinstance(p, DTensor) else p for p in (head.weight, head.bias)
            )
            logit_map = LogitMap.of(self.config, getattr(head, "unpadded_rows", None))
            return self.head(hidden.to(weight.device), weight, bias, targets.to(weight.device), logit_map)

    def _aux_loss(self, output: Any, slots: list[np.ndarray]) -> Tensor:
        """The load-balancing loss counts a token once for each sequence that holds it, as a padded batch would."""
        from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

        if not output.router_logits:
            return output.last_hidden_state.new_zeros((), dtype=torch.float32)
        tokens = self._tensor(np.concatenate(slots))
        layers = tuple(logits[tokens.to(logits.device)] for logits in output.router_logits)
        return load_balancing_loss_func(layers, layers[0].shape[-1], self.config.num_experts_per_tok)

    def _select(self, states: Tensor, slots: np.ndarray) -> Tensor:
        return states.flatten(0, 1).index_select(0, torch.from_numpy(slots).to(states.device))

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)


def _pick(slots: list[np.ndarray], rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
    starts = np.cumsum([0, *map(len, slots)])
    return np.concatenate(slots)[starts[rows] + positions]
