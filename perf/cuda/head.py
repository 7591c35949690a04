"""Triton builds the output head's kernels for an H100. None is run."""

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from reasoning_grpo.training.fsdp.softmax_kernels import TILE, WARPS, log_normalizer_kernel, scale_probs_kernel

TYPES = {"normalizers": "*fp32", "scales": "*fp32", "vocabulary": "i32", "sharpness": "fp32", "tile": "constexpr"}

for kernel in (log_normalizer_kernel, scale_probs_kernel):
    for logits in ("*bf16", "*fp32"):
        source = ASTSource(kernel, {name: TYPES.get(name, logits) for name in kernel.arg_names}, {"tile": TILE})
        built = triton.compile(source, target=GPUTarget("cuda", 90, 32), options={"num_warps": WARPS})
        assert built.asm["cubin"], f"{kernel.__name__} gave no machine code"
print("The output head: both kernels build for sm_90, in bfloat16 and in fp32")
