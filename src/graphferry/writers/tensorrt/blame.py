"""Finds the nodes behind a failed build. TensorRT stops at the first, and its builder seldom names one."""

import bisect
from typing import Any

import numpy as np
import onnx_ir as ir

from graphferry.graph import subgraphs
from graphferry.partition import Part, as_model, operands
from graphferry.writers.tensorrt import api, profiles
from graphferry.writers.tensorrt.profiles import Profile


def each_alone(model: ir.Model, profile: Profile, known: api.Reasons) -> api.Reasons:
    """Builds each kind of node by itself, at the usual sizes. Returns the failures, and those that are `known`."""
    inner, found = profiles.derive(model, profile), dict(known)
    verdicts: dict[Any, tuple[str, str] | None] = {}
    for node in model.graph:
        read = list(dict.fromkeys(operands(node)))
        if node.name in found or any(x.dtype is None or x.shape is None for x in read):
            continue
        kind = (node.op_type, str(node.attributes), len(node.outputs), *map(_kind, read))
        if subgraphs(node) or kind not in verdicts:
            verdicts[kind] = _alone(model, node, [x for x in read if not x.is_initializer()], inner)
        if reason := verdicts[kind]:
            found[node.name or ""] = reason
    return found


def _kind(x: ir.Value) -> Any:
    small = x.const_value is not None and x.const_value.size < 9 and x.const_value.dtype.is_integer()
    return x.dtype, len(x.shape or ()), x.const_value.tobytes() if x.const_value and small else x.is_initializer()


def _alone(model: ir.Model, node: ir.Node, inputs: list[ir.Value], inner: Profile) -> tuple[str, str] | None:
    alone = as_model(model, Part([node], inputs=inputs, outputs=[y for y in node.outputs if y.name]))
    sized = all(x.name in inner.sizes for x in inputs)
    for x in list(alone.graph.inputs) if sized else ():
        assert x.name is not None and x.dtype is not None
        x.shape = ir.Shape(sizes := inner.sizes[x.name].usual)
        if x.name in inner.values and x.dtype.is_integer():
            x.const_value = ir.tensor(np.reshape(inner.values[x.name].usual, sizes).astype(x.dtype.numpy()))
            alone.graph.inputs.remove(x)
            alone.graph.register_initializer(x)
    ends = [x.dtype for x in (*alone.graph.inputs, *alone.graph.outputs)]
    if ir.DataType.INT8 in ends:  # A quantizer means nothing without its partner.
        return None
    return _failure(alone, Profile({}) if sized else None)


def _failure(model: ir.Model, profile: Profile | None) -> tuple[str, str] | None:
    try:
        api.build(model, profile)
    except api.Rejected as error:
        return next(iter(error.nodes.values()), (model.graph[-1].op_type, str(error)))
    except profiles.ValuesUnknown:
        pass
    return None


def first_failing(model: ir.Model, profile: Profile) -> ir.Node:
    """The node with which ever longer beginnings of the model stop building."""
    nodes = list(model.graph)

    def fails(last: int) -> bool:
        kept = set(nodes[: last + 1])
        ends = [y for node in nodes[: last + 1] for y in node.outputs if y.name and y.dtype != ir.DataType.INT8]
        ends = [y for y in ends if y.is_graph_output() or not kept.issuperset(y.consumers())]
        return bool(
            ends and _failure(as_model(model, Part(nodes[: last + 1], {}, [*model.graph.inputs], ends)), profile)
        )

    return nodes[bisect.bisect_left(range(len(nodes) - 1), True, key=fails)]
