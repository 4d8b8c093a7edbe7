"""Reference log-probs for a whole dataset: from the cache, or computed with each rank taking a share."""

from functools import partial
from typing import Any

import numpy as np
import torch
import xxhash
from accelerate.utils import broadcast_object_list, gather_object
from datasets import Dataset
from trl.models import prepare_deepspeed

from prefpad.collate.sampler import RankBatches
from prefpad.encode.fingerprint import digest
from prefpad.encode.reference import load_reference, save_reference
from prefpad.encode.table import ids_fingerprint
from prefpad.errors import PrefPadError
from prefpad.modeling.check import evaluating
from prefpad.notices import say
from prefpad.progress import tracked
from prefpad.trainers import ranks
from prefpad.trainers.batches import ERROR_KEY, loader_for
from prefpad.trainers.data import column


def reference_log_probs(trainer: Any, dataset: Dataset, name: str, batch_size: int) -> np.ndarray:
    """`[2, pairs]`. Rank 0 alone uses the cache and tells the others, so the nodes need no shared disk."""
    # ZeRO-3 has partitioned the weights by the time that they could be fingerprinted.
    caches = trainer.accelerator.is_main_process and not trainer.is_deepspeed_enabled
    key, found = "", [None]
    with ranks.failing_together():
        if caches:
            settings = [trainer.ld_alpha, trainer.accelerator.mixed_precision]
            key = digest([_final_ids(trainer, dataset), trainer._reference_weights, settings])
            found = [load_reference(key)]  # type: ignore[list-item]
    if (logps := broadcast_object_list(found)[0]) is not None:
        say(f"Reference log-probs for the {name} data come from the cache.")
        return logps
    logps = _compute(trainer, dataset, name, batch_size)
    with ranks.failing_together():
        if len(bad := np.flatnonzero(~np.isfinite(logps).all(axis=0))):
            row = dataset[int(bad[0])]
            raise PrefPadError(
                f"{row['origin_source']}, {row['origin_unit']} {row['origin_number']}: the reference log-prob is not "
                f"finite, as for {len(bad)} pairs in all. Check the reference model, or use bf16 in place of fp16."
            )
        if caches:
            save_reference(key, logps)
    return logps


def _final_ids(trainer: Any, dataset: Dataset) -> str:
    if trainer._own_collator:
        return ids_fingerprint(dataset)
    planner, hasher = trainer._planner(), xxhash.xxh3_128()
    for row in dataset:  # the user's collator may cut or change what it is given
        batch = planner([row])
        if ERROR_KEY in batch:
            raise PrefPadError(batch[ERROR_KEY])
        real = batch["attention_mask"].bool()
        for part in (real.sum(1), batch["input_ids"][real], batch["completion_mask"][real]):
            hasher.update(part.numpy().tobytes())
    return hasher.hexdigest()


def _compute(trainer: Any, dataset: Dataset, name: str, batch_size: int) -> np.ndarray:
    accelerator, scorer = trainer.accelerator, trainer._scorers[-1]
    model = trainer.model if trainer.ref_model is None else trainer.ref_model
    if trainer.ref_model is None and trainer.is_deepspeed_enabled:
        model = trainer._precompute_engine = trainer._precompute_engine or prepare_deepspeed(model, accelerator)
    elif trainer.ref_model is None and trainer.is_fsdp_enabled and model.device.type != accelerator.device.type:
        say("FSDP shards the model only when training starts, so each GPU holds all of it for the reference pass.")
        model.to(accelerator.device)
    trainer._check_models([scorer])

    # Scores do not depend on the batch, so a prompt's pairs can go together whatever the order of training.
    order = np.argsort(column(dataset, "prompt_key"), kind="stable")
    sampler = RankBatches(lambda epoch: order.tolist(), len(dataset), batch_size, accelerator.num_processes)
    mine = list(sampler)[accelerator.process_index :: accelerator.num_processes]
    loader = loader_for(dataset, mine, trainer._planner(), trainer.args)

    def run(batch: dict[str, Any]) -> torch.Tensor:
        return torch.stack(trainer.compute_ref_log_probs(model, trainer._prepare_inputs(batch)))

    results = []
    score = partial(trainer._without_gradients, run, check=False)
    with evaluating(model):
        for pairs, batch in zip(mine, tracked(loader, f"Reference log-probs, {name} data", len(mine)), strict=True):
            results.append((pairs, score(batch).float().cpu().numpy()[:, : len(pairs)]))
    logps = np.empty((2, len(dataset)), dtype=np.float32)
    for pairs, values in gather_object(results):
        logps[:, pairs] = values
    return logps
