"""Writes nets op by op, for what only MNN's Caffe, TensorFlow and TFLite converters and its quantiser emit."""

import numpy as np

from graphferry.mnn_format.codec import encode
from graphferry.mnn_format.schema import Table


class Net:
    """`net.ReLU(x, main=...)` adds an op. An input that isn't a tensor's name becomes a constant."""

    def __init__(self, name="net", layout="NCHW"):
        self.name, self.layout, self.tensors, self.ops = name, layout, [], []
        self.feed, self.subgraphs, self.described = {}, [], []
        self.rng = np.random.default_rng(0)

    def normal(self, *shape):
        return self.rng.normal(size=shape).astype(np.float32)

    def op(self, kind, *inputs, main=None, outputs=1, **fields):
        sources = [self.tensors.index(x if isinstance(x, str) else self.constant(x)) for x in inputs]
        targets = list(range(len(self.tensors), len(self.tensors) + outputs))
        self.tensors += [f"{self.name}_{index}" for index in targets]
        fields = {"format": self.layout, "name": self.tensors[-1]} | fields
        self.ops.append(Table("Op", type=kind, inputs=sources, outputs=targets, main=main, **fields))
        return self.tensors[-1] if outputs == 1 else self.tensors[-outputs:]

    def __getattr__(self, kind):
        return lambda *inputs, **options: self.op(kind, *inputs, **options)

    def constant(self, data):
        data = np.asarray(data)
        kind = "float32" if data.dtype.kind == "f" else "int32"
        return self.Const(main=Table("Blob", dims=list(data.shape), type=kind, format=self.layout, **{kind: data}))

    def input(self, data):
        name = self.Input(main=Table("Input", dims=list(data.shape), type=data.dtype.name, format=self.layout))
        self.feed[name] = data
        return name

    def packed(self, x):
        return self.ConvertTensor(x, main=Table("Convert", source=self.layout, target="NC4HW4"))

    def image(self, *shape):
        return self.packed(self.input(self.normal(*shape)))

    def binary(self, kind, x, y):
        return self.BinaryOp(x, y, main=Table("BinaryOp", op=kind))

    def call(self, inner, *outputs):
        """Makes `inner` a subgraph, and returns its name."""
        ends = {
            side: [*map(inner.tensors.index, names)] for side, names in (("inputs", inner.feed), ("outputs", outputs))
        }
        self.subgraphs.append(Table("Subgraph", name=inner.name, tensors=inner.tensors, ops=inner.ops, **ends))
        return inner.name

    def save(self, path, *outputs):
        parts = {name: getattr(self, name) for name in ("tensors", "ops", "subgraphs", "described")}
        path.write_bytes(encode(Table("Net", producer="tests", output_names=list(outputs), **parts)))
        return path


def names(*groups):
    return [Table("Names", names=list(group)) for group in groups]


def pools(n):
    x, forms = n.image(1, 3, 7, 9), []
    for kind in ("MAX", "AVERAGE"):
        for kernel, stride, pad in ((3, 2, 1), (2, 2, 1), (2, 3, 0), (11, 1, 0)):
            window = {"kernel_x": kernel, "kernel_y": kernel, "stride_x": stride, "stride_y": stride, "type": kind}
            forms += [Table("Pool", pad_x=pad, pad_y=pad, ceil=ceil, **window) for ceil in (True, False)]
            forms.append(Table("Pool", pads=[pad, 0, 0, pad], counting="WITH_PADDING", **window))
    return [n.Pooling(x, main=form) for form in forms]


def resizes(n):
    x = n.image(1, 2, 5, 6)
    grids = [{}, {"align_corners": True}, {"half_pixel": True}, {"grid": "tf_half_pixel"}]
    sizes = [{"width": 14, "height": 3}, {"scale_x": 2, "scale_y": 2}, {"scale_x": 3, "scale_y": 1.5}]
    methods = ("nearest", "linear", "cubic", "round")
    return [n.Interp(x, main=Table("Interp", method=m, **g, **s)) for m in methods for g in grids for s in sizes]


def caffe_layers(n):
    x = n.image(2, 6, 4, 5)
    dense = Table("InnerProduct", outputs=3, weight=n.normal(15), bias=n.normal(3))
    return [
        *n.Slice(x, main=Table("Slice", axis=1, points=[1, 4]), outputs=3),
        *(n.LRN(x, main=Table("LRN", within_channel=w, size=3, alpha=0.5, beta=0.75)) for w in (0, 1)),
        *(n.Normalize(x, main=Table("Normalize", across_space=a, epsilon=0.1, scale=n.normal(6))) for a in (0, 1)),
        n.Crop(x, n.image(2, 6, 2, 3), main=Table("Crop", offsets=[1, 2])),
        n.Eltwise(x, n.TanH(x), n.Sigmoid(x), main=Table("Eltwise", op="MAXIMUM")),
        n.ArgMax(n.image(1, 9, 1, 1), main=Table("ArgMax", top=3, with_values=1)),
        n.Flatten(x, main=Table("Flatten", axis=1, end_axis=-1)),
        n.Reshape(x, main=Table("Reshape", dims=[0, 10, 3, -1], format="NHWC")),
        n.Reshape(x, [2, 3, 4, 10], main=Table("Reshape", format="NHWC")),
        n.InnerProduct(n.input(n.normal(1, 5)), main=dense),
    ]


def batch_blocks(n):
    """MNN is right only for one image, with no padding."""
    x, edges = n.input(n.normal(1, 3, 6, 8)), [[0, 0], [0, 0]]
    batches = n.SpaceToBatchND(x, [2, 2], edges, main=Table("SpaceBatch"))
    return [batches, n.BatchToSpaceND(n.TanH(batches), [2, 2], edges, main=Table("SpaceBatch"))]


def priors(n):
    options = {"ratios": [2.0, 3.0], "flip": True, "clip": True, "variances": [0.1, 0.1, 0.2, 0.2], "offset": 0.5}
    box = Table("PriorBox", smallest=[6.0], largest=[12.0], **options)
    return [n.PriorBox(n.image(1, 2, 3, 4), n.image(1, 3, 24, 32), main=box)]


def ssd(n):
    [boxes] = priors(n)
    scores = n.Sigmoid(n.image(1, 72 * 3, 1, 1))
    options = Table("DetectionOutput", classes=3, iou=0.4, most=10, threshold=0.3)
    return [n.DetectionOutput(n.image(1, 72 * 4, 1, 1), scores, boxes, main=options)]


def detection_post_process(n):
    options = {"classes_each": 1, "threshold": 0.2, "iou": 0.3, "classes": 4, "scales": [10, 10, 5, 5]}
    inputs = n.input(n.normal(1, 60, 4)), n.input(n.normal(1, 60, 5)), np.abs(n.normal(60, 4)) + 0.5
    return n.DetectionPostProcess(*inputs, main=Table("DetectionPostProcess", most=8, **options), outputs=4)


def raster(n):
    regions = [0, 1, 4, 0, 0, 3, 1, 0, 4, 3, 1, 4, 0, 0, -2, 13, 0, 0, 1, 1, 1, 3]
    lists = {"shape": [2, 9], "region": regions}
    attributes = [Table("Attribute", key=key, list=Table("List", i=values)) for key, values in lists.items()]
    return [n.Raster(n.input(n.normal(3, 4)), n.input(n.normal(5)), main=Table("Extra", attributes=attributes))]


def regions_of_interest(n):
    x, boxes = n.image(1, 4, 9, 8), np.float32([[0, 1, 2, 12, 11], [0, 4, 0, 9, 16]])
    forms = [Table("Roi", width=2, height=3, scale=0.5, samples=2, aligned=aligned) for aligned in (False, True)]
    return [*(n.ROIAlign(x, boxes, main=form) for form in forms), n.ROIPooling(x, n.packed(boxes), main=forms[0])]


def norms(n):
    x = n.input(n.normal(2, 4, 6))
    forms = [{"axes": [-1], "gamma": n.normal(6), "beta": n.normal(6), "rms": rms} for rms in (False, True)]
    forms += [{"axes": [1], "gamma": n.normal(4), "beta": n.normal(4)}, {"axes": [-2, -1]}, {"axes": [-1], "group": 2}]
    return [n.LayerNorm(x, main=Table("LayerNorm", epsilon=0.01, **form)) for form in forms]


def tensorflow_while(n):
    """Adds up the rows of x, and keeps each partial sum in a tensor array."""
    x, zero, row = n.input(n.normal(4, 3)), np.int32(0), np.zeros(3, np.float32)
    options = Table("TensorArray", same_shapes=True, item_shape=[3])
    rows = n.TensorArrayScatter(*(made := n.TensorArray(4, main=options, outputs=2))[:1], [0, 1, 2, 3], x, made[1])
    test, body = Net("test"), Net("body")
    limit = test.binary("LESS", place := test.input(zero), 4)
    i, total, source, sums = (body.input(like) for like in (zero, row, row, row))
    following = body.binary("ADD", i, 1)
    more = body.binary("ADD", total, body.TensorArrayRead(source, i, source, main=options))
    written = body.TensorArrayWrite(sums, i, more, sums, main=options)
    loop = Table(
        "While",
        condition=n.call(test, limit),
        body=n.call(body, following, more, written),
        inputs=names([i, place], [total], [source], [sums]),
        updates=names([following, i], [following, place], [more, total], [written, sums]),
        outputs=[more, written],
    )
    last, kept = n.While(0, row, rows, n.TensorArray(4, main=options, outputs=2)[1], main=loop, outputs=2)
    return [last, n.TensorArrayGather(kept, [3, 1], kept, main=options)]


def calibrated(n):
    """As MNN's quantiser writes it: float ops, with a scale for each tensor."""
    x, levels = n.image(1, 8, 6, 6), n.rng.integers(-127, 128, 8 * 8 * 9).astype(np.int8)
    header = bytes([2, 8, 0, 72, 0, 0]) + np.arange(-128, 128, dtype=np.int8).tobytes()
    buffer = np.frombuffer(header + (levels.view(np.uint8) ^ 128).tobytes(), np.uint8)
    scales = {"alpha": np.full(8, 0.002), "scale_in": 0.02, "scale_out": 0.01, "factor": 1, "has_int_scale": True}
    window = Table("Window", kernel_x=3, kernel_y=3, inputs=8, outputs=8)
    parts = {"packed": Table("Packed", type=1, buffer=buffer, **scales), "quantized": Table("Quantized")}
    y = n.Convolution(x, main=Table("Convolution", window=window, bias=n.normal(8), **parts))
    for name, scale in ((x, 0.02), (y, 0.01)):
        n.described.append(Table("Described", index=n.tensors.index(name), levels=Table("Levels", scale=scale)))
    return [n.ConvertTensor(y, main=Table("Convert", source="NC4HW4"))]


NETS = [pools, resizes, caffe_layers, priors, ssd, detection_post_process, raster, regions_of_interest, norms]
NETS += [batch_blocks, tensorflow_while, calibrated]
