"""Tables of results. `python -m benchmarks.report ROWS.jsonl ...` prints them from the rows of earlier runs."""

import json
import statistics
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

Row = dict[str, Any]
HEADINGS = [
    *("Model", "Batch", "Precision", "Ours (us)", "Peer (us)", "Peer", "Ratio", "Error"),
    *("Host (us)", "Ours (MiB)", "Peer (MiB)", "Less cuBLAS's workspace"),
]
PEERS = {"eager": "eager", "default": "torch.compile", "max-autotune-no-cudagraphs": "max-autotune"}


def ratio(row: Row) -> float | None:
    """How many times faster than the peer, if both sides were measured without a fault."""
    sides = [row.get("peer", {}), row.get("ours", {})]
    return sides[0]["us"] / sides[1]["us"] if all("us" in side and "fault" not in side for side in sides) else None


def faults(row: Row) -> list[str]:
    case = f"{row['model']}, batch {row['batch']}, {row['precision']}"
    return [f"- {case}, {side}: {row[side]['fault']}" for side in ("ours", "peer") if "fault" in row.get(side, {})]


def _number(value: float | None, style: str, unit: int = 1) -> str:
    return "" if value is None else format(value / unit, style)


def _line(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def line(row: Row) -> str:
    ours, peer = row.get("ours", {}), row.get("peer", {})
    return _line(
        [
            *(str(row[key]) for key in ("model", "batch", "precision")),
            *(_number(side.get("us"), ".0f") for side in (ours, peer)),
            PEERS.get(peer.get("peer"), ""),
            "fault" if faults(row) else _number(ratio(row), ".2f"),
            _number(ours.get("error"), ".1e"),
            _number(ours.get("host_us"), ".1f"),
            *(_number(side.get("memory"), ".1f", 2**20) for side in (ours, peer)),
            _number(peer.get("tensors"), ".1f", 2**20),
        ]
    )


def tables(rows: list[Row]) -> str:
    lines = [_line(HEADINGS), _line(["---"] * len(HEADINGS)), *map(line, rows), ""]
    sets = defaultdict(list)
    for row in rows:
        sets[row["group"], str(row["batch"]), row["precision"]].append(ratio(row))
    lines += [_line(["Group", "Batch", "Precision", "Compared", "Geometric mean", "Lowest"]), _line(["---"] * 6)]
    for key, ratios in sets.items():
        known = [value for value in ratios if value is not None]
        means = [f"{statistics.geometric_mean(known):.2f}", f"{min(known):.2f}"] if known else ["", ""]
        lines.append(_line([*key, f"{len(known)} of {len(ratios)}", *means]))
    devices = {row[side].get("device") for row in rows for side in ("ours", "peer") if side in row} - {None}
    lines += ["", f"Device: {', '.join(sorted(devices))}", *(fault for row in rows for fault in faults(row))]
    return "\n".join(lines)


if __name__ == "__main__":
    saved = [json.loads(text) for path in sys.argv[1:] for text in Path(path).read_text().splitlines()]
    print(tables(list({(row["model"], row["batch"], row["precision"]): row for row in saved}.values())))
