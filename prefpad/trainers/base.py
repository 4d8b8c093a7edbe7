"""How a trainer is built: its models, its parts, and TRL's constructor between them. Only this knows all the parts."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from typing import Any, ClassVar

import torch
from datasets import Dataset, IterableDataset
from jinja2 import TemplateError
from torch import Tensor, nn
from torch.optim import Optimizer, lr_scheduler
from transformers import EvalPrediction, PreTrainedModel, TrainingArguments, set_seed

from prefpad import compat
from prefpad.collate.collator import PrefPadCollator
from prefpad.data import Source
from prefpad.data.records import DataKind
from prefpad.encode.images import ImageEncoder
from prefpad.encode.settings import settings_from_config
from prefpad.encode.stream import EncodedStream
from prefpad.engine.heads import Head
from prefpad.errors import PrefPadError
from prefpad.models.precision import forbid_cudnn_attention
from prefpad.models.sharding import FsdpSettings
from prefpad.notices import say, warn
from prefpad.objectives.base import Objective
from prefpad.stack import require_ranks, warn_of_untested
from prefpad.trainers import setup
from prefpad.trainers.batches import REFERENCE_KEYS, Batch
from prefpad.trainers.calls import has_samples, whole_outputs
from prefpad.trainers.checkpoints import Checkpoints
from prefpad.trainers.config import Options, check_comparisons, reading_of
from prefpad.trainers.data import Encoded, TrainerData, Unread, has_images
from prefpad.trainers.engines import Engines, with_settings
from prefpad.trainers.evaluation import Evaluation
from prefpad.trainers.fsdp import Sharder
from prefpad.trainers.loaders import Loaders
from prefpad.trainers.parity import loss_mismatch
from prefpad.trainers.precompute import Precompute
from prefpad.trainers.record import Recorder, reference_name, starting_point
from prefpad.trainers.setup import Arguments
from prefpad.trainers.steps import Steps
from prefpad.trainers.targets import give_default_targets
from prefpad.trainers.trl import Overrides, Parts

ComputeMetrics = Callable[[EvalPrediction], dict[str, float]]
Optimizers = tuple[Optimizer | None, lr_scheduler.LRScheduler | None]


class PrefPadTrainer(Overrides):
    """A method's trainer derives from this and from TRL's, and supplies the members above `_construct`."""

    _head: ClassVar[Head]
    _task: ClassVar[str | None]  # the collator's task, or None if the collator also takes labelled replies
    _first_objective: Objective  # the trainer's settings are applied to it at each use
    _reads_rows = False  # whether the loss is given the data's own columns

    def _before_trl(self, given: Arguments, blocks: ExitStack) -> None:
        """Adjust the arguments for TRL's constructor. The model is loaded by now, and `blocks` is closed afterwards."""

    def _after_trl(self) -> None:
        """Adjust what TRL's constructor has built."""

    def _why_trls_batches(self, given: Arguments) -> str | None:
        """Why TRL's own collator and loss must take over once the data is encoded, or None."""
        return None

    def _adapt_source(self, source: Source) -> Source:
        """Apply what the trainer's arguments say of the data's columns."""
        return source

    def _finish_data(self, encoded: Dataset | EncodedStream, role: str) -> Encoded:
        """Refuse or report optional columns that the method cannot use, and give the rows TRL's form."""
        raise NotImplementedError

    def _loss_of_calls(self, model: nn.Module, batch: Batch, return_outputs: bool) -> Any:
        """A subclass has finished editing the batch by now, so stored reference scores for it can be reused."""
        engines = self._parts.engines
        objective = engines.objective()
        if not objective.in_trl or has_samples(batch):
            if reason := engines.why_trls_loss():
                raise PrefPadError(f"Replies cannot be scored turn by turn, because {reason}. Upgrade prefpad.")
            scored = engines.scored_by_calls(model, batch)
            loss = self._parts.steps.loss_of(scored)
            with torch.no_grad():
                return (loss, whole_outputs(model, batch, scored.groups)) if return_outputs else loss
        if not objective.needs_reference or engines.uses_stock_trl or engines.why_trls_loss():
            return self._trl_loss(self, model, batch, return_outputs)
        if compat.overridden(self, compat.KL_METHOD):
            return self._trl_loss(self, model, batch, return_outputs)
        logps = self._reference_logps(batch, remember=engines.will_reuse_reference())
        batch = {**batch, **dict(zip(REFERENCE_KEYS[objective.kind], logps, strict=False))}
        with compat.swapped(self, precompute_ref_logps=True):
            return self._loss_of_calls(model, batch, return_outputs)

    def _reference_logps(self, batch: Batch, model: nn.Module | None = None, *, remember: bool = False) -> list[Tensor]:
        """As TRL has them: those of each group's first reply, and then those of its second. Groups have one list."""
        engines = self._parts.engines
        scored = engines.scored_by_reference(batch, model, remember=remember)
        logps = engines.objective().reference_logps(scored)
        return [logps] if engines.objective().kind is DataKind.GROUPS else list(logps.view(len(scored.groups), -1).T)

    def score_rows(self, dataset: Dataset) -> list[dict[str, list[float]]]:
        """For each prepared row, its replies' `score`, `tokens`, `reward` and `reference`, as far as they have those.

        Every rank calls it, and gets all rows. Nothing is logged.
        """
        return self._parts.evaluation.score_rows(dataset, self._parts.loaders)

    def _construct(self, init: Callable[..., None], given: Arguments, packing: bool | None) -> None:
        """Run TRL's constructor `init` on the arguments that were `given`, with our set-up before and after."""
        warn_of_untested()
        self._require_bases()
        forbid_cudnn_attention()
        args = given["args"]
        options = Options.of(args)
        check_comparisons(args)
        if args.world_size > 1 or FsdpSettings(args).wanted:
            require_ranks()
        options.packing = options.packing if packing is None else packing
        if given["train_dataset"] is None:
            raise PrefPadError("`train_dataset` is missing. Give a dataset, a path, a prepared folder or a Hub name.")
        given["peft_config"] = copy.deepcopy(given["peft_config"])  # peft writes to it, and so may we
        has_processor = given["processing_class"] is not None
        set_seed(args.seed)
        images = has_images(given["train_dataset"])
        own_reference = given.get("ref_model")
        unread = setup.why_unread(self, given, images=images and self._head.generates)
        handed_over = unread or self._why_trls_batches(given)
        if handed_over and not unread:
            warn(f"Training takes TRL's own path, because {handed_over}.")
            options.packing = False
        _check_grouping(given, unread)
        self._parts = parts = self._make_parts(given, options, trls_collator=bool(handed_over))
        parts.data.unread = bool(unread)
        parts.data.holds_out = not unread and given["eval_dataset"] is None and options.validation_pairs > 0
        if options.processor_kwargs and (has_processor or parts.data.images is None):
            warn("`processor_kwargs` is ignored: it applies where the trainer loads an image processor by itself.")
        hidden: dict[str, object] = {"model_init_kwargs": None}  # TRL would give misleading warnings about these
        if unread:
            _unwrap_data(given, options, unread)
        else:
            setup.pad_vocabulary_of(given["model"], args, options.pad_vocab_to_multiple_of)
            if self._head.generates:
                adapter = given["peft_config"] or getattr(given["model"], "active_peft_config", None)
                parts.data.make_adapter_stop(adapter, [given["train_dataset"], given["eval_dataset"]])
            args.accelerator_config.dispatch_batches = False  # each rank collates its own batches
            if images or not isinstance(given["train_dataset"], Dataset | IterableDataset):
                given["train_dataset"] = Unread(given["train_dataset"])
            if parts.data.holds_out:
                given["eval_dataset"] = given["train_dataset"]
            if options.packing and getattr(args, "padding_free", False):
                say("`padding_free` is not needed: prefpad packs each batch into one row with no padding.")
                hidden["padding_free"] = False
        with ExitStack() as blocks:
            self._before_trl(given, blocks)
            blocks.enter_context(compat.swapped(args, **hidden))
            self._run_trl(init, given, options)
        parts.data.holds_out = False
        _allow_unused_tower(self.model, args)
        self._check_loss()
        if not self.is_fsdp_enabled and not self.is_deepspeed_enabled:  # those place the model when training starts
            parts.engines.check()
        if options.packing and not parts.engines.uses_stock_trl and (self.is_fsdp_enabled or parts.engines.packed):
            parts.loaders.report_grouping(parts.engines.objective().kind)
        if own_reference is None and getattr(self, "precompute_ref_logps", False):
            self.ref_model = None  # our copy has done its work
            parts.engines.forget_unused()

    def _check_loss(self) -> None:
        """TRL's own code computes a loss that we do not know, or that the installed release computes otherwise."""
        engines = self._parts.engines
        objective = engines.objective()
        if not objective.in_trl or compat.overridden(self, *compat.LOSS_METHODS):
            return
        if not objective.unknown:
            engines.mismatch = loss_mismatch(self, objective, self._trl_loss, generates=self._head.generates)
        if reason := engines.why_trls_loss():
            warn(f"TRL's own code computes the loss, one micro-batch at a time, because {reason}.")

    def _require_bases(self) -> None:
        """An override of a method that the libraries have renamed would never be called, and nothing would show it."""
        stock = super(Overrides, self)
        for name in compat.library_methods(Overrides, with_reference=self._task in ("dpo", None)):
            if not hasattr(stock, name):
                raise PrefPadError(
                    f"prefpad overrides `{name}`, which the trainers of TRL {version('trl')} and transformers "
                    f"{version('transformers')} do not have, so it would train wrongly. Upgrade prefpad, or install "
                    "the versions in its constraints.txt."
                )

    def _why_one_rendering(self, given: Arguments) -> str | None:
        """Why a reply cannot be scored turn by turn: some code would read its row as one sequence."""
        if not isinstance(given["data_collator"], PrefPadCollator | None):
            return "a `data_collator` is given"
        if names := compat.overridden(self, *compat.BATCH_METHODS, "compute_ref_log_probs"):
            return f"{type(self).__name__} overrides `{names[0]}`"
        unknown = with_settings(self._first_objective, given["args"]).unknown
        return unknown and f"prefpad has no formula for {unknown!r}"

    def _make_parts(self, given: Arguments, options: Options, *, trls_collator: bool) -> Parts:
        args = given["args"]
        once = cache(warn)
        by_name = isinstance(given["model"], str)
        tokenizer, models = setup.resolve(given, options, reward=not self._head.generates, trls_collator=trls_collator)
        give_default_targets(given["peft_config"], given["model"])
        settings = settings_from_config(args, given["model"].config, generates=self._head.generates)
        one_rendering = self._why_one_rendering(given) if settings.by_turn else None
        settings = replace(settings, by_turn=False) if one_rendering else settings
        asks_for_columns = not args.remove_unused_columns or compat.overridden(self, *compat.COLUMN_METHODS)
        data = TrainerData(
            tokenizer,
            settings,
            options,
            args,
            models,
            self._finish_data,
            once,
            reading=reading_of(args),
            keeps_file_rows=self._reads_rows or bool(asks_for_columns),
            adapt=self._adapt_source,
            why_one_rendering=one_rendering,
            images=ImageEncoder.of(given["processing_class"]),
        )
        loaders = Loaders(
            self,
            data.vocab_size,
            grouped=options.group_by_prompt,
            uses_own_collator=not trls_collator,
            with_rows=self._reads_rows,
        )
        objective = self._first_objective
        engines = Engines(self, self._head, objective, tokenizer, options, settings.max_length, once, trls_collator)
        base = starting_point(given, by_name=by_name)
        reference = reference_name(given) if objective.has_reference else None
        recorder = Recorder(self, engines.objective, tokenizer, None if trls_collator else settings, base, reference)
        steps = Steps(self, engines)
        return Parts(
            data=data,
            loaders=loaders,
            engines=engines,
            steps=steps,
            evaluation=Evaluation(self, steps, looks_ahead=options.use_spare_memory),
            precompute=Precompute(self, engines, loaders, options.use_spare_memory, data.images),
            checkpoints=Checkpoints(self, recorder, options),
        )

    def _run_trl(self, init: Callable[..., None], given: Arguments, options: Options) -> None:
        """TRL's constructor calls back twice: once the accelerator exists, and when it is about to precompute."""
        parts = self._parts
        sharder = Sharder(
            self, given.get("ref_model"), hides_weights=parts.loaders.uses_own_collator, strict=options.self_check
        )
        restore_adapter = setup.keep_adapter_precise(given["model"], given["args"])

        def on_accelerator() -> None:
            restore_adapter()
            setup.upcast_trainable_fp16(self)
            sharder.begin()

        @cache
        def set_up() -> None:
            sharder.check_reference()
            if not parts.loaders.uses_own_collator:
                return
            self._after_trl()
            if given["data_collator"] is None:  # the rows already fit, so it need not cut them
                sizes = {"pad_to_multiple_of": self.args.pad_to_multiple_of, "vocab_size": parts.data.vocab_size()}
                reader = parts.data.images or parts.data.tokenizer
                collator = PrefPadCollator(reader, max_length=None, task=self._task, **sizes)
                self.data_collator = parts.loaders.own_collator = collator
            if options.max_batch_tokens is not None and (reason := parts.engines.objective().coupling):
                raise PrefPadError(f"`max_batch_tokens` cannot split a batch, because {reason}. Leave it unset.")
            setup.put_on_device(self)
            if parts.data.images is not None and parts.data.has_images:
                self._take_images(parts.data.images)
            held_out = self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]
            parts.engines.check_lengths([data for data in (self.train_dataset, *held_out) if data is not None])
            parts.engines.set_up()
            sharder.finish()

        with compat.swapped(self, _on_accelerator=on_accelerator, _set_up=set_up):
            try:
                init(**given)
            except PrefPadError:
                raise
            except ValueError as error:  # how TRL, transformers and peft refuse a setting
                raise PrefPadError(str(error)) from error
            except TemplateError as error:
                raise PrefPadError(
                    f"TRL's trainer tried the chat template on a short conversation, and it failed: {error}. Give a "
                    "template for images with its model's processor, or set another `chat_template`."
                ) from error
        set_up()

    def _take_images(self, images: ImageEncoder) -> None:
        engines = self._parts.engines
        collator = self.data_collator
        if not isinstance(collator, PrefPadCollator):
            raise PrefPadError("This `data_collator` would lose the images. Leave it out, or give a `PrefPadCollator`.")
        for runner in engines.runners:
            setup.check_image_attention(runner.scorer.base)
        engines.take_images(images)
        if not engines.uses_stock_trl and type(collator) is PrefPadCollator:
            self.data_collator = collator.sharing_images(images)
            if collator is self._parts.loaders.own_collator:
                self._parts.loaders.own_collator = self.data_collator


def default_config(config_class: type, model: str | PreTrainedModel, suffix: str) -> TrainingArguments:
    name = model if isinstance(model, str) else model.config.name_or_path
    return config_class(f"{name.rstrip('/').rpartition('/')[2] or 'model'}-{suffix}")


def _allow_unused_tower(model: PreTrainedModel, args: TrainingArguments) -> None:
    """Text gives a vision tower no gradient, and DDP would wait for one. TRL allows for that only given a processor."""
    reentrant = (args.gradient_checkpointing_kwargs or {}).get("use_reentrant")
    if "vision_config" in model.config.sub_configs and args.ddp_find_unused_parameters is None and not reentrant:
        args.ddp_find_unused_parameters = True


def _check_grouping(given: Arguments, unread: str | None) -> None:
    reading = reading_of(given["args"])
    if reading.kind is DataKind.GROUPS and given["compute_metrics"] is not None:
        raise PrefPadError("`compute_metrics` expects two rows for each example, and `group_loss` gives any number.")
    foreign = not isinstance(given["data_collator"], PrefPadCollator | None)
    if reading.needs_pairs and reading.stored() and (unread or (foreign and reading.kind is DataKind.GROUPS)):
        raise PrefPadError(
            "`group_loss`, `soft_labels` and `weight_column` need prefpad's own reading and collator, and here "
            f"{unread or 'a `data_collator` is given'}. Leave one or the other out."
        )


def _unwrap_data(given: Arguments, options: Options, reason: str) -> None:
    what = "images take" if has_images(given["train_dataset"]) else "data takes"
    warn(f"The {what} TRL's own path, padded and without prefpad's reading and checks, because {reason}.")
    if given["eval_dataset"] is None and options.validation_pairs:
        warn("`validation_pairs` is ignored on that path. Give an `eval_dataset`, or a test split.")
    for name in ("train_dataset", "eval_dataset"):
        if isinstance(data := given[name], dict):
            given[name] = {key: getattr(part, "dataset", part) for key, part in data.items()}
        else:
            given[name] = getattr(data, "dataset", data)
