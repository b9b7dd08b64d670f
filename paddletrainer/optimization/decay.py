"""Which parameters take weight decay."""

import paddle

__all__ = ["undecayed_parameters"]


def undecayed_parameters(model: paddle.nn.Layer) -> set[str]:
    """Paddle's generated names of the biases and of the parameters of normalisation layers."""
    return {
        parameter.name
        for layer in model.sublayers(include_self=True)
        for attribute, parameter in layer.named_parameters(include_sublayers=False)
        if "bias" in attribute or _normalises(layer, attribute, parameter)
    }


def _normalises(layer: paddle.nn.Layer, attribute: str, parameter: paddle.Tensor) -> bool:
    # Names decide, so that a user's own RMSNorm counts. The matrix of a layer such as NormLinear is no gain.
    kinds = [kind.__name__ for kind in type(layer).__mro__]
    if parameter.ndim > 1:
        return any(kind.endswith("Norm") for kind in kinds)
    return "norm" in attribute or any("Norm" in kind for kind in kinds)
