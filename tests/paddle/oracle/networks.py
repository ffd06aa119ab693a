"""Layers and whole architectures with seeded weights."""

import numpy as np
import paddle
from paddle import nn

from .programs import PIR


class Recurrent(nn.Layer):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer
        self.eval()

    def forward(self, x, y=None):
        return self.layer(x, sequence_length=y)


def calibrated(model, run):
    """Rescales each layer to unit variance on one input. Fresh networks tend to give zeros or tied scores."""

    def normalize(layer, inputs):
        axes = [axis for axis in range(inputs[0].ndim) if axis != 1]
        layer._mean.set_value(inputs[0].mean(axes) * 0.1)
        layer._variance.set_value(inputs[0].square().mean(axes) + 0.5 * inputs[0].square().mean())

    def rescale(layer, inputs, output):
        spread = float(output.std()) or 1
        for parameter in layer.parameters():
            parameter.set_value(parameter / spread)
        return output / spread

    model.eval()
    hooks = []
    for layer in model.sublayers():
        if hasattr(layer, "_variance"):
            hooks.append(layer.register_forward_pre_hook(normalize))
        elif isinstance(layer, nn.Conv2D | nn.Linear):
            layer.weight.set_value(np.random.standard_normal(layer.weight.shape).astype("float32"))
            hooks.append(layer.register_forward_post_hook(rescale))
    with paddle.no_grad():
        run(model)
    for hook in hooks:
        hook.remove()
    return model


def classifier(name, x):
    return calibrated(getattr(paddle.vision.models, name)(num_classes=10), lambda model: model(x))


class Encoder(nn.Layer):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50, 32), nn.Embedding(128, 32)
        self.layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, activation="gelu"), 2)
        self.eval()

    def forward(self, x):
        mask = (x < 5).astype("float32").unsqueeze([1, 2]) * -1e4
        return self.layers(self.words(x) + self.places(paddle.arange(paddle.shape(x)[1]).astype("int64")), mask)


class Quantized:
    """A CNN put through Paddle's post-training quantisation, which is what PaddleSlim runs."""

    def __init__(self, onnx_format=True, activations="range_abs_max", weights="channel_wise_abs_max"):
        self.options = dict(onnx_format=onnx_format, activation_quantize_type=activations, weight_quantize_type=weights)

    def export(self, prefix, specs, feed):
        from pathlib import Path

        from paddle.static.quantization import PostTrainingQuantization

        model = nn.Sequential(
            nn.Conv2D(3, 8, 3),
            nn.ReLU(),
            nn.Conv2D(8, 8, 3, groups=8),
            nn.MaxPool2D(2),
            nn.Flatten(),
            nn.Linear(288, 10),
        )
        model.eval()
        folder = Path(prefix).parent
        paddle.jit.save(model, str(folder / "float" / "model"), specs)
        paddle.enable_static()
        image = paddle.static.data("x", specs[0].shape)

        class Images(paddle.io.IterableDataset):
            def __iter__(self):
                return ([x] for x in feed["x"])

        names = {"model_filename": "model.pdmodel", "params_filename": "model.pdiparams"}
        quantizer = PostTrainingQuantization(
            paddle.static.Executor(paddle.CPUPlace()),
            str(folder / "float"),
            data_loader=paddle.io.DataLoader(Images(), places=paddle.CPUPlace(), feed_list=[image], return_list=False),
            batch_nums=2,
            algo="abs_max",
            **self.options,
            **names,
        )
        quantizer.quantize()
        quantizer.save_quantized_model(str(folder), **names)


def segmenter(name, x):
    from paddleseg import models

    model = models.BiSeNetV2(5) if name == "BiSeNetV2" else models.PPLiteSeg(5, models.backbones.STDC1())
    return calibrated(model, lambda model: model(x))


class Detector(nn.Layer):
    def __init__(self, model, sized):
        super().__init__()
        self.model, self.sized = model, sized

    def forward(self, x, y):
        inputs = {"image": x, "scale_factor": y}
        if self.sized:
            inputs["im_shape"] = paddle.ones_like(y) * paddle.shape(x)[2:].astype("float32")
        found = self.model(inputs)
        return found["bbox"], found["bbox_num"]


def detector(name, x, y):
    from ppdet import modeling
    from ppdet.modeling import architectures, backbones, heads, layers, necks

    if PIR:  # The package predates PIR.

        def nms(bboxes, scores, score_threshold, nms_top_k, keep_top_k, nms_threshold, **_):
            options = (score_threshold, nms_top_k, keep_top_k, nms_threshold, True, 1.0, -1)
            rows, _, counts = paddle._C_ops.multiclass_nms3(bboxes, scores, None, *options)
            return rows, counts, None

        modeling.ops.multiclass_nms = lambda bboxes, scores, **options: nms(bboxes, scores, **options)
    suppress = layers.MultiClassNMS(score_threshold=0.3, nms_top_k=200, keep_top_k=20, nms_threshold=0.45)
    if name == "YOLOv3":
        backbone = backbones.MobileNet(scale=0.25)
        neck = necks.YOLOv3FPN([shape.channels for shape in backbone.out_shape])
        head = heads.YOLOv3Head([shape.channels for shape in neck.out_shape], num_classes=4)
        after = modeling.post_process.BBoxPostProcess(4, layers.YOLOBox(4), suppress)
        model = architectures.YOLOv3(backbone, neck, head, after)
    else:
        size = {"width_mult": 0.25, "depth_mult": 0.33}
        backbone = backbones.CSPResNet(return_idx=[1, 2, 3], use_large_stem=True, **size)
        neck = necks.CustomCSPPAN(
            [shape.channels for shape in backbone.out_shape], [768, 384, 192], act="swish", spp=True, **size
        )
        head = heads.PPYOLOEHead([shape.channels for shape in neck.out_shape], 4, nms=suppress)
        model = architectures.YOLOv3(backbone, neck, head, None)
    for layer in model.sublayers():
        if hasattr(layer, "_variance"):  # Near 1, swish grows faster than its input, and a deep stack of it blows up.
            layer.weight.set_value(layer.weight * 4)
    return calibrated(Detector(model, name == "YOLOv3"), lambda model: model(x, y))
