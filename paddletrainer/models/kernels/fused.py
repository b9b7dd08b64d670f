"""Paddle's fused GPU kernels, behind the signatures of the plain ones."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle.incubate.nn.functional import fused_rotary_position_embedding

from paddletrainer.models.kernels import plain
from paddletrainer.models.precision import cast
from paddletrainer.models.tokens import Samples

__all__ = ["DTYPES", "attend", "rms_norm", "rotate", "swiglu"]

_HALF = (paddle.bfloat16, paddle.float16)
#: The dtypes that each kernel supports.
DTYPES = {
    "attend": _HALF,
    "rms_norm": (*_HALF, paddle.float32),
    "rotate": (*_HALF, paddle.float32),
    "swiglu": (*_HALF, paddle.float32),
}


def rms_norm(x: paddle.Tensor, weight: paddle.Tensor, epsilon: float) -> paddle.Tensor:
    return F.rms_norm(x, x.shape[-1:], weight, epsilon)[0]


def swiglu(gate_and_up: paddle.Tensor) -> paddle.Tensor:
    return F.swiglu(gate_and_up)


def rotate(x: paddle.Tensor, cos: paddle.Tensor, sin: paddle.Tensor) -> paddle.Tensor:
    cos, sin = (cast(paddle.concat([half, half], axis=-1), x.dtype) for half in (cos, sin))
    # Paddle's "neox style" pairs neighbouring channels, unlike GPT-NeoX.
    return fused_rotary_position_embedding(x.unsqueeze(0), sin=sin, cos=cos, use_neox_rotary_style=False)[0].squeeze(0)


def attend(
    q: paddle.Tensor, k: paddle.Tensor, v: paddle.Tensor, samples: Samples, window: int | None, dropout: float
) -> paddle.Tensor:
    if dropout and paddle.get_flags("FLAGS_flash_attn_version")["FLAGS_flash_attn_version"] == 3:
        return plain.attend(q, k, v, samples, window, dropout)  # That version has no dropout.
    if window not in samples.derived:
        samples.derived[window] = paddle.to_tensor(_first_blind_queries(samples, window))
    rows = (x.unsqueeze(0) for x in (q, k, v))
    return F.flashmask_attention(*rows, samples.derived[window], dropout=dropout, causal=True).squeeze(0)


def _first_blind_queries(samples: Samples, window: int | None) -> np.ndarray:
    """For each key, the first later query that may not see it: past its sample's end, or past the window."""
    ends = np.repeat(np.cumsum(samples.lengths), samples.lengths)
    if window is not None:
        ends = np.minimum(ends, np.arange(len(ends)) + window)
    return ends.astype(np.int32).reshape(1, 1, -1, 1)
