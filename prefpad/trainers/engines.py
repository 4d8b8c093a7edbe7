"""A trainer's policy and reference on the engine: checked once, and answering the calls that others make of them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from accelerate.utils import DynamoBackend, is_peft_model
from datasets import Dataset
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase, Trainer
from transformers.integrations import liger
from transformers.modeling_outputs import SequenceClassifierOutput
from transformers.utils import ModelOutput
from trl.trainer.utils import FusedCausalLMOutput

from prefpad import compat, ranks
from prefpad.collate.images import IMAGES
from prefpad.encode.images import ImageEncoder
from prefpad.encode.saved import REFERENCE
from prefpad.encode.table import id_columns
from prefpad.engine.check.support import obstacle_to_merging, rope_threshold, unfamiliar_adapter
from prefpad.engine.fusions import without_cuda_graphs
from prefpad.engine.heads import Head
from prefpad.engine.memory.plan import Limits, parse_budget
from prefpad.engine.passes import Scores
from prefpad.engine.reference import Reference
from prefpad.engine.runner import Runner
from prefpad.engine.scorer import CallArguments, Layout, Scorer, answering
from prefpad.engine.step import score, score_reference
from prefpad.engine.tower import FeatureCache, Tower, obstacle_to_tower
from prefpad.errors import PrefPadError
from prefpad.methods.base import MODEL_INPUTS, Batch, Method, batch_sequences
from prefpad.models.weights import as_reference
from prefpad.notices import say, warn
from prefpad.packing.sequences import Sequences
from prefpad.trainers.batches import on_host, read_everywhere
from prefpad.trainers.config import Options
from prefpad.trainers.data import column

_TOKEN_ARGUMENTS = MODEL_INPUTS | {"return_dict", "labels", "fused_lm_head", "output_router_logits"}
_REWARD_ARGUMENTS = MODEL_INPUTS | {"return_dict", "margin"}


@dataclass
class Engines:
    """While `plain` is set, the engine stays out of the way, and TRL's own code calls the models.

    Models are looked up anew each time, because a script may give the trainer another one.
    """

    trainer: Trainer
    head: Head
    method: Callable[[], Method]
    tokenizer: PreTrainedTokenizerBase
    options: Options
    max_length: int | None
    warn_once: Callable[[str], None]
    plain: bool
    _runners: dict[nn.Module, Runner] = field(default_factory=dict)
    _checked: set[Runner] = field(default_factory=set)
    _reference: Reference | None = None
    _towers: Callable[[PreTrainedModel, bool], Tower] | None = None  # set if the data has images
    _compile_options: dict[str, object] | None = None

    @property
    def policy(self) -> Runner:
        return self._runner(self.trainer.model)

    @property
    def runners(self) -> list[Runner]:
        models = (self.trainer.model, getattr(self.trainer, "ref_model", None))
        return [self._runner(model) for model in models if model is not None]

    @property
    def reference(self) -> Reference:
        """A separate model, or else the policy with its adapter off, or with the frozen copy of that adapter."""
        runner = self.runners[-1]
        shared = runner is self.policy and is_peft_model(model := runner.scorer.model)
        adapter = REFERENCE if shared and REFERENCE in model.peft_config else None
        if self._reference is None or (self._reference.runner, self._reference.adapter) != (runner, adapter):
            selected = [partial(as_reference, model)] if shared else []
            self._reference = Reference(runner, adapter, *selected)
        return self._reference

    @property
    def packed(self) -> bool:
        """Whether the self-check has run, and has found that every model can be packed."""
        return not self.plain and all(runner in self._checked and runner.packed for runner in self.runners)

    @property
    def scores_rows_alone(self) -> bool:
        """Whether it is known by now that no sequence's result depends on the other rows of its batch."""
        return not self.plain and (self.policy in self._checked or not unfamiliar_adapter(self.policy.scorer.model))

    def set_up(self) -> None:
        """accelerate would compile each model as a whole, and so anew for every tree. We compile its layers."""
        if self.plain:
            return
        if reason := next(filter(None, (obstacle_to_merging(runner.scorer.model) for runner in self.runners)), None):
            self._stand_aside(reason)
            return
        plugin = self.trainer.accelerator.state.dynamo_plugin
        if plugin.backend != DynamoBackend.NO:
            options = {"backend": plugin.backend.value.lower(), "mode": plugin.mode, "options": plugin.options}
            asked = {key: value for key, value in options.items() if value not in (None, "default")}
            self._compile_options = without_cuda_graphs(asked)
            if self._compile_options != asked:
                say("Layers are compiled without CUDA graphs, which cannot be recorded inside a checkpointed layer.")
            plugin.backend = DynamoBackend.NO

    def check_lengths(self, datasets: list[object]) -> None:
        """Dynamic and long RoPE rescale all of a batch's positions once one of its sequences passes a threshold."""
        threshold = rope_threshold(self.trainer.model.config.get_text_config())
        if not threshold or (self.max_length or np.inf) <= threshold:
            return
        stored = [data for data in datasets if isinstance(data, Dataset) and "length" in data.column_names]
        if len(stored) == len(datasets) and all(column(data, "length").max() <= threshold for data in stored):
            return
        problem = (
            f"This model rescales all positions once any sequence in a batch passes {threshold} tokens, so a score "
            f"would depend on the other rows. Set `max_length` to {threshold}"
        )
        if self.options.self_check:
            raise PrefPadError(f"{problem}, or, to train anyway, set `self_check=False`.")
        self.warn_once(f"{problem} to avoid that.")

    def take_images(self, encoder: ImageEncoder) -> None:
        """Have the engine run the vision towers, or else stand aside. This comes before `set_up`."""
        scorers = [runner.scorer for runner in self.runners]
        reason = next(filter(None, (obstacle_to_tower(scorer.base) for scorer in scorers)), None)
        if names := compat.overridden(self.trainer, *compat.BATCH_METHODS, *compat.PIXEL_METHODS):
            reason = f"{type(self.trainer).__name__} overrides `{names[0]}`, which may read a batch's `pixel_values`"
        if reason or any(scorer.virtual_tokens for scorer in scorers):
            self._stand_aside(reason or "prompt tuning moves the places of the images' tokens")
            return
        cache = FeatureCache()
        self._towers = lambda model, sharded: Tower(model, encoder, cache, sharded)

    def refresh_towers(self) -> None:
        for runner in () if self.plain else self.runners:
            if runner.scorer.tower is not None:
                runner.scorer.tower.refresh(runner.scorer.model)

    def require_even_images(self, batches: list[Batch]) -> None:
        """On TRL's path, a rank with no image would skip the tower's collective calls, and the others would hang."""
        if self.plain and self.policy.sharded and "vision_config" in self.policy.scorer.base.config.sub_configs:
            shown = ranks.gather([IMAGES in batch or "pixel_values" in batch for batch in batches])
            if (shown != shown[0]).any():
                raise PrefPadError(
                    "One rank's batch has no image and another's has, which a sharded model cannot take on TRL's own "
                    "path. Give every row an image, or train with DDP."
                )

    def check(self, runners: list[Runner] | None = None) -> None:
        """Choose each model's layout, once, by comparing it with every sequence scored alone."""
        for runner in () if self.plain else runners or self.runners:
            if runner not in self._checked and not self.plain:
                self._check(runner, "the model" if runner is self.policy else "the reference model")
                self._checked.add(runner)

    def forget_unused(self) -> None:
        """Let go of a model that the trainer no longer has."""
        used = self.runners
        self._runners = {model: runner for model, runner in self._runners.items() if runner in used}
        self._checked &= set(used)
        self._reference = self._reference if self._reference and self._reference.runner in used else None

    @contextmanager
    def serving(self, runners: list[Runner] | None = None, *, fast: bool = False) -> Iterator[None]:
        """Calls of the models are packed inside the block. With `fast`, it must hold their backward pass too."""
        self.check(runners)
        runners = [] if self.plain else runners or self.runners
        answer = partial(_answer_call, self.method().replies, self.warn_once)
        with ExitStack() as stack:
            for runner in runners if fast else ():
                stack.enter_context(runner.fast())
            stack.enter_context(answering({runner.scorer.base: partial(answer, runner) for runner in runners}))
            yield

    def begin_epoch(self) -> None:
        self.refresh_towers()
        if not self.plain and self.method().needs_reference:
            self.reference.share()

    def will_reuse_reference(self) -> bool:
        """Whether the present batch comes again, in a later epoch or evaluation."""
        state = self.trainer.state
        return not self.trainer.model.training or (state.epoch or 0) + 1 < state.num_train_epochs

    def reference_scores(self, batch: Batch, *, remember: bool) -> Scores | None:
        """For a loss that calls the policy itself. None where it has to call the reference too."""
        self.check([] if self.plain else [self.reference.runner])
        if self.plain or (read := read_everywhere([batch], self.method())) is None:
            return None
        return score_reference(self.reference, self.without_gradient(read), remember=remember)[0]

    def without_gradient(self, batches: list[Sequences]) -> list[Sequences]:
        """An example of one reply has a KL row beside it, and the two need not share a pass that has no gradient."""
        return [batch.row_by_row() for batch in batches] if self.method().replies == 1 else batches

    def _runner(self, model: nn.Module) -> Runner:
        if model not in self._runners:
            trainer, options, accelerator = self.trainer, self.options, self.trainer.accelerator
            unwrapped = accelerator.unwrap_model(model, keep_torch_compile=False)
            known = [runner for runner in self._runners.values() if runner.scorer.model is unwrapped]
            if not known:
                pad_id, budget = self.tokenizer.pad_token_id, parse_budget(options.max_batch_tokens)
                scorer = Scorer(unwrapped, self.head, pad_id, accelerator.device, accelerator.autocast)
                multiple, offload = trainer.args.pad_to_multiple_of, trainer.args.activation_offloading
                limits = Limits(budget, options.use_spare_memory, self.max_length, multiple, offload)
                sharded = (
                    trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or not ranks.data_parallel(accelerator)
                )
                known = [Runner(scorer, self.tokenizer, limits, sharded=sharded)]
            self._runners[model] = known[0]
        return self._runners[model]

    def _check(self, runner: Runner, role: str) -> None:
        model, args, trained = runner.scorer.model, self.trainer.args, runner is self.policy
        if self._towers is not None:
            runner.scorer.tower = self._towers(runner.scorer.base, runner.sharded)
        if trained and args.use_liger_kernel:  # the Trainer would put them in only after this check
            liger.apply_liger_kernel(model, args.liger_kernel_config)
        with compat.training_only(model, set(model.modules()), kernels=trained or None):
            verdict = runner.prepare(self._against_packing(), self._examples() if trained else None)
        largest, right = verdict.difference.largest, ranks.everywhere(verdict.difference.ok)
        if verdict.training_fault or (not right and unfamiliar_adapter(model)):
            self._stand_aside(verdict.training_fault or f"with {unfamiliar_adapter(model)}, scores depend on the batch")
            return
        if not right:
            problem = (
                f"Even padded, {role} scores a batch differently from its sequences alone, by up to {largest:.3g}."
            )
            if self.options.self_check:
                raise PrefPadError(f"{problem} See `prefpad verify`; to train anyway, set `self_check=False`.")
            warn(problem)
        elif verdict.layout is Layout.PACKED:
            agreement = f"packed and unpacked {self.head.what} differ no more than rounding explains"
            say(f"Packing is on for {role}: {agreement}. {verdict.detail}")
        else:
            tell = warn if self.options.packing else say
            tell(f"Batches are padded for {role}: {verdict.reason}. {verdict.detail}".strip())
        if runner.scorer.tower is not None:
            runner.scorer.tower.refresh(model)
        for note in verdict.notes:
            self.warn_once(note)
        if self._compile_options is not None:
            runner.compile(self._compile_options)
            if not runner.scorer.layers:
                warn(f"`torch_compile` is ignored for {role}, whose layers are not of transformers' usual class.")

    def _stand_aside(self, reason: str) -> None:
        if self.head.generates and self.trainer.model.config.is_encoder_decoder:
            raise PrefPadError(f"This encoder-decoder model cannot be trained, because {reason}. Use plain LoRA.")
        self.plain = True
        unused = {"`max_batch_tokens`": self.options.max_batch_tokens, "`torch_compile`": self._compile_options}
        ignored = "".join(f" {name} is ignored." for name, value in unused.items() if value is not None)
        warn(f"Training takes TRL's own path, because {reason}.{ignored}")

    def _examples(self) -> list[list[np.ndarray]]:
        """The ids of the first two rows. A stream gives none, because reading it could use its rows up."""
        data = self.trainer.train_dataset
        if not isinstance(data, Dataset):
            return []
        names = [name for name in id_columns(data.column_names) if name in data.column_names]
        return [
            [np.array(row[name], dtype=np.int64) for name in names] for row in data.take(min(2, len(data))) if names
        ]

    def _against_packing(self) -> str | None:
        if not self.options.packing:
            return "`packing` is off"
        if self.trainer.args.neftune_noise_alpha is not None:
            return "NEFTune scales its noise by the row's length"
        if not ranks.data_parallel(self.trainer.accelerator):
            return "the tree is not divided for tensor, context or sequence parallelism"
        return None


def _answer_call(
    replies: int, warn_once: Callable[[str], None], runner: Runner, args: tuple[object, ...], kwargs: CallArguments
) -> ModelOutput | None:
    """Score a call from TRL or a subclass. Returns None if the model must run it, and tells `warn_once` why."""
    given = {name: value for name, value in kwargs.items() if value is not None and value is not False}
    given |= zip(("input_ids", "attention_mask", "positional arguments"), args, strict=False)
    found = _sequences_of_call(runner, given, replies)
    if runner.sharded and not ranks.everywhere(not isinstance(found, str)):  # the two ways make other collective calls
        found = found if isinstance(found, str) else "Another rank's batch is not one for the engine"
    if isinstance(found, str):
        if torch.is_grad_enabled():  # not for generating, nor for the logits that `compute_metrics` gets
            warn_once(f"{found}, so it takes TRL's own padded path.")
            runner.tokens_trained += given["attention_mask"].numel() if "attention_mask" in given else 0
        return None
    (scores,) = score(runner, [found], given=given, statistics=True, routers="output_router_logits" in given)
    if not runner.scorer.head.generates:
        return SequenceClassifierOutput(logits=scores.values)
    scored = given["labels"][:, 1:] != -100
    loss = -scores.values.sum() / scored.sum().clamp(min=1)
    if scores.aux_loss is not None:
        loss = loss + getattr(runner.scorer.config, "router_aux_loss_coef", 0.0) * scores.aux_loss[0]
    return FusedCausalLMOutput(loss=loss, label_mask=scored, **scores.as_outputs())


def scores_of_call(model: nn.Module, inputs: CallArguments, scored: Tensor) -> Scores:
    """Call the model as TRL does, and return the result as scores for one of our own losses."""
    output = model(**inputs, labels=inputs["input_ids"].where(scored, -100), fused_lm_head=True)
    aux_loss = None if output.aux_loss is None else output.aux_loss.reshape(1).to(scored.device)
    found = Scores(output.log_probs, output.entropy, None, output.mean_logits, output.is_top1, aux_loss)
    return found.each(lambda column: column[:, 1 - scored.shape[1] :].to(scored.device))  # after any virtual tokens


def _sequences_of_call(runner: Runner, given: CallArguments, replies: int) -> Sequences | str:
    """The call's sequences, or the reason why the engine cannot score it."""
    generates = runner.scorer.head.generates
    if generates and not given.keys() >= {"fused_lm_head", "labels"}:
        return "A call of the model asks for whole logits"
    if runner.scorer.virtual_tokens:
        return "A call of the model already holds prompt tuning's virtual tokens"
    if unknown := given.keys() - (_TOKEN_ARGUMENTS if generates else _REWARD_ARGUMENTS):
        return f"The collator adds {sorted(unknown)} to a batch, or a subclass does"
    arrays = dict(on_host(given))
    if "input_ids" in arrays and generates:
        arrays.setdefault("attention_mask", np.ones_like(arrays["input_ids"]))
        scored = arrays["labels"] != -100
        if scored.shape != arrays["input_ids"].shape or (arrays["labels"] != arrays["input_ids"])[scored].any():
            return "A call of the model has labels that are not its ids"
    sequences = batch_sequences(arrays, scored if generates and "input_ids" in arrays else None, (), replies)
    if sequences is None:
        return "A batch has a hole in its attention mask, or positions of its own"
    return sequences.showing(given.get(IMAGES))
