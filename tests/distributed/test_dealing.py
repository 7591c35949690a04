"""Each rank is sent its own work, and no more."""

import json
import subprocess
import sys

from hypothesis import given
from hypothesis import strategies as st

from reasoning_grpo.distributed.layout import EngineLayout, Layout
from tests import comparing
from tests.processes import DEADLINE, ROOT, command, on_ranks


@given(st.integers(1, 9), st.integers(1, 3), st.integers(0, 2), st.integers(1, 20))
def test_every_engine_has_work_and_every_draw_one_team(engines, size, trainers, prompts):
    layout = Layout(trainers + engines * size, engines * size if trainers else 0, engine=EngineLayout(size))
    dealt = {rank: layout.deal(rank, prompts) for rank in layout.generators}
    for rank, (draws, team) in dealt.items():
        assert draws
        assert rank in team
        assert all(dealt[member] == (draws, team) for member in team)
    spoken = [draw for rank in layout.engines if dealt[rank][1][0] == rank for draw in dealt[rank][0]]
    assert sorted(spoken) == list(range(prompts))


def test_more_engines_than_prompts_change_no_sample(quick_cli, benchmark_file, tmp_path):
    settings = [benchmark_file, "prompts_per_step=2", "max_steps=4", "selection.min_candidates=5", "data.eval_limit=2"]
    assert quick_cli("run", *settings, f"output_dir={tmp_path / 'one'}")[0] == 1
    process = command("run", *settings, "system.ranks=3", f"output_dir={tmp_path / 'three'}")
    assert process.returncode == 1, process.stderr
    comparing.assert_equal_up_to_rounding(tmp_path / "three", tmp_path / "one")
    assert max(row["candidates"] for row in comparing.metrics(tmp_path / "one")) > 2 * 5  # so teams met more than once


def test_a_trainer_receives_no_more_in_a_larger_job(models, tmp_path):
    for ranks in (2, 8):
        on_ranks(ranks, "tests.distributed.traffic", models(), tmp_path / str(ranks))
    small, large = (json.loads((tmp_path / str(ranks) / "received.json").read_text()) for ranks in (2, 8))
    assert 0 < max(large[1:]) < 1.1 * small[1]
    assert large[0] > 3 * small[0]  # the first rank keeps the records, so it does get every group


def test_the_first_ranks_benchmark_runs():
    program = [sys.executable, ROOT / "scripts/bench_first_rank.py", "--tokens=4"]
    assert json.loads(subprocess.check_output(program, timeout=DEADLINE))["answers"] == 4096
