"""Reports as HTML pages that hold all they need: no script, and nothing to fetch."""

import math
from collections.abc import Iterable, Sequence
from html import escape

from graphferry.benchmarking import Benchmark
from graphferry.divergence import Layer
from graphferry.errors import printable
from graphferry.verification import Verification

_STYLE = """
:root { color-scheme: light dark; --ink: light-dark(#2563eb, #7aa7ff); --bad: light-dark(#c62828, #ff8a80); }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem; }
h1, pre, td { overflow-wrap: anywhere; } h1 { font-size: 1.4rem; } h2 { font-size: 1.1rem; margin-top: 2rem; }
pre { white-space: pre-wrap; background: #8881; padding: .8rem; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { text-align: left; padding: .3rem .6rem; border-bottom: 1px solid #8884; }
td:has(.bar) { width: 30%; } .bar { height: .8rem; min-width: 1px; background: var(--ink); }
svg { width: 100%; font-size: 12px; fill: currentColor; } line { stroke: #8884; }
circle { fill: var(--ink); } circle.failed { fill: var(--bad); } tr.failed { color: var(--bad); }
line.limit { stroke: var(--bad); stroke-dasharray: 5; }
"""
_LEAST_EXPONENT, _MOST_EXPONENT = -9, 1


def _text(value: object) -> str:
    return escape("\n".join(map(printable, str(value).split("\n"))))


def _page(title: str, *parts: str) -> str:
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f"<title>{_text(title)}</title><style>{_STYLE}</style><h1>{_text(title)}</h1>{''.join(parts)}</html>\n"
    )


def _table(title: str, heads: Sequence[str], rows: Iterable[str]) -> str:
    return f"<h2>{title}</h2><table><tr>{''.join(f'<th>{head}' for head in heads)}{''.join(rows)}</table>"


def _row(*cells: object, share: float | None = None, kind: str = "") -> str:
    bar = "" if share is None else f'<td><div class="bar" style="width: {share:.1%}"></div>'
    return f'<tr class="{kind}">{"".join(f"<td>{_text(cell)}" for cell in cells)}{bar}'


def benchmark_page(name: str, report: Benchmark) -> str:
    slowest = max(each.median_ms for each in (report, *report.others))
    rows = (_row(*each.cells(), share=each.median_ms / slowest) for each in (report, *report.others))
    parts = [_table("Backends", [*Benchmark.COLUMNS, "p50"], rows)]
    if kernels := sorted(report.kernels or (), key=lambda kernel: -kernel.microseconds):
        longest = kernels[0].microseconds or 1
        rows = (
            _row(k.label, ", ".join(k.nodes), f"{k.microseconds:.1f}", share=k.microseconds / longest) for k in kernels
        )
        parts.append(_table("Kernels", ["kernel", "nodes", "us", ""], rows))
    return _page(f"Speed of {name}", *parts, f"<h2>Report</h2><pre>{_text(report)}</pre>")


def verification_page(name: str, report: Verification) -> str:
    parts = [f"<pre>{_text(report)}</pre>"]
    if report.layers:
        parts += ["<h2>Error by layer</h2>", _error_chart(report.layers, report.tolerance)]
        rows = (_row(x.node, x.op, x.status, x.reason or f"{x.error:.2e}", kind=x.status) for x in report.layers)
        parts.append(_table("Layers", ["node", "op", "result", "error"], rows))
    return _page(f"Check of {name}: {report.status}", *parts)


def _error_chart(layers: Sequence[Layer], tolerance: float) -> str:
    def height(error: float | None) -> float:
        exponent = _MOST_EXPONENT if error is None else math.log10(max(error, 10.0**_LEAST_EXPONENT))
        return 15 + 24 * (_MOST_EXPONENT - min(exponent, _MOST_EXPONENT))

    def level(error: float, label: str, x: int, kind: str = "") -> str:
        y = height(error)
        return f'<line class="{kind}" x1="50" x2="830" y1="{y}" y2="{y}"/><text x="{x}" y="{y + 4}">{label}</text>'

    marks = [level(10.0**n, f"1e{n}", 14) for n in range(_LEAST_EXPONENT + 1, _MOST_EXPONENT + 1)]
    marks += [level(0, "&le; 1e-9", 4), level(tolerance, "tolerance", 836, "limit")]
    for number, layer in enumerate(layers):
        x, hint = 50 + 780 * (number + 0.5) / len(layers), _text(f"{layer.node} ({layer.op})")
        marks.append(
            f'<circle class="{layer.status}" cx="{x:.1f}" cy="{height(layer.error):.1f}" r="3">'
            f"<title>{hint}</title></circle>"
        )
    marks.append('<text x="440" y="282" text-anchor="middle">nodes, in the order they run</text>')
    return f'<svg viewBox="0 0 900 290" role="img" aria-label="Error by layer">{"".join(marks)}</svg>'
