"""Engines that a test plugs in with system.engine=module:Class."""

import time
from collections import deque

import torch

from reasoning_grpo.rollout.transformers_engine import TransformersEngine


class Late(TransformersEngine):
    """From its third sync on, it loads the weights of the sync before."""

    held, syncs = (), 0

    def load_weights(self, weights):
        earlier, self.held = self.held, [(name, tensor.clone()) for name, tensor in weights]
        self.syncs += 1
        super().load_weights(earlier if self.syncs > 2 else self.held)


class Deaf(TransformersEngine):
    def load_weights(self, weights):
        deque(weights, maxlen=0)

    def sleep(self):
        pass


class Slow(TransformersEngine):
    def generate(self, requests):
        time.sleep(1)
        return super().generate(requests)


class Oversized(TransformersEngine):
    def generate(self, requests):
        torch.empty(2**50)
