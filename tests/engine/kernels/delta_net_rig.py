"""One DeltaNet layer on any back end, with page maps that the tests set by hand. A token is a row of random inputs."""

from functools import cache
from types import SimpleNamespace

import numpy as np
import torch

from outrider.core.batch import ForwardBatch, SequenceInput
from outrider.core.block_manager import BLOCK_SIZE
from outrider.kernels.cpu.memory import Arena
from outrider.models.config import DeltaNetSpec, LayerSpec
from outrider.models.kv_cache import StateLayerCache
from outrider.models.ops import DeltaNetLayer
from outrider.tree import ROOT, TokenTree
from tests.engine.rig import create_backend

ODD = DeltaNetSpec(2, 6, 20, 37, 4)  # no size fills its vectors or its slices
NUM_TOKENS, NUM_BLOCKS, NUM_STATES = 64, 24, 4
BLOCKS, OTHER_BLOCKS = [7, 3, 11, 2, 19, 5, 13, 17], [9, 4, 8, 6, 10, 12, 14, 15]


@cache
def create_weights(spec):
    """Returns the tokens' inputs, which every type holds exactly, and the layer. Some heads forget slowly."""
    generator, heads = torch.Generator().manual_seed(0), spec.num_value_heads
    shapes = (NUM_TOKENS, spec.input_width), (spec.num_taps, spec.conv_width), (heads,), (spec.value_dim,)
    inputs, taps, biases, norm = (torch.randn(shape, generator=generator) for shape in shapes)
    return (inputs * 16).round().bfloat16() / 16, (taps, torch.logspace(-3, 0.5, heads), biases, norm)


class Rig:
    """Its pages are shuffled, and hold NaN until a pass writes them."""

    def __init__(self, backend, spec=ODD):
        self.backend, self.spec, arena = backend, spec, Arena()

        def place(tensor):
            return arena.zeros(tensor.shape, tensor.dtype).copy_(tensor).to(backend.device)

        inputs, weights = create_weights(spec)
        table, layer = SimpleNamespace(tensor=place(inputs)), DeltaNetLayer(spec, *map(place, weights), 1e-6)
        self.cache = own_cache = StateLayerCache(
            place(torch.full(((NUM_BLOCKS + 1) * BLOCK_SIZE, spec.input_width), torch.nan, dtype=backend.dtype)),
            place(torch.full((NUM_STATES, spec.num_value_heads, spec.key_dim, spec.value_dim), torch.nan)),
            place(torch.randperm(NUM_BLOCKS, generator=torch.Generator().manual_seed(1))),
            place(torch.zeros(NUM_BLOCKS, dtype=torch.int64)),
        )
        kernels = backend.create_kernels()
        heads = {"num_heads": 1, "num_kv_heads": 1, "head_dim": 16, "intermediate_size": 16, "attention_scale": 1.0}
        self.forward = backend.compile(
            lambda batch: kernels.delta_net(batch, kernels.gather_hidden(batch, table), layer, own_cache),
            [LayerSpec(**heads, rope=None, delta_net=spec)],
            SimpleNamespace(num_slots=NUM_BLOCKS * BLOCK_SIZE),
        )

    def run(self, *sequences):
        """Each sequence is its tokens, first slot and blocks, and perhaps a tree's parents. Returns their outputs."""
        batch = ForwardBatch.of(
            [SequenceInput(own, slot, blocks, len(own), *tree) for own, slot, blocks, *tree in sequences]
        )
        outputs = self.backend.to_host(self.forward(self.backend.upload_batch(batch))).copy()
        return np.split(outputs, np.cumsum([len(own) for own, *_ in sequences])[:-1])

    def save_state(self, block, page):
        self.cache.state_pages[block] = -1 - page

    def use_state(self, blocks, index):
        """Marks the state after `blocks[index]` as saved, and spoils every input that no pass may read from now on."""
        self.cache.state_pages[blocks[index]] *= -1
        self.cache.window_pages[blocks[:index]] = NUM_BLOCKS
        first_row = self.cache.window_pages[blocks[index]] * BLOCK_SIZE
        self.cache.inputs[first_row : first_row + BLOCK_SIZE - (self.spec.num_taps - 1)] = torch.nan

    def read_state(self, page):
        return self.cache.states[page].cpu().numpy().copy()


def create_reference(spec=ODD):
    return Rig(create_backend("torch"), spec)


def random_tokens(seed, count):
    return np.random.default_rng(seed).integers(NUM_TOKENS, size=count).tolist()


def run_each_path(rig, context, tree):
    """Returns the outputs of the context and the tree, with each node as the last token of a prompt."""
    paths = (rig.run((context + tree.tokens_to(node), 0, BLOCKS))[0][-1:] for node in range(len(tree)))
    return np.concatenate([*rig.run((context, 0, BLOCKS)), *paths])


CONTEXT = random_tokens(0, 45)
# Its third node lies at the end of a block. Its last four come in a later pass, and go on from three branches.
TREE = TokenTree(random_tokens(1, 12), [ROOT, ROOT, 0, 0, 1, 2, 5, 5, 6, 4, ROOT, 8], [0.0] * 12)


def run_with_saved_states(rig):
    """Returns the outputs of CONTEXT and TREE, and the state after 32 tokens."""
    rig.save_state(BLOCKS[0], 2)
    outputs = rig.run((CONTEXT[:16], 0, BLOCKS))  # the pass ends where it saves
    rig.use_state(BLOCKS, 0)
    outputs += rig.run(([1, 2], 0, OTHER_BLOCKS), ([], 20, [20, 21]), (CONTEXT[16:35], 16, BLOCKS))[2:]
    rig.save_state(BLOCKS[1], 0)  # so a replay saves it
    outputs += rig.run((CONTEXT[35:36], 35, BLOCKS))
    rig.use_state(BLOCKS, 1)
    rig.cache.states[2] = torch.nan
    rig.save_state(BLOCKS[2], 3)
    outputs += rig.run((CONTEXT[36:] + TREE.tokens[:8], 36, BLOCKS, TREE.parents[:8]), ([3], 2, OTHER_BLOCKS))[:1]
    outputs += rig.run((TREE.tokens[8:], 53, BLOCKS, TREE.parents))
    assert np.isnan(rig.read_state(3)).all()  # a tree node saves no state
    return np.concatenate(outputs), rig.read_state(0)


def run_without_saved_states(rig):
    """The same results, from prompts alone."""
    outputs = run_each_path(rig, CONTEXT, TREE)
    rig.save_state(BLOCKS[1], 1)
    rig.run((CONTEXT, 0, BLOCKS))
    return outputs, rig.read_state(1)


@cache
def expected_results():
    return run_without_saved_states(create_reference())


def assert_close(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-4, equal_nan=False)


def assert_equal(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, equal_nan=False)
