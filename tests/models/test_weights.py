import numpy as np

from models.weights import from_files


def test_a_header_that_is_padded_after_its_newline_is_read(tmp_path):
    header = b"{'descr':'<f4', 'fortran_order':False, 'shape':(2,), }\n".ljust(118)
    values = np.frombuffer(b"\n\n\n?\n\n\n@", "<f4")
    (path := tmp_path / "w.npy").write_bytes(b"\x93NUMPY\1\0\x76\0" + header + values.tobytes())
    np.testing.assert_array_equal(from_files([path])("w", (2,)), values)
