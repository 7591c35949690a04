"""Faster linear layers on a CPU, for a forward pass that needs no gradient."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from reasoning_grpo.distributed.job import Job
from reasoning_grpo.models.onednn import onednn_linear, suits_onednn


@contextmanager
def fast_products(job: Job) -> Iterator[None]:
    """With torch's default kernel in the place of oneDNN's, scoring takes about 30% longer on an AMD CPU."""
    if suits_onednn(job.device, job.dtype):
        with torch.compiler.set_stance("force_eager"), _OneDnnProducts():  # the compiler cannot take this kernel
            yield
    else:
        yield


class _OneDnnProducts(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is linear and not kwargs and args[0].numel():
            return onednn_linear(*args)
        return func(*args, **kwargs or {})
