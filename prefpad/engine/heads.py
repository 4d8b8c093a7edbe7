"""What a model's last hidden states become: the log-probability of each scored token, or one reward a sequence.

Both heads have the same methods. `indices` runs on the host, and its first array lists the slots whose hidden states
are needed. The scores then come from those states (`read`), from the model's own logits (`from_logits`), or from an
encoder-decoder model (`through_decoder`). The self-check compares the scores with those that plain transformers
gives each sequence `alone`, and judges their difference against the scores' `spread`.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.overrides import TorchFunctionMode
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from prefpad.collate.images import IMAGES
from prefpad.compat import Forward
from prefpad.core.groups import Sample
from prefpad.engine.logprobs import Kernel, LogitMap, TokenScores, chunked_head, scores_from_logits
from prefpad.engine.passes import Padding, Scores, gather_rows, upload
from prefpad.notices import warn

_LIBRARIES = ("torch.", "deepspeed.", "accelerate.", "trl.", "prefpad.")
_warn_once = cache(warn)


class Alone(NamedTuple):
    """A sequence's scores from plain transformers, and the size of the logits that they were rounded with."""

    values: Tensor
    logit_size: float = 0.0


@dataclass(frozen=True)
class TokenHead:
    kernel: Kernel = chunked_head
    generates: ClassVar[bool] = True  # whether the model is a language model
    what: ClassVar[str] = "per-token log-probs"

    def sizes(self, samples: Sequence[Sample]) -> np.ndarray:
        """The number of each sample's scores."""
        return np.array([len(sample.targets) for sample in samples])

    def indices(self, config: PretrainedConfig, samples: Sequence[Sample], slots: list[np.ndarray]) -> list[np.ndarray]:
        """Replies that start alike, or that several groups share, have their common tokens scored once."""
        located = list(zip(samples, slots, strict=True))
        own = np.concatenate([path[sample.targets] for sample, path in located])
        before = np.concatenate([path[sample.targets - 1] for sample, path in located])
        ids = np.concatenate([sample.ids[sample.targets] for sample in samples])
        _, first, repeat = np.unique(own, return_index=True, return_inverse=True)
        return [before[first], ids[first], repeat]

    def read(self, model: PreTrainedModel, hidden: Tensor, indices: list[Tensor], statistics: bool) -> Scores:
        head = model.get_output_embeddings()
        logit_map = LogitMap.of(model.config.get_text_config(), getattr(head, "unpadded_rows", None))

        def score(states: Tensor, weight: Tensor, bias: Tensor | None) -> TokenScores:
            return self.kernel(states, weight, bias, indices[1].to(states.device), logit_map, statistics)

        if hooked := has_users_hook(head):
            _warn_once("The LM head has a hook, so it computes whole logits for the scored tokens, in more memory.")
        instead = _InsteadOfLinear(score)
        with nullcontext() if hooked else instead:
            output = head(hidden)
        if instead.scores is None:  # a hooked or quantized head has given whole logits
            return _repeated(scores_from_logits(logit_map(output), indices[1].to(output.device)), indices)
        return _repeated(instead.scores._replace(log_probs=output[:, 0]), indices)

    def from_logits(self, logits: Tensor, indices: list[Tensor]) -> Scores:
        wanted, ids = (index.to(logits.device) for index in indices[:2])
        return _repeated(scores_from_logits(logits.flatten(0, 1).index_select(0, wanted), ids), indices)

    def through_decoder(
        self, model: PreTrainedModel, forward: Forward, rows: Sequence[Sample], pad: Padding, device: torch.device
    ) -> Scores:
        """A row's unscored start is the encoder's input, which is encoded once however many replies it has."""
        starts = [int(row.targets.min(initial=len(row.ids))) for row in rows]
        prompts = {row.ids[:start].tobytes(): row.ids[:start] for row, start in zip(rows, starts, strict=True)}
        numbers = {key: number for number, key in enumerate(prompts)}
        which = np.array([numbers[row.ids[:start].tobytes()] for row, start in zip(rows, starts, strict=True)])
        replies = [torch.from_numpy(row.ids[start:]) for row, start in zip(rows, starts, strict=True)]
        labels = pad_sequence(replies, batch_first=True, padding_value=-100).numpy()
        wanted = np.concatenate([n * labels.shape[1] + row.targets - starts[n] for n, row in enumerate(rows)])
        ids = np.concatenate([row.ids[row.targets] for row in rows])
        arrays = (*pad(list(prompts.values())), which, labels)
        prompt_ids, mask, prompt_of, targets, *indices = upload(device, *arrays, wanted, ids, np.arange(len(ids)))
        encoded = model.get_encoder()(input_ids=prompt_ids, attention_mask=mask).last_hidden_state
        output = forward(
            encoder_outputs=BaseModelOutput(last_hidden_state=gather_rows(encoded, prompt_of)),
            attention_mask=mask[prompt_of],
            labels=targets,
            use_cache=False,
        )
        return self.from_logits(output.logits, indices)

    def alone(self, model: nn.Module, row: Sample, device: torch.device) -> Alone:
        ids = torch.from_numpy(row.model_ids)[None].to(device)
        where = torch.from_numpy(row.targets)
        if model.config.is_encoder_decoder:  # type: ignore[union-attr]
            prompt = ids[:, : where[0]]
            reply = ids[:, where[0] :].contiguous()
            logits = model(input_ids=prompt, labels=reply, use_cache=False).logits[0, where - where[0]]
            size = 0.0
        else:
            whole = _called_alone(model, row, device)
            logits = whole[-ids.shape[1] :][where - 1]
            size = whole[-1].amax().abs().item()
        return Alone(logits.float().log_softmax(-1).gather(1, ids[0, where, None].to(logits.device))[:, 0], size)

    def spread(self, scores: Tensor) -> float:
        return scores.std().item()


@dataclass(frozen=True)
class RewardHead:
    """Of a classifier with several labels, the reward is one `label`'s logit, or with `exclusive` its log-odds."""

    label: int | None = None
    exclusive: bool = False
    generates: ClassVar[bool] = False
    what: ClassVar[str] = "rewards"

    def sizes(self, samples: Sequence[Sample]) -> np.ndarray:
        return np.ones(len(samples), dtype=np.int64)

    def indices(self, config: PretrainedConfig, samples: Sequence[Sample], slots: list[np.ndarray]) -> list[np.ndarray]:
        """The token that transformers reads: the last that is not the model's pad token."""
        ends = [np.flatnonzero(row.ids != config.pad_token_id).max(initial=0) for row in samples]
        return [np.array([path[end] for path, end in zip(slots, ends, strict=True)])]

    def read(self, model: PreTrainedModel, hidden: Tensor, indices: list[Tensor], statistics: bool) -> Scores:
        return Scores(self._reward(model.score(hidden))[:, 0].to(indices[0].device))

    def from_logits(self, logits: Tensor, indices: list[Tensor]) -> Scores:
        return Scores(self._reward(logits)[:, 0].to(indices[0].device))

    def through_decoder(
        self, model: PreTrainedModel, forward: Forward, rows: Sequence[Sample], pad: Padding, device: torch.device
    ) -> Scores:
        """T5 and BART pool at the last EOS, and refuse a batch whose rows hold different numbers of them."""
        counts = np.array([(row.ids == model.config.eos_token_id).sum() for row in rows])
        groups = [np.flatnonzero(counts == count) for count in np.unique(counts)]
        padded = pad([row.ids for row in rows])
        ids, mask, order, *members = upload(device, *padded, np.concatenate(groups).argsort(), *groups)
        parts = [forward(ids[each], mask[each], use_cache=False).logits for each in members]
        return Scores(self._reward(torch.cat(parts)).to(order.device)[order, 0])

    def alone(self, model: nn.Module, row: Sample, device: torch.device) -> Alone:
        return Alone(self._reward(_called_alone(model, row, device)).float())

    def spread(self, scores: Tensor) -> float:
        return scores.square().mean().sqrt().item()

    def _reward(self, logits: Tensor) -> Tensor:
        if self.label is None:
            return logits
        before, own, after = logits.float().tensor_split([self.label, self.label + 1], -1)
        return own - torch.cat([before, after], -1).logsumexp(-1, keepdim=True) if self.exclusive else own


Head = TokenHead | RewardHead


class _InsteadOfLinear(TorchFunctionMode):
    """Lets the LM head be called as a module, while `score` takes the place of its matrix product.

    FSDP, ZeRO and offloading gather a weight and reduce its gradient only around its module's call.
    """

    def __init__(self, score: Callable[[Tensor, Tensor, Tensor | None], TokenScores]) -> None:
        super().__init__()
        self.score = score
        self.scores: TokenScores | None = None

    def __torch_function__(self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.linear:
            return func(*args, **(kwargs or {}))
        given = {"bias": None, **dict(zip(("input", "weight", "bias"), args, strict=False)), **(kwargs or {})}
        self.scores = self.score(given["input"], given["weight"], given["bias"])
        return self.scores.log_probs[:, None].clone()


def has_users_hook(head: nn.Module) -> bool:
    """Sharding and offloading hook the head too, but they do not look at its output."""
    hooks = (getattr(hook, "func", hook) for hook in head._forward_hooks.values())
    return any(not (getattr(hook, "__module__", None) or "").startswith(_LIBRARIES) for hook in hooks)


def _called_alone(model: nn.Module, row: Sample, device: torch.device) -> Tensor:
    ids = torch.from_numpy(row.model_ids)[None].to(device)
    images = {} if row.images is None else {IMAGES: row.images}
    return model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, **images).logits[0]


def _repeated(scores: TokenScores, indices: list[Tensor]) -> Scores:
    """A distinct token's scores, once for each sample that holds it."""
    repeat = indices[2]
    return Scores._make([*scores, None]).each(lambda field: field.to(repeat.device).index_select(0, repeat))
