"""Where prefpad depends on the insides of TRL, transformers and accelerate. `test_contracts.py` tests each such name.

This file reads their private names, and holds every attribute that has to be swapped for the length of a call.
`trainers/trl.py` overrides their private methods. Nothing of prefpad is imported here, and nothing heavy.
"""

from __future__ import annotations

import copy
import inspect
import os
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor, nn
    from transformers import PreTrainedModel, Trainer

Forward = Callable[..., Any]

WRAPPED_FORWARD = "prefpad_wraps"  # the attribute by which our own wrapper names the function beneath it
CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"  # what a layer hands itself to, to be run again later
IDLE_CONFIG_KEYS = ("_name_or_path",)  # what a config says of where it was loaded from
TOKENIZER_ENTRY_POINTS = ("__call__", "_encode_plus")
# Code in any of these can see or change a micro-batch between the loader and the loss.
KL_METHOD = "_compute_kl_logps"
DATASET_METHOD = "_prepare_dataset"
LOSS_METHODS = ("compute_loss", "_compute_loss", KL_METHOD)
BATCH_METHODS = (
    *LOSS_METHODS,
    *("_prepare_inputs", "_prepare_input", "compute_loss_context_manager", "autocast_smart_context_manager"),
)
COLUMN_METHODS = ("__init__", "_set_signature_columns_if_needed")  # where a subclass may ask for more columns
PIXEL_METHODS = ("training_step", "prediction_step", "compute_ref_log_probs")  # they too are handed a batch
LOADER_METHODS = ("get_train_dataloader", "_get_dataloader", "_get_train_sampler")
LOOP_METHODS = ("training_step", "get_batch_samples", "_run_epoch", "_inner_training_loop")
# Of the methods in `trainers/trl.py`, those that no library need have, and those of trainers with a reference alone.
_OWN_METHODS = {"_on_accelerator", "_set_up", "_loss_of_calls", "end"}
_REFERENCE_METHODS = {"_precompute_ref_logps", "_compute_loss", "compute_ref_log_probs"}


def library_methods(overrides: type, *, with_reference: bool) -> list[str]:
    """The methods that a trainer's library must have, because prefpad overrides them."""
    names = {name for name, value in vars(overrides).items() if inspect.isfunction(value)} - _OWN_METHODS
    return sorted(names | _REFERENCE_METHODS if with_reference else names - _REFERENCE_METHODS)


def overridden(trainer: Trainer, *names: str) -> list[str]:
    """Those of the trainer's methods that the user's code has replaced, in a subclass or on the object."""
    libraries = ("prefpad", "trl", "transformers", "builtins")
    classes = [kind for kind in type(trainer).__mro__ if kind.__module__.partition(".")[0] not in libraries]
    return [name for name in names if any(name in vars(owner) for owner in (trainer, *classes))]


def detached_trainer(trainer: Trainer) -> Trainer:
    """A copy on which TRL's loss runs alone on the host, finds the reference in the batch, and leaves no trace."""
    alone = SimpleNamespace(device="cpu", parallelism_config=None)
    alone.gather = alone.gather_for_metrics = lambda tensor: tensor
    detached = copy.copy(trainer)
    vars(detached).update(accelerator=alone, precompute_ref_logps=True, _metrics=defaultdict(lambda: defaultdict(list)))
    return detached


def kl_logps(trainer: Trainer, model: nn.Module, batch: Mapping[str, Tensor]) -> Tensor:
    return trainer._compute_kl_logps(model, batch)


@contextmanager
def swapped(owner: object, **values: object) -> Iterator[None]:
    own = vars(owner)
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            del own[name]
        own.update(before)


def with_uneven_ranks(trainer: Trainer, weight: float) -> ExitStack:
    """TRL's step where the ranks' batches differ in size. This rank's loss has that `weight`.

    The Trainer divides each loss by a count, and has no other way to weight the loss of any subclass. TRL gathers its
    metrics as if all batches were equal, and those of a rank with no weight must be left out.
    """
    import torch
    from accelerate.utils import gather_object

    def gather(tensor: Tensor) -> Tensor:
        mine = torch.atleast_1d(tensor.detach()).cpu()
        return torch.cat(gather_object([mine if weight else mine[:0]])).to(tensor.device)

    count = trainer.current_gradient_accumulation_steps / weight if weight else float("inf")
    stack = ExitStack()
    stack.enter_context(swapped(trainer, current_gradient_accumulation_steps=count))
    stack.enter_context(swapped(trainer.accelerator, gather=gather))
    return stack


@contextmanager
def with_forwards(forwards: Mapping[nn.Module, Forward]) -> Iterator[None]:
    """Give modules another `forward`, which no hook can do. One that a library has patched keeps its patch."""

    def place(module: nn.Module) -> dict[str, Any]:
        outer = vars(module).get("forward")
        return vars(outer) if hasattr(outer, "is_detour") else vars(module)

    free = [module for module in forwards if "forward" not in place(module)]
    for module in free:
        place(module)["forward"] = forwards[module]
    try:
        yield
    finally:
        for module in free:
            # `model.train()` has transformers apply its Hub kernels anew, which takes ours off or replaces it.
            if place(module).get("forward") is forwards[module]:
                del place(module)["forward"]


def with_globals(function: Forward, names: Mapping[str, object]) -> Forward:
    """A copy of a function and its decorators that finds other values under some global `names`.

    A layer calls RoPE as a function of its module, which no hook reaches.
    """
    if not isinstance(function, FunctionType):
        return function
    scope = function.__globals__
    cells = function.__closure__ or ()
    if (inner := getattr(function, "__wrapped__", None)) is None:
        scope = {**scope, **names}
    else:
        cells = tuple(CellType(with_globals(inner, names)) if cell.cell_contents is inner else cell for cell in cells)
    copied = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
    copied.__kwdefaults__ = function.__kwdefaults__
    return copied


def retains_graph() -> bool:
    """Whether the backward pass that is running was called with `retain_graph`."""
    import torch

    return torch._C._autograd._get_current_graph_task_keep_graph()


def has_no_values(tensor: Tensor) -> bool:
    from torch._subclasses import FakeTensor

    return tensor.is_meta or isinstance(tensor, FakeTensor)


@contextmanager
def training_only(model: nn.Module, kept: Collection[nn.Module], *, kernels: bool | None = None) -> Iterator[None]:
    """Only the `kept` modules may be in training mode. Afterwards, each module has its own mode back.

    `model.train()` also makes transformers swap its Hub kernels. So it is called only if `kernels` names a mode.
    """
    modes = {module: module.training for module in model.modules()}
    if kernels is not None:
        model.train(kernels)
    for module in modes.keys() - kept:
        module.training = False
    try:
        yield
    finally:
        if kernels is not None:
            model.train(modes[model])
        for module, training in modes.items():
            module.training = training


def metrics_snapshot(trainer: Trainer) -> Callable[[], None]:
    """A function that takes TRL's running metrics back to where they are now."""
    saved = copy.deepcopy(trainer._metrics)
    tokens = trainer._total_train_tokens

    def restore() -> None:
        trainer._metrics.update(copy.deepcopy(saved))
        trainer._total_train_tokens = tokens

    return restore


class _Pooled(list[float]):
    """Stands for a metric's values since the last log, of which TRL takes the mean. It holds their weighted mean."""

    total = count_of_items = 0.0

    def add(self, total: float, count: float) -> None:
        self.total += total
        self.count_of_items += count
        self[:] = [self.total / self.count_of_items]


def record_metrics(trainer: Trainer, metrics: Mapping[str, tuple[float, float]], *, pooled: bool) -> None:
    """Add a micro-batch's totals and counts to what TRL logs next. Its `num_tokens` go into a running total."""
    running = trainer._metrics["train" if trainer.model.training else "eval"]
    for name, (total, count) in metrics.items():
        if name == "num_tokens":
            trainer._total_train_tokens += round(total) // trainer._tp_size if trainer.model.training else 0
            running[name] = [trainer._total_train_tokens]
        elif pooled:
            running.setdefault(name, _Pooled()).add(total, count)
        else:
            running[name].append(total / count)


def name_method(trainer: Trainer, name: str, paper: Mapping[str, str]) -> None:
    """What the model card says that the model was trained with."""
    trainer._name = name
    trainer._paper = paper
    trainer._tag_names = ["trl", name.lower()] if paper else ["trl"]


def evaluation_metrics(trainer: Trainer) -> dict[str, float]:
    """What TRL is about to log for the evaluation that has just run."""
    return {key: sum(values) / len(values) for key, values in trainer._metrics["eval"].items()}


def signature_columns(trainer: Trainer) -> list[str]:
    trainer._set_signature_columns_if_needed()
    return trainer._signature_columns


def train_batch_size(trainer: Trainer) -> int:
    return trainer._train_batch_size


def on_device(trainer: Trainer, batch: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    return trainer._prepare_inputs(batch)


def move_to_device(trainer: Trainer) -> None:
    trainer._move_model_to_device(trainer.model, trainer.args.device)


def steps_in_backward(model: nn.Module) -> bool:
    """Layer-wise optimizers, such as GaLore's and APOLLO's, step from a hook on each weight."""
    return any(weight._post_accumulate_grad_hooks for weight in model.parameters())


def fake_tensors() -> AbstractContextManager[object]:
    """Tensors that are made inside the block have no memory, and neither has anything computed from them later."""
    from torch._subclasses import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


def model_from_config(kind: Any, config: object, **options: object) -> PreTrainedModel:
    """`kind` is a model's class or an auto class. Only the latter has a public way to do this."""
    return (getattr(kind, "from_config", None) or kind._from_config)(config, **options)


def layers_not_to_split(model: PreTrainedModel) -> set[str]:
    return set(getattr(model, "_no_split_modules", None) or ())


def stays_in_fp32(model: PreTrainedModel, name: str, dtype: str) -> bool:
    """Whether transformers keeps the weight `name` in fp32 when it loads the model as `dtype`."""
    patterns = [*(model._keep_in_fp32_modules_strict or ())]
    patterns += (model._keep_in_fp32_modules or ()) if dtype == "float16" else ()
    return any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns)


def was_read_from_checkpoint(weight: Tensor) -> bool:
    return getattr(weight, "_is_hf_initialized", False)


@contextmanager
def one_weight_at_a_time() -> Iterator[None]:
    """`from_pretrained` would read ahead in threads, and reserve a GPU's memory for the whole model at the start."""
    from transformers import modeling_utils

    before = os.getenv("HF_DEACTIVATE_ASYNC_LOAD", "0")
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
    try:
        with swapped(modeling_utils, caching_allocator_warmup=lambda *args, **kwargs: None):
            yield
    finally:
        os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = before


class _Selection(threading.local):
    attention: str | None = None


_SELECTION = _Selection()


def selected_attention() -> str | None:
    return _SELECTION.attention


def attention_of(config: Any) -> str:
    return str(config._attn_implementation)


def select_attention(implementation: str | None) -> str | None:
    """Have every model use this attention implementation in the present thread, or its own. Returns the one before."""
    _let_threads_select()
    before = _SELECTION.attention
    _SELECTION.attention = implementation
    return before


@cache
def _let_threads_select() -> None:
    """A layer reads the implementation's name from its config, which all threads share. No argument overrides that."""
    from transformers import PretrainedConfig

    stock = PretrainedConfig._attn_implementation
    read = stock.fget
    PretrainedConfig._attn_implementation = stock.getter(lambda config: _SELECTION.attention or read(config))


def checkpoint_function(layer: nn.Module) -> Forward:
    return getattr(layer, CHECKPOINT_FUNCTION)


def checkpoints_in_forward() -> bool:
    """Older releases of transformers checkpoint a layer's `__call__`, and so are outside any `forward` of ours."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    return "__call__" not in vars(GradientCheckpointingLayer)


def forward_without_checkpointing(layer_class: Any) -> Forward:
    return layer_class.forward.__wrapped__ if checkpoints_in_forward() else layer_class.forward


def may_know(trainer_class: type[Trainer], name: str) -> bool:
    """False if the source of TRL's loss never has this name in quotes, and so cannot take it as a setting."""
    try:
        return f'"{name}"' in inspect.getsource(trainer_class._compute_loss)
    except (OSError, TypeError):  # installed without its source
        return True


def unbound_forward(model: PreTrainedModel) -> Forward:
    """The model's present `forward`, as a function that runs whichever copy of the model it is given.

    TRL's fused head passes plain calls to a method that is bound to the model that it was added to.
    """
    outer = _unbound(model.forward)
    plain = _beneath_fused_head(outer)
    if plain is None:
        return outer

    def forward(module: nn.Module, *args: Any, fused_lm_head: bool = False, **kwargs: Any) -> Any:
        return outer(module, *args, fused_lm_head=True, **kwargs) if fused_lm_head else plain(module, *args, **kwargs)

    setattr(forward, WRAPPED_FORWARD, plain)
    return forward


def forget_earlier_trainers(model: PreTrainedModel) -> None:
    """Take off what earlier trainers put around `forward`. In a copy of a model, TRL's part still runs the original."""
    own = vars(model)
    if "_original_forward" in own:  # accelerate's autocast, which it adds again once it has forgotten the model
        own["forward"] = own.pop("_original_forward")
        own.pop("_is_accelerate_prepared", None)
    if "forward" in own:
        forward = _unbound(own["forward"])
        while (
            beneath := _beneath_autocast(forward)
            or getattr(forward, WRAPPED_FORWARD, None)
            or _beneath_fused_head(forward)
        ):
            forward = beneath
            own["forward"] = MethodType(forward, model)


def _beneath_autocast(forward: Any) -> Forward | None:
    """An older Trainer has accelerate wrap the model again for each run, and only the last wrapper is remembered."""
    converted: Any = getattr(forward, "__wrapped__", None)
    return converted.model_forward.__wrapped__ if type(converted).__name__ == "ConvertOutputsToFp32" else None


def _beneath_fused_head(forward: Forward) -> Forward | None:
    if getattr(getattr(forward, "__code__", None), "co_name", None) != "_fused_forward":
        return None
    return _unbound(inspect.getclosurevars(forward).nonlocals["original_forward"])


def _unbound(forward: Callable[..., Any]) -> Forward:
    if isinstance(forward, MethodType):
        return forward.__func__
    if isinstance(forward, partial) and len(forward.args) == 1:  # accelerate's hook for a `device_map`
        return forward.func
    return lambda module, *args, **kwargs: forward(*args, **kwargs)
