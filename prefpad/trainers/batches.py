"""From a trainer's rows to planned batches: the collate function, and the loader that deals pairs to ranks."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from torch.utils.data import DataLoader
from transformers.trainer_pt_utils import get_length_grouped_indices
from transformers.trainer_utils import seed_worker

from prefpad.collate.plan import Plan
from prefpad.collate.sampler import RankBatches, grouped_order
from prefpad.collate.tree import plan_tree
from prefpad.data.records import Origin
from prefpad.encode.table import origin_of
from prefpad.encode.tokens import check_ids
from prefpad.errors import PrefPadError
from prefpad.modeling.work import WORK_KEY, Work
from prefpad.notices import say
from prefpad.trainers.data import column

ERROR_KEY = "prefpad_error"
PLANNED_KEYS = {
    *("input_ids", "attention_mask", "completion_mask", "position_ids"),
    *("margin", "ref_chosen_logps", "ref_rejected_logps", "use_cache"),
}

Row = dict[str, Any]


@dataclass
class Planner:
    """Collates rows, checks their ids and plans the batch, all on the host and in a loader's worker if it has one.

    An error is passed on inside the batch, so that every rank learns of it at the same step.
    """

    collator: Callable[[list[Row]], Any]
    adapt: Callable[[Row], Row]
    vocab_size: int
    multiple: int | None
    packed: bool
    filler: Row | None = None

    def __call__(self, rows: list[Row]) -> dict[str, Any]:
        real, rows = bool(rows), rows or [self.filler or {}]
        try:
            batch = dict(self.collator([self.adapt(row) for row in rows]))
            origins = [origin_of(row, Origin("the batch", index, "row")) for index, row in enumerate(rows)]
            if (work := self.plan(batch, origins)) is not None:
                work.filler = not real
                batch[WORK_KEY] = work
            return batch
        except PrefPadError as error:
            return {ERROR_KEY: str(error), "input_ids": torch.zeros(2, 1, dtype=torch.long)}

    def plan(self, batch: dict[str, Any], origins: Sequence[Origin] = ()) -> Work | None:
        """None for a batch with inputs that only the model's own forward pass would understand."""
        if not {"input_ids", "attention_mask"} <= batch.keys() <= PLANNED_KEYS:
            return None
        plan = Plan.of_batch(batch, origins if 2 * len(origins) == len(batch["input_ids"]) else (), self.multiple)
        if plan.input_ids.min() < 0 or plan.input_ids.max() >= self.vocab_size:
            for row, ids in enumerate(plan.sequences):
                check_ids(ids, self.vocab_size, plan.origins[row % plan.pairs])
        plan.cost(self.packed)  # plans the tree
        return Work(plan)


def rank_batches(dataset: Dataset, args: Any, batch_size: int, *, grouped: bool, balanced: bool) -> RankBatches:
    """A sampler whose order is the one that transformers gives a single process, unless prompts are `grouped`."""
    seed = args.seed if args.data_seed is None else args.data_seed
    strategy, prompts = args.train_sampling_strategy, column(dataset, "prompt_key")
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

    costs = column(dataset, "tokens") if balanced and args.world_size > 1 else None
    options = {"costs": costs, "prompts": prompts if grouped else None, "drop_short": args.dataloader_drop_last}
    return RankBatches(order, len(dataset), batch_size, args.world_size, **options)


def loader_for(dataset: Dataset, sampler: Iterable[list[int]], planner: Planner, args: Any) -> DataLoader[Row]:
    planner.filler = dataset[int(column(dataset, "tokens").argmin())]
    return DataLoader(
        _AllowingEmpty(dataset),
        batch_sampler=sampler,
        collate_fn=planner,
        num_workers=args.dataloader_num_workers,
        pin_memory=args.dataloader_pin_memory,
        persistent_workers=args.dataloader_persistent_workers,
        prefetch_factor=args.dataloader_prefetch_factor,
        multiprocessing_context=args.dataloader_multiprocessing_context,
        worker_init_fn=partial(seed_worker, num_workers=args.dataloader_num_workers, rank=args.process_index),
    )


def saving_from_grouping(dataset: Dataset, batch_size: int) -> float:
    """The share of packed tokens that `group_by_prompt` saves, from a sample of about 256 pairs in each order."""
    prompts = column(dataset, "prompt_key")
    if batch_size == 1 or len(np.unique(prompts)) == len(prompts):
        return 0.0

    def packed_share(order: Sequence[int]) -> float:
        packed = alone = 0
        for start in range(0, min(len(order), 256), batch_size):
            rows = dataset.__getitems__(list(order[start : start + batch_size]))
            sides = [np.array(row["prompt_ids"] + row[key]) for row in rows for key in ("chosen_ids", "rejected_ids")]
            packed, alone = packed + len(plan_tree(sides).input_ids), alone + sum(map(len, sides))
        return packed / alone

    shuffled = np.random.default_rng(0).permutation(len(prompts)).tolist()
    return 1 - packed_share(grouped_order(prompts, batch_size, 0)) / packed_share(shuffled)


class _AllowingEmpty(torch.utils.data.Dataset[Row]):
    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitems__(self, indices: list[int]) -> list[Row]:
        return self.dataset.__getitems__(indices) if indices else []
