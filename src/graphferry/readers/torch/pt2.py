"""Reads a .pt2 file. PyTorch's own loader isn't used, as it unpickles objects and runs text from the file."""

import functools
import json
import zipfile
import zlib
from pathlib import Path
from typing import Any

import torch
from torch._export.serde import serialize

from graphferry.errors import ModelError
from graphferry.readers.torch import control
from graphferry.readers.torch.exported import FUNCTIONS, Declared, assemble, evaluate, named_arguments, stateful
from graphferry.readers.torch.program import Program
from graphferry.registry import Decline

_SCHEMA = 8
_ENUMS = {
    "as_scalar_type": serialize._SERIALIZE_TO_TORCH_DTYPE,
    "as_layout": serialize._SERIALIZE_TO_TORCH_LAYOUT,
    "as_memory_format": serialize._SERIALIZE_TO_TORCH_MEMORY_FORMAT,
}
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    LookupError,
    ValueError,
    TypeError,
    AttributeError,
    RuntimeError,
    SyntaxError,
)


def read(path: Path, example: Any) -> Program:
    try:
        with zipfile.ZipFile(path) as archive:
            return _program(path, archive, example)
    except _DAMAGE as error:
        raise ModelError(f"{path} is a damaged .pt2 file ({type(error).__name__}: {error})") from error


def _program(path: Path, archive: zipfile.ZipFile, example: Any) -> Program:
    entries = {name.split("/", 1)[-1]: name for name in archive.namelist()}
    models = [name[7:-5] for name in entries if name.startswith("models/") and name.endswith(".json")]
    if not models:
        raise ModelError(f"{path} holds no exported program; one compiled by AOTInductor can't be read")
    if len(models) > 1 and "model" not in models:
        raise ModelError(f"{path} holds several programs ({', '.join(models)}); save one with torch.export.save")
    model = "model" if "model" in models else models[0]
    saved = json.loads(archive.read(entries[f"models/{model}.json"]))
    lists = {kind: f"data/{kind}/{model}_{kind}_config.json" for kind in ("weights", "constants")}
    if saved["schema_version"]["major"] != _SCHEMA or lists["weights"] not in entries:
        raise ModelError(f"{path} is from torch {saved.get('torch_version')}; save it again with 2.11 or later")

    state = {}
    for kind, listing in lists.items():
        for name, entry in json.loads(archive.read(entries[listing]))["config"].items():
            if entry["use_pickle"]:
                raise ModelError(f"{path} holds {name!r} as a pickled object, and nothing is ever unpickled")
            state[name] = _tensor(archive.read(entries[f"data/{kind}/{entry['path_name']}"]), entry["tensor_meta"])

    module = saved["graph_module"]
    graph, signature = module["graph"], module["module_call_graph"][0]["signature"]
    specs = [_only(spec) for spec in module["signature"]["input_specs"]]
    held = [next((state[x] for key, x in spec.items() if key.endswith("_name")), None) for _, spec in specs]
    kinds = [_only(spec) for spec in module["signature"]["output_specs"]]
    for kind, spec in kinds:
        if kind in ("buffer_mutation", "parameter_mutation"):
            raise stateful(spec.get("buffer_name") or spec["parameter_name"])
    users = (_declared(graph, x) for x, weight in zip(graph["inputs"], held, strict=True) if weight is None)
    fields = module.get("treespec_namedtuple_fields", {})
    args, kwargs = _unflatten(json.loads(signature["in_spec"])[1], users, fields)

    def run(recorder: Any, flat: list[Any]) -> Any:
        rest = iter(flat)
        results = _run(recorder, graph, *(next(rest) if weight is None else weight for weight in held))
        wanted = (y for y, (kind, _) in zip(results, kinds, strict=True) if kind == "user_output")
        return _unflatten(json.loads(signature["out_spec"])[1], wanted, fields)

    ranges = {name: (limits["min_val"], limits["max_val"]) for name, limits in saved["range_constraints"].items()}
    arguments = named_arguments(args, kwargs, signature.get("forward_arg_names"))
    return assemble(arguments, ranges, saved.get("guards_code", []), run, state, example)


def _only(union: dict[str, Any]) -> tuple[str, Any]:
    [(kind, content)] = union.items()
    return kind, content


def _tensor(data: bytes, meta: dict[str, Any]) -> torch.Tensor:
    dtype = _ENUMS["as_scalar_type"][meta["dtype"]]
    flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
    sizes, strides = ([n["as_int"] for n in meta[key]] for key in ("sizes", "strides"))
    return flat.as_strided(sizes, strides, meta["storage_offset"]["as_int"])


def _declared(graph: dict[str, Any], argument: dict[str, Any]) -> Any:
    kind, content = _only(argument)
    if kind == "as_sym_int":
        return Declared(torch.int64, [], is_number=True)
    if kind != "as_tensor":
        return _argument(None, {}, argument)
    meta = graph["tensor_values"][content["name"]]
    return Declared(_ENUMS["as_scalar_type"][meta["dtype"]], [*map(_size, meta["sizes"])])


def _size(size: dict[str, Any]) -> Any:
    if "as_int" in size:
        return size["as_int"]
    hint = int(size["as_expr"]["hint"]["as_int"])
    try:
        return evaluate(size["as_expr"]["expr_str"], {}), hint
    except (ValueError, LookupError):
        return hint


def _unflatten(spec: dict[str, Any], leaves: Any, fields: dict[str, Any]) -> Any:
    """Whatever has names for its parts becomes a dict, and the rest a list."""
    if spec["type"] is None:
        return next(leaves)
    parts = [_unflatten(child, leaves, fields) for child in spec["children_spec"]]
    if spec["type"] == "collections.namedtuple":
        return dict(zip(fields[spec["context"]]["field_names"], parts, strict=True))
    keys = json.loads(spec["context"]) if isinstance(spec["context"], str) else None
    keys = keys[0] if isinstance(keys, list) and keys and isinstance(keys[0], list) else keys  # a dataclass's
    return dict(zip(keys, parts, strict=True)) if isinstance(keys, list) and len(keys) == len(parts) else parts


def _run(recorder: Any, graph: dict[str, Any], *arguments: Any) -> list[Any]:
    variables: dict[str, Any] = {}
    _assign(variables, graph["inputs"], arguments)
    for node in graph["nodes"]:
        given = {index: _argument(recorder, variables, x["arg"]) for index, x in enumerate(node["inputs"])}
        kwargs = {x["name"]: given.pop(index) for index, x in enumerate(node["inputs"]) if x.get("kind") == 2}
        result = _function(recorder, node["target"])(*given.values(), **kwargs)
        outputs = node["outputs"]
        single = len(outputs) == 1 and (not isinstance(result, tuple | list) or "as_tensors" in outputs[0])
        _assign(variables, outputs, [result] if single else result or ())
    return [_argument(recorder, variables, y) for y in graph["outputs"]]


def _assign(variables: dict[str, Any], targets: list[dict[str, Any]], values: Any) -> None:
    for target, value in zip(targets, values, strict=False):
        kind, content = _only(target)
        if kind == "as_tensors":
            variables.update(zip((each["name"] for each in content), value, strict=True))
        elif isinstance(content, dict):
            variables[content.get("name") or content.get("as_name", "")] = value


def _argument(recorder: Any, variables: dict[str, Any], x: Any) -> Any:
    if isinstance(x, list):
        return [_argument(recorder, variables, item) for item in x]
    if not isinstance(x, dict):
        return x
    kind, content = _only(x)
    if kind in ("name", "as_name"):
        return variables[content]
    if kind in _ENUMS:
        return _ENUMS[kind][content]
    if kind in ("as_float", "as_floats"):  # Infinities and NaN are written as text.
        return float(content) if kind == "as_float" else [*map(float, content)]
    if kind == "as_graph":
        return functools.partial(_run, recorder, content["graph"])
    if kind in ("as_complex", "as_custom_obj", "as_operator", "as_string_to_argument"):
        raise Decline(f"it takes an argument of the kind {kind[3:]}")
    return (
        None
        if kind == "as_none"
        else torch.device("cpu")
        if kind == "as_device"
        else _argument(recorder, variables, content)
    )


def _function(recorder: Any, target: str) -> Any:
    match target.split("."):
        case ["torch", "ops", "higher_order", name]:
            return functools.partial(control.higher_order, recorder, name)
        case ["torch", "ops", namespace, name, overload]:
            return find_op(namespace, name, overload)
    if "." not in target or target not in FUNCTIONS:
        raise Decline(f"it calls {target}")
    return FUNCTIONS[target]


def find_op(namespace: str, name: str, overload: str) -> Any:
    op = getattr(getattr(getattr(torch.ops, namespace, None), name, None), overload, None)
    if not isinstance(op, torch._ops.OpOverload):
        raise Decline(f"{namespace}::{name} is not registered: import the library that defines it first")
    if name == "from_file" or not torch._C._dispatch_has_kernel(op.name()):  # It would act at once.
        raise Decline(f"{namespace}::{name} is not supported")
    return op
