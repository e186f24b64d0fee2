"""Latent transforms and losses that turn an encoder-decoder into a VAE, a MIM or a quantised autoencoder."""

from stageloom.hiddens._block import HiddensBlock
from stageloom.hiddens._config import get_hiddens_module
from stageloom.hiddens._divergences import AMIMHiddenLoss, VAEHiddenLoss
from stageloom.hiddens._gaussian import GaussianHiddenTransform
from stageloom.hiddens._loss import BaseHiddenLoss
from stageloom.hiddens._module import HiddensModule
from stageloom.hiddens._registry import get_registered_hiddens, register_hidden_loss, register_hidden_transform
from stageloom.hiddens._transform import BaseHiddenTransform

# NeMo's names.
MegatronAMIMHiddenLoss = AMIMHiddenLoss
MegatronBaseHiddenLoss = BaseHiddenLoss
MegatronBaseHiddenTransform = BaseHiddenTransform
MegatronGaussianHiddenTransform = GaussianHiddenTransform
MegatronHiddensModule = HiddensModule
MegatronVAEHiddenLoss = VAEHiddenLoss

__all__ = [
    "AMIMHiddenLoss",
    "BaseHiddenLoss",
    "BaseHiddenTransform",
    "GaussianHiddenTransform",
    "HiddensBlock",
    "HiddensModule",
    "MegatronAMIMHiddenLoss",
    "MegatronBaseHiddenLoss",
    "MegatronBaseHiddenTransform",
    "MegatronGaussianHiddenTransform",
    "MegatronHiddensModule",
    "MegatronVAEHiddenLoss",
    "VAEHiddenLoss",
    "get_hiddens_module",
    "get_registered_hiddens",
    "register_hidden_loss",
    "register_hidden_transform",
]
