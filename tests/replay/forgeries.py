"""Ways to make a run whose records all agree, and which did not happen as its log says."""

from dataclasses import replace

import numpy as np
import torch
from reasoning_grpo.rollout.workers import Workers
from safetensors.numpy import load_file, save_file

from reasoning_grpo.algorithm.schedule import Schedule
from reasoning_grpo.records import Completion
from reasoning_grpo.rollout.transformers import engine as decoding
from reasoning_grpo.rollout.transformers.engine import TransformersEngine
from reasoning_grpo.runtime.output.folder import RunFolder
from reasoning_grpo.runtime.output.tokens import SEGMENTED_FORMAT
from reasoning_grpo.training.learner import Learner
from reasoning_grpo.verifier.grading import Verifier
from tests import miniature
from tests.tampering import declare, rewrite, rewrite_steps

SEVEN = len(miniature.SPECIAL) + 7


def hide_the_engine(run):
    """Another engine's draws cannot be computed again, so only statistics can judge them."""
    declare(run, "generation_backend", "vllm")
    declare(run, "system.engine", "vllm")


def hide_the_lag(run):
    declare(run, "rollout.max_lag", 0)
    for step, path in enumerate(sorted((run / "rollouts").iterdir()), 1):
        rewrite(path, lambda rows, step=step: [row.update(weights_version=step - 1) for row in rows])
    tokens = [sum(sum(row["lengths"]) for row in miniature.read_rows(p)) for p in sorted((run / "rollouts").iterdir())]
    rewrite_steps(run, lambda step, figures: figures.update(generated_tokens=tokens[step - 1]))


def declare_a_schedule(run, lag, segments, longest=6):
    """With the versions of every row and token to match."""
    declare(run, "rollout.max_lag", lag)
    declare(run, "rollout.segments", segments)
    schedule = Schedule(lag, segments, longest)
    for step, path in enumerate(sorted((run / "rollouts").iterdir()), 1):
        rewrite(path, lambda rows, step=step: [row.update(weights_version=schedule.version(step)) for row in rows])
        arrays = load_file(tokens := RunFolder(run).rollout_tokens(step))
        parts = [part for length in arrays["lengths"].tolist() for part in schedule.versions(step, length)]
        versions = np.array([version for version, count in parts for _ in range(count)], np.uint8)
        save_file(arrays | {"versions": versions}, tokens, SEGMENTED_FORMAT)


def train_on_the_evaluation(patch, after_step):
    """On the last evaluation's problems, once the step's own update is made."""
    update, evaluate, seen = Learner.update, Workers.evaluate, []

    def remembering(self, *arguments):
        seen[:] = evaluate(self, *arguments)
        return seen

    def twice(self, step, groups, probes):
        metrics = update(self, step, groups, probes)
        if step == after_step:
            right = Completion([SEVEN, miniature.EOS], [-9.0, -9.0], finished=True)
            lessons = [replace(one, candidates=[replace(one.candidates[0], completion=right)]) for one in seen]
            self._guard, guard = None, self._guard
            update(self, step, [replace(one, chosen=[0], advantages=[1.0]) for one in lessons])
            self._guard = guard
        return metrics

    patch.setattr(Workers, "evaluate", remembering)
    patch.setattr(Learner, "update", twice)


def sample_the_top(patch, k):
    """It records the log-probs of the whole vocabulary, so the guard sees nothing."""
    sample = decoding._sample

    def truncated(logits, rows, temperatures, uniforms):
        cut = logits.masked_fill(logits < logits.topk(k).values[:, -1:], -torch.inf)
        tokens = [token for token, _ in sample(cut, rows, temperatures, uniforms)]
        return list(zip(tokens, logits.log_softmax(-1)[rows, tokens].tolist(), strict=True))

    patch.setattr(decoding, "_sample", truncated)


def write_in(patch, version, greedy, every=10**6):
    """One answer in `every` that this version of the weights gives becomes a right one, with its true log-probs."""
    generate, load, syncs = TransformersEngine.generate, TransformersEngine.load_weights, []

    def counting(self, weights):
        syncs.append(1)
        load(self, weights)

    def written(self, requests):
        answers = generate(self, requests)
        if len(syncs) == version + 1 and greedy == (requests[0].temperature == 0):
            for index in range(0, len(requests), every):
                prompt, ids = requests[index].prompt_ids, [SEVEN, miniature.EOS]
                with torch.inference_mode():
                    logits = self.model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 :]
                answers[index] = Completion(ids, logits.log_softmax(-1)[[0, 1], ids].tolist(), finished=True)
        return answers

    patch.setattr(TransformersEngine, "load_weights", counting)
    patch.setattr(TransformersEngine, "generate", written)


def draw_otherwise(patch, temperature=1.0, share=1.0):
    """With other random numbers for this share of the answers, and perhaps at another temperature."""
    generate, sample = TransformersEngine.generate, decoding._sample

    def reseeded(self, requests):
        return generate(self, [replace(one, seed=one.seed + (one.seed % 100 < 100 * share)) for one in requests])

    def heated(logits, rows, temperatures, uniforms):
        tokens = [token for token, _ in sample(logits, rows, temperatures * temperature, uniforms)]
        return list(zip(tokens, logits.log_softmax(-1)[rows, tokens].tolist(), strict=True))

    patch.setattr(TransformersEngine, "generate", reseeded)
    patch.setattr(decoding, "_sample", heated)


def mark_as_unjudged(patch, verdict):
    """Every right answer of more than one character, so that only short ones are rewarded."""
    grade = Verifier.grade

    def marked(self, cases, *rest):
        verdicts = grade(self, cases, *rest)
        return [
            verdict if one == "correct" and len(text) > 1 else one
            for one, (_, text) in zip(verdicts, cases, strict=True)
        ]

    patch.setattr(Verifier, "grade", marked)


def write_into_the_evaluation(patch):
    """A sampled one looks like training to the engine."""
    evaluate = Workers.evaluate

    def written(self, *arguments):
        with patch.context() as during:
            write_in(during, version=-1, greedy=False)
            return evaluate(self, *arguments)

    patch.setattr(Workers, "evaluate", written)
