"""Terms that are zero outside one group of rows, such as the treatment of a single cluster.

The residuals of that group are orthogonal to such a term, so robust errors cannot see its noise.
"""

import torch
from torch import Tensor

from lit_linreg.engine.linalg.rows import Rows

NO_GROUP = 2**62


class SingleGroupTerms:
    """Keeps, for each term, the lowest and the highest group in which it is not zero."""

    def __init__(self, like: Rows) -> None:
        self._ranks = like.ranks
        self._lowest = torch.full((like.terms,), NO_GROUP, device=like.ranks.device)
        self._highest = torch.full_like(self._lowest, -1)

    def add(self, x: Tensor, group: Tensor) -> None:
        """`group` (n,) has a code from 0 for each row."""
        if (self._lowest < self._highest).all():  # as is usual after the first rows
            return
        active, codes = x != 0, group.long()[:, None]
        self._lowest = self._lowest.minimum(torch.where(active, codes, NO_GROUP).amin(0))
        self._highest = self._highest.maximum(torch.where(active, codes, -1).amax(0))

    def only_groups(self) -> Tensor:
        """Each term's one group (p,), or -1 if it has not just one. Every rank must call this."""
        lowest = torch.stack(self._ranks.collect(self._lowest.cpu())).amin(0)
        highest = torch.stack(self._ranks.collect(self._highest.cpu())).amax(0)
        return torch.where(lowest == highest, lowest, -1)
