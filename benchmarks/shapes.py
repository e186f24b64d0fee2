"""A small LLaVA learns from scratch to name drawn shapes and colours. Its export then generates through transformers.

Exits 1 unless it names nearly all of some new drawings, and fails once their images are shuffled.
"""

import argparse
import random
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from examples.drawings import records
from packages.trainer.tests.image_samples import save_model

DATA = Path(__file__).parents[1] / "examples/drawings.py"


def stageloom(folder, *arguments):
    subprocess.run([sys.executable, "-m", "stageloom.trainer", *arguments], check=True, cwd=folder)


@torch.no_grad()
def answers(model, processor, images):
    asked = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]}]
    texts = [processor.apply_chat_template(asked, add_generation_prompt=True)] * len(images)
    inputs = processor(text=texts, images=images, return_tensors="pt")
    written = model.generate(**inputs, max_new_tokens=16, do_sample=False)[:, inputs["input_ids"].shape[1] :]
    return processor.batch_decode(written, skip_special_tokens=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=700)
    parser.add_argument("--ranks", type=int, default=2)
    options = parser.parse_args()
    with TemporaryDirectory() as folder:
        save_model(Path(folder, "llava"), "llava", width=48, weights=False)
        Path(folder, "drawn.py").write_text(f"{DATA.read_text()}\n\ndef many():\n    return records(2000)\n")
        settings = "run.dir=run model.name=llava model.from_scratch=true data.function=drawn.py:many objective.kind=sft"
        settings += " data.cache_dir=cache train.global_batch=16 train.micro_batch=8 optimizer.lr=1e-3"
        settings += f" train.steps={options.steps} parallel.pipeline={options.ranks}"
        stageloom(folder, "train", *settings.split())
        stageloom(folder, "export", "run", "out")
        model, processor = (
            kind.from_pretrained(f"{folder}/out") for kind in (AutoModelForImageTextToText, AutoProcessor)
        )
    new = records(240, seed=1)
    images, right = [each["images"][0] for each in new], [each["messages"][1]["content"] for each in new]
    shares = {}
    for name, shown in (("their own", images), ("shuffled", random.Random(0).sample(images, len(images)))):
        written = answers(model, processor, shown)
        shares[name] = sum(map(str.__eq__, written, right)) / len(right)
        colours = sum(a.split(" ")[0] == b.split(" ")[0] for a, b in zip(written, right, strict=True)) / len(right)
        print(f"with {name} images: {shares[name]:.1%} of {len(right)} answers right, and {colours:.1%} of the colours")
    sys.exit(not (shares["their own"] > 0.9 and shares["shuffled"] < 0.2))


if __name__ == "__main__":
    main()
