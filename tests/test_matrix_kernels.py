import pytest
import torch

from compute.column_major import ColumnMajor
from compute.floats import BF16, FLOAT_TYPES
from compute.matrix import Matrix, Slice
from compute.packed12 import PACKED12, pack
from compute.row_major import RowMajor

SHAPES = [(1, 1), (7, 33), (100, 576), (257, 1100), (50, 2112)]


def matrix_of(weights, *, transposed=False, rows_per_slice=40, packed=False):
    """A Matrix over `weights` [outputs, inputs]."""
    outputs, inputs = weights.shape
    stored = weights.T.contiguous() if transposed else weights
    slices = []
    for top in range(0, len(stored), rows_per_slice):
        block = stored[top : top + rows_per_slice]
        rows = range(top, top + len(block))
        part = Slice(range(outputs), rows) if transposed else Slice(rows, range(inputs))
        part.bytes = pack(block) if packed else block
        part.place(part.bytes.data_ptr(), PACKED12 if packed else FLOAT_TYPES[weights.dtype])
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
    assert matrix_of(weights, transposed=transposed, rows_per_slice=1000)(x).equal(together)


@pytest.mark.parametrize("threads", [1, 3, 17])
def test_any_thread_count_gives_the_same_bits(threads, set_threads):
    weights, x = torch.randn(700, 320).bfloat16(), torch.randn(9, 320)
    matrices = [matrix_of(weights, transposed=transposed, rows_per_slice=300) for transposed in (False, True)]
    expected = [matrix(x) for matrix in matrices]
    set_threads(threads)
    assert all(matrix(x).equal(y) for matrix, y in zip(matrices, expected, strict=True))


@pytest.mark.parametrize("shape", [(5, 64), (100, 576), (50, 2112)])
@pytest.mark.parametrize("tokens", [1, 2, 5, 20])
def test_twelve_bit_weights_give_the_same_bits(shape, tokens):
    weights, x = torch.randn(shape).bfloat16(), torch.randn(tokens, shape[1])
    weights[0, :3] = torch.tensor([0.0, -1e-30, 1e-9])
    weights[-1, -1] = 300.0
    assert matrix_of(weights, packed=True)(x).equal(matrix_of(weights)(x))


def test_twelve_bit_form_is_a_quarter_smaller_or_declined():
    weights = torch.randn(64, 2048).bfloat16()
    assert len(pack(weights)) < 0.755 * weights.nbytes
    assert pack(weights * (torch.rand(64, 2048) < 0.5)) is None
    assert pack(weights[:, :100].contiguous()) is None
    assert RowMajor(BF16) == matrix_of(weights).format
