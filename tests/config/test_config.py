import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reasoning_grpo.config import load_config, save_config
from reasoning_grpo.config.definitions import shipped
from reasoning_grpo.config.schema import KEYS
from reasoning_grpo.errors import BadInput
from tests.refusals import refused


@pytest.fixture
def from_file(tmp_path):
    def load(content, *overrides):
        (tmp_path / "mine.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(str(tmp_path / "mine.yaml"), overrides)

    return load


@pytest.mark.parametrize("name", shipped("benchmarks"))
def test_a_saved_config_loads_as_it_was(name, tmp_path):
    config = load_config(name, ["seed=3", "submission.org=null ü: 007", "submission.platform=no"])
    save_config(config, tmp_path / "config.yaml")
    assert load_config(str(tmp_path / "config.yaml")) == config


def test_the_schema_decides_types(from_file):
    config = from_file(
        "benchmark: tiny\nseed: 010\noutput_dir: 007\noptimizer: {learning_rate: 1e-6}\nloss:\n", "division=open"
    )
    assert (config.seed, config.output_dir, config.optimizer.learning_rate) == (10, "007", 1e-6)
    config = load_config("tiny", ["division=open", "optimizer.learning_rate=1e-6", "prompt.template={question}: [x]"])
    assert (config.optimizer.learning_rate, config.prompt.template) == (1e-6, "{question}: [x]")


@pytest.mark.parametrize("text", ["[0.1, 0.9]", "0.1,0.9", "(0.1,0.9)"])
def test_a_list_on_the_command_line(text):
    assert load_config("tiny", ["division=open", f"selection.bounds={text}"]).selection.bounds == (0.1, 0.9)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(from_file, encoding):
    text = "# é\nbenchmark: tiny\n\nsubmission:\n  org: Société\n"
    assert from_file(text.replace("\n", "\r\n").encode(encoding)) == from_file(text)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["selection.group_sise=4"], r"group_sise is not a config key\. Did you mean selection\.group_size"),
        (["learning_rate=1e-6"], r"Did you mean optimizer\.learning_rate"),
        (["rollout.top_p=0.9"], "not a config key"),
        (["seed=1", "seed=2"], "seed is repeated"),
        (["seed", "1"], "Expected key=value"),
        (["system.engine=vlm"], r"system\.engine: .*Did you mean vllm"),
        (["selection.bounds=[0,"], "not valid YAML"),
        (["eval.target=0.1"], r"eval\.target is fixed at 0\.6.*\nAdd division=open"),
        (["benchmark=mine"], "closed division has only"),
        (["system=nothing"], "neither a YAML file nor one of the systems"),
    ],
)
def test_bad_overrides(overrides, message):
    with pytest.raises(BadInput, match=message):
        load_config("tiny", overrides)


@pytest.mark.parametrize(
    "override",
    [
        *("max_steps=2.5", "max_steps=true", "max_steps=0", "optimizer.learning_rate=nan", "prompt.template=hello"),
        *("selection.bounds=0.5", "selection.bounds=[0.9,0.1]", "selection.candidates=2"),
        *("selection.min_candidates=9", "selection.group_size=1"),
    ],
)
def test_a_bad_value_is_refused_by_its_key(override):
    with refused(override.partition("=")[0]):
        load_config("tiny", [override])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("benchmark: tiny\nseed: 1\nseed: 2", "line 3: seed is repeated"),
        ("system: {ranks: 1}\nsystem: {engine: vllm}", "line 2: system is repeated"),
        ("system: {ranks: 1}\nsystem.ranks: 2", r"system\.ranks is repeated"),
        ("benchmark: tiny\nsead: 1", r"mine\.yaml: sead is not a config key\. Did you mean seed"),
        ("benchmark: tiny\n\tseed: 1", "line 2: not valid YAML"),
        ("seed: &a [*a]", "flat list"),
        ("seed: " + "[" * 5000, "nested too deeply"),
        ("#" * 2**21, "too large"),
        ("", "key: value"),
        ("seed: 1", "benchmark is missing"),
        ("format_version: 2", "format_version 2"),
        ("submission: {org: é}".encode("cp1252"), "Save it as UTF-8"),
        ("benchmark: tiny\nloss: {clip_low: 0.1}", "clip_low is fixed"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_files(from_file, content, message):
    with pytest.raises(BadInput, match=message):
        from_file(content)


def test_a_misspelt_benchmark():
    with pytest.raises(BadInput, match="Did you mean gsm8k"):
        load_config("gsm8")


def test_tunable_and_free_keys_stay_closed():
    assert load_config("tiny", ["prompts_per_step=3", "system.ranks=2", "eval.target=0.60"]).division == "closed"


def test_another_model_does_not_inherit_the_revision():
    assert load_config("tiny").model.revision
    assert load_config("tiny", ["division=open", "model.name=other/model"]).model.revision is None


def test_a_system_file_holds_only_free_keys(tmp_path):
    system = tmp_path / "system.yaml"
    system.write_text("system: {ranks: 4, compile: true}")
    config = load_config("tiny", ["system.ranks=2", f"system={system}"])
    assert (config.system.ranks, config.system.compile) == (2, True)
    system.write_text("seed: 1")
    with pytest.raises(BadInput, match="holds only"):
        load_config("tiny", [f"system={system}"])


@pytest.mark.slow
@given(st.sampled_from(list(KEYS)), st.text(max_size=12))
def test_any_override_loads_or_is_explained(key, text):
    try:
        assert load_config("tiny", [f"{key}={text}"]).benchmark == "tiny"
    except BadInput as error:
        assert key.rpartition(".")[2] in str(error)


@given(st.integers(1, 40), st.integers(1, 300), st.integers(0, 500))
def test_an_evaluation_follows_each_milestone(prompts, every, first):
    config = load_config(
        "tiny",
        ["division=open", f"prompts_per_step={prompts}", f"eval.every_samples={every}", f"eval.first_samples={first}"],
    )
    for step in range(1, 30):
        samples = range((step - 1) * prompts * 4 + 1, step * prompts * 4 + 1)
        assert config.evaluation_scheduled(step) == any(n % every == 0 and n >= first for n in samples)


def test_help_and_check_import_no_torch():
    program = (
        "import sys, reasoning_grpo.cli, reasoning_grpo.tools.review.rules.check; sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
