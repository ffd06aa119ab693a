"""The benchmark's models. Each gives inputs, a torch module and a file for graphferry to read."""

import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from filelock import FileLock

from graphferry.backends.cuda.cache import turn_on_gpu

if TYPE_CHECKING:
    from torch import nn

Arrays = dict[str, np.ndarray]


def images(batch: int, size: tuple[int, ...], rng: np.random.Generator) -> Arrays:
    """Noise over coarse patches: pure noise pools to the same features for every image."""
    import torch

    patches = torch.from_numpy(rng.standard_normal((batch, 3, 5, 5), np.float32))
    smooth = torch.nn.functional.interpolate(patches, size, mode="bilinear").numpy()
    return {"x": smooth + 0.5 * rng.standard_normal(smooth.shape, np.float32)}


def prompts(batch: int, size: tuple[int, ...], rng: np.random.Generator) -> Arrays:
    return {"input_ids": rng.integers(1000, 30000, (batch, *size))}


def padded_sentences(batch: int, size: tuple[int, ...], rng: np.random.Generator) -> Arrays:
    (tokens,) = size
    mask = (np.arange(tokens) < rng.integers(tokens // 2, tokens, (batch, 1))).astype(np.int64)
    return {"input_ids": prompts(batch, size, rng)["input_ids"] * mask, "attention_mask": mask}


def spectrograms(batch: int, size: tuple[int, ...], rng: np.random.Generator) -> Arrays:
    return {"features": rng.standard_normal((batch, 80, *size), np.float32)}


@dataclass(frozen=True)
class TorchModel:
    """A network with seeded weights, which graphferry reads from its ONNX export."""

    network: str
    draw: Callable[[int, tuple[int, ...], np.random.Generator], Arrays]
    size: tuple[int, ...]
    options: dict[str, Any] = field(default_factory=dict)

    def inputs(self, batch: int) -> Arrays:
        return self.draw(batch, self.size, np.random.default_rng(0))

    def module(self, batch: int) -> "nn.Module":
        import torch

        from benchmarks import networks

        torch.manual_seed(0)
        network = getattr(networks, self.network)(**self.options)
        sample = self.draw(4, self.size, np.random.default_rng(1))
        return networks.make_realistic(network, [torch.from_numpy(x) for x in sample.values()])

    def source(self, stem: Path) -> Path:
        return stem.with_suffix(".onnx")

    def export(self, module: "nn.Module", inputs: Arrays, stem: Path) -> None:
        _export(module, inputs, self.source(stem), output_names=["output"])


@dataclass(frozen=True)
class PaddleModel:
    """A trained model under GRAPHFERRY_TEST_DATA, which graphferry reads from its Paddle files."""

    folder: str
    size: tuple[int, int]

    def inputs(self, batch: int) -> Arrays:
        """Tiles of a recorded image of text, shifted for each item. On noise, detection returns nearly zero."""
        ((name, recorded),) = np.load(self.source() / "inputs0.npz").items()
        rows, columns = (np.arange(wanted) % has for wanted, has in zip(self.size, recorded.shape[2:], strict=True))
        tiled = recorded[0][:, rows[:, None], columns]
        return {name: np.ascontiguousarray([np.roll(tiled, 7 * i, axis=-1) for i in range(batch)])}

    def module(self, batch: int) -> "nn.Module":
        import graphferry as gf
        from benchmarks.translation import to_torch

        return to_torch(gf.load(self.source(), shapes=fixed_shapes(self.inputs(batch))).graph)

    def source(self, stem: Path | None = None) -> Path:
        return Path(os.environ["GRAPHFERRY_TEST_DATA"], "models", "paddle", self.folder)

    def export(self, module: "nn.Module", inputs: Arrays, stem: Path) -> None:
        """The source is already a file."""


def fixed_shapes(inputs: Arrays) -> dict[str, str]:
    return {name: "x".join(map(str, array.shape)) for name, array in inputs.items()}


def _classifier(name: str, size: tuple[int, int] = (224, 224), **options: object) -> TorchModel:
    return TorchModel("classifier", images, size, {"name": name, **options})


def _untuned(suffix: str, image: tuple[int, int], mask: tuple[int, int], tokens: int, frames: int) -> dict:
    models = {
        "efficientnet": _classifier("efficientnet_b0", image),
        "regnet": _classifier("regnety_016", image),
        "swin": _classifier("swin_tiny_patch4_window7_224", image, img_size=image),
        "densenet": _classifier("densenet121", image),
        "unet": TorchModel("UNet", images, mask),
        "distilbert": TorchModel("distilbert", padded_sentences, (tokens,)),
        "gpt2": TorchModel("Gpt2Prefill", prompts, (tokens,)),
        "whisper": TorchModel("WhisperEncoder", spectrograms, (frames,), {"frames": frames}),
    }
    return {name + suffix: model for name, model in models.items()}


_MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
GROUPS: dict[str, dict[str, TorchModel | PaddleModel]] = {
    "suite": {
        "resnet50": _classifier("resnet50"),
        "bert": TorchModel("bert", padded_sentences, (128,)),
        "minilm": TorchModel("bert", padded_sentences, (128,), _MINILM),
        "mobilenetv3": _classifier("mobilenetv3_large_100"),
        "convnext": _classifier("convnext_tiny"),
        "vit": _classifier("vit_base_patch16_224"),
        "ocr_det": PaddleModel("ppocrv4_det", (640, 640)),
        "ocr_rec": PaddleModel("ppocrv4_rec", (48, 320)),
    },
    "untuned": _untuned("", image=(224, 224), mask=(256, 256), tokens=128, frames=3000),
    "odd": _untuned("_odd", image=(203, 251), mask=(203, 251), tokens=77, frames=1502),
}
MODELS = {name: model for group in GROUPS.values() for name, model in group.items()}


def expected_file(name: str, batch: int, work: Path) -> Path:
    return work / f"{name}-{batch}.npy"


def _export(module: "nn.Module", inputs: Arrays, path: Path, **names: Any) -> Path:
    import torch

    # The tracing exporter takes seconds, where the one built on torch.export takes up to a minute.
    with warnings.catch_warnings(action="ignore"):
        example = tuple(map(torch.from_numpy, inputs.values()))
        torch.onnx.export(module, example, str(path), dynamo=False, opset_version=18, input_names=list(inputs), **names)
    return path


def export_for_any_batch(module: "nn.Module", inputs: Arrays, path: Path, tokens: bool = False) -> Path:
    axes = {0: "rows", 1: "tokens"} if tokens else {0: "rows"}
    return _export(module, inputs, path, dynamic_axes=dict.fromkeys(inputs, axes))


def materialise(name: str, batch: int, work: Path, device: str = "cpu") -> tuple[Path, Arrays, np.ndarray]:
    """The model's file, its inputs, and the float32 torch module's output for them. Made once for each `work`."""
    import torch

    model, expected = MODELS[name], expected_file(name, batch, work)
    inputs, stem = model.inputs(batch), expected.with_suffix("")
    with FileLock(stem.with_suffix(".lock")):
        if not expected.exists():
            module = model.module(batch)
            model.export(module, inputs, stem)
            torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
            with turn_on_gpu(0):
                output = module.to(device)(*(torch.from_numpy(x).to(device) for x in inputs.values())).cpu()
            np.save(unfinished := stem.with_suffix(".part.npy"), output.numpy())
            unfinished.replace(expected)
    return model.source(stem), inputs, np.load(expected)
