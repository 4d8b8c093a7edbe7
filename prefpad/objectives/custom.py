"""The user's own loss: a plain function of `ScoredPairs`, whose columns follow the padded batch."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from prefpad.core.groups import Group, samples_of
from prefpad.data.records import Origin
from prefpad.data.values import is_missing, quoted
from prefpad.engine.passes import upload
from prefpad.errors import PrefPadError
from prefpad.objectives.base import GIVEN, take
from prefpad.objectives.dpo import Preference
from prefpad.objectives.pairs import Comparing, Figures, Pairs
from prefpad.objectives.reward import Reward

PADDED_IDS = "padded_ids"  # in `Group.per_reply`: the reply's row of the batch
COLUMNS = "columns"  # in `Group.values`: the row of the data that the group came from

_TRAINERS_OWN = ("loss", "grad_norm", "learning_rate", "epoch", "step", "num_tokens", "pairs")


@dataclass(frozen=True)
class Replies:
    """The chosen or the rejected side of a micro-batch.

    Attributes:
        token_logps: `[pairs, tokens]`, each token's log-probability under the policy, and 0 outside `mask`.
        mask: `[pairs, tokens]`, True for the tokens of the reply that are scored.
        ids: `[pairs, tokens]`, the tokens themselves. The first of a padded row is left out, as nothing predicts it.
    """

    token_logps: Tensor
    mask: Tensor
    ids: Tensor
    _reference: Tensor | None = field(default=None, repr=False)  # for each token, or only summed if precomputed

    @property
    def lengths(self) -> Tensor:
        """`[pairs]`, the number of scored tokens."""
        return self.mask.sum(dim=1)

    @property
    def logps(self) -> Tensor:
        """`[pairs]`, each reply's log-probability."""
        return self.token_logps.sum(dim=1)

    @property
    def mean_logps(self) -> Tensor:
        """`[pairs]`, the same for each token on average."""
        return self.logps / self.lengths.clamp(min=1)

    @property
    def ref_logps(self) -> Tensor:
        """`[pairs]`, each reply's log-probability under the reference."""
        known = self._known_reference()
        return known if known.ndim == 1 else known.sum(dim=1)

    @property
    def ref_token_logps(self) -> Tensor:
        """`[pairs, tokens]`, each token's log-probability under the reference, and 0 outside `mask`."""
        if (known := self._known_reference()).ndim == 1:
            raise PrefPadError(
                "`loss_fn` reads `ref_token_logps`, but `precompute_ref_log_probs` keeps only each reply's sum. "
                "Read `ref_logps`, or turn it off."
            )
        return known

    def _known_reference(self) -> Tensor:
        if self._reference is None:
            raise PrefPadError("`loss_fn` reads the reference's log-probs, but there is none. Drop `reference_free`.")
        return self._reference


@dataclass(frozen=True)
class Rewards:
    """The chosen or the rejected side of a reward model's micro-batch.

    Attributes:
        rewards: `[pairs]`, the model's output.
        lengths: `[pairs]`, the tokens of the prompt and the reply together.
    """

    rewards: Tensor
    lengths: Tensor


SideOfPairs = TypeVar("SideOfPairs", Replies, Rewards)


@dataclass(frozen=True)
class ScoredPairs(Generic[SideOfPairs]):
    """The one argument of a `loss_fn`."""

    chosen: SideOfPairs
    rejected: SideOfPairs
    _groups: Sequence[Group] = field(default=(), repr=False)  # each pair's

    def __len__(self) -> int:
        return len(self.chosen.lengths)

    @property
    def rows(self) -> Sequence[Mapping[str, Any]]:
        """For each pair, the columns of the row that it came from."""
        if not self._groups or COLUMNS not in self._groups[0].values:
            raise PrefPadError(
                "`loss_fn` reads the data's columns, but the batch has lost them, or some of its pairs. Code that "
                'rebuilds a batch must keep its pairs and its "source_rows" key.'
            )
        return [group.values[COLUMNS] for group in self._groups]

    def numbers(self, column: str, default: float | None = None) -> Tensor:
        """`[pairs]`, a column of the data as floats beside the scores. A row with no value gets `default`."""
        located = zip(self.rows, self._groups, strict=True)
        values = [_number(row, group.origin, column, default) for row, group in located]
        return upload(self.chosen.lengths.device, np.array(values, dtype=np.float32))[0]


LossFn = Callable[[ScoredPairs[Any]], Tensor | tuple[Tensor, Mapping[str, Tensor | float]]]


@dataclass(frozen=True, kw_only=True)
class _UsersLoss(Comparing):
    """The function may couple a micro-batch's pairs, so none is moved to another rank."""

    function: LossFn = field(metadata=GIVEN)
    may_couple: ClassVar[bool] = True

    @property
    def in_trl(self) -> bool:
        return False

    @property
    def movable(self) -> bool:
        return False

    def call(
        self, pairs: Pairs, side: Callable[..., SideOfPairs], per_reply: Sequence[Tensor]
    ) -> tuple[Tensor, Figures]:
        chosen = side(*map(pairs.chosen.of, per_reply))
        rejected = side(*map(pairs.rejected.of, per_reply))
        groups = [pairs.scored.groups[owner] for owner in pairs.owners]
        return _checked(self.function(ScoredPairs(chosen, rejected, groups)), pairs)


@dataclass(frozen=True, kw_only=True)
class CustomReward(_UsersLoss, Reward):
    def pair_losses(self, pairs: Pairs) -> tuple[Tensor, Figures]:
        scored = pairs.scored
        lengths = np.array([len(sample.ids) for sample in samples_of(scored.groups)])
        return self.call(pairs, Rewards, [scored.policy.values.float(), scored.tensor(lengths)])


@dataclass(frozen=True, kw_only=True)
class Custom(_UsersLoss, Preference):
    reference_free: bool = field(default=False, metadata=GIVEN)

    @property
    def name(self) -> str:
        return "custom"

    @property
    def reward(self) -> str:
        return "logps" if self.reference_free else "log_ratios"

    def pair_losses(self, pairs: Pairs) -> tuple[Tensor, Figures]:
        scored = pairs.scored
        ids = np.stack([row[1:] for group in scored.groups for row in group.per_reply[PADDED_IDS]])
        columns = np.concatenate([sample.offset + sample.targets - 1 for sample in samples_of(scored.groups)])
        layout = scored.layout(scored.in_reply, columns, ids.shape[1])
        fields = [take(scored.policy.values, layout), layout < len(columns), scored.tensor(ids)]
        if self.has_reference:
            fields.append(scored.ref_logps if scored.reference is None else take(scored.reference, layout))
        return self.call(pairs, Replies, fields)


def _checked(result: object, pairs: Pairs) -> tuple[Tensor, Figures]:
    losses, own = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not isinstance(losses, Tensor) or losses.shape != pairs.owners.shape or not isinstance(own, Mapping):
        raise PrefPadError(
            f"`loss_fn` returned {_described(result)}. It must return each pair's loss, here a tensor of shape "
            f"[{len(pairs.owners)}], alone or with a dict of metrics. The trainer takes the mean."
        )
    if pairs.scored.policy.values.requires_grad and not losses.requires_grad:
        raise PrefPadError("The result of `loss_fn` has no gradient. Compute it from the model's scores.")
    return losses, {name: _for_each_pair(name, value, losses) for name, value in own.items()}


def _for_each_pair(name: str, value: object, losses: Tensor) -> Tensor:
    if not isinstance(name, str) or name in _TRAINERS_OWN:
        raise PrefPadError(f"`loss_fn` returned a metric named {name!r}, which the log cannot take. Rename it.")
    if isinstance(value, int | float):
        return torch.full_like(losses, value)
    if not isinstance(value, Tensor) or value.shape not in ((), losses.shape):
        raise PrefPadError(
            f"The metric {name!r} of `loss_fn` is {_described(value)}; expected a number, or one for each pair."
        )
    return value.to(losses.device).expand_as(losses)


def _described(value: object) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_described, value))})"
    return f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"


def _number(row: Mapping[str, Any], origin: Origin, column: str, default: float | None) -> float:
    """A CSV file's numbers are text."""
    value = row.get(column)
    if is_missing(value) or value == "":
        if default is not None:
            return default
        if column in row:
            raise PrefPadError(f'{origin}: "{column}" is empty. Fill it, or give `numbers` a `default`.')
        raise PrefPadError(
            f'{origin}: `loss_fn` reads "{column}", but the row has {quoted(row) or "no column of its own"}. Add it, '
            "or give `numbers` a `default`. `load_pairs` needs it in `keep_columns`, and a prepared folder lacks it."
        )
    try:
        number = float({"true": 1, "false": 0}.get(value.lower(), value) if isinstance(value, str) else value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise PrefPadError(f'{origin}: "{column}" is {value!r:.60}; expected a number. Mend it, or read it in `rows`.')
    return number
