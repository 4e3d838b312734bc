import graphdsl as dml


def test_a_patched_name_stays_patched(monkeypatch):
    monkeypatch.setattr(dml, "Device", patched := object())
    assert not hasattr(dml, "no_such_name")
    assert "convolution" in dir(dml)
    assert dml.Device is patched
