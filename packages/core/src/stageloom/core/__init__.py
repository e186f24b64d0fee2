"""What the stageloom packages share. Importing it does not import torch."""

# ruff: noqa: F401
from stageloom.core._auxiliary import AuxiliaryTerm, add_loss, add_metric, collect_auxiliary
from stageloom.core._backend import Backend, Channel, Kernels, Mark, MemoryMeter, Transfer
from stageloom.core._distributed import init_distributed, join_store
from stageloom.core._errors import BackendError, RankError, StageloomError, UsageError
from stageloom.core._gradients import DotGrad, GradientSink
from stageloom.core._host_channel import open_host_channel
from stageloom.core._products import WeightProducts, weight_products
from stageloom.core._selection import BackendChoice, BackendState, backend_states, choose_backend, get_backend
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
