"""Times graphferry's cuda backend against the faster of PyTorch eager and torch.compile, and checks its outputs.

Cases go in waves. A wave's exports and builds run side by side; then each side is measured with the machine to itself.
PP-OCR is read from the folder GRAPHFERRY_TEST_DATA names.
"""

import argparse
import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import report
from benchmarks.models import GROUPS, MODELS
from benchmarks.workers import Case, Settings, Worker

EVERYTHING = ["suite:1,32:fp16", "suite:1:fp32,tf32", "untuned,odd:1,8:fp16"]
SIDES = ["peer", "ours"]
MODES = {"eager": "eager", "compile": "default", "max-autotune": "max-autotune-no-cudagraphs"}


def parse_cases(text: str) -> list[Case]:
    parts = text.split(":")
    names, batches, precisions = (part.split(",") for part in parts + ["", "1", "fp16"][len(parts) :])
    models = [model for name in names for model in GROUPS.get(name, [name])]
    if unknown := (set(models) - set(MODELS)) | (set(precisions) - {"fp32", "tf32", "fp16"}):
        raise argparse.ArgumentTypeError(f"unknown model or precision: {', '.join(sorted(unknown))}")
    return [Case(model, int(batch), precision) for precision in precisions for batch in batches for model in models]


def parse_arguments() -> argparse.Namespace:
    groups = "; ".join(f"{group}: {', '.join(models)}" for group, models in GROUPS.items())
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__, epilog=f"Groups. {groups}")
    add = parser.add_argument
    add("cases", nargs="*", type=parse_cases, default=list(map(parse_cases, EVERYTHING)),
        metavar="MODELS[:BATCHES[:PRECISIONS]]",
        help=f"comma-separated lists, batch 1 and fp16 unless given (default: {' '.join(EVERYTHING)})")  # fmt: skip
    add("--sides", nargs="+", choices=SIDES, default=SIDES)
    add("--peers", nargs="+", choices=MODES, default=["eager", "compile"], help="the fastest of these counts")
    add("--workers", type=int, default=8, help="cases in a wave; each wants two cores and 8 GB")
    add("--deadline", type=float, default=86400, help="seconds for the whole run")
    add("--limit", type=float, default=240, help="seconds for a wave to prepare, and for one measurement")
    add("--work", type=Path, default=Path("build/benchmarks"), help="keeps exports and both sides' caches")
    add("--out", type=Path, default=Path("build/benchmarks"), help="gets results.jsonl, appended to, and profiles")
    add("--profile", action="store_true", help="write each engine's time per kernel")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu is a dry run of the harness")
    return parser.parse_args()


def measure(cases: list[Case], settings: Settings, options: argparse.Namespace) -> Iterator[report.Row]:
    end = time.time() + options.deadline
    workers: dict[tuple[int, str], Worker] = {}
    sides = [side for side in SIDES if side in options.sides]
    try:
        for first in range(0, len(cases), options.workers):
            wave, began = cases[first : first + options.workers], time.time()
            results = {(slot, side): {"fault": "out of time"} for slot in range(len(wave)) for side in sides}
            if began < end:
                for slot, side in results:
                    if (slot, side) not in workers:
                        workers[slot, side] = Worker(side, settings)
                    workers[slot, side].prepare(wave[slot])
                # One slow build must leave time to measure the rest of its wave.
                ready_by = began + min(options.limit, (end - began) - 2 * len(wave))
                for key in results:
                    results[key] = workers[key].wait(ready_by)
                    if results[key]:
                        workers.pop(key).stop()
                print(f"Prepared {', '.join(map(str, wave))} in {time.time() - began:.0f} s", file=sys.stderr)
            for slot, case in enumerate(wave):
                row = vars(case) | {"group": next(name for name, group in GROUPS.items() if case.model in group)}
                for side in sides:
                    done_by = min(end, time.time() + options.limit)
                    row[side] = results[slot, side] or workers[slot, side].measure(done_by)
                    if (slot, side) in workers and "fault" in row[side]:
                        workers.pop((slot, side)).stop()
                yield row
    finally:
        for worker in workers.values():
            worker.stop()


def main() -> int:
    options = parse_arguments()
    work, out = options.work.resolve(), options.out.resolve()
    for folder in (work, out):
        folder.mkdir(parents=True, exist_ok=True)
    os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    os.environ.update(TORCHINDUCTOR_FREEZING="1", TORCHINDUCTOR_CACHE_DIR=str(work / "inductor"))
    os.environ.update(GRAPHFERRY_CACHE=str(work / "cache"))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "3")
    os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")  # Workers are killed, not wound down.
    settings = Settings(
        options.device,
        work,
        peers=tuple(MODES[peer] for peer in options.peers),
        profiles=out if options.profile else None,
    )
    rows = []
    for row in measure(list(dict.fromkeys(case for cases in options.cases for case in cases)), settings, options):
        rows.append(row)
        print(report.line(row), *report.faults(row), sep="\n", flush=True)
        with (out / "results.jsonl").open("a") as results:
            print(json.dumps(row), file=results)
    print("\n" + report.tables(rows))
    return int(any(map(report.faults, rows)))


if __name__ == "__main__":
    sys.exit(main())
