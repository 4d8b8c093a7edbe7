"""Visible devices, the links between them, and NCCL's settings. Nothing here imports torch."""

from prefpad.devices.environment import apply_device_env, device_env
from prefpad.devices.topology import Topology

__all__ = ["Topology", "apply_device_env", "device_env"]
