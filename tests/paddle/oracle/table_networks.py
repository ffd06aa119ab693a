"""Whole architectures."""

from functools import partial

from .case import both, f32, i64

whole = partial(both, layer=True, tolerance=1e-4)
IMAGE = f32("n", 3, "H", "W")

QUICK = [
    whole("networks.classifier('LeNet', x)", f32("n", 1, 28, 28)),
    whole("networks.Encoder()", i64("n", "m", low=0, high=50)),
]
_ANY_SIZE = """resnet18 resnext50_32x4d wide_resnet50_2 vgg11 mobilenet_v1 mobilenet_v2 mobilenet_v3_small densenet121
    squeezenet1_1"""
SLOW = [
    *(whole(f"networks.classifier({name!r}, x)", IMAGE) for name in _ANY_SIZE.split()),
    *(
        whole(f"networks.classifier({name!r}, x)", f32("n", 3, 224, 224))
        for name in ("alexnet", "googlenet", "inception_v3", "shufflenet_v2_x0_25")
    ),
    *(whole(f"networks.segmenter({name!r}, x)", IMAGE) for name in ("BiSeNetV2", "PPLiteSeg")),
    *(
        whole(f"networks.detector({name!r}, x, y)", IMAGE, f32("n", 2, low=0.5, high=2))
        for name in ("YOLOv3", "PPYOLOE")
    ),
]
CASES = QUICK + SLOW
