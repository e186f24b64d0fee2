"""A run's ranks as one mesh. Tensor ranks are neighbours, since they talk the most."""

from functools import cache

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from stageloom.core import get_backend
from stageloom.trainer._train.configs.parallel import ParallelConfig


def build_mesh(config: ParallelConfig) -> DeviceMesh | None:
    """None for a pipeline alone. Every rank calls this."""
    if config.ranks == config.pipeline:
        return None
    return _mesh(dist.group.WORLD, (config.pipeline, config.data, config.tensor))


@cache
def _mesh(_world: object, shape: tuple[int, ...]) -> DeviceMesh:
    """Its groups last as long as the default one, so a sweep's runs share them."""
    return init_device_mesh(get_backend().device.type, shape, mesh_dim_names=("pipeline", "data", "tensor"))
