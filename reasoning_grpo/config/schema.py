"""Every config key, declared once with its type, class and meaning."""

import difflib
import re
from functools import partial, reduce
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, field_validator, model_validator

from reasoning_grpo.algorithm.advantages import Baseline
from reasoning_grpo.algorithm.schedule import Schedule
from reasoning_grpo.algorithm.selection import Strategy
from reasoning_grpo.config.engine_options import require_allowed_options
from reasoning_grpo.config.keys import Conflict, Section, declared_keys, fixed, free, named_values, tunable
from reasoning_grpo.environments.classes import SHIPPED, is_custom

FORMAT_VERSION = 1
NAME = r"^[A-Za-z0-9][A-Za-z0-9_.-]*$"
IMPORT_PATH = r"^[A-Za-z_][\w.]*:[A-Za-z_]\w*$"
SHA256 = r"^[0-9a-f]{64}$"
OBJECTIVES = ("clip", "gspo", "cispo")
SHORT_NAMES = {"VllmEngine": "vllm", "TransformersEngine": "transformers", "FsdpTrainer": "fsdp"}


def short_name(name: str) -> str:
    """Give our own classes one name each, so that the same rules apply however the user names them."""
    return SHORT_NAMES.get(name.partition(":")[2], name) if name.startswith("reasoning_grpo.") else name


class ModelConfig(Section):
    name: str = fixed(..., "A Hugging Face model, or a folder that holds one.", min_length=1)
    revision: str | None = fixed(None, "The hub commit. Reset when model.name is changed.")
    sha256: str | None = fixed(None, "Pinned hash of the model's files. Reset likewise.", pattern=SHA256, since=3)


class DataConfig(Section):
    train: str = tunable(..., "Training problems: a file or a hub: source. Closed: must have the pinned hash.")
    eval: str | None = tunable(None, "Evaluation problems, by the same rule. null splits them off data.train.")
    question_column: str | None = tunable(
        None, "Column of questions, or question+options. null looks for the usual names. Closed: must give the hash."
    )
    answer_column: str | None = tunable(None, "Column of reference answers, by the same rules.")
    holdout: int = fixed(1000, "Problems to split off when data.eval is null.", ge=1)
    eval_limit: int | None = fixed(None, "Evaluate on this many problems at most.", ge=1)
    max_prompt_tokens: int = fixed(512, "Problems with longer prompts are dropped.", ge=1, le=2**17)
    train_sha256: str | None = fixed(None, "Pinned hash of the training problems.", pattern=SHA256)
    eval_sha256: str | None = fixed(None, "Pinned hash of the evaluation problems.", pattern=SHA256)


class PromptConfig(Section):
    template: str = fixed("{question}", "The prompt, with {question} where the problem goes.")
    chat: bool = fixed(True, "Send it as a user turn through the model's chat template.")
    system: str | None = fixed(None, "A system turn before the user's. null leaves that to the template.", since=2)
    chat_options: Annotated[dict[str, Any], BeforeValidator(partial(named_values, "prompt.chat_options"))] = fixed(
        {}, "Options of the chat template, such as prompt.chat_options.enable_thinking=false.", since=2
    )

    @model_validator(mode="after")
    def _has_a_place_for_the_question(self) -> Self:
        if self.template.count("{question}") != 1:
            raise Conflict("prompt.template", "prompt.template must contain {question} exactly once")
        if not self.chat and (self.system is not None or self.chat_options):
            raise Conflict("prompt.system", "prompt.system and prompt.chat_options need prompt.chat=true")
        return self


class RolloutConfig(Section):
    max_new_tokens: int = fixed(512, "Longest completion. A truncated one counts as wrong.", ge=1, le=2**17)
    temperature: float = fixed(
        1.0, "Sampling temperature in training.", ge=0.01, le=2, mlperf="generation_training_rollout_temperature"
    )
    stop_at_newline: bool = fixed(False, "End a completion at the first token that holds a newline.")
    max_lag: int = tunable(
        0,
        "Off-policy lag: steps by which the weights that begin a completion trail the trainer's, 0 to 15.",
        ge=0,
        le=15,
    )
    segments: int = tunable(
        1,
        "Partial rollouts: parts of the longest completion, each from newer weights. 1 to max_lag + 1.",
        ge=1,
        le=16,
        since=3,
    )
    max_logprob_gap: float | None = fixed(
        None,
        "Limit on a step's trainer–engine log-prob mismatch, in nats per token. null is 0.001 in fp32 and 0.1 in"
        " bfloat16, and more for an MoE model, a quantized engine or a low temperature.",
        gt=0,
    )

    @model_validator(mode="after")
    def _segments_end_before_their_step(self) -> Self:
        if self.segments > self.max_lag + 1:
            raise Conflict(
                "rollout.segments",
                f"rollout.segments ({self.segments}) needs a version of the weights for each segment. "
                f"Set rollout.max_lag={self.segments - 1} or more, or lower rollout.segments to {self.max_lag + 1}",
            )
        return self

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.max_lag, self.segments, self.max_new_tokens)


class EnvironmentConfig(Section):
    name: str | None = fixed(
        None, "What replies to the model's turns: guess, or a custom module:Class. null is a single turn.", since=5
    )
    max_turns: int = fixed(8, "Most turns of the model in an episode.", ge=1, le=1024, since=5)
    turn_seconds: float = fixed(10.0, "Time limit of the environment for one turn.", gt=0, le=3600, since=5)

    @field_validator("name")
    @classmethod
    def _name_is_known(cls, name: str | None) -> str | None:
        if name is not None and is_custom(name) and not re.fullmatch(IMPORT_PATH, name):
            message = f"environment.name: {name!r} is no module:Class, and no shipped one ({', '.join(SHIPPED)})"
            raise Conflict("environment.name", message)
        return name


class VerifierConfig(Section):
    # Not the verifier's own type, since `doctor` and `bench` run without its packages.
    extract: Literal["boxed", "last_number"] = fixed(
        "boxed", "Where the answer is: the last complete box, or the last number."
    )
    reward: str | None = fixed(
        None, "A custom reward function as module:function, in place of the verifier.", pattern=IMPORT_PATH, since=2
    )
    reward_seconds: float = fixed(10.0, "Time limit of one call of that function.", gt=0, le=3600, since=2)
    failure_reward: float = fixed(0.0, "With that function, the reward if it fails or on truncation.", since=2)
    solved_at: float = fixed(1.0, "With that function, the least reward that counts toward accuracy.", since=2)


class SelectionConfig(Section):
    strategy: Strategy = fixed("balanced", "How a group is chosen from the candidates.")
    group_size: int = fixed(
        8, "Completions trained on per problem.", ge=2, le=1024, mlperf="num_generations_per_prompt"
    )
    candidates: int = fixed(8, "Most completions generated per problem.", ge=2, le=4096)
    min_candidates: int | None = fixed(
        None, "Dynamic sampling: generate this many at a time, until a group can be chosen. null is all at once.", ge=2
    )
    bounds: tuple[float, float] | None = fixed(
        None, "[low, high]: a group's mean reward must lie strictly between. null keeps every group."
    )

    @model_validator(mode="after")
    def _can_choose_a_group(self) -> Self:
        if self.candidates < self.group_size:
            raise Conflict(
                "selection.candidates",
                f"selection.candidates ({self.candidates}) must be at least selection.group_size ({self.group_size})",
            )
        if self.min_candidates and not self.group_size <= self.min_candidates <= self.candidates:
            raise Conflict(
                "selection.min_candidates",
                f"selection.min_candidates ({self.min_candidates}) must be from "
                f"selection.group_size ({self.group_size}) to selection.candidates ({self.candidates})",
            )
        return self

    @property
    def candidates_at_a_time(self) -> int:
        return self.min_candidates or self.candidates


class LossConfig(Section):
    baseline: Baseline = fixed("group", "The advantage's baseline: the group's mean reward, or the leave-one-out mean.")
    normalize: bool = fixed(True, "Divide advantages by the group's standard deviation.")
    clip_low: float = fixed(0.2, "The policy ratio is clipped below 1 - clip_low. 1 is no lower clip.", gt=0, le=1)
    clip_high: float = fixed(0.28, "The policy ratio is clipped above 1 + clip_high.", gt=0)
    importance_cap: float | None = fixed(
        2.0, "Truncated importance sampling: the cap on the trainer-to-engine ratio. null applies no weight.", ge=1
    )
    kl_weight: float = fixed(
        0.0, "Weight of the KL term to the reference policy, which is the initial checkpoint.", ge=0
    )
    kl_cap: float | None = fixed(
        None, "The cap on each token's KL term. A capped term has no gradient. null is no cap.", gt=0, since=4
    )
    kl_gradient: Literal["k3", "exact"] = fixed(
        "k3", "k3, as in GRPO's paper, or exact, which weights k3 by the policy ratio as NeMo-RL and TRL do.", since=5
    )
    objective: str = fixed("clip", "clip (PPO's), gspo, cispo, or a custom module:function.", since=4)
    aggregation: Literal["token_mean", "sequence_mean", "constant"] = fixed(
        "token_mean",
        "token_mean, sequence_mean (within completions first), or constant (÷ completions × rollout.max_new_tokens).",
        since=4,
    )
    importance_mask: Literal["token", "sequence"] | None = fixed(
        None, "token or sequence: in place of the cap, give weight 0 outside loss.importance_bounds.", since=4
    )
    importance_bounds: tuple[float, float] | None = fixed(
        None, "[low, high]: the trainer-to-engine ratios that loss.importance_mask keeps.", since=4
    )
    mask_truncated: bool = fixed(
        False, "Leave truncated completions out of the loss. Their rewards stay in the baseline.", since=4
    )

    @model_validator(mode="after")
    def _objective_is_known(self) -> Self:
        if self.has_custom_objective and not re.fullmatch(IMPORT_PATH, self.objective):
            message = f"loss.objective: {self.objective!r} is not one of {', '.join(OBJECTIVES)}, or a module:function"
            raise Conflict("loss.objective", message)
        return self

    @model_validator(mode="after")
    def _mask_has_bounds(self) -> Self:
        key, bounds = "loss.importance_bounds", self.importance_bounds
        if self.importance_mask and not bounds:
            usual = "[0.5,5]" if self.importance_mask == "token" else "[0.99,1.01]"
            raise Conflict(key, f"loss.importance_mask={self.importance_mask} needs bounds, such as {key}={usual}")
        if bounds and not self.importance_mask:
            raise Conflict(key, f"{key} has no effect alone. Set loss.importance_mask to token or sequence")
        if bounds and not 0 <= bounds[0] < bounds[1]:
            raise Conflict(key, f"{key} must be [low, high] with 0 ≤ low < high, not {list(bounds)}")
        return self

    @property
    def has_custom_objective(self) -> bool:
        return self.objective not in OBJECTIVES


class OptimizerConfig(Section):
    learning_rate: float = tunable(
        1e-6,
        "AdamW's learning rate, constant after warm-up. Closed: ½ to 2 times the benchmark's × √(batch ÷ its batch).",
        gt=0,
        le=1,
        mlperf="opt_base_learning_rate",
    )
    warmup_steps: int = tunable(
        0,
        "Steps of linear warm-up. Closed: 0 to 10 more than the benchmark's.",
        ge=0,
        mlperf="opt_learning_rate_warmup_steps",
    )
    beta1: float = fixed(0.9, "AdamW's β₁.", ge=0, lt=1, mlperf="opt_adamw_beta_1")
    beta2: float = fixed(0.999, "AdamW's β₂.", ge=0, lt=1, mlperf="opt_adamw_beta_2")
    epsilon: float = fixed(1e-8, "AdamW's epsilon.", gt=0, mlperf="opt_adamw_epsilon")
    weight_decay: float = fixed(0.0, "AdamW's weight decay.", ge=0, mlperf="opt_adamw_weight_decay")
    clip_norm: float = fixed(1.0, "Largest gradient norm.", gt=0, mlperf="opt_gradient_clip_norm")
    updates_per_step: int = fixed(1, "Epochs over each step's samples. Clipping acts from the second update.", ge=1)
    mini_batches: int = fixed(
        1, "Equal parts of a step's samples, each with an update of its own.", ge=1, le=1024, since=3
    )
    dither: bool = fixed(
        False, "In bfloat16, add under half a ULP of noise to the fp32 master weights, so small updates show.", since=3
    )
    freeze_routers: bool = fixed(False, "Do not train an MoE model's routers. A dense model has none.", since=4)

    def rate_at(self, step: int) -> float:
        return self.learning_rate * min(1, step / max(self.warmup_steps, 1))


class EvalConfig(Section):
    target: float | None = fixed(
        ...,
        "Accuracy that ends the run. null is a fixed budget: run to max_steps.",
        gt=0,
        le=1,
        mlperf="target_accuracy",
    )
    provisional: bool = fixed(True, "No reference runs back the target yet.", mlperf="target_provisional")
    first_samples: int = fixed(0, "No evaluation before this many samples.", ge=0)
    every_samples: int = fixed(..., "Evaluate whenever the sample count passes a multiple of this.", ge=1)
    samples: int | None = fixed(
        None, "Completions to sample per problem, at rollout.temperature. null is greedy.", ge=1, le=4096, since=3
    )

    def is_reached_by(self, accuracy: float) -> bool:
        return self.target is not None and accuracy >= self.target


class SubmissionConfig(Section):
    org: str = free("reference", "Who submits.", min_length=1, mlperf="submission_org")
    platform: str = free("unnamed", "The system's name, fit for a folder.", pattern=NAME, mlperf="submission_platform")
    status: Literal["onprem", "cloud", "preview", "research"] = free(
        "onprem", "The system's availability.", mlperf="submission_status"
    )


class BenchConfig(Section):
    """The fixed work of `bench` and `tune`. A run ignores it."""

    median_tokens: int | None = free(
        None, "bench: the median completion length. null is half of rollout.max_new_tokens.", ge=1, le=2**17, since=2
    )
    spread: float = free(0.5, "bench: the standard deviation of log length. 0 makes all alike.", ge=0, le=4, since=2)
    problem_spread: float = free(
        0.0, "bench: an additional deviation, shared by all completions of a problem.", ge=0, le=4, since=3
    )
    min_tokens: int = free(
        1, "bench: the shortest completion. The longest is rollout.max_new_tokens.", ge=1, le=2**17, since=2
    )
    prompt_tokens: int = free(
        128, "bench: the length of a prompt, up to data.max_prompt_tokens.", ge=1, le=2**17, since=2
    )
    accuracy: float = free(0.5, "bench: the chance that a completion is rewarded.", gt=0, lt=1, since=2)
    turns: int = free(1, "bench: the turns among which a completion's tokens are divided.", ge=1, le=1024, since=5)
    reply_tokens: int = free(32, "bench: the length of the reply between two turns.", ge=0, le=2**17, since=5)


class EvaluateConfig(Section):
    samples: int | None = free(
        None,
        "evaluate: completions to sample per problem, for pass@k and avg@k. null is eval.samples.",
        ge=1,
        le=4096,
        since=2,
    )


class SystemConfig(Section):
    device: str = free(
        "auto",
        "cpu, cuda (AMD's too) or another of torch's device types. auto takes an accelerator if there is one.",
        pattern=r"^[a-z]+$",
        since=2,
    )
    ranks: int = free(1, "Processes in the whole job, one per device.", ge=1, le=4096)
    nodes: int = free(1, "Hosts, among which the ranks are divided evenly.", ge=1, le=4096)
    rollout_ranks: int = free(
        0, "Disaggregated ranks, which only generate. With 0, training and generation are colocated.", ge=0
    )
    shard_ranks: int | None = free(
        None, "Trainers over which FSDP shards one data-parallel replica. null is all of them.", ge=1
    )
    expert_ranks: int | None = free(
        None,
        "The trainer's expert parallelism. null is 1 if an MoE layer is small, and else the most possible.",
        ge=1,
        since=2,
    )
    keep_gathered: bool | None = free(
        None,
        "Gather the model and reduce its gradient once per step, not per micro-batch. null is true if it is small.",
        since=2,
    )
    engine: str = free(
        "auto", "vllm, transformers or a custom module:Class. auto is vLLM where it is installed for the device."
    )
    trainer: str = free("fsdp", "fsdp, or a custom module:Class.", since=3)
    trainer_options: Annotated[dict[str, Any], BeforeValidator(partial(named_values, "system.trainer_options"))] = free(
        {}, "Settings for a custom trainer, each as system.trainer_options.NAME=VALUE.", since=4
    )
    precision: Literal["auto", "fp32", "bfloat16"] = free(
        "auto", "Precision of computation. auto is bfloat16 on a GPU and fp32 on a CPU."
    )
    micro_batch_tokens: int | None = free(
        None, "Tokens in one forward pass. null is 8192 on a GPU and 384 on a CPU.", ge=1
    )
    skip_zero_advantage: bool = free(True, "Skip samples whose gradient is exactly zero.")
    activation_checkpointing: bool = free(False, "Recompute each layer in the backward pass to save memory.")
    compile: bool = free(False, "torch.compile the trainer's layers. On a GPU, also use Triton for the head.")
    engine_tensor_parallel: int | None = free(
        None, "The vLLM engine's tensor parallelism. null is the fewest that hold the model, and 1 on a CPU.", ge=1
    )
    engine_expert_parallel: bool = free(False, "Use expert parallelism within an engine.")
    engine_sleeps: bool | None = free(
        None, "Free a colocated engine's GPU memory during updates. null does so unless both fit.", since=3
    )
    engine_devices: int = free(
        0, "Devices outside our ranks on which a custom engine runs, such as a server's.", ge=0, le=2**20, since=3
    )
    engine_sequences: int = free(256, "Most sequences that an engine generates at once.", ge=1)
    engine_memory: float = free(0.4, "Share of a GPU's memory that an engine takes.", gt=0, lt=1)
    engine_cpu_cache_gib: float = free(0.5, "Largest size of an engine's key-value cache on a CPU.", gt=0)
    engine_batch_invariant: bool = free(
        False, "Use vLLM's slower GPU kernels whose results do not depend on the batch.", since=2
    )
    engine_options: Annotated[dict[str, Any], BeforeValidator(partial(named_values, "system.engine_options"))] = free(
        {}, "More arguments for the engine, each as system.engine_options.NAME=VALUE.", since=2
    )
    verifier_workers: int = free(
        2, "Processes per rank for the verifier, and as many for an environment.", ge=1, le=256
    )
    profile_steps: tuple[int, ...] = free((), "Steps that get a torch.profiler trace, such as [2, 3].")
    profile_ranks: tuple[int, ...] = free((0,), "Ranks that write those traces, such as [0, 7].", since=4)
    numa_binding: Literal["node", "socket", "exclusive", "core-complex"] | None = free(
        None, "torchrun's --numa-binding: keep each rank on cores near its GPU. It needs numactl.", since=4
    )
    trackers: tuple[Literal["tensorboard", "wandb"], ...] = free(
        (), "Where to send the metrics live: tensorboard, wandb or both.", since=2
    )
    peak_tflops: float | None = free(None, "A device's peak TFLOP/s, for MFU against that peak.", gt=0, le=1e9, since=2)
    sync_bucket_mib: float = free(
        64, "Weights that a rank receives at once in a sync. A larger tensor goes alone.", gt=0
    )
    device_memory_gib: float | None = free(
        None, "Memory of one accelerator, which must then exist. null asks this host.", gt=0
    )
    checkpoint_every: int = free(
        0, "Save after every so many steps, on SIGTERM and at the end. 0 does none of that.", ge=0
    )
    checkpoint_last: bool = free(False, "Save at the end, for `export`, even with checkpoint_every=0.", since=2)
    stall_seconds: float = free(
        600, "End the job once a rank is frozen, or none has made progress, for this long.", ge=5, le=7000, since=2
    )
    checkpoint_seconds: float = free(
        3600, "The same limit for a job that is saving or loading a checkpoint.", ge=5, le=7000, since=3
    )
    checkpoints_kept: int = free(2, "The newest checkpoints to keep.", ge=1)

    @field_validator("engine", "trainer")
    @classmethod
    def _short_name(cls, name: str) -> str:
        return short_name(name)

    @model_validator(mode="after")
    def _engine_and_trainer_are_known(self) -> Self:
        for part, shipped in (("engine", ["auto", "vllm", "transformers"]), ("trainer", ["fsdp"])):
            if (name := getattr(self, part)) not in shipped and not re.fullmatch(IMPORT_PATH, name):
                (nearest,) = difflib.get_close_matches(name, shipped, n=1, cutoff=0)
                message = f"system.{part}: {name!r} is no {part} and no module:Class. Did you mean {nearest}?"
                raise Conflict(f"system.{part}", message)
        return self

    @model_validator(mode="after")
    def _engine_takes_its_keys(self) -> Self:
        if not self.has_custom_engine:
            require_allowed_options(self.engine_options)
        if self.engine_devices and not self.has_custom_engine:
            raise Conflict("system.engine_devices", "system.engine_devices needs a custom engine in system.engine")
        if self.engine_devices and (self.engine_tensor_parallel or 1) > 1:
            raise Conflict(
                "system.engine_tensor_parallel",
                "system.engine_tensor_parallel would have several ranks send each request to an engine that runs "
                "elsewhere. Leave it out, and divide the model in your server",
            )
        return self

    @model_validator(mode="after")
    def _ranks_divide(self) -> Self:
        if self.rollout_ranks >= self.ranks:
            raise Conflict(
                "system.rollout_ranks",
                f"system.rollout_ranks ({self.rollout_ranks}) leaves no trainer: system.ranks ({self.ranks}) "
                f"counts both roles, so make it at least {self.rollout_ranks + 1}",
            )
        for key, count, what in (
            ("nodes", self.ranks, "system.ranks"),
            ("shard_ranks", self.training_ranks, "the number of ranks that train"),
            ("expert_ranks", self.shards, "the number of trainers that share a copy of the model"),
            ("engine_tensor_parallel", self.generating_ranks, "the number of ranks that generate"),
        ):
            if count % (getattr(self, key) or 1):
                raise Conflict(f"system.{key}", f"system.{key} ({getattr(self, key)}) must divide {what} ({count})")
        if self.engine == "transformers" and (self.engine_tensor_parallel or 1) > 1:
            raise Conflict(
                "system.engine_tensor_parallel", "system.engine_tensor_parallel above 1 needs system.engine=vllm"
            )
        return self

    @model_validator(mode="after")
    def _profiled_ranks_exist(self) -> Self:
        if self.profile_steps and (unknown := [rank for rank in self.profile_ranks if rank not in range(self.ranks)]):
            message = f"system.profile_ranks: there is no rank {unknown[0]}. Choose from 0 to {self.ranks - 1}"
            raise Conflict("system.profile_ranks", message)
        return self

    @property
    def ranks_per_node(self) -> int:
        return self.ranks // self.nodes

    @property
    def training_ranks(self) -> int:
        return self.ranks - self.rollout_ranks

    @property
    def generating_ranks(self) -> int:
        return self.rollout_ranks or self.ranks

    @property
    def shards(self) -> int:
        return self.shard_ranks or self.training_ranks

    @property
    def devices(self) -> int:
        return self.ranks + self.engine_devices

    @property
    def has_custom_engine(self) -> bool:
        return ":" in self.engine

    @property
    def has_custom_trainer(self) -> bool:
        return self.trainer != "fsdp"

    @property
    def keeps_weights(self) -> bool:
        return bool(self.checkpoint_every or self.checkpoint_last)

    @property
    def needs_accelerator(self) -> bool:
        return self.device != "cpu" and (self.device != "auto" or self.device_memory_gib is not None)

    def full_precision(self, on_cpu: bool) -> bool:
        return self.precision == "fp32" or (self.precision == "auto" and on_cpu)

    def micro_batch(self, on_cpu: bool) -> int:
        return self.micro_batch_tokens or (384 if on_cpu else 8192)

    def rank_name(self, rank: int, with_role: bool = False) -> str:
        worker = rank - self.training_ranks
        role = f" (rollout worker {worker})" if worker >= 0 else f" (trainer {rank})"
        shared = " (trainer and rollout worker)" if with_role else ""
        return f"Rank {rank}{role if self.rollout_ranks else shared}"


class Config(Section):
    format_version: int = free(FORMAT_VERSION, "Version of the config format.", ge=1)
    benchmark: str = fixed(
        ...,
        "The benchmark's name. A file that names a shipped one starts from its values.",
        pattern=NAME,
        mlperf="submission_benchmark",
    )
    division: Literal["closed", "open"] = free(
        "closed", "open lets fixed keys be changed.", mlperf="submission_division"
    )
    seed: int | None = tunable(
        None, "null takes one from urandom. A submission's follow from its logged nonce.", ge=0, lt=2**63
    )
    max_steps: int = tunable(..., "Give up after this many steps. Closed: up to 100 times the benchmark's.", ge=1)
    prompts_per_step: int = tunable(
        ...,
        "Problems in a step. Closed: ¼ to 16 times the benchmark's.",
        ge=1,
        le=2**16,
        mlperf="num_prompts_per_step",
    )
    output_dir: str | None = free(None, "The run's folder, new or empty. null makes one under results/.")
    resume: bool = free(False, "Continue from the newest checkpoint in output_dir.")
    model: ModelConfig
    data: DataConfig
    prompt: PromptConfig = PromptConfig()
    rollout: RolloutConfig = RolloutConfig()
    environment: EnvironmentConfig = EnvironmentConfig()
    verifier: VerifierConfig = VerifierConfig()
    selection: SelectionConfig = SelectionConfig()
    loss: LossConfig = LossConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    eval: EvalConfig
    submission: SubmissionConfig = SubmissionConfig()
    system: SystemConfig = SystemConfig()
    bench: BenchConfig = BenchConfig()
    evaluate: EvaluateConfig = EvaluateConfig()

    @model_validator(mode="after")
    def _numbers_fit(self) -> Self:
        for key, value in self.values().items():
            limit = {int: 2**63, float: 1e30}.get(type(value))
            if limit and abs(value) > limit and key not in UNBOUNDED_KEYS:
                raise Conflict(key, f"{key} is too large to compute with. Keep it under {limit:.0e}")
        return self

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if self.rollout.max_lag and self.loss.importance_cap is None and not self.loss.importance_mask:
            raise Conflict(
                "rollout.max_lag",
                f"rollout.max_lag={self.rollout.max_lag} needs loss.importance_cap, which corrects for the older "
                "weights. Set loss.importance_cap=2, or rollout.max_lag=0",
            )
        if self.rollout.segments > 1 and self.selection.min_candidates:
            raise Conflict(
                "selection.min_candidates",
                "selection.min_candidates needs verdicts before it generates more, and with rollout.segments they "
                "come too late. Set selection.min_candidates=null, or rollout.segments=1",
            )
        if self.selection.bounds and not (self.verifier.reward or self.environment.name):
            (low, high), size = self.selection.bounds, self.selection.group_size
            if not any(low < right / size < high for right in range(1, size)):
                raise Conflict(
                    "selection.bounds",
                    f"selection.bounds [{low}, {high}] admit no group of {size} with both right "
                    "and wrong answers, so nothing could be learned; [0, 1] admits them all",
                )
        if self.optimizer.mini_batches > self.samples_per_step:
            raise Conflict(
                "optimizer.mini_batches",
                f"optimizer.mini_batches ({self.optimizer.mini_batches}) is more than a step's "
                f"{self.samples_per_step} samples. Lower it, or raise prompts_per_step",
            )
        if self.resume and not self.output_dir:
            raise Conflict("resume", "resume=true needs output_dir, the folder of the run to continue")
        return self

    @property
    def samples_per_step(self) -> int:
        return self.prompts_per_step * self.selection.group_size

    @property
    def max_sequence_length(self) -> int:
        return self.data.max_prompt_tokens + self.rollout.max_new_tokens

    @property
    def reports_reward(self) -> bool:
        """Whether an evaluation records its rewards, since custom code may give others than 0 and 1."""
        return bool(self.verifier.reward) or is_custom(self.environment.name)

    @property
    def skips_zero_advantage(self) -> bool:
        """A sample with no advantage has no gradient, unless a KL term or a custom objective gives it one."""
        return self.system.skip_zero_advantage and not self.loss.kl_weight and not self.loss.has_custom_objective

    def next_evaluation(self, after: int) -> int:
        """Return the first step past `after` whose samples reach a new multiple of eval.every_samples."""
        earliest = max(after * self.samples_per_step + 1, self.eval.first_samples)
        milestone = earliest + -earliest % self.eval.every_samples
        return -(-milestone // self.samples_per_step)

    def evaluation_scheduled(self, step: int) -> bool:
        return self.next_evaluation(after=step - 1) == step

    def value(self, key: str) -> Any:
        return reduce(getattr, key.split("."), self)

    def values(self) -> dict[str, Any]:
        return {key: self.value(key) for key in KEYS}


KEYS = {key.name: key for key in declared_keys(Config)}
UNBOUNDED_KEYS = ("rollout.max_logprob_gap", "optimizer.clip_norm")  # a huge value switches these off
OPTION_KEYS = ("system.engine_options", "system.trainer_options")  # these may refer to secrets
OPEN_KEYS = (*OPTION_KEYS, "prompt.chat_options")  # any name may follow these
# What decides each step's mathematics. The problems are known by their hashes, wherever they came from.
RECIPE_KEYS = [
    name
    for name, key in KEYS.items()
    if key.kind != "free"
    and name not in ("max_steps", "model.sha256")
    and not (key.kind == "tunable" and name.startswith("data."))
]
# A resumed run logs resumed_from_step.
UNLOGGED = ("output_dir", "resume", *(name for name in KEYS if name.startswith(("bench.", "evaluate."))))
