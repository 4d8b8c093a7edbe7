"""The one loop that scores micro-batches: for training, evaluation, a reference, and calls from other people's code.

Small micro-batches share a pass, and a large one is divided among several. Either way, the caller gets each
micro-batch's scores whole. Those that a later pass will compute are zero until then.
"""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np
import torch

from prefpad import ranks
from prefpad.core.groups import Group, samples_of
from prefpad.core.tree import merge_neighbours
from prefpad.engine.memory.plan import Plan
from prefpad.engine.passes import Pass, RandomState, Scores, upload
from prefpad.engine.reference import Reference
from prefpad.engine.runner import Runner
from prefpad.engine.scorer import CallArguments

T = TypeVar("T")
MicroBatches = Sequence[Sequence[Group]]
RunPass = Callable[[Pass], Scores]


@dataclass(frozen=True, eq=False)
class PlannedPass:
    """A pass holds some micro-batches whole, or a part of one that is `divided`."""

    work: Pass
    batches: list[int]
    divided: bool = False
    last: bool = True  # whether its micro-batches are complete after it
    counts: bool = True  # False where a rank repeats a part, only to make as many passes as the others


class Step:
    """Some micro-batches, and the passes that a plan makes of them. Those `ahead` come first, and have no gradient."""

    def __init__(
        self,
        runner: Runner,
        batches: MicroBatches,
        plan: Plan,
        *,
        divide: bool = True,
        routers: bool = False,
        training: bool = True,
        same_passes_on_all_ranks: bool = True,
        constants_first: bool = False,
        rescore_groups: bool = False,
        rescore_batches: bool = False,
    ) -> None:
        """With `constants_first`, the samples that need no gradient are scored ahead.

        So are all parts of a micro-batch that is divided, with `rescore_batches`, or of one whose groups are, with
        `rescore_groups`. Each part then meets the true scores of the others when its gradient is taken.
        """
        self.runner = runner
        self.plan = plan
        self.training = training
        self.same_passes_on_all_ranks = same_passes_on_all_ranks
        # Scores are filed by sample, so each place gets a sample of its own.
        self.batches = [[group.part(map(copy, group.samples)) for group in batch] for batch in batches]
        samples = [sample for batch in self.batches for sample in samples_of(batch)]
        sizes = runner.scorer.head.sizes(samples)
        ends = np.cumsum(sizes)
        self._spans = dict(zip(samples, zip(ends - sizes, ends, strict=True), strict=True))
        self._bounds = [0, *(self._spans[batch[-1].samples[-1]][1] for batch in self.batches)]
        self._known: Scores | None = None
        self._draws: dict[PlannedPass, RandomState] = {}

        self.ahead: list[PlannedPass] = []
        trained = self.batches
        if constants_first:
            self.ahead, _ = self._plan(self._with_need(False), divide=True, routers=False)
            trained = self._with_need(True)
        self.passes, cut = self._plan(trained, divide=divide, routers=routers)
        self.rescored = [
            planned
            for planned in self.passes
            if planned.divided and (rescore_batches or (rescore_groups and cut[planned.batches[0]]))
        ]
        self.ahead += self.rescored

    def score_ahead(self, run: RunPass) -> None:
        with torch.no_grad():
            for planned in self.ahead:
                if planned in self.rescored:
                    self._draws[planned] = RandomState.of(self.runner.scorer.device)
                self._known = self._run(planned, run, self._known)

    def walk(self, run: RunPass) -> Iterator[dict[int, Scores]]:
        """Runs a pass each time it is advanced, and yields the scores of the micro-batches that the pass touched.

        The scores of earlier passes are constants by then.
        """
        for planned in self.passes:
            if planned in self._draws:  # so that dropout drops what it did ahead
                self._draws[planned].restore()
            known = self._run(planned, run, self._known)
            self._known = known.detached()
            yield {number: self._of_batch(known, number, index) for index, number in enumerate(planned.batches)}

    def scores(self, run: RunPass) -> list[Scores]:
        """All at once, and in one graph."""
        known = None
        found: dict[int, Scores] = {}
        for planned in self._distinct_passes():
            known = self._run(planned, run, known)
            found |= {number: self._of_batch(known, number, index) for index, number in enumerate(planned.batches)}
        return [found[number] for number in range(len(self.batches))]

    def scores_by(self, reference: Reference, remember: bool) -> list[Scores]:
        """The reference runs the same passes as the policy, so equal weights give exactly equal scores."""
        with reference.scoring([planned.work for planned in self._distinct_passes()], remember=remember) as run:
            return self.scores(run)

    def places(self, work: Pass, batch: int = 0) -> np.ndarray:
        """Where a pass's scores stand, counted from the start of a micro-batch."""
        return np.concatenate([np.arange(*self._spans[sample]) for sample in work.samples]) - self._bounds[batch]

    def _distinct_passes(self) -> list[PlannedPass]:
        return list(dict.fromkeys([*self.ahead, *self.passes]))

    def _run(self, planned: PlannedPass, run: RunPass, known: Scores | None) -> Scores:
        self.runner.latest_pass = planned.work, 0  # a reference's pass is sized by this runner's plan too
        scores = run(planned.work)
        (places,) = upload(scores.values.device, self.places(planned.work))
        return scores.filed(places, self._bounds[-1], known)

    def _of_batch(self, known: Scores, number: int, index: int) -> Scores:
        """`index` is the micro-batch's place in the latest pass."""
        own = known.each(lambda field: field[self._bounds[number] : self._bounds[number + 1]])
        return own if known.aux_loss is None else own._replace(aux_loss=known.aux_loss[index : index + 1])

    def _with_need(self, gradient: bool) -> list[list[Group]]:
        return [
            [group.part(sample for sample in group.samples if sample.needs_gradient == gradient) for group in batch]
            for batch in self.batches
        ]

    def _plan(self, batches: MicroBatches, *, divide: bool, routers: bool) -> tuple[list[PlannedPass], np.ndarray]:
        """The passes, and for each micro-batch whether any rank has cut one of its groups."""
        plan = self.plan
        slots = self.runner.slots
        budget = plan.split if divide else None
        largest = plan.largest if budget and plan.largest else budget
        # Two replies share most of their tokens, so training gains little from dividing them.
        pieces = [slots.pieces(batch, largest, indivisible=2 if self.training else 1) for batch in batches]
        parts = [slots.split(batch, budget, 1, largest) for batch in pieces]
        mine = [
            [slots.count(samples_of(batch)), len(own), len(in_pieces) > len(batch)]
            for batch, in_pieces, own in zip(batches, pieces, parts, strict=True)
        ]
        tokens, counts, cut = (ranks.gather(mine) if self.same_passes_on_all_ranks else np.array([mine])).T
        room = min(plan.merge or tokens.max(), plan.split or tokens.max() * len(batches)) if self.runner.packed else 0
        passes = []
        for numbers in merge_neighbours(tokens.T, room):
            needed = int(counts[numbers].max())
            if needed == 1:
                sizes = [len(samples_of(batches[number])) for number in numbers] if routers else []
                groups = [group for number in numbers for group in batches[number]]
                passes.append(PlannedPass(Pass(groups, slots.multiple, sizes), numbers))
                continue
            (number,) = numbers
            own = (
                parts[number] if len(parts[number]) == needed else slots.split(pieces[number], budget, needed, largest)
            )
            repeats = needed - len(own)
            for index, part in enumerate([own[0]] * repeats + own):
                last = index == needed - 1
                passes.append(PlannedPass(Pass(part, slots.multiple), numbers, True, last, counts=index >= repeats))
        return passes, cut.any(axis=1)


def for_inference(runner: Runner, batches: MicroBatches, use: Callable[[Step], T], *, routers: bool = False) -> T:
    """`use` scores the step without gradients. If memory runs out, it is called again with smaller passes."""

    def attempt() -> T:
        plan = runner.plan_inference()
        options = {"divide": not routers, "routers": routers, "same_passes_on_all_ranks": runner.sharded}
        return use(Step(runner, batches, plan, training=False, **options))

    return runner.retrying(attempt, training=False, divisible=not routers)


def score_call(runner: Runner, groups: Sequence[Group], given: CallArguments, *, routers: bool) -> Scores:
    """Scores a call of the model that has already come through its wrappers, with the arguments `given`.

    With gradients, each of several passes runs again in the backward pass, so that any loss gets its right gradient.
    A shortage of memory then makes the whole training step start over.
    """
    run = partial(runner.run, given=given, statistics=True)
    if not torch.is_grad_enabled():
        return for_inference(runner, [groups], lambda step: step.scores(run), routers=routers)[0]
    plan = runner.plan_for_one_graph(samples_of(groups))
    step = Step(runner, [groups], plan, divide=not routers, routers=routers, same_passes_on_all_ranks=runner.sharded)
    return step.scores(partial(run, recompute=len(step.passes) > 1))[0]
