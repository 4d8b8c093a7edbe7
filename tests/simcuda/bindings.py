"""What a CUDA build of PyTorch has beneath `torch.cuda`."""

import uuid
from types import SimpleNamespace
from typing import Any

import torch

from tests.simcuda.state import CARDS, MEMORY, MULTIPROCESSORS, native, state


class Stream(torch.Stream):
    cuda_stream = 0

    def __new__(cls, device: torch.device | int | None = None, priority: int = 0, **identity: int) -> "Stream":
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, torch.device("cuda", torch.cuda._get_device_index(device, optional=True)))


class Event(torch.Event):
    def __new__(cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> "Event":
        return super().__new__(cls, "cuda", enable_timing=enable_timing)


def _properties(index: int) -> SimpleNamespace:
    return SimpleNamespace(
        name="Simulated GPU", gcnArchName="Simulated GPU", major=state.capability[0], minor=state.capability[1],
        total_memory=MEMORY, uuid=uuid.UUID(int=index), is_integrated=state.page_cache is not None,
        multi_processor_count=MULTIPROCESSORS, warp_size=32,
        memory_clock_rate=2_619_000, memory_bus_width=5120,  # an H100's; transformers picks its MoE kernel by them
    )  # fmt: skip


def _memory_info(index: int) -> tuple[int, int]:
    free, total = torch._C._accelerator_getMemoryInfo(index)
    return max(free - (state.page_cache or 0), 0), total


def _stream_identity(index: int) -> tuple[int, int, int]:
    stream = torch.accelerator.current_stream(index)
    return stream.stream_id, stream.device_index, stream.device_type


def _exchange_device(index: int) -> int:
    return index if index < 0 else torch._C._accelerator_exchangeDevice(index)


def bind_torch_cuda() -> None:
    """Supply the bindings that a CUDA build has, so that `torch.cuda` runs its own Python code."""
    bindings = {
        "init": lambda: None,
        "getDeviceCount": lambda: state.devices,
        "getArchFlags": lambda: None,
        "getDevice": torch._C._accelerator_getDeviceIndex,
        "setDevice": torch._C._accelerator_setDeviceIndex,
        "canDeviceAccessPeer": lambda a, b: a != b,
        "synchronize": torch.accelerator.synchronize,
        "getCurrentStream": _stream_identity,
        "getDefaultStream": lambda index: (0, *_stream_identity(index)[1:]),
        "getCurrentRawStream": lambda index: 0,
        "setStream": lambda **identity: torch.accelerator.set_stream(torch.Stream(**identity)),
        "emptyCache": lambda: None,
        "clearCublasWorkspaces": lambda: None,
        "memoryStats": torch._C._accelerator_getDeviceStats,
        "resetPeakMemoryStats": torch._C._accelerator_resetPeakStats,
        "resetAccumulatedMemoryStats": torch._C._accelerator_resetAccumulatedStats,
        "getMemoryFraction": lambda index: native.limit(index) / MEMORY,
        "setMemoryFraction": lambda fraction, index: native.set_limit(index, int(fraction * MEMORY)),
        "get_sync_debug_mode": native.sync_debug_mode,
        "set_sync_debug_mode": native.set_sync_debug_mode,
    }
    vars(torch._C).update({f"_cuda_{name}": binding for name, binding in bindings.items()})
    vars(torch.cuda).update(
        Stream=Stream,
        Event=Event,
        default_generators=tuple(map(native.generator, range(CARDS))),
        device_count=lambda: state.devices,
        _cudart=SimpleNamespace(cudaMemGetInfo=_memory_info),
        _get_device_properties=_properties,
        _exchange_device=_exchange_device,
        _maybe_exchange_device=lambda index: _exchange_device(index),  # Dynamo needs two distinct functions
    )
    vars(torch.cuda.graphs)["_cuda_isCurrentStreamCapturing"] = lambda: False
    vars(torch.version)["cuda"] = "13.0"
    # The checks of the build that PyTorch queued for the first use of CUDA have nothing to check.
    torch.cuda._queued_calls.clear()

    base: Any = torch._C.StorageBase

    def new_storage(cls: type, *args: Any, **kwargs: Any) -> torch.UntypedStorage:
        if torch.device(kwargs.get("device") or "cpu").type != "cuda":
            return base.__new__(cls, *args, **kwargs)
        return torch.empty(args or 0, dtype=torch.uint8, device=kwargs["device"]).untyped_storage()

    def resize_storage(storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
        (native.resize_storage if storage.is_cuda else base.resize_)(storage, size)
        return storage

    for name, method in {"__new__": staticmethod(new_storage), "resize_": resize_storage}.items():
        setattr(torch.UntypedStorage, name, method)
