"""Ops that models do hold, but that have no exact translation."""

from graphferry.readers.paddle.converters import REFUSED

for _names, _reason in {
    "beam_search beam_search_decode crf_decoding ctc_align gru im2sequence lod_reset lstm sequence_conv "
    "sequence_expand sequence_pool sequence_softmax": "it works on LoD (ragged) tensors, which ONNX lacks",
    "cholesky eig eigh lstsq lu qr solve svd": "ONNX has no matrix factorisations",
    "py_func pylayer": "it calls Python code that isn't in the file",
    "decode_jpeg faster_tokenizer read_file": "it works on files or strings; do that step before the model",
}.items():
    REFUSED.update(dict.fromkeys(_names.split(), _reason))
