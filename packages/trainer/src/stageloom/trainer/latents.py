"""Encoding, decoding, sampling and interpolation, with a run that has a `hiddens` section. See docs/hiddens.md."""

from stageloom.trainer._latent.latent_model import Latent, LatentModel

__all__ = ["Latent", "LatentModel"]
