"""Checks a node against ONNX's definition of its op."""

import functools
from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from graphferry.registry import Decline


@functools.cache
def find(op: str, version: int, domain: str = "") -> OpSchema:
    if not onnx.defs.has(op, version, domain):
        raise Decline(f"there is no such op in opset {version}")
    return onnx.defs.get_schema(op, version, domain)


def check_signature(node: ir.Node, schema: OpSchema) -> None:
    """Declines a node whose inputs, outputs or attributes aren't those of `schema`."""
    where = f"{schema.name}-{schema.since_version}"
    inputs = list(node.inputs)
    while inputs and inputs[-1] is None:
        inputs.pop()
    if not schema.min_input <= len(inputs) <= schema.max_input:
        raise Decline(f"{where} doesn't take {len(inputs)} input(s)")
    if not schema.min_output <= len(node.outputs) <= schema.max_output:
        raise Decline(f"{where} doesn't give {len(node.outputs)} output(s)")
    if None in inputs:
        for value, formal in zip(inputs, schema.inputs, strict=False):
            if value is None and formal.option == OpSchema.FormalParameterOption.Single:
                raise Decline(f"{where} needs its input {formal.name}")
    known: dict[str, Any] = schema.attributes
    for name, attribute in node.attributes.items():
        if name not in known:
            raise Decline(f"{where} has no attribute {name}")
        if int(attribute.type) != int(known[name].type):
            raise Decline(f"attribute {name} of {where} must be of type {known[name].type.name}")
    if missing := [name for name, formal in known.items() if formal.required and name not in node.attributes]:
        raise Decline(f"{where} needs its attribute {missing[0]}")


def fit_to_previous(node: ir.Node, schema: OpSchema, target: int) -> None:
    """Makes a node of `schema` one of the op's previous version, if it uses nothing that `schema` added."""
    if not onnx.defs.has(node.op_type, schema.since_version - 1):
        raise Decline(f"this op came with opset {schema.since_version} and has no exact form in opset {target}")
    previous = find(node.op_type, schema.since_version - 1)
    for name in node.attributes.keys() - previous.attributes.keys():
        default = schema.attributes[name].default_value
        if not default.name or ir.serde.deserialize_attribute(default).value != node.attributes[name].value:
            raise Decline(f"attribute {name} needs opset {schema.since_version}")
        del node.attributes[name]
    check_signature(node, previous)
    _check_types(node, previous, schema.since_version)
    while node.inputs and node.inputs[-1] is None:
        node.resize_inputs(len(node.inputs) - 1)


def _check_types(node: ir.Node, schema: OpSchema, needed: int) -> None:
    bound: dict[str, str] = {}
    sides: list[tuple[Sequence[ir.Value | None], Sequence[OpSchema.FormalParameter]]]
    sides = [(node.inputs, schema.inputs), (node.outputs, schema.outputs)]
    for values, formals in sides:
        for index, value in enumerate(values):
            if value is None or value.type is None:
                continue
            formal, name = formals[min(index, len(formals) - 1)], _type_name(value.type)
            if name not in formal.types:
                raise Decline(f"{name} as {formal.name} needs opset {needed}")
            if formal.is_homogeneous and bound.setdefault(formal.type_str, name) != name:
                raise Decline(f"mixing {bound[formal.type_str]} and {name} needs opset {needed}")


def _type_name(type_: Any) -> str:
    if isinstance(type_, ir.SequenceType | ir.OptionalType):
        return f"{'seq' if isinstance(type_, ir.SequenceType) else 'optional'}({_type_name(type_.elem_type)})"
    return f"tensor({type_.dtype.name.lower()})"
