"""Names the files that get passed for a model by mistake."""

import re
from pathlib import Path

from graphferry.errors import ModelError

_EXPORT = "export the model for inference (paddle.jit.save or torch.export.save)"
_CHECKPOINT = (
    "is a PyTorch training checkpoint (a state_dict or a pickled module), which is never unpickled. "
    "Build the model in Python and pass it to graphferry.load, "
    "or save it with torch.export.save(torch.export.export(model, args), 'm.pt2')"
)
_TEXTS = {
    rb"(\xef\xbb\xbf)?version https://git-lfs": "is a Git LFS pointer, not the file itself; run `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)": "is an HTML or XML page; download the raw file instead",
}
_BINARIES = {
    rb"\Z": "is empty",
    rb"\x80[\x02-\x05]": f"is a pickle, such as a training checkpoint (.pdparams, state_dict); {_EXPORT}",
    rb"PK\x03\x04.{26}[^/]*/(data\.pkl|data/|\.data/|code/)": _CHECKPOINT,
    rb"PK\x03\x04.{26}.{0,200}?\.npy": "is an .npz file of arrays, not a model",
    rb"\x93NUMPY": "is a NumPy array, not a model",
    rb"PK\x03\x04|\x1f\x8b|.{257}ustar": "is an archive; unpack it first",
    rb'.{4}\x00{4}\{"': f"is a safetensors file: weights with no graph; {_EXPORT}",
    rb"\x89HDF": "is an HDF5 (Keras) file, which graphferry doesn't read",
    rb".{4}TFL3": "is a TensorFlow Lite model, which graphferry doesn't read",
    rb".{4}ORTM": "is in ONNX Runtime's own format; use the .onnx file it was made from",
    rb"[fv]trt": "is a TensorRT plan, which only TensorRT loads; give the model that it was built from",
    rb"GGUF": "is a GGUF model, which graphferry doesn't read",
}


def refuse(path: Path, raw_weights: bool = False) -> None:
    """Raises if the file is recognisably something other than a model. Raw weights may start like any binary."""
    with path.open("rb") as file:
        head = file.read(512)
    for pattern, verdict in (_TEXTS if raw_weights else _TEXTS | _BINARIES).items():
        if re.match(pattern, head, re.DOTALL):
            raise ModelError(f"{path} {verdict}")
