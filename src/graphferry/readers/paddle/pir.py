"""Parses the JSON graph of Paddle 3.x."""

import json
import sys
from array import array
from functools import partial
from operator import index
from pathlib import Path
from typing import Any

from graphferry.readers.paddle.converters import CONVERTERS
from graphferry.readers.paddle.files import damaged
from graphferry.readers.paddle.program import DTYPES, Block, Declared, Name, Op, Program

_PREFIXES = {"0": "builtin_", "1": "", "2": "cf_", "3": "custom_op."}
_ONLY_STATE_IN_PLACE = ("batch_norm_", "rnn_", "quantize_linear_", "abs_max_", "abs_max_scale_", "share_data_")


def parse(path: Path) -> Program:
    try:
        document = json.loads(path.read_bytes(), object_hook=partial(_condensed, {}))
        program = Program(Block([]), {}, [], [], {}, {}, (3, max(document["base_code"]["version"] - 1, 0)), True)
        program.block = _Parser(program).root(document["program"]["regions"][0]["blocks"][0])
    except (LookupError, ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise damaged(path, "is cut off, damaged or not a Paddle inference model") from error
    return program


def _condensed(known: dict[Declared, Declared], item: dict[str, Any]) -> Any:
    """Attributes and tensor types are most of the document, so each becomes a pair or a shared `Declared` at once."""
    if "AT" in item:
        return sys.intern(item["N"]), _attribute(item["AT"])
    if not str(item.get("#")).endswith(("t_dtensor", "t_dtensor_array")):
        return item
    element, dims = item["D"][:2]
    declared = Declared(DTYPES.get(element["#"].removeprefix("0.t_")), tuple(array("q", dims)))
    return known.setdefault(declared, declared)


class _Parser:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.fetched: list[tuple[int, str, Name]] = []
        self.aliases: dict[int, int] = {}

    def operand(self, value: dict[str, int]) -> int:
        return self.aliases.get(value["%"], value["%"])

    def root(self, block: dict[str, Any]) -> Block:
        parsed = self.block(block)
        if not self.fetched:
            raise ValueError("no fetch op")
        self.program.outputs = [(name, value) for _, name, value in sorted(self.fetched)]
        return parsed

    def block(self, block: dict[str, Any]) -> Block:
        parsed = Block([], [self.declare(argument["#"], argument["TT"]) for argument in block["args"]])
        for op in block["ops"]:
            if op["#"] == "p":
                self.weight(op)
                continue
            dialect, _, kind = op["#"].partition(".")
            kind = _PREFIXES.get(dialect, f"{dialect}.") + kind
            inputs: list[Any] = [self.operand(operand) or None for operand in op.get("I", ())]
            outputs: list[Any] = [self.declare(result["%"], result["TT"]) for result in op.get("O", ())]
            attributes = dict(op.get("A", ()))
            if kind in ("data", "feed"):
                self.program.inputs.append((str(attributes["name"]), outputs[0]))
            elif kind == "fetch":
                self.fetched.append((attributes["col"], str(attributes["name"]), self.operand(op["I"][0])))
            elif kind == "cf_yield":
                parsed.results = [self.operand(operand) for operand in op["I"]]
            elif kind != "builtin_shadow_output":
                name = f"{attributes.get('struct_name', '').lstrip('/')}{kind}.{outputs[0] if outputs else 0}"
                blocks = [self.block(inner) for region in op.get("regions", ()) for inner in region["blocks"]]
                if (kind.endswith("_") or kind == "array_pop") and not kind.endswith(_ONLY_STATE_IN_PLACE) and outputs:
                    # The result is the operand, changed: as in the legacy format, the op assigns to that variable.
                    self.aliases[outputs[0]] = outputs[0] = inputs[kind == "assign_out_"]
                if kind not in CONVERTERS and kind.removesuffix("_") in CONVERTERS:
                    kind = kind.removesuffix("_")
                parsed.ops.append(Op(kind, name, inputs, outputs, attributes, blocks))
        return parsed

    def weight(self, op: dict[str, Any]) -> None:
        value, name = self.declare(op["O"]["%"], op["O"]["TT"]), str(op["A"][3])
        if op.get("OA", [True])[0]:  # The others, such as an RNN's dropout state, have no record.
            self.program.weights[name] = self.program.declared[value]
            self.program.weight_names[value] = name

    def declare(self, value: int, kind: Any) -> int:
        if isinstance(kind, Declared):
            self.program.declared[value] = kind
        elif not isinstance(kind["#"], str):
            raise TypeError("a type has no name")
        return index(value)


def _attribute(attribute: dict[str, Any]) -> Any:
    if "VD" in attribute:
        return float(attribute["VD"])
    kind, value = attribute["#"], attribute.get("D")
    if kind == "0.a_array":
        return [_attribute(item) for item in attribute["D"]]
    if any(isinstance(n, int) and abs(n) > 2**63 for n in (value if isinstance(value, list) else [value])):
        raise OverflowError
    if kind == "1.a_dtype":
        return DTYPES.get(attribute["D"])
    return attribute["D"][1] if kind == "1.a_scalar" else value
