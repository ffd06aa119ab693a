"""Reads PaddlePaddle inference models, from 1.x to 3.x, without Paddle."""

import onnx_ir as ir

from graphferry.readers.paddle import legacy, ops, pir, weights
from graphferry.readers.paddle.converters import CONVERTERS, REFUSED
from graphferry.readers.paddle.files import PaddleFiles, locate
from graphferry.readers.paddle.translation import translate

__all__ = ["CONVERTERS", "PaddleFiles", "locate", "ops", "read", "support"]


def read(files: PaddleFiles) -> ir.Model:
    program = (pir if files.is_pir else legacy).parse(files.graph)
    return translate(program, weights.load(files, program))


def support() -> dict[str, str | None]:
    """Op name -> None if it converts, else why it is refused."""
    return dict(sorted({**dict.fromkeys(CONVERTERS), **REFUSED}.items()))
