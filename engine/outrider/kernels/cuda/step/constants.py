"""The contract's constants in the form that a kernel can read, and the layouts that only these kernels know."""

import triton.language as tl

from outrider import tree
from outrider.core import batch, block_manager
from outrider.params import MAX_BIASED_TOKENS
from outrider.sampling import sampler
from outrider.step import trees
from outrider.step.trees import FloatField, IntField, Kind


def _constants(*values: int) -> list[tl.constexpr]:
    return [tl.constexpr(int(value)) for value in values]


INFINITY = tl.constexpr(float("inf"))
DRAFT_RANGE = tl.constexpr(sampler.DRAFT_RANGE)
ROOT, MAX_NODES, PADDING = _constants(tree.ROOT, block_manager.MAX_CACHED_NODES, batch.PADDING)
BLOCK_SIZE, CLOSING_POWER = _constants(block_manager.BLOCK_SIZE, trees.CLOSING_POWER)
NONE, LOOKED_UP, MODELLED, FIXED, SPARE = _constants(*Kind)
KIND, TOKEN, PARENT, DEPTH, KEY, PLACE, NUM_INTS = _constants(*IntField, len(IntField))
CONFIDENCE, PROBABILITY, PATH, PRIORITY, TRUST, RIVAL, EXCESS, NUM_FLOATS = _constants(*FloatField, len(FloatField))
NODE_TOKEN, NODE_PARENT, NODE_DEPTH, NODE_COLUMN = _constants(*range(4))  # of `CachedTrees.nodes`
FIRST_TOKEN, NUM_TOKENS, FIRST_SLOT, TREE_START, TABLE_ROW = _constants(*batch.SequenceField)
SEQUENCE_SIZE = tl.constexpr(len(batch.SequenceField))

# A request's row is 32-bit words: these options, its biases, a mark for each token id, and then its tokens.
SEED_LOW, SEED_HIGH, LENGTH, MAX_LENGTH, MIN_LENGTH, TOP_K, FLAGS = _constants(*range(7))
TEMPERATURE, TOP_P, LOG_MIN_P, PRESENCE, FREQUENCY, REPETITION = _constants(*range(7, 13))  # floats
BIASES, MARKS = _constants(16, 16 + MAX_BIASED_TOKENS)
ADJUSTS, SAMPLES, TRUNCATES, NEEDS_HOST = _constants(1, 2, 4, 8)  # the flags
# A mark's bits, from the lowest: in the prompt; ends the reply; 1 + the index of its bias; its count in the reply.
IN_PROMPT, ENDS_REPLY, BIAS_SHIFT, COUNT_UNIT = _constants(1, 2, 2, 4 << MAX_BIASED_TOKENS.bit_length())

# What the host may say of a row of logits. A positive directive is the offset of the row's bitmask, in the directives'
# own array. SKIPPED - 1 - token names the target's token.
FREE, SKIPPED = _constants(0, -1)

TILE = tl.constexpr(64)  # tree columns at a time
