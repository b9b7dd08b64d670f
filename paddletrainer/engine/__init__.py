"""One update: a schedule of micro-batches, a replica policy and a precision, in the engine's order."""

from paddletrainer.engine.engine import Engine
from paddletrainer.engine.measuring import Update
from paddletrainer.engine.window import MicroBatch, Steps, Window

__all__ = ["Engine", "MicroBatch", "Steps", "Update", "Window"]
