"""What each command does. Each returns its exit code. Running a saved engine imports no reader or writer."""

import functools
import json
import logging
import os
import re
import sys
import textwrap
import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

import graphferry as gf
from graphferry import files, input_files, progress
from graphferry.engine_file import EngineFile
from graphferry.errors import InputError, printable
from graphferry.examples import check_example, describe
from graphferry.opening import is_engine_file, open_engine
from graphferry.signature import TensorSpec

logging.getLogger("onnx_ir").setLevel(logging.ERROR)  # What it warns of, the readers report as errors.

_EXIT_CODES = {"passed": 0, "failed": 3, "inconclusive": 4}


def run(args: Namespace) -> int:
    output, inputs = Path(args.output), _inputs(args)
    model, shapes, sources = args.model, _shapes(args), [args.model, *_input_paths(args)]
    files.check_target(output, sources)
    if not is_engine_file(model):
        progress.say(f"reading {model}")
        model, shapes = gf.load(model, inputs, shapes), {}
        sources += model.sources
        files.check_target(output, sources)
    with open_engine(model, args.backend, args.precision, None, shapes, args.device, args.threads) as engine:
        if inputs is None and engine.inputs:
            raise InputError(f"give --input, an .npz file with {', '.join(repr(spec.name) for spec in engine.inputs)}")
        outputs = engine.run(check_example(engine.inputs, inputs or {}, {}))
        placement = str(engine.placement)
    files.write_arrays(output, outputs, sources)
    lines = [f"placement  {line}" for line in placement.splitlines()]
    lines += [f"output     {name} {kind}" for name, kind in describe(outputs).items()] + [f"wrote      {output}"]
    report = {"output": str(output), "placement": placement, "outputs": describe(outputs)}
    _report(args, report, "\n".join(map(printable, lines)))
    return 0


def convert(args: Namespace) -> int:
    from graphferry.checking import check_file, check_plan
    from graphferry.writers import tensorrt

    output = Path(args.output)
    if is_engine_file(args.model):
        raise InputError(f"{args.model} is an engine, which can't be converted; give the model that it was built from")
    if output.suffix.lower() not in (".onnx", ".mnn", ".gfe", *tensorrt.SUFFIXES):
        raise InputError(f"cannot write {output}: the name must end in .onnx, .mnn, .plan or .gfe")
    is_plan = output.suffix.lower() in tensorrt.SUFFIXES
    if is_plan and args.device:
        raise InputError("a plan is built for the first GPU; choose another with CUDA_VISIBLE_DEVICES")
    if output.suffix.lower() != ".onnx" and args.opset is not None:
        raise InputError("--opset is for .onnx files")
    if not is_engine_file(output) and args.backend not in ("auto", "tensorrt" if is_plan else "onnxruntime"):
        raise InputError("--backend is for .gfe files; an .onnx, .mnn or .plan file is the same for every backend")
    files.check_target(output, [args.model])
    progress.say(f"reading {args.model}")
    model = gf.load(args.model, _inputs(args), _shapes(args))

    # The file takes its name only once it has been checked.
    with files.replacing(output, [*model.sources, *_input_paths(args)]) as draft:
        progress.say(f"writing {output}")
        if is_engine_file(output):
            with gf.compile(model, args.backend, args.precision, device=args.device, threads=args.threads) as engine:
                engine.save(draft)
        else:
            model.save(draft, args.opset, args.precision)
        check, skipped = (check_plan if is_plan else check_file)(args, model, draft)
        written = [str(output.with_name(file.name)) for file in sorted(draft.parent.iterdir())]
        if check is not None and check.status == "failed":
            _report(args, {"written": [], "check": check.to_dict(), "not_checked": None}, str(check))
            raise _Differs(f"{output} was not written, because its outputs differ from the source's")
    text = printable(f"not run    {skipped}") if check is None else str(check)
    report = {"written": written, "check": None if check is None else check.to_dict(), "not_checked": skipped}
    if is_plan:
        profile = {name: str(span) for name, span in model.profile().sizes.items()}
        report |= {"tensorrt": tensorrt.api.version(), "profile": profile}
        text += "".join("\n" + printable(f"profile    {name} {sizes}") for name, sizes in profile.items())
        text += f"\nbuilt by   {tensorrt.api.version()}; the plan itself was not run"
    _report(args, report, "\n".join([text, *(printable(f"wrote      {name}") for name in written)]))
    return 0


class _Differs(gf.Error):
    exit_code = _EXIT_CODES["failed"]


def verify(args: Namespace) -> int:
    page, expected = _page_path(args), None if args.expected is None else files.read_arrays(args.expected)
    progress.say(f"verifying {args.other or args.model}")
    options = {"expected": expected, "tolerance": args.tolerance, "save_node": args.save_node, **_options(args)}
    report = gf.verify(args.model, args.other, framework=not args.no_framework, layers=bool(page), **options)
    _report(args, report.to_dict(), str(report))
    if page:
        from graphferry.pages import verification_page

        _write_page(page, verification_page(Path(args.other or args.model).name, report))
    return _EXIT_CODES[report.status]


def bench(args: Namespace) -> int:
    page = _page_path(args)
    progress.say(f"timing {args.model}")
    report = gf.benchmark(args.model, runs=args.runs, profile=args.profile, **_options(args))
    _report(args, report.to_dict(), str(report))
    if page:
        from graphferry.pages import benchmark_page

        _write_page(page, benchmark_page(Path(args.model).name, report))
    return 0


def serve(args: Namespace) -> int:
    try:
        from graphferry.serving import app, server
    except ModuleNotFoundError as error:
        raise gf.BackendError(f"serve needs the serve extra: pip install '.[serve]' in a clone ({error})") from error

    name = args.name or re.sub(r"^\W|[^\w.-]", "_", Path(os.path.abspath(args.model)).stem)
    with server.listen(args.host, args.port) as listener:
        token, local = os.environ.get("GRAPHFERRY_TOKEN"), server.is_loopback(listener)
        settings = app.Settings(name, args.max_batch, args.max_queue, args.max_request_mb, token, local)
        if token is None and not local:
            warnings.warn(f"anyone who reaches {args.host} can use the model; set GRAPHFERRY_TOKEN", stacklevel=1)
        model, example, shapes, ranges = args.model, _inputs(args), _shapes(args), {}
        if not is_engine_file(model):
            progress.say(f"reading {model}")
            model, shapes = gf.load(model, example, shapes), {}
            example, ranges = model.example, model.shapes

        def announce(url: str) -> None:
            report = {"name": name, "url": url, "backend": engine.backend}
            _report(args, report, f"serving    {url}/v2/models/{name} on {engine.backend}")
            sys.stdout.flush()

        with open_engine(model, args.backend, args.precision, None, shapes, args.device, args.threads) as engine:
            server.run(app.create_app(engine, settings, example, ranges), listener, announce)
    return 0


def inspect(args: Namespace) -> int:
    progress.say(f"reading {args.model}")
    report = gf.inspect(args.model, _inputs(args), _shapes(args))
    _report(args, report.to_dict(), str(report))
    return 0


def ops(args: Namespace) -> int:
    from graphferry import opsets, plugins
    from graphferry.backends.cuda.ops.registry import OPS
    from graphferry.graph import custom
    from graphferry.readers import mnn, paddle, torch
    from graphferry.writers import tensorrt
    from graphferry.writers.mnn import CONVERTERS as MNN_WRITTEN

    plugins.load_installed()
    support = paddle.support()
    read = [name for name, reason in support.items() if reason is None]
    refused = {name: reason for name, reason in support.items() if reason is not None}
    translated = torch.translated_ops()
    lines = [
        f"Paddle ops that are read ({len(read)}):",
        _paragraph(read),
        f"Paddle ops that are refused ({len(refused)}):",
        *(f"  {name}: {reason}" for name, reason in refused.items()),
        f"PyTorch ops that are read ({len(translated)}), beside those that PyTorch decomposes into them:"
        if translated
        else "PyTorch ops that are read:",
        _paragraph(translated or ["They are listed once PyTorch is installed."]),
        f"MNN ops that are read ({len(mnn.CONVERTERS)}):",
        _paragraph(sorted(mnn.CONVERTERS)),
        f"Ops that are written to MNN ({len(MNN_WRITTEN)}), beside those that ONNX defines by others:",
        _paragraph(sorted(MNN_WRITTEN)),
        f"Ops that are checked or rewritten for TensorRT ({len(tensorrt.CONVERTERS)}); its parser takes the rest:",
        _paragraph(sorted(tensorrt.CONVERTERS)),
        f"Custom ops ({len(custom.OPS)}):",
        _paragraph(sorted(custom.OPS)),
        f"ONNX opsets {opsets.OLDEST_READ} to {opsets.NEWEST} are read.",
        f"Ops with cuda kernels ({len(OPS)}); the rest run on onnxruntime:",
        _paragraph(sorted(OPS)),
    ]
    report = {"paddle": read, "paddle_refused": refused, "onnx_opsets": [opsets.OLDEST_READ, opsets.NEWEST]}
    report |= {
        "torch": translated,
        "mnn": sorted(mnn.CONVERTERS),
        "mnn_written": sorted(MNN_WRITTEN),
        "tensorrt": sorted(tensorrt.CONVERTERS),
    }
    _report(args, report | {"custom": sorted(custom.OPS), "cuda": sorted(OPS)}, "\n".join(lines))
    return 0


def _paragraph(names: list[str]) -> str:
    return textwrap.fill(" ".join(names), 100, initial_indent="  ", subsequent_indent="  ")


def _options(args: Namespace) -> dict[str, Any]:
    options = {name: getattr(args, name) for name in ("backend", "precision", "device", "threads")}
    return options | {"example": _inputs(args), "shapes": _shapes(args)}


def _inputs(args: Namespace) -> Any:
    @functools.cache
    def specs() -> list[TensorSpec]:
        if is_engine_file(args.model):
            return EngineFile(args.model).inputs
        return gf.load(args.model, None, _shapes(args)).inputs

    return input_files.read(args.input, specs, input_files.ImageOptions(args.size, args.mean, args.std, args.bgr))


def _input_paths(args: Namespace) -> list[Path]:
    return [input_files.split(text)[1] for text in args.input]


def _page_path(args: Namespace) -> Path | None:
    """Its suffix keeps a page from replacing any of a model's files."""
    if args.html is None:
        return None
    if (path := Path(args.html)).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"cannot write {path}: the name must end in .html")
    files.check_target(path, [args.model, *_input_paths(args)])
    return path


def _write_page(path: Path, page: str) -> None:
    with files.replacing(path) as draft:
        draft.write_text(page, "utf-8")


def _shapes(args: Namespace) -> dict[str, str]:
    shapes: dict[str, str] = {}
    for text in args.shape:
        name, _, dims = text.rpartition("=")
        if not name or name in shapes:
            raise InputError(f"--shape takes NAME=DIMS, once for an input, as in x=1x3x224x224; got {text!r}")
        shapes[name] = dims
    return shapes


def _report(args: Namespace, data: dict[str, Any], text: str) -> None:
    print(json.dumps(data, indent=2) if args.json else text)
