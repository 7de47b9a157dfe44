"""Times the product of each quantized format beside the dense one. gpu.py calls it."""

import math
import timeit

import torch
from torch import Tensor
from triton.testing import do_bench_cudagraph

from outrider.kernels.backend import Backend
from outrider.kernels.cuda.quantized.layout import HIGH_BITS_TYPES, PLANE, TILE, Layout, Tiles
from outrider.kernels.cuda.quantized.linear import QuantizedLinear
from outrider.kernels.reference.packing import DenseLinear, TorchLinear
from outrider.models.weight_format import CODES, WeightFormat

ON_GPU = torch.cuda.is_available()
SHAPES, ROWS = (((4096, 4096), (28672, 4096), (4096, 14336)), (1, 8, 16, 512)) if ON_GPU else (((16, 128),), (1,))
BYTES_IN_TURN = 256 << 20 if ON_GPU else 1  # more than the L2 cache holds, as a model's weights are
GROUP_SIZE = 128  # where the file chooses it
HEADER = 0x2C002C00  # a small positive scale in every float type


def create_matrix(weight_format: WeightFormat, out_features: int, in_features: int, backend: Backend) -> TorchLinear:
    """Random codes, drawn on the device as they lie there."""
    if weight_format is WeightFormat.DENSE:
        return DenseLinear(torch.randn(out_features, in_features, device=backend.device, dtype=backend.dtype))
    layout, bits, count = Layout.typical(weight_format, GROUP_SIZE), CODES[weight_format].bits, in_features // TILE

    def draw(dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.empty(*shape, out_features, PLANE, dtype=dtype, device=backend.device).random_()

    high_bits = draw(HIGH_BITS_TYPES[bits], count) if bits in HIGH_BITS_TYPES else None
    headers = torch.full((count, layout.header_words, out_features), HEADER, dtype=torch.int32, device=backend.device)
    tiles = Tiles(layout, draw(torch.int32, count, bits // 4), high_bits, headers, None)
    return QuantizedLinear(tiles, in_features, backend.dtype)


def time_products(matrices: list[TorchLinear], x: Tensor) -> float:
    """Seconds for each. A CUDA graph leaves out the launches, as it does in a step."""

    def multiply_all() -> list[Tensor]:
        return [matrix.multiply(x) for matrix in matrices]

    seconds = do_bench_cudagraph(multiply_all) / 1000 if ON_GPU else timeit.timeit(multiply_all, number=1)
    return float(seconds) / len(matrices)


def print_quantized_products(backend: Backend, bandwidth: float) -> None:
    print("\nMicroseconds for a matrix product, and how many times as fast as the dense one it is")
    print("| Matrix | Format | Rows:", " | ".join(map(str, ROWS)), "| Share of a plain read, at 1 row |")
    print("| --- " * (len(ROWS) + 3) + "|")
    for out_features, in_features in SHAPES:
        inputs = [torch.randn(count, in_features, device=backend.device, dtype=backend.dtype) for count in ROWS]
        seconds = {}
        for each in WeightFormat:  # the dense one is first
            num_bytes = out_features * in_features * backend.bytes_per_weight(each, GROUP_SIZE)
            count = math.ceil(BYTES_IN_TURN / num_bytes)
            matrices = [create_matrix(each, out_features, in_features, backend) for _ in range(count)]
            seconds[each] = [time_products(matrices, x) for x in inputs]
            pairs = zip(seconds[each], seconds[WeightFormat.DENSE], strict=True)
            cells = " | ".join(f"{1e6 * ours:.1f} ({dense / ours:.2f}x)" for ours, dense in pairs)
            share = num_bytes / seconds[each][0] / bandwidth
            print(f"| {out_features} x {in_features} | {each} | {cells} | {share:.0%} |")
