"""A trainer's loaders: TRL's own with our collate function, or one that deals pairs to ranks."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from torch.utils.data import DataLoader
from transformers import Trainer
from transformers.trainer_pt_utils import get_length_grouped_indices
from transformers.trainer_utils import seed_worker

from prefpad import compat, ranks
from prefpad.collate.collator import PrefPadCollator
from prefpad.collate.sampler import RankBatches, grouped_order
from prefpad.core.groups import Sample
from prefpad.core.tree import Slots
from prefpad.data.records import DataKind, T
from prefpad.encode.table import COLLATED_COLUMNS, id_columns
from prefpad.errors import PrefPadError
from prefpad.notices import say
from prefpad.progress import tracked
from prefpad.trainers.batches import FILE_ROW, REFERENCE_KEYS, Collate, Columns
from prefpad.trainers.data import column, data_seed

_PAIRS_SAMPLED = 256


@dataclass
class Loaders:
    trainer: Trainer
    vocab_size: Callable[[], int]
    _: KW_ONLY
    grouped: bool  # whether a prompt's pairs are kept in one batch
    uses_own_collator: bool  # if not, TRL's own loaders are left as they are
    with_rows: bool  # whether the loss reads the data's own columns
    own_collator: PrefPadCollator | None = None
    _sampler: RankBatches | None = None

    @property
    def collates_itself(self) -> bool:
        return self.trainer.data_collator is self.own_collator

    def collate(self) -> Collate:
        collator = self.trainer.data_collator
        return Collate(collator, self._columns(), not self.collates_itself, self.vocab_size(), self.with_rows)

    def needed_columns(self, dataset: Dataset) -> Dataset:
        if (columns := self._columns()) is None or self.with_rows:
            return dataset
        return dataset.remove_columns([name for name in dataset.column_names if name not in {*columns, FILE_ROW}])

    def adapted(self, loader: DataLoader[Any]) -> DataLoader[Any]:
        if self.uses_own_collator:
            getattr(loader, "base_dataloader", loader).collate_fn = self.collate()
        return loader

    def begin_epoch(self, epoch: int) -> None:
        if self._sampler is not None:
            self._sampler.epoch = epoch

    def for_training(self, *, may_balance: bool, keep_rounds: bool) -> DataLoader[Any] | None:
        """None if TRL's own loader will do. With `may_balance`, ranks swap examples to even out their tokens.

        With `keep_rounds`, they swap them only among the micro-batches that they take at the same time.
        """
        trainer = self.trainer
        args = self.trainer.args
        grouped = self.grouped
        ours = (
            isinstance(trainer.train_dataset, Dataset)
            and {"prompt_key", "tokens", "length"} <= set(trainer.train_dataset.column_names)
            and not args.accelerator_config.split_batches
            and ranks.data_parallel(trainer.accelerator)
        )
        if grouped and not ours:
            raise PrefPadError("`group_by_prompt` needs stored text data and plain data parallelism. Turn it off.")
        if not ours or not (grouped or args.world_size > 1 or args.train_sampling_strategy == "batch_rebalance"):
            return None
        self._sampler = self._rank_batches(trainer.train_dataset, may_balance and args.world_size > 1, keep_rounds)
        return trainer.accelerator.prepare(self.over(trainer.train_dataset, self._sampler))

    def over(self, dataset: Dataset, batches: Iterable[list[int]]) -> DataLoader[Columns]:
        """A loader of the given batches of rows. An empty one becomes a dummy."""
        args = self.trainer.args
        collate = self.collate()
        dataset = self.needed_columns(dataset)
        collate.dummy = dataset[int(column(dataset, "tokens").argmin())]
        return DataLoader(
            _AllowingEmpty(dataset),
            batch_sampler=batches,
            collate_fn=collate,
            num_workers=args.dataloader_num_workers,
            pin_memory=args.dataloader_pin_memory,
            persistent_workers=args.dataloader_persistent_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
            multiprocessing_context=args.dataloader_multiprocessing_context,
            worker_init_fn=partial(seed_worker, num_workers=args.dataloader_num_workers, rank=args.process_index),
        )

    def for_each_row(
        self, dataset: Dataset, order: Sequence[int], batch_size: int, title: str, read: Callable[[Any], Sequence[T]]
    ) -> list[T]:
        """What `read` makes of each row of its batch, for all rows and on every rank. Each rank takes a share."""
        accelerator = self.trainer.accelerator
        sampler = RankBatches(lambda epoch: order, len(dataset), batch_size, accelerator.num_processes)
        mine = list(sampler)[accelerator.process_index :: accelerator.num_processes]
        results: dict[int, T] = {}
        for rows, batch in zip(mine, tracked(self.over(dataset, mine), title, len(mine)), strict=True):
            ranks.raise_together(batch.error)
            results.update(zip(rows, read(batch.to(accelerator.device)), strict=False))  # a dummy has no rows
        for found in ranks.gather_objects(results):
            results.update(found)
        return [results[row] for row in range(len(dataset))]

    def report_grouping(self, kind: DataKind) -> None:
        dataset = self.trainer.train_dataset
        stored = isinstance(dataset, Dataset) and "prompt_key" in dataset.column_names
        if not stored or kind not in (DataKind.PAIRS, DataKind.UNPAIRED):
            return
        batch_size = self.trainer.args.per_device_train_batch_size
        in_batches, in_groups = _savings_from_grouping(self.needed_columns(dataset), batch_size)
        if self.grouped:
            say(f"`group_by_prompt` saves about {max(in_batches, 0):.0%} of the tokens computed.")
        elif in_batches >= 0.05:
            say(f"Prompts repeat: `group_by_prompt=True` would save about {in_batches:.0%} of the tokens computed.")
        if kind is DataKind.PAIRS and in_groups >= 0.05:
            say(
                f'`group_loss="pairs"` would compute each prompt and each reply once, and save about {in_groups:.0%} '
                "of the tokens of shuffled pairs. A prompt would then count as one example."
            )

    def _columns(self) -> frozenset[str] | None:
        """The columns for the collator, or None for all. They include ours, whichever ones a subclass names."""
        if not self.trainer.args.remove_unused_columns and not self.collates_itself:
            return None
        return frozenset([*COLLATED_COLUMNS, *REFERENCE_KEYS[DataKind.GROUPS], *compat.signature_columns(self.trainer)])

    def _rank_batches(self, dataset: Dataset, balanced: bool, keep_rounds: bool) -> RankBatches:
        """A sampler whose order is the one that transformers gives a single process, unless prompts are grouped."""
        args = self.trainer.args
        grouped = self.grouped
        seed = data_seed(args)
        batch_size = compat.train_batch_size(self.trainer)
        strategy = args.train_sampling_strategy
        prompts = column(dataset, "prompt_key")
        if strategy == "batch_rebalance" or (grouped and strategy != "random"):
            instead = "`group_by_prompt` decides the order" if grouped else "prefpad balances the ranks by itself"
            say(f"`train_sampling_strategy={strategy!r}` is ignored: {instead}.")

        def order(epoch: int) -> Sequence[int]:
            random = torch.Generator().manual_seed(seed + epoch)
            if grouped:
                return grouped_order(prompts, batch_size, seed + epoch)
            if strategy == "sequential":
                return range(len(dataset))
            if strategy == "group_by_length":
                step = batch_size * args.world_size * args.gradient_accumulation_steps
                return get_length_grouped_indices(column(dataset, "length").tolist(), step, generator=random)
            return torch.randperm(len(dataset), generator=random).tolist()

        return RankBatches(
            order,
            len(dataset),
            batch_size,
            args.world_size,
            accumulation=1 if keep_rounds else args.gradient_accumulation_steps,
            costs=column(dataset, "tokens") if balanced else None,
            prompts=prompts if grouped else None,
            drop_short=args.dataloader_drop_last,
        )


def _savings_from_grouping(dataset: Dataset, batch_size: int) -> tuple[float, float]:
    """The shares of packed tokens that `group_by_prompt` and `group_loss` save, from samples of about 256 pairs."""
    prompts = column(dataset, "prompt_key")
    if len(distinct := np.unique(prompts)) == len(prompts):
        return 0.0, 0.0
    replies = [name for name in id_columns(dataset.column_names) if name != "prompt_ids"]

    def packed_share(batches: Iterable[Sequence[int]]) -> float:
        packed = alone = pairs = 0
        for batch in batches:
            rows = dataset.__getitems__(list(batch))
            sides = [[*row.get("prompt_ids", ()), *row[key]] for row in rows for key in replies]
            packed += Slots(packed=True).count([Sample(np.array(ids), np.empty(0)) for ids in sides])
            alone += sum(map(len, sides))
            pairs += len(rows)
            if pairs >= _PAIRS_SAMPLED:
                break
        return packed / alone

    def in_batches(order: list[int]) -> float:
        return packed_share(order[start : start + batch_size] for start in range(0, len(order), batch_size))

    random = np.random.default_rng(0)
    shuffled = in_batches(random.permutation(len(prompts)).tolist())
    by_prompt = packed_share(np.flatnonzero(prompts == key).tolist() for key in random.permutation(distinct))
    return 1 - in_batches(grouped_order(prompts, batch_size, 0)) / shuffled, 1 - by_prompt / shuffled


@dataclass(eq=False)
class _AllowingEmpty(torch.utils.data.Dataset[Columns]):
    dataset: Dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitems__(self, indices: list[int]) -> list[Columns]:
        return self.dataset.__getitems__(indices) if indices else []
