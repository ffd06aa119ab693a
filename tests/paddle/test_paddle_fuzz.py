"""A damaged graph gives a model or an error of ours, and quickly."""

import json
import random
import shutil
import time

import pytest
from oracle.case import FORMATS
from oracle.tables import OPS
from paddle_files import perceptron

import graphferry as gf
from graphferry.readers.paddle import locate
from graphferry.readers.paddle.schema import ProgramDesc

NUMBERS = [0, 1, -1, 2, 3, -7, 64, 10**6, 2**31 - 1, -(2**31)]
ODD = [*NUMBERS, 2**70, 0.5, float("nan"), float("inf"), None, True, "", "x", [], [[]], {}]


def places(item):
    """Each (container, key) in a JSON document."""
    for key in list(item) if isinstance(item, dict) else range(len(item)):
        yield item, key
        if isinstance(item[key], dict | list):
            yield from places(item[key])


def mutated_json(data, r):
    document = json.loads(data)
    found = list(places(document))
    container, key = r.choice(r.choice([found, [(c, k) for c, k in found if type(c[k]) is int]]))
    if (way := r.random()) < 0.1:
        del container[key]
    elif way < 0.4:
        container[key] = json.loads(json.dumps(r.choice([c[k] for c, k in found if k == key])))
    else:
        container[key] = r.choice(NUMBERS if way < 0.8 else ODD)
    return json.dumps(document).encode()


def fields(message):
    """Each (message, field) that is set, but for the call stacks, which nothing reads."""
    for field, value in message.ListFields() if getattr(message, "name", "") != "op_callstack" else ():
        yield message, field
        if field.message_type:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from fields(inner)


def mutated_protobuf(data, r):
    program = ProgramDesc.FromString(data)
    found = list(fields(program))
    message, field = r.choice(found)
    value, like = getattr(message, field.name), getattr(r.choice([m for m, f in found if f is field]), field.name)
    if hasattr(value, "ListFields") or r.random() < 0.1:
        message.ClearField(field.name)
    elif isinstance(value, int | float | str):
        setattr(message, field.name, like if isinstance(value, str) else type(value)(r.choice(NUMBERS)))
    elif field.message_type or r.random() < 0.3:
        del value[r.randrange(len(value))]
    else:
        new = r.choice(like) if isinstance(value[0], str) else type(value[0])(r.choice(NUMBERS))
        value[r.randrange(len(value))] = new
    return program.SerializeToString()


def refusals(folder, scratch, seeds):
    files = locate(shutil.copytree(folder, scratch / folder.name))
    original, count = files.graph.read_bytes(), 0
    for seed in seeds:
        files.graph.write_bytes((mutated_json if files.is_pir else mutated_protobuf)(original, random.Random(seed)))
        start = time.process_time()
        try:
            gf.load(files.graph).save(scratch / "model.onnx")
        except gf.Error:
            count += 1
        assert time.process_time() - start < 3, f"seed {seed} of {folder}"
    return count


def test_mutated_perceptron(tmp_path):
    (folder := tmp_path / "source" / "model").mkdir(parents=True)
    assert 50 < refusals(perceptron(folder, 2, 4).parent, tmp_path, range(300)) < 300


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(
    ("cases", "count"), [pytest.param(OPS, 1, id="once"), pytest.param(OPS, 20, id="often", marks=pytest.mark.slow)]
)
def test_mutated_op_table(cases, count, kind, recorded, tmp_path):
    folders = [recorded(case, kind) for case in cases if kind in case.formats]
    refused = sum(refusals(path, tmp_path, range(i * count, (i + 1) * count)) for i, path in enumerate(folders))
    assert 0.1 < refused / (count * len(folders)) < 0.9
