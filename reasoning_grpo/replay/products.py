"""Faster linear layers on a CPU, for a forward pass that needs no gradient."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from reasoning_grpo.distributed.job import Job


@contextmanager
def fast_products(job: Job) -> Iterator[None]:
    """With torch's default kernel in the place of oneDNN's, scoring takes about 30% longer on an AMD CPU."""
    on_x86 = job.device.type == "cpu" and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if on_x86 and job.dtype == torch.float32:
        with torch.compiler.set_stance("force_eager"), _OneDnnProducts():  # the compiler cannot take this kernel
            yield
    else:
        yield


class _OneDnnProducts(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is linear and not kwargs and args[0].numel():
            inputs, weight, bias = (*args, None)[:3]
            return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
        return func(*args, **kwargs or {})
