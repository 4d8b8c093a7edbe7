"""What the DPO and reward trainers share: their set-up, data path, loaders and self-check."""

from collections.abc import Callable
from typing import Any

import numpy as np
from accelerate.utils import is_peft_model
from datasets import Dataset
from transformers import set_seed

from prefpad.collate.collator import PrefPadCollator
from prefpad.collate.sampler import RankBatches
from prefpad.encode.limits import settings_from_config, vocabulary_size
from prefpad.encode.render import use_chat_template
from prefpad.encode.table import SCHEMA
from prefpad.errors import PrefPadError
from prefpad.modeling.check import SelfCheck, probe_pairs
from prefpad.modeling.loading import disable_functional_dropout, keep_quantized_weights_trainable
from prefpad.modeling.scorer import Layout, Scorer
from prefpad.modeling.support import rope_threshold
from prefpad.modeling.vocab import pad_vocabulary
from prefpad.notices import say, warn
from prefpad.trainers import ranks, sharding
from prefpad.trainers.batches import Planner, Row, loader_for, rank_batches, saving_from_grouping
from prefpad.trainers.checkpoints import Checkpoints
from prefpad.trainers.config import Options
from prefpad.trainers.data import Encoded, encode_dataset, has_images, split_validation
from prefpad.trainers.models import fastest_head, resolve_model, resolve_processor
from prefpad.trainers.steps import Steps

_HELD_OUT = object()  # stands for the validation split until the training data has been prepared


class PrefPadTrainer(Steps, Checkpoints):
    """Goes before a TRL trainer among the base classes. TRL's constructor calls back into `_prepare_dataset`."""

    _task: str
    _vocab_size: int
    _held_out: Encoded
    data_collator: Any

    def _construct(self, init: Callable[..., None], given: dict[str, Any], packing: bool | None) -> None:
        """Run TRL's constructor `init` on the arguments that were `given`, with our set-up before and after."""
        args, data = given["args"], given["train_dataset"]
        self._options = options = Options.of(args)
        options.packing = options.packing if packing is None else packing
        if data is None:
            raise PrefPadError("`train_dataset` is missing. Give a dataset, a path, a prepared folder or a Hub name.")
        self._with_images, self._train_data = has_images(data), data
        self._own_collator = given["data_collator"] is None
        self._scorers: list[Scorer] = []
        self._checked: set[Scorer] = set()
        self._encoded: list[Encoded] = []
        self._sampler: RankBatches | None = None
        self._init_steps(options.max_batch_tokens)

        self._resolve_model_and_tokenizer(given)
        if self._with_images:
            say("The data has images, so it takes TRL's own path: padded, and without prefpad's reading and checks.")
            given["train_dataset"] = getattr(data, "dataset", data)
        else:
            self._settings = settings_from_config(args, given["model"].config, self._task)
            self._pad_vocabulary(given["model"], args)
            args.accelerator_config.dispatch_batches = False  # a plan cannot be broadcast from rank 0
            given["train_dataset"] = Dataset.from_dict({"prompt": [""]})  # TRL checks its type; `data` is used
            self._holds_out = given["eval_dataset"] is None and options.validation_pairs > 0
            if self._holds_out:
                given["eval_dataset"] = _HELD_OUT
        self._before_trl(given)

        init_kwargs, args.model_init_kwargs = args.model_init_kwargs, None
        try:
            init(**given)
        except PrefPadError:
            raise
        except ValueError as error:  # how TRL, transformers and peft refuse a setting
            raise PrefPadError(str(error)) from error
        finally:
            args.model_init_kwargs = init_kwargs
        sharding.finish_fsdp(self)
        if not self._with_images:
            self._set_up()
            # FSDP and DeepSpeed put the model on its device when training starts, and it is checked then.
            if not self.is_fsdp_enabled and not self.is_deepspeed_enabled:
                self._check_models()
            self._report_grouping()

    def end(self) -> None:
        """Free DDP's wrapper before the process group is destroyed.

        If the wrapper goes last, it waits for gloo's threads while it holds the GIL. One of them may still need the
        GIL to free a tensor, and the rank then hangs with all its work done.
        """
        self.model_wrapped = self.model
        self.accelerator.free_memory()  # which also collects garbage, and so the wrappers of earlier trainers
        super().end()

    def _resolve_model_and_tokenizer(self, given: dict[str, Any]) -> None:
        args, name, peft = given["args"], given["model"], given["peft_config"] is not None
        set_seed(args.seed)
        whole = self._task == "dpo" and (args.precompute_ref_log_probs or not peft)
        quantization = given.pop("quantization_config")
        model = resolve_model(name, args, self._task, quantization, peft=peft, needs_whole_weights=whole)
        processor = resolve_processor(given["processing_class"], given["data_collator"], name, model, args)
        given.update(model=model, processing_class=processor)
        self._text_tokenizer = tokenizer = getattr(processor, "tokenizer", processor)
        tokenizer.chat_template = tokenizer.chat_template or processor.chat_template
        use_chat_template(tokenizer, self._options.chat_template)
        self._loaded = [loaded for loaded in (model, given.get("ref_model")) if loaded is not None]
        for loaded in self._loaded:
            keep_quantized_weights_trainable(loaded)
            if args.disable_dropout:
                disable_functional_dropout(loaded)

    def _before_trl(self, given: dict[str, Any]) -> None:
        """Adjust the arguments for TRL's constructor. The model and the tokenizer are objects by now."""

    def _why_coupled(self) -> str | None:
        """Why a pair's loss depends on the other pairs of its batch, or None."""
        return None

    def _row_adapter(self) -> Callable[[Row], Row]:
        return dict if self._own_collator else as_lists

    def _why_unsplittable(self) -> str | None:
        if self.is_deepspeed_enabled:
            return "DeepSpeed steps the optimizer inside the backward pass"
        if self._scorers[0].virtual_tokens:
            return "prompt tuning builds its inputs for the whole batch"
        return self._why_coupled()

    def _set_up(self) -> None:
        """Called once TRL has built the models, which is inside its constructor when it precomputes."""
        if self._scorers:
            return
        args, tokenizer = self.args, self._text_tokenizer
        if self._own_collator:
            self.data_collator = PrefPadCollator(
                tokenizer,
                max_length=None,  # the rows have been fitted already
                pad_to_multiple_of=args.pad_to_multiple_of,
                vocab_size=self._vocab_size,
                task=self._task,
            )
        for model in (self.model, getattr(self, "ref_model", None)):
            if model is None:
                continue
            unwrapped = self.accelerator.unwrap_model(model, keep_torch_compile=False)
            # accelerate's autocast is already around a separate reference's forward pass, and so inside the scorer.
            scorer = Scorer(unwrapped, self._task, tokenizer.pad_token_id, fastest_head, self.accelerator.autocast)
            self._scorers.append(scorer)
        if self._options.max_batch_tokens is not None and (reason := self._why_unsplittable()):
            raise PrefPadError(f"`max_batch_tokens` cannot split a batch, because {reason}. Leave it unset.")
        threshold = rope_threshold(self._scorers[0].config)
        if threshold and (self._settings.max_length or np.inf) > threshold:
            warn(
                f"This model rescales all positions once any sequence in a batch passes {threshold} tokens, so scores "
                f"can depend on the batch, as they do in TRL. Set `max_length` to {threshold} to rule that out."
            )

    def _check_models(self, scorers: list[Scorer] | None = None) -> None:
        """Choose each model's layout, once, by comparing it with every sequence scored alone."""
        for scorer in scorers or self._scorers:
            if scorer in self._checked:
                continue
            role = "the model" if scorer is self._scorers[0] else "the reference model"
            with self.accelerator.autocast():
                pairs = probe_pairs(scorer.base, self._text_tokenizer, self._task)
                check = SelfCheck(scorer, pairs, self.accelerator.device, ranks.everywhere)
                verdict = check.choose(self._against_packing())
            largest = verdict.difference.largest
            if not ranks.everywhere(verdict.difference.ok):
                problem = (
                    f"Even padded, {role} scores a batch differently from its sequences alone, by up to {largest:.3g}."
                )
                if self._options.self_check:
                    raise PrefPadError(f"{problem} See `prefpad verify`; to train anyway, set `self_check=False`.")
                warn(problem)
            elif verdict.layout is Layout.PACKED:
                say(f"Packing is on for {role}: its scores lie within {largest:.2g} of each sequence's alone.")
            else:
                (warn if self._options.packing else say)(f"Batches are padded for {role}: {verdict.reason}.")
            for note in verdict.notes:
                warn(note)
            self._checked.add(scorer)

    def _against_packing(self) -> str | None:
        parallelism = self.accelerator.parallelism_config
        if not self._options.packing:
            return "`packing` is off"
        if self.args.neftune_noise_alpha is not None:
            return "NEFTune scales its noise by the row's length"
        if self.args.torch_compile:
            return "`torch_compile` would compile anew for each tree"
        if parallelism is not None and parallelism.non_data_parallel_size > 1:
            return "the tree is not divided for tensor, context or sequence parallelism"
        return None

    @property
    def _packed(self) -> bool:
        return all(scorer.layout is Layout.PACKED for scorer in self._checked)

    def _pad_vocabulary(self, model: Any, args: Any) -> None:
        multiple = self._options.pad_vocab_to_multiple_of
        if multiple is None:
            return
        if sharding.FsdpSettings(args).wanted or args.deepspeed_plugin is not None:
            raise PrefPadError(
                "`pad_vocab_to_multiple_of` cannot trim sharded checkpoints. Leave it unset, or use DDP."
            )
        before, after = pad_vocabulary(model.get_base_model() if is_peft_model(model) else model, multiple)
        say(f"The vocabulary of {before} takes {after} rows in memory; logits and checkpoints keep {before}.")

    def _prepare_dataset(self, dataset: Any, processing_class: Any, args: Any, dataset_name: str) -> Encoded:
        if any(dataset is known for known in self._encoded):
            return dataset
        if dataset is _HELD_OUT:
            return self._held_out
        training = not self._encoded
        self._vocab_size = min(map(vocabulary_size, self._loaded))
        with ranks.failing_together():
            encoded = encode_dataset(
                self._train_data if training else dataset,
                dataset_name,
                self._text_tokenizer,
                self._settings,
                self._vocab_size,
                strict=self._options.strict,
                keep_columns=not args.remove_unused_columns,
            )
            self._check_columns(encoded, args)
        if training and self._holds_out:
            seed = args.seed if args.data_seed is None else args.data_seed
            encoded, self._held_out = split_validation(encoded, self._options.validation_pairs, seed)
            self._encoded.append(self._held_out)
        self._encoded.append(encoded)
        return encoded

    def _check_columns(self, encoded: Encoded, args: Any) -> None:
        """Refuse or report optional columns that the task cannot use as they are."""

    def _set_signature_columns_if_needed(self) -> None:
        if self._with_images:
            super()._set_signature_columns_if_needed()
        else:
            self._signature_columns = list(SCHEMA.names)

    def _planner(self) -> Planner:
        multiple = self.args.pad_to_multiple_of
        return Planner(self.data_collator, self._row_adapter(), self._vocab_size, multiple, self._packed)

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        if self._with_images:
            return super()._get_dataloader(*args, **kwargs)
        collator, self.data_collator = self.data_collator, self._planner()
        try:
            return super()._get_dataloader(*args, **kwargs)
        finally:
            self.data_collator = collator

    def get_train_dataloader(self) -> Any:
        args, grouped, parallelism = self.args, self._options.group_by_prompt, self.accelerator.parallelism_config
        ours = (
            isinstance(self.train_dataset, Dataset)
            and not self._with_images
            and not args.accelerator_config.split_batches
            and (parallelism is None or parallelism.non_data_parallel_size == 1)
        )
        if grouped and not ours:
            raise PrefPadError("`group_by_prompt` needs stored text data and plain data parallelism. Turn it off.")
        if not ours or not (grouped or args.world_size > 1 or args.train_sampling_strategy == "batch_rebalance"):
            return super().get_train_dataloader()
        # The `sft` loss averages over a batch's tokens, so moving a pair would change its weight.
        balanced = self._why_coupled() is None and "sft" not in getattr(args, "loss_type", ())
        self._sampler = rank_batches(
            self.train_dataset, args, self._train_batch_size, grouped=grouped, balanced=balanced
        )
        return self.accelerator.prepare(loader_for(self.train_dataset, self._sampler, self._planner(), args))

    def _run_epoch(self, *args: Any, epoch: int, **kwargs: Any) -> Any:
        if self._sampler is not None:
            self._sampler.epoch = epoch
        return super()._run_epoch(*args, epoch=epoch, **kwargs)

    def _report_grouping(self) -> None:
        if isinstance(self.train_dataset, Dataset) and self._packed:
            saving = saving_from_grouping(self.train_dataset, self.args.per_device_train_batch_size)
            if self._options.group_by_prompt:
                say(f"`group_by_prompt` saves about {max(saving, 0):.0%} of the tokens computed.")
            elif saving >= 0.05:
                say(f"Prompts repeat: `group_by_prompt=True` would save about {saving:.0%} of the tokens computed.")


def as_lists(row: Row) -> Row:
    """A row as TRL gives it to a collator: plain lists, and no empty columns."""
    return {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in row.items() if v is not None}


def default_config(config_class: type, model: Any, suffix: str) -> Any:
    name = model if isinstance(model, str) else model.config.name_or_path
    return config_class(f"{name.rstrip('/').rpartition('/')[2] or 'model'}-{suffix}")
