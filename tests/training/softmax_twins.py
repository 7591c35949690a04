"""As a program: the head's Triton kernels against their plain twins, on the device that is named. It asserts."""

import sys

import torch

from reasoning_grpo.training.fsdp import logprobs, softmax_kernels

KERNELS = logprobs.Softmax(softmax_kernels.target_logprobs, softmax_kernels.scale_probs)
POSITIONS, WIDTH, VOCABULARY = 12, 16, softmax_kernels.TILE + 37  # the last tile is partly filled


def results(softmax, device, dtype, temperature):
    generator = torch.Generator().manual_seed(0)
    hidden, projection = (
        torch.randn(rows, WIDTH, generator=generator).to(device, dtype).requires_grad_()
        for rows in (POSITIONS, VOCABULARY)
    )
    predictors = torch.tensor([0, 0, 0, 1, 3, 4, 4, 7, 11])
    targets = torch.tensor([5, 9, 5, VOCABULARY - 1, 0, 77, 77, 3000, 4096])  # some twice, as after a common prefix
    values = logprobs.target_logprobs(hidden, projection, predictors, targets, temperature, softmax)
    upstream = torch.randn(len(targets), generator=generator).to(device)
    return values, *torch.autograd.grad(values, (hidden, projection), upstream)


def assert_twins_agree(device):
    for dtype, tolerance in ((torch.float32, 1e-5), (torch.bfloat16, 1e-2)):
        for temperature in (1.0, 0.7):
            (values, *gradients), (plain_values, *plain_gradients) = (
                results(softmax, device, dtype, temperature) for softmax in (KERNELS, logprobs.PLAIN_SOFTMAX)
            )
            torch.testing.assert_close(values, plain_values, atol=1e-5, rtol=0)
            for gradient, expected in zip(gradients, plain_gradients, strict=True):
                assert (gradient - expected).norm() < tolerance * expected.norm()


if __name__ == "__main__":
    assert_twins_agree(sys.argv[1])
