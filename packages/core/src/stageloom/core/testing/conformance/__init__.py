"""The tests that every backend has to pass."""

# ruff: noqa: E402

from __future__ import annotations

from typing import ClassVar

import pytest

from stageloom.core import Backend, get_backend
from stageloom.core._internal import backend_states
from stageloom.core.devices import TorchOperators

pytest.register_assert_rewrite(*(f"{__name__}._{part}" for part in ("channels", "device", "kernels", "operators")))

from stageloom.core.testing.conformance._channels import ChannelTests
from stageloom.core.testing.conformance._device import DeviceTests
from stageloom.core.testing.conformance._kernels import KernelTests
from stageloom.core.testing.conformance._operators import OperatorTests

__all__ = ["BackendConformance"]


class BackendConformance(DeviceTests, KernelTests, OperatorTests, ChannelTests):
    """Subclass it as `Test...` in a pytest module and set `backend_name`. Where the device is absent, it skips."""

    backend_name: ClassVar[str]

    @pytest.fixture
    def backend(self, monkeypatch: pytest.MonkeyPatch) -> Backend:
        states = {state.name: state for state in backend_states()}
        if self.backend_name not in states:
            pytest.fail(f"no entry point {self.backend_name!r} is installed in the group stageloom.backends")
        if problem := states[self.backend_name].problem:
            pytest.skip(f"{self.backend_name}: {problem}")
        monkeypatch.setenv("STAGELOOM_BACKEND", self.backend_name)
        return get_backend()

    def test_it_inherits_the_defaults_of_members_that_later_releases_add(self, backend: Backend) -> None:
        assert isinstance(backend, TorchOperators), "subclass TorchOperators, Accelerator or CpuBackend"
