"""As a program: vLLM's GPU sampler, under Triton's interpreter, against `sample_tokens`. It fails by an assertion."""

from types import SimpleNamespace

import numpy as np
import torch
import triton
import triton.language
import vllm.triton_utils

from reasoning_grpo.algorithm.sampling import sample_tokens
from reasoning_grpo.records import Request

# The CPU build puts placeholders here, unless Triton has a backend for CPUs.
vllm.triton_utils.triton, vllm.triton_utils.tl = triton, triton.language
VOCABULARY = 1500  # more than one block of the kernel


def the_kernel_draws_our_tokens():
    from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample

    rows = 100
    logits, temperatures = 2 * torch.randn(rows, VOCABULARY), torch.rand(rows) + 0.5
    seeds, positions = torch.randint(2**63 - 1, (rows,)), torch.randint(2**17, (rows,))
    temperatures[:5] = 0
    drawn = gumbel_sample(logits, torch.arange(rows), temperatures, seeds, positions, True, is_drafting=False)
    assert drawn.tolist() == sample_tokens(logits, seeds, positions, temperatures).tolist()
    assert (drawn != logits.argmax(-1)).sum() > rows / 2


def the_v2_runner_passes_our_seeds_and_positions():
    """Follow requests from our engine's SamplingParams, through the runner's input kernels, to its sampler."""
    import vllm.v1.worker.cpu.shm  # noqa: F401 - host memory in the place of the GPU's
    from vllm.v1.worker.gpu.input_batch import combine_sampled_and_draft_tokens, prepare_pos_seq_lens
    from vllm.v1.worker.gpu.sample.sampler import Sampler
    from vllm.v1.worker.gpu.states import RequestState

    from reasoning_grpo.rollout.vllm.engine import sampling_parameters

    # Each has its prompt's length, the tokens in the cache, and those that this pass runs.
    prefill, cached_prompt, decoding, continuation = (7, 0, 7), (40, 32, 8), (7, 11, 1), (7 + 64, 0, 7 + 64)
    prompts, cached, scheduled = torch.tensor([prefill, cached_prompt, decoding, continuation], dtype=torch.int32).T
    requests = [Request([1] * length, 2**62 + number, 0.8, 9) for number, length in enumerate(prompts.tolist())]
    count, slots = len(requests), torch.tensor([2, 0, 3, 1], dtype=torch.int32)

    def by_slot(values):
        return values[slots.argsort()].contiguous()

    state = RequestState(count, 128, 128, 0, VOCABULARY, torch.device("cpu"))
    state.prefill_len.np[:] = by_slot(prompts).numpy()
    state.prefill_len.copy_to_uva()
    sampler = Sampler(SimpleNamespace(reasoning_config=None), count, VOCABULARY, torch.device("cpu"), state)
    for slot, request in zip(slots.tolist(), requests, strict=True):
        parameters = sampling_parameters(request, stop_ids=[0])
        parameters.logprobs = None
        sampler.add_request(slot, parameters)
    sampler.apply_staged_writes()

    starts = torch.nn.functional.pad(scheduled.cumsum(0, dtype=torch.int32), (1, 0))
    positions, input_ids = torch.zeros(2, int(starts[-1]), dtype=torch.int64)
    lengths, logit_starts = torch.zeros(count, dtype=torch.int32), torch.arange(count + 1, dtype=torch.int32)
    prepare_pos_seq_lens(slots, starts, by_slot(cached), positions, lengths)
    last, drafts = state.last_sampled_tokens, state.draft_tokens
    indices = combine_sampled_and_draft_tokens(
        input_ids, slots, last, starts, lengths, by_slot(prompts), drafts, logit_starts, count
    )
    batch = SimpleNamespace(
        **dict.fromkeys(["idx_mapping", "expanded_idx_mapping"], slots),
        idx_mapping_np=slots.numpy(),
        cu_num_logits=logit_starts,
        cu_num_logits_np=np.arange(count + 1),
        expanded_local_pos=torch.zeros(count, dtype=torch.int32),
        num_reqs=count,
        positions=positions,
        logits_indices=indices,
        input_ids=input_ids,
        seq_lens=lengths,
        seq_lens_cpu_upper_bound=lengths,
    )
    logits, seeds = torch.randn(count, VOCABULARY), torch.tensor([request.seed for request in requests])
    drawn = sampler(logits.clone(), batch).sampled_token_ids[:, 0]
    last_positions = (cached + scheduled - 1).long()
    assert drawn.tolist() == sample_tokens(logits, seeds, last_positions, 0.8).tolist()
    assert (drawn != sample_tokens(logits, seeds, last_positions + 1, 0.8)).all()


if __name__ == "__main__":
    torch.manual_seed(0)
    the_kernel_draws_our_tokens()
    the_v2_runner_passes_our_seeds_and_positions()
