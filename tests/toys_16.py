"""A model that stores its weight in 16 bits and computes in float32, which is as much as a CPU can do."""

import numpy as np
import paddle

SHAPE = 3, 347  # large enough for stage 3 to slice


def start():
    """Values that both 16-bit formats hold exactly."""
    return np.random.default_rng(0).integers(-64, 64, SHAPE) / 64


class Stored16(paddle.nn.Layer):
    def __init__(self, dtype):
        super().__init__()
        self.w = self.create_parameter(SHAPE, default_initializer=paddle.nn.initializer.Assign(start()))
        self.to(dtype=dtype)

    def forward(self, x, labels):
        return ((x @ self.w.astype("float32") - labels) ** 2).sum(axis=1).mean()


def rows(count):
    values = np.random.default_rng(1).normal(size=(count, sum(SHAPE))).astype("float32")
    return [{"x": row[: SHAPE[0]], "labels": row[SHAPE[0] :]} for row in values]
