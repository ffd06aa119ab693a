"""Compares a call through torch.compile with `engine.run` plus Dynamo's own cost for a call.

python -m benchmarks.torch_backend [--models resnet50 bert] [--batch 1] [--precision fp16]
"""

import argparse
import statistics
import sys
from typing import Any

ALLOWED = 1.1


def measure(name: str, batch: int, precision: str, device: str) -> dict[str, float]:
    """Median microseconds for each kind of call, and the compiled module's error against eager PyTorch."""
    import torch

    import graphferry as gf
    from benchmarks.models import MODELS, fixed_shapes
    from benchmarks.sides import time_calls
    from graphferry import dynamo
    from graphferry.accuracy import TOLERANCES, compare

    def idle(graph: Any, _: Any) -> Any:
        """A backend that does no work, so that only Dynamo's guards and argument passing are left."""
        results = [want] * len(graph.graph.output_node().args[0])
        return lambda *_: results

    torch.backends.cudnn.allow_tf32 = False
    module, arrays = MODELS[name].module(batch).to(device), MODELS[name].inputs(batch)
    inputs = {key: torch.from_numpy(x).to(device) for key, x in arrays.items()}
    arguments, options = tuple(inputs.values()), {"precision": precision}
    options["backend"] = "cuda" if device == "cuda" else "onnxruntime"
    with torch.no_grad(), gf.compile(module, example=arrays, shapes=fixed_shapes(arrays), **options) as engine:
        want = module(*arguments)
        calls = {
            "engine": lambda: engine.run(inputs),
            "dynamo": lambda: nothing(*arguments),
            "compiled": lambda: compiled(*arguments),
        }
        times: dict[str, list[float]] = {kind: [] for kind in calls}
        torch._dynamo.reset()
        nothing = torch.compile(module, backend=idle, fullgraph=True)
        compiled = torch.compile(module, backend=dynamo.backend, options=options, fullgraph=True)
        check = compare(calls["compiled"]().cpu().numpy(), want.cpu().numpy(), TOLERANCES[precision])
        if not check:
            raise SystemExit(f"{name}: {check.reason}")
        for _ in range(3):
            for kind, call in calls.items():
                call()
                times[kind].append(time_calls(call, device)["host_us" if kind == "dynamo" else "us"])
    return {kind: statistics.median(each) for kind, each in times.items()} | {"error": check.error}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["resnet50", "bert"])
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--precision", default="fp16")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu is a dry run")
    args = parser.parse_args()
    print(
        "| Model | engine.run, us | Dynamo's call, us | torch.compile, us | Ratio to the sum | Error |\n"
        + "|---" * 6
        + "|"
    )
    ratios = []
    for name in args.models:
        row = measure(name, args.batch, args.precision, args.device)
        ratios.append(row["compiled"] / (row["engine"] + row["dynamo"]))
        times = " | ".join(f"{row[kind]:.0f}" for kind in ("engine", "dynamo", "compiled"))
        print(f"| {name} | {times} | {ratios[-1]:.2f} | {row['error']:.1e} |", flush=True)
    return int(max(ratios) > ALLOWED)


if __name__ == "__main__":
    sys.exit(main())
