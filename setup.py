"""Builds the native core with CMake. Everything else is in pyproject.toml."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        output = Path(self.get_ext_fullpath(ext.name)).resolve()
        options = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": output.parent,
            "NTP_EXT_CUDA": os.environ.get("NTP_EXT_CUDA", "auto"),
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
        }
        # A kept CMake cache would point into pip's last build environment, which is gone.
        with tempfile.TemporaryDirectory() as tree:
            configure = ["cmake", "-G", "Ninja", "-S", Path(__file__).parent, "-B", tree]
            subprocess.run([*configure, *(f"-D{k}={v}" for k, v in options.items())], check=True)
            subprocess.run(["cmake", "--build", tree], check=True)


setup(ext_modules=[Extension("ntp_ext.native._C", sources=[])], cmdclass={"build_ext": CMakeBuild})
