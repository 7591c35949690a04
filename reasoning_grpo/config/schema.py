"""Every config key, declared once with its type, class and meaning."""

from functools import reduce
from typing import Any, Literal, Self

from pydantic import model_validator

from reasoning_grpo.algorithm.advantages import Baseline
from reasoning_grpo.algorithm.selection import Strategy
from reasoning_grpo.config.keys import Section, declared_keys, fixed, free, tunable
from reasoning_grpo.verifier.extraction import Extraction

FORMAT_VERSION = 1
SHA256 = r"^[0-9a-f]{64}$"


class ModelConfig(Section):
    name: str = fixed(..., "A Hugging Face model, or a folder that holds one.", min_length=1)
    revision: str | None = fixed(None, "The hub commit. Reset when model.name is changed.")


class DataConfig(Section):
    train: str = tunable(..., "Training problems: a file or a hub: source. Closed: must have the pinned hash.")
    eval: str | None = tunable(None, "Evaluation problems, by the same rule. null splits them off data.train.")
    question_column: str | None = tunable(None, "Column of questions. null looks for the usual names.")
    answer_column: str | None = tunable(None, "Column of gold answers. null looks for the usual names.")
    holdout: int = fixed(1000, "Problems to split off when data.eval is null.", ge=1)
    eval_limit: int | None = fixed(None, "Evaluate on this many problems at most.", ge=1)
    max_prompt_tokens: int = fixed(512, "Problems with longer prompts are dropped.", ge=1, le=2**17)
    train_sha256: str | None = fixed(None, "Pinned hash of the training problems.", pattern=SHA256)
    eval_sha256: str | None = fixed(None, "Pinned hash of the evaluation problems.", pattern=SHA256)


class PromptConfig(Section):
    template: str = fixed("{question}", "The prompt, with {question} where the problem goes.")
    chat: bool = fixed(True, "Send it as a user turn through the model's chat template.")

    @model_validator(mode="after")
    def _has_a_place_for_the_question(self) -> Self:
        if self.template.count("{question}") != 1:
            raise ValueError("prompt.template must contain {question} exactly once")
        return self


class RolloutConfig(Section):
    max_new_tokens: int = fixed(512, "Longest answer. One that is cut off is wrong.", ge=1, le=2**17)
    temperature: float = fixed(
        1.0, "Sampling temperature in training.", ge=0.01, le=2, mlperf="generation_training_rollout_temperature"
    )
    stop_at_newline: bool = fixed(False, "End an answer at the first token that holds a newline.")
    max_logprob_gap: float | None = fixed(
        None, "The guard's limit, in nats a token. null is 0.001 in fp32 and 0.1 in bfloat16.", gt=0
    )


class VerifierConfig(Section):
    extract: Extraction = fixed("boxed", "Where the answer is: the last complete box, or the last number.")


class SelectionConfig(Section):
    strategy: Strategy = fixed("balanced", "How a group is chosen from the candidates.")
    group_size: int = fixed(
        8, "Completions trained on for each problem.", ge=2, le=1024, mlperf="num_generations_per_prompt"
    )
    candidates: int = fixed(8, "Most completions generated for each problem.", ge=2, le=4096)
    min_candidates: int | None = fixed(
        None, "Generate this many at a time, until a group can be chosen. null generates all at once.", ge=2
    )
    bounds: tuple[float, float] | None = fixed(
        None, "[low, high]: a group's mean reward must lie strictly between. null keeps every group."
    )

    @model_validator(mode="after")
    def _can_choose_a_group(self) -> Self:
        if self.candidates < self.group_size:
            raise ValueError(
                f"selection.candidates ({self.candidates}) must be at least selection.group_size ({self.group_size})"
            )
        if self.min_candidates and not self.group_size <= self.min_candidates <= self.candidates:
            raise ValueError(
                f"selection.min_candidates ({self.min_candidates}) must be from "
                f"selection.group_size ({self.group_size}) to selection.candidates ({self.candidates})"
            )
        if self.bounds:
            low, high = self.bounds
            if not any(low < right / self.group_size < high for right in range(1, self.group_size)):
                raise ValueError(
                    f"selection.bounds [{low}, {high}] admit no group of {self.group_size} with both right "
                    "and wrong answers, so nothing could be learned; [0, 1] admits them all"
                )
        return self


class LossConfig(Section):
    baseline: Baseline = fixed("group", "Compare a reward with the mean of its group, or of the others.")
    normalize: bool = fixed(True, "Divide advantages by the group's standard deviation.")
    clip_low: float = fixed(0.2, "The policy ratio is clipped below 1 - clip_low.", gt=0, lt=1)
    clip_high: float = fixed(0.28, "The policy ratio is clipped above 1 + clip_high.", gt=0)
    importance_cap: float | None = fixed(
        2.0, "Cap on the trainer-to-engine importance weight. null applies no weight.", ge=1
    )
    kl_weight: float = fixed(0.0, "Weight of the KL term to the starting model.", ge=0)


class OptimizerConfig(Section):
    learning_rate: float = tunable(
        1e-6, "AdamW's rate, constant after warm-up. Any in (0, 1].", gt=0, le=1, mlperf="opt_base_learning_rate"
    )
    warmup_steps: int = tunable(
        0, "Steps of linear warm-up. Any number.", ge=0, mlperf="opt_learning_rate_warmup_steps"
    )
    beta1: float = fixed(0.9, "AdamW's first decay rate.", ge=0, lt=1, mlperf="opt_adamw_beta_1")
    beta2: float = fixed(0.999, "AdamW's second decay rate.", ge=0, lt=1, mlperf="opt_adamw_beta_2")
    epsilon: float = fixed(1e-8, "AdamW's epsilon.", gt=0, mlperf="opt_adamw_epsilon")
    weight_decay: float = fixed(0.0, "AdamW's weight decay.", ge=0, mlperf="opt_adamw_weight_decay")
    clip_norm: float = fixed(1.0, "Largest gradient norm.", gt=0, mlperf="opt_gradient_clip_norm")
    updates_per_step: int = fixed(1, "Updates on each step's samples. Clipping acts from the second.", ge=1)


class EvalConfig(Section):
    target: float = fixed(..., "Greedy accuracy that ends the run.", gt=0, le=1, mlperf="target_accuracy")
    provisional: bool = fixed(True, "No reference runs back the target yet.", mlperf="target_provisional")
    first_samples: int = fixed(0, "No evaluation before this many samples.", ge=0)
    every_samples: int = fixed(..., "Evaluate whenever the sample count passes a multiple of this.", ge=1)


class SubmissionConfig(Section):
    org: str = free("reference", "Who submits.", min_length=1, mlperf="submission_org")
    platform: str = free("unnamed", "The system's name.", min_length=1, mlperf="submission_platform")
    status: Literal["onprem", "cloud", "research"] = free(
        "onprem", "The system's availability.", mlperf="submission_status"
    )


class SystemConfig(Section):
    ranks: int = free(1, "Processes, one for each device.", ge=1, le=4096)
    engine: Literal["auto", "vllm", "transformers"] = free(
        "auto", "auto is vLLM where it is installed and built for the device."
    )
    precision: Literal["auto", "fp32", "bfloat16"] = free(
        "auto", "Precision of computation. auto is bfloat16 on a GPU and fp32 on a CPU."
    )
    micro_batch_tokens: int | None = free(
        None, "Tokens in one forward pass. null is 8192 on a GPU and 384 on a CPU.", ge=1
    )
    skip_zero_advantage: bool = free(True, "Skip samples whose gradient is exactly zero.")
    activation_checkpointing: bool = free(False, "Recompute each layer in the backward pass to save memory.")
    compile: bool = free(False, "torch.compile the trainer's layers and log-probs.")
    engine_sequences: int = free(256, "Most sequences that an engine generates at once.", ge=1)
    engine_memory: float = free(0.4, "Share of a GPU's memory that vLLM takes.", gt=0, lt=1)
    engine_cpu_cache_gib: float = free(0.5, "Size of vLLM's key-value cache on a CPU.", gt=0)
    verifier_workers: int = free(2, "Processes in each rank for symbolic answers.", ge=1, le=256)
    profile_steps: tuple[int, ...] = free((), "Steps that get a torch.profiler trace, such as [2, 3].")


class Config(Section):
    format_version: int = free(FORMAT_VERSION, "Version of the config format.", ge=1)
    benchmark: str = fixed(
        ...,
        "The benchmark's name. A file that names a shipped one starts from its values.",
        pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$",
        mlperf="submission_benchmark",
    )
    division: Literal["closed", "open"] = free(
        "closed", "open lets fixed keys be changed.", mlperf="submission_division"
    )
    seed: int | None = tunable(None, "null draws one from urandom, as a submission must.", ge=0, lt=2**63)
    max_steps: int = tunable(..., "Give up after this many steps. Any number.", ge=1)
    prompts_per_step: int = tunable(
        ..., "Problems drawn in a step. Any number up to 65536.", ge=1, le=2**16, mlperf="num_prompts_per_step"
    )
    output_dir: str | None = free(None, "The run's folder, new or empty. null makes one under results/.")
    model: ModelConfig
    data: DataConfig
    prompt: PromptConfig = PromptConfig()
    rollout: RolloutConfig = RolloutConfig()
    verifier: VerifierConfig = VerifierConfig()
    selection: SelectionConfig = SelectionConfig()
    loss: LossConfig = LossConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    eval: EvalConfig
    submission: SubmissionConfig = SubmissionConfig()
    system: SystemConfig = SystemConfig()

    @property
    def samples_per_step(self) -> int:
        return self.prompts_per_step * self.selection.group_size

    @property
    def max_sequence_length(self) -> int:
        return self.data.max_prompt_tokens + self.rollout.max_new_tokens

    def next_evaluation(self, after: int) -> int:
        """The first step past `after` whose samples reach a new multiple of eval.every_samples."""
        earliest = max(after * self.samples_per_step + 1, self.eval.first_samples)
        milestone = earliest + -earliest % self.eval.every_samples
        return -(-milestone // self.samples_per_step)

    def evaluation_scheduled(self, step: int) -> bool:
        return self.next_evaluation(after=step - 1) == step

    def value(self, key: str) -> Any:
        return reduce(getattr, key.split("."), self)


KEYS = {key.name: key for key in declared_keys(Config)}
