"""Times `load` of published PyTorch models against PyTorch's own exporters, with a dynamic batch (and length).

python -m benchmarks.torch_convert [NAME ...]
"""

import gc
import logging
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
import transformers

import graphferry as gf

IMAGES = {"pixel_values": torch.randn(2, 3, 224, 224)}
SENTENCES = {"input_ids": torch.randint(1000, 20000, (2, 12)), "attention_mask": torch.ones(2, 12, dtype=torch.int64)}
MODELS = {
    "microsoft/resnet-50": IMAGES,
    "google/vit-base-patch16-224": IMAGES,
    "distilbert/distilbert-base-uncased": SENTENCES,
    "distilbert/distilgpt2": SENTENCES,
    "openai/whisper-tiny": {"input_features": torch.randn(2, 80, 3000)},
}


def seconds(call: Callable[[], Any]) -> float:
    gc.collect()
    began = time.process_time()
    call()
    return time.process_time() - began


def measure(name: str, rounds: int = 3) -> dict[str, float]:
    """Median CPU seconds."""
    model, example = transformers.AutoModel.from_pretrained(name).eval(), MODELS[name]
    model.config.use_cache = False
    model = model.encoder if "whisper" in name else model
    axes = (0, 1) if example is SENTENCES else (0,)
    sizes = {key: dict.fromkeys(axes, torch.export.Dim.AUTO) for key in example}
    program = torch.export.export(model, (), example, dynamic_shapes=sizes)
    calls = {
        "export": lambda: torch.export.export(model, (), example, dynamic_shapes=sizes),
        "onnx": lambda: torch.onnx.export(program, verbose=False),
        "module": lambda: gf.load(model, example),
        "program": lambda: gf.load(program),
    }
    times = [{kind: seconds(call) for kind, call in calls.items()} for _ in range(rounds)]
    return {kind: statistics.median(each[kind] for each in times) for kind in calls}


def main() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print("| Model | torch.export | torch.onnx.export of that | load(module) | load(program) |\n" + "|---" * 5 + "|")
    for name in sys.argv[1:] or MODELS:
        print(f"| {name} |", *(f"{each:.2f} |" for each in measure(name).values()), flush=True)


if __name__ == "__main__":
    main()
