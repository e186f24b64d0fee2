"""One step of a published image-text model on two ranks. Exits 1 unless its loss is transformers' own, to 1e-4."""

import argparse
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from shapes import stageloom
from transformers import AutoModelForImageTextToText, AutoProcessor

from packages.trainer.tests.forked import read_metrics
from packages.trainer.tests.image_samples import loss_of, write_records

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    name = parser.parse_args().model
    with TemporaryDirectory() as folder:
        path = write_records(Path(folder), 3)
        settings = f"run.dir=run model.name={name} model.language_model=frozen data.path={path.name} objective.kind=sft"
        settings += (
            " data.image_processor.do_image_splitting=false train.steps=1 train.global_batch=3 train.micro_batch=2"
        )
        settings += " evaluation.tokens=0 precision.dtype=fp32 parallel.pipeline=2 pipeline.kernels=torch"
        stageloom(folder, "train", *settings.split())
        model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
        expected = loss_of(model, AutoProcessor.from_pretrained(name, do_image_splitting=False), path)
        found = read_metrics(Path(folder, "run"))[0]["loss"]
    print(f"the first loss is {found:.7f}, and transformers' is {expected:.7f}")
    sys.exit(abs(found - expected) > 1e-4)
