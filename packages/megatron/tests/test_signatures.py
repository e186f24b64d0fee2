"""What this package relies on in megatron-core, read from its source, since the newest needs triton to be imported.

MEGATRON_SOURCE names the folder of another release. Without it, the installed one is read.
"""

import ast
import os
from functools import cache
from importlib.metadata import distribution
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(os.environ.get("MEGATRON_SOURCE") or distribution("megatron-core").locate_file(""))
SOURCE = Path(find_spec("stageloom.megatron").origin).parent
SCHEDULES = "pipeline_parallel.schedules"


@cache
def parsed(path):
    return ast.parse(path.read_text("utf-8"))


def file_of(module):
    path = ROOT.joinpath(*module.split("."))
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


def definition(module, name):
    node = parsed(file_of(f"megatron.core.{module}"))
    for part in name.split("."):
        node = next(each for each in node.body if getattr(each, "name", None) == part)
    return node


def parameters(function):
    return [each.arg for each in (*function.args.args, *function.args.kwonlyargs) if each.arg != "self"]


def ours(file, name):
    return next(node for node in ast.walk(parsed(SOURCE / file)) if getattr(node, "name", None) == name)


def calls(node, name):
    found = [each for each in ast.walk(node) if isinstance(each, ast.Call)]
    return [call for call in found if name in (getattr(call.func, "id", None), getattr(call.func, "attr", None))]


def names_in(module):
    found = set()
    for node in ast.walk(parsed(file_of(module))):
        if isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
            found |= names_in(f"{module}.{node.module}")
        found |= {getattr(node, field, None) for field in ("name", "asname", "id")}
    return found


def test_every_name_that_we_import_exists():
    imports = [
        (node.module, alias.name)
        for file in SOURCE.rglob("*.py")
        for node in ast.walk(parsed(file))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("megatron.")
        for alias in node.names
    ]
    imports += [
        (f"megatron.core.{node.value.id}", node.attr)
        for file in SOURCE.rglob("*.py")
        for node in ast.walk(parsed(file))
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in ("parallel_state", "tensor_parallel")
    ]
    assert len(imports) > 20
    assert [(m, name) for m, name in imports if not file_of(f"{m}.{name}").exists() and name not in names_in(m)] == []


@pytest.mark.parametrize("kind", ["no_pipelining", "pipelining_with_interleaving", "pipelining_without_interleaving"])
def test_the_schedules_take_our_arguments(kind):
    theirs = definition(SCHEDULES, f"forward_backward_{kind}")
    assert parameters(theirs) == parameters(ours("_function.py", "__call__"))
    [finalize] = calls(theirs, "finalize_model_grads_func")
    assert (len(finalize.args), [each.arg for each in finalize.keywords]) == (2, ["pg_collection", "force_all_reduce"])


def test_the_getter_takes_megatrons_arguments():
    theirs = parameters(definition(SCHEDULES, "get_forward_backward_func"))
    assert theirs == parameters(ours("_function.py", "get_forward_backward_func"))[: len(theirs)]


def test_our_call_of_forward_step_fits():
    theirs = definition(SCHEDULES, "forward_step")
    [call] = calls(ours("_step/stage.py", "_step"), "forward_step")
    names, keywords = parameters(theirs), {each.arg for each in call.keywords}
    expected = "forward_step_func data_iterator model num_microbatches input_tensor forward_data_store config"
    assert " ".join(names[: len(call.args)]) == expected
    assert set(names[len(call.args) : -len(theirs.args.defaults)]) <= keywords <= set(names)
    returned = [node.value for node in ast.walk(theirs) if isinstance(node, ast.Return)]
    assert all(len(value.elts) == 2 for value in returned)


@pytest.mark.parametrize("layer", ["ColumnParallelLinear", "RowParallelLinear"])
def test_linear_layers_pass_only_what_we_know(layer):
    """With any other argument they would run as Megatron wrote them, and nothing would be deferred."""
    [call] = calls(definition("tensor_parallel.layers", f"{layer}.forward"), "_forward_impl")
    tables = {
        node.targets[0].id: ast.literal_eval(node.value)
        for node in parsed(SOURCE / "_step/linear.py").body
        if isinstance(node, ast.Assign)
    }
    needed = set(parameters(ours("_step/linear.py", "_ours")))
    assert not call.args
    assert needed <= {each.arg for each in call.keywords} <= {*needed, *tables["IGNORED"], *tables["NEUTRAL"]}


@pytest.mark.parametrize(
    ("module", "name", "leading"),
    [
        ("tensor_parallel.mappings", "reduce_scatter_to_sequence_parallel_region", "input_ group"),
        (
            "tensor_parallel.mappings",
            "gather_from_sequence_parallel_region",
            "input_ tensor_parallel_output_grad group",
        ),
        ("tensor_parallel.random", "CudaRNGStatesTracker.get_states", ""),
        ("tensor_parallel.random", "CudaRNGStatesTracker.set_states", "states"),
        ("distributed.distributed_data_parallel", "DistributedDataParallel.no_sync", ""),
        ("distributed.distributed_data_parallel", "DistributedDataParallel.start_grad_sync", ""),
        ("transformer.module", "Float16Module.__init__", "config module"),
        ("transformer.module", "Float16Module.forward", "fp32_output"),
        ("models.gpt.gpt_model", "GPTModel.forward", "input_ids position_ids attention_mask decoder_input labels"),
        ("optimizer", "get_standard_config_overrides", "config"),
    ],
)
def test_other_signatures(module, name, leading):
    assert parameters(definition(module, name))[: len(leading.split())] == leading.split()


def test_a_stack_reads_its_own_config_to_decide_on_recomputing():
    forward = ast.unparse(definition("transformer.transformer_block", "TransformerBlock.forward"))
    assert "self.config.recompute_granularity == 'full'" in forward
    assert "self.layers" in forward
