"""Every causal-LM type of the installed transformers, cut by `split` and run on two ranks beside the untouched model.

Each has a tiny random config with no multiplier left at 1. With --write, the table goes into docs/architectures.md.
With --halves, layers are cut in two, and a type that has no such layer is not run. With --images, it is every
image-text type instead, with text alone and with several images in one step.
"""

import argparse
import re
import sys
import warnings
from collections import Counter
from pathlib import Path

import torch.distributed as dist
import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

sys.path.append(str(Path(__file__).parents[1]))
from packages.models.tests.comparing import compare
from stageloom.core.testing import run_ranks

PAGE = Path(__file__).parents[1] / "docs/architectures.md"
MARK = "<!-- benchmarks/any_model.py --write generates what follows. -->"
TYPES_AT_ONCE = 70


def compare_all(types, halves, images):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    results = {}
    for name in types:
        results[name] = verdict, detail = compare(name, halves, images)
        if dist.get_rank() == 0:
            print(
                f"{name:28} {verdict:13} {f'{detail:.0e}' if isinstance(detail, float) else detail[:200]}", flush=True
            )
    return results


def summary(results, images=False):
    counts = Counter(verdict for verdict, _ in results.values())
    inputs = "tokens and made-up images" if images else "tokens alone"
    running = len(results) - counts["does not run"]
    return (
        f"transformers {transformers.__version__}: {running} of {len(results)} types run on a CPU from {inputs}. "
        f"Of those, {counts['exact']} are exact ({counts['exact'] / max(running, 1):.1%}), {counts['refused']} are "
        f"refused, and {counts['WRONG']} are wrong."
        + (f" {counts['stays whole']} have no layer that can be halved." if counts["stays whole"] else "")
    )


def table(results):
    def cell(verdict, detail):
        if isinstance(detail, float):
            return f"{detail:.0e}"
        return re.sub(r"[\s|]+", " ", detail if verdict == "refused" else detail.partition("\n")[0][:120]).strip()

    rows = [f"| `{name}` | {verdict} | {cell(verdict, detail)} |" for name, (verdict, detail) in results.items()]
    return "\n".join(
        [summary(results), "", "| Type | Result | Worst difference, or the reason |", "|---|---|---|", *rows]
    )


def main(types, write, halves, images):
    every = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES if images else MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    types, results = types or sorted(every), {}
    for start in range(0, len(types), TYPES_AT_ONCE):
        results |= run_ranks(compare_all, 2, types[start : start + TYPES_AT_ONCE], halves, images, timeout=3600)[0]
    print(summary(results, images))
    if write:
        PAGE.write_text(f"{PAGE.read_text().partition(MARK)[0]}{MARK}\n\n{table(results)}\n")
    return any(verdict == "WRONG" for verdict, _ in results.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("types", nargs="*", help="model types, such as llama; all by default")
    options = parser.add_mutually_exclusive_group()
    options.add_argument("--halves", action="store_true", help="cut inside the layers too")
    options.add_argument("--images", action="store_true", help="the image-text types, with their towers")
    options.add_argument("--write", action="store_true", help="replace the table in docs/architectures.md")
    sys.exit(main(**vars(parser.parse_args())))
