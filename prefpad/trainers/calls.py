"""Padded calls of a model, for the served mode: the engine answers those of others, and our objectives make some."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_outputs import SequenceClassifierOutput
from transformers.utils import ModelOutput
from trl.trainer.utils import FusedCausalLMOutput

from prefpad import ranks
from prefpad.collate.images import IMAGES, BatchImages
from prefpad.core.groups import Group, samples_of
from prefpad.data.records import DataKind
from prefpad.engine.logprobs import TokenScores
from prefpad.engine.passes import Scores, pad_right, upload
from prefpad.engine.runner import Runner
from prefpad.engine.scorer import CallArguments
from prefpad.engine.step import score_call
from prefpad.errors import PrefPadError
from prefpad.trainers.batches import (
    KL,
    KNOWN_KEYS,
    LOSS_INPUTS,
    MODEL_INPUTS,
    ROWS,
    SAMPLE_INDEX,
    Batch,
    groups_of_rows,
    id_keys,
    on_host,
    padded_places,
    read_rows,
    scored_by_labels,
)

_TOKEN_ARGUMENTS = MODEL_INPUTS | {"return_dict", "labels", "fused_lm_head", "output_router_logits"}
_REWARD_ARGUMENTS = MODEL_INPUTS | {"return_dict", "margin"}


def model_inputs(batch: Batch, prefix: str = "") -> CallArguments:
    """What the model is called with: for the batch's own rows, or for those whose keys have the `prefix`."""
    inputs = {key: value for key, value in batch.items() if not key.startswith(KL)}
    inputs |= {key.removeprefix(KL): value for key, value in batch.items() if prefix and key.startswith(KL)}
    inputs.pop("labels", None)
    return {key: value for key, value in inputs.items() if key not in LOSS_INPUTS} | {"use_cache": False}


def scores_by_calls(
    model: Callable[..., Any], batch: Batch, groups: Sequence[Group], *, generates: bool, routers: bool = False
) -> Scores:
    """Call the model as TRL does, and pick the groups' scores from its padded output."""
    device = batch["input_ids"].device
    if not generates:
        rewards = model(**model_inputs(batch)).logits[:, 0].to(device)
        return Scores(rewards.index_select(0, *upload(device, padded_places(groups, None))))
    if has_samples(batch):
        batch, groups = _one_row_for_each_sample(batch, groups)
    width = max(batch[key].shape[1] for key in id_keys(batch)) - 1
    places = padded_places(groups, width)
    labels = np.zeros(sum(len(batch[key]) for key in id_keys(batch)) * width, dtype=bool)
    labels[places] = True
    index, marks = upload(device, places, np.pad(labels.reshape(-1, width), ((0, 0), (1, 0))))
    outputs = []
    for key, scored in zip(id_keys(batch), marks.split([len(batch[key]) for key in id_keys(batch)]), strict=True):
        prefix = key.removesuffix("input_ids")
        inputs = model_inputs(batch, prefix) | ({"output_router_logits": True} if routers and not prefix else {})
        ids = batch[key]
        with torch.set_grad_enabled(torch.is_grad_enabled() and not prefix):
            output = model(**inputs, labels=ids.where(scored[:, : ids.shape[1]], -100), fused_lm_head=True)
        found = Scores._make([*(getattr(output, name) for name in TokenScores._fields), output.aux_loss])
        outputs.append(found.each(partial(_fitted, columns=ids.shape[1] - 1, width=width, device=device)))
    fields = zip(*(output[:-1] for output in outputs), strict=True)
    picked = [None if parts[0] is None else torch.cat(parts).index_select(0, index) for parts in fields]
    aux_loss = outputs[0].aux_loss
    return Scores._make([*picked, None if aux_loss is None else aux_loss.reshape(1).to(device)])


def has_samples(batch: Batch) -> bool:
    """Whether a row holds several samples, and so must not be read as one sequence."""
    return SAMPLE_INDEX in batch or KL + SAMPLE_INDEX in batch


def _one_row_for_each_sample(batch: Batch, groups: Sequence[Group]) -> tuple[Batch, list[Group]]:
    if unknown := sorted(batch.keys() - KNOWN_KEYS):
        raise PrefPadError(
            f"{groups[0].origin}: a batch with {unknown} cannot be scored turn by turn. Give each assistant turn a row "
            "of its own, with the turns before it as its prompt."
        )
    samples = samples_of(groups)
    ids, mask = upload(batch["input_ids"].device, *pad_right([sample.model_ids for sample in samples], pad_id=0))
    unfolded: dict[str, Any] = {"input_ids": ids, "attention_mask": mask}
    if (shown := batch.get(IMAGES)) is not None:
        own = [sample.images.rows[0] if sample.images else () for sample in samples]
        unfolded[IMAGES] = BatchImages(own, shown.token_id, shown.type_keys)
    rows = iter(range(len(samples)))
    moved = [group.part(replace(sample, offset=0) for sample in group.samples) for group in groups]
    return unfolded, [replace(group, values={ROWS: [next(rows) for _ in group.samples]}) for group in moved]


def whole_outputs(model: Callable[..., Any], batch: Batch, groups: Sequence[Group]) -> Any:
    """The model's own outputs for `compute_metrics`, with logits in the shape of the batch."""
    if not has_samples(batch):
        return model(**model_inputs(batch))
    groups = [group.part(sample for sample in group.samples if sample.needs_gradient) for group in groups]
    outputs = model(**model_inputs(_one_row_for_each_sample(batch, groups)[0]))
    logits = outputs.logits.new_zeros(*batch["input_ids"].shape, outputs.logits.shape[-1])
    located = (found for group in groups for found in zip(group.values[ROWS], group.samples, strict=False))
    for own, (row, sample) in zip(outputs.logits, located, strict=True):
        logits[row, sample.offset : sample.offset + len(sample.ids)] = own[: len(sample.ids)]
    outputs.logits = logits
    return outputs


def _fitted(scores: Tensor, columns: int, width: int, device: torch.device) -> Tensor:
    """Each row's last `columns`, which follow any virtual tokens, filled up to `width` and laid end to end."""
    return F.pad(scores[:, -columns:].to(device), (0, width - columns)).flatten()


def answer_call(
    kind: DataKind, warn_once: Callable[[str], None], runner: Runner, args: tuple[Any, ...], kwargs: CallArguments
) -> ModelOutput | None:
    """Score a call from TRL or a subclass. Returns None if the model must run it, and tells `warn_once` why."""
    given = {name: value for name, value in kwargs.items() if value is not None and value is not False}
    given |= zip(("input_ids", "attention_mask", "positional arguments"), args, strict=False)
    found = _groups_of_call(runner, given, kind)
    if runner.sharded and not ranks.everywhere(not isinstance(found, str)):  # the two ways make other collective calls
        found = found if isinstance(found, str) else "Another rank's batch is not one for the engine"
    if isinstance(found, str):
        if torch.is_grad_enabled():  # not for generating, nor for the logits that `compute_metrics` gets
            warn_once(f"{found}, so it takes TRL's own padded path.")
            runner.tokens_trained += given["attention_mask"].numel() if "attention_mask" in given else 0
        return None
    scores = score_call(runner, found, given, routers="output_router_logits" in given)
    rows, columns = given["input_ids"].shape
    width = columns - 1 if runner.scorer.head.generates else None
    (places,) = upload(scores.values.device, padded_places(found, width))
    padded = scores.filed(places, rows * (width or 1)).each(lambda field: field.view(rows, -1))._asdict()
    if width is None:
        return SequenceClassifierOutput(logits=padded["values"])
    scored = given["labels"][:, 1:] != -100
    loss = -scores.values.sum() / scored.sum().clamp(min=1)
    if scores.aux_loss is not None:
        padded["aux_loss"] = scores.aux_loss[0]
        loss = loss + getattr(runner.scorer.config, "router_aux_loss_coef", 0.0) * scores.aux_loss[0]
    return FusedCausalLMOutput(loss=loss, label_mask=scored, log_probs=padded.pop("values"), **padded)


def _groups_of_call(runner: Runner, given: CallArguments, kind: DataKind) -> list[Group] | str:
    """The call's rows, or the reason why the engine cannot score it."""
    generates = runner.scorer.head.generates
    if generates and not given.keys() >= {"fused_lm_head", "labels"}:
        return "A call of the model asks for whole logits"
    if runner.scorer.virtual_tokens:
        return "A call of the model already holds prompt tuning's virtual tokens"
    if unknown := given.keys() - (_TOKEN_ARGUMENTS if generates else _REWARD_ARGUMENTS):
        return f"The collator adds {sorted(unknown)} to a batch, or a subclass does"
    arrays = on_host(given)
    scored = None
    if "input_ids" in arrays and generates:
        arrays.setdefault("attention_mask", np.ones_like(arrays["input_ids"]))
        if (scored := scored_by_labels(arrays)) is None:
            return "A call of the model has labels that are not its ids"
    if (rows := read_rows(arrays, scored)) is None:
        return "A batch has a hole in its attention mask, or positions of its own"
    in_pairs = kind is DataKind.PAIRS and len(rows) % 2 == 0  # a subclass may score one side alone
    count = len(rows) // 2 if in_pairs else len(rows)
    members = [range(number, len(rows), count) for number in range(count)]
    return groups_of_rows(rows, members, given.get(IMAGES), (), kind.noun)
