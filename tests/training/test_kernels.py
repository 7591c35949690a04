"""The output head and the grouped product of experts, each against its plain twin."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.functional import linear, silu
from torch.utils._python_dispatch import TorchDispatchMode

from reasoning_grpo.training.fsdp import logprobs
from reasoning_grpo.training.fsdp.experts import ParallelExperts
from tests.processes import DEADLINE, ROOT

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.results = [], []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.names.append(operation.overloadpacket.__name__)
        if isinstance(result, torch.Tensor):
            self.results.append((result.dtype, result.numel()))
        return result

    def largest(self, dtype):
        return max(size for kind, size in self.results if kind == dtype)


@pytest.mark.parametrize(("chunks", "products"), [(1, 3), (4, 3 + 3 * 4)])
def test_the_head_has_one_bounded_buffer_and_recomputes_only_what_does_not_fit(monkeypatch, chunks, products):
    tokens, vocabulary = 640, 700
    monkeypatch.setattr(logprobs, "CPU_CHUNK_LOGITS", buffer := tokens * vocabulary // chunks)
    generator, ids = torch.Generator().manual_seed(0), torch.arange(tokens)
    inputs = [torch.randn(rows, 4, generator=generator).bfloat16().requires_grad_() for rows in (tokens, vocabulary)]
    saved = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.numel()) or tensor, lambda t: t)
    with Operations() as operations, hooks:
        result = logprobs.target_logprobs(*inputs, ids, ids, 0.7, logprobs.PLAIN_SOFTMAX)
        gradients = torch.autograd.grad(result.sum(), inputs)
    assert (operations.names.count("mm"), operations.largest(torch.bfloat16)) == (products, buffer)
    assert operations.largest(torch.float32) == buffer // logprobs.SLICES
    assert sum(saved) < 1.2 * buffer

    expected = torch.log_softmax(linear(*inputs).float() / 0.7, -1).diagonal()
    torch.testing.assert_close(result, expected)
    for gradient, plain in zip(gradients, torch.autograd.grad(expected.sum(), inputs), strict=True):
        assert (gradient - plain).norm() < 0.01 * plain.norm()


@pytest.mark.vllm  # Triton is installed with it
def test_the_heads_kernels_equal_their_twins_under_tritons_interpreter():
    path = os.pathsep.join([str(ROOT), str(Path(sys.prefix) / "triton")])
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": path}
    program = [sys.executable, "-m", "tests.training.softmax_twins", "cpu"]
    subprocess.run(program, env=environment, timeout=DEADLINE, check=True)


@pytest.mark.gpu
def test_the_heads_kernels_equal_their_twins_on_a_gpu():
    from tests.training.softmax_twins import assert_twins_agree

    assert_twins_agree("cuda")


def test_the_kernels_wait_for_system_compile():
    assert logprobs.choose_softmax(torch.device("cuda"), compiled=False) is logprobs.PLAIN_SOFTMAX
    assert logprobs.choose_softmax(torch.device("cpu"), compiled=True) is logprobs.PLAIN_SOFTMAX


def local_experts(experts, device, dtype):
    """Return a layer that has only what `_compute` reads."""
    generator, layer = torch.Generator().manual_seed(0), object.__new__(ParallelExperts)
    gate_up, down = (
        torch.randn(shape, generator=generator).to(device, dtype).requires_grad_()
        for shape in ((48, experts, 16), (16, experts, 24))
    )
    vars(layer).update(gate_up_proj=gate_up, down_proj=down, _activation=silu)
    return layer


def one_expert_at_a_time(layer, rows, received):
    parts, experts = rows.split([count for of_rank in received for count in of_rank]), len(received[0])
    results = []
    for number, part in enumerate(parts):
        gate, up = linear(part, layer.gate_up_proj[:, number % experts]).chunk(2, -1)
        results.append(linear(silu(gate) * up, layer.down_proj[:, number % experts]))
    return torch.cat(results)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])
@pytest.mark.parametrize("received", [[[3, 0, 5], [2, 0, 0]], [[0, 0, 0], [0, 0, 0]]], ids=["ragged", "none"])
def test_the_grouped_product_equals_a_loop_over_experts(device, dtype, tolerance, received):
    layer, generator = local_experts(3, device, dtype), torch.Generator().manual_seed(1)
    rows, upstream = torch.randn(2, sum(map(sum, received)), 16, generator=generator).to(device, dtype)
    inputs = (rows.requires_grad_(), layer.gate_up_proj, layer.down_proj)
    grouped, plain = (
        (output, *torch.autograd.grad(output, inputs, upstream))
        for output in (layer._compute(rows, received), one_expert_at_a_time(layer, rows, received))
    )
    for ours, expected in zip(grouped, plain, strict=True):
        assert (ours - expected).norm() <= tolerance * expected.norm()


def test_an_expert_layers_operations_do_not_grow_with_its_experts():
    def operations(experts):
        layer, rows = local_experts(experts, "cpu", torch.float32), torch.ones(4 * experts, 16, requires_grad=True)
        with Operations() as counted:
            layer._compute(rows, [[2] * experts] * 2).backward(torch.ones_like(rows))
        return counted.names

    assert operations(32) == operations(2)
