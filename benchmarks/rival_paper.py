"""The sync of arXiv 2504.06095, on torch's own gloo groups.

With `n` the smallest degree, a replica's first `n` ranks each all-reduce one `n`th of a bucket. A
rank's own shard is the start of its part, so only the surplus ranks' gradients move, straight into
place. All buckets are posted at once, so that resharding hides behind the all-reduces.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from ntp_ext.plan import Layout


class PaperSync:
    """Syncs `size` bytes a replica in `buckets` equal buckets, as the paper does."""

    def __init__(
        self, store: dist.Store, layout: Layout, rank: int, size: int, buckets: int
    ) -> None:
        self._replicas = len(layout.degrees)
        self._replica, self._shard = layout.locate(rank)
        self._degree, self._least = layout.degrees[self._replica], min(layout.degrees)
        domain = dist.PrefixStore(f"domain{self._replica}", store)
        self._domain = dist.ProcessGroupGloo(domain, self._shard, self._degree)
        numel = size // 4 // buckets
        self._own, self._piece = numel // self._degree, numel // self._degree // self._least
        assert self._piece * self._degree * self._least == numel, "choose a size that divides"
        self._is_surplus = self._shard >= self._least
        if not self._is_surplus:
            across = dist.PrefixStore(f"shard{self._shard}", store)
            self._across = dist.ProcessGroupGloo(across, self._replica, self._replicas)
        self._buckets = torch.zeros(
            buckets, self._own if self._is_surplus else numel // self._least
        )

    def sync(self) -> None:
        domain, buckets = self._domain, list(enumerate(self._buckets))
        gather, scatter = (
            (domain.send, domain.recv) if self._is_surplus else (domain.recv, domain.send)
        )
        gathering = [[gather([p], peer, tag) for peer, p in self._pieces(b)] for tag, b in buckets]
        reducing, scattering = [], []
        for (_, bucket), works in zip(buckets, gathering, strict=True):
            for work in works:
                work.wait()
            reducing.append(None if self._is_surplus else self._across.allreduce([bucket]))
        for (tag, bucket), work in zip(buckets, reducing, strict=True):
            if work:
                work.wait()
            scattering += [scatter([piece], peer, tag) for peer, piece in self._pieces(bucket)]
        for work in scattering:
            work.wait()

    def check(self) -> None:
        """Check a sync on values that encode their position, so that a misplaced piece shows."""
        places = self._places()
        self._buckets[:, : self._own] = places * (self._replica + 1)
        self.sync()
        expected = places * (self._replicas * (self._replicas + 1) // 2)
        assert (self._buckets[:, : self._own] == expected).all(), "the rival gave a wrong sum"

    def _pieces(self, bucket: Tensor) -> list[tuple[int, Tensor]]:
        if self._is_surplus:
            return list(enumerate(bucket.view(self._least, self._piece)))
        return list(enumerate(bucket[self._own :].view(-1, self._piece), self._least))

    def _places(self) -> Tensor:
        whole = torch.arange(self._own * self._degree).view(self._least, -1) % 100_003
        if not self._is_surplus:
            return whole[self._shard, : self._own].float()
        start = self._own + (self._shard - self._least) * self._piece
        return whole[:, start : start + self._piece].flatten().float()
