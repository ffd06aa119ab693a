"""Converting and running, on every backend, makes no internet socket: not in a native library, nor in a child process.

A seccomp filter holds any such `socket` call before the kernel makes the socket, and tells the test.
"""

import ctypes
import os
import platform
import select
import socket
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

SYSTEM_CALLS = {"x86_64": (317, 41), "aarch64": (277, 198)}  # seccomp, socket
pytestmark = pytest.mark.skipif(sys.platform != "linux" or platform.machine() not in SYSTEM_CALLS, reason="needs Linux")

EVERYTHING = """
import importlib.util, sys
from graphferry.cli import main
from graphferry.compiling import BACKENDS

digits = sys.argv[1]
given = ["--input", f"{digits}/inputs.npz"]
assert main(["convert", digits, "m.onnx", *given]) == main(["inspect", "m.onnx"]) == 0
assert main(["convert", digits, "m.mnn", *given]) == main(["verify", "m.mnn", *given]) == 0
if importlib.util.find_spec("tensorrt_rtx"):
    assert main(["convert", digits, "m.plan", *given]) == 0
absent = {name.lower() for name in ("openvino", "MNN") if not importlib.util.find_spec(name)}
for backend in set(BACKENDS) - {"tensorrt"} - absent:
    assert main(["convert", digits, "m.gfe", "--backend", backend, *given]) == 0
    assert main(["run", "m.gfe", "--output", "out.npz", *given]) == 0
assert main(["bench", "m.onnx", "--runs", "1", "--html", "speed.html"]) == 0
"""


def makes_a_socket(command, **options):
    seccomp, number = SYSTEM_CALLS[platform.machine()]
    load, equals, answer, allow, hold = 0x20, 0x15, 0x06, 0x7FFF0000, 0x7FC00000
    steps = [(load, 0, 0, 0), (equals, 0, 3, number), (load, 0, 0, 16), (equals, 2, 0, socket.AF_INET)]
    steps += [(equals, 1, 0, socket.AF_INET6), (answer, 0, 0, allow), (answer, 0, 0, hold)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))

    def start():
        """The filter binds only this thread, which then ends, and what it starts."""
        libc, no_new_privileges, set_filter, with_listener = ctypes.CDLL(None, use_errno=True), 38, 1, 8
        libc.prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        listener = libc.syscall(
            seccomp, set_filter, with_listener, struct.pack("HP", len(steps), ctypes.addressof(code))
        )
        if listener < 0:
            pytest.skip(f"this kernel has no seccomp listener: {os.strerror(ctypes.get_errno())}")
        return listener, subprocess.Popen(command, **options)

    with ThreadPoolExecutor(1) as thread:
        listener, child = thread.submit(start).result()
    (poll := select.poll()).register(listener, select.POLLIN)
    try:
        while child.poll() is None:
            if any(event & select.POLLIN for _, event in poll.poll(50)):
                return True
        assert child.returncode == 0
        return any(event & select.POLLIN for _, event in poll.poll(1000))  # A process that it left behind.
    finally:
        child.kill()
        child.wait()
        os.close(listener)


def test_the_filter_sees_a_native_call_in_a_grandchild():
    code = "import ctypes, os; os.wait() if os.fork() else ctypes.CDLL(None).socket(2, 1, 0)"
    assert makes_a_socket([sys.executable, "-c", code])


def test_converting_and_running(cuda, tmp_path):
    """With none of the variables that would switch a runtime's telemetry off for it."""
    environment = {name: value for name, value in os.environ.items() if name != "CI" and "TELEMETRY" not in name}
    command = [sys.executable, "-c", EVERYTHING, Path(__file__).parent.parent / "examples/digits"]
    assert not makes_a_socket(command, cwd=tmp_path, env=environment | {"HOME": str(tmp_path)})
