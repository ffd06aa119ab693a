"""What graphferry adds to TensorRT's own time, from the Paddle files to a plan: `python -m benchmarks.tensorrt_build`.

The times are seconds of the CPU. It exits 1 if graphferry's share is over a second.
"""

import sys
import tempfile
import time
from pathlib import Path

import graphferry as gf
from benchmarks.models import MODELS
from graphferry.writers.tensorrt import api

RANGES = {"ocr_det": "1:4x3x32:1280x32:1280", "ocr_rec": "1:8x3x48x16:2048"}


def timed(function, seconds):
    def call(*arguments):
        start, result = time.process_time(), function(*arguments)
        seconds.append(time.process_time() - start)
        return result

    return call


def main():
    trt, theirs, ours = api.library(), [], []
    trt.Builder.build_serialized_network = timed(trt.Builder.build_serialized_network, theirs)
    trt.OnnxParser.parse_from_file = timed(trt.OnnxParser.parse_from_file, theirs)
    trt.Builder = timed(trt.Builder, theirs)
    with tempfile.TemporaryDirectory() as folder:
        for name, sizes in RANGES.items():
            theirs.clear()
            start = time.process_time()
            gf.load(MODELS[name].source(), shapes={"x": sizes}).save(Path(folder, "m.plan"))
            ours.append(time.process_time() - start - sum(theirs))
            print(f"{name}: TensorRT {sum(theirs):.2f} s, graphferry {ours[-1]:.2f} s")
    sys.exit(max(ours) > 1)


if __name__ == "__main__":
    main()
