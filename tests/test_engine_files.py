"""Saving and loading .gfe files."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from onnx_graphs import assert_same, dense, f32, parse, saved, stock

import graphferry as gf
from graphferry import engine_file
from graphferry.backends.cuda.runtime.plan import Target

MODEL, X = dense(6), f32(3, 4)

# With no GPU, a stand-in takes the launches. The driver's own module is imported all the same.
LOAD_AND_RUN = """
import contextlib, sys, types, unittest.mock
import numpy as np
import graphferry as gf
import graphferry.backends.cuda.runtime.driver, graphferry.cli
from graphferry.backends.cuda.runtime.plan import Target

def allocate(size, pinned=False):
    return types.SimpleNamespace(size=size, pointer=0, host=np.zeros(max(size, 1), np.uint8))

if sys.argv[2].startswith('Target(name="Triton'):
    import graphferry.reloading
    gpu = unittest.mock.MagicMock(target=eval(sys.argv[2]), allocate=allocate)
    graphferry.reloading.open_device = lambda _: gpu
    graphferry.engine_file.runtime_stamp = graphferry.engine_file._stamp
print(gf.load_engine(sys.argv[1])(np.ones((5, 4), np.float32)).shape)
np.savez(inputs := sys.argv[1] + ".npz", x=np.ones((5, 4), np.float32))
with contextlib.redirect_stdout(sys.stderr):
    assert graphferry.cli.main(["run", sys.argv[1], "--input", inputs, "--output", inputs + ".out.npz"]) == 0
print(sorted({"torch", "triton", "onnx", "onnx_ir", "onnxruntime"} & set(sys.modules)))
"""


@pytest.fixture(autouse=True)
def stored_plans(monkeypatch):
    """The interpreter's plans stand in for a GPU's. Returns the function that normally keeps them out of files."""
    real = engine_file.runtime_stamp
    monkeypatch.setattr(engine_file, "runtime_stamp", engine_file._stamp)
    return real


@pytest.fixture
def file(cuda, tmp_path):
    gf.compile(MODEL, "cuda", example=(X,)).save(tmp_path / "m.gfe")
    return tmp_path / "m.gfe"


def edit_manifest(path, **changes):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members["engine.json"] = json.dumps(json.loads(members["engine.json"]) | changes)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def test_a_loaded_engine_compiles_nothing(file):
    built = gf.compile(MODEL, "cuda")
    for _ in range(2):
        with gf.load_engine(file) as engine:
            assert (engine.inputs, engine.outputs, engine.placement) == (built.inputs, built.outputs, built.placement)
            for x in (X, f32(70, 4)):
                assert_same([engine(x)], stock(MODEL, x))
            assert engine.compiles == 0
            engine.save(file)


def test_sizes_that_the_saved_plans_miss_are_built_from_the_graph(file):
    engine = gf.load_engine(file)
    file.unlink()
    assert engine(f32(0, 4)).shape == (0, 6) and engine.compiles == 1
    assert_same([engine(X)], stock(MODEL, X))


@pytest.mark.parametrize(("shapes", "plans"), [(None, 0), ({"x": "1:8x4"}, 1), ({"x": "3x4"}, 1)])
def test_an_engine_that_never_ran(shapes, plans, cuda, tmp_path):
    gf.compile(MODEL, "cuda", shapes=shapes).save(tmp_path / "m.gfe")
    engine = gf.load_engine(tmp_path / "m.gfe")
    assert_same([engine(X)], stock(MODEL, X))
    assert engine.compiles == 1 - plans


@pytest.mark.parametrize("backend", ["cuda", "onnxruntime"])
def test_an_engine_with_nodes_on_the_cpu(backend, cuda, tmp_path):
    model, x = parse("(float[N, 3, 3] x) => (float[N] y) { a = Tanh(x) y = Det(a) }"), f32(2, 3, 3)
    (built := gf.compile(model, backend)).save(tmp_path / "m.gfe")
    engine = gf.load_engine(tmp_path / "m.gfe")
    assert [segment.backend for segment in engine.placement] == [segment.backend for segment in built.placement]
    assert_same([engine(x)], stock(model, x))


def test_another_gpu_or_release_builds_again(file):
    edit_manifest(file, runtime=engine_file.runtime_stamp(Target("another", 80, 108, 166912)), plans=["unreadable"])
    engine = gf.load_engine(file)
    assert_same([engine(X)], stock(MODEL, X))
    assert engine.backend == "cuda" and engine.compiles == 1


def test_with_no_gpu_only_auto_falls_back(file, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(gf.BackendError, match="cuda backend needs"):
        gf.load_engine(file, device=99)
    edit_manifest(file, backend="auto")
    assert_same([gf.load_engine(file, device=99)(X)], stock(MODEL, X))


@pytest.mark.parametrize("where", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_stored_file_of_format_1(where):
    """Saved by 0.1.0 for `auto`, with a plan for sm_80. Later releases must open it, so never write it anew."""
    x, weights = f32(5, 4), np.arange(12, dtype=np.float32).reshape(4, 3) / 4 - 1
    with gf.load_engine(Path(__file__).parent / "data" / "format1.gfe") as engine:
        assert (engine.backend == "cuda") == (where == "gpu")
        assert [(spec.name, spec.shape) for spec in engine.outputs] == [("z", ("N", 3)), ("a", ("N", 4))]
        assert_same(engine(x), [np.maximum(x @ weights, 0), -x])


def test_python_source_is_neither_stored_nor_run(interpreter, stored_plans, tmp_path, monkeypatch):
    built = gf.compile(MODEL, "cuda", example=(X,))
    built.save(forged := tmp_path / "forged.gfe")
    monkeypatch.setattr(engine_file, "runtime_stamp", stored_plans)
    built.save(plain := tmp_path / "plain.gfe")
    assert b"def kernel" in forged.read_bytes() and b"def kernel" not in plain.read_bytes()
    for path in (forged, plain):
        engine = gf.load_engine(path)
        assert_same([engine(X)], stock(MODEL, X))
        assert engine.compiles == 1


def test_a_later_format_is_refused(file):
    edit_manifest(file, format=engine_file.FORMAT + 1)
    with pytest.raises(gf.ModelError, match="later release"):
        gf.load_engine(file)


def test_a_flipped_bit_is_refused_or_harmless(file):
    whole, want, refused = file.read_bytes(), gf.load_engine(file)(X), 0
    with zipfile.ZipFile(file) as archive:
        places = [*range(0, archive.start_dir, archive.start_dir // 60), *range(archive.start_dir, len(whole), 2)]
    for place in places:
        file.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << place % 7]) + whole[place + 1 :])
        try:
            engine = gf.load_engine(file)
            assert np.array_equal(engine(X), want)
            engine.save(file)  # This reads the graph too.
        except gf.ModelError:
            refused += 1
    assert refused > 60


def test_files_that_are_not_engines(file, tmp_path):
    whole = file.read_bytes()
    np.savez(tmp_path / "arrays.npz", x=X)
    for content in (b"", whole[:-1], whole[:200], MODEL.SerializeToString()):
        file.write_bytes(content)
        with pytest.raises(gf.ModelError, match="damaged, cut off, or not an engine"):
            gf.load_engine(file)
    for path in (tmp_path / "arrays.npz", tmp_path / "missing.gfe", tmp_path):
        with pytest.raises(gf.ModelError, match=path.name):
            gf.load_engine(path)


def test_where_an_engine_is_not_saved(tmp_path):
    source = saved(MODEL, tmp_path / "source.gfe")
    engine = gf.compile(source, "onnxruntime")
    for path, message in ((source, "source"), (tmp_path / "m.onnx", "as .gfe"), (tmp_path / "no/m.gfe", "no folder")):
        with pytest.raises(gf.InputError, match=message):
            engine.save(path)
    assert list(tmp_path.iterdir()) == [source] and source.read_bytes() == MODEL.SerializeToString()


def test_loading_imports_no_compiler(file):
    target = gf.load_engine(file).program.executors[0].device.target
    result = subprocess.run([sys.executable, "-c", LOAD_AND_RUN, file, repr(target)], capture_output=True, text=True)
    assert result.stdout.splitlines() == ["(5, 6)", "[]"], result.stderr
