"""Request pipelines."""

from rtcore._serving.pipeline import Pipeline
from rtcore._serving.row import Row

__all__ = ["Pipeline", "Row"]
