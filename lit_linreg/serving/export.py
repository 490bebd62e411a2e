"""A fitted model in the data's units: as a plain layer, and as ONNX."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from lit_linreg.engine.files import replacing
from lit_linreg.engine.locations import is_path, is_url, locate
from lit_linreg.engine.solvers.problem import Fit
from lit_linreg.errors import InputError
from lit_linreg.training.layer import new_linear


def plain_layer(fit: Fit, bias: bool) -> nn.Linear:
    """Return an `nn.Linear` with the weight of `fit` and, if asked for, its bias."""
    targets, terms = fit.weight.shape
    # On the meta device the layer draws no random numbers, so the user's seed is not disturbed.
    layer = new_linear(terms, targets, bias, device="meta")
    layer.weight = nn.Parameter(fit.weight)
    if bias:
        layer.bias = nn.Parameter(fit.bias)
    return layer


@contextmanager
def onnx_file(file: Any, arguments: dict[str, Any]) -> Iterator[Any]:
    """Yield what `torch.onnx.export` should write to. For a URL, that is a file to be uploaded."""
    if not is_url(file):
        yield locate(file) if is_path(file) else file
    elif arguments["external_data"]:
        raise InputError("external_data=True writes a second file, so it needs a local path.")
    else:
        with replacing(locate(file)) as temporary:
            yield temporary


def onnx_arguments(fit: Fit, sample: Any, given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return the sample input and the keyword arguments for `torch.onnx.export`.

    The user's `sample` and `given` arguments take priority over our defaults.
    """
    if sample is None:
        sample = fit.centre[None]
    if isinstance(sample, Tensor) and len(sample) == 1:
        sample = sample.repeat(2, 1)  # torch would treat a size of 1 as fixed.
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
