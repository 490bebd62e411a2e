"""Users' arrays."""

import torch

from lit_linreg import solve
from tests.support import close


class OnApplesGpu(torch.Tensor):
    """A stand-in for a tensor there, which cannot be made float64."""

    device = torch.device("mps")

    def double(self):
        raise TypeError("the MPS framework doesn't support float64")

    def cpu(self):
        return self.as_subclass(torch.Tensor)


def test_solve_takes_tensors_from_apples_gpu():
    x = torch.arange(6.0)
    x, y, weight = (each.as_subclass(OnApplesGpu) for each in (x, 2 * x + 1, x + 1))
    solution = solve(x, y, sample_weight=weight)
    close(solution.weight, 2)
    close(solution.bias, 1)
