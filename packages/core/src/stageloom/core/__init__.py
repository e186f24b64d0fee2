"""What the stageloom packages share. Importing it does not import torch."""

from stageloom.core._auxiliary import AuxiliaryTerm, add_loss, add_metric, collect_auxiliary
from stageloom.core._backend import Backend
from stageloom.core._distributed import init_distributed
from stageloom.core._errors import BackendError, RankError, StageloomError, UsageError
from stageloom.core._gradients import DotGrad, GradientSink
from stageloom.core._products import WeightProducts, weight_products
from stageloom.core._selection import get_backend
from stageloom.core._step import Step, TensorGroup, current_step

__all__ = [
    "AuxiliaryTerm",
    "Backend",
    "BackendError",
    "DotGrad",
    "GradientSink",
    "RankError",
    "StageloomError",
    "Step",
    "TensorGroup",
    "UsageError",
    "WeightProducts",
    "add_loss",
    "add_metric",
    "collect_auxiliary",
    "current_step",
    "get_backend",
    "init_distributed",
    "weight_products",
]
