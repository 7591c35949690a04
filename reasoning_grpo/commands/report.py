"""`report`: one HTML page about runs, or about results of `bench`."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from reasoning_grpo.errors import BadInput
from reasoning_grpo.files import write_whole
from reasoning_grpo.output.folder import RunFolder
from reasoning_grpo.tools.bench.result import bench_file, read_bench_result
from reasoning_grpo.tools.display import csv_text, table_text
from reasoning_grpo.tools.report.comparison import compare, csv_rows, display_rows, scalings, workload_notes
from reasoning_grpo.tools.report.rendering import is_our_page
from reasoning_grpo.tools.report.slide import write_slide
from reasoning_grpo.tools.user_files import require_replaceable

if TYPE_CHECKING:
    from reasoning_grpo.tools.review.scoring.set_score import Score

MAX_BENCH_RESULTS = 20
CSV_START = b'"system","Work",'


def report(
    paths: Sequence[Path], output: Path | None, rcp_file: Path | None, prices: Sequence[float], as_json: bool
) -> int:
    if any(map(bench_file, paths)):
        return _report_bench_results(paths, output or Path("report.html"), prices, as_json)
    if prices:
        raise BadInput("--price is for results of `bench`.", "Give their folders, or leave it out.")
    return report_runs(paths, output, rcp_file, as_json)


def report_runs(
    paths: Sequence[Path], output: Path | None, rcp_file: Path | None, as_json: bool, scores: Sequence["Score"] = ()
) -> int:
    """Report on runs. Whatever is to be scored is audited first, unless its `scores` are given."""
    from reasoning_grpo.tools.report.page import write_report
    from reasoning_grpo.tools.report.variants import split_by_variant
    from reasoning_grpo.tools.review.run_sets import MIN_RUNS, find_run_sets
    from reasoning_grpo.tools.review.scoring.references import References
    from reasoning_grpo.tools.review.verdicts import audited_scores

    sets = split_by_variant(find_run_sets(paths), paths)
    if output is None:
        is_one_run = len(paths) == 1 and RunFolder(paths[0]).log.exists()
        output = RunFolder(paths[0] if is_one_run else Path()).report
    require_replaceable(output, is_our_page)
    references = References.read(rcp_file) if rcp_file else None
    if not scores and any(len(runs.logs) >= MIN_RUNS for runs in sets):
        scores = audited_scores(paths, sets, references)
    passed, variants, comparison = write_report(sets, output, references, audited=scores)
    if as_json:
        answer = {"comparison": asdict(comparison)} if comparison else {}
        print(json.dumps({"report": str(output), "passed": passed} | answer))
    else:
        if comparison:
            print(comparison.describe(variants), end="\n\n")
            if not passed:
                print("Some of these runs fail their checks. The report has the findings.")
        print(f"Report: {output}")
    return 0 if all(log.events for runs in sets for log in runs.logs) else 1


def _report_bench_results(paths: Sequence[Path], output: Path, prices: Sequence[float], as_json: bool) -> int:
    """Write the page, and give its table as CSV and in the terminal too."""
    files = [file for path in paths if (file := bench_file(path))]
    if others := [path for path in paths if not bench_file(path)]:
        raise BadInput(f"{others[0]} holds no bench.json.", "Report results of `bench` apart from runs.")
    if len(files) > MAX_BENCH_RESULTS:
        raise BadInput(f"These are {len(files)} results.", f"Give at most {MAX_BENCH_RESULTS}.")
    if len(prices) not in (0, 1, len(files)) or not all(0 < price < 1e9 for price in prices):
        raise BadInput(
            "--price must be above 0.", f"Give it once for all results, or once for each of the {len(files)}."
        )
    spreadsheet = output.with_suffix(".csv")
    require_replaceable(output, is_our_page)
    if spreadsheet == output or (spreadsheet.exists() and not spreadsheet.read_bytes().startswith(CSV_START)):
        raise BadInput(f"The table would overwrite {spreadsheet}.", "Choose another --output, which ends in .html.")

    systems = compare(list(map(read_bench_result, files)), list(prices) * len(files) if len(prices) == 1 else prices)
    write_slide(systems, output)
    write_whole(spreadsheet, csv_text(csv_rows(systems)))
    if as_json:
        heading, *rows = csv_rows(systems)
        fields = {
            "report": str(output),
            "table": str(spreadsheet),
            "scaling": {scaling.label: scaling.efficiency for scaling in scalings(systems)},
            "systems": [dict(zip(heading, row, strict=True)) for row in rows],
            "notes": workload_notes(systems),
        }
        print(json.dumps(fields))
        return 0
    print(table_text(display_rows(systems)))
    for scaling in scalings(systems):
        efficiencies = ", ".join(f"{efficiency:.0%} on {size}" for size, efficiency in scaling.efficiency.items())
        print(f"Scaling of {scaling.label}: {efficiencies}")
    print(*workload_notes(systems), f"Report: {output}", f"Table: {spreadsheet}", sep="\n")
    return 0
