"""How repacked weights and their operands are cut into blocks."""

from collections.abc import Callable

from llvmlite import ir

from compute.dot_tile import STEP, section_size
from compute.emit import I32, Value
from compute.jit import helper
from compute.outer_tile import STRIP
from compute.target import FEATURES, LANES

PANEL = 64  # outputs
STEP_BYTES = 4 * PANEL
MOST_STEPS = 128
OPERAND_TAIL = 8  # after a token's words for one block: an fp32 scale, and minus their sum as an int32
STRIP_WORDS = ir.VectorType(I32, STRIP)
HAS_BF16 = LANES == 16 and "avx512bf16" in FEATURES
HAS_VNNI = ("avx512vnni" if LANES == 16 else "avxvnni") in FEATURES
INT8_OFFSET = 128 if HAS_VNNI else 0  # added to stored weights, since VNNI takes them unsigned
INT4_OFFSET = 64  # added to its levels, which are at most this: AVX2 then multiplies them without saturating

# The kinds of arithmetic, each numbered by the bytes in one of its activations.
WITH_INT8, WITH_BF16, EXACTLY = 1, 2, 4


@helper
def block_shape(width: int, arithmetic: int) -> tuple[int, int]:
    """A panel's blocks, and the inputs in each. Zeros pad what lies past the width.

    A block is a run of neighbouring inputs; or in exact arithmetic, what one lane sums in a dot tile's section.
    """
    if arithmetic == EXACTLY:
        section = section_size(width)
        return (width + section - 1) // section * LANES, section // STEP * 2
    inputs = 256 if width % 256 == 0 and arithmetic == WITH_INT8 else 128 if width % 128 == 0 else 64
    return (width + inputs - 1) // inputs, inputs


def in_registers(lanes: int, apply: Callable[..., Value], *vectors: Value) -> Value:
    """Apply an instruction that takes `lanes` at a time to wider vectors."""
    starts = range(0, vectors[0].kind.count, lanes)
    return Value.join([apply(*(vector.pick(range(at, at + lanes)) for vector in vectors)) for at in starts])
