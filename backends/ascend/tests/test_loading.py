import os
import subprocess
import sys

import pytest

PROBE = """
import sys
from stageloom.backends.ascend._loading import load
from stageloom.core import BackendError
try:
    load()
except BackendError as error:
    print(error, {"torch", "torch_npu"} & set(sys.modules))
"""


@pytest.mark.skipif("ASCEND_HOME_PATH" in os.environ, reason="this machine has CANN")
@pytest.mark.parametrize(("installed", "words"), [(False, "torch_npu is not installed"), (True, "CANN is missing")])
def test_missing_software_is_named_and_nothing_is_imported(tmp_path, installed, words):
    if installed:
        (tmp_path / "torch_npu.py").write_text("raise SystemExit('imported')")
    output = subprocess.check_output([sys.executable, "-c", PROBE], cwd=tmp_path, text=True)
    assert output.startswith(words)
    assert output.endswith("set()\n")
