"""Trains the small digit classifier in this folder with Paddle, and records what Paddle returns for held-out digits.

    pip install paddlepaddle==3.3.1 scikit-learn
    python examples/digits/train.py

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak, UCI Machine
Learning Repository, CC BY 4.0): 1,797 labelled images of 8x8 pixels.
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import paddle
from paddle import nn
from sklearn.datasets import load_digits

HERE = Path(__file__).parent
HELD_OUT, RECORDED = 297, 16

paddle.seed(0)
random = np.random.default_rng(0)
digits = load_digits()
order = random.permutation(len(digits.target))
images, labels = (digits.images[order, None] / 16).astype(np.float32), digits.target[order].astype(np.int64)

features = nn.Sequential(
    *(nn.Conv2D(1, 16, 3, padding=1), nn.BatchNorm2D(16), nn.ReLU(), nn.MaxPool2D(2)),
    *(nn.Conv2D(16, 32, 3, padding=1), nn.BatchNorm2D(32), nn.ReLU(), nn.MaxPool2D(2)),
    *(nn.Flatten(), nn.Linear(128, 10)),
)
optimizer = paddle.optimizer.Adam(3e-3, parameters=features.parameters())
for _ in range(12):
    for batch in np.split(HELD_OUT + random.permutation(len(labels) - HELD_OUT), 30):
        logits = features(paddle.to_tensor(images[batch]))
        nn.functional.cross_entropy(logits, paddle.to_tensor(labels[batch])).backward()
        optimizer.step()
        optimizer.clear_grad()

model = nn.Sequential(features, nn.Softmax())
model.eval()
probabilities = model(paddle.to_tensor(images[:HELD_OUT])).numpy()
print(f"{np.sum(probabilities.argmax(1) == labels[:HELD_OUT])} of {HELD_OUT} held-out digits are right")

with tempfile.TemporaryDirectory() as folder:
    paddle.jit.save(model, f"{folder}/inference", [paddle.static.InputSpec([None, 1, 8, 8], "float32", "image")])
    for name in ("inference.json", "inference.pdiparams"):
        shutil.copy(Path(folder, name), HERE)

predictor = paddle.inference.create_predictor(
    paddle.inference.Config(str(HERE / "inference.json"), str(HERE / "inference.pdiparams"))
)
[expected] = predictor.run([paddle.to_tensor(images[:RECORDED])])
np.savez(HERE / "inputs.npz", image=images[:RECORDED])
np.savez(HERE / "expected.npz", **{predictor.get_output_names()[0]: expected.numpy()})
