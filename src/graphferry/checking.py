"""How `convert` checks what it has written."""

import dataclasses
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

import graphferry as gf
from graphferry import progress, runs
from graphferry.accuracy import INT8_TOLERANCE
from graphferry.examples import NoExample
from graphferry.opening import is_engine_file
from graphferry.writers import onnx as onnx_writer
from graphferry.writers import tensorrt


def check_file(args: Namespace, model: "gf.Model", draft: Path) -> tuple[Any, str | None]:
    """The verification of a written file, or why there is none."""
    if args.no_check:
        return None, "--no-check was given"
    progress.say("checking it")
    runs.make_room(model)
    precision = "fp32" if is_engine_file(draft) else args.precision  # An engine knows its own.
    options = {"precision": precision, "tolerance": args.tolerance, "device": args.device, "threads": args.threads}
    if precision == "int8":
        options |= {"precision": "fp32", "tolerance": INT8_TOLERANCE if args.tolerance is None else args.tolerance}
    try:
        check = gf.verify(model, draft, framework=False, **options)
    except NoExample as error:
        return None, f"the file loads, but {error}"
    except (gf.BackendError, gf.UnsupportedError) as error:
        raise gf.BackendError(f"{args.output} was not written (--no-check writes it anyway): {error}") from error
    return dataclasses.replace(check, subject=check.subject.replace(str(draft), args.output)), None


def check_plan(args: Namespace, model: "gf.Model", draft: Path) -> tuple[Any, str | None]:
    """Building may need no GPU, so what is run is the graph that TensorRT was given."""
    graph, _ = tensorrt.lower(model.graph_in(args.precision), model.profile())
    for y, spec in zip(graph.graph.outputs, model.outputs, strict=True):
        if y.name != spec.name:
            return None, f"its output {spec.name!r} is an input or another output too, and is named {y.name!r}"
    with tempfile.TemporaryDirectory(prefix="graphferry-") as folder:
        onnx_writer.write(onnx_writer.standardize(graph), given := Path(folder, "given.onnx"))
        check, skipped = check_file(args, model, given)
    subject = "the graph that TensorRT was given, in ONNX Runtime"
    return None if check is None else dataclasses.replace(check, subject=subject), skipped
