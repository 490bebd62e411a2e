"""The lesson on vectorising: one layer's matrix product, computed in three ways."""

from functools import partial

import numpy as np
import torch

from benchmarks.measuring import Setting, check_agreement, print_head, print_row


def loops(x: list[list[float]], weight: list[list[float]]) -> list[list[float]]:
    """Return `x @ weight.T`, computed by three nested Python loops."""
    out = [[0.0] * len(weight) for _ in x]
    for row in range(len(x)):
        for output in range(len(weight)):
            for feature in range(len(x[0])):
                out[row][output] += x[row][feature] * weight[output][feature]
    return out


@torch.no_grad()
def three_ways(setting: Setting) -> None:
    """Time Python loops, NumPy and `nn.Linear`. The arrays are float32, as is usual for layers."""
    torch.manual_seed(0)
    x = torch.randn(setting.rows(32, 1), 784)
    layer = torch.nn.Linear(784, 2048, bias=False)
    weight = layer.weight.detach()
    slowest, wanted = setting.timed(partial(loops, x.tolist(), weight.tolist()))
    others = {
        "NumPy": partial(np.matmul, x.numpy(), weight.numpy().T),
        "`nn.Linear`": partial(layer.to(setting.device), x.to(setting.device)),
    }
    print_head(f"({len(x)}, 784) by (784, 2048)", "milliseconds", "times faster")
    print_row(["three Python loops", f"{1000 * slowest:,.0f}", 1])
    for name, product in others.items():
        seconds, found = setting.timed(lambda product=product: [product() for _ in range(100)][-1])
        check_agreement(name, torch.as_tensor(found).cpu().numpy(), wanted, 1e-4)
        print_row([name, 10 * seconds, f"{100 * slowest / seconds:,.0f}"])
