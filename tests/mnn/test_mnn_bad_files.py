"""Damaged and misleading .mnn files get a quick gf.Error, and never a traceback, a hang or a huge allocation."""

import random
import struct
import time
import tracemalloc

import mnn_nets
import numpy as np
import pytest
from op_cases import CASES

import graphferry as gf
from graphferry.mnn_format.codec import decode, encode
from graphferry.mnn_format.schema import ENUMS, TABLES, Table


def with_side_file(folder, location="", external=(0, 16)):
    net = mnn_nets.Net()
    weights = net.Const(main=Table("Blob", dims=[4], external=list(external)), side_file=location)
    return net.save(folder / "m.mnn", net.binary("ADD", net.input(net.normal(4)), weights))


@pytest.mark.parametrize("location", ["../other.bin", "sub/../../other.bin", "ABSOLUTE", "link.bin"])
def test_a_side_file_outside_the_folder(location, tmp_path):
    (outside := tmp_path / "other.bin").write_bytes(bytes(16))
    (folder := tmp_path / "model").mkdir()
    (folder / "link.bin").symlink_to(outside)
    with pytest.raises(gf.ModelError, match="outside its own folder"):
        gf.load(with_side_file(folder, location.replace("ABSOLUTE", str(outside))))


@pytest.mark.parametrize(("size", "cause"), [(None, "missing"), (8, "cut off")])
def test_a_side_file_that_is_missing_or_short(size, cause, tmp_path):
    if size:
        (tmp_path / "m.mnn.weight").write_bytes(bytes(size))
    with pytest.raises(gf.ModelError, match=cause):
        gf.load(with_side_file(tmp_path))


def test_every_unknown_op_is_named(tmp_path):
    net = mnn_nets.Net()
    x = net.input(net.normal(4))
    left = net.Extra(x, main=Table("Extra", type="IsNaN", engine="ONNX"), name="left")
    path = net.save(tmp_path / "m.mnn", net.TanH(net.op(9999, x, name="new\x1b")), net.Svd(x, name="svd"), left)
    with pytest.raises(gf.UnsupportedError, match="9999") as refusal:
        gf.load(path)
    assert {name for name, _, _ in refusal.value.nodes} == {"left", "new\x1b", "svd"}
    assert "\x1b" not in str(refusal.value)


def test_a_subgraph_that_calls_itself(tmp_path):
    net, inner = mnn_nets.Net(), mnn_nets.Net("inner")
    again = Table("If", then_graph="inner", else_graph="inner")
    net.call(inner, inner.If(1, main=again))
    with pytest.raises(gf.ModelError, match="without end"):
        gf.load(net.save(tmp_path / "m.mnn", net.If(net.input(np.int32([1])), main=again)))


ROWS = ("chain squeeze-excite", "attention block with padding", "gru", "if", "slice dynamic", "resize linear")
ROWS += ("deconv overlapping", "pool ceil dynamic", "top k", "pad modes", "conv deep with few pixels")


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    path, files = tmp_path_factory.mktemp("originals") / "m.mnn", []
    for case in (case for case in CASES if case.name in ROWS):
        gf.load(case.model()).save(path, precision="int8")
        files.append(path.read_bytes())
    for write in (write for write in mnn_nets.NETS if write not in (mnn_nets.pools, mnn_nets.resizes)):
        files.append((net := mnn_nets.Net()).save(path, *write(net)).read_bytes())
    return files


def test_a_cut_off_file(originals, tmp_path):
    for size in (0, 3, 40, len(originals[0]) // 2, len(originals[0]) - 30):
        (path := tmp_path / "m.mnn").write_bytes(originals[0][:size])
        with pytest.raises(gf.ModelError, match=r"cut off|empty"):
            gf.load(path)


ODD = [0, 1, -1, 2, 3, 7, -9, 255, 4096, 10**5, 10**7, 2**31 - 1, -(2**31)]


def mutated_bytes(data, r):
    data = bytearray(data)
    for _ in range(r.randint(1, 3)):
        place = r.randrange(len(data) - 4)
        if r.random() < 0.5:
            data[place] = r.randrange(256)
        else:
            struct.pack_into("<i", data, place & ~3, r.choice(ODD))
    return data


def tables(table):
    yield table
    for value in vars(table).values():
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, Table):
                yield from tables(item)


def mutated_fields(data, r):
    """The file stays well formed, so that the converters see the damage."""
    everything = list(tables(net := decode(data)))
    for table in r.sample(everything, r.randint(1, 2)):
        field = r.choice([field for field in TABLES[table.kind] if field.name != "tag"])
        value = getattr(table, field.name)
        if field.form == "one" and field.type in ENUMS:
            value = r.choice([*ENUMS[field.type].numbers, 99])
        elif field.form == "one":
            value = field.default if field.dtype is None else np.array(r.choice(ODD)).astype(field.dtype).item()
        elif field.dtype is not None and len(value) and r.random() < 0.7:
            value = np.array(value, field.dtype)
            value[r.randrange(min(len(value), 12))] = np.array(r.choice(ODD)).astype(field.dtype)
        else:
            value = value[: r.randrange(len(value) + 1)] if r.random() < 0.7 else [*value, *value]
        setattr(table, field.name, value)
    return encode(net)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("mutate", [mutated_bytes, mutated_fields])
@pytest.mark.parametrize("seeds", [range(110), pytest.param(range(110, 2000), marks=pytest.mark.slow)], ids=str)
def test_mutations(seeds, mutate, originals, tmp_path):
    path, refused = tmp_path / "m.mnn", 0
    tracemalloc.start(1)
    try:
        for seed in seeds:
            path.write_bytes(mutate(originals[seed % len(originals)], random.Random(seed)))
            tracemalloc.reset_peak()
            start = time.process_time()
            try:
                gf.load(path)
            except gf.Error:
                refused += 1
            assert time.process_time() - start < 10 and tracemalloc.get_traced_memory()[1] < 2**30, f"seed {seed}"
    finally:
        tracemalloc.stop()
    assert 0.05 < refused / len(seeds) < 0.95
