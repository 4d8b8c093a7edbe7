"""How a recipe is started: on which devices, and with which accelerate config."""

import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import psutil

from prefpad.devices import device_env
from prefpad.devices.environment import P2P
from prefpad.devices.topology import Topology, gpu_names, read_memory, read_topology
from prefpad.devices.visible import CUDA, find_visible, locate
from prefpad.errors import PrefPadError
from prefpad.notices import printable, repeating, say, warn
from prefpad.planning.cards import CARDS, GB, Hardware, find_card
from prefpad.progress import waiting
from prefpad.recipes.shipped import LAUNCHERS, find_file
from prefpad.trainers.flags import is_on, names_given, read_yaml

_STRATEGIES = {"NO": "single", "MULTI_GPU": "ddp", "FSDP": "fsdp"}
_AMD_DRIVER = Path("/dev/kfd")


@dataclass(frozen=True)
class Launch:
    """`options` override the accelerate `config`, and `variables` are the device helper's."""

    config: str
    options: dict[str, str] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, strategy: str, gpus: int, flags: Sequence[str], *, has_bf16: bool = True) -> "Launch":
        """With a shipped config. Those ask for bf16, which would overrule a run that turns it off."""
        given = names_given(flags, "bf16", "fp16", "load_in_4bit")
        sharded = "fsdp_qlora" if is_on(given.get("load_in_4bit")) else "fsdp"
        name = {"single": "single_gpu", "ddp": "ddp", "fsdp": sharded}[strategy]
        options = {"num_processes": str(gpus)} if gpus > 1 else {}
        if is_on(given.get("fp16")):
            options["mixed_precision"] = "fp16"
        elif not is_on(given.get("bf16", has_bf16)):
            options["mixed_precision"] = "no"
        return cls(str((LAUNCHERS / f"{name}.yaml").resolve()), options)

    @property
    def is_one_process(self) -> bool:
        return read_yaml(self.config).get("distributed_type") == "NO"

    def line(self, recipe: str, flags: Sequence[str]) -> str:
        """For a shell."""
        variables = "".join(f"{name}={shlex.quote(value)} " for name, value in self.variables.items())
        words = ["accelerate", "launch", *self._arguments(), "-m", f"prefpad.recipes.{recipe}", *flags]
        return printable(variables + shlex.join(words))

    def command(self, module: str, flags: Sequence[str]) -> tuple[list[str], dict[str, str]]:
        """With the variables to add.

        For one process, accelerate only sets variables, and then stands between a signal and the run, and turns each
        failure into status 1. So that process is started directly.
        """
        if not self.is_one_process:
            launcher = [sys.executable, "-m", "accelerate.commands.launch", *self._arguments()]
            return [*launcher, "-m", module, *flags], self.variables
        settings: dict[str, Any] = {**read_yaml(self.config), **self.options}
        variables = {
            "ACCELERATE_USE_CPU": str(settings.get("use_cpu", False)),
            "ACCELERATE_MIXED_PRECISION": str(settings.get("mixed_precision") or "no"),
            "OMP_NUM_THREADS": settings.get("num_cpu_threads_per_process"),
        }
        variables |= {f"ACCELERATE_{name.upper()}": value for name, value in settings.get("dynamo_config", {}).items()}
        given = {name: str(value) for name, value in variables.items() if value is not None}
        return [sys.executable, "-m", module, *flags], self.variables | given

    def _arguments(self) -> list[str]:
        options = {"config_file": self.config, **self.options}
        return [word for name, value in options.items() for word in (f"--{name}", value)]


class Launcher:
    """Finds the GPUs once, and chooses each run's launch. `config` is the user's own choice of an accelerate config."""

    def __init__(self, devices: str | None, p2p: P2P, config: str | None, *, force: bool) -> None:
        self.config = config and find_file(config, LAUNCHERS)
        self.force = force
        stored = read_yaml(self.config) if self.config else {}
        with repeating():  # the helper says the same where it matters
            topology = read_topology()
        if devices is None and not stored.get("use_cpu"):
            count = _count_gpus(topology)
            devices = ",".join(map(str, range(min(count, 1) if stored.get("distributed_type") == "NO" else count)))
        self.variables = device_env(devices, p2p=p2p) if devices else {}
        entries = list(filter(None, self.variables.get(CUDA, "").split(",")))
        self.gpus = len(entries)
        if self.gpus > 1 and stored.get("distributed_type") == "NO":
            raise PrefPadError(f"{config} is for one process, and --devices names {self.gpus}. Name one device.")
        self.hardware = _hardware(entries, topology) if entries else None

    def choose(self, recipe: str, flags: Sequence[str]) -> Launch:
        if self.config:
            return self._as_configured(self.config, recipe, flags)
        if not self.gpus:
            threads = os.getenv("OMP_NUM_THREADS") or str(psutil.cpu_count(logical=False) or 1)
            return Launch(
                str((LAUNCHERS / "cpu.yaml").resolve()), {"num_cpu_threads_per_process": threads}, self.variables
            )
        strategy = self._planned(recipe, flags, "auto") or ("ddp" if self.gpus > 1 else "single")
        has_bf16 = self.hardware is not None and self.hardware.named and CARDS[self.hardware.card].bf16
        return replace(Launch.of(strategy, self.gpus, flags, has_bf16=has_bf16), variables=self.variables)

    def _as_configured(self, config: str, recipe: str, flags: Sequence[str]) -> Launch:
        stored = read_yaml(config)
        options = {"gpu_ids": "all"} if self.gpus and stored.get("gpu_ids", "all") != "all" else {}
        is_local = stored.get("num_machines", 1) == 1
        if self.gpus and is_local:
            options["num_processes"] = str(self.gpus)
        strategy = _STRATEGIES.get(str(stored.get("distributed_type")))
        offloads = stored.get("fsdp_config", {}).get("fsdp_offload_params")
        if self.gpus and (strategy is None or offloads or not is_local):
            say("This accelerate config cannot be planned, so whether the run fits is not checked.")
        elif self.gpus and not self.force:
            self._planned(recipe, flags, "fsdp" if strategy == "fsdp" else "ddp")
        return Launch(config, options, self.variables)

    def _planned(self, recipe: str, flags: Sequence[str], strategy: str) -> str | None:
        """The strategy by which the run fits. None if it has no plan."""
        if self.hardware is None:
            say("The GPUs' memory is not known, so whether the run fits is not checked.")
            return None
        # The plan needs no GPU, and must neither hold memory on one nor leave its variables to the run.
        with waiting("Planning the run"), _own_environment({CUDA: ""}):
            from prefpad.planning.advice import Advisor
            from prefpad.planning.run import Run
            from prefpad.planning.sections import fit_section

            try:
                with repeating():  # the run itself will say the same of its data
                    advisor = Advisor(Run(recipe, flags, self.hardware.card), self.hardware, strategy)
                    found = advisor.outlook
                    change = None if found.fits else advisor.smallest_change()
            except PrefPadError as error:
                warn(f"Whether the run fits is not checked, as it has no plan: {error}")
                return None
        section = fit_section(found, self.hardware, change)
        verdict = " ".join([f"{section.title}.", *section.notes])
        if not found.fits and not self.force:
            raise PrefPadError(f"{verdict} To try it as it is, add --force.")
        say(verdict)
        return found.strategy


def _count_gpus(topology: Topology | None) -> int:
    entries = find_visible(os.environ, topology).entries
    if topology is None and _AMD_DRIVER.exists():
        import torch

        return torch.cuda.device_count()
    return len(entries or ()) if topology else 0


def _hardware(entries: list[str], topology: Topology | None) -> Hardware | None:
    """All are taken to be like the smallest of them."""
    if topology is None or entries[0].startswith("MIG-"):
        return None
    sizes = read_memory()
    chosen = locate(entries, os.environ, topology)[0] or range(len(sizes))
    smallest = min(chosen, key=lambda gpu: sizes[gpu] or 0)
    size = sizes[smallest]
    host_memory = psutil.virtual_memory().available / GB / len(entries)
    try:
        card = find_card(gpu_names(topology)[smallest], size and size / 2**30)
    except PrefPadError:
        return Hardware(size / GB, len(entries), host_memory, find_card(None, size / GB)) if size else None
    is_as_sold = size is None or abs(size / 2**20 / CARDS[card].mebibytes - 1) < 0.02
    return Hardware(CARDS[card].memory if is_as_sold or not size else size / GB, len(entries), host_memory, card, True)


@contextmanager
def _own_environment(variables: dict[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)
