"""Graph runners and request pipelines."""

from rtcore._serving.pipeline import Pipeline
from rtcore._serving.row import Ragged, Row
from rtcore._serving.runner import GraphRunner

__all__ = ["GraphRunner", "Pipeline", "Ragged", "Row"]
