"""Objectives that a test plugs in with loss.objective=module:function."""


def with_a_bonus(logprobs, old_logprobs, engine_logprobs, advantages, settings):
    """This one is sound. It has a gradient without an advantage, and a mean over the completion."""
    return -(logprobs - old_logprobs).exp() * advantages + settings.clip_low * logprobs.mean()


def averaged(logprobs, old_logprobs, engine_logprobs, advantages, settings):
    return -(logprobs * advantages).mean()


def detached(logprobs, old_logprobs, engine_logprobs, advantages, settings):
    return -old_logprobs * advantages


def too_few_arguments(logprobs, advantages):
    return -logprobs * advantages
