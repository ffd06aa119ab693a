"""Parses the protobuf graph of Paddle 1.x and 2.x."""

from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from graphferry.graph import custom
from graphferry.readers.paddle.converters import SIGNATURES, Signature
from graphferry.readers.paddle.files import damaged
from graphferry.readers.paddle.program import DTYPES, Block, Declared, Name, Op, Program
from graphferry.readers.paddle.schema import ProgramDesc

_TENSOR, _ARRAY = 7, 13
_TRAINING_SLOTS = {"MomentumTensor", "InAccum", "InState", "Iter"}
_FUSIONS = ("fuse_", "fused_", "padding_weights")
# The field that holds an attribute's value, by the attribute's kind.
_FIELDS = "i f s ints floats strings b bools block l blocks longs doubles var vars d scalar scalars".split()  # noqa: SIM905
# Names that PIR gave to a different op.
_RENAMED = {
    "sum": "add_n",
    "mean": "mean_all",
    "flatten": "flatten2",
    **{name: f"legacy_{name}" for name in ("expand", "expand_as", "one_hot")},
    **{f"{kind}_interp": "legacy_interp" for kind in ("nearest", "linear", "bilinear", "bicubic", "trilinear")},
}


def parse(path: Path) -> Program:
    try:
        return _program(ProgramDesc.FromString(path.read_bytes()))
    except (DecodeError, LookupError, ValueError, TypeError, RecursionError) as error:
        raise damaged(path, "is cut off, damaged or not a Paddle inference model") from error


def _program(proto: Any) -> Program:
    declared: dict[Name, Declared] = {}
    weights: dict[str, Declared] = {}
    lists: set[Name] = set()
    for variable in (variable for block in proto.blocks for variable in block.vars):
        kind = variable.type.kind
        if kind in (_TENSOR, _ARRAY):
            desc = (variable.type.tensor if kind == _TENSOR else variable.type.array).desc
            declared.setdefault(variable.name, Declared(DTYPES.get(desc.dtype), tuple(desc.dims)))
            if kind == _ARRAY:
                lists.add(variable.name)
            elif variable.persistable:
                weights[variable.name] = Declared(DTYPES[desc.dtype], tuple(desc.dims))

    def ends(kind: str, side: str) -> list[tuple[str, Name]]:
        ops = [op for op in proto.blocks[0].ops if op.type == kind]
        ops.sort(key=lambda op: next((a.i for a in op.attributes if a.name == "col"), 0))
        return [(name, name) for op in ops for name in getattr(op, side)[0].variables]

    inputs, outputs = ends("feed", "outputs"), ends("fetch", "inputs")
    if not outputs:
        raise ValueError("no fetch op")
    version = divmod(proto.version.version // 1000, 1000)
    return Program(_block(proto, 0), declared, inputs, outputs, weights, {n: n for n in weights}, version, False, lists)


def _block(proto: Any, index: int) -> Block:
    return Block([_op(proto, op) for op in proto.blocks[index].ops if op.type not in ("feed", "fetch")])


def _op(proto: Any, op: Any) -> Op:
    kind = _RENAMED.get(op.type, op.type)
    inputs = {slot.name: list(slot.variables) for slot in op.inputs}
    outputs = {slot.name: list(slot.variables) for slot in op.outputs}
    written = [name for names in outputs.values() for name in names]
    if kind not in SIGNATURES and (definition := custom.find(op.type, any_domain=True)):
        return _custom(op, definition, inputs, outputs)
    if (signature := SIGNATURES.get(kind)) is None:
        read = [name for names in inputs.values() for name in names]
        return Op(op.type, written[0] if written else op.type, [*read], [*written], {})

    operands = [_pick(outputs | inputs, slots) for slots in signature.inputs]
    results = [_pick(outputs, slots) for slots in signature.outputs]
    attributes, blocks = {}, []
    for attribute in op.attributes:
        name, field = signature.renamed.get(attribute.name, attribute.name), _FIELDS[attribute.kind]
        if field == "block":
            blocks.append(_block(proto, attribute.block))
        elif field in ("var", "vars") and name in signature.positional:
            operands[signature.positional.index(name)] = attribute.var or list(attribute.vars)
        elif name in signature.parameters and (value := _value(field, getattr(attribute, field))) != []:
            attributes[name] = DTYPES.get(value) if name == "dtype" else value
        elif name in signature.parameters:
            attributes.setdefault(name, [])  # Of several lists with one meaning, all but one are empty.
    first = results[0] if results and isinstance(results[0], str) else next(iter(written), op.type)
    return Op(kind, first, operands, results, attributes, blocks, _fault(op, signature))


def _custom(op: Any, definition: custom.CustomOp, inputs: dict[str, list[Any]], outputs: dict[str, list[Any]]) -> Op:
    """The file lists an op's slots by name, not in the order that the op declares them."""
    sides, fault = [list(inputs), list(outputs)], ""
    told = [side.split() for side in (definition.slots or "").split("->")]
    if [*map(sorted, told)] == [*map(sorted, sides)]:
        sides = told
    elif max(map(len, sides)) > 1:
        fault = f"give its custom op these slots in the right order: slots='{' -> '.join(map(' '.join, sides))}'"
    read = [name for slot in sides[0] for name in inputs[slot] or [None]]
    written = [name for slot in sides[1] for name in outputs[slot]]
    attributes = {a.name: _value(_FIELDS[a.kind], getattr(a, _FIELDS[a.kind])) for a in op.attributes}
    return Op(op.type, written[0] if written else op.type, read, written, attributes, [], fault)


def _fault(op: Any, signature: Signature) -> str:
    """Paddle's optimiser folds work into ordinary ops, through slots and attributes that converters don't read."""
    read = {slot.rstrip("*") for slots in signature.inputs for slot in slots} | _TRAINING_SLOTS
    extras = [slot.name for slot in op.inputs if slot.variables and slot.name not in read]
    extras += [a.name for a in op.attributes if a.name.startswith(_FUSIONS) and (a.b or a.s or a.ints)]
    return f"its {', '.join(extras)} is not supported; use the model as saved, before optimisation" if extras else ""


def _pick(filled: dict[str, list[Any]], slots: list[str]) -> Name | list[Name] | None:
    for slot in slots:
        if names := filled.get(slot.rstrip("*")):
            return names if slot.endswith("*") else names[0]
    return None


def _value(field: str, value: Any) -> Any:
    if field == "scalar":
        return (value.b, value.i, value.r, complex(value.c.real, value.c.imag))[value.kind - 1]
    if field == "scalars":
        return [_value("scalar", item) for item in value]
    return value if isinstance(value, int | float | str) else list(value)
