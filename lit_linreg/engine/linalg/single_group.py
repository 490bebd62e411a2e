"""Finding terms that are zero outside one group of rows, such as the treatment of one cluster.

Least squares makes that group's residuals orthogonal to such a term. Robust and clustered standard
errors therefore cannot see the term's noise, and come out too small.
"""

import torch
from torch import Tensor

from lit_linreg.engine.linalg.rows import Rows

NO_GROUP = 2**62  # This is higher than any group's code.


class SingleGroupTerms:
    """Finds the terms that are nonzero in only one group, from blocks of rows.

    Groups are identified by integer codes. For each term, it tracks the lowest and the highest code
    of a group in which the term is not zero. The two are equal if there is just one such group.
    `like` gives the number of terms and the ranks, and is not read.
    """

    def __init__(self, like: Rows) -> None:
        self._ranks = like.ranks
        self._lowest = torch.full((like.terms,), NO_GROUP, device=like.ranks.device)
        self._highest = torch.full_like(self._lowest, -1)

    def add(self, x: Tensor, group: Tensor) -> None:
        """Take a block's terms `x` (rows, terms) and its group codes (rows,), which start at 0."""
        if (self._lowest < self._highest).all():
            return  # Every term is already in two groups, as is usual after the first rows.
        active = x != 0
        codes = group.long()[:, None]
        self._lowest = self._lowest.minimum(torch.where(active, codes, NO_GROUP).amin(0))
        self._highest = self._highest.maximum(torch.where(active, codes, -1).amax(0))

    def only_groups(self) -> Tensor:
        """Return the code (terms,) of the one group where each term is nonzero, or else -1.

        Every rank must call this.
        """
        lowest = torch.stack(self._ranks.collect(self._lowest.cpu())).amin(0)
        highest = torch.stack(self._ranks.collect(self._highest.cpu())).amax(0)
        return torch.where(lowest == highest, lowest, -1)
