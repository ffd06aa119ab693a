"""Single ops on the GPU against PyTorch's kernels: `python -m benchmarks.single_ops`. Exits 1 if one is slower.

Both sides are timed as back-to-back calls on GPU tensors, and by their kernels' time in PyTorch's profiler.
"""

import argparse
import sys
from functools import partial

import numpy as np
import onnx
import torch
import torch.nn.functional as F

import graphferry as gf
from benchmarks.sides import device_name, time_calls

REPEATS = 20


def cases(large):
    """A name, the graph's body, the result's type, PyTorch's function, and the inputs."""
    rng = np.random.default_rng(0)
    image = rng.standard_normal((8, 512, 65, 65) if large else (1, 32, 17, 17), np.float32)
    for kind in ("avg", "max"):
        body = f'y = Paddle.AdaptivePool2d<output_size = [6, 6], pooling_type = "{kind}">(a)'
        yield (
            f"adaptive {kind} pool",
            body,
            "float",
            partial(getattr(F, f"adaptive_{kind}_pool2d"), output_size=6),
            [image],
        )
    rows, width, count = (30000, 768, 16384) if large else (100, 64, 32)
    table, picks = rng.standard_normal((rows, width), np.float32), rng.integers(0, rows, count)
    yield "gather", "y = Gather(a, b)", "float", lambda a, b: a.index_select(0, b), [table, picks]
    body = f"n = Constant<value_int = {width}>() v = Constant<value_ints = [0, 1]>() y = OneHot(a, n, v)"
    yield "one-hot", body, "int64", partial(F.one_hot, num_classes=width), [picks % width]
    pair = list(rng.integers(0, 2**31, (2, 2**24 if large else 1024), np.int32))
    yield "bitwise and", "y = BitwiseAnd(a, b)", "int32", torch.bitwise_and, pair


def model(body, result, arrays):
    inputs = [
        f"{x.dtype.name.replace('float32', 'float')}{list(x.shape)} {n}" for n, x in zip("ab", arrays, strict=False)
    ]
    header = '<ir_version: 10, opset_import: ["": 21, "Paddle": 1]>'
    return onnx.parser.parse_model(f"{header} g ({', '.join(inputs)}) => ({result}[] y) {{ {body} }}")


def kernel_time(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(REPEATS):
            call()
            torch.cuda.synchronize()
    events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    assert len(events) >= REPEATS, "the profiler saw no kernels"
    return sum(event.time_range.elapsed_us() for event in events) / REPEATS


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--device", default="cuda", help="cpu is a dry run of the small sizes, under TRITON_INTERPRET=1"
    )
    device, slower = parser.parse_args().device, False
    print(f"{device_name(device)}, microseconds\n| Op | Input | Call | PyTorch's call | Kernel | PyTorch's kernel |")
    print("|---" * 6 + "|")
    for large in (False, True)[: 1 + (device == "cuda")]:
        for name, body, result, function, arrays in cases(large):
            engine = gf.compile(model(body, result, arrays), "cuda", example=tuple(arrays))
            tensors = [torch.from_numpy(x).to(device) for x in arrays]
            ours, theirs = partial(engine, *tensors), partial(function, *tensors)
            torch.testing.assert_close(torch.as_tensor(ours()), theirs())
            times = [time_calls(call, device)["us"] for call in (ours, theirs)]
            times += map(kernel_time, (ours, theirs)) if device == "cuda" else times
            slower |= times[2] > times[3]
            print(
                "|",
                " | ".join([name, "x".join(map(str, arrays[0].shape)), *(f"{t:.1f}" for t in times)]),
                "|",
                flush=True,
            )
    sys.exit(slower and device == "cuda")


if __name__ == "__main__":
    main()
