"""`PrefPadSFTTrainer`: TRL's SFT trainer on the `Learner`, with each assistant turn scored in its own context."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from datasets import Dataset, IterableDataset
from peft import PeftConfig, PeftModel
from torch import Tensor
from transformers import BitsAndBytesConfig, PreTrainedModel, TrainerCallback
from trl import SFTConfig, SFTTrainer

from prefpad import compat
from prefpad.collate.collator import PrefPadCollator
from prefpad.data import Source, open_source
from prefpad.data.records import DataKind, Origin
from prefpad.encode.stream import EncodedStream
from prefpad.encode.tokens import UNSCORED, from_token_row, origin_of
from prefpad.engine.heads import TokenHead
from prefpad.errors import PrefPadError
from prefpad.objectives.sft import SFT
from prefpad.trainers.base import ComputeMetrics, Optimizers, PrefPadTrainer, default_config
from prefpad.trainers.batches import Collator, Columns
from prefpad.trainers.config import PrefPadSFTConfig
from prefpad.trainers.data import DataLike, Encoded, mapped
from prefpad.trainers.engines import fastest_head
from prefpad.trainers.setup import Arguments, Processor
from prefpad.trainers.trl import SFTOverrides


class PrefPadSFTTrainer(SFTOverrides, PrefPadTrainer, SFTTrainer):
    """A `trl.SFTTrainer` that computes no padding, and a conversation's history once for all its turns.

    It takes TRL's arguments. A dataset may also be a path, a folder from `prefpad prepare` or a Hub name. In a
    conversation only the assistant's turns are scored, each after the prompt that the template gives for it.
    """

    _head = TokenHead(fastest_head)
    _task = "sft"
    _first_objective = SFT()

    def __init__(
        self,
        model: str | PreTrainedModel | PeftModel,
        args: SFTConfig | None = None,
        data_collator: Collator | None = None,
        train_dataset: DataLike | None = None,
        eval_dataset: DataLike | dict[str, DataLike] | None = None,
        processing_class: Processor | None = None,
        compute_loss_func: Callable[..., Tensor] | None = None,
        compute_metrics: ComputeMetrics | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: Optimizers = (None, None),
        optimizer_cls_and_kwargs: tuple[type[torch.optim.Optimizer], dict[str, Any]] | None = None,
        preprocess_logits_for_metrics: Callable[[Tensor, Tensor], Tensor] | None = None,
        quantization_config: BitsAndBytesConfig | None = None,
        peft_config: PeftConfig | None = None,
        formatting_func: Callable[[Columns], str] | None = None,
    ) -> None:
        given = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        if args is not None and not isinstance(args, SFTConfig):  # TRL takes plain `TrainingArguments` too
            args = SFTConfig(**args.to_dict() | {"hub_token": args.hub_token})
        given["args"] = args or default_config(PrefPadSFTConfig, model, "SFT")
        self._to_text = formatting_func
        self._construct(super().__init__, given, None)

    def _why_trls_batches(self, given: Arguments) -> str | None:
        args = given["args"]
        reasons = {
            "`packing` joins the examples into blocks": args.packing or args.eval_packing,
            "a `data_collator` is given": not isinstance(given["data_collator"], PrefPadCollator | None),
            "`completion_only_loss=False` scores the prompts too": args.completion_only_loss is False,
            "`average_tokens_across_devices` is off": args.world_size > 1 and not args.average_tokens_across_devices,
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    def _why_one_rendering(self, given: Arguments) -> str | None:
        """Each sample has a row of its own, so any code can read the batch."""
        return "`completion_only_loss` is off" if given["args"].completion_only_loss is False else None

    def _before_trl(self, given: Arguments, blocks: ExitStack) -> None:
        if given["model"].config.is_encoder_decoder:
            raise PrefPadError("SFT trains decoders. For an encoder-decoder model, use transformers' `Seq2SeqTrainer`.")
        if not self._parts.data.unread:
            # It always holds here, and TRL would refuse a template that does not mark the assistant's turns.
            blocks.enter_context(compat.swapped(given["args"], assistant_only_loss=False))

    def _adapt_source(self, source: Source) -> Source:
        if (to_text := self._to_text) is None:
            name = self._parts.data.args.dataset_text_field
            return source if name == "text" else replace(source, columns={"text": name, **source.columns})

        def texts() -> Iterator[Columns]:
            return ({"text": to_text(row.values)} for row in source.rows())

        formatted = IterableDataset.from_generator(texts) if source.streaming else Dataset.from_list(list(texts()))
        return replace(open_source(formatted), name=source.name)

    def _finish_data(self, encoded: Dataset | EncodedStream, role: str) -> Encoded:
        if self._parts.loaders.uses_own_collator:
            return encoded
        convert = partial(_as_trls_rows, with_prompts=self._parts.data.args.completion_only_loss is False)
        if not isinstance(encoded, Dataset):
            return IterableDataset.from_generator(lambda: convert(encoded))
        return mapped(encoded, lambda table: pa.Table.from_pylist(list(convert(table.to_pylist()))), "Labelling")


def _as_trls_rows(rows: Iterable[Columns], *, with_prompts: bool) -> Iterator[Columns]:
    """A row of `input_ids` and `labels` for each sample."""
    for row in rows:
        example = from_token_row(row, origin_of(row, Origin("the data", 0, "row")), DataKind.SUPERVISED)
        if example.images:
            raise PrefPadError(f"{example.origin}: the row has an image, which TRL's own batches would lose here.")
        for ids, targets in example.samples(0):
            labels = np.where(with_prompts | np.isin(np.arange(len(ids)), targets), ids, UNSCORED)
            yield {"input_ids": ids.tolist(), "labels": labels.tolist()}
