"""Triton's operations on trees and batches, beside the host's."""

import numpy as np
import pytest

from outrider.step.kernels import as_ints
from outrider.step.records import BlockTables
from outrider.step.trees import Kind, Quota
from outrider.tree import ROOT
from tests.gpu.step_rig import compare, fake_logits, growth_of, offer, options, random_tree

ROWS = [7, 0, 11, 3]


def start(driver, lengths, **params):
    for row, length in zip(ROWS, lengths, strict=False):
        tokens = np.random.default_rng(row).integers(150, size=length).tolist()
        driver.kernels.start_request(row, tokens, options(length, row, **{"temperature": 0} | params))


def test_trees_are_rerooted_at_the_tokens_gained_since():
    def scenario(driver):
        rng = np.random.default_rng(0)
        start(driver, [5, 6, 7, 8])
        trees = [random_tree(rng, size, Kind.LOOKED_UP, 2) for size in (70, 40, 30, 9)]
        deep = next(node for node in trees[2] if node[2] != ROOT and trees[2][node[2]][2] == ROOT)
        news = [trees[1][0][1], trees[2][deep[2]][1], deep[1], 99]
        driver.kernels.append_tokens(as_ints(ROWS), as_ints([0, 1, 2, 1]), as_ints(news))
        rows, _ = driver.see_trees(driver.kernels.upload_trees(offer(range(4), ROWS, [5, 6, 7, 8], trees), 5, 80))
        assert set(rows) == {0, 1, 2}

    compare(scenario)


@pytest.mark.parametrize(("count", "rooms"), [(25, [30, 3, 6, 5]), (500, [100, 0, 2, 9]), (0, [4] * 4)])
def test_joined_trees_are_merged_and_share_one_quota(count, rooms):
    def scenario(driver):
        rng, kernels = np.random.default_rng(count), driver.kernels
        start(driver, [5, 6, 7, 8], max_length=11)
        drafted = [random_tree(rng, *each, 3) for each in ((40, Kind.MODELLED), (9, Kind.MODELLED), (4, Kind.FIXED))]
        looked_up = [random_tree(rng, size, Kind.LOOKED_UP, 3) for size in (8, 30, 12)]
        spare = [[(Kind.SPARE, 9 + node, node - 1, 0) for node in range(5)]] * 2
        parts = [([0, 1, 2], drafted), ([3, 0, 1], looked_up), ([0], [random_tree(rng, 8, Kind.LOOKED_UP, 3)])]
        offers = [offer(at, as_ints(ROWS)[at], as_ints(at) + 5, trees) for at, trees in [*parts, ([0, 3], spare)]]
        trees = kernels.join_trees([kernels.upload_trees(each, 8) for each in offers], 4)
        driver.see_trees(trees)
        cached = kernels.select_nodes(trees, as_ints(rooms), as_ints([4, 9, 9, 1]), as_ints(ROWS), Quota(14, count))
        driver.see_trees(trees)
        driver.see_cached(cached)

    compare(scenario)


def test_a_pass_takes_ragged_chunks_windows_and_scored_tokens():
    def scenario(driver):
        start(driver, [530, 20, 3, 40])
        tables, others = driver.create_tables(), driver.create_tables(1)
        sequences = driver.sequences(ROWS, offsets=[1, 4, 9, 1], limits=[600, 7, 9, 60])
        for max_committed in (540, 64):
            driver.pack(tables, sequences, None, max_committed, 100, others)
        driver.pack(BlockTables(others.blocks, None), sequences, None, 4)

        driver.kernels.write_computed(tables, as_ints(ROWS), as_ints([529, 2, 0, 30]))
        sequences = driver.sequences(ROWS, limits=[1, 5, 3, 10], num_scored=[0, 5, 2, 0])
        trees = driver.kernels.join_trees([], 4)
        cached = driver.kernels.select_nodes(trees, *[as_ints([0] * 4)] * 2, as_ints(ROWS), Quota(0, 0))
        packed, inputs = driver.pack(tables, sequences, cached, 19)
        accepted = driver.verify(trees, cached, sequences, packed, fake_logits(inputs), 1)
        driver.keep(tables, sequences, cached, accepted)
        assert driver.counts.tolist() == [1, 0, 1, 1]

    compare(scenario)


def test_whole_steps_draft_verify_and_keep_the_same():
    def scenario(driver):
        kernels, lengths = driver.kernels, as_ints([14, 30, 3])
        start(driver, lengths, end_tokens=range(0, 150, 5), max_length=32)
        target, draft, rows = driver.create_tables(), driver.create_tables(1), as_ints(ROWS[:3])
        kernels.write_computed(target, rows, lengths - 1)
        sequences, drafting = driver.sequences(rows), driver.sequences(rows[::-1], [2, 1, 0], offsets=[0, 16, 0])
        kinds = [Kind.FIXED, Kind.MODELLED, Kind.MODELLED]
        growth = kernels.upload(growth_of(kinds, [[2, 1, 0, 0], [3, 2, 2, 0], [3, 3, 2, 0]], [2, 3, 8]))
        emitted = []
        for _ in range(2):
            trees, cached = kernels.create_trees(drafting.device.indices, 12), kernels.create_cached(3, 8)
            packed, inputs = driver.pack(draft, drafting, cached, 40)
            first = int(fake_logits(inputs)[2].argmax())
            second = int(fake_logits(as_ints([[first, lengths[0]]])).argmax())
            chain = [(Kind.LOOKED_UP, first, ROOT, 0.9), (Kind.LOOKED_UP, second, 0, 0.96), (Kind.SPARE, 1, ROOT, 0)]
            lookup = kernels.upload_trees(offer([0], rows[:1], lengths[:1], [chain]), 4)
            offered = kernels.join_trees([lookup], 3)
            for level in range(3):
                if level:
                    kernels.choose_frontier(trees, cached, growth, Quota(2, 3))
                    driver.see_cached(cached)
                    packed, inputs = driver.pack(draft, drafting, cached, 0)
                logits = driver.put(fake_logits(inputs, noise=0.3))
                kernels.grow(trees, cached, drafting, growth, packed, logits, min_path_probability=0.2, offered=offered)
                driver.see_trees(trees)
            trees = kernels.join_trees([trees, lookup], 3)
            chosen = kernels.select_nodes(trees, as_ints([9] * 3), as_ints([4] * 3), rows, Quota(5, 8))
            packed, inputs = driver.pack(target, sequences, chosen, 3)
            accepted = driver.verify(trees, chosen, sequences, packed, fake_logits(inputs), [3, -1, 0])
            driver.keep(target, sequences, chosen, accepted)
            driver.keep(draft, drafting, cached, accepted)
            lengths = lengths + driver.counts
            emitted.append(driver.counts)
        assert np.max(emitted) >= 3 and lengths[1] == 32

    compare(scenario)


def test_a_replica_grows_seeded_trees_without_repeating_their_nodes():
    def scenario(driver):
        kernels = driver.kernels
        kernels.start_request(2, [4, 5, 6], options(3, temperature=0))
        best = int(fake_logits(as_ints([[6, 2]])).argmax())
        seeds = [(Kind.MODELLED, best, ROOT, 0.5), (Kind.MODELLED, 3, 0, 0.5), (Kind.MODELLED, 8, 1, 0.5)]
        trees, cached = kernels.upload_trees(offer([0], [2], [3], [seeds]), 3, 20), kernels.create_cached(1, 6)
        growth = kernels.upload(growth_of([Kind.MODELLED], [[2, 2, 2, 0]], [6]))
        tables, sequences = driver.create_tables(), driver.sequences([2])
        for max_committed, min_depth in ((3, 1), (0, 3)):
            kernels.choose_frontier(trees, cached, growth, Quota(0, 2 if max_committed else 1), min_depth)
            driver.see_cached(cached)
            packed, inputs = driver.pack(tables, sequences, cached, max_committed)
            kernels.grow(
                trees, cached, sequences, growth, packed, driver.put(fake_logits(inputs)), min_path_probability=0
            )
            driver.see_trees(trees)

    compare(scenario)


def test_a_node_that_ends_the_reply_gets_no_children():
    def scenario(driver):
        kernels, logits = driver.kernels, fake_logits(as_ints([[6, 2]]))
        kernels.start_request(2, [4, 5, 6], options(3, end_tokens=[int(logits.argmax())], temperature=0))
        sequences, growth = driver.sequences([2]), kernels.upload(growth_of([Kind.MODELLED], [[2, 2, 0]], [6]))
        trees, cached = kernels.create_trees(sequences.device.indices, 2), kernels.create_cached(1, 6)
        packed, _ = driver.pack(driver.create_tables(), sequences, cached, 3)
        kernels.grow(trees, cached, sequences, growth, packed, driver.put(logits), min_path_probability=0)
        assert (driver.read(trees.priorities)[0] > 0).tolist() == [[False, True]]

    compare(scenario)


def test_a_cleared_row_holds_nothing():
    def scenario(driver):
        start(driver, [9], presence_penalty=1)
        driver.kernels.append_tokens(as_ints(ROWS[:1]), as_ints([70]), np.arange(70))
        driver.pack(driver.create_tables(), driver.sequences(ROWS[:1]), None, 79)
        driver.kernels.clear_request(ROWS[0])

    assert not compare(scenario).kernels._rows.state.any()
