"""The `Learner`: it plans micro-batches of groups into passes, scores them, and takes an objective's gradient.

A micro-batch that is too large takes several passes, yet its loss is always shown all of it, with the other passes'
scores as constants. Each pass then gives exactly its own part of the gradient, and the last one gives the loss and the
metrics of the whole micro-batch.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from prefpad import ranks
from prefpad.core.groups import Group, samples_of
from prefpad.engine.passes import upload
from prefpad.engine.reference import Reference
from prefpad.engine.runner import Runner
from prefpad.engine.step import MicroBatches, Step, for_inference
from prefpad.objectives.base import Metric, Objective, Scored, Together

# What training on a token costs, counted in forward passes. With LoRA it is 2, and recomputing every layer adds 1.
_TRAINING_COST = 2.5


@dataclass(frozen=True)
class Loop:
    """What a training loop has put around the model. The defaults are those of a bare model in one process."""

    model: nn.Module | None = None  # its outermost wrapper
    backward: Callable[[Tensor], None] = Tensor.backward
    around_pass: Callable[[bool], AbstractContextManager[object]] = lambda is_last: nullcontext()
    accumulation: int | None = None  # the micro-batches of the whole step, if these are only some of them
    reuses_reference: bool = False  # whether these groups will come again


class Evaluated(NamedTuple):
    scored: Scored
    metrics: dict[str, Metric]

    def detached(self) -> "Evaluated":
        """A graph that outlives its backward pass would keep some of its activations."""
        metrics = {
            name: metric._replace(columns=tuple(c.detach() if isinstance(c, Tensor) else c for c in metric.columns))
            for name, metric in self.metrics.items()
        }
        scored = replace(self.scored, policy=self.scored.policy.detached())
        return Evaluated(scored, metrics)


class Update(NamedTuple):
    """`exact` is False if a micro-batch was divided, and a loss that `may_couple` its groups turned out to do so."""

    loss: Tensor
    batches: list[Evaluated]
    exact: bool = True


@dataclass
class Learner:
    """With `rescores`, every micro-batch that is divided is scored whole before any part of it gets its gradient."""

    policy: Runner
    objective: Objective
    reference: Reference | None = None
    rescores: bool = False

    def plan(self, batches: MicroBatches) -> Step:
        """The passes of a training step. Every rank gets as many."""
        runner = self.policy
        plan = runner.training_plan
        assert plan is not None
        objective = self.objective
        together = Together.MICRO_BATCH if self.rescores else objective.together
        return Step(
            runner,
            batches,
            plan,
            divide=objective.coupling is None,
            routers=objective.aux_loss_enabled,
            constants_first=self._should_score_constants_first(batches, plan.split),
            rescore_groups=together is not Together.NOTHING,
            rescore_batches=together is Together.MICRO_BATCH,
        )

    def forward_backward(self, batches: MicroBatches, loop: Loop | None = None) -> Update:
        """Adds the gradient of the step's loss to the weights'. Averaged over the ranks, it is that of one process."""
        loop = loop or Loop()
        runner = self.policy
        weights, balance_weights = self._weights(batches, loop.accumulation or len(batches))
        step = self.plan(batches)
        done: list[Evaluated] = []
        totals = []
        checks: dict[int, _SplitCheck] = defaultdict(_SplitCheck)
        with self._fast():
            references = self._reference_scores(step, remember=loop.reuses_reference)
            step.score_ahead(partial(runner.run, statistics=bool(step.rescored)))
            runner.tokens_trained += sum(runner.slots.count(planned.work.samples) for planned in step.ahead)
            passes = step.walk(partial(runner.run, through=loop.model, statistics=True))
            for planned in step.passes:
                with loop.around_pass(planned is step.passes[-1]):
                    found = next(passes)
                    scored = pooled(
                        self.objective, [Scored(batches[n], found[n], references[n]) for n in planned.batches]
                    )
                    terms = []
                    for number, batch in zip(planned.batches, scored, strict=True):
                        if self.objective.may_couple and planned.divided and planned.counts and not step.rescored:
                            checks[number].watch(step.places(planned.work, number), batch.policy.values)
                        loss = self.objective(batch)
                        term = loss.total * weights[number] + loss.balance * balance_weights[number]
                        terms.append(term if planned.counts else 0 * term)
                        if planned.last:
                            done.append(Evaluated(batch, loss.metrics).detached())
                            totals.append(terms[-1].detach())
                    loop.backward(torch.stack(terms).sum())
        # Every rank divides the same micro-batches, so either all of them make this collective call or none does.
        exact = not checks or ranks.everywhere(all(check.exact() for check in checks.values()))
        return Update(torch.stack(totals).sum(), done, exact)

    @torch.no_grad()
    def score(self, batches: MicroBatches, *, statistics: bool = False) -> list[Scored]:
        """Without gradients, by the policy and by any reference that the objective needs."""

        def use(step: Step) -> list[Scored]:
            policy = step.scores(partial(self.policy.run, statistics=statistics))
            return list(map(Scored, batches, policy, self._reference_scores(step, remember=True)))

        with self._fast():
            return pooled(self.objective, for_inference(self.policy, batches, use))

    @torch.no_grad()
    def reference_logps(self, groups: Sequence[Group], *, remember: bool) -> Scored:
        """The reference's scores alone, which also stand in the policy's place."""
        reference = self.reference
        assert reference is not None
        (scores,) = for_inference(reference.runner, [groups], lambda step: step.scores_by(reference, remember))
        return Scored(groups, scores, scores.values)

    def _weights(self, batches: MicroBatches, accumulation: int) -> tuple[list[float], list[float]]:
        """What each micro-batch's summed loss is multiplied by, and its load-balancing loss. Fillers alone get 0."""
        real = [[group for group in batch if not group.filler] for batch in batches]
        mine = np.array([list(map(self.objective.count, real)), list(map(len, real))])
        everyone = ranks.gather(mine)
        counts, groups = everyone.mean(axis=0)
        divisors = counts.sum() if self.objective.divides_by_step else counts * accumulation
        return ((mine[0] > 0) / np.maximum(divisors, 1e-9)).tolist(), (mine[1] / (groups * accumulation)).tolist()

    def _should_score_constants_first(self, batches: MicroBatches, budget: int | None) -> bool:
        """Whether the samples that need no gradient get passes of their own. All ranks agree.

        On the tree they share their prompts, but their replies go through the backward pass. They must go first if a
        micro-batch may be divided, or if its load-balancing loss would count them.
        """
        if all(sample.needs_gradient for sample in samples_of(batches[0])):
            return False
        counts = []
        for samples in map(samples_of, batches):
            trained = [sample for sample in samples if sample.needs_gradient]
            constant = [sample for sample in samples if not sample.needs_gradient]
            counts.append(list(map(self.policy.slots.count, (samples, trained, constant))))
        together, alone, apart = ranks.gather(counts).transpose(2, 0, 1)
        if self.objective.aux_loss_enabled or together.max() > (budget or np.inf):
            return True
        live = self.objective.needs_reference
        return apart.sum() * (1 + live) < (together - alone).sum() * (_TRAINING_COST + live)

    def _reference_scores(self, step: Step, *, remember: bool) -> Sequence[Tensor | None]:
        if not self.objective.needs_reference:
            return [None] * len(step.batches)
        assert self.reference is not None
        return [scores.values for scores in step.scores_by(self.reference, remember)]

    @contextmanager
    def _fast(self) -> Iterator[None]:
        with self.policy.fast(), nullcontext() if self.reference is None else self.reference.runner.fast():
            yield


def pooled(objective: Objective, batches: list[Scored]) -> list[Scored]:
    """With the sums that the objective needs from all ranks, which cross in one call."""
    mine = []
    for batch in batches:
        if (sums := objective.to_pool(batch)) is None:
            return batches
        mine.append(sums * (not batch.groups[0].filler))
    return [replace(batch, pooled=sums) for batch, sums in zip(batches, ranks.add(torch.stack(mine)), strict=True)]


def logged_metrics(batches: Sequence[Evaluated]) -> list[dict[str, tuple[float, float]]]:
    """Each micro-batch's totals and counts over all ranks. They leave the device in one copy, and cross together."""
    columns = [column for batch in batches for metric in batch.metrics.values() for column in metric.columns]
    tensors = [column.detach().float() for column in columns if isinstance(column, Tensor)]
    copies = iter(torch.cat(tensors).cpu().double().split([len(tensor) for tensor in tensors]))
    mine = []
    for scored, metrics in batches:
        counted = np.array([not group.filler for group in scored.groups])
        kept = {}
        for name, metric in metrics.items():
            arrays = [next(copies).numpy() if isinstance(column, Tensor) else column for column in metric.columns]
            kept[name] = [array[counted[metric.owners]] for array in arrays]
        mine.append(kept)
    logged = []
    for batch, everyone in zip(batches, zip(*ranks.gather_objects(mine), strict=True), strict=True):
        values = {}
        for name, metric in batch.metrics.items():
            parts = [kept[name] for kept in everyone if name in kept]
            values[name] = metric.combine(*map(np.concatenate, zip(*parts, strict=True)))
        logged.append({name: (float(total), float(count)) for name, (total, count) in values.items() if count})
    return logged


@dataclass
class _SplitCheck:
    """Dividing a micro-batch is exact if no group's gradient depends on the others' scores. This finds that out."""

    applied: Tensor | None = None  # the loss's gradient at each score, in the pass that computed that score
    final: Tensor | None = None  # the same in the last pass, where all scores are known

    def watch(self, places: np.ndarray, scores: Tensor) -> None:
        (index,) = upload(scores.device, places)

        def note(gradient: Tensor) -> None:
            applied = torch.zeros_like(gradient) if self.applied is None else self.applied
            self.applied = applied.index_copy_(0, index, gradient[index])
            self.final = gradient

        if scores.requires_grad:
            scores.register_hook(note)

    def exact(self) -> bool:
        """A gradient that is not finite passes here, and is dealt with at the end of the step."""
        if self.applied is None or self.final is None:
            return True
        close = (self.applied - self.final).abs().amax() <= 1e-5 * self.final.abs().amax()
        return bool(close | ~self.final.isfinite().all())
