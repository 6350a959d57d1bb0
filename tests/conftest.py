import gc
import os
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import mkdtemp
from unittest.mock import patch

import pytest
import torch
from hypothesis import settings

from ntp_ext.launch.local import fork_server

pytest.register_assert_rewrite("command", "faults", "oracle", "ranks", "small_run")

import stand_in  # noqa: E402
from etcd import Cluster  # noqa: E402
from gpus import Gpus, build_library, using  # noqa: E402
from ranks import Ranks  # noqa: E402
from small_run import training_flags  # noqa: E402

ON_GPU = pytest.param("cuda", marks=pytest.mark.gpu)
STARTUP = str(Path(__file__).parent / "support/startup")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure():
    sys.path.insert(0, STARTUP)  # which the fork server takes for its own
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [STARTUP, os.getenv("PYTHONPATH")]))
    # Tests have more processes than cores, so a thread that spins holds up the one it waits for.
    os.environ.update(OMP_WAIT_POLICY="passive", OPENBLAS_NUM_THREADS="1")
    torch.set_num_threads(1)
    # Inductor's vector code for CPUs has nothing of ours in it, and is slow to probe and to build.
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")


def pytest_collection_finish():
    gc.freeze()  # or every full collection would go over all that the tests imported


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def token_cache(tmp_path_factory):
    with patch.dict(os.environ, NTP_EXT_CACHE=str(tmp_path_factory.mktemp("tokens"))):
        yield


@pytest.fixture(scope="session", autouse=True)
def preloaded(token_cache):
    # Importing transformers may touch CUDA, which a process must not do before it forks.
    modules = ["torch", "pytest"]
    with fork_server(modules if torch.cuda.is_available() else [*modules, "preload"]):
        yield


@pytest.fixture(scope="session")
def host_nccl(tmp_path_factory):
    return stand_in.build_library(tmp_path_factory.mktemp("nccl"))


@pytest.fixture(scope="session")
def host_nvml(tmp_path_factory):
    pytest.importorskip("pynvml")
    return build_library(tmp_path_factory.mktemp("nvml"))


@pytest.fixture(scope="session")
def etcd():
    """Serves one member that all tests share, so each keeps to a prefix and does it no harm."""
    with Cluster() as cluster:
        yield cluster


@pytest.fixture
def make_gpus(host_nvml, tmp_path):
    """Makes GPUs that this process and its commands see, in place of any real ones."""
    with ExitStack() as stack:

        def make(*arguments, **options):
            gpus = Gpus(host_nvml, Path(mkdtemp(dir=tmp_path)), *arguments, **options)
            stack.enter_context(using(gpus.environment))
            return gpus

        yield make


@pytest.fixture(params=["cpu", ON_GPU])
def device(request):
    return torch.empty(0, device=request.param).device


@pytest.fixture
def flags(tmp_path):
    return training_flags(tmp_path)


@pytest.fixture
def ranks(preloaded):
    """Runs a function on real processes, over gloo."""
    return Ranks()


@pytest.fixture
def ranks_on_each_device(device, preloaded):
    return Ranks(device.type)


@pytest.fixture(params=["gloo", "host-nccl", ON_GPU])
def ranks_on_each_backend(request, preloaded):
    """Likewise, and over our NCCL code on host memory, and over NCCL itself on a GPU."""
    if request.param == "host-nccl":
        return Ranks(nccl_path=request.getfixturevalue("host_nccl"))
    return Ranks(device="cuda" if request.param == "cuda" else "cpu")
