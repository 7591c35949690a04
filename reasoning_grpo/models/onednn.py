"""oneDNN's linear kernel, which torch offers only under a private name. It has no backward pass."""

import torch
from torch import Tensor


def suits_onednn(device: torch.device, dtype: torch.dtype) -> bool:
    on_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return device.type == "cpu" and dtype == torch.float32 and on_x86


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
