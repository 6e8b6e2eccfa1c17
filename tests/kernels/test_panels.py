import pytest
import torch

from compute.floats import BF16
from compute.matrix import Matrix, Slice
from compute.packed12 import PACKED12
from compute.panel_shape import EXACTLY, HAS_BF16, WITH_BF16, WITH_INT8
from compute.panels import Panels, encode_bf16, encode_exactly, encode_int4, encode_int8
from compute.row_major import RowMajor

# Each with its format, and the relative error that its bits allow on normal weights.
ENCODERS = [
    pytest.param(
        encode_bf16, Panels(WITH_BF16), 0.003, marks=pytest.mark.skipif(not HAS_BF16, reason="no bf16 instructions")
    ),
    (encode_int8, Panels(WITH_INT8), 0.011),
    (encode_int4, Panels(WITH_INT8), 0.087),
]


def encoded(weights, encode, form):
    slices = []
    for top in range(0, len(weights), 128):
        part = Slice(range(top, min(top + 128, len(weights))), range(weights.shape[1]))
        part.bytes, encoding = encode(weights[top : top + 128])
        part.place(part.bytes.data_ptr(), encoding)
        slices.append(part)
    return Matrix(*weights.shape, form, slices)


@pytest.mark.parametrize(("encode", "form", "error"), ENCODERS)
@pytest.mark.parametrize("shape", [(70, 100), (200, 576), (130, 896), (257, 2048)])
def test_products_are_close_and_ignore_their_neighbours(shape, encode, form, error, set_threads):
    weights, x = torch.randn(shape).bfloat16(), torch.randn(300, shape[1])
    x[:, 7] *= 50  # an outlier channel, as real activations have
    matrix, expected = encoded(weights, encode, form), x @ weights.float().T
    together = matrix(x)
    assert (together - expected).norm() / expected.norm() < error * 1.15
    set_threads(5)
    for tokens in range(1, 9):
        assert matrix(x[255 : 255 + tokens]).equal(together[255 : 255 + tokens])


@pytest.mark.parametrize(("encode", "form", "error"), ENCODERS)
def test_zeros_stay_zero_and_a_nan_is_not_hidden(encode, form, error):
    weights, x = torch.randn(64, 128).bfloat16(), torch.randn(3, 128)
    weights[5], x[1], x[2, 9] = 0, 0, torch.nan
    y = encoded(weights, encode, form)(x)
    assert y[0, 5].abs() < 1e-20
    assert not y[1].any()
    assert y[2].isnan().all()


@pytest.mark.parametrize("shape", [(5, 63), (128, 576), (200, 2112), (64, 2050)])
@pytest.mark.parametrize("tokens", [1, 2, 5, 20])
def test_exact_panels_give_the_bits_of_the_stored_weights(shape, tokens):
    weights, x = torch.randn(shape).bfloat16(), torch.randn(tokens, shape[1])
    weights[0, :3] = torch.tensor([0.0, -1e-30, 1e-9])
    weights[-1, -1] = 300.0
    stored = encoded(weights, lambda rows: (rows, BF16), RowMajor(BF16))
    assert encoded(weights, encode_exactly, Panels(EXACTLY))(x).equal(stored(x))


def test_twelve_bit_form_is_a_quarter_smaller_or_declined():
    weights = torch.randn(64, 2048).bfloat16()
    packed, encoding = encode_exactly(weights)
    assert encoding == PACKED12
    assert len(packed) < 0.755 * weights.nbytes
    assert encode_exactly(weights * (torch.rand(64, 2048) < 0.5))[1] == BF16
