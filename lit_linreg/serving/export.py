"""The model as a plain layer, and as ONNX."""

from typing import Any

from torch import Tensor, nn

from lit_linreg.engine.solvers.problem import Fit


def plain_layer(fit: Fit, bias: bool) -> nn.Linear:
    targets, terms = fit.weight.shape
    layer = nn.Linear(terms, targets, bias, device="meta")  # so that no random numbers are drawn
    layer.weight = nn.Parameter(fit.weight)
    if bias:
        layer.bias = nn.Parameter(fit.bias)
    return layer


def onnx_arguments(fit: Fit, sample: Any, given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The sample input and the keywords of `torch.onnx.export`. Those that were given win."""
    if sample is None:
        sample = fit.centre[None]
    if isinstance(sample, Tensor) and len(sample) == 1:
        sample = sample.repeat(2, 1)  # torch would take a size of 1 for fixed
    arguments = {
        "input_names": ["x"],
        "output_names": ["y"],
        "verbose": False,
        "external_data": False,
        **given,
    }
    if "dynamic_axes" in given or "dynamic_shapes" in given:
        return sample, arguments
    if arguments.get("dynamo", True):
        return sample, arguments | {"dynamic_shapes": ({0: "rows"},)}
    return sample, arguments | {"dynamic_axes": {arguments["input_names"][0]: {0: "rows"}}}
