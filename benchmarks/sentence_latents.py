"""Trains the sentence VAE and the MIM on a text's lines, and shows whether their decoders use the latent."""

import argparse
import random
import subprocess
import sys
from pathlib import Path

import torch

from stageloom.trainer._data.stores.store import ANSWER
from stageloom.trainer._train.configs.load import load_config
from stageloom.trainer._train.parts import prepare_tokens
from stageloom.trainer.latents import LatentModel

EXAMPLES = Path(__file__).parents[1] / "examples"
SHUFFLES = 5


def held_out_lines(config):
    data = prepare_tokens(config)
    store, lines = data.held_out.store, []
    for example in range(len(data.held_out)):
        ((span,),) = data.held_out.examples.rows(example)
        target = store.tokens(span.start, span.stop)[store.marks[span.start : span.stop] == ANSWER]
        lines.append(data.tokenizer.decode(target[:-1].tolist()))
    return lines


def report(model, lines):
    def loss(latents):
        return float(torch.cat(model.token_losses(latents, lines)).mean())

    latents, shuffler = model.encode(lines), random.Random(0)
    shuffled = [loss(shuffler.sample(latents, len(latents))) for _ in range(SHUFFLES)]
    print(f"{len(lines)} held-out lines, in nats a token: {loss(latents):.3f} with their own latents,")
    print(f"  {sum(shuffled) / SHUFFLES:.3f} ({min(shuffled):.3f} to {max(shuffled):.3f}) with the latents shuffled")
    for line, rebuilt in zip(lines[::120], model.decode(latents[::120]), strict=True):
        print(f"  {line!r:52} {rebuilt!r}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="such as tinyshakespeare.txt")
    parser.add_argument("--runs", type=Path, default=Path("runs"), help="a finished run there is not trained again")
    parser.add_argument("--models", nargs="+", default=["vae", "mim"], choices=["vae", "mim"])
    arguments = parser.parse_args()
    for name in arguments.models:
        config, run = EXAMPLES / f"sentence_{name}.yaml", arguments.runs / f"sentence_{name}"
        overrides = [f"data.path={arguments.text}", f"run.dir={run}"]
        for verb in ["check"] if (run / "weights").exists() else ["check", "train"]:
            subprocess.run([sys.executable, "-m", "stageloom.trainer", verb, config, *overrides], check=True)
        report(LatentModel(run), held_out_lines(load_config(config, overrides)))


if __name__ == "__main__":
    main()
