"""The parts of the GPU benchmark that decide whether its ratios can be believed."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import graphferry as gf
from graphferry.accuracy import TOLERANCES, compare

torch = pytest.importorskip("torch")
ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

from benchmarks import models, report, translation  # noqa: E402


@pytest.mark.parametrize("name", ["ppocrv4_det", "ppocrv4_rec"])
@pytest.mark.parametrize("size", [0, 1])
def test_ocr_peer_matches_the_recorded_outputs(test_data, name, size):
    folder = test_data / "models/paddle" / name
    inputs = dict(np.load(folder / f"inputs{size}.npz"))
    model = gf.load(folder, shapes=models.fixed_shapes(inputs))
    got = translation.to_torch(model.graph)(*map(torch.from_numpy, inputs.values()))
    (want,) = np.load(folder / f"expected{size}.npz").values()
    assert compare(got.numpy(), want, TOLERANCES["fp32"])


def test_a_faulty_case_gets_no_ratio():
    common = {"model": "m", "batch": 1, "precision": "fp16", "group": "suite", "peer": {"us": 80.0, "peer": "eager"}}
    rows = [common | {"ours": ours} for ours in ({"us": 40.0}, {"us": 10.0}, {"us": 1.0, "fault": "wrong output"})]
    text = report.tables(rows)
    assert "| suite | 1 | fp16 | 2 of 3 | 4.00 | 2.00 |" in text
    assert "ours: wrong output" in text


@pytest.mark.slow
def test_dry_run_goes_on_past_a_failing_case(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHFERRY_TEST_DATA", str(tmp_path / "missing"))
    options = ["--device=cpu", "--peers=eager", "--workers=1", f"--work={tmp_path}", f"--out={tmp_path}"]
    command = [sys.executable, "-m", "benchmarks.gpu", "ocr_rec,unet:1:fp32", *options]
    assert subprocess.run(command, cwd=ROOT, check=False).returncode == 1
    failed, passed = map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines())
    assert "inputs0.npz" in failed["ours"]["fault"]
    assert "fault" not in passed["ours"] | passed["peer"]
    assert passed["ours"]["error"] < 1e-4
