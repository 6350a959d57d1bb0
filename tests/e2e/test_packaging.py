import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
# The other tests run the usual build. This one reads pybind11 once, and does not optimise.
QUICK_BUILD = """
set(CMAKE_CXX_FLAGS_RELEASE "-O0 -DNDEBUG" CACHE STRING "")
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
"""


@pytest.mark.timeout(600)
def test_a_cpu_only_wheel_built_from_the_sdist_works_elsewhere(tmp_path):
    build = [sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check"]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    (toolchain := tmp_path / "quick.cmake").write_text(QUICK_BUILD)
    environment = os.environ | {"NTP_EXT_CUDA": "off", "PATH": path}
    environment["CMAKE_TOOLCHAIN_FILE"] = str(toolchain)
    subprocess.run([*build, "--outdir", tmp_path, ROOT], env=environment, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    report = subprocess.check_output(
        [sys.executable, "-m", "ntp_ext", "doctor"],
        cwd=tmp_path / "site",
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        text=True,
    )
    assert "CUDA kernels  not built" in report
    assert "the sum kernel is right on cpu" in report
