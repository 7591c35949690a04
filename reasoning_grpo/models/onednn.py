"""oneDNN's linear kernel, which torch offers only under a private name. It has no backward pass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode


def suits_onednn(device: torch.device, dtype: torch.dtype) -> bool:
    on_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return device.type == "cpu" and dtype == torch.float32 and on_x86


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


@contextmanager
def fast_matmul(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Use oneDNN for linear layers. With torch's default kernel, scoring takes about 30% longer on an AMD CPU."""
    if suits_onednn(device, dtype):
        with torch.compiler.set_stance("force_eager"), _OneDnnMatmul():  # the compiler cannot take this kernel
            yield
    else:
        yield


class _OneDnnMatmul(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is linear and not kwargs and args[0].numel():
            return onednn_linear(*args)
        return func(*args, **kwargs or {})
