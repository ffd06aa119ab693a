"""The `graphferry` command's arguments. The work is in `commands`, which `--help` doesn't load."""

import argparse
import gc
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from graphferry import __version__, startup
from graphferry.errors import Error, printable
from graphferry.opening import is_engine_file

_EXIT_CODES = "exit codes: 0 success, 1 error, 2 wrong usage, 3 the numbers differ, 4 the check was inconclusive"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="graphferry", description="Run and convert PaddlePaddle, PyTorch, MNN and ONNX models.", epilog=_EXIT_CODES
    )
    parser.add_argument("--version", action="version", version=f"graphferry {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, takes_model: bool = True, runs: bool = True) -> Any:
        sub = commands.add_parser(name, help=summary, description=summary, epilog=_EXIT_CODES, allow_abbrev=False)
        add = sub.add_argument
        add("--json", action="store_true", help="print the report as JSON")
        add("--plugin", action="append", default=[], metavar="MODULE", help="a module or .py file with custom ops")
        precisions = ["fp32", "tf32", "fp16"] + ["int8"] * (name == "convert")
        if takes_model:
            add(
                "model",
                metavar="MODEL",
                help="a Paddle model (file, folder or prefix), or a .pt, .pt2, .onnx, .mnn or .gfe file",
            )
            add("--input", action="append", default=[], metavar="[NAME=]FILE", help=".npz, .npy or image; repeatable")
            add("--shape", action="append", default=[], metavar="NAME=DIMS", help="as in x=1:8x3x224x224; repeatable")
            image = sub.add_argument_group("for an image, whose pixels are scaled to 0..1").add_argument
            image("--size", metavar="HxW", help="default: the model's size, or else the image's")
            image("--mean", metavar="R,G,B", help="subtracted from each channel (default: 0)")
            image("--std", metavar="R,G,B", help="then divides each channel (default: 1)")
            image("--bgr", action="store_true", help="blue first, also in --mean and --std")
        if takes_model and runs:
            add(
                "--backend",
                default="auto",
                help="cuda, tensorrt, onnxruntime, openvino, mnn or auto (default: the fastest)",
            )
            add("--precision", default="fp32", choices=precisions, help="default: fp32")
            add("--device", type=_whole(0), default=0, metavar="N", help="the GPU's number (default: 0)")
            add("--threads", type=_whole(1), metavar="N", help="CPU threads (default: one for each core)")
        return add

    add = command("run", "Run a model once.")
    add("--output", required=True, metavar="OUT.npz", help="where the outputs go, by name")

    add = command(
        "convert", "Write a model as ONNX, MNN, a TensorRT plan or an engine, and check the result by running it."
    )
    add("output", metavar="OUT", help="an .onnx, .mnn, .plan or .gfe file")
    add("--opset", type=int, help="the ONNX opset, from 11 up (default: 21)")
    add("--tolerance", type=float, help="the largest error allowed (default: by precision)")
    add("--no-check", action="store_true", help="don't run the written file")

    add = command("verify", "Compare a backend, or a converted file, with the source, and find what differs.")
    add("other", nargs="?", metavar="CONVERTED", help="a file made from MODEL, to check in its place")
    add("--expected", metavar="OUT.npz", help="the source framework's outputs for --input")
    add("--tolerance", type=float, help="the largest error allowed (default: by precision)")
    add("--no-framework", action="store_true", help="don't run the source in Paddle or MNN")
    add("--save-node", metavar="FOLDER", help="on a mismatch, write the first wrong node and its inputs there")
    add("--html", metavar="OUT.html", help="also write a page with the error of each layer")

    add = command("bench", "Time a model on each installed backend.")
    add("--html", metavar="OUT.html", help="also write a page with charts")
    add("--runs", type=_whole(1), metavar="N", help="timed runs (default: as many as fit in a second)")
    add("--profile", action="store_true", help="also time each kernel (cuda)")

    add = command("serve", "Serve a model over HTTP. If GRAPHFERRY_TOKEN is set, requests need it as a bearer token.")
    add("--name", help="the model's name in URLs (default: the file's, without its suffix)")
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    add("--port", type=_whole(0), default=8000, help="0 takes a free one (default: 8000)")
    add("--max-batch", type=_whole(1), default=1, metavar="ROWS", help="join waiting requests (default: 1, never)")
    add("--max-queue", type=_whole(1), default=128, metavar="N", help="requests past these get 503 (default: 128)")
    add("--max-request-mb", type=_whole(1), default=64, metavar="MIB", help="larger requests get 413 (default: 64)")

    command("inspect", "Show a model's inputs, ops, weights and FLOPs, and what each backend declines.", runs=False)
    command("ops", "List the ops that are read, and those that have GPU kernels.", takes_model=False)
    return parser


def _whole(least: int) -> Any:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"must be a whole number from {least} up, not {text!r}")
        return int(text)

    return parse


def _say(kind: str, message: str) -> None:
    print(f"graphferry: {kind}:", "\n".join(map(printable, message.split("\n"))), file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    gc.set_threshold(100_000)  # Imports and graphs are many lasting objects, which collections only walk again.
    try:
        if not is_engine_file(getattr(arguments, "model", None)):
            startup.import_onnx_ir()
        from graphferry import commands, plugins, progress

        progress.shown = sys.stderr.isatty()
        for name in arguments.plugin:
            plugins.load(name)
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say("warning", str(message))
            code = getattr(commands, arguments.command)(arguments)
        sys.stdout.flush()
        return code
    except (Error, MemoryError) as error:
        _say("error", str(error) if isinstance(error, Error) else f"out of memory. {error}")
        return getattr(error, "exit_code", 1)
    except BrokenPipeError:  # As under `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 130
