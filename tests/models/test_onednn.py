import pytest
import torch
from torch.nn.functional import linear

from reasoning_grpo.models.onednn import fast_matmul


@pytest.mark.parametrize("shape", [(0, 24), (1, 24), (1, 37, 24)])
def test_the_products_are_the_plain_ones_for_any_layout_of_the_weight(job, shape):
    torch.manual_seed(0)
    inputs, bias, experts = torch.randn(shape), torch.randn(16), torch.randn(16, 3, 24)
    for weight in (torch.randn(16, 24), torch.randn(24, 16).T, experts[:, 1]):
        for arguments in ((inputs, weight), (inputs, weight, bias)):
            with fast_matmul(job.device, job.dtype):
                product = linear(*arguments)
            torch.testing.assert_close(product, linear(*arguments))


@pytest.mark.slow
def test_a_compiled_layer_gives_the_same(job):
    layer, inputs = torch.nn.Linear(24, 16), torch.randn(5, 24)
    plain = layer(inputs)
    layer.compile(dynamic=True)
    with torch.no_grad(), fast_matmul(job.device, job.dtype):
        torch.testing.assert_close(layer(inputs), plain)
