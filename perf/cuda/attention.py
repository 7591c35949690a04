"""Usage: attention.py HEADS KEY_HEADS HEAD_SIZE VALUE_SIZE

Our attention goes through torch.compile on tensors that only claim to lie on an H100, and Triton builds its kernels
for that card. None is run.
"""

import ast
import re
import runpy
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import Mock, patch

import torch
import triton
from cards import CARDS
from torch import Tensor
from torch._dynamo.device_interface import CudaInterface
from torch._functorch import config as autograd_settings
from torch._inductor import config as inductor_settings
from torch._inductor.graph import GraphLowering
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import flex_attention
from torch.utils._triton import has_triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from reasoning_grpo.training.fsdp import attention

CARD, TARGET, DEVICE = CARDS["h100"], GPUTarget("cuda", 90, 32), torch.device("cuda", 0)
FAKE = FakeTensorMode(allow_non_fake_inputs=True)
LENGTHS = 8192, 256, 1152  # as in a run: the two of the warm-up, and then any other


class WouldLaunch(Exception):
    pass


def pretend(modules: list[str]) -> None:
    """Pretend to have the card, and collect the text of each module that Inductor writes in `modules`."""

    def keep(graph: Any) -> Any:
        modules.append(graph.codegen()[0].value)
        graph.cache_key, graph.cache_path, graph.cache_linemap = "rehearsed", __file__, []
        return SimpleNamespace(call=Mock(side_effect=WouldLaunch), runner=None, __file__=__file__)

    def moved(tensor: Tensor, device: torch.device) -> Tensor:
        with FAKE:
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)

    for owner, name, answer in (
        (torch.cuda, "get_device_properties", CARD),
        (torch.cuda, "get_device_capability", (CARD.major, CARD.minor)),
        (torch.cuda, "current_device", 0),
        (torch.cuda, "is_available", False),  # or torch would try to start it
        (CudaInterface.Worker, "get_device_properties", CARD),
        (CudaInterface, "get_device_properties", CARD),
        (CudaInterface, "get_compute_capability", TARGET.arch),
        (CudaInterface, "is_available", True),
        (CudaInterface, "is_bf16_supported", True),
        (CudaInterface, "current_device", 0),
    ):
        patch.object(owner, name, staticmethod(lambda *_, answer=answer, **__: answer)).start()
    patch.object(GraphLowering, "compile_to_module", keep).start()
    patch.object(attention, "to_device", moved).start()
    patch.object(flex_attention, "_transpose_ordered", lambda *both: [moved(part, DEVICE) for part in both]).start()
    has_triton.cache_clear()
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: TARGET))
    autograd_settings.force_non_lazy_backward_lowering = True
    inductor_settings.force_disable_caches, inductor_settings.compile_threads = True, 1
    inductor_settings.triton.autotune_at_compile_time = False
    inductor_settings.use_joint_graph_passes = inductor_settings.pattern_matcher = False  # these make real tensors


def trace(length: int, shapes: list[tuple[int, int]], with_gradient: bool) -> None:
    attend = attention.BlockSparseAttention(torch.full((length,), length), DEVICE)
    with FAKE:
        query, key, value = (
            torch.empty_strided(
                (1, heads, length, size),
                (length * heads * size, size, heads * size, 1),
                dtype=torch.bfloat16,
                device=DEVICE,
            ).requires_grad_(with_gradient)
            for heads, size in shapes
        )
    with suppress(WouldLaunch), torch.set_grad_enabled(with_gradient):
        attend(query, key, value, shapes[0][1] ** -0.5)
        raise AssertionError(f"{length} tokens did not reach a compiled kernel")


def shared_bytes(name: str, source: str) -> int:
    """Build one kernel. Inductor's decorator, which would ask the driver, holds its settings."""
    decorator = source[source.index("@triton_heuristics.") : source.index("@triton.jit")]

    def setting(pattern: str) -> Any:
        return ast.literal_eval(re.findall(pattern, decorator)[0])

    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch) / f"{name}.py"
        file.write_text(source.replace(decorator, "").replace("triton_helpers.set_driver_to_gpu()", ""))
        function = runpy.run_path(str(file))[name]
        kernel = ASTSource(function, setting(r"'signature': (\{.*?\})"), {}, setting(r"'configs': \[(\{.*?\})\]"))
        options = {key: setting(rf"{key}=(\d+)") for key in ("num_stages", "num_warps")}
        return triton.compile(kernel, target=TARGET, options=options).metadata.shared


def main(heads: int, key_heads: int, head_size: int, value_size: int) -> None:
    modules: list[str] = []
    pretend(modules)
    for length in LENGTHS:
        written_before = len(modules)
        for with_gradient in (False, True):
            trace(length, [(heads, head_size), (key_heads, head_size), (key_heads, value_size)], with_gradient)
    assert len(modules) == written_before, "a length that the warm-up did not have was compiled again"
    kernels = re.findall(r"async_compile\.triton\('(\w+_tem_\w+)', '''(.*?)''', device_str", "\n".join(modules), re.S)
    assert len(kernels) >= 3, "a kernel is missing, of those for scoring, the forward pass and the backward pass"
    most = max(shared_bytes(*kernel) for kernel in kernels)
    assert most <= CARD.shared_memory_per_block_optin, f"a kernel needs {most} bytes of shared memory"
    print(
        f"Attention with {heads} heads of {head_size}: {len(kernels)} kernels build for sm_90, "
        f"with up to {most / 2**10:.0f} of {CARD.shared_memory_per_block_optin / 2**10:.0f} KiB of shared memory"
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
