"""Published models, with their real weights, at other sizes than the example's."""

import pytest
import torch
from torch_checks import assert_matches, exported_file, traced_file

from graphferry.accuracy import TOLERANCES

transformers = pytest.importorskip("transformers")


def images(batch, _):
    return [torch.nn.functional.interpolate(torch.randn(batch, 3, 14, 14), (224, 224), mode="bilinear")]


def sentences(batch, length):
    mask = (torch.arange(length) < torch.randint(length // 2, length, (batch, 1))).long()
    return [torch.randint(1000, 20000, (batch, length)) * mask, mask]


def spectrograms(batch, _):
    return [torch.randn(batch, 80, 3000)]


MODELS = {
    "microsoft/resnet-50": ("AutoModelForImageClassification", images),
    "google/vit-base-patch16-224": ("AutoModelForImageClassification", images),
    "distilbert/distilbert-base-uncased": ("AutoModel", sentences),
    "distilbert/distilgpt2": ("AutoModelForCausalLM", sentences),
    "openai/whisper-tiny": ("AutoModel", spectrograms),
}


class First(torch.nn.Module):
    """The model's first output, from arguments by position."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, mask=None):
        return self.model(x, **{} if mask is None else {"attention_mask": mask})[0]


def published(name):
    model = getattr(transformers, MODELS[name][0]).from_pretrained(name)
    model.config.use_cache = False
    return First(model.encoder if "whisper" in name else model).eval()


@pytest.mark.slow
@pytest.mark.parametrize("route", ["module", "pt2", "traced"])
@pytest.mark.parametrize("name", MODELS)
def test_published_model(name, route, tmp_path):
    torch.manual_seed(0)
    module, draw = published(name), MODELS[name][1]
    samples = [draw(1, 12), draw(3, 12), draw(2, 31)][: 3 if draw is sentences else 2]
    with torch.no_grad():
        save = {"pt2": exported_file, "traced": traced_file}.get(route)
        source = save(module, draw(2, 9), tmp_path) if save else module
    assert_matches(source, module, *samples, tolerance=TOLERANCES["fp32"])
