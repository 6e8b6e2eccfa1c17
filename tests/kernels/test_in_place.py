import pytest
import torch

from compute.column_major import ColumnMajor, encode_panels
from compute.floats import FLOAT_TYPES
from compute.matrix import Matrix, Slice
from compute.row_major import RowMajor

SHAPES = [(1, 1), (7, 33), (100, 576), (257, 1100), (50, 2112)]


def matrix_of(weights, *, transposed=False, rows_per_slice=64):
    """A Matrix over `weights` [outputs, inputs]."""
    outputs, inputs = weights.shape
    stored = weights.T.contiguous() if transposed else weights
    slices = []
    for top in range(0, len(stored), rows_per_slice):
        block = stored[top : top + rows_per_slice]
        rows = range(top, top + len(block))
        part = Slice(range(outputs), rows) if transposed else Slice(rows, range(inputs))
        part.bytes = block
        part.place(part.bytes.data_ptr(), FLOAT_TYPES[weights.dtype])
        slices.append(part)
    return Matrix(outputs, inputs, ColumnMajor() if transposed else RowMajor(FLOAT_TYPES[weights.dtype]), slices)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("shape", SHAPES)
def test_products_match_torch_and_ignore_their_neighbours(shape, dtype, transposed):
    weights, x = torch.randn(shape).to(dtype), torch.randn(23, shape[1])
    matrix = matrix_of(weights, transposed=transposed)
    together = matrix(x)
    torch.testing.assert_close(together.double(), x.double() @ weights.double().T, atol=3e-4, rtol=1e-5)
    for tokens in range(1, 10):
        assert matrix(x[3 : 3 + tokens]).equal(together[3 : 3 + tokens])
    assert matrix_of(weights, transposed=transposed, rows_per_slice=1024)(x).equal(together)
    if transposed:
        (copy, encoding), part = encode_panels(weights), Slice(*map(range, shape))
        part.place(copy.data_ptr(), encoding)
        assert Matrix(*shape, ColumnMajor(in_panels=True), [part])(x).equal(together)


@pytest.mark.parametrize("threads", [1, 3, 17])
def test_any_thread_count_gives_the_same_bits(threads, set_threads):
    weights, x = torch.randn(700, 320).bfloat16(), torch.randn(9, 320)
    matrices = [matrix_of(weights, transposed=transposed, rows_per_slice=320) for transposed in (False, True)]
    expected = [matrix(x) for matrix in matrices]
    set_threads(threads)
    assert all(matrix(x).equal(y) for matrix, y in zip(matrices, expected, strict=True))
