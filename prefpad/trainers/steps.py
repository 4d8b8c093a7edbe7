"""An optimizer step: on the `Learner`, or one micro-batch at a time through code that must see each."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from enum import Enum, auto
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback
from transformers.training_args import OptimizerNames

from prefpad import compat, ranks
from prefpad.core.groups import Group
from prefpad.data.records import DataKind, Origin
from prefpad.engine.memory.plan import reserved_bytes
from prefpad.errors import PrefPadError
from prefpad.models.sharding import uses_fsdp2
from prefpad.models.weights import local_part
from prefpad.notices import say, warn
from prefpad.objectives.base import Scored
from prefpad.trainers.batches import Batch, count_groups, id_keys, raise_errors_of
from prefpad.trainers.engines import Engines
from prefpad.training.learner import Evaluated, Loop, Update, logged_metrics, pooled

StockStep = Callable[[nn.Module, Batch], Tensor]

_MOST_SKIPS = 10  # steps in a row whose loss is not finite, under a gradient scaler
_COUPLED = (
    "The loss makes a pair's gradient depend on the others in its batch. This step starts over, and from now on a "
    "batch that is split runs each of its passes twice, which is exact but slower. A smaller batch avoids that."
)


class Mode(Enum):
    FAST = auto()  # the `Learner` runs our objective on all of a step's micro-batches
    SERVED = auto()  # TRL's `training_step` runs on each, and the engine answers the calls of the model
    STOCK = auto()  # TRL alone


class Decision(NamedTuple):
    mode: Mode
    reason: str | None = None  # why it is not the fast one


class Steps:
    def __init__(self, trainer: Trainer, engines: Engines) -> None:
        self.trainer = trainer
        self.engines = engines
        self.totals: Counter[str] = Counter()
        self._rescores = False
        self._ends_with_dummy = False
        self._dummy_tokens = 0
        self._on_dummy = False  # while code that sees each micro-batch has one
        self.begin_run()

    def begin_run(self) -> None:
        self._waiting: list[Batch] = []
        self._accumulated: list[Batch] = []
        self._skipped: list[int] = []
        self._planned = False
        self._steps_in_backward = False

    def decide(self) -> Decision:
        """The one place where a trainer's mode is decided."""
        if self.engines.uses_stock_trl:
            return Decision(Mode.STOCK, "training takes TRL's own path")
        reason = self._why_served()
        return Decision(Mode.FAST if reason is None else Mode.SERVED, reason)

    def may_move_examples(self) -> bool:
        """Whether ranks may swap examples to even out their work. A subclass's loss may depend on who has which."""
        engines = self.engines
        own_loss = compat.overridden(self.trainer, *compat.LOSS_METHODS) or engines.why_trls_loss()
        return engines.objective().movable and not own_loss and engines.scores_rows_alone

    def expect(self, batches: list[Batch]) -> None:
        """These are the next step's micro-batches. If nothing has to see each, all are run when the last one comes."""
        raise_errors_of(batches)
        self._ends_with_dummy = bool(batches) and getattr(batches[-1], "dummy", False)
        if self.engines.objective().divides_by_step:
            mine = (batches[-1]["labels"][:, 1:] != -100).sum().item() if self._ends_with_dummy else 0
            self._dummy_tokens = int(ranks.gather(mine).sum())
        self._plan()
        self.engines.require_even_images(batches)
        self._waiting = list(batches) if self.decide().mode is Mode.FAST else []

    def tokens_in_step(self, counted: Tensor | int | None) -> Tensor | int | None:
        """What TRL's code divides a token's loss by. The Trainer has `counted` those of the dummies too."""
        if counted is None or not self.engines.objective().divides_by_step:
            return counted
        return torch.tensor(torch.inf) if self._on_dummy else counted - self._dummy_tokens

    def training_step(self, model: nn.Module, inputs: Batch, stock: StockStep) -> Tensor:
        trainer = self.trainer
        if any(inputs is batch for batch in self._waiting[:-1]):
            return torch.zeros((), device=trainer.args.device).as_subclass(_FiniteZero)
        if self._waiting and inputs is self._waiting[-1]:
            batches = self._waiting
        else:
            raise_errors_of(batches := [inputs])
        self._waiting = []
        self._plan()
        model.train()  # before the fused operations go in, because transformers applies its Hub kernels anew here
        if callable(getattr(trainer.optimizer, "train", None)):
            trainer.optimizer.train()
        tokens = None
        if self.engines.uses_stock_trl:
            update = self._attempt(model, batches, stock)
        else:
            update, tokens = self._run_with_retries(model, batches, stock)
        self._accumulated = [] if trainer.accelerator.sync_gradients else [*self._accumulated, *batches]
        self._conclude(batches, update, tokens)
        self._record(update.batches)
        return update.loss

    def loss_of(self, scored: Scored) -> Tensor:
        """One micro-batch's mean loss, for an evaluation or for code that must see each. Its metrics are logged."""
        objective = self.engines.objective()
        real = 0 if self._on_dummy else len(scored.groups)
        state = self.trainer.accelerator.gradient_state
        # An evaluation's last batch is filled up with repeated examples. TRL counts them in its own losses' metrics.
        if not self.trainer.model.training and state.end_of_dataloader and state.remainder > 0 and not objective.in_trl:
            real = state.remainder - self.trainer.accelerator.process_index * len(scored.groups)
        scored = replace(scored, groups=[replace(group, filler=at >= real) for at, group in enumerate(scored.groups)])
        loss = objective(scored if scored.pooled is not None else pooled(objective, [scored])[0])
        self._record([Evaluated(scored, loss.metrics)])
        return loss.mean(objective.count(scored.groups))

    def _record(self, batches: Sequence[Evaluated]) -> None:
        pools = self.engines.objective().pools_metrics
        for metrics in logged_metrics(batches) if batches else ():
            compat.record_metrics(self.trainer, metrics, pooled=pools)

    def _why_served(self) -> str | None:
        trainer = self.trainer
        if names := compat.overridden(trainer, *compat.BATCH_METHODS, *compat.LOOP_METHODS):
            return f"{type(trainer).__name__} overrides `{names[0]}`"
        if reason := self.engines.why_trls_loss():
            return reason
        for callback in trainer.callback_handler.callbacks:
            if getattr(callback.on_substep_end, "__func__", None) is not TrainerCallback.on_substep_end:
                return f"{type(callback).__name__} has an `on_substep_end`"
        if trainer.is_deepspeed_enabled or self._steps_in_backward:
            return "the optimizer steps inside the backward pass"
        return None if ranks.data_parallel(trainer.accelerator) else "the run is not plain data parallelism"

    def _plan(self) -> None:
        """The plan is made at a run's first step, when the optimizer and the wrappers hold their memory."""
        self.engines.check()
        if self.engines.uses_stock_trl or (self._planned and self.engines.policy.training_plan is not None):
            return
        trainer = self.trainer
        runner = self.engines.policy
        self._planned = True
        self.engines.forget_unused()
        lomo = trainer.args.optim in (OptimizerNames.LOMO, OptimizerNames.ADALOMO)
        self._steps_in_backward = lomo or compat.steps_in_backward(trainer.model)
        has_state = bool(getattr(trainer.optimizer, "state", None))
        plan = runner.plan_training(reserved_bytes(trainer.model.parameters(), has_state))
        reason = self.decide().reason or (None if runner.packed else "they are padded")
        merging = f"Micro-batches run one at a time, because {reason}" if reason else "Micro-batches share passes"
        say(f"{merging}: {plan}." if trainer.args.gradient_accumulation_steps > 1 else f"{plan[0].upper()}{plan[1:]}.")

    def _run_with_retries(self, model: nn.Module, batches: list[Batch], stock: StockStep) -> tuple[Update, int]:
        """The step starts over if memory runs out, or if dividing a micro-batch was not exact. Counts its tokens."""
        runner = self.engines.policy
        restore_metrics = compat.metrics_snapshot(self.trainer)
        again: list[Batch] = []

        def attempt() -> tuple[Update, int]:
            for earlier in again:
                self._attempt(model, [earlier], stock)
                restore_metrics()
            before = runner.tokens_trained
            return self._attempt(model, batches, stock), runner.tokens_trained - before

        def undo() -> None:  # part of a gradient may have been added, so the earlier micro-batches must be run again
            again[:] = self._accumulated
            restore_metrics()
            model.zero_grad(set_to_none=True)

        divisible = not self.engines.objective().coupling
        run = partial(runner.retrying, attempt, training=True, divisible=divisible, undo=undo)
        update, tokens = attempt() if self._steps_in_backward else run()  # an update cannot be taken back
        if update.exact:
            return update, tokens
        warn(_COUPLED)
        self._rescores = True
        undo()
        return run()

    def _attempt(self, model: nn.Module, batches: list[Batch], stock: StockStep) -> Update:
        if self._uses_fsdp2:
            model.set_requires_gradient_sync(True)  # type: ignore[operator]  # or each rank keeps whole gradients
        counts = self._examples(batches)
        if self.decide().mode is not Mode.FAST or (read := self.engines.read_everywhere(batches)) is None:
            with self.engines.serving(fast=True):
                return Update(self._one_at_a_time(model, batches, counts, stock), [])
        marked = [
            [replace(group, filler=not count) for group in batch] for batch, count in zip(read, counts, strict=True)
        ]
        return self._on_the_learner(model, marked)

    def _on_the_learner(self, model: nn.Module, batches: list[list[Group]]) -> Update:
        trainer = self.trainer

        @contextmanager
        def around_pass(is_last: bool) -> Iterator[None]:
            with self._reducing(model, is_last), trainer.maybe_activation_offload_context:
                yield

        accumulation = trainer.current_gradient_accumulation_steps
        loop = Loop(model, trainer.accelerator.backward, around_pass, accumulation, self.engines.will_reuse_reference())
        update = replace(self.engines.learner(), rescores=self._rescores).forward_backward(batches, loop)
        if (every := trainer.args.torch_empty_cache_steps) and trainer.state.global_step % every == 0:
            clear_device_cache()
        return update

    def _one_at_a_time(self, model: nn.Module, batches: list[Batch], counts: list[int], stock: StockStep) -> Tensor:
        """Where the ranks have different numbers of examples, each one's loss is weighted by its share."""
        losses = []
        for batch, mine, everyone in zip(batches, counts, ranks.gather(counts).T, strict=True):
            self._on_dummy = not mine
            weight = mine * len(everyone) / everyone.sum()
            uneven = compat.with_uneven_ranks(self.trainer, weight) if len(set(everyone)) > 1 else nullcontext()
            with uneven, self._reducing(model, batch is batches[-1]):
                losses.append(stock(model, batch))
        self._on_dummy = False
        return torch.stack(losses).sum()

    @cached_property
    def _uses_fsdp2(self) -> bool:
        return uses_fsdp2(self.trainer)

    def _examples(self, batches: list[Batch]) -> list[int]:
        """A rank that has run out of data gets a dummy micro-batch, which counts as empty.

        That always comes last in its step, so we find it by its position if a subclass has rebuilt it.
        """
        ends_with_dummy = self._ends_with_dummy and self.trainer.accelerator.sync_gradients
        kind = self.engines.objective().kind
        counts = []
        for batch in batches:
            dummy = getattr(batch, "dummy", False) or (ends_with_dummy and batch is batches[-1])
            examples = getattr(batch, "examples", 0) if kind is DataKind.SUPERVISED else 0  # a row is a sample there
            counts.append(0 if dummy else examples or max(count_groups(batch, kind), 1))
        return counts

    def _reducing(self, model: nn.Module, last: bool) -> AbstractContextManager[None]:
        """DDP reduces gradients in the last pass alone. FSDP does in each, so that they stay sharded."""
        return nullcontext() if last or self.trainer.is_fsdp_enabled else self.trainer.accelerator.no_sync(model)

    def _conclude(self, batches: list[Batch], update: Update, tokens: int | None) -> None:
        """Count what was computed, and let no rank apply a loss or a gradient that is not finite."""
        trainer = self.trainer
        scaler = trainer.accelerator.scaler
        scaled = scaler is not None and scaler.is_enabled()  # a scaler expects infinite gradients, and skips them
        watched = trainer.model.parameters() if trainer.accelerator.sync_gradients and not scaled else ()
        gradients = [
            part for weight in watched if weight.grad is not None and (part := local_part(weight.grad)).numel()
        ]
        largest = torch.nn.utils.get_total_norm(gradients, torch.inf).to(update.loss.device) if gradients else 0
        finite = bool((update.loss + 0 * largest).isfinite())
        padded = sum(batch[key].numel() for batch in batches for key in id_keys(batch))
        mine = [padded if tokens is None else tokens, padded, sum(self._examples(batches)), not finite]
        *counts, bad = ranks.gather(mine).sum(axis=0).tolist()
        names = ("tokens/computed", "tokens/padded", f"{self.engines.objective().kind.noun}s")
        self.totals.update(dict(zip(names, counts, strict=True)))
        if not bad:
            return
        step = trainer.state.global_step + 1
        bad_loss = not update.loss.isfinite()
        what = f"The loss is {update.loss.item()}" if bad_loss else "The gradient is not finite"
        found = (bad_loss, not finite, f"{what} at step {step}, on {self._suspects(batches, update)}.")
        *_, problem = max(ranks.gather_objects(found), key=lambda told: told[:2])
        streak = len({step, *self._skipped} & set(range(step - _MOST_SKIPS + 1, step + 1)))
        if not scaled or streak == _MOST_SKIPS:
            raise PrefPadError(
                f"{problem} {f'That is {streak} steps in a row' if scaled else 'The step was not applied'}. Look at "
                "these rows; if they are sound, lower the learning rate, or use bf16 in place of fp16."
            )
        gradient = next(p.grad for p in trainer.model.parameters() if p.grad is not None)
        gradient.fill_(torch.inf)  # the scaler goes by the gradients, which an infinite loss may leave finite
        if step not in self._skipped:
            self._skipped = [*self._skipped[-_MOST_SKIPS:], step]
            self.totals["steps/skipped"] += 1
            warn(f"{problem} The gradient scaler skips this step.")

    def _suspects(self, batches: list[Batch], update: Update) -> str:
        """The rows with a score that is not finite, or all of them if each score is."""
        origins: list[Origin] = []
        for scored, _ in update.batches:
            values = scored.policy.values if scored.reference is None else scored.policy.values + scored.reference
            sizes = [int(self.engines.head.sizes(group.samples).sum()) for group in scored.groups]
            parts = zip(scored.groups, values.isfinite().cpu().split(sizes), strict=True)
            origins += [group.origin for group, finite in parts if not finite.all()]
        origins = origins or [origin for batch in batches for origin in getattr(batch, "origins", ())]
        return "; ".join(dict.fromkeys(map(str, origins))) or "this batch"


class _FiniteZero(Tensor):
    """The loss of a micro-batch that has not run yet. The Trainer would ask the device whether it is finite."""

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.isnan, torch.isinf):
            return torch.tensor(False)
        return Tensor.__torch_function__(func, (), args, kwargs)
