"""Whether the installed packages are those that stageloom asks for, and can be imported."""

import platform
from importlib import import_module, metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from stageloom.trainer._workflows.doctor.result import Request, Result, Status

#: Besides the members' requirements: torch's extensions, and the vendors' libraries that come as wheels.
_ALSO_LISTED = ("stageloom", "torch", "nvidia-", "triton")


def check(_: Request) -> Result:
    # The first on the path is the one that is imported.
    found = {canonicalize_name(each.name or ""): each for each in reversed(list(metadata.distributions()))}
    wanted = [
        requirement
        for name, member in found.items()
        if name.startswith("stageloom-")
        for requirement in map(Requirement, member.requires or ())
        if not requirement.marker or requirement.marker.evaluate({"extra": ""})
    ]
    needed = {canonicalize_name(each.name) for each in wanted}
    listed = {
        str(name): found[name].version for name in sorted(found) if name in needed or name.startswith(_ALSO_LISTED)
    }
    facts = {"python": platform.python_version(), "packages": listed}
    if unmet := {text for each in wanted if (text := _unmet(each, listed.get(canonicalize_name(each.name))))}:
        remedy = "Install stageloom again from its clone or its bundle, which brings the versions that it needs."
        return Result(Status.FAIL, "; ".join(sorted(unmet)), remedy, facts)
    import_module(f"{__package__}.training")
    import torch

    from stageloom.trainer._launch.ranks import _start_method

    build = {name: value for name, value in vars(torch.version).items() if isinstance(value, str) and name[0] != "_"}
    summary = f"Python {facts['python']}, torch {torch.__version__}, transformers {listed.get('transformers')}"
    summary = f"stageloom {listed.get('stageloom-trainer')}, {summary}"
    return Result(Status.OK, summary, facts={**facts, "torch": build, "forks": _start_method() == "fork"})


def _unmet(requirement: Requirement, version: str | None) -> str | None:
    if version is None:
        return f"{requirement.name} is not installed"
    # Vendors' images have builds such as 2.11.0a0, which sort before the release that they stand for.
    if any(requirement.specifier.contains(each, prereleases=True) for each in (version, Version(version).base_version)):
        return None
    return f"{requirement.name} is {version}, and stageloom needs {requirement.specifier}"
