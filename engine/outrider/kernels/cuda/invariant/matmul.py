"""A matrix product in which one program sums all of a row's terms, in order. cuBLAS picks its order by the batch."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["num_rows"])
def multiply(
    x,
    matrix,
    bias,
    output,
    num_rows,
    IN_FEATURES: tl.constexpr,
    OUT_FEATURES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TERMS: tl.constexpr,
):
    """[rows, IN_FEATURES] by [OUT_FEATURES, IN_FEATURES]. The bias may be None."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    is_row, is_column = rows < num_rows, columns < OUT_FEATURES
    sums = tl.full([ROWS, COLUMNS], 0, tl.float32)
    for first in range(0, IN_FEATURES, TERMS):
        terms = first + tl.arange(0, TERMS)
        left = tl.load(x + rows * IN_FEATURES + terms[None, :], is_row & (terms < IN_FEATURES)[None, :], 0.0)
        right = tl.load(
            matrix + columns * IN_FEATURES + terms[:, None], is_column & (terms < IN_FEATURES)[:, None], 0.0
        )
        sums = tl.dot(left, right, sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + columns, is_column, 0.0).to(tl.float32)
    tl.store(output + rows * OUT_FEATURES + columns, sums, is_row & is_column)
