"""What an objective is given, what it returns, and what it must say about itself."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from prefpad.core.groups import Group
from prefpad.data.records import DataKind
from prefpad.engine.passes import Scores, upload

REFERENCE = "reference"  # in `Group.per_reply`: reference log-probs that were computed beforehand
IN_REPLY = "in_reply"  # in `Group.values`: which of the group's scores are of a reply's tokens, if not all
GIVEN = {"setting": False}  # marks an objective's field that is not one of a trainer's settings


class Together(Enum):
    """What must have been scored before any part of it can be given its gradient."""

    NOTHING = auto()
    GROUP = auto()
    MICRO_BATCH = auto()


class Metric(NamedTuple):
    """A figure for the log. Each column has an entry for each of `owners`, which numbers the micro-batch's groups.

    The columns of all ranks are joined on the host, where `combine` gives a total and the count to divide it by. With a
    count of 0, the figure is left out.
    """

    columns: tuple[Tensor | np.ndarray, ...]
    owners: np.ndarray
    combine: Callable[..., tuple[float, float]]


def mean(totals: Tensor, owners: np.ndarray, counts: np.ndarray | None = None) -> Metric:
    """The sum of `totals` over that of `counts`, which are all 1 unless given."""
    return Metric((totals, np.ones(len(owners)) if counts is None else counts), owners, sums)


def sums(totals: np.ndarray, counts: np.ndarray) -> tuple[float, float]:
    return totals.sum(), counts.sum()


class Loss(NamedTuple):
    total: Tensor  # summed, and so yet to be divided by the objective's `count`
    metrics: dict[str, Metric]
    balance: Tensor | float = 0.0  # a mixture of experts' weighted load-balancing loss, which is a mean already

    def mean(self, count: int) -> Tensor:
        return self.total / max(count, 1) + self.balance


@dataclass(frozen=True)
class Scored:
    """A micro-batch with its scores. Its replies are numbered through, group after group.

    `pooled` is the sum over all ranks of what the objective's `to_pool` gave.
    """

    groups: Sequence[Group]
    policy: Scores
    reference: Tensor | None = None
    pooled: Tensor | None = None

    @cached_property
    def owners(self) -> np.ndarray:
        """Each reply's group."""
        return np.repeat(np.arange(len(self.groups)), [group.replies for group in self.groups])

    @cached_property
    def firsts(self) -> np.ndarray:
        """Each group's first reply."""
        return np.flatnonzero(np.diff(self.owners, prepend=-1))

    @cached_property
    def reply_of_score(self) -> np.ndarray:
        numbered = [
            (first + sample.reply, len(sample.targets))
            for first, group in zip(self.firsts, self.groups, strict=True)
            for sample in group.samples
        ]
        return np.repeat(*np.transpose(numbered))

    @cached_property
    def in_reply(self) -> np.ndarray:
        if IN_REPLY not in self.groups[0].values:
            return np.ones(len(self.reply_of_score), dtype=bool)
        return np.concatenate([group.values[IN_REPLY] for group in self.groups])

    @cached_property
    def lengths(self) -> np.ndarray:
        """The scored tokens of each reply."""
        return np.bincount(self.reply_of_score[self.in_reply], minlength=len(self.owners))

    @cached_property
    def token_logps(self) -> Tensor:
        """`[replies, tokens]`, from the left, and 0 after a reply's end."""
        return self.by_reply(self.policy.values)

    @cached_property
    def logps(self) -> Tensor:
        return self.token_logps.sum(-1)

    @cached_property
    def ref_logps(self) -> Tensor:
        if self.reference is not None:
            return self.by_reply(self.reference).sum(-1)
        stored = [group.per_reply[REFERENCE][: group.replies] for group in self.groups]
        return self.tensor(np.concatenate(stored, dtype=np.float32))

    @cached_property
    def statistics(self) -> Tensor:
        """`[3, replies]`: the sums of the tokens' entropies and mean logits, and how many were the likeliest."""
        policy = self.policy
        assert policy.entropy is not None and policy.mean_logits is not None and policy.is_top1 is not None
        return self.by_reply(torch.stack([policy.entropy, policy.mean_logits, policy.is_top1]).detach()).sum(-1)

    def by_reply(self, flat: Tensor) -> Tensor:
        """Scores are summed along rows, because CUDA's atomic adds would let equal scores give unequal sums."""
        return take(flat, self._layout)

    def layout(self, kept: np.ndarray, columns: np.ndarray | None = None, width: int = 1) -> Tensor:
        """For `take`: a row of the `kept` scores for each reply, in the given `columns` or else from the left."""
        places = np.flatnonzero(kept)
        rows = self.reply_of_score[places]
        if columns is None:
            columns = np.arange(len(rows)) - np.searchsorted(rows, rows)
        index = np.full((len(self.owners), max(columns.max(initial=0) + 1, width)), len(kept))
        index[rows, columns] = places
        return self.tensor(index)

    def tensor(self, array: np.ndarray) -> Tensor:
        """An array of the host's, beside the scores."""
        return upload(self.policy.values.device, array)[0]

    @cached_property
    def _layout(self) -> Tensor:
        return self.layout(self.in_reply)


def take(flat: Tensor, layout: Tensor) -> Tensor:
    """The scores at the places in `layout`. The place after the last score gives 0."""
    return F.pad(flat.float(), (0, 1)).index_select(-1, layout.flatten()).unflatten(-1, layout.shape)


@dataclass(frozen=True, kw_only=True)
class Objective:
    """A loss with its settings, which have the names that they have in a trainer or its config."""

    precompute_ref_logps: bool = False
    aux_loss_enabled: bool = False  # whether a mixture of experts' load-balancing loss is added
    router_aux_loss_coef: float = 0.0

    divides_by_step: ClassVar[bool] = False  # whether the loss is a mean over the step, and not over each micro-batch
    may_couple: ClassVar[bool] = False  # whether `together` is a guess, which the gradients have to confirm
    spans_ranks: ClassVar[bool] = False  # whether it averages over the micro-batches that the ranks take together

    @property
    def name(self) -> str:
        """As a saved run records it."""
        return type(self).__name__.lower()

    @property
    def kind(self) -> DataKind:
        """The examples that it reads."""
        return DataKind.PAIRS

    @property
    def in_trl(self) -> bool:
        """Whether TRL has this loss too, so that its code can stand in for ours."""
        return True

    @property
    def unknown(self) -> str | None:
        """The name of a loss that is asked for, and for which there is no formula here."""
        return None

    @property
    def has_reference(self) -> bool:
        return False

    @property
    def needs_reference(self) -> bool:
        """Whether the reference model has to be run."""
        return self.has_reference and not self.precompute_ref_logps

    @property
    def logs_mean(self) -> bool:
        """Whether the log-probs in the log are means over a reply's tokens, or else their sums."""
        return False

    @property
    def coupling(self) -> str | None:
        """Why a group's gradient depends on the other groups of its micro-batch, or None."""
        return "the MoE auxiliary loss is taken over the whole batch" if self.aux_loss_enabled else None

    @property
    def together(self) -> Together:
        return Together.MICRO_BATCH if self.coupling else Together.GROUP

    @property
    def pools_metrics(self) -> bool:
        """Whether a logged figure is the mean over all items since the last, and not over micro-batches as in TRL."""
        return False

    @property
    def movable(self) -> bool:
        """Whether the step's loss stays the same when a group moves to another micro-batch."""
        return self.coupling is None and self.unknown is None

    def prepare(self, group: Group) -> Group:
        """The group with the samples and the scored tokens that this loss reads."""
        return group

    def count(self, groups: Sequence[Group]) -> int:
        """What the summed loss is divided by."""
        return len(groups)

    def to_pool(self, scored: Scored) -> Tensor | None:
        """Sums that the loss needs from all ranks. They may read only the samples that need no gradient."""
        return None

    def rewards(self, scored: Scored) -> Tensor | None:
        """For each reply, the score by which the log compares it with others."""
        return None

    def reference_logps(self, scored: Scored) -> Tensor:
        """For each reply, what is stored if the reference is run beforehand."""
        return scored.ref_logps

    def loss(self, scored: Scored) -> Loss:
        raise NotImplementedError

    def __call__(self, scored: Scored) -> Loss:
        loss = self.loss(scored)
        groups = np.arange(len(scored.groups))
        tokens = [sum(len(sample.ids) for sample in group.samples if sample.needs_gradient) for group in scored.groups]
        loss.metrics["num_tokens"] = Metric((np.array(tokens),), groups, lambda tokens: (tokens.sum(), 1))
        if not self.aux_loss_enabled or (balance := scored.policy.aux_loss) is None:
            return loss
        loss.metrics["aux_loss"] = mean(balance.expand(len(groups)), groups)
        return loss._replace(balance=self.router_aux_loss_coef * balance[0])
