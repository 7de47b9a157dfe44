"""The Triton kernel that moves cache slots, in all layers at once."""

import triton
import triton.language as tl

from outrider.core import block_manager

_BLOCK_SIZE = tl.constexpr(block_manager.BLOCK_SIZE)
_PIECE = tl.constexpr(2048)


@triton.jit
def find_page_slots(window_pages, slots):
    return tl.load(window_pages + slots // _BLOCK_SIZE) * _BLOCK_SIZE + slots % _BLOCK_SIZE


@triton.jit(do_not_specialize=["sources", "destinations", "num_moves"])
def move_slots(layers, sources, destinations, num_moves):
    """A layer is an address, the size of a slot in 16-bit words, and the address of its map to pages or 0.

    A program takes one sequence in one layer. It makes the moves in order, because a later one may overwrite what an
    earlier one reads.
    """
    first_move, layer = tl.program_id(0) * num_moves, layers + 3 * tl.program_id(1)
    words, width = tl.load(layer).to(tl.pointer_type(tl.int16)), tl.load(layer + 1).to(tl.int32)
    pages = tl.load(layer + 2)
    for move in range(first_move, first_move + num_moves):
        source, destination = tl.load(sources + move), tl.load(destinations + move)
        if source != destination:
            if pages != 0:
                source = find_page_slots(pages.to(tl.pointer_type(tl.int64)), source)
                destination = find_page_slots(pages.to(tl.pointer_type(tl.int64)), destination)
            for first in range(0, width, _PIECE):
                columns = first + tl.arange(0, _PIECE)
                piece = tl.load(words + source * width + columns, columns < width)
                tl.store(words + destination * width + columns, piece, columns < width)
