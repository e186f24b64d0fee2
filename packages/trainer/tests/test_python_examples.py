"""Each example of a user's own parts survives a kill, and ends where an unbroken run does."""

import shutil
from pathlib import Path

import pytest

from packages.trainer.tests import own_parts
from packages.trainer.tests.data_samples import saved_tokenizer
from packages.trainer.tests.model_samples import pretrained

EXAMPLES = Path(__file__).parents[3] / "examples"
# In place of the command. Only the first of the runs starts its ranks as a script does, since that takes seconds.
RUN = """
import runpy, sys
from stageloom.trainer import Trainer
Trainer._from_script = {spawns}
sys.argv = {arguments!r}
if {checks}:
    Trainer.fit = lambda self: sys.exit(not self.check())
runpy.run_path(sys.argv[0], run_name="__main__")
sys.exit()
"""


@pytest.mark.parametrize("name", ["distillation", "vit", pytest.param("diffusion", marks=pytest.mark.slow)])
def test_a_kill_and_a_resume(name, stageloom, tmp_path, forked_ranks):
    script, first = EXAMPLES / f"{name}.py", []
    assert len(script.read_text().splitlines()) < 80
    if name == "distillation":
        folder, tokenizer = saved_tokenizer(tmp_path)
        pretrained("llama", tmp_path / "teacher", vocab_size=len(tokenizer) + 3, eos_token_id=1)
        shutil.copytree(folder, tmp_path / "teacher", dirs_exist_ok=True)
        first = ["teacher", "model.hidden_size=16", "model.num_hidden_layers=2", "data.sequence_length=16"]
        first += [f"data.path={script}", "sample.tokens=2"]

    def run(*settings, spawns=False, checks=False):
        short = ["train.steps=6", "pipeline.kernels=torch", "pipeline.schedule=1f1b", "recovery.memory_dir=memory"]
        code = RUN.format(spawns=spawns, checks=checks, arguments=[str(script), *first, *short, *settings])
        return stageloom("train", fault=code, PYTHONPATH=str(EXAMPLES.parent)).succeeds()

    kill = f"train.callbacks.kill={{class: '{own_parts.__name__}:KillOnce', at: 4}}"
    killed = run("run.dir=killed", kill, "recovery.snapshot_every=1", spawns=name == "vit")
    assert "restart 1 of 3" in killed.err
    assert "resumed      step 3, from host memory" in killed.out
    whole = run("run.dir=whole", "pipeline.schedule=killed/schedule.json").metrics("whole")
    assert [line["loss"] for line in killed.metrics("killed")] == [line["loss"] for line in whole]
    assert len(whole) == 6
    assert "OK: " in run(checks=True).out
