"""The time and memory of preparing a corpus, beside one ten times larger, and beside that one with a single worker.

python benchmarks/prepare_scaling.py [--rounds COUNT] [--scale FACTOR] [--speed-up]

--speed-up times only every core against one process, on four times the smaller corpus.
Each measurement is a new process with an empty cache. Imports and loading the tokenizer are not timed, since a
fixed cost would flatter the ratio. A single worker still has the tokenizer's own threads.
"""

import argparse
import json
import multiprocessing
import random
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path
from pydoc_data.topics import topics

import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast  # noqa: F401 (imported once, before the forks)

from stageloom.trainer._data.config import DataConfig
from stageloom.trainer._data.workers import usable_cores
from stageloom.trainer._train.configs.schema import Config
from stageloom.trainer._train.parts import load_tokenizer, prepare_tokens

PARAGRAPHS = [each for topic in topics.values() for each in topic.split("\n\n") if each.strip()]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def text(draw):
    return "\n\n".join(draw(8))


def record(draw):
    return json.dumps({"text": text(draw)})


def chat(draw):
    messages = zip(("user", "assistant") * 2, draw(4), strict=True)
    return json.dumps({"messages": [{"role": role, "content": words} for role, words in messages]})


# Each case's suffix, line, megabytes in the smaller corpus, tokenizer and objective.
CASES = {
    "text, BPE": (".txt", text, 2, "bpe", "pretrain"),
    "JSON Lines, bytes": (".jsonl", record, 16, "bytes", "pretrain"),
    "chats, template, BPE, packed": (".jsonl", chat, 1, "bpe", "sft"),
}


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def write_tokenizer(folder):
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(PARAGRAPHS, 8000, show_progress=False, special_tokens=["<|im_start|>", "<|im_end|>"])
    whole = tokenizers.Tokenizer.from_str(backend.to_str())
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=whole, eos_token="<|im_end|>", chat_template=CHATML)
    tokenizer.save_pretrained(folder)


def write_corpus(path, line, size):
    generator = random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        while size > 0:
            size -= file.write(line(lambda count: generator.choices(PARAGRAPHS, k=count)) + "\n")
    return path


def peak_mebibytes(who=resource.RUSAGE_SELF):
    return resource.getrusage(who).ru_maxrss / 1024


def measure(path, workers, tokenizer_name, kind):
    with tempfile.TemporaryDirectory() as cache, redirect_stderr(StringIO()):
        config = Config(
            data=DataConfig(str(path), sequence_length=1024, tokenizer=tokenizer_name, packing=True, cache_dir=cache)
        )
        config.objective.kind, config.data.workers = kind, workers
        tokenizer = load_tokenizer(config)
        before, start = peak_mebibytes(), time.perf_counter()
        data = prepare_tokens(config, tokenizer=tokenizer)
        seconds, worker = time.perf_counter() - start, peak_mebibytes(resource.RUSAGE_CHILDREN)
        return seconds, peak_mebibytes(), peak_mebibytes() - before, worker, data.train.store.entry.facts


def compare(name, paths, tokenizer, kind, rounds):
    cases = [(paths[0], None), (paths[1], None), (paths[1], 1)]
    results = [[apart(measure, *case, tokenizer, kind) for case in cases] for _ in range(rounds)]
    if any(large[-1] != alone[-1] for _, large, alone in results):
        raise SystemExit(f"{name}: the workers have changed the tokens or the counts")
    ratios = [large[0] / small[0] for small, large, _ in results]
    print(f"{name}: {statistics.median(ratios):.1f} times as long ({min(ratios):.1f} to {max(ratios):.1f})")
    for (path, workers), runs in zip(cases, zip(*results, strict=True), strict=True):
        seconds, peak, added, worker = map(statistics.median, zip(*(run[:-1] for run in runs), strict=True))
        print(
            f"  {path.stat().st_size / 1e6:5.0f} MB, {'one process' if workers else 'every core':11}: "
            f"{seconds:5.2f} s, peak {peak:.0f} MiB, of which {added:.0f} came with the data"
            + (f"; a worker's, with the pages that it shares, {worker:.0f} MiB" if worker else "")
        )


def speed_up(name, path, tokenizer, kind, rounds):
    results = [[apart(measure, path, workers, tokenizer, kind) for workers in (1, None)] for _ in range(rounds)]
    if any(alone[-1] != together[-1] for alone, together in results):
        raise SystemExit(f"{name}: the workers have changed the tokens or the counts")
    ratios = [alone[0] / together[0] for alone, together in results]
    one, every = (statistics.median(run[0] for run in runs) for runs in zip(*results, strict=True))
    print(
        f"{name}, {path.stat().st_size / 1e6:.0f} MB: {one:.2f} s in one process, {every:.2f} s on {usable_cores()} "
        f"cores, {statistics.median(ratios):.2f} times as fast ({min(ratios):.2f} to {max(ratios):.2f})"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, help="4, or 2 with --speed-up")
    parser.add_argument("--speed-up", action="store_true")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every corpus's size")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        names = {"bytes": "bytes", "bpe": f"{scratch}/bpe"}
        apart(write_tokenizer, names["bpe"])
        for name, (suffix, line, megabytes, tokenizer, kind) in CASES.items():
            size = megabytes * 1e6 * arguments.scale
            if arguments.speed_up:
                path = write_corpus(Path(scratch, f"corpus{suffix}"), line, size * 4)
                speed_up(name, path, names[tokenizer], kind, arguments.rounds or 2)
                continue
            paths = [write_corpus(Path(scratch, f"{times}{suffix}"), line, size * times) for times in (1, 10)]
            compare(name, paths, names[tokenizer], kind, arguments.rounds or 4)


if __name__ == "__main__":
    main()
