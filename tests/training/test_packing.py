import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from reasoning_grpo.records import Completion, Sample
from reasoning_grpo.training.batching import plan_micro_batches
from reasoning_grpo.training.fsdp.attention import BLOCK, BlockSparseAttention, GatheredAttention, sees
from reasoning_grpo.training.fsdp.packing import pack_samples, padded

CPU = torch.device("cpu")
few_ids = st.lists(st.integers(0, 2), min_size=1, max_size=6)


def sample(prompt, completion, advantage=1.0):
    return Sample(prompt, Completion(completion, [-1.0] * len(completion), True), advantage, in_loss=True)


def dense_mask(ends):
    index = torch.arange(len(ends))
    return sees(index[:, None], index, ends)


def ragged_pack(groups, seed=0):
    rng = random.Random(seed)
    prompts = [[group] + [1] * rng.randrange(300) for group in range(groups)]
    return pack_samples([sample(p, [n] * rng.randrange(1, 400)) for p in prompts for n in range(3)])


@given(st.lists(st.tuples(few_ids, few_ids), min_size=1, max_size=8))
def test_each_target_is_predicted_from_exactly_its_own_history(pairs):
    pack = pack_samples([sample(*pair) for pair in pairs])
    visible = dense_mask(pack.ends)
    packed = [(pack.input_ids[visible[pack.predictors[place]]].tolist(), pack.targets[place]) for place in pack.places]
    assert packed == [(p + c[:i], c[i]) for p, c in pairs for i in range(len(c))]
    assert pack.positions.tolist() == (visible.sum(1) - 1).tolist()
    assert len(pack.input_ids) == len({tuple((p + c)[:i]) for p, c in pairs for i in range(1, len(p + c))})


@given(
    st.lists(st.lists(st.integers(1, 300), min_size=1, max_size=8), min_size=1, max_size=12),
    st.integers(1, 5),
    st.integers(1, 900),
)
def test_a_plan_holds_each_sample_once_within_the_budget(lengths, ranks, budget):
    groups = [[sample([g] * 20, [n] * length) for n, length in enumerate(row)] for g, row in enumerate(lengths)]
    plan = plan_micro_batches(groups, ranks, budget)
    batches = [batch for own in plan for batch in own]
    assert len(plan) == ranks
    assert len(set(map(len, plan))) == 1
    assert sorted(id(one) for batch in batches for one in batch) == sorted(id(one) for g in groups for one in g)
    assert all(len(pack_samples(batch).input_ids) <= budget for batch in batches if len(batch) > 1)


@pytest.mark.parametrize("length", [1, 127, 128, 129, 256, 257, 384])
def test_padding_makes_whole_blocks_that_no_real_token_sees(length):
    pack = pack_samples([sample([1], [2] * length)])
    visible = dense_mask(padded(pack).ends)
    assert len(visible) % BLOCK == 0
    assert max(256, length) <= len(visible) < max(257, length + BLOCK)
    assert torch.equal(visible, torch.block_diag(dense_mask(pack.ends), torch.eye(len(visible) - length).bool()))


def test_ranks_get_nearly_equal_tokens():
    rng = random.Random(0)
    groups = [[sample([g] * 100, [n] * rng.randrange(50, 900)) for n in range(8)] for g in range(64)]
    plan = plan_micro_batches(groups, ranks=4, token_budget=16384)
    loads = [sum(len(pack_samples(batch).input_ids) for batch in own) for own in plan]
    assert max(loads) < 1.05 * min(loads)


@pytest.mark.parametrize("seed", range(4))
def test_the_block_mask_lists_exactly_the_blocks_that_are_seen(seed):
    ends = ragged_pack(3, seed).ends
    mask = BlockSparseAttention(ends, CPU).mask
    spare = -len(ends) % BLOCK
    blocks = (
        torch.nn.functional.pad(dense_mask(ends), (0, spare, 0, spare)).unfold(0, BLOCK, BLOCK).unfold(1, BLOCK, BLOCK)
    )
    for row, seen in enumerate(blocks.sum((2, 3)).tolist()):
        whole = mask.full_kv_indices[0, 0, row, : mask.full_kv_num_blocks[0, 0, row]].tolist()
        partial = mask.kv_indices[0, 0, row, : mask.kv_num_blocks[0, 0, row]].tolist()
        assert whole == [column for column, pairs in enumerate(seen) if pairs == BLOCK**2]
        assert partial == [column for column, pairs in enumerate(seen) if 0 < pairs < BLOCK**2]


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kernel", [GatheredAttention, BlockSparseAttention])
def test_each_kernel_equals_dense_attention(kernel, device):
    ends = ragged_pack(2).ends
    differentiable = kernel is GatheredAttention or device == "cuda"
    torch.manual_seed(0)
    inputs = [torch.randn(1, heads, len(ends), 32, device=device, requires_grad=differentiable) for heads in (4, 2, 2)]
    output = kernel(ends, torch.device(device))(*inputs, 0.2)
    expected = scaled_dot_product_attention(*inputs, dense_mask(ends).to(device), scale=0.2, enable_gqa=True)
    torch.testing.assert_close(output, expected, atol=1e-4, rtol=1e-4)
    if differentiable:
        gradients = [torch.autograd.grad(result.square().sum(), inputs) for result in (output, expected)]
        torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_attention_costs_no_more_for_a_token_in_a_larger_pack():
    def pairs_for_a_token(groups):
        ends = ragged_pack(groups).ends
        attention = GatheredAttention(ends, CPU)
        return sum(queries * keys for queries, keys in zip(attention.queries, attention.keys, strict=True)) / len(ends)

    assert pairs_for_a_token(60) < 1.2 * pairs_for_a_token(6)
