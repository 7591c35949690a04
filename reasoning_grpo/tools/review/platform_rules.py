"""What a log says of its engine, devices and precision must follow from its config."""

from collections.abc import Iterator

from reasoning_grpo.config import Config
from reasoning_grpo.config.engine_options import lowered_precisions
from reasoning_grpo.runtime.output.log import Log
from reasoning_grpo.tools.findings import Finding, expect

PRECISIONS = [f"lowest_numerical_precision_in_{part}" for part in ("linear", "attn", "comm")]
# Beside the config's keys and those of the rule files, by the version of the rules that brought them.
EVENTS = {
    1: [
        *("config_filename", "max_sequence_length", "dropped_rows", "device", "micro_batch_size", *PRECISIONS),
        *(f"{kind}_parallelism" for kind in ("tensor", "pipeline", "context", "expert")),
        *("generation_tensor_parallelism", "generation_expert_parallelism"),
    ],
    2: ["data_parallelism", "weight_shards"],
    3: ["devices", "model_sha256"],
}


def platform_findings(log: Log, config: Config, version: int) -> Iterator[Finding]:
    for key in (key for since, keys in EVENTS.items() if since <= version for key in keys):
        if len(events := log.all(key)) != 1:
            yield Finding("platform", f"{key} is logged {len(events)} times, not once.", log.line(key))
    system, device, backend = config.system, log.value("device"), log.value("generation_backend")
    on_cpu = device == "cpu"
    if (on_cpu and system.needs_accelerator) or (system.device == "cpu" and not on_cpu):
        yield Finding("platform", f"device is {device!r}, which the system keys rule out.", log.line("device"))
    yield from expect(log, "devices", system.devices, "platform")
    yield from expect(log, "micro_batch_size", system.micro_batch(on_cpu), "platform")

    precision = "fp32" if system.full_precision(on_cpu) else "bfloat16"
    yield from expect(log, "lowest_numerical_precision_in_comm", precision, "platform")
    if system.has_custom_engine:  # it states its own name and precisions
        return
    if backend not in (("vllm", "transformers") if system.engine == "auto" else (system.engine,)):
        message = f"generation_backend is {backend!r}, but system.engine is {system.engine}."
        yield Finding("platform", message, log.line("generation_backend"))
    lowered = lowered_precisions(system.engine_options) if backend == "vllm" else {}
    for part in ("linear", "attn"):
        yield from expect(log, f"lowest_numerical_precision_in_{part}", lowered.get(part, precision), "platform")
