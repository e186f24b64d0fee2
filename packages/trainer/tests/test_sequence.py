"""parallel.sequence, against the unsplit model. benchmarks/sequence_models.py covers many more architectures."""

from pathlib import Path

import pytest

from stageloom.core import current_step

from .model_samples import pretrained

PAIRS = f"data.path={Path(__file__).parents[3] / 'examples/data/pairs.jsonl'}"
SPLIT = ["parallel.pipeline=1", "parallel.tensor=2", "parallel.sequence=true", "pipeline.schedule=zb-h1"]
OWN = [f"model.function={Path(__file__).parent / 'matrix' / 'own.py'}:blocks"]


def check_counting_shares(job):
    """The verdict, and the numbers of tokens in the rows of which this rank took a share."""
    from stageloom.models._rows.masks import LayerMask
    from stageloom.schedules._runtime.parallel.tensor_tokens import Tokens
    from stageloom.trainer._train.check import check_rank

    def outside_steps(mask, build=LayerMask.dense.func):
        assert not ((step := current_step()) and step.tensor), "a dense mask was built"
        return build(mask)

    lengths, free = set(), Tokens.free_gathered
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Tokens, "free_gathered", lambda self, output: lengths.add(self.length) or free(self, output))
        if not job.config.model.name:  # The check of a named model's plan copies its masks.
            patch.setattr(LayerMask, "dense", property(outside_steps))
        return check_rank(job), lengths


def test_odd_rows_have_the_unsplit_gradients(on_ranks, tmp_path):
    pretrained("mixtral", tmp_path / "mixtral")
    cases = {
        "ahead": ["objective.mtp_depth=1", "pipeline.recompute=full"],
        "reward": [PAIRS, "data.sequence_length=127", "objective.kind=orm"],
        "experts": [f"model.name={tmp_path / 'mixtral'}", "data.tokenizer=bytes"],
        "refused": [*OWN, "parallel.tensor_plan=*.up:column,*.down:row"],
    }
    odd = [*SPLIT, "data.sequence_length=17", "train.global_batch=3"]
    outcomes = on_ranks(check_counting_shares, 2, {name: [*odd, *own] for name, own in cases.items()})
    assert "which of model.function's blocks treat each token alone" in outcomes.pop("refused").refusal
    for name, outcome in outcomes.items():
        agrees, lengths = outcome.value
        assert agrees, (name, outcome.out)
        assert any(length % 2 for length in lengths), name
