import subprocess
import sys

import graphdsl as dml


def test_a_patched_name_stays_patched(monkeypatch):
    monkeypatch.setattr(dml, "Device", patched := object())
    assert not hasattr(dml, "no_such_name")
    assert "convolution" in dir(dml)
    assert dml.Device is patched


def test_importing_a_submodule_does_not_load_the_library():
    program = "import sys; from graphdsl import errors; sys.exit('numpy' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
