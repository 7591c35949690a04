"""Two variants on paired seeds, and their means and bands."""

import pytest
from matplotlib.figure import Figure

from reasoning_grpo.output.log import read_log
from reasoning_grpo.tools.report.charts import Series, _by_step, mean_and_range
from tests.comparing import metrics
from tests.tampering import failed_rules


def test_a_mean_ends_with_the_first_run_that_ends():
    band = mean_and_range([{1: (10, 0.1), 2: (20, 0.5), 3: (30, 0.9)}, {1: (20, 0.3), 2: (40, 0.25)}])
    assert [values.tolist() for values in band] == [[15, 30], [0.2, 0.375], [0.1, 0.25], [0.3, 0.5]]
    assert mean_and_range([{1: (1, 0.1)}, {2: (2, 0.1)}]) is None


@pytest.mark.slow
@pytest.mark.usefixtures("real_charts")
def test_variants_share_their_seeds_and_are_drawn_with_bands(quick_cli, benchmark_file, tmp_path, monkeypatch):
    monkeypatch.setattr("reasoning_grpo.commands.report.report_runs", lambda *_, **__: 0)  # each takes seconds
    command, logs = ["run", benchmark_file, "--runs=2", "max_steps=1", "eval.target=null"], {}
    for objective in ("clip", "cispo"):
        assert (
            quick_cli(*command, "seed=5", f"loss.objective={objective}", f"output_dir={tmp_path / objective}")[0] == 0
        )
        logs[objective] = list(map(read_log, sorted(tmp_path.glob(f"{objective}/results/*/*/run_*"))))
    clip, cispo = ([(log.value("seed"), metrics(log.path.parent)[0]["entropy"]) for log in logs[name]] for name in logs)
    assert (clip, len(set(clip))) == (cispo, 2)
    assert "draw" not in failed_rules(quick_cli("check", "--json", tmp_path / "clip")[1])
    status, _, err = quick_cli(*command, "seed=6", "resume=true", f"output_dir={tmp_path / 'clip'}")
    assert (status, "do not follow from seed=6" in err) == (2, True), err

    monkeypatch.undo()
    status, out, _ = quick_cli("report", tmp_path / "clip", tmp_path / "cispo", "-o", tmp_path / "both.html")
    # With one update per step, the two objectives have the same gradient.
    headline = "No clear winner: clip and cispo have the same mean accuracy"
    assert (status, out.splitlines()[0], "over 2 paired seeds" in out) == (0, headline, True)
    page = (tmp_path / "both.html").read_text()
    assert all(f"mean of 2: {objective}" in page and f"loss.objective={objective}" in page for objective in logs)
    assert (f"<h1>{headline}" in page, "FAILED" in page, page.count("Evaluated completions")) == (True, False, 2)

    _by_step(axes := Figure().add_subplot(), [Series(log, "one", "red", None) for log in logs["clip"]], "reward")
    assert (len(axes.lines), len(axes.collections)) == (2, 0)  # a single variant has no band
