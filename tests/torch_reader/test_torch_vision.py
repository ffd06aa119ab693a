"""torchvision's ops. It doesn't import beside the tests' own torch, so these run in an environment of their own."""

import pytest
import torch
from torch_checks import Call, assert_matches, exported_file, scripted_file, traced_file

pytestmark = pytest.mark.slow
ops = pytest.importorskip("torchvision.ops")


def boxes(count, size=20):
    corners = torch.rand(count, 2) * size - 2
    return torch.cat([corners, corners + torch.rand(count, 2) * size / 2], 1)


def scored(count):
    return [boxes(count), torch.randn(count), torch.randint(3, (count,))]


def regions(count):
    """Some stick out of the image, and the first is smaller than a pixel."""
    found = torch.cat([torch.randint(2, (count, 1)).float(), boxes(count)], 1)
    found[0, 3:] = found[0, 1:3] + 0.2
    return [torch.randn(2 + count % 2, 3, count + 9, 17), found]


def offsets(count):
    return [torch.randn(count, 4, 9, 7), torch.randn(count, 18, 7, 5), torch.randn(5, 4, 3, 3)]


CASES = {
    "nms": (lambda b, s, _: ops.nms(b, s, 0.2), scored),
    "nms of touching boxes": (lambda b, s, _: ops.nms((b / 4).floor(), s, 0.5), scored),
    "batched_nms": (lambda b, s, kinds: b[ops.batched_nms(b, s, kinds, 0.1)], scored),
    "roi_align": (lambda x, r: ops.roi_align(x, r, (3, 4)), regions),
    "roi_align, aligned": (lambda x, r: ops.roi_align(x, r, 3, 0.5, 2, aligned=True), regions),
    "roi_align, aligned and adaptive": (lambda x, r: ops.roi_align(x, r, 2, 0.7, aligned=True), regions),
    "roi_pool": (lambda x, r: ops.roi_pool(x, r, (3, 2), 0.5), regions),
    "deform_conv2d": (ops.deform_conv2d, offsets),
}


@pytest.mark.parametrize("save", [lambda module, *_: module, traced_file, exported_file], ids=["live", "traced", "pt2"])
@pytest.mark.parametrize("name", CASES)
def test_op(name, save, tmp_path):
    torch.manual_seed(0)
    function, draw = CASES[name]
    samples = [draw(12), draw(41), draw(90)]
    assert_matches(save(Call(function), samples[0], tmp_path), function, *samples)


def test_scripted_suppression_of_any_number_of_boxes(tmp_path):
    def detect(found, scores, kinds):
        keep = scores > 1
        return found[keep][ops.batched_nms(found[keep], scores[keep], kinds[keep], 0.3)]

    torch.manual_seed(0)
    nothing = [boxes(3), torch.zeros(3), torch.zeros(3, dtype=torch.int64)]
    assert_matches(scripted_file(detect, tmp_path), detect, scored(30), scored(80), nothing)


class Detections(torch.nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        backbone = torch.nn.Sequential(torch.nn.Conv2d(3, 32, 8, 8), torch.nn.ReLU())
        backbone.out_channels = 32
        self.detector = kind(backbone, 3, min_size=64, max_size=128, **options)
        for weight in self.parameters():  # Fresh heads give tied scores.
            if weight.ndim > 1:
                weight.data.normal_(0, weight[0].numel() ** -0.5)

    def forward(self, x):
        found = self.detector([x])[1][0]
        return found["boxes"], found["scores"], found["labels"]


@pytest.mark.parametrize(("kind", "second"), [("RetinaNet", (3, 90, 70)), ("FasterRCNN", (3, 64, 80))])
def test_scripted_detector(kind, second, tmp_path):
    from torchvision.models import detection

    torch.manual_seed(0)
    anchors = detection.anchor_utils.AnchorGenerator(((16, 32),), ((1.0,),))
    options = {"anchor_generator": anchors, "detections_per_img": 5}
    if kind == "FasterRCNN":
        pool = ops.MultiScaleRoIAlign(["0"], 2, 2)
        options = {"rpn_anchor_generator": anchors, "box_roi_pool": pool, "box_detections_per_img": 5}
    path = scripted_file(Detections(getattr(detection, kind), **options).eval(), tmp_path)
    assert_matches(path, torch.jit.load(path), [torch.rand(3, 64, 80)], [torch.rand(second)], tolerance=1e-4)
