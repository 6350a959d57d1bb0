"""Ending a job whose etcd has stayed away. Its ranks can still meet in collectives."""

from __future__ import annotations

import logging
from contextlib import suppress

from ntp_ext.checkpoint import CheckpointManager
from ntp_ext.checkpoint.manifest import step_of
from ntp_ext.comm import Job
from ntp_ext.control import StoreError
from ntp_ext.elastic.transaction import Phase, Stranded, Transaction
from ntp_ext.errors import CommunicationError, JobFailure, Refusal


def stop_if_stranded(
    error: Exception, job: Job, transaction: Transaction, checkpoints: CheckpointManager | None
) -> None:
    """Save and end the job, if `error` says that it is stranded. Ranks that are cut off cannot."""
    is_between = transaction.phase is Phase.IDLE
    is_lost = isinstance(error, StoreError) and job.member.store.is_etcd and is_between
    if job.closed or not (is_lost or isinstance(error, Stranded)):
        return
    job.member.strand()
    saved = "nothing is saved"
    with suppress(CommunicationError):
        if is_lost:
            transaction.announce_stranding()
        try:
            if path := checkpoints and checkpoints.save_stranded():
                saved = f"step {step_of(path)} is saved in {path}"
        except Refusal as refusal:
            saved = str(refusal)
        if job.rank == 0:  # as the job's log cannot take it to the supervisors
            logging.getLogger("ntp_ext").warning("the job's etcd has stayed away; %s", saved)
        job.confirm(job.world)
    raise JobFailure(f"the job's etcd has stayed away, so the job ends; {saved}") from None
