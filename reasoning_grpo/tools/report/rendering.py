"""Render charts as SVG, and write a page as one self-contained file."""

import base64
import html
import io
import re
import textwrap
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from reasoning_grpo.files import write_whole
from reasoning_grpo.tools.findings import printable

SIGNATURE = b'<meta name="generator" content="reasoning-grpo">'
STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # a log's text stays text
    "font.size": 9,
    "axes.formatter.limits": (-3, 5),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
}
LINE_HEIGHT = 13  # in points
Plot = Callable[[Axes], None]


@dataclass(frozen=True)
class Chart:
    title: str
    svg: str
    subject: str  # the runs or the workload that it shows

    @property
    def file_name(self) -> str:
        return re.sub(r"[^a-z0-9]+", "-", self.title.lower()).strip("-") + ".svg"

    @property
    def link(self) -> str:
        return "data:image/svg+xml;base64," + base64.b64encode(self.standalone.encode(errors="replace")).decode()

    @property
    def standalone(self) -> str:
        """Return the chart under its title and subject, which on a page stand outside it."""
        width, height = (float(size) for size in re.findall(r'(?:width|height)="([\d.]+)pt"', self.svg)[:2])
        columns = int(width / 6)
        lines = [(line, "bold") for line in textwrap.wrap(printable(self.title), columns)]
        lines += [(line, "normal") for line in textwrap.wrap(printable(self.subject), columns, max_lines=6)]
        top = LINE_HEIGHT * len(lines) + 4
        heading = "".join(
            f'<text x="7" y="{LINE_HEIGHT * row}" font-weight="{weight}">{html.escape(line)}</text>'
            for row, (line, weight) in enumerate(lines, 1)
        )
        chart = re.sub(
            r'width="[\d.]+pt" height="[\d.]+pt"', f'y="{top}" width="{width}" height="{height}"', self.svg, count=1
        )
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}pt" height="{height + top}pt" '
            f'viewBox="0 0 {width} {height + top}"><rect width="100%" height="100%" fill="white"/>'
            f'<g font-family="sans-serif" font-size="9">{heading}</g>{chart}</svg>'
        )


def render_all(charts: Mapping[str, Plot], subject: str) -> list[Chart]:
    """Render the charts, which are keyed by title. A chart without data is left out."""
    rendered = []
    # Matplotlib warns of letters that its font lacks, but the browser renders the text.
    with matplotlib.rc_context(STYLE), warnings.catch_warnings(action="ignore", category=UserWarning):
        for title, plot in charts.items():
            figure = Figure(figsize=(4.5, 2.8))
            plot(axes := figure.add_subplot())
            if not axes.has_data():
                continue
            if labels := axes.get_legend_handles_labels()[1]:
                columns = max(1, 60 // (4 + max(map(len, labels))))
                axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=columns, handlelength=1, columnspacing=1)
            metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
            figure.savefig(text := io.StringIO(), format="svg", metadata=metadata, bbox_inches="tight")
            rendered.append(Chart(title, text.getvalue()[text.getvalue().index("<svg") :], subject))
    return rendered


def write_page(template: str, path: Path, **values: Any) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("reasoning_grpo.tools.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    page = environment.get_template(template).render(**values)
    write_whole(path, page.encode(errors="replace").decode())  # JSON can hold half a surrogate pair


def is_our_page(content: bytes) -> bool:
    return SIGNATURE in content
