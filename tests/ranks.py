"""Running test code on a job of real processes."""

from dataclasses import dataclass
from functools import partial

import torch

from ntp_ext.comm import Job
from ntp_ext.native import Nccl
from ntp_ext.plan import Layout
from ntp_ext.runtime.launch import launch
from ntp_ext.runtime.start import start_job


@dataclass(frozen=True)
class Ranks:
    device: str = "cpu"
    nccl_path: str | None = None

    def __call__(self, tp, work, *arguments, timeout=90, **options):
        """The result of `work(job, *arguments, **options)` on each rank."""
        layout = Layout.of(tp)
        task = partial(self._run, layout, work, arguments, options)
        return launch(task, layout.world_size, timeout)

    def _run(self, layout, work, arguments, options, assembly):
        if self.nccl_path:
            job = Job(assembly, layout, torch.device("cpu"), Nccl(self.nccl_path))
        else:
            job = start_job(assembly, layout, self.device)
        torch.manual_seed(0)
        with job:
            return work(job, *arguments, **options)
