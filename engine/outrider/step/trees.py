"""Token trees as arrays: a row for each request, and a column for each node."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from outrider.core.batch import Array, Floats, Ints
from outrider.tree import Probs

# A confidence is looked up in a calibration table by its log-odds, since 0.02 against 0.08 matters as much as 0.92
# against 0.98. These are the edges between the bins.
LOG_ODDS_EDGES = np.arange(-9, 10) / 2
CONFIDENCE_EDGES = 1 / (1 + np.exp(-LOG_ODDS_EDGES))
# A model can only go deeper through a node. So children that no model proposed close it only if they are nearly sure.
CLOSING_POWER = 20


class Kind(IntEnum):
    NONE = 0  # the column holds no node
    LOOKED_UP = 1  # from a drafter that runs no model
    MODELLED = 2
    # These two are verified whatever their probability, and never merged with another node.
    FIXED = 3  # of a request that states its own shape
    SPARE = 4  # added to the forward pass in order to read the target's token after it


class IntField(IntEnum):
    KIND = 0
    TOKEN = 1
    PARENT = 2  # a column before its own, or ROOT
    DEPTH = 3  # 1 for the root's children
    KEY = 4  # a hash of the tokens on its path, by which equal nodes are found; the root's is 0
    PLACE = 5  # 1 + its index in the CachedTrees, or 0 if no forward pass has it


class FloatField(IntEnum):
    CONFIDENCE = 0  # the drafter's own
    PROBABILITY = 1  # calibrated: that it is accepted, given that its parent is; 0 keeps it from being verified
    PATH_PROBABILITY = 2  # that it is accepted
    PRIORITY = 3  # that it is accepted and none of its children so far is; 0 if it may get none
    TRUST = 4  # for a looked-up node: of what it claims beyond a model, the share that comes true
    MODELLED = 5  # for a looked-up node: the probability that a model gave the same token
    EXCESS = 6  # for a looked-up node whose parent a model has given children: what it claims beyond the model


class _Field:
    def __init__(self, index: IntField | FloatField) -> None:
        self._name, self._index = "ints" if isinstance(index, IntField) else "floats", int(index)

    def __get__(self, trees: "TreeBatch", owner: type) -> Any:
        return getattr(trees, self._name)[self._index]


@dataclass(slots=True)
class TreeBatch:
    """The trees of some of a step's requests. The fields share two arrays, so that they are copied in two calls."""

    indices: Array  # [trees]: each request's index in the step
    ints: Array  # [IntField, trees, columns]
    floats: Array  # [FloatField, trees, columns]
    sizes: Array  # [trees]: the columns from here on are free
    width: int  # a bound on `sizes`
    max_depth: int  # a bound on the depths
    # For the rejection rule, on the host: what a node's children were drawn from, by request index and column.
    draft_probs: dict[int, dict[int, Probs]] = field(default_factory=dict)

    kinds = _Field(IntField.KIND)
    tokens = _Field(IntField.TOKEN)
    parents = _Field(IntField.PARENT)
    depths = _Field(IntField.DEPTH)
    keys = _Field(IntField.KEY)
    places = _Field(IntField.PLACE)
    confidences = _Field(FloatField.CONFIDENCE)
    probabilities = _Field(FloatField.PROBABILITY)
    path_probabilities = _Field(FloatField.PATH_PROBABILITY)
    priorities = _Field(FloatField.PRIORITY)
    trusts = _Field(FloatField.TRUST)
    modelled = _Field(FloatField.MODELLED)
    excesses = _Field(FloatField.EXCESS)


@dataclass(slots=True)
class CachedTrees:
    """The nodes of a TreeBatch that go through a model, in the order of their cache slots."""

    nodes: Array  # [4, trees, most nodes]: tokens, parents (indices here, or ROOT), depths, columns in the TreeBatch
    starts: Array  # [trees]: the first node of the next forward pass
    ends: Array  # [trees]
    num_new: int = 0  # a bound on the nodes of the next forward pass, over all trees


class OfferedTrees(NamedTuple):
    """Trees that were drafted on the host, or in another replica, perhaps before the requests' latest tokens."""

    indices: Ints  # [trees]: each request's index in the step
    rows: Ints  # [trees]: its row of the device's state
    num_known: Ints  # [trees]: how many of its tokens the tree follows
    kinds: Ints  # [trees, columns], as are the rest
    tokens: Ints
    parents: Ints
    confidences: Floats
    probabilities: Floats
    trusts: Floats


class Growth(NamedTuple):
    """How a draft model's trees may grow. Each array has a row for each tree."""

    kinds: Ints  # MODELLED or FIXED
    widths: Ints  # [trees, depths + 1]: the most children of a node at each depth, from the root's; the last is 0
    rooms: Ints  # the most nodes that fit in the draft's cache
    probabilities: Floats  # [trees, bins]: by confidence


class Prices(NamedTuple):
    """What time costs, in the tokens that it could emit."""

    batch: Floats  # [count + 1]: of a forward pass with so many nodes, beyond its fixed ones
    # For a draft pass, whose nodes gain only through their children:
    nodes: Floats | None = None  # of the target's verifying its first node, its second, and so on
    means: Floats | None = None  # [trees]: the chance that a node's first child is right


@dataclass(frozen=True, slots=True)
class Quota:
    """How many nodes a forward pass takes, over all trees."""

    num_fixed: int  # a bound on the FIXED and SPARE ones, all of which it takes
    count: int  # the most others
    # Only for a back end that does not pad its batches. It then takes just the nodes that gain more than they cost.
    prices: Prices | None = None


def expected_surplus(path_probability: Floats, mean: Floats | float, node_cost: Floats | float) -> Floats:
    """Returns E[max(path_probability * p - node_cost, 0)]: a child is verified only if its own p is high enough.

    A draft is mostly either sure or far off, so p is taken to follow the Beta(a, 1) distribution that has this mean.
    """
    threshold = np.minimum(node_cost / np.maximum(path_probability, 1e-9), 1)
    miss = 1 - mean
    surplus: Floats = path_probability * (mean - threshold + miss * threshold ** (1 / miss))
    return surplus
