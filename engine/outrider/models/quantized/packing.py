"""Turns packed bits into one code for each weight, and lays the codes out by group."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

_WEIGHTS_AT_ONCE = 1 << 19  # so that the temporaries stay in the CPU's cache
_ROWS_MULTIPLE = 128  # 16 words of AWQ's 8 output features fill a cache line


def count_words(num_codes: int, bits: int) -> int:
    return -(-num_codes * bits // 32)


def transpose(columns: Tensor) -> Tensor:
    """For some columns of a wide matrix. Copying them first is faster, because its rows share cache sets."""
    return columns.contiguous().T.contiguous()


def unpack_bits(packed: Tensor, bits: int, length: int) -> Tensor:
    """Each row of `packed` is one run of codes, from the lowest bit up. Returns [rows, length], in uint8."""
    octets = packed.contiguous().flatten().view(torch.uint8).view(len(packed), -1)
    if bits == 8:
        codes = octets
    elif bits == 4:
        pairs = octets.to(torch.int16)
        codes = pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)
    else:  # `bits` bytes hold 8 codes. Three steps move them apart, into a byte each.
        eights = pad(octets, (0, -octets.shape[1] % bits)).view(len(packed), -1, bits)
        words = pad(eights, (0, 8 - bits)).view(torch.int64)
        for count in (4, 2, 1):
            mask = sum(((1 << count * bits) - 1) << start for start in range(0, 64, 16 * count))
            words = (words & mask).bitwise_or_((words >> count * bits).bitwise_and_(mask) << 8 * count)
        codes = words.view(torch.uint8).flatten(1)
    return codes[:, :length]


def group_codes(
    read_rows: Callable[[slice], Tensor], shape: tuple[int, int, int], input_order: Tensor | None = None
) -> Tensor:
    """Returns codes of this shape, [out_features, groups, group_size]. `read_rows` gives some output features'."""
    out_features, width = shape[0], shape[1] * shape[2]
    codes = torch.empty(out_features, width, dtype=torch.uint8)
    columns = None if input_order is None else input_order.clamp(min=0).numpy()
    step = _ROWS_MULTIPLE * max(1, _WEIGHTS_AT_ONCE // (width * _ROWS_MULTIPLE))
    for start in range(0, out_features, step):
        piece, rows = codes[start : start + step], read_rows(slice(start, start + step))
        if columns is None:
            piece[:, : rows.shape[1]], piece[:, rows.shape[1] :] = rows, 0
        else:  # NumPy gathers bytes several times as fast as torch
            rows.numpy().take(columns, axis=1, out=piece.numpy(), mode="wrap")
    return codes.view(shape)


def order_by_group(group_index: Tensor, num_groups: int, group_size: int) -> Tensor | None:
    """Turns each input feature's group into `LinearWeight.input_order`. No group may have too many features."""
    positions = torch.arange(len(group_index))
    if torch.equal(group_index, positions // group_size):
        return None
    groups, features = group_index.sort(stable=True)
    order = torch.full((num_groups * group_size,), -1)
    order[groups * group_size + positions - torch.searchsorted(groups, groups)] = features
    return order
