import json

import pytest

from reasoning_grpo.config import changed, load_config, save_config
from reasoning_grpo.errors import BadInput
from reasoning_grpo.runtime.output.log import read_log

KEY = "system.engine_options"


def test_options_are_typed_merged_and_saved(tmp_path):
    system = tmp_path / "system.yaml"
    system.write_text("system:\n  engine_options:\n    block_size: 16\n    compilation_config:\n      sizes: [1, 2]\n")
    given = ["enforce_eager=True", "block_size=64", "attention_backend=FLASH_ATTN", 'kernel_config={"a": 0.5}']
    config = load_config("tiny", [f"system={system}", *(f"{KEY}.{one}" for one in given)])
    expected = {
        "block_size": 64,
        "compilation_config": {"sizes": [1, 2]},
        "enforce_eager": True,
        "attention_backend": "FLASH_ATTN",
        "kernel_config": {"a": 0.5},
    }
    assert json.dumps(config.system.engine_options) == json.dumps(expected)
    save_config(config, tmp_path / "saved.yaml")
    assert load_config(str(tmp_path / "saved.yaml")) == config
    assert changed(config, {f"{KEY}.block_size": 8}).system.engine_options == expected | {"block_size": 8}
    assert config.system.engine_options == expected


@pytest.mark.parametrize(
    "option",
    [
        *("logprobs_mode=raw_logprobs", "generation_config=auto", "override_generation_config.top_k=5", "seed=1"),
        *("logits_processors=a:B", "speculative_config.method=ngram", "hf_overrides.a=1", "load_format=dummy"),
        *("dtype=float16", "tensor_parallel_size=2", "max_model_len=8", "quantization=awq", "block-size=8"),
        *("kv_cache_dtype=turboquant_3bit_nc", "attention_config.use_prefill_query_quantization=true"),
    ],
)
def test_what_would_break_the_contract_or_the_log_is_refused_by_name(option):
    with pytest.raises(BadInput, match=f"{KEY}.{option.replace('=', '.').partition('.')[0]}"):
        load_config("tiny", [f"{KEY}.{option}"])


def test_the_log_holds_the_options_and_the_true_precisions(quick_cli, benchmark_file, tmp_path):
    settings = [benchmark_file, "max_steps=1", f"{KEY}.kv_cache_dtype=fp8_e4m3"]
    for engine, attention in (("tests.rollout.faulty_engines:Quantised", "fp8"), ("transformers", "fp32")):
        _, _, err = quick_cli("run", *settings, f"system.engine={engine}", f"output_dir={tmp_path / attention}")
        log = read_log(tmp_path / attention)
        assert log.value(KEY) == {"kv_cache_dtype": "fp8_e4m3"}
        assert [log.value(f"lowest_numerical_precision_in_{part}") for part in ("attn", "linear")] == [
            attention,
            "fp32",
        ]
        assert ("ignores system.engine_options" in err) == (engine == "transformers")
        assert "[config]" not in quick_cli("check", tmp_path / attention)[1]
