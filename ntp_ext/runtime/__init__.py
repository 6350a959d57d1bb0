"""Released names, imported from where they now live."""

import sys

from ntp_ext.errors import RolledBack
from ntp_ext.launch import init
from ntp_ext.metrics import Change, ReplicaResult, StepResult
from ntp_ext.train import Trainer

__all__ = ["Change", "ReplicaResult", "RolledBack", "StepResult", "Trainer", "init"]

# The modules that defined them.
results = start = trainer = sys.modules[__name__]
sys.modules.update({f"{__name__}.{name}": trainer for name in ("results", "start", "trainer")})
