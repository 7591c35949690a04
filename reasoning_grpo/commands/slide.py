"""`report` on results of `bench`: one page, and the same table as CSV and in the terminal."""

import json
from collections.abc import Sequence
from pathlib import Path

from reasoning_grpo.errors import BadInput
from reasoning_grpo.files import write_whole
from reasoning_grpo.tools.bench.result import bench_file, read_bench_result
from reasoning_grpo.tools.report.comparison import compare, records, scalings, table, work_notes
from reasoning_grpo.tools.report.drawing import require_replaceable
from reasoning_grpo.tools.report.slide import write_slide
from reasoning_grpo.tools.tables import csv_text, table_text

MOST_RESULTS = 20
CSV_START = b'"system","Work",'


def slide(paths: Sequence[Path], output: Path, prices: Sequence[float], as_json: bool) -> int:
    files = [file for path in paths if (file := bench_file(path))]
    if other := [path for path in paths if not bench_file(path)]:
        raise BadInput(f"{other[0]} holds no bench.json.", "Report results of `bench` apart from runs.")
    if len(files) > MOST_RESULTS:
        raise BadInput(f"These are {len(files)} results.", f"Give at most {MOST_RESULTS}.")
    if len(prices) not in (0, 1, len(files)) or not all(0 < price < 1e9 for price in prices):
        raise BadInput(
            "--price must be above 0.", f"Give it once for all results, or once for each of the {len(files)}."
        )
    spreadsheet = output.with_suffix(".csv")
    require_replaceable(output)
    if spreadsheet == output or (spreadsheet.exists() and not spreadsheet.read_bytes().startswith(CSV_START)):
        raise BadInput(f"The table would overwrite {spreadsheet}.", "Choose another --output, which ends in .html.")

    systems = compare(list(map(read_bench_result, files)), list(prices) * len(files) if len(prices) == 1 else prices)
    write_slide(systems, output)
    write_whole(spreadsheet, csv_text(records(systems)))
    if as_json:
        heading, *rows = records(systems)
        found = {"systems": [dict(zip(heading, row, strict=True)) for row in rows], "notes": work_notes(systems)}
        scaling = {one.label: one.efficiency for one in scalings(systems)}
        print(json.dumps({"report": str(output), "table": str(spreadsheet), "scaling": scaling} | found))
        return 0
    print(table_text(table(systems)))
    for one in scalings(systems):
        print(f"Scaling of {one.label}:", ", ".join(f"{share:.0%} on {size}" for size, share in one.efficiency.items()))
    print(*work_notes(systems), f"Report: {output}", f"Table: {spreadsheet}", sep="\n")
    return 0
