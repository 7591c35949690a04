import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from reasoning_grpo.config import changed, closed_division_violations, load_config, save_config
from reasoning_grpo.config.definitions import CONFIGS
from reasoning_grpo.errors import BadInput
from reasoning_grpo.output.log import read_log
from tests.refusals import refused

KEY = "system.engine_options"


def test_options_are_typed_merged_and_saved(tmp_path):
    system = tmp_path / "system.yaml"
    system.write_text("system:\n  engine_options:\n    block_size: 16\n    compilation_config:\n      sizes: [1, 2]\n")
    options = ["enforce_eager=True", "block_size=64", "attention_backend=FLASH_ATTN", 'kernel_config={"a": 0.5}']
    config = load_config("tiny", [f"system={system}", *(f"{KEY}.{option}" for option in options)])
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


EXACT = {"text": "1", "dotted.name": 1, "empty": {}, "nested": [[1, 2], "3"], "none": "null", "small": 1e-06}
JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text("1e.-:~ \"'[nul\né"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("a.1", max_size=3), inner, max_size=3),
)


@pytest.mark.slow
@given(JSON_VALUES)
@example(EXACT)
def test_an_option_keeps_its_exact_value_through_changes_and_saving(tmp_path_factory, value):
    path = tmp_path_factory.getbasetemp() / "exact.yaml"
    config = changed(load_config("tiny", [f"{KEY}.option={json.dumps(value)}"]), {"max_steps": 3})
    save_config(config, path)
    for loaded in (config, load_config(str(path))):
        assert json.dumps(loaded.system.engine_options["option"]) == json.dumps(value)


def test_json_in_a_file_is_taken_as_it_is(tmp_path):
    system = tmp_path / "system.yaml"
    system.write_text(f"system:\n  engine_options:\n    option: {json.dumps(EXACT)}\n")
    assert load_config("tiny", [f"system={system}"]).system.engine_options == {"option": EXACT}
    system.write_text("system:\n  engine_options:\n    option: &loop [*loop]\n")
    with pytest.raises(BadInput, match="too large or too deep"):
        load_config("tiny", [f"system={system}"])


@pytest.mark.parametrize("name", ["vllm", "reasoning_grpo.rollout.vllm.engine:VllmEngine"])
def test_our_engine_has_one_rule_under_any_name(name):
    assert load_config("tiny", [f"system.engine={name}"]).system.engine == "vllm"
    with refused(KEY):
        load_config("tiny", [f"system.engine={name}", f"{KEY}.logprobs_mode=raw_logprobs"])


@pytest.mark.parametrize(
    "option",
    [
        *("logprobs_mode=raw_logprobs", "generation_config=auto", "override_generation_config.top_k=5", "seed=1"),
        *("logits_processors=a:B", "hf_overrides.a=1", "kv_offloading_backend=lmcache", "load_format=dummy"),
        *("dtype=float16", "tensor_parallel_size=2", "max_model_len=8", "quantization=awq", "block-size=8"),
        *("kv_cache_dtype=turboquant_3bit_nc", "attention_config.use_prefill_query_quantization=true"),
    ],
)
def test_what_would_break_the_contract_or_the_log_is_refused_by_name(option):
    with pytest.raises(BadInput, match=f"{KEY}.{option.replace('=', '.').partition('.')[0]}"):
        load_config("tiny", [f"{KEY}.{option}"])


@pytest.mark.parametrize("engine", ["vllm", "vendor:Engine"])
@pytest.mark.parametrize("option", ["speculative_config.method=ngram", "spec_tokens=2"])
def test_only_the_open_division_may_speculate(engine, option):
    settings = [f"system.engine={engine}", f"{KEY}.{option}"]
    for benchmark in ("tiny", str(CONFIGS / "earlier_rules/3/tiny.yaml")):
        with pytest.raises(BadInput, match=r"speculative decoding(.|\n)*Add division=open"):
            load_config(benchmark, settings)
    config = load_config("tiny", [*settings, "division=open"])
    assert list(closed_division_violations(config)) == [KEY]
    assert bool(closed_division_violations(config, rules_version=3)) == (engine == "vllm")


@pytest.mark.slow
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
