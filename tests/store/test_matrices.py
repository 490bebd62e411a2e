"""A user's arrays and tensors, as `solve` takes them."""

import torch

from lit_linreg import solve
from tests.support import close


class OnApplesGpu(torch.Tensor):
    """A stand-in for a tensor on Apple's GPU, which cannot be converted to float64 there."""

    device = torch.device("mps")

    def double(self):
        raise TypeError("the MPS framework doesn't support float64")

    def cpu(self):
        return self.as_subclass(torch.Tensor)


def test_solve_takes_tensors_from_apples_gpu():
    values = torch.arange(6.0)
    x = values.as_subclass(OnApplesGpu)
    y = (2 * values + 1).as_subclass(OnApplesGpu)
    weight = (values + 1).as_subclass(OnApplesGpu)
    solution = solve(x, y, sample_weight=weight)
    close(solution.weight, 2)
    close(solution.bias, 1)
