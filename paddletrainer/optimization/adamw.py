"""The default optimizer."""

import paddle

__all__ = ["AdamW"]

AdamW = paddle.optimizer.AdamW
