"""A trainer's policy and reference on the engine: checked once, and answering the calls that others make of them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from accelerate.utils import DynamoBackend, is_peft_model
from datasets import Dataset
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase, Trainer
from transformers.integrations import liger
from trl.models.utils import disable_gradient_checkpointing

from prefpad import compat, ranks
from prefpad.collate.images import IMAGES
from prefpad.collate.pad import round_up
from prefpad.core.groups import Group
from prefpad.data.records import DataKind
from prefpad.encode.images import ImageEncoder
from prefpad.encode.saved import REFERENCE
from prefpad.encode.table import id_columns
from prefpad.engine.check.support import obstacle_to_merging, rope_threshold, unfamiliar_adapter
from prefpad.engine.fusions import without_cuda_graphs
from prefpad.engine.heads import Head
from prefpad.engine.logprobs import LogitMap, TokenScores, chunked_head
from prefpad.engine.memory.plan import Limits, parse_budget
from prefpad.engine.reference import Reference
from prefpad.engine.runner import Runner
from prefpad.engine.scorer import Layout, Scorer, answering
from prefpad.engine.tower import FeatureCache, Tower, obstacle_to_tower
from prefpad.errors import PrefPadError
from prefpad.models.weights import as_reference
from prefpad.notices import say, warn
from prefpad.objectives.base import GIVEN, Objective, Scored
from prefpad.trainers.batches import KNOWN_KEYS, Batch, groups_of_batch
from prefpad.trainers.calls import answer_call, scores_by_calls
from prefpad.trainers.config import Options
from prefpad.trainers.data import column
from prefpad.training.learner import Learner

AnyObjective = TypeVar("AnyObjective", bound=Objective)


@dataclass
class Engines:
    """While `uses_stock_trl` is set, the engine stays out of the way, and TRL's own code calls the models.

    Models are looked up anew each time, because a script may give the trainer another one.
    """

    trainer: Trainer
    head: Head
    first_objective: Objective  # before the trainer's settings are applied
    tokenizer: PreTrainedTokenizerBase
    options: Options
    max_length: int | None
    warn_once: Callable[[str], None]
    uses_stock_trl: bool
    mismatch: str | None = None  # how the installed TRL's loss differs from the objective
    _runners: dict[nn.Module, Runner] = field(default_factory=dict)
    _checked: set[Runner] = field(default_factory=set)
    _reference: Reference | None = None
    _towers: Callable[[PreTrainedModel, bool], Tower] | None = None  # set if the data has images
    _compile_options: dict[str, object] | None = None

    def objective(self) -> Objective:
        """It is made anew for each use, because a callback may change the trainer's settings."""
        return with_settings(self.first_objective, self.trainer, self.trainer.args)

    def learner(self) -> Learner:
        objective = self.objective()
        return Learner(self.policy, objective, self.reference if objective.needs_reference else None)

    def why_trls_loss(self) -> str | None:
        """Why TRL's own code has to compute the loss, or None."""
        if name := self.objective().unknown:
            return f"prefpad has no formula for {name!r}"
        return self.mismatch and f"the installed TRL's loss is not the one that prefpad knows ({self.mismatch})"

    def read_everywhere(self, batches: Sequence[Batch]) -> list[list[Group]] | None:
        """The batches as groups. None if any rank has inputs that only the model's own forward pass understands."""
        objective = self.objective()
        keys = KNOWN_KEYS | ({"labels"} if objective.kind is DataKind.SUPERVISED else set())
        known = (batch for batch in batches if batch.keys() <= keys)
        read = [found for batch in known if (found := groups_of_batch(batch, objective, generates=self.head.generates))]
        return read if ranks.everywhere(len(read) == len(batches)) else None

    @property
    def policy(self) -> Runner:
        return self._runner(self.trainer.model)

    @property
    def runners(self) -> list[Runner]:
        models = (self.trainer.model, getattr(self.trainer, "ref_model", None))
        return [self._runner(model) for model in models if model is not None]

    @property
    def reference(self) -> Reference:
        """A separate model, or else the policy with its adapter off, or with the frozen copy of that adapter."""
        runner = self.runners[-1]
        shared = runner is self.policy and is_peft_model(model := runner.scorer.model)
        adapter = REFERENCE if shared and REFERENCE in model.peft_config else None
        if self._reference is None or (self._reference.runner, self._reference.adapter) != (runner, adapter):
            selected = [partial(as_reference, model)] if shared else []
            self._reference = Reference(runner, adapter, *selected)
        return self._reference

    @property
    def packed(self) -> bool:
        """Whether the self-check has run, and has found that every model can be packed."""
        return not self.uses_stock_trl and all(runner in self._checked and runner.packed for runner in self.runners)

    @property
    def scores_rows_alone(self) -> bool:
        """Whether it is known by now that no sequence's result depends on the other rows of its batch."""
        return not self.uses_stock_trl and (
            self.policy in self._checked or not unfamiliar_adapter(self.policy.scorer.model)
        )

    def set_up(self) -> None:
        """accelerate would compile each model as a whole, and so anew for every tree. We compile its layers."""
        if self.uses_stock_trl:
            return
        if reason := next(filter(None, (obstacle_to_merging(runner.scorer.model) for runner in self.runners)), None):
            self._stand_aside(reason)
            return
        plugin = self.trainer.accelerator.state.dynamo_plugin
        if plugin.backend != DynamoBackend.NO:
            options = {"backend": plugin.backend.value.lower(), "mode": plugin.mode, "options": plugin.options}
            asked = {key: value for key, value in options.items() if value not in (None, "default")}
            self._compile_options = without_cuda_graphs(asked)
            if self._compile_options != asked:
                say("Layers are compiled without CUDA graphs, which cannot be recorded inside a checkpointed layer.")
            plugin.backend = DynamoBackend.NO

    def check_lengths(self, datasets: list[object]) -> None:
        """Dynamic and long RoPE rescale all of a batch's positions once one of its sequences passes a threshold."""
        threshold = rope_threshold(self.trainer.model.config.get_text_config())
        if not threshold or (self.max_length or np.inf) <= threshold:
            return
        stored = [data for data in datasets if isinstance(data, Dataset) and "length" in data.column_names]
        if len(stored) == len(datasets) and all(column(data, "length").max() <= threshold for data in stored):
            return
        problem = (
            f"This model rescales all positions once any sequence in a batch passes {threshold} tokens, so a score "
            f"would depend on the other rows. Set `max_length` to {threshold}"
        )
        if self.options.self_check:
            raise PrefPadError(f"{problem}, or, to train anyway, set `self_check=False`.")
        self.warn_once(f"{problem} to avoid that.")

    def take_images(self, encoder: ImageEncoder) -> None:
        """Have the engine run the vision towers, or else stand aside. This comes before `set_up`."""
        scorers = [runner.scorer for runner in self.runners]
        reason = next(filter(None, (obstacle_to_tower(scorer.base) for scorer in scorers)), None)
        if names := compat.overridden(self.trainer, *compat.BATCH_METHODS, *compat.PIXEL_METHODS):
            reason = f"{type(self.trainer).__name__} overrides `{names[0]}`, which may read a batch's `pixel_values`"
        if reason or any(scorer.virtual_tokens for scorer in scorers):
            self._stand_aside(reason or "prompt tuning moves the places of the images' tokens")
            return
        cache = FeatureCache()
        self._towers = lambda model, sharded: Tower(model, encoder, cache, sharded)

    def refresh_towers(self) -> None:
        for runner in () if self.uses_stock_trl else self.runners:
            if runner.scorer.tower is not None:
                runner.scorer.tower.refresh(runner.scorer.model)

    def require_even_images(self, batches: list[Batch]) -> None:
        """On TRL's path, a rank with no image would skip the tower's collective calls, and the others would hang."""
        if (
            self.uses_stock_trl
            and self.policy.sharded
            and "vision_config" in self.policy.scorer.base.config.sub_configs
        ):
            shown = ranks.gather([IMAGES in batch or "pixel_values" in batch for batch in batches])
            if (shown != shown[0]).any():
                raise PrefPadError(
                    "One rank's batch has no image and another's has, which a sharded model cannot take on TRL's own "
                    "path. Give every row an image, or train with DDP."
                )

    def check(self, runners: list[Runner] | None = None) -> None:
        """Choose each model's layout, once, by comparing it with every sequence scored alone."""
        for runner in () if self.uses_stock_trl else runners or self.runners:
            if runner not in self._checked and not self.uses_stock_trl:
                self._check(runner, "the model" if runner is self.policy else "the reference model")
                self._checked.add(runner)

    def forget_unused(self) -> None:
        """Let go of a model that the trainer no longer has."""
        used = self.runners
        self._runners = {model: runner for model, runner in self._runners.items() if runner in used}
        self._checked &= set(used)
        self._reference = self._reference if self._reference and self._reference.runner in used else None

    @contextmanager
    def serving(self, runners: list[Runner] | None = None, *, fast: bool = False) -> Iterator[None]:
        """Calls of the models are packed inside the block. With `fast`, it must hold their backward pass too."""
        self.check(runners)
        runners = [] if self.uses_stock_trl else runners or self.runners
        answer = partial(answer_call, self.objective().kind, self.warn_once)
        with ExitStack() as stack:
            for runner in runners if fast else ():
                stack.enter_context(runner.fast())
            stack.enter_context(answering({runner.scorer.base: partial(answer, runner) for runner in runners}))
            yield

    def begin_epoch(self) -> None:
        self.refresh_towers()
        if not self.uses_stock_trl and self.objective().needs_reference:
            self.reference.share()

    def will_reuse_reference(self) -> bool:
        """Whether the present batch comes again, in a later epoch or evaluation."""
        state = self.trainer.state
        return not self.trainer.model.training or (state.epoch or 0) + 1 < state.num_train_epochs

    def scored_by_reference(self, batch: Batch, model: nn.Module | None = None, *, remember: bool = False) -> Scored:
        """On the engine if it can be, and otherwise by calling the reference, or the `model` that stands for it."""
        reference = self.reference
        own = self.trainer.model if self.trainer.ref_model is None else self.trainer.ref_model
        self.check([reference.runner])
        if model in (None, own) and not self.uses_stock_trl and (read := self.read_everywhere([batch])) is not None:
            return Learner(reference.runner, self.objective(), reference).reference_logps(read[0], remember=remember)
        groups = self._loosely(batch)
        kwargs = self.trainer.args.gradient_checkpointing_kwargs
        autocast = self.trainer.accelerator.autocast()
        with (
            torch.no_grad(),
            disable_gradient_checkpointing(self.trainer.model, kwargs),
            reference.selected(),
            autocast,
        ):
            scores = scores_by_calls(own if model is None else model, batch, groups, generates=True)
        return Scored(groups, scores, scores.values)

    def scored_by_calls(self, model: nn.Module, batch: Batch) -> Scored:
        """For our own objective, in code that must see each micro-batch and each call of the model."""
        objective = self.objective()
        reference = None
        if objective.needs_reference:
            reference = self.scored_by_reference(batch, remember=self.will_reuse_reference()).reference
        groups = self._loosely(batch)
        policy = scores_by_calls(
            model, batch, groups, generates=self.head.generates, routers=objective.aux_loss_enabled
        )
        return Scored(groups, policy, reference)

    def _loosely(self, batch: Batch) -> list[Group]:
        groups = groups_of_batch(batch, self.objective(), generates=self.head.generates, exact=False)
        if groups is None:
            raise PrefPadError(
                f"The loss cannot read a batch with the keys {sorted(batch)}. It needs `input_ids` and their masks, "
                "in the rows and shapes that `PrefPadCollator` gives."
            )
        return groups

    def _runner(self, model: nn.Module) -> Runner:
        if model not in self._runners:
            trainer = self.trainer
            options = self.options
            accelerator = self.trainer.accelerator
            unwrapped = accelerator.unwrap_model(model, keep_torch_compile=False)
            known = [runner for runner in self._runners.values() if runner.scorer.model is unwrapped]
            if not known:
                pad_id = self.tokenizer.pad_token_id
                budget = parse_budget(options.max_batch_tokens)
                scorer = Scorer(unwrapped, self.head, pad_id, accelerator.device, accelerator.autocast)
                multiple = trainer.args.pad_to_multiple_of
                offload = trainer.args.activation_offloading
                limits = Limits(budget, options.use_spare_memory, self.max_length, multiple, offload)
                sharded = (
                    trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or not ranks.data_parallel(accelerator)
                )
                known = [Runner(scorer, self.tokenizer, limits, sharded=sharded)]
            self._runners[model] = known[0]
        return self._runners[model]

    def _check(self, runner: Runner, role: str) -> None:
        model = runner.scorer.model
        args = self.trainer.args
        trained = runner is self.policy
        if self._towers is not None:
            runner.scorer.tower = self._towers(runner.scorer.base, runner.sharded)
        if trained and args.use_liger_kernel:  # the Trainer would put them in only after this check
            liger.apply_liger_kernel(model, args.liger_kernel_config)
        say(f"Checking that {role} scores a packed batch as it scores each sequence alone.")
        with compat.training_only(model, set(model.modules()), kernels=trained or None):
            verdict = runner.prepare(self._against_packing(), self._examples() if trained else None)
        largest = verdict.difference.largest
        right = ranks.everywhere(verdict.difference.ok)
        if verdict.training_fault or (not right and unfamiliar_adapter(model)):
            self._stand_aside(verdict.training_fault or f"with {unfamiliar_adapter(model)}, scores depend on the batch")
            return
        if not right:
            problem = (
                f"Even padded, {role} scores a batch differently from its sequences alone, by up to {largest:.3g}."
            )
            if self.options.self_check:
                raise PrefPadError(f"{problem} See `prefpad verify`; to train anyway, set `self_check=False`.")
            warn(problem)
        elif verdict.layout is Layout.PACKED:
            agreement = f"packed and unpacked {self.head.what} differ no more than rounding explains"
            say(f"Packing is on for {role}: {agreement}. {verdict.detail}")
        else:
            tell = warn if self.options.packing else say
            tell(f"Batches are padded for {role}: {verdict.reason}. {verdict.detail}".strip())
        if runner.scorer.tower is not None:
            runner.scorer.tower.refresh(model)
        for note in verdict.notes:
            self.warn_once(note)
        if self._compile_options is not None:
            runner.compile(self._compile_options)
            if not runner.scorer.layers:
                warn(f"`torch_compile` is ignored for {role}, whose layers are not of transformers' usual class.")

    def _stand_aside(self, reason: str) -> None:
        if self.head.generates and self.trainer.model.config.is_encoder_decoder:
            raise PrefPadError(f"This encoder-decoder model cannot be trained, because {reason}. Use plain LoRA.")
        self.uses_stock_trl = True
        unused = {"`max_batch_tokens`": self.options.max_batch_tokens, "`torch_compile`": self._compile_options}
        ignored = "".join(f" {name} is ignored." for name, value in unused.items() if value is not None)
        warn(f"Training takes TRL's own path, because {reason}.{ignored}")

    def _examples(self) -> list[list[np.ndarray]]:
        """The ids of the first two rows. A stream gives none, because reading it could use its rows up."""
        data = self.trainer.train_dataset
        if not isinstance(data, Dataset):
            return []
        names = [name for name in id_columns(data.column_names) if name in data.column_names]
        return [
            [np.array(row[name], dtype=np.int64) for name in names] for row in data.take(min(2, len(data))) if names
        ]

    def _against_packing(self) -> str | None:
        if not self.options.packing:
            return f"`{'share_prefixes' if hasattr(self.trainer.args, 'packing_strategy') else 'packing'}` is off"
        if self.trainer.args.neftune_noise_alpha is not None:
            return "NEFTune scales its noise by the row's length"
        if not ranks.data_parallel(self.trainer.accelerator):
            return "the tree is not divided for tensor, context or sequence parallelism"
        return None


def with_settings(objective: AnyObjective, *holders: object) -> AnyObjective:
    """Each of the objective's settings takes the value that the first of the `holders` has under that name."""
    names = [setting.name for setting in fields(objective) if setting.metadata != GIVEN]
    found = {name: getattr(holder, name) for holder in holders[::-1] for name in names if hasattr(holder, name)}
    return replace(objective, **found)


def fastest_head(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, logit_map: LogitMap, statistics: bool = True
) -> TokenScores:
    """TRL's head is a Triton kernel on a GPU. Elsewhere, or with a padded vocabulary, ours is used."""
    head = trl_head if hidden.device.type in ("cuda", "xpu") and logit_map.vocabulary is None else chunked_head
    return head(hidden, weight, bias, targets, logit_map, statistics)


def trl_head(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, logit_map: LogitMap, statistics: bool = True
) -> TokenScores:
    """The kernel always takes its statistics, so that the policy and the reference round alike."""
    from trl.kernels import ChunkedLogProbFunction  # in TRL 1.15 this needs Triton, which a CPU's PyTorch lacks

    temperature = 1.0
    columns_at_once = min(1 << 15, round_up(len(weight), 128))
    # Triton launches on the current device, and a `device_map` may have put the head on another.
    with torch.accelerator.device_index(hidden.device.index):
        outputs: tuple[Tensor, ...] = ChunkedLogProbFunction.apply(
            hidden,
            weight,
            bias,
            targets,
            temperature,
            columns_at_once,
            logit_map.softcap,
            logit_map.scale,
            TokenScores._fields,
        )
    return TokenScores(*outputs[: 5 if statistics else 1])
