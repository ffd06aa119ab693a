"""The table of converters, and how a Paddle op's inputs and attributes reach a converter's parameters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from graphferry.registry import Function, Registry

CONVERTERS = Registry()
REFUSED: dict[str, str] = {}

# Attributes that many ops spell in more than one way.
_SYNONYMS = {"data_layout": "data_format", "dim": "axis", "keep_dim": "keepdim", "keepdims": "keepdim"}


@dataclass(frozen=True)
class Signature:
    inputs: list[list[str]]
    outputs: list[list[str]]
    renamed: dict[str, str]
    positional: tuple[str, ...]
    parameters: frozenset[str]

    def bind(self, operands: Sequence[Any], attributes: dict[str, Any]) -> dict[str, Any]:
        """An operand that is present overrides the attribute of the same name."""
        named = ((self.renamed.get(name, name), value) for name, value in attributes.items())
        arguments = {name: value for name, value in named if name in self.parameters}
        return arguments | {name: x for name, x in zip(self.positional, operands, strict=False) if x is not None}


SIGNATURES: dict[str, Signature] = {}


def op(names: str, inputs: str = "X", outputs: str = "Out", **renamed: str) -> Callable[[Function], Function]:
    """Registers a converter under its PIR and legacy `names`.

    The converter's positional parameters are PIR's operands, and its keywords are the attributes it needs. `inputs`
    and `outputs` give the legacy slots in the same order: `A|B` takes the first that is filled, `A*` is a list, and
    `-` has no slot. `renamed` maps other spellings of an attribute to the parameter's name.
    """

    def register(function: Function) -> Function:
        code = function.__code__
        positional = code.co_varnames[1 : code.co_argcount]
        parameters = frozenset(code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount])
        slots = inputs.split() + ["-"] * (len(positional) - len(inputs.split()))
        signature = Signature(
            [slot.split("|") for slot in slots],
            [slot.split("|") for slot in outputs.split()],
            _SYNONYMS | renamed,
            positional,
            parameters,
        )
        SIGNATURES.update(dict.fromkeys(names.split(), signature))
        return CONVERTERS(*names.split())(function)

    return register
