"""The device that a system's keys ask for."""

import resource
import time
from functools import cache

import torch
from torch import Tensor

from reasoning_grpo.config.schema import SystemConfig


def device_type(system: SystemConfig) -> str:
    """Return the type of device that a rank on this host would use."""
    accelerator = system.device != "cpu" and torch.accelerator.current_accelerator(check_available=True)
    return accelerator.type if accelerator else "cpu"


def compute_dtype(system: SystemConfig, on_cpu: bool) -> torch.dtype:
    return torch.float32 if system.full_precision(on_cpu) else torch.bfloat16


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def accelerator_bytes(system: SystemConfig) -> float | None:
    """Return the memory of one accelerator, or None on a CPU."""
    if system.device_memory_gib and system.device != "cpu":
        return system.device_memory_gib * 2**30
    kind = device_type(system)
    return None if kind == "cpu" else torch.get_device_module(kind).get_device_properties(0).total_memory


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy without making the host wait for the device."""
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize()


class PeakMemory:
    """A rank's peak memory so far: its resident size on a CPU, and its allocated tensors elsewhere."""

    def __init__(self, device: torch.device) -> None:
        self._on_cpu = device.type == "cpu"
        self._earlier = self._released = 0

    def start_phase(self, released_bytes: int = 0) -> None:
        """torch goes on counting the memory that a sleeping engine has released."""
        if not self._on_cpu:
            self._earlier, self._released = self._bytes(), released_bytes
            torch.accelerator.reset_peak_memory_stats()

    def gib(self) -> float:
        if self._on_cpu:
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        return self._bytes() / 2**30

    def _bytes(self) -> int:
        return max(self._earlier, torch.accelerator.max_memory_allocated() - self._released)


@cache
def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Measure the best FLOP/s of square matrix products, which grow until they fill the device or take long."""
    generator, best = torch.Generator(device).manual_seed(0), 0.0
    for size in (256, 512, 1024, 2048, 4096, 8192):
        matrix = torch.randn(size, size, generator=generator, device=device, dtype=dtype)
        product, repeats, seconds = torch.empty_like(matrix), 1 if device.type == "cpu" else 20, []
        for _ in range(3):
            start = time.perf_counter()
            for _ in range(repeats):
                torch.mm(matrix, matrix, out=product)
            synchronize(device)
            seconds.append((time.perf_counter() - start) / repeats)
        best = max(best, 2 * size**3 / min(seconds))
        if min(seconds) > 0.01:
            break
    return best
