"""Saves the cases on stdin with the Paddle that runs this, and records what it returns for the saved files."""

import json
import os
import sys
import traceback
import warnings
from contextlib import suppress
from pathlib import Path

warnings.simplefilter("ignore")
with suppress(ImportError):
    import cv2  # noqa: F401  Loaded after Paddle 2, what paddleseg imports crashes in Paddle's copy of zlib.

import numpy as np  # noqa: E402
import paddle  # noqa: E402

from . import networks, programs  # noqa: E402
from .case import Case, Input  # noqa: E402

NAMES = "xyzuv"
# Paddle 2 refuses to save some list code for fear that it differs from eager mode, which is beside the point here.
paddle.base.framework.check_if_to_static_diff_with_dygraph = lambda *_: None


def raw(kind, outputs="Out", **arguments):
    """Appends a legacy op that has no Python function. Tensors fill slots, and other arguments are attributes."""
    helper = paddle.base.layer_helper.LayerHelper(kind)
    slots = {
        k: v
        for k, v in arguments.items()
        if isinstance(v[0] if isinstance(v, list) and v else v, paddle.static.Variable)
    }
    results = {}
    for name, _, own in (output.partition(":") for output in outputs.split()):
        results[name.lstrip("_")] = helper.create_variable_for_type_inference(own or "float32")
    helper.append_op(
        type=kind, inputs=slots, outputs=results, attrs={k: v for k, v in arguments.items() if k not in slots}
    )
    wanted = [results[name.partition(":")[0]] for name in outputs.split() if not name.startswith("_")]
    return wanted[0] if len(wanted) == 1 else wanted


def weight(*shape, low=-1.0, high=1.0, dtype="float32"):
    values = np.random.uniform(low, high, shape).astype(dtype)
    return paddle.create_parameter(list(shape), dtype, default_initializer=paddle.nn.initializer.Assign(values))


SCOPE = {
    **{"P": paddle, "F": paddle.nn.functional, "nn": paddle.nn, "C": paddle._C_ops, "V": paddle.vision.ops},
    **{"np": np, "inf": np.inf, "raw": raw, "weight": weight, "put": paddle.static.setitem},
    **{"programs": programs, "networks": networks},
}


def declared(case):
    for name, x in zip(NAMES, case.inputs, strict=False):
        first = list(np.shape(x.values[0])) if x.values else x.shape(0)
        yield name, first if case.static else [-1 if isinstance(size, str) else size for size in x.dims], x.dtype


def flat(results):
    return [x for part in results for x in flat(part)] if isinstance(results, list | tuple) else [results]


def save(case, code, prefix, feed):
    paddle.seed(0)
    np.random.seed(0)
    if case.layer:
        specs = [paddle.static.InputSpec(shape, dtype, name) for name, shape, dtype in declared(case)]
        made = eval(code, SCOPE | {name: paddle.to_tensor(array) for name, array in feed.items()})
        if hasattr(made, "export"):
            return made.export(prefix, specs, feed)
        return paddle.jit.save(paddle.jit.to_static(made, specs, full_graph=True), prefix)
    paddle.enable_static()
    main, startup = paddle.static.Program(), paddle.static.Program()
    with paddle.static.program_guard(main, startup):
        inputs = {name: paddle.static.data(name, shape, dtype) for name, shape, dtype in declared(case)}
        outputs = [x for x in flat(eval(code, SCOPE | inputs)) if x is not None]
        executor = paddle.static.Executor(paddle.CPUPlace())
        executor.run(startup)
        paddle.static.save_inference_model(prefix, list(inputs.values()), outputs, executor, program=main)
    return paddle.disable_static()


def execute(prefix, feed):
    paddle.enable_static()
    executor = paddle.static.Executor(paddle.CPUPlace())
    program, names, outputs = paddle.static.load_inference_model(prefix, executor)
    results = executor.run(program, feed={name: feed[name] for name in names}, fetch_list=outputs, return_numpy=False)
    return [np.array(result) for result in results]


def record(case, folder):
    random = np.random.default_rng(0)
    feeds = [
        dict(zip(NAMES, (x.make(run, random) for x in case.inputs), strict=False)) for run in range(2 - case.static)
    ]
    save(case, case.code, prefix := str(folder / "model"), feeds[0])
    if case.reference:
        (folder / "reference").mkdir(exist_ok=True)
        save(case, case.reference, prefix := str(folder / "reference" / "model"), feeds[0])
    for run, feed in enumerate(feeds):
        np.savez(folder / f"inputs{run}.npz", **feed)
        np.savez(folder / f"expected{run}.npz", *execute(prefix, feed))


for job in json.load(sys.stdin):
    folder = Path(job.pop("folder"))
    folder.mkdir(parents=True, exist_ok=True)
    if not os.fork():  # A process for each case: Paddle keeps global state, and crashes on some attributes.
        try:
            record(Case(**job | {"inputs": [Input(**x) for x in job["inputs"]]}), folder)
            (folder / "outcome").write_text("")
        except Exception:
            (folder / "outcome").write_text(traceback.format_exc()[-1500:])
        os._exit(0)
    if status := os.wait()[1]:
        (folder / "outcome").write_text(f"Paddle crashed (status {status})")
