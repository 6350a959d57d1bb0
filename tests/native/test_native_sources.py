"""What can be learnt of the GPU code from its source, without a GPU."""

import importlib.util
import platform
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from ntp_ext.native import Nccl

pytestmark = pytest.mark.slow

NATIVE = Path(__file__).parent
CSRC = NATIVE.parent.parent / "csrc"
KERNELS = 14  # repack and the sort, and combine, scatter and sum for each pair of types

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


def run_on_host(csrc, sanitizers, folder):
    sources = [NATIVE / "run_kernels.cpp"]
    sources += [csrc / f"kernels/{name}.cpp" for name in ("tables", "cpu", "rows")]
    flags = ["-std=c++20", "-O1", "-pthread", "-fno-strict-aliasing", "-fno-sanitize-recover=all"]
    program = folder / "run_kernels"
    build = ["c++", *flags, f"-fsanitize={sanitizers}", "-I", csrc, *sources, "-o", program]
    subprocess.run(build, check=True)
    # Older sanitizers crash on the address randomisation of newer kernels.
    fixed = ["setarch", platform.machine(), "-R"]
    allowed = shutil.which("setarch") and subprocess.run([*fixed, "true"]).returncode == 0
    return subprocess.run(
        [*(fixed if allowed else []), program],
        env={"TSAN_OPTIONS": "halt_on_error=1", "PATH": "/usr/bin:/bin"},
        capture_output=True,
        text=True,
        timeout=240,
    )


@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_kernels_are_right_and_clean_on_host_threads(sanitizers, tmp_path):
    result = run_on_host(CSRC, sanitizers, tmp_path)
    assert (result.returncode, result.stdout) == (0, "all kernels match\n"), result.stderr


def test_the_host_run_notices_a_missing_barrier(tmp_path):
    kernel = shutil.copytree(CSRC, tmp_path / "csrc") / "kernels/combine.cuh"
    kernel.write_text(kernel.read_text().replace("__syncthreads();", ""))
    assert "data race" in run_on_host(tmp_path / "csrc", "thread", tmp_path).stderr


@needs_nvcc
def test_every_kernel_moves_16_bytes_at_a_time_from_registers(tmp_path):
    ptx = tmp_path / "kernels.ptx"
    command = ["nvcc", "-std=c++17", "-O3", "-arch=sm_90", "-ptx", "-I", CSRC, "-o", ptx]
    subprocess.run([*command, CSRC / "kernels/cuda.cu"], check=True)
    kernels = ptx.read_text().split(".entry")[1:]
    assert len(kernels) == KERNELS
    for name, kernel in (each.split("(", 1) for each in kernels):
        if "sort_choices" not in name:  # which moves no rows
            assert re.search(r"ld\.global\S*\.v4\.[ub]32", kernel)
            assert re.search(r"st\.global\S*\.v4\.[ub]32", kernel)
        assert ".local" not in kernel
        assert "sum_rows" not in name or "fma." not in kernel  # it would round unlike the CPU


@needs_nvcc
def test_no_kernel_spills_on_any_architecture(tmp_path):
    """Only the assembler knows, as PTX has all the registers that it wants."""
    known = subprocess.check_output(["nvcc", "--list-gpu-code"], text=True).split()
    targets = [n for n in (80, 90, 100) if f"sm_{n}" in known]
    command = [
        "nvcc",
        "-std=c++17",
        "-O3",
        "-fatbin",
        "-Xptxas=-v",
        "-I",
        CSRC,
        "-o",
        tmp_path / "o",
    ]
    command += [f"-gencode=arch=compute_{n},code=sm_{n}" for n in targets]
    log = subprocess.check_output(
        [*command, CSRC / "kernels/cuda.cu"], stderr=subprocess.STDOUT, text=True
    )
    usage = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill", log)
    assert usage == [("0", "0", "0")] * KERNELS * len(targets) != []


@pytest.fixture
def real_nccl():
    spec = importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.nccl")
    if not spec:
        pytest.skip("needs the NCCL that comes with a CUDA build of torch")
    return Path(next(iter(spec.submodule_search_locations)))


@needs_nvcc
def test_our_nccl_declarations_match_its_header(real_nccl, tmp_path):
    includes = ["-I", CSRC, "-I", real_nccl / "include"]
    command = ["nvcc", "-std=c++20", *includes, "-c", NATIVE / "nccl_abi.cpp", "-o", tmp_path / "o"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_nccl_that_torch_loaded_has_all_we_call(real_nccl):
    assert Nccl().version == Nccl(str(real_nccl / "lib/libnccl.so.2")).version >= (2, 26, 0)


def test_a_library_that_is_not_nccl_is_refused():
    with pytest.raises(RuntimeError, match="has no ncclGetVersion"):
        Nccl("libm.so.6")
