"""Pipeline stages: cutting a model into them, and taking micro-batches through them."""

from ntp_ext.pipeline.cutting import cut_into_stages
from ntp_ext.pipeline.passes import forward_backward

__all__ = ["cut_into_stages", "forward_backward"]
