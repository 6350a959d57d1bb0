"""The batch script in the docs, with stand-ins for Slurm's commands and for torchrun."""

import os
import re
import subprocess
from pathlib import Path

from torch.distributed.run import get_args_parser

from ntp_ext.control.etcd import parse_url

STAND_INS = {
    "scontrol": r"printf 'node%s\n' 1 2",
    # As since Slurm 22.05, a task gets one CPU unless srun itself asks for more.
    "srun": """
        export CPUS=1
        while [[ $1 == --* ]]; do
            [[ $1 == --cpus-per-task=* ]] && CPUS=${1#*=}
            shift
        done
        for ((node = 0; node < SLURM_NNODES; node++)); do SLURM_NODEID=$node "$@"; done
    """,
    "torchrun": 'echo "$CPUS" "${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-30}" "$@"',
}


def test_the_slurm_script_asks_for_its_hardware_and_leaves_time_to_save(tmp_path):
    page = (Path(__file__).parents[2] / "docs/failures.md").read_text()
    script = re.search(r"## Slurm\n.*?```sh\n(.*?)```", page, re.DOTALL)[1]
    header = re.match(r"#!/bin/bash\n((?:#SBATCH .*\n)+)", script)  # sbatch reads no further
    assert header
    asked = dict(re.findall(r"--([a-z-]+)[= ]([^-\s]\S*)", header[1]))
    assert {"gpus-per-node", "cpus-per-task", "mem", "time"} <= asked.keys()
    for name, text in (STAND_INS | {"job": script}).items():
        (tmp_path / name).write_text(text if name == "job" else f"#!/bin/bash\n{text}\n")
        (tmp_path / name).chmod(0o700)
    environment = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "SLURM_JOB_NODELIST": f"node[1-{asked['nodes']}]",
        "SLURM_NNODES": asked["nodes"],
        "SLURM_CPUS_PER_TASK": asked["cpus-per-task"],
    }
    output = subprocess.check_output([tmp_path / "job"], env=environment, text=True, timeout=60)
    nodes, lead = output.splitlines(), int(asked["signal"].removeprefix("TERM@"))
    assert len(nodes) == int(asked["nodes"])
    for rank, (cpus, patience, *arguments) in enumerate(map(str.split, nodes)):
        agent = get_args_parser().parse_args(arguments)
        assert (agent.nnodes, agent.node_rank, agent.master_addr) == (asked["nodes"], rank, "node1")
        assert (agent.module, agent.training_script) == (True, "ntp_ext")
        assert len(parse_url(agent.training_script_args[-1])) == 3
        assert int(cpus) == int(asked["cpus-per-task"]) >= int(asked["gpus-per-node"])
        assert lead / 2 < int(patience) < lead
