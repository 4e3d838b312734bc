from tests.support import build


def test_indices_are_64_bits_wide_unless_their_range_proves_that_32_will_do(cuda_device):
    def index_type(rows):
        (kernel,) = build(cuda_device, lambda x: x[:, -1], (rows, 2**20)).kernels
        return kernel.source.split("using Index = ")[-1].split(";")[0]

    assert [index_type(rows) for rows in (8, 2**11 + 1, "N")] == ["int", "long long", "long long"]
