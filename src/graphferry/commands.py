"""What each command does. Each returns its exit code."""

import dataclasses
import json
import logging
import sys
import textwrap
from argparse import Namespace
from pathlib import Path
from typing import Any

import graphferry as gf
from graphferry import files
from graphferry.accuracy import INT8_TOLERANCE
from graphferry.errors import InputError, printable
from graphferry.examples import Arrays, NoExample, describe
from graphferry.opening import is_engine_file, open_engine

logging.getLogger("onnx_ir").setLevel(logging.ERROR)  # What it warns of, the readers report as errors.

_EXIT_CODES = {"passed": 0, "failed": 3, "inconclusive": 4}


def run(args: Namespace) -> int:
    output, inputs = Path(args.output), _inputs(args)
    model, shapes, sources = args.model, _shapes(args), [args.model, *filter(None, [args.input])]
    files.check_target(output, sources)
    if not is_engine_file(model):
        _progress(f"reading {model}")
        model, shapes = gf.load(model, inputs, shapes), {}
        sources += model.sources
        files.check_target(output, sources)
    with open_engine(model, args.backend, args.precision, None, shapes, args.device, args.threads) as engine:
        if inputs is None and engine.inputs:
            raise InputError(f"give --input, an .npz file with {', '.join(repr(spec.name) for spec in engine.inputs)}")
        outputs = engine.run(inputs or {})
        placement = str(engine.placement)
    files.write_arrays(output, outputs, sources)
    lines = [f"placement  {line}" for line in placement.splitlines()]
    lines += [f"output     {name} {kind}" for name, kind in describe(outputs).items()] + [f"wrote      {output}"]
    report = {"output": str(output), "placement": placement, "outputs": describe(outputs)}
    _report(args, report, "\n".join(map(printable, lines)))
    return 0


def convert(args: Namespace) -> int:
    output = Path(args.output)
    if is_engine_file(args.model):
        raise InputError(f"{args.model} is an engine, which can't be converted; give the model that it was built from")
    if output.suffix.lower() not in (".onnx", ".mnn", ".gfe"):
        raise InputError(f"cannot write {output}: the name must end in .onnx, .mnn or .gfe")
    if output.suffix.lower() != ".onnx" and args.opset is not None:
        raise InputError("--opset is for .onnx files")
    if not is_engine_file(output) and args.backend not in ("auto", "onnxruntime"):
        raise InputError("--backend is for .gfe files; an .onnx or .mnn file is the same for every backend")
    files.check_target(output, [args.model])
    _progress(f"reading {args.model}")
    model = gf.load(args.model, _inputs(args), _shapes(args))

    # The file takes its name only once it has been checked.
    with files.replacing(output, [*model.sources, *filter(None, [args.input])]) as draft:
        _progress(f"writing {output}")
        if is_engine_file(output):
            with gf.compile(model, args.backend, args.precision, device=args.device, threads=args.threads) as engine:
                engine.save(draft)
        else:
            model.save(draft, args.opset, args.precision)
        check, skipped = _check(args, model, draft)
        written = [str(output.with_name(file.name)) for file in sorted(draft.parent.iterdir())]
        if check is not None and check.status == "failed":
            _report(args, {"written": [], "check": check.to_dict(), "not_checked": None}, str(check))
            raise _Differs(f"{output} was not written, because its outputs differ from the source's")
    text = printable(f"not run    {skipped}") if check is None else str(check)
    report = {"written": written, "check": None if check is None else check.to_dict(), "not_checked": skipped}
    _report(args, report, "\n".join([text, *(printable(f"wrote      {name}") for name in written)]))
    return 0


class _Differs(gf.Error):
    exit_code = _EXIT_CODES["failed"]


def _check(args: Namespace, model: "gf.Model", draft: Path) -> tuple[Any, str | None]:
    """The verification of a written file, or why there is none."""
    if args.no_check:
        return None, "--no-check was given"
    _progress("checking it")
    precision = "fp32" if is_engine_file(draft) else args.precision  # An engine knows its own.
    options = {"precision": precision, "tolerance": args.tolerance, "device": args.device, "threads": args.threads}
    if precision == "int8":
        options |= {"precision": "fp32", "tolerance": INT8_TOLERANCE if args.tolerance is None else args.tolerance}
    try:
        check = gf.verify(model, draft, **options)
    except NoExample as error:
        return None, f"the file loads, but {error}"
    except (gf.BackendError, gf.UnsupportedError) as error:
        raise gf.BackendError(f"{args.output} was not written (--no-check writes it anyway): {error}") from error
    return dataclasses.replace(check, subject=check.subject.replace(str(draft), args.output)), None


def verify(args: Namespace) -> int:
    expected = None if args.expected is None else files.read_arrays(args.expected)
    _progress(f"verifying {args.other or args.model}")
    report = gf.verify(args.model, args.other, expected=expected, tolerance=args.tolerance, **_options(args))
    _report(args, report.to_dict(), str(report))
    return _EXIT_CODES[report.status]


def bench(args: Namespace) -> int:
    _progress(f"timing {args.model}")
    report = gf.benchmark(args.model, runs=args.runs, profile=args.profile, **_options(args))
    _report(args, report.to_dict(), str(report))
    return 0


def ops(args: Namespace) -> int:
    from graphferry import opsets
    from graphferry.backends.cuda.ops.registry import OPS
    from graphferry.readers import mnn, paddle
    from graphferry.writers.mnn import CONVERTERS as MNN_WRITTEN

    support = paddle.support()
    read = [name for name, reason in support.items() if reason is None]
    refused = {name: reason for name, reason in support.items() if reason is not None}
    lines = [
        f"Paddle ops that are read ({len(read)}):",
        _paragraph(read),
        f"Paddle ops that are refused ({len(refused)}):",
        *(f"  {name}: {reason}" for name, reason in refused.items()),
        f"MNN ops that are read ({len(mnn.CONVERTERS)}):",
        _paragraph(sorted(mnn.CONVERTERS)),
        f"Ops that are written to MNN ({len(MNN_WRITTEN)}), beside those that ONNX defines by others:",
        _paragraph(sorted(MNN_WRITTEN)),
        f"ONNX opsets {opsets.OLDEST_READ} to {opsets.NEWEST} are read.",
        f"Ops with cuda kernels ({len(OPS)}); the rest run on onnxruntime:",
        _paragraph(sorted(OPS)),
    ]
    report = {"paddle": read, "paddle_refused": refused, "onnx_opsets": [opsets.OLDEST_READ, opsets.NEWEST]}
    report |= {"mnn": sorted(mnn.CONVERTERS), "mnn_written": sorted(MNN_WRITTEN)}
    _report(args, report | {"cuda": sorted(OPS)}, "\n".join(lines))
    return 0


def _paragraph(names: list[str]) -> str:
    return textwrap.fill(" ".join(names), 100, initial_indent="  ", subsequent_indent="  ")


def _options(args: Namespace) -> dict[str, Any]:
    options = {name: getattr(args, name) for name in ("backend", "precision", "device", "threads")}
    return options | {"example": _inputs(args), "shapes": _shapes(args)}


def _inputs(args: Namespace) -> Arrays | None:
    return None if args.input is None else files.read_arrays(args.input)


def _shapes(args: Namespace) -> dict[str, str]:
    shapes: dict[str, str] = {}
    for text in args.shape:
        name, _, dims = text.rpartition("=")
        if not name or name in shapes:
            raise InputError(f"--shape takes NAME=DIMS, once for an input, as in x=1x3x224x224; got {text!r}")
        shapes[name] = dims
    return shapes


def _progress(text: str) -> None:
    if sys.stderr.isatty():
        print(printable(text), file=sys.stderr)


def _report(args: Namespace, data: dict[str, Any], text: str) -> None:
    print(json.dumps(data, indent=2) if args.json else text)
