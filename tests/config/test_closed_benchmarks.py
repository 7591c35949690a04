"""A consortium's own benchmarks, and configs from before a benchmark changed."""

import json
import shutil

import pytest

from reasoning_grpo.config import load_config
from reasoning_grpo.config.closed import as_begun
from reasoning_grpo.config.definitions import CONFIGS, shipped, shipped_benchmark
from reasoning_grpo.config.schema import RECIPE_KEYS
from reasoning_grpo.errors import BadInput
from reasoning_grpo.models.folders import fetch_model, model_sha256
from reasoning_grpo.output.log import read_log
from tests.processes import ROOT

VARIABLE = "REASONING_GRPO_BENCHMARKS"


@pytest.fixture
def folder(made_submission, tmp_path, monkeypatch):
    folder = shutil.copytree(made_submission[1] / "benchmarks", tmp_path / "consortium")
    monkeypatch.setenv(VARIABLE, str(folder))
    return folder


@pytest.mark.slow
def test_a_reviewer_needs_the_same_definition(quick_cli, folder, tmp_path, monkeypatch):
    runs, definition = [tmp_path / f"seed_{seed}" for seed in (1, 2, 3)], folder / "sevens.yaml"
    for seed, run in enumerate(runs, 1):
        assert quick_cli("run", "sevens", f"seed={seed}", f"output_dir={run}")[0] == 0
    assert (read_log(run).value("submission_division"), len(read_log(run).value("benchmark_sha256"))) == ("closed", 64)
    assert quick_cli("rcp", *runs, "-o", folder / "sevens.json")[0] == 0
    assert json.loads(quick_cli("score", "--json", *runs)[1])["scores"][0]["rcp_test"].startswith("Passed")
    assert "is fixed at" in quick_cli("run", "sevens", "loss.clip_low=0.1")[2]

    definition.write_text(f"# A remark\n{definition.read_text()}", encoding="utf-8-sig", newline="\r\n")
    assert quick_cli("review", run)[0] == 0
    definition.write_text(definition.read_text().replace("max_steps: 40", "max_steps: 41"))
    status, out, _ = quick_cli("review", run)
    assert (status, "error [definition]" in out) == (1, True), out
    monkeypatch.delenv(VARIABLE)
    status, out, _ = quick_cli("review", run)
    assert (status, "error [definition]" in out, VARIABLE in out) == (1, True, True), out


def test_it_cannot_replace_a_shipped_name_and_must_give_its_own(folder, monkeypatch):
    (folder / "tiny.yaml").write_text("benchmark: tiny\neval.target: 0.5")
    with pytest.raises(BadInput, match="would replace the shipped benchmark tiny"):
        load_config("tiny")
    (folder / "tiny.yaml").rename(folder / "eights.yaml")
    with pytest.raises(BadInput, match="must say `benchmark: eights`"):
        load_config("eights")
    monkeypatch.setenv(VARIABLE, str(folder / "missing"))
    with pytest.raises(BadInput, match="not a folder"):
        load_config("tiny")


@pytest.mark.parametrize(
    "path", sorted(CONFIGS.glob("earlier_rules/*/*.yaml")), ids=lambda path: path.parent.name + path.stem
)
def test_an_earlier_benchmarks_file_still_runs_in_the_open_division(path, capsys):
    config = load_config(str(path))
    assert config.max_steps == shipped_benchmark(path.stem, int(path.parent.name)).max_steps
    assert (config.division == "open") == ("With the earlier values, this run is open" in capsys.readouterr().err)


def test_a_consortiums_benchmark_holds_under_all_rules_that_log_its_hash(tmp_path, monkeypatch):
    definition = (CONFIGS / "benchmarks/tiny.yaml").read_text().replace("benchmark: tiny", "benchmark: theirs")
    (tmp_path / "theirs.yaml").write_text(definition)
    monkeypatch.setenv(VARIABLE, str(tmp_path))
    assert [version for version in range(1, 7) if shipped_benchmark("theirs", version)] == [3, 4, 5]


def test_an_earlier_closed_run_repeats_and_resumes_with_its_own_recipe():
    stored = load_config(str(ROOT / "tests/stored/release_2/submission/results/cpu/tiny/run_0/config.yaml"))
    assert (stored.division, stored.eval.first_samples) == ("open", 128)
    for name in shipped("earlier_rules/2"):
        earlier = shipped_benchmark(name, 2)
        resumed = as_begun(load_config(name), earlier, 2)
        assert [resumed.value(key) for key in RECIPE_KEYS] == [earlier.value(key) for key in RECIPE_KEYS]
        assert resumed.division == "open"
    with pytest.raises(BadInput, match="dither is fixed"):
        load_config("tiny", ["optimizer.dither=false"])


def test_a_changed_fixed_key_is_refused_even_if_an_earlier_release_shipped_that_value(tmp_path):
    assert shipped_benchmark("gsm8k", 2).loss.clip_high == 0.28 != load_config("gsm8k").loss.clip_high
    (tmp_path / "mine.yaml").write_text("benchmark: gsm8k\nloss: {clip_high: 0.28}")
    earlier = str(CONFIGS / "earlier_rules/2/gsm8k.yaml")
    for source, overrides in (
        ("gsm8k", ["loss.clip_high=0.28"]),
        (str(tmp_path / "mine.yaml"), []),
        (earlier, ["loss.clip_high=0.3"]),
    ):
        with pytest.raises(BadInput, match=r"clip_high is fixed(.|\n)*Add division=open"):
            load_config(source, overrides)


@pytest.mark.parametrize("resume", ["false", "true"])
def test_a_closed_run_with_a_key_out_of_range_never_starts(cli, tmp_path, resume):
    status, _, err = cli("run", "optimizer.learning_rate=0.1", f"resume={resume}", f"output_dir={tmp_path / 'run'}")
    assert (status, "outside the closed division's" in err, "Add division=open" in err) == (2, True, True), err
    assert not (tmp_path / "run").exists()


def test_a_recipe_without_an_importance_weight_takes_one_only_under_lag():
    assert load_config("deepscaler", ["rollout.max_lag=1", "loss.importance_cap=2"]).division == "closed"
    for settings in (["loss.importance_cap=2"], ["rollout.max_lag=1", "loss.importance_cap=3"]):
        with pytest.raises(BadInput, match="importance_cap is fixed"):
            load_config("deepscaler", settings)


@pytest.mark.parametrize("name", shipped("benchmarks"))
def test_every_benchmark_dithers_and_evaluates_late(name):
    config = load_config(name)
    assert config.optimizer.dither
    assert config.max_steps / 6 <= config.next_evaluation(after=0) < config.max_steps


@pytest.mark.parametrize("name", shipped("benchmarks"))
def test_a_kl_term_is_capped_and_an_moe_recipe_is_stabilized(name):
    config = load_config(name)
    assert (config.loss.kl_cap, config.loss.kl_gradient) == ((10, "exact") if config.loss.kl_weight else (None, "k3"))
    if name in ("qwen3_30b", "deepseek_v3"):
        updates = config.optimizer.mini_batches * config.optimizer.updates_per_step
        assert (updates, config.loss.importance_cap, config.optimizer.freeze_routers) == (1, 2, True)


@pytest.mark.parametrize("name", ["puzzle", "guess"])
def test_the_initial_model_ships_and_is_pinned(name):
    config = load_config(name)
    folder = fetch_model(config.model)
    assert model_sha256(folder) == config.model.sha256
    assert sum(path.stat().st_size for path in folder.iterdir()) < 4e6
