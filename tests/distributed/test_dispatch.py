"""Each rank is sent its own work, and no more."""

import json
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reasoning_grpo.distributed.layout import EngineLayout, Layout
from tests import comparing
from tests.processes import DEADLINE, ROOT, command, python


@given(st.integers(1, 9), st.integers(1, 3), st.integers(0, 2), st.lists(st.integers(1, 20), max_size=9))
def test_each_problem_and_the_whole_are_spread_evenly_over_the_engines(engines, size, trainers, counts):
    layout = Layout(trainers + engines * size, engines * size if trainers else 0, engine=EngineLayout(size))
    samples = [(problem, number) for problem, count in enumerate(counts) for number in range(count)]
    shards = layout.split_among_engines(samples)
    assert (len(shards), sorted(sample for shard in shards for sample in shard)) == (engines, samples)
    assert all(shard == sorted(shard) for shard in shards)  # so an engine's samples to one prompt stay together
    for problems in [range(len(counts)), *([one] for one in range(len(counts)))]:
        loads = [sum(problem in problems for problem, _ in shard) for shard in shards]
        assert max(loads) - min(loads) <= 1
    assert [rank for first in layout.engines for rank in layout.engine_peers(first + size - 1)] == [*layout.generators]


@pytest.mark.slow
@pytest.mark.usefixtures("warm_start")
def test_more_engines_than_prompts_change_no_sample(quick_cli, benchmark_file, tmp_path):
    settings = [benchmark_file, "prompts_per_step=2", "max_steps=4", "selection.min_candidates=5", "data.eval_limit=2"]
    assert quick_cli("run", *settings, f"output_dir={tmp_path / 'one'}")[0] == 1
    process = command("run", *settings, "system.ranks=3", f"output_dir={tmp_path / 'three'}")
    assert process.returncode == 1, process.stderr
    comparing.assert_equal_up_to_rounding(tmp_path / "three", tmp_path / "one")
    assert (
        max(row["candidates"] for row in comparing.metrics(tmp_path / "one")) > 2 * 5
    )  # so some groups were topped up


@pytest.mark.slow
@pytest.mark.usefixtures("warm_start")
def test_the_benchmark_of_rank_0_runs():
    program = [python(), ROOT / "perf/bench_first_rank.py", "--tokens=4"]
    assert json.loads(subprocess.check_output(program, timeout=DEADLINE))["answers"] == 4096
