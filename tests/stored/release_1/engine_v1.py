"""An engine as a vendor would have written it against commit 2aedd26, from that release's public names alone."""

import torch
from transformers import AutoModelForCausalLM

from reasoning_grpo.models.weights import WeightStream, blank_model, checkpoint_tensors, require_complete
from reasoning_grpo.records import Completion, Request
from reasoning_grpo.rollout.engine import EngineSetup


class PlainEngine:
    name = "plain"

    def __init__(self, setup: EngineSetup):
        assert setup.layout.ranks == 1
        load = blank_model if setup.starts_blank else AutoModelForCausalLM.from_pretrained
        self.model = load(setup.model_folder, dtype=setup.dtype).eval()
        self.stop_ids = setup.stop_ids

    def generate(self, requests):
        return list(map(self.answer, requests))

    @torch.no_grad()
    def answer(self, request: Request):
        generator, ids, logprobs = torch.Generator().manual_seed(request.seed), [], []
        while len(ids) < request.max_new_tokens and not (ids and ids[-1] in self.stop_ids):
            logits = self.model(torch.tensor([request.prompt_ids + ids])).logits[0, -1]
            table = (logits / (request.temperature or 1)).log_softmax(-1)
            ids.append(
                int(torch.multinomial(table.exp(), 1, generator=generator) if request.temperature else table.argmax())
            )
            logprobs.append(float(table[ids[-1]]))
        return Completion(ids, logprobs, ids[-1] in self.stop_ids)

    def load_weights(self, weights: WeightStream):
        own = checkpoint_tensors(self.model)
        for name, tensor in require_complete(weights, own):
            own[name].copy_(tensor)

    def sleep(self):
        pass

    def close(self):
        pass
