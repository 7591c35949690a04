"""Run the rehearsals for each shipped pair that `plan` says will fit. Start it with perf/rehearse_cuda.sh."""

import os
import subprocess
import sys
from pathlib import Path

from reasoning_grpo.config import load_config
from reasoning_grpo.config.definitions import shipped
from reasoning_grpo.models.folders import fetch_model_config
from reasoning_grpo.tools.plan.fit import Plan, make_plan

DRIVER = Path(os.environ["DRIVER"])
QUIET = {"VLLM_LOGGING_LEVEL": "ERROR", "PYTHONWARNINGS": "ignore", "HF_HUB_OFFLINE": "1", "TQDM_DISABLE": "1"}


def attention_sizes(plan: Plan) -> tuple[str, ...]:
    model = plan.shape.config
    value_size = model.v_head_dim if plan.shape.family.has_latent_attention else plan.shape.head_size
    return tuple(map(str, (model.num_attention_heads, model.num_key_value_heads, plan.shape.head_size, value_size)))


def passes(script: str, arguments: list[str], **variables: str) -> bool:
    program = [sys.executable, str(Path(__file__).with_name(script)), *arguments]
    return subprocess.run(program, env=QUIET | dict(os.environ) | variables).returncode == 0


def main() -> int:
    pairs, attentions = [], set()
    for benchmark in sys.argv[1:] or shipped("benchmarks"):
        for system in shipped("systems"):
            config = load_config(benchmark, [f"system={system}"])
            if not config.system.needs_accelerator:
                continue
            plan = make_plan(config, fetch_model_config(config.model))
            if plan.shortfall:
                print(f"{benchmark} on {system}: left out, since it does not fit", flush=True)
                continue
            pairs.append(f"{benchmark}:{system}")
            attentions.add(attention_sizes(plan))
    libraries = os.pathsep.join(filter(None, [str(DRIVER.parent), os.environ.get("LD_LIBRARY_PATH")]))
    results = [
        passes("engines.py", ["h100", *pairs], LD_LIBRARY_PATH=libraries),
        passes("engines.py", ["b200", "gsm8k:1xh100"], LD_LIBRARY_PATH=libraries),
        passes("head.py", []),
        *(passes("attention.py", list(sizes), LD_PRELOAD=str(DRIVER)) for sizes in sorted(attentions)),
    ]
    print("The rehearsal passed." if all(results) else f"The rehearsal FAILED in {results.count(False)} parts.")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
