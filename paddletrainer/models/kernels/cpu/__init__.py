"""Kernels for a CPU, with their backward passes written by hand.

Paddle's element-wise CPU kernels use one core, and each makes a whole trip through memory. These use NumPy on the
tensors' own memory, a block that fits the cache at a time, on all threads.
"""

from paddletrainer.models.kernels.cpu.attention import attend
from paddletrainer.models.kernels.cpu.products import matmul
from paddletrainer.models.kernels.cpu.rowwise import rms_norm, rotate, softmax, swiglu

__all__ = ["attend", "matmul", "rms_norm", "rotate", "softmax", "swiglu"]
