"""Drafting with the base weights while a learned version is active: on request, and for an unfamiliar prompt."""

from types import SimpleNamespace
from unittest import mock

import pytest
from safetensors.torch import load_file, save_file

from outrider import RequestError
from outrider.builder import build_draft_server
from outrider.config import EngineConfig
from outrider.outputs import join_outputs
from outrider.speculative.remote.client import RemoteDrafter
from outrider.speculative.versions.familiarity import describe_kinds, learn_kinds
from tests import tiny
from tests.engine.rig import (
    PROMPT,
    DirectChannel,
    SteadyCost,
    assert_idle,
    assert_same_reply,
    create_engine,
    params,
    record_drafts,
    reply,
    run_to_end,
    shared_engine,
)
from tests.engine.speculative.prompt_kinds import CHAT, SQL, SUMS, prompts_like, with_routing
from tests.heads import write_own_head

LEARNED, BASE = {"length": 4}, {"length": 4, "version": "base"}


@pytest.fixture(scope="module", params=["colocated", "split", pytest.param("queued", marks=pytest.mark.full)])
def placed(request, target, wrong_draft):
    """An engine whose base draft is always wrong. `swap` gives the draft a version, wherever it runs."""
    remote = RemoteDrafter(1.0, lambda: 0.0) if request.param == "split" else None
    engine = holder = create_engine(target, wrong_draft, remote=remote, queued=request.param == "queued")
    if remote:
        config = EngineConfig(device="cpu", dtype=engine.info.dtype, draft_precision="exact", kv_cache_gb=0.01)
        with mock.patch("outrider.speculative.profiler.initial_cost", SteadyCost):
            holder = build_draft_server(wrong_draft, "F32", engine.info.vocab_size, engine.info.max_model_len, config)
        holder._clock = lambda: 0.0

    def swap(folder, version="v1"):
        holder.swap_draft(holder.load_draft(folder, version, lambda fraction: None))
        if remote:
            remote.bind(DirectChannel(holder), holder.handshake("draft")._replace(processors=("another",)))

    def draft_stats():
        return holder.stats() if remote else engine.stats()["drafters"]["model"]

    return SimpleNamespace(engine=engine, swap=swap, draft_stats=draft_stats)


def reports(outputs):
    return [(output.speculation.draft_version, output.speculation.accepted) for output in outputs]


@pytest.mark.parametrize("sampling", [{}, pytest.param({"temperature": 0.8, "seed": 3}, marks=pytest.mark.full)])
def test_one_batch_is_drafted_by_both_weights_and_has_one_text(placed, target, sampling):
    engine, tree = placed.engine, {"tree": [3, 2], "version": "base"}
    placed.swap(target)
    settings = BASE, LEARNED, tree, LEARNED, {"version": "base"}, "auto", "off"
    outputs = engine.generate([PROMPT] * 7, [params(max_tokens=21, speculation=each, **sampling) for each in settings])

    assert [version for version, _ in reports(outputs)] == ["base", "v1", "base", "v1", "base", "v1", "v1"]
    assert outputs[0].speculation.accepted < 8 < outputs[0].speculation.drafted
    assert outputs[1].speculation.accepted == outputs[3].speculation.accepted == 16
    for output in outputs:
        assert_same_reply(engine, output, outputs[-1])
    assert_idle(engine)


def test_the_base_outlasts_swaps_and_returning_to_it_reads_no_file(placed, target):
    engine, both = placed.engine, [params(max_tokens=21, speculation=each) for each in (BASE, LEARNED)]
    for version in ("v1", "v2"):
        placed.swap(target, version)
    assert reports(engine.generate([PROMPT] * 2, both)) == [("base", 0), ("v2", 16)]
    placed.swap(None, "base")
    outputs = engine.generate([PROMPT] * 2, both)
    assert reports(outputs) == [("base", 0)] * 2
    assert outputs[0].speculation.drafted == outputs[1].speculation.drafted > 0


def test_a_request_for_the_base_is_logged_without_verdicts(placed, target):
    placed.swap(target)
    ids = [placed.engine.add_request(PROMPT, params(speculation=each), trace=True) for each in (BASE, LEARNED)]
    outputs = run_to_end(placed.engine)
    traces = [join_outputs(outputs[request_id]).trace for request_id in ids]
    assert [(trace.draft_version, trace.verdicts.any()) for trace in traces] == [("base", False), ("v1", True)]


def test_a_prompt_unlike_those_of_its_own_tenant_falls_back_to_the_base(placed, target, tmp_path):
    engine, before = placed.engine, placed.draft_stats()["base_fallbacks"]
    kinds = {"ann": learn_kinds(prompts_like(SQL, 30)), "bob": learn_kinds(prompts_like(SUMS, 30))}
    folder = with_routing(target, tmp_path / "v1", describe_kinds(kinds))

    def fall_back(*requests):
        options = params(max_tokens=11, speculation=LEARNED)
        ids = [engine.add_request(prompts_like(kind, 1, 1)[0], options, tenant=tenant) for tenant, kind in requests]
        outputs = run_to_end(engine)
        found = reports([outputs[request_id][-1] for request_id in ids])
        assert {version for version, _ in found} == {"v1"}
        return [request for request, (_, accepted) in zip(requests, found, strict=True) if accepted < 4]

    placed.swap(folder)
    unfamiliar = [("ann", CHAT), ("bob", SQL)]
    assert fall_back(("ann", SQL), *unfamiliar, ("bob", SUMS), ("eve", CHAT)) == unfamiliar
    assert placed.draft_stats()["base_fallbacks"] - before == 2
    engine.forget("ann")
    assert fall_back(*unfamiliar) == [("bob", SQL)]
    placed.swap(target)  # it has no kinds
    assert fall_back(*unfamiliar) == []


@pytest.mark.full
def test_a_domains_own_draft_never_falls_back(target, wrong_draft, tmp_path):
    engine, routing = create_engine(target, wrong_draft), describe_kinds({"": learn_kinds(prompts_like(SQL, 30))})
    engine.swap_draft(engine.load_draft(with_routing(target, tmp_path / "v1", routing), "v1"))
    engine.swap_draft(engine.load_draft(target, "v2", lineage="model/law"))
    each = [params(max_tokens=21, speculation=LEARNED | {"domain": domain}) for domain in ("law", "new")]
    assert reports(engine.generate([PROMPT] * 2, each)) == [("v2", 16), ("v1", 0)]


@pytest.mark.full
def test_no_cached_prefix_is_shared_between_the_weights(target, tmp_path):
    engine = create_engine(target, tiny.write_checkpoint(tmp_path, seed=5))
    drafted = record_drafts(engine, "model")
    reply(engine, speculation=LEARNED)
    before = [tree.tokens for _, tree in drafted]

    engine.swap_draft(engine.load_draft(target, "v1"))
    for first, second in ((BASE, LEARNED), (LEARNED, BASE)):
        salt = str(first)
        for speculation in (first, second):
            drafted.clear()
            report = reply(engine, speculation=speculation, cache_salt=salt).speculation
            if speculation is BASE:
                assert [tree.tokens for _, tree in drafted] == before
            else:
                assert report.accepted == report.drafted > 0


@pytest.mark.parametrize("drafter", ["eagle", pytest.param("medusa", marks=pytest.mark.full)])
def test_a_head_from_nothing_has_no_base(tmp_path, target, drafter):
    engine = create_engine(target, drafter)
    routing = describe_kinds({"": learn_kinds(prompts_like(SQL, 30))})  # which the prompt is unlike
    folder = with_routing(write_own_head(tmp_path / "head", drafter, target), tmp_path / "v1", routing)
    engine.swap_draft(engine.load_draft(folder, "v1"))
    base, learned = engine.generate([PROMPT] * 2, [params(speculation=each) for each in (BASE, LEARNED)])
    assert (base.speculation.draft_version, base.speculation.drafted) == ("base", 0)
    assert learned.speculation.drafted > 20
    assert_same_reply(engine, base, learned)


@pytest.mark.full
@pytest.mark.parametrize("drafter", ["eagle", "medusa"])
def test_a_published_head_is_its_own_base(tmp_path, target, drafter):
    base, learned = (write_own_head(tmp_path / name, drafter, target) for name in ("base", "learned"))
    path = learned / "model.safetensors"
    save_file({key: -each if "lm_head" in key else each.clone() for key, each in load_file(path).items()}, path)
    engine = create_engine(target, base)
    drafted = record_drafts(engine, drafter)

    def first_tree(speculation):
        drafted.clear()
        reply(engine, max_tokens=6, speculation=speculation)
        return drafted[0][1].tokens

    before = first_tree(LEARNED)
    engine.swap_draft(engine.load_draft(learned, "v1"))
    assert first_tree(LEARNED) != first_tree(BASE) == before


def test_without_a_draft_there_is_no_version_to_report(target):
    assert reply(shared_engine(target), speculation={"version": "base"}).speculation.draft_version is None


@pytest.mark.parametrize("version", ["v1", "", "Base", "../v1", 1, True, ["base"], {}])
def test_any_other_version_is_refused(version):
    with pytest.raises(RequestError, match='version must be "base"'):
        params(speculation={"version": version})


def test_the_base_has_no_domains():
    with pytest.raises(RequestError, match="version and domain cannot both be given"):
        params(speculation={"version": "base", "domain": "sql"})
