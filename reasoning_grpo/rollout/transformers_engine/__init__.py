"""A small engine for machines without vLLM, hand-tuned for CPUs. A port to a GPU need not read it."""

from reasoning_grpo.rollout.transformers_engine.decoding import TransformersEngine

__all__ = ["TransformersEngine"]
