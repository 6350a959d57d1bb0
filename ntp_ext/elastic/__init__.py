"""Training steps that survive a failure: attempt, then commit or recover. Begin at `elastic.py`."""

from ntp_ext.data.batch import MicroBatches
from ntp_ext.elastic.attempt import Attempt
from ntp_ext.elastic.elastic import Elastic

__all__ = ["Attempt", "Elastic", "MicroBatches"]
