"""Trains an fp16 denoiser inside a convolutional autoencoder whose activations are far past fp16's largest, 65,504.

    torchrun --standalone --nproc-per-node 2 examples/fp32_autoencoder.py
    torchrun --standalone --nproc-per-node 2 examples/fp32_autoencoder.py --no-island

With the autoencoder kept in fp32 the loss falls. Without, every loss is NaN and the script exits 1.
"""

import argparse
import math
import sys

import torch
import torch.distributed as dist
from torch import nn

from stageloom.core import init_distributed
from stageloom.precision import LossScaler, MasterWeights, Policy, apply_policy, find_range_fault
from stageloom.schedules import Pipeline

WIDTH = 32


class Autoencoder(nn.Module):
    """As in pretrained image autoencoders, a norm brings very large activations back to an ordinary size."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(3, WIDTH, 2, stride=2), nn.SiLU(), nn.Conv2d(WIDTH, WIDTH, 1), nn.GroupNorm(1, WIDTH)
        )
        self.decoder = nn.ConvTranspose2d(WIDTH, 3, 2, stride=2)
        with torch.no_grad():
            self.encoder[0].weight *= 1000
            self.encoder[2].weight *= 1000


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH))

    def forward(self, latent):
        return latent + self.mlp(latent.movedim(1, -1)).movedim(-1, 1)


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.ae = Autoencoder()
        self.layers = nn.Sequential(*(Mixer() for _ in range(4)))

    def forward(self, images):
        return self.ae.decoder(self.layers(self.ae.encoder(images)))


def upsample(images):
    return nn.functional.interpolate(images, scale_factor=2)


def noisy_images():
    """Blocks of flat colour, with noise that averages to nothing over each block."""
    noise = torch.randn(4, 3, 16, 16)
    return upsample(torch.randn(4, 3, 8, 8)) + 0.3 * (noise - clean(noise))


def clean(images):
    return upsample(nn.functional.avg_pool2d(images, 2))


def loss_fn(output, images):
    return (output - clean(images).to(output.device)).square().sum(), images.numel()


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--no-island", action="store_true", help="cast the autoencoder to fp16 too")
    parser.add_argument("--steps", type=int, default=40)
    arguments = parser.parse_args()

    init_distributed()
    torch.manual_seed(0)
    model = Denoiser()
    say(find_range_fault(model, lambda: model(noisy_images()), dtype="fp16"))

    blocks = [model.ae.encoder, *model.layers, model.ae.decoder]
    policy = Policy(dtype="fp16", reduce_dtype="fp32", keep_fp32=[] if arguments.no_island else ["ae"])
    apply_policy(model, policy, blocks=blocks)
    with Pipeline(blocks, schedule="zb-h1", model=model) as pipe:
        optimizer = MasterWeights(torch.optim.AdamW(pipe.parameters(), lr=3e-3))
        scaler = LossScaler()
        for step in range(1, arguments.steps + 1):
            microbatches = [noisy_images() for _ in range(4)]
            loss = pipe.step(microbatches, loss_fn, count_fn=torch.numel, loss_scale=scaler.scale).loss
            if scaler.unscale_(optimizer):
                pipe.clip_grad_norm_(1.0)
            scaler.step(optimizer)
            optimizer.zero_grad()
            say(f"step {step:2}  loss {loss:.4f}  scale {scaler.scale:g}  skipped {scaler.skipped_steps}")
    dist.destroy_process_group()
    return 0 if math.isfinite(loss) else 1


if __name__ == "__main__":
    sys.exit(main())
