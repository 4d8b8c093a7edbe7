"""The layout that training will give a model, told from its config. The model is built without weights."""

from contextlib import suppress

import numpy as np
import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForImageTextToText,
    PretrainedConfig,
)

from prefpad import compat
from prefpad.core.groups import Sample
from prefpad.engine.check import support
from prefpad.engine.check.layout import Verdict
from prefpad.engine.heads import Head
from prefpad.engine.passes import Pass
from prefpad.engine.scorer import Layout, Scorer
from prefpad.engine.tower import obstacle_to_tower
from prefpad.models.loading import auto_class

_LAYERS_TRIED = 4


def forecast(config: PretrainedConfig, head: Head, *, images: bool = False, trust_remote_code: bool = False) -> Verdict:
    """The self-check can overrule this verdict, because only it sees the model's numbers.

    `images` says whether the data has any.
    """
    whole = head.generates and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    whole = whole and (images or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING)  # the text model tells as much
    builder = AutoModelForImageTextToText if whole else auto_class(config, reward=not head.generates)
    remote = {"trust_remote_code": trust_remote_code} if hasattr(builder, "from_config") else {}
    with torch.device("meta"):
        model = compat.model_from_config(builder, config, **remote).eval()
    scorer = Scorer(model, head, 0, torch.device("meta"))
    if reason := (images and obstacle_to_tower(model)) or support.needs_own_forward(scorer):
        return Verdict(Layout.NATIVE, reason)
    if reason := support.obstacle_to_sharing(scorer):
        return Verdict(Layout.PADDED, reason)
    if reason := support.obstacle_to_packing(scorer) or _obstacle_in_first_layers(scorer):
        return Verdict(Layout.UNFOLDED, reason, support.UNFOLDED_DETAIL)
    return Verdict(Layout.PACKED, detail=support.mixers_detail(scorer))


def _obstacle_in_first_layers(scorer: Scorer) -> str | None:
    """A packed pass on shapes alone shows what the layers ask of their attention."""

    def stop(*given: object) -> None:
        raise StopIteration

    for layer in scorer.text_layers[_LAYERS_TRIED:]:
        layer.register_forward_pre_hook(stop)
    scorer.use(Layout.PACKED)
    with torch.no_grad(), suppress(Exception):  # it ends where a layer needs real numbers, as experts do
        scorer.run(Pass.of([Sample(np.arange(3, 7), np.arange(1, 4))]))
    return None if scorer.last_route is None else support.obstacle_seen(scorer, whole=False)
