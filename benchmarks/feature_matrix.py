"""Every two levels of every two of the trainer's features, run together or refused.

packages/trainer/tests/matrix has the features and says what a row must agree with. With --keep, the same command goes
on from the rows that have passed.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
import time
import traceback
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
from packages.trainer.tests.forked import start_server
from packages.trainer.tests.matrix import runs
from packages.trainer.tests.matrix.covering import cover, every_pair
from packages.trainer.tests.matrix.features import ALL, refusals

ROWS_AT_ONCE = 8


def run_some(folder, rows):
    """A row that raises ends its ranks, so the others go on without it."""
    try:
        return runs.run(folder, rows)
    except Exception:
        report = traceback.format_exc()
    named = (name for name in rows if f"the run {name}:" in report or f"the run {name}-reference:" in report)
    if (failed := next(named, None)) is None:
        return {name: ([report], {}) for name in rows}
    others = {name: row for name, row in rows.items() if name != failed}
    return {failed: ([report], {}), **(run_some(folder, others) if others else {})}


def main(folder, features, seed, seconds):
    start, (rows, refused) = time.monotonic(), cover(features, seed)
    start_server()
    runs.prepare(folder)
    stored = folder / "passed.json"
    passed = json.loads(stored.read_text()) if stored.exists() else {}
    waiting = [(f"row{number}", row) for number, row in enumerate(rows) if str(row) not in passed]
    while waiting and time.monotonic() - start < seconds:
        some, waiting = dict(waiting[:ROWS_AT_ONCE]), waiting[ROWS_AT_ONCE:]
        for name, (problems, gaps) in run_some(folder, some).items():
            levels = " ".join(f"{key}={level}" for key, level in some[name].items() if level != features[key][0])
            print(f"{name} {'FAILED' if problems else 'ok'}: {levels}", *problems, sep="\n    ", flush=True)
            passed |= {} if problems else {str(some[name]): gaps}
            for run in (name, f"{name}-reference"):
                shutil.rmtree(folder / run, ignore_errors=True)
        stored.write_text(json.dumps(passed))
    messages = zip(refused, runs.refusals_of(folder, refused), strict=True)
    wrong = [(row, said) for row, said in messages if not any(reason in (said or "") for reason in refusals(row))]
    results = [passed[str(row)] for row in rows if str(row) in passed]
    print(*(f"not refused for its reason: {each}" for each in wrong), sep="\n")
    print(f"{len(features)} features, {len(every_pair(features))} pairs of levels, of which {len(refused)} are refused")
    print(f"{len(results)} of {len(rows)} rows pass. The largest relative differences from one process in fp32:")
    for precision in sorted({each["precision"] for each in results}):
        own = [each for each in results if each["precision"] == precision]
        print(f"  {precision}:", *(f"{key} {max(e[key] for e in own):.1e}" for key in ("loss", "norm", "export")))
    print(f"The largest peak over its memory limit: {max((each.get('peak', 0) for each in results), default=0):.3f}")
    return len(results) < len(rows) or bool(wrong)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=2, help="each gives another covering array")
    parser.add_argument("--keep", type=Path, help="a folder for the runs and their results")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no further rows after this long")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        place = (options.keep or Path(scratch)).absolute()
        place.mkdir(parents=True, exist_ok=True)
        os.environ |= {"STAGELOOM_BACKEND": "cpu", "STAGELOOM_CACHE": str(place / "cache")}
        os.environ |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}
        sys.exit(main(place, ALL, options.seed, options.seconds))
