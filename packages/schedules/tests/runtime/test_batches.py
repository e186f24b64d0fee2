"""Changing lengths and microbatch counts, normalisation, clipping and evaluation."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

from stageloom.core import UsageError
from stageloom.core.testing import run_ranks
from stageloom.schedules import KINDS, Pipeline
from stageloom.schedules._runtime.stage import wgrad_store

from .reference import Apply, assert_matches, batches, counted, first, mlp, squared_error, unsplit


def _changing_lengths():
    steps = [batches([7, 3, 12, 1]), batches([6, 6, 9, 9, 9, 4]), batches([4] * 4), batches([4, 4, 4, 2])]
    steps.append(batches([3000, 3000, 3000, 4000, 5, 3000, 2100, 2000]))  # by the channel, and in a header
    for kind in KINDS:
        assert_matches(mlp, steps, squared_error, schedule=kind)


def test_lengths_change_within_and_between_steps():
    run_ranks(_changing_lengths, 2)


def _counts(kinds, counts):
    for kind in kinds:
        assert_matches(mlp, [batches([2] * count) for count in counts], squared_error, schedule=kind)


def test_fewer_microbatches_than_ranks():
    run_ranks(_counts, 4, [*KINDS, "auto"], [1, 2, 3])


def test_microbatch_counts_that_ranks_do_not_divide():
    run_ranks(_counts, 4, ["interleaved", "zb-v"], [5, 7, 9, 11, 13])


def test_a_sender_that_runs_far_ahead_overflows_into_the_payload_channel():
    steps = [batches([1500] * 40)]
    run_ranks(lambda: assert_matches(mlp, steps, squared_error, schedule="gpipe", split=[1, 7]).close(), 2)


def _same_peer_both_ways():
    for chunks in (2, 3):
        assert_matches(mlp, [batches([4] * 6)] * 2, squared_error, schedule="interleaved", stages_per_rank=chunks)


def test_activations_and_gradients_of_one_shape_between_two_ranks():
    run_ranks(_same_peer_both_ways, 2)


def _two_pipelines():
    groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    replica = dist.get_rank() % 2
    steps = [batches([2 + replica, 5, 3 * replica + 1], seed=replica)] * 2
    return assert_matches(mlp, steps, squared_error, schedule="zb-v", group=groups[replica]).local_blocks


def test_two_pipelines_with_their_own_groups_and_lengths():
    assert run_ranks(_two_pipelines, 4) == [[0, 1, 6, 7]] * 2 + [[2, 3, 4, 5]] * 2


def _ragged():
    for count_fn in (None, counted):
        ragged = batches([50] * 4, [1, 50, 0, 7])
        assert_matches(mlp, [ragged, ragged[:1], ragged], squared_error, count_fn=count_fn, schedule="zb-h1")
        nothing = assert_matches(mlp, [batches([3, 3], [0, 0])], squared_error, count_fn=count_fn, schedule="1f1b")
        assert nothing.grad_norm() == 0


def test_tokens_weigh_the_same_in_every_microbatch():
    run_ranks(_ragged, 2)


def test_the_gradient_does_not_depend_on_how_a_batch_is_cut():
    (whole,) = batches([12], [9])
    found = []
    for size in (12, 5, 1):
        torch.manual_seed(0)
        pipe = Pipeline(mlp(), "zb-v")
        pipe.step(
            [{key: value[at : at + size] for key, value in whole.items()} for at in range(0, 12, size)], squared_error
        )
        found.append(torch.cat([parameter.grad.flatten() for parameter in pipe.parameters()]))
    torch.testing.assert_close(found[1:], [found[0]] * 2, atol=1e-12, rtol=1e-12)


def _uneven_model():
    blocks = mlp(6)
    blocks[1] = Apply(lambda layers, h: h + layers[0](h * 1000) / 1000)
    blocks[2].requires_grad_(False)
    blocks[3].requires_grad_(False)
    blocks[5].layers[0].weight = blocks[0].layers[0].weight
    return blocks


def _clipping():
    pipe = assert_matches(_uneven_model, [batches([3] * 4)], squared_error, schedule="1f1b", split=[2, 2, 2])
    torch.manual_seed(0)
    whole = nn.ModuleList(_uneven_model())
    unsplit(whole, batches([3] * 4), squared_error)
    norm = pipe.clip_grad_norm_(0.1)
    assert norm == pytest.approx(float(nn.utils.clip_grad_norm_(whole.parameters(), 0.1)), rel=1e-12)
    for name, parameter in pipe.named_parameters():
        torch.testing.assert_close(parameter.grad, whole.get_parameter(name).grad, atol=1e-12, rtol=1e-12)
    return norm


def test_the_norm_is_global_and_counts_a_tied_weight_once():
    assert len(set(run_ranks(_clipping, 3))) == 1


def _norm_of(kind):
    wgrad_store._SMALL_PRODUCT = 0  # as in any model of real size
    torch.manual_seed(0)
    pipe = Pipeline([block.float() for block in mlp()], kind, kernels={})
    data = [{key: value.float() for key, value in microbatch.items()} for microbatch in batches([3] * 5)]
    return pipe.step(data, squared_error, counted).loss, pipe.grad_norm()


def test_placement_and_schedule_change_no_bit():
    (alone,) = run_ranks(_norm_of, 1, "gpipe")
    assert run_ranks(lambda: {_norm_of(kind) for kind in KINDS}, 3) == [{alone}] * 3


def _evaluation(kind):
    torch.manual_seed(0)
    blocks = mlp()
    data = batches([4, 4, 4, 1])
    with torch.no_grad():
        expected = [nn.Sequential(*blocks)(microbatch) for microbatch in data]
    total = sum(squared_error(*pair)[0] for pair in zip(expected, data, strict=True))
    pipe = Pipeline(blocks, kind)
    with torch.inference_mode():
        result = pipe.evaluate(data, squared_error, return_outputs=True)
    assert result.count == 13
    assert result.loss == pytest.approx(float(total) / 13, rel=1e-12)
    torch.testing.assert_close(result.outputs, expected)
    assert all(parameter.grad is None for parameter in pipe.parameters())
    assert math.isnan(pipe.evaluate(data).loss)
    assert pipe.evaluate(data * 30, squared_error).loss == pytest.approx(result.loss, rel=1e-12)
    with torch.no_grad():  # the request decides, not the ambient mode
        assert pipe.step(data, squared_error).loss == result.loss
    assert all(parameter.grad is not None for parameter in pipe.parameters())


@pytest.mark.parametrize("kind", ["1f1b", "interleaved", "zb-v"])
def test_evaluation_counts_each_example_once_on_every_rank(kind):
    run_ranks(_evaluation, 3, kind)


def test_the_callback_gets_each_training_step_and_no_evaluation():
    seen = []
    pipe = Pipeline(mlp(2), "1f1b", on_step=seen.append)
    result = pipe.step(batches([2]), squared_error)
    pipe.evaluate(batches([3]), squared_error)
    assert seen == [result]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([], squared_error), "no microbatches"),
        ((batches([2])[0], squared_error), "not one dict"),
        ((batches([2]), lambda output, _: output.sum()), "summed loss and its count"),
        ((batches([2]), lambda output, _: (output, 1)), r"one number, not a tensor of shape \(2, 4\)"),
        ((batches([2]), lambda output, _: (output.sum(), -1)), "count of -1"),
        ((batches([2]), squared_error, lambda _: 5), "count_fn gave 5 for microbatch 0, but loss_fn counted 2"),
        ((batches([2]), squared_error, lambda _: None), "count_fn must return a count"),
    ],
)
def test_a_bad_step_is_refused(arguments, message):
    with pytest.raises(UsageError, match=message):
        Pipeline([first()], "1f1b").step(*arguments)
