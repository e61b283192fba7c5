"""Render results as SVG: one row per case, and one marker per engine on a logarithmic time axis."""

import math
from html import escape

from .runner import CaseResult
from .tables import format_time

# The Okabe-Ito palette, which is distinguishable with colour blindness. Other engines are not plotted.
COLOURS = {
    "ours": "#d55e00",
    "off": "#000000",
    "ballista": "#000000",
    "settings": "#999999",
    "by hand": "#56b4e9",
    "never split": "#999999",
    "duckdb": "#e69f00",
    "polars": "#0072b2",
    "spark": "#009e73",
}
PLOT_LEFT, PLOT_WIDTH, PLOT_TOP, ROW_HEIGHT = 210, 560, 60, 20


def render_charts(workload: str, results: list[CaseResult]) -> dict[str, str]:
    """Return the SVG charts of `workload`, keyed by file stem. A sweep has one chart per query."""
    rows_by_chart: dict[str, dict[str, CaseResult]] = {}
    for result in results:
        name = f"{workload}-{result.query}" if result.point else workload
        rows_by_chart.setdefault(name, {})[result.point or result.query] = result
    return {name: render_chart(name, rows) for name, rows in rows_by_chart.items()}


def render_text(x: float, y: float, content: str, anchor: str = "start") -> str:
    """Return an SVG text element at (`x`, `y`), with `content` escaped."""
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(content)}</text>'


def render_marker(x: float, y: float, engine: str, title: str, filled: bool = True) -> str:
    """Return an SVG circle at (`x`, `y`) in the colour of `engine`, with `title` as its tooltip."""
    style = f'stroke="{COLOURS[engine]}" fill="{COLOURS[engine] if filled else "white"}"'
    return f'<circle cx="{x:.0f}" cy="{y:.0f}" r="4.5" {style}><title>{escape(title)}</title></circle>'


def render_chart(title: str, rows: dict[str, CaseResult]) -> str:
    """Return an SVG document with each engine's median time and range, for `rows` keyed by label."""
    markers = [
        (row_index, name, runs)
        for row_index, result in enumerate(rows.values())
        for name, runs in reversed(result.engines.items())
        if name in COLOURS and runs.median < math.inf
    ]
    exponents = [math.log10(runs.median) for _, _, runs in markers] or [0]
    min_exponent, max_exponent = math.floor(min(exponents)), math.floor(max(exponents)) + 1
    plot_bottom = PLOT_TOP + ROW_HEIGHT * len(rows)

    def scale_x(seconds: float) -> float:
        """Return the x coordinate of `seconds` on the logarithmic axis."""
        return PLOT_LEFT + PLOT_WIDTH * (math.log10(seconds) - min_exponent) / (max_exponent - min_exponent)

    elements = [
        render_text(10, 18, f"{title}: median seconds, with the range of the runs; a hollow dot was stopped")
    ]
    for legend_index, name in enumerate(
        name for name in COLOURS if any(name == engine for _, engine, _ in markers)
    ):
        elements += [
            render_marker(PLOT_LEFT + 85 * legend_index, 36, name, name),
            render_text(PLOT_LEFT + 85 * legend_index + 8, 40, name),
        ]
    for tick in (10.0**exponent for exponent in range(min_exponent, max_exponent + 1)):
        elements.append(f'<path d="M{scale_x(tick):.0f} {PLOT_TOP - 10}V{plot_bottom - 10}" stroke="#ccc"/>')
        elements.append(render_text(scale_x(tick), plot_bottom + 6, f"{tick:g}", "middle"))
    for row_index, name in enumerate(rows):
        elements.append(
            f'<path d="M{PLOT_LEFT} {PLOT_TOP + ROW_HEIGHT * row_index}h{PLOT_WIDTH}" stroke="#eee"/>'
        )
        elements.append(render_text(PLOT_LEFT - 10, PLOT_TOP + ROW_HEIGHT * row_index + 4, name, "end"))
    for row_index, name, runs in markers:
        y, seconds = PLOT_TOP + ROW_HEIGHT * row_index, runs.seconds or [runs.median]
        min_x, max_x = scale_x(min(seconds)), scale_x(max(seconds))
        elements.append(f'<path d="M{min_x:.0f} {y}H{max_x:.0f}" stroke="{COLOURS[name]}"/>')
        elements.append(
            render_marker(scale_x(runs.median), y, name, f"{name}: {format_time(runs)}", bool(runs.seconds))
        )
    size_attributes = f'width="{PLOT_LEFT + PLOT_WIDTH + 30}" height="{plot_bottom + 20}"'
    opening_tag = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size_attributes} font-family="sans-serif" font-size="12">'
    )
    return "\n".join([opening_tag, f'<rect {size_attributes} fill="white"/>', *elements, "</svg>\n"])
