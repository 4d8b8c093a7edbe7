"""Moving between the tree and its paths.

In a causal model a token's state depends on its prefix alone, so it is the same on every path that holds it. A module
that mixes tokens in a way of its own can therefore run, as it is and with its own kernels, on the paths. A module that
takes each token by itself can run on the distinct tokens. Both are exact, and so are their gradients.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map, tree_map_only

from prefpad.compat import Forward
from prefpad.core.paths import group_by_length, lay_out
from prefpad.core.tree import Tree
from prefpad.engine.passes import gather_rows
from prefpad.engine.route import with_detours

# The fixed cost of calling a mixer, counted in tokens. It is higher on a GPU, which waits for kernel launches.
_CPU_OVERHEAD = 48
_GPU_OVERHEAD = 1024


class DevicePaths(NamedTuple):
    """A `PathGroup` on the device."""

    slots: Tensor
    owners: Tensor
    sources: Tensor

    def holds(self, value: object) -> bool:
        return isinstance(value, Tensor) and value.shape[:2] == self.slots.shape

    def from_tree(self, row: Tensor) -> Tensor:
        return gather_rows(row.squeeze(0), self.slots.view(-1)).unflatten(0, self.slots.shape)

    def owned(self, rows: Tensor) -> Tensor:
        return _take(rows.flatten(0, 1), self.owners)

    def from_owned(self, owned: Tensor) -> Tensor:
        return gather_rows(owned, self.sources).unflatten(0, self.slots.shape)


class Paths:
    """One pass's paths on its device, from the arrays of `in_groups` or `in_rows`."""

    def __init__(self, sent: list[Tensor]) -> None:
        self.places = sent[0]
        self.groups = [DevicePaths(*sent[start : start + 3]) for start in range(1, len(sent), 3)]

    @staticmethod
    def in_groups(tree: Tree, device: torch.device, count: int | None) -> list[np.ndarray]:
        overhead = _CPU_OVERHEAD if device.type == "cpu" else _GPU_OVERHEAD
        members = group_by_length([len(path) for path in tree.contexts], overhead, count)
        groups, places = lay_out([[tree.contexts[index] for index in group] for group in members])
        return [places, *(array for group in groups for array in group)]

    @staticmethod
    def in_rows(tree: Tree, width: int) -> list[np.ndarray]:
        """One group: the padded batch itself."""
        (group,), places = lay_out([tree.paths], width)
        return [places, *group]


def on_paths(paths: Paths, projections: Iterable[nn.Module], forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """Call a mixer on each group of paths in place of the tree's row. Its `projections` see each token once."""
    shared = _SharedProjections()
    outputs = []

    def unfold(group: DevicePaths, value: Tensor) -> Tensor:
        return group.from_tree(value) if value.shape[:2] == (1, len(paths.places)) else value

    def fold(*parts: Any) -> Any:
        if not paths.groups[0].holds(parts[0]):
            return parts[0]
        owned = [group.owned(part) for group, part in zip(paths.groups, parts, strict=True)]
        return _take(_joined(owned), paths.places)[None]

    with with_detours({projection: partial(shared.run, projection) for projection in projections}).taken():
        for group in paths.groups:
            shared.begin(group)
            own_args, own_kwargs = tree_map_only(Tensor, partial(unfold, group), (args, kwargs))
            outputs.append(forward(*own_args, **own_kwargs))
    return tree_map(fold, *outputs)


class _SharedProjections:
    """Within one call of a mixer, a projection computes the tokens that a group owns and looks the others up."""

    def __init__(self) -> None:
        self._groups: list[DevicePaths] = []
        self._known: defaultdict[tuple[nn.Module, int], list[Tensor]] = defaultdict(list)
        self._calls: Counter[nn.Module] = Counter()
        self._latest: tuple[Tensor, Tensor] | None = None  # several projections read one input

    def begin(self, group: DevicePaths) -> None:
        self._groups.append(group)
        self._calls.clear()

    def run(self, projection: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Tensor:
        group = self._groups[-1]
        known = self._known[projection, self._calls[projection]]
        self._calls[projection] += 1
        by_token = len(args) == 1 and not kwargs and group.holds(args[0]) and args[0].ndim == 3
        if not by_token or len(known) != len(self._groups) - 1:
            return forward(*args, **kwargs)
        if self._latest is None or self._latest[0] is not args[0]:
            self._latest = args[0], group.owned(args[0])[None]
        known.append(forward(self._latest[1]).squeeze(0))
        return group.from_owned(_joined(known))


def on_distinct_tokens(
    group: DevicePaths, missed: Callable[[], None], forward: Forward, /, *args: Any, **kwargs: Any
) -> Any:
    """Call a module on a padded batch's distinct tokens. If its input is not per token, call `missed` too."""
    given = [*args, *kwargs.values()]
    if not given or not all(map(group.holds, given)) or given[0].ndim != 3:
        missed()
        return forward(*args, **kwargs)
    count = len(group.owners)
    if count == group.slots.numel():
        return forward(*args, **kwargs)

    def unfold(value: Tensor) -> Tensor:
        if value.shape[:2] == (1, count):
            return group.from_owned(value.squeeze(0))
        return gather_rows(value, group.sources) if value.shape[:1] == (count,) else value

    own_args, own_kwargs = tree_map_only(Tensor, lambda value: group.owned(value)[None], (args, kwargs))
    return tree_map_only(Tensor, unfold, forward(*own_args, **own_kwargs))


def _take(rows: Tensor, index: Tensor) -> Tensor:
    """For an index that names no row twice."""
    return rows.index_select(0, index.to(rows.device))  # layers of one model can sit on several devices


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
