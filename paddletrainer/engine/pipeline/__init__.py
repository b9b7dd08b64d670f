"""Pipeline parallel: a staged model that is called like any other, and the schedule that trains it."""

from paddletrainer.engine.pipeline.model import StagedModel, staged
from paddletrainer.engine.pipeline.schedule import Pipeline

__all__ = ["Pipeline", "StagedModel", "staged"]
