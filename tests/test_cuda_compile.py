"""Compiles kernels to GPU code with no GPU present. The interpreter accepts much that Triton's compiler doesn't."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from op_cases import CASES
from op_cases_base import Case, f, ints, padding_mask
from test_cuda_candidates import LAYERS, excited
from test_ops import PRODUCT_CASES

import graphferry as gf
from graphferry.assembling import gpu_parts
from graphferry.backends.cuda import building, cache, compiler
from graphferry.backends.cuda.generating import Generator
from graphferry.backends.cuda.runtime.plan import Target
from graphferry.backends.cuda.tracing import trace

pytest.importorskip("triton")

TARGETS = {
    80: Target("A100", 80, 108, 166912),
    89: Target("RTX 4090", 89, 128, 101376),
    90: Target("H100", 90, 132, 232448),
    120: Target("RTX 5090", 120, 170, 101376),
}
PRECISIONS = ("fp32", "tf32", "fp16")


def encoder(g, ids, mask):
    """Attention with a mask, products and a norm, at the sizes of a real model."""
    x = g.Gather(g.w(100, 512), ids)
    heads = g.Transpose(g.Reshape(g.MatMul(x, g.w(512, 512)), [0, 0, 8, 64]), perm=[0, 2, 1, 3])
    bias = g.Mul(g.Sub(1.0, g.Cast(g.Unsqueeze(mask, [1, 2]), to=1)), -1e4)
    mixed = g.MatMul(g.Softmax(g.Add(g.MatMul(heads, g.Transpose(heads, perm=[0, 1, 3, 2])), bias)), heads)
    return g.LayerNormalization(g.Add(g.Reshape(g.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, 512]), x), g.w(512))


def bottleneck(g, x):
    y = g.HardSwish(g.Conv(x, g.w(256, 256, 3, 3), g.w(256), pads=[1] * 4))
    return g.GlobalAveragePool(g.Conv(y, g.w(256, 1, 3, 3), group=256, strides=[2, 2]))


ENCODER = Case("encoder", encoder, ints(0, 100, 4, 128), padding_mask(4, 128))
BOTTLENECK = Case("bottleneck", bottleneck, f(1, 256, 14, 14))
SMALL = Case("small", lambda g, x: g.Tanh(x), f(100))


def compiled(case, precision, target):
    """The binaries of a row that is one segment."""
    _, (part,) = gpu_parts(gf.load(case.model()).graph, precision)
    plan = building.build(trace(part, list(case.feeds()[0].values()), precision), target)
    for launch in plan.launches:
        binary = plan.binaries[launch.binary]
        assert binary.code.startswith(b"\x7fELF"), launch.label
        assert binary.shared_bytes <= target.shared_bytes, launch.label
        assert binary.parameters >= len(launch.pointers) + len(launch.sizes), launch.label
    return [plan.binaries[launch.binary].code for launch in plan.launches]


@pytest.mark.parametrize("architecture", TARGETS)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_real_layers(precision, architecture):
    assert all(compiled(case, precision, TARGETS[architecture]) for case in (ENCODER, BOTTLENECK))


@pytest.mark.parametrize("architecture", TARGETS)
def test_the_other_templates(architecture):
    rows = [
        case
        for case in CASES
        if case.name in ("lstm", "cumsum integer dynamic", "top k int32 ties", "scatter elements")
    ]
    assert len(rows) == 4 and all(compiled(case, "fp32", TARGETS[architecture]) for case in rows)


def test_stores_that_share_a_reduction(capfd):
    """Triton 3.6 fails on this one at its first try."""
    assert compiled(next(case for case in CASES if case.name == "one mean in three places"), "fp32", TARGETS[90])
    assert not capfd.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in CASES if not case.leaves], ids=repr)
def test_op_table(case):
    for precision in PRECISIONS if case in PRODUCT_CASES else ("fp32", "fp16"):
        compiled(case, precision, TARGETS[90])


@pytest.mark.slow
@pytest.mark.parametrize("architecture", TARGETS)
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("case", LAYERS, ids=repr)
def test_every_candidate(case, precision, architecture):
    """The tuner compiles them all, so one that Triton can't take would fail the build."""
    target = TARGETS[architecture]
    _, (part,) = gpu_parts(gf.load(case.model()).graph, precision)
    traced = trace(part, list(case.feeds()[0].values()), precision)
    generator = Generator(traced, target)
    for kernel in traced.kernels:
        keys = [generator.launch(kernel, config).binary for config in kernel.configs(traced.sizes.now, target)]
        binaries = compiler.compile_all([generator.sources[key] for key in keys])
        assert any(binary.shared_bytes <= target.shared_bytes for binary in binaries.values())


def test_candidates_fit_shared_memory_when_the_left_operand_is_two_loads():
    case = Case("excited", lambda g, x: excited(g, x, 240, 480), f(6, 8, 6, 122))
    _, (part,) = gpu_parts(gf.load(case.model()).graph, "fp32")
    traced, target = trace(part, list(case.feeds()[0].values()), "fp32"), TARGETS[90]
    generator, kernel = Generator(traced, target), traced.kernels[-1]
    assert kernel.problem(traced.sizes.now, target).streams == 2
    keys = [generator.launch(kernel, config).binary for config in kernel.configs(traced.sizes.now, target)[:4]]
    binaries = compiler.compile_all([generator.sources[key] for key in keys])
    assert all(binary.shared_bytes <= target.shared_bytes for binary in binaries.values())


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHFERRY_CACHE", str(tmp_path))
    return cache.folder()


@pytest.fixture
def jobs(monkeypatch):
    """What the compiler has been asked for."""
    asked, ask = [], compiler.helper.ask
    monkeypatch.setattr(compiler.helper, "ask", lambda batch: ask(asked.append(job) or job for job in batch))
    return asked


def test_a_failure_while_sources_are_written_leaves_no_stale_answer(empty_cache):
    def sources():
        yield compiler.Source("def kernel(p0):\n    tl.store(p0, 1.0)\n", ("*float32",), 1, 1, 80)
        raise ValueError("while writing")

    with pytest.raises(ValueError, match="while writing"):
        compiler.compile_all(sources())
    got = compiled(SMALL, "fp32", TARGETS[80])
    shutil.rmtree(empty_cache)
    assert got == compiled(SMALL, "fp32", TARGETS[80])


def test_the_cache_is_private_and_tells_targets_apart(empty_cache, jobs):
    first, other, again = (compiled(SMALL, "fp32", TARGETS[n]) for n in (80, 90, 80))
    assert first == again != other and len(jobs) == 2
    assert all(path.stat().st_mode & 0o077 == 0 for path in (empty_cache, *empty_cache.iterdir()))


def test_a_damaged_cache_entry_is_compiled_again(empty_cache, jobs):
    compiled(SMALL, "fp32", TARGETS[90])
    (foreign,) = empty_cache.iterdir()
    want = compiled(SMALL, "fp32", TARGETS[80])
    (entry,) = set(empty_cache.iterdir()) - {foreign}
    whole = entry.read_bytes()
    for count, damaged in enumerate([b"", whole[:-9], whole[:99] + b"!" + whole[100:], foreign.read_bytes()], 3):
        entry.write_bytes(damaged)
        assert compiled(SMALL, "fp32", TARGETS[80]) == want and len(jobs) == count
    assert entry.read_bytes() == whole


def test_a_cache_that_cannot_be_written_only_costs_time(empty_cache):
    empty_cache.write_text("a file where the folder should be")
    assert compiled(SMALL, "fp32", TARGETS[80])


def test_the_cache_drops_what_was_used_longest_ago(empty_cache, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 2500)
    for time, name in enumerate("abc"):
        cache.write(name, bytes(1000))
        os.utime(empty_cache / name, (time, time))
    cache.read("a")
    cache.trim()
    assert [cache.read(name) is not None for name in "abc"] == [True, False, True]


def test_two_processes_build_at_once(empty_cache, jobs):
    script = "from test_cuda_compile import *; sys.stdout.buffer.write(*compiled(SMALL, 'fp32', TARGETS[80]))"
    command, here = [sys.executable, "-c", script], Path(__file__).parent
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, cwd=here) for _ in range(2)]
    built = [[process.communicate()[0]] for process in processes]
    assert built == [compiled(SMALL, "fp32", TARGETS[80])] * 2
    assert not jobs and len(list(empty_cache.iterdir())) == 1
