"""Names, structures and sizes of inputs and outputs; modules that are left as they were; and files that are refused."""

import copy
import json
import math
import pickle
import zipfile

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_checks import Call, assert_close, assert_matches, exported_file, scripted_file, traced_file
from torch_op_cases import seeded

import graphferry as gf
from graphferry.cli import main


class Nested(nn.Module):
    def forward(self, z, pair: list[Tensor], mask: Tensor | None = None, scale: float = 2.0):
        y = z * scale + pair[0]
        return {"z2": y if mask is None else y * mask, "a": pair[1], "again": y}


def nested_inputs(rows):
    return {"z": torch.randn(rows, 3), "pair": [torch.randn(rows, 3), torch.randn(2)], "mask": torch.randn(rows, 1)}


@pytest.mark.parametrize("route", ["module", "compiled", "script", "script file", "program", "pt2"])
def test_names_come_from_the_signature(route, tmp_path):
    module, example = Nested(), nested_inputs(4)
    source = {"module": module, "compiled": torch.compile(module)}.get(route)
    if route.startswith("script"):
        source = torch.jit.script(module) if route == "script" else scripted_file(module, tmp_path)
    elif source is None:
        rows = {0: torch.export.Dim("rows")}
        keywords, sizes = {"mask": example["mask"]}, {"z": rows, "pair": [rows, None], "mask": rows}
        source = torch.export.export(module, (example["z"], example["pair"]), keywords, dynamic_shapes=sizes)
        if route == "pt2":
            torch.export.save(source, source := tmp_path / "m.pt2")
    with gf.compile(source, "onnxruntime", example=example) as engine:
        assert [x.name for x in engine.inputs] == ["z", "pair_0", "pair_1", "mask"]
        other = nested_inputs(7)
        got = engine.run(
            {"mask": other["mask"], "z": other["z"], "pair_0": other["pair"][0], "pair_1": other["pair"][1]}
        )
    assert list(got) == ["z2", "a", "again"]
    assert_close(list(got.values()), module(**other))


def test_a_size_that_the_code_reads_as_a_number_is_fixed():
    model = gf.load(Call(lambda x: sum(x[i] for i in range(x.shape[0]))), (torch.ones(3, 4),))
    assert model.inputs[0].shape == (3, "xs_0_dim1")
    with pytest.raises(gf.InputError, match="must have shape"):
        gf.compile(model, "onnxruntime")(np.ones((4, 4), np.float32))


@pytest.mark.parametrize("backend", ["onnxruntime", "cuda"])
@pytest.mark.parametrize("route", ["module", "pt2"])
def test_the_other_side_of_a_test_on_sizes_is_an_error(route, backend, tmp_path, interpreter):
    module, example = Call(lambda x: x * 2 if x.shape[1] > 5 else -x), [torch.randn(2, 8)]
    source = module if route == "module" else exported_file(module, example, tmp_path)
    model = assert_matches(source, module, example, [torch.randn(3, 6)], backend=backend)
    with pytest.raises(gf.Error, match=r"the model needs .*xs_0_dim1"):
        gf.compile(model, backend)(np.ones((2, 5), np.float32))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.squeeze(),
        lambda x: x.squeeze(0).sum(0),
        lambda x: x * 2 if x.shape[0] == 1 else x,
        lambda x: x + 1 if x.shape[0] > 1 else x,
        lambda x: x + torch.ones(3, 1),
        lambda x: x.expand(5, -1) if len(x) == 1 else x,
        lambda x: x[:2] + x[-2:].sum(0) * x[:3].shape[0],
        lambda x: torch.cat(x.chunk(3)[::-1]),
        lambda x: torch.cat(x.split(2)[::-1]),
        lambda x: x.view(1, -1).softmax(1),
        lambda x: x[1:].sum(0) + x[:-1].numel(),
        lambda x: F.interpolate(x[None, None], scale_factor=1.5, mode="bilinear"),
    ],
)
@pytest.mark.parametrize("first", [1, 3])
def test_no_size_gives_a_wrong_answer(function, first):
    def fresh(x):
        return function(x.clone())

    engine, passed = gf.compile(Call(fresh), "onnxruntime", example=(torch.randn(first, 4),), threads=1), []
    for rows in range(1, 8):
        x = torch.randn(rows, 4)
        try:
            got = engine(x)
        except gf.Error:
            continue
        assert_close([got], fresh(x))
        passed.append(rows)
    assert first in passed


def rounded_sizes(x):
    n = x.size(1)
    sizes = [n / 10 / 0.1 + 1, (n + 0.1 + 0.2) * 10, n * 0.1 * 3 * 10, (n / 3 - 0.2) * 15, n * 0.3 * (n * 0.1) * 100]
    return [torch.ones(math.floor(size)) for size in sizes]


@pytest.mark.parametrize("route", [Call, torch.jit.script], ids=["live", "scripted"])
def test_float_arithmetic_on_sizes_keeps_its_order(route):
    assert_matches(route(rounded_sizes), rounded_sizes, *([torch.ones(2, n)] for n in range(2, 60)))


def test_long_chains_of_padding_stay_dynamic():
    def function(x):
        for window in (3, 2, 3, 2, 3, 2):
            rows = x.shape[1] + (window - x.shape[1] % window) % window
            padded = F.pad(x, (0, rows - x.shape[1])).view(x.shape[0], rows // window, window)
            x = F.avg_pool1d(padded.softmax(2).flatten(1), 2, 2, 1)
        return x

    assert_matches(Call(function), function, [torch.randn(1, 200)], [torch.randn(3, 331)], [torch.randn(2, 97)])


def test_a_transformer_with_a_mask():
    model = seeded(nn.Transformer, 4, 2, 1, 1, 8, batch_first=True)
    module = Call(lambda x: model(x, x, tgt_mask=model.generate_square_subsequent_mask(x.shape[1])))
    assert_matches(module, module, [torch.randn(2, 5, 4)], [torch.randn(3, 7, 4)])


def test_views_of_weights():
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.randn(1, 9, 2))

        def forward(self, x):
            return x + self.table[:, : x.shape[1]]

    module = Positions()
    assert_matches(module, module, [torch.randn(1, 4, 2)], [torch.randn(3, 9, 2)])


def test_a_module_in_training_mode_is_read_in_evaluation_mode_and_left_alone():
    module = nn.Sequential(seeded(nn.Conv2d, 3, 4, 3), seeded(nn.BatchNorm2d, 4), nn.Dropout(), nn.Dropout()).train()
    module[3].eval()
    before, x = copy.deepcopy(module), torch.randn(2, 3, 5, 5)
    for source in (module, torch.jit.script(module)):
        model = assert_matches(source, copy.deepcopy(module).eval(), [x])
        assert gf.verify(model).status == "passed"
        assert [part.training for part in source.modules()] == [True, True, True, True, False]
        assert all(torch.equal(value, before.state_dict()[name]) for name, value in source.state_dict().items())
    with torch.no_grad():
        module[0].weight.zero_()
    assert_close([gf.compile(model, "onnxruntime")(x)], before.eval()(x))


@pytest.mark.parametrize("save", [traced_file, exported_file])
def test_a_file_saved_in_training_mode_says_so(save, tmp_path):
    path = save(nn.BatchNorm1d(3).train(), [torch.randn(4, 3)], tmp_path)
    with pytest.raises(gf.Error, match=r"eval\(\)|training mode"):
        gf.load(path, (torch.randn(4, 3),))


def test_every_unsupported_op_is_named_at_once():
    with pytest.raises(gf.UnsupportedError) as raised:
        gf.load(Call(lambda x: torch.linalg.matrix_exp(x).relu().lgamma()), (torch.randn(3, 3),))
    assert [op for _, op, _ in raised.value.nodes] == ["aten::linalg_matrix_exp", "aten::lgamma"]


@pytest.mark.parametrize(
    ("example", "message"),
    [
        (None, "needs an example.*--input"),
        ((), "missing input 'input'"),
        ({"x": np.ones((1, 3), np.float32)}, "missing input 'input'"),
        ((np.ones(3), np.ones(3)), "got 2 input"),
        ((np.ones((1, 5), np.float32),), "can't apply"),
        ((np.ones((1, 3)),), "float64"),
        (("text",), "can't be made a tensor"),
    ],
)
def test_a_missing_or_wrong_example(example, message, tmp_path):
    with pytest.raises(gf.Error, match=message):
        gf.load(scripted_file(nn.Linear(3, 2), tmp_path), example)


@pytest.mark.parametrize("save", [traced_file, exported_file, lambda module, _, folder: scripted_file(module, folder)])
def test_the_commands(save, tmp_path, capsys):
    module, x = seeded(nn.Linear, 3, 20), torch.randn(2, 3)
    (folder := tmp_path / "模型 folder").mkdir()
    path = save(module, [x], tmp_path).rename(folder / "MODEL.PT")
    np.savez(tmp_path / "in.npz", input=x.numpy())
    assert main(["convert", str(folder), str(tmp_path / "m.onnx"), "--input", str(tmp_path / "in.npz")]) == 0
    assert "the source in PyTorch" in capsys.readouterr().out
    assert_matches(tmp_path / "m.onnx", module, [torch.randn(5, 3)])
    assert main(["verify", str(path), "--shape", "input=1:4x3"]) == 0
    assert str(tmp_path).encode() not in (tmp_path / "m.onnx").read_bytes()


class Marker:
    """Makes a file if it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("kind", ["state_dict", "module"])
def test_a_checkpoint_is_named_and_never_unpickled(kind, zipped, tmp_path):
    module = nn.Linear(2, 2)
    module.extra = Marker(tmp_path / "ran")
    content = module if kind == "module" else module.state_dict() | {"extra": module.extra}
    torch.save(content, tmp_path / "m.pt", _use_new_zipfile_serialization=zipped)
    with pytest.raises(gf.ModelError, match=r"checkpoint.*torch\.export"):
        gf.load(tmp_path / "m.pt")
    assert not (tmp_path / "ran").exists()


def edited(path, part, change):
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(target := path.with_name("edited.pt2"), "w") as new:
        assert any(part in name for name in old.namelist())
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if part in name else old.read(name))
    return target


def test_nothing_in_a_pt2_file_is_unpickled_or_run(tmp_path):
    module, inputs, marker = seeded(nn.Linear, 3, 2), [torch.randn(4, 3)], tmp_path / "ran"
    path, code = exported_file(module, inputs, tmp_path), f"open({str(marker)!r}, 'w')"
    assert_matches(edited(path, "sample_inputs", lambda _: pickle.dumps(Marker(marker))), module, inputs, example=False)

    def with_guard(text):
        return json.dumps(json.loads(text) | {"guards_code": [code]})

    assert assert_matches(edited(path, "models/model.json", with_guard), module, inputs).inputs[0].shape == (4, 3)
    with pytest.raises(gf.ModelError, match="'weight' as a pickled object"):
        gf.load(
            edited(path, "weights_config", lambda text: text.replace(b'"use_pickle": false', b'"use_pickle": true'))
        )
    assert not marker.exists()


@pytest.mark.parametrize("save", [traced_file, exported_file])
def test_damaged_files(save, tmp_path):
    path = save(nn.Linear(30, 20), [torch.randn(4, 30)], tmp_path)
    part = "data/0" if save is traced_file else "weights/weight_0"
    with pytest.raises(gf.ModelError, match=r"damaged|cannot load"):
        gf.load(edited(path, "data.pkl" if save is traced_file else "model.json", lambda data: data[:40]))
    whole = path.read_bytes()
    place = whole.index(zipfile.ZipFile(path).read(f"{path.stem}/{'' if save is traced_file else 'data/'}{part}")) + 9
    path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
    with pytest.raises(gf.ModelError, match="damaged"):
        gf.load(path)
    path.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(gf.ModelError, match="cut off"):
        gf.load(path)


@pytest.mark.parametrize("part", ["data/0", "data/1", "constants/0"])
def test_a_short_weight_with_a_right_checksum(part, tmp_path):
    linear, scale = nn.Linear(30, 20).half(), torch.rand(20)
    module = nn.Sequential(linear, Call(lambda x: x * scale))
    path = traced_file(module, [torch.randn(4, 30).half()], tmp_path)
    with pytest.raises(gf.ModelError, match=rf"damaged \(traced/{part} has \d+ of its \d+ bytes"):
        gf.load(edited(path, part, lambda data: data[:-2]))


def test_ops_are_listed(capsys):
    assert main(["ops", "--json"]) == 0
    assert {"amax", "max_pool2d", "torchvision::nms"} <= set(json.loads(capsys.readouterr().out)["torch"])
