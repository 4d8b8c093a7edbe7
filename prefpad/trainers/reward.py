"""`PrefPadRewardTrainer`: TRL's reward trainer, on the `Learner`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from accelerate.utils import is_peft_model
from datasets import Dataset
from peft import PeftConfig, PeftModel
from peft.tuners.tuners_utils import check_target_module_exists
from torch import Tensor
from transformers import BitsAndBytesConfig, PreTrainedModel, TrainerCallback
from trl import RewardConfig, RewardTrainer

from prefpad import compat
from prefpad.data.records import DataKind, Origin, Reading
from prefpad.encode.stream import EncodedStream
from prefpad.encode.table import MASK_COLUMNS, any_ends_with
from prefpad.encode.tokens import origin_of
from prefpad.engine.heads import RewardHead
from prefpad.errors import PrefPadError
from prefpad.models.framing import adding_nothing, framing_for_training, mark_segments, require_segments
from prefpad.models.tokenizers import separate_pad_from_eos
from prefpad.models.weights import base_model
from prefpad.notices import say
from prefpad.objectives.custom import CustomReward, LossFn
from prefpad.objectives.reward import Reward
from prefpad.trainers.base import ComputeMetrics, Optimizers, PrefPadTrainer, default_config
from prefpad.trainers.base_copy import save_base_copy
from prefpad.trainers.batches import Collator, Columns
from prefpad.trainers.config import PrefPadRewardConfig, check_loss_fn
from prefpad.trainers.data import DataLike, Encoded, MappedStream, Unread, column, mapped
from prefpad.trainers.setup import Arguments, Processor

_SIDES = ("chosen_ids", "rejected_ids")
_SCORES = ("score_chosen", "score_rejected")
_NOT_FOR_TRL = ("self", "__class__", "packing", "loss_fn")
_DROPPED = ("prompt_ids", *MASK_COLUMNS)


class PrefPadRewardTrainer(PrefPadTrainer, RewardTrainer):
    """A `trl.RewardTrainer` that computes no padding and each shared prefix once, and reads the last real token.

    It takes TRL's arguments. A dataset may also be a path, a folder from `prefpad prepare` or a Hub name. `packing`
    overrides the config's setting. `loss_fn` takes a micro-batch's `ScoredPairs`, and returns each pair's loss.
    """

    _head = RewardHead()
    _task = "reward"
    _first_objective = Reward()

    def __init__(
        self,
        model: str | PreTrainedModel | PeftModel,
        args: RewardConfig | None = None,
        data_collator: Collator | None = None,
        train_dataset: DataLike | None = None,
        eval_dataset: DataLike | dict[str, DataLike] | None = None,
        processing_class: Processor | None = None,
        compute_metrics: ComputeMetrics | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: Optimizers = (None, None),
        optimizer_cls_and_kwargs: tuple[type[torch.optim.Optimizer], dict[str, Any]] | None = None,
        preprocess_logits_for_metrics: Callable[[Tensor, Tensor], Tensor] | None = None,
        quantization_config: BitsAndBytesConfig | None = None,
        peft_config: PeftConfig | None = None,
        *,
        packing: bool | None = None,
        loss_fn: LossFn | None = None,
    ) -> None:
        given = {name: value for name, value in locals().items() if name not in _NOT_FOR_TRL}
        given["args"] = args or default_config(PrefPadRewardConfig, model, "Reward")
        if loss_fn is not None:
            check_loss_fn(given["args"], loss_fn)
            self._first_objective = CustomReward(function=loss_fn)
            self._reads_rows = True
        self._construct(super().__init__, given, packing)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """An adapter gets a copy of its base model, except in a checkpoint."""
        data = self._parts.data
        processor = adding_nothing(self.processing_class) if data.settings.framing == "bare" else self.processing_class
        with compat.swapped(self, processing_class=processor):
            super().save_model(output_dir, _internal_call)
            if _internal_call:
                return
            if is_peft_model(self.model):
                save_base_copy(self, Path(output_dir or self.args.output_dir), self._parts.checkpoints.recorder.base)
        if data.recorded.as_chat:
            say("The reward model learned on its plain text as conversations, so call it with messages, also in GRPO.")

    @property
    def _trl_loss(self) -> compat.Forward:
        return RewardTrainer.compute_loss

    def _before_trl(self, given: Arguments, blocks: ExitStack) -> None:
        args = given["args"]
        peft = given["peft_config"]
        given["processing_class"] = self._parts.data.tokenizer
        if args.chat_template_path and self._parts.data.options.chat_template:
            raise PrefPadError("`chat_template` and `chat_template_path` are both set. Keep one.")
        if peft is not None and peft.task_type != "SEQ_CLS" and not _trains_head(peft, given["model"]):
            peft.task_type = "SEQ_CLS"
            say('The adapter\'s `task_type` is set to "SEQ_CLS", so that the reward head is trained and saved.')
        self._choose_framing(given)

    def _choose_framing(self, given: Arguments) -> None:
        data = self._parts.data
        model = given["model"]
        source = given["train_dataset"].data if isinstance(given["train_dataset"], Unread) else given["train_dataset"]
        framing = getattr(given["args"], "framing", None) or framing_for_training(source, model.config, data.tokenizer)
        data.settings = self._parts.checkpoints.recorder.encoding = replace(data.settings, framing=framing)
        if framing == "segments":
            require_segments(data.tokenizer)
            mark_segments(base_model(model), data.tokenizer)

    def _after_trl(self) -> None:
        tokenizer = self._parts.data.tokenizer
        images = self._parts.data.images
        data = self.train_dataset
        base = base_model(self.model)
        if images is not None and self._parts.data.has_images:
            self.processing_class = images.processor  # TRL takes only a tokenizer, and this is what gets saved
            reentrant = (self.args.gradient_checkpointing_kwargs or {}).get("use_reentrant")
            if self.args.ddp_find_unused_parameters is None and not reentrant:  # a batch may leave the tower unused
                self.args.ddp_find_unused_parameters = True
        if not hasattr(base, "score"):  # only a decoder is read at its last token that is not padding
            return
        # An adapter may be put on the original base model, so it keeps that pad token wherever this does no harm.
        if (
            not is_peft_model(self.model)
            or not isinstance(data, Dataset)
            or any_ends_with(data, tokenizer.pad_token_id)
        ):
            separate_pad_from_eos(tokenizer, self._parts.data.vocab_size())
            base.config.get_text_config().pad_token_id = tokenizer.pad_token_id

    def _finish_data(self, encoded: Dataset | EncodedStream, role: str) -> Encoded:
        from_scores = getattr(self._parts.data.args, "margin_from_scores", False)
        if from_scores and "margin" in getattr(encoded, "column_names", ()):
            self._parts.data.warn_once("The data's `margin` column is ignored, because `margin_from_scores` is set.")
        return as_reward_rows(encoded, self._parts.data.reading)


def _trains_head(peft: PeftConfig, model: PreTrainedModel) -> bool:
    """Whether the adapter's config names modules to save, or puts an adapter on the reward head itself."""
    if getattr(peft, "modules_to_save", None):
        return True
    heads = [name for name, _ in model.named_modules() if name.partition(".")[0] in ("score", "classifier")]
    named = getattr(peft, "target_modules", None) not in (None, "all-linear")
    return named and any(check_target_module_exists(peft, name) for name in heads)


def as_reward_rows(encoded: Dataset | EncodedStream, reading: Reading) -> Encoded:
    """Encoded pairs in the form that TRL's reward trainer takes: two whole sequences, and a margin if any."""
    if reading.kind is DataKind.GROUPS:  # TRL has no form for them
        return encoded
    from_scores = reading.margin_from_scores
    if not isinstance(encoded, Dataset):
        return MappedStream(encoded, partial(_streamed_rows, from_scores=from_scores))
    for name in _SCORES if from_scores else {"margin"} & set(encoded.column_names):
        missing = np.flatnonzero(np.isnan(column(encoded, name))) if name in encoded.column_names else [0]
        if len(missing):
            raise _no_margin(encoded[int(missing[0])], name)

    def whole(table: pa.Table) -> pa.Table:
        columns = {side: _joined(table["prompt_ids"], table[side]) for side in _SIDES}
        if from_scores:
            columns["margin"] = pc.subtract(*(table[name] for name in _SCORES))
        table = table.drop_columns([name for name in (*_DROPPED, *columns) if name in table.column_names])
        for name, values in columns.items():
            table = table.append_column(name, values)
        return table

    return mapped(encoded, whole, "Joining prompts and replies")


def _joined(starts: pa.ChunkedArray, ends: pa.ChunkedArray) -> pa.Array:
    lists = (np.concatenate(pieces) for pieces in zip(starts.to_numpy(), ends.to_numpy(), strict=True))
    return pa.array(list(lists), starts.type)


def _streamed_rows(pairs: Iterator[Columns], *, from_scores: bool) -> Iterator[Columns]:
    for row in pairs:
        if from_scores:
            if missing := [name for name in _SCORES if row.get(name) is None]:
                raise _no_margin(row, missing[0])
            row["margin"] = row["score_chosen"] - row["score_rejected"]
        sides = {side: np.concatenate([row["prompt_ids"], row[side]]) for side in _SIDES}
        yield {name: value for name, value in row.items() if name not in _DROPPED} | sides


def _no_margin(row: Columns, name: str) -> PrefPadError:
    where = origin_of(row, Origin("the data", 0, "row"))
    return PrefPadError(
        f'{where}: "{name}" is missing, so the pair has no margin. Give it to every pair, or use no margins.'
    )
