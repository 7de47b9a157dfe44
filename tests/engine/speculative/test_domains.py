"""A draft for each domain, and the routing of requests that name none."""

import json
from itertools import product

import pytest

from outrider import RequestError, StartupError
from outrider.speculative.versions.domains import CONFIG_KEY, Signature, learn_routing, read_pairs, read_routing, route
from tests.engine.rig import PROMPT, assert_idle, create_engine, params, reply
from tests.engine.speculative.prompt_kinds import CHAT, SQL, SUMS, prompts_like, with_routing


def in_domain(name):
    return params(max_tokens=21, speculation={"length": 4, "domain": name})


def test_each_request_of_a_batch_is_drafted_by_its_own_domain(target, wrong_draft):
    engine = create_engine(target, wrong_draft)
    engine.swap_draft(engine.load_draft(target, "v1", lineage="model/sql"))
    outputs = engine.generate([PROMPT] * 3, [in_domain(name) for name in (None, "sql", "new")])

    reports = [(output.speculation.draft_version, output.speculation.accepted) for output in outputs]
    assert reports == [("base", 0), ("v1", 16), ("base", 0)]
    assert engine.stats()["draft_versions"] == {"model": "base", "model/sql": "v1"}

    engine.swap_draft(engine.load_draft(None, "base", lineage="model/sql"))
    assert engine.generate([PROMPT], in_domain("sql"))[0].speculation.accepted == 0
    assert_idle(engine)


def test_the_memory_cap_limits_the_domains(target):
    engine = create_engine(target, target, domain_memory_gb=3e-4)
    assert engine.info.max_domains == 1
    for version in ("v1", "v2"):
        engine.swap_draft(engine.load_draft(target, version, lineage="model/sql"))
    with pytest.raises(StartupError, match="no room for the domain math"):
        engine.load_draft(target, "v3", lineage="model/math")


def routed_to(engine, tenant, kind, **speculation):
    engine.add_request(prompts_like(kind, 1, seed=1)[0], params(max_tokens=1, speculation=speculation), tenant=tenant)
    [output] = engine.step()
    return output.speculation.draft_version


def test_a_request_without_a_domain_is_routed_by_its_own_tenants_wording(tmp_path, target, wrong_draft):
    routing = learn_routing({"ann": prompts_like(SQL, 30), "bob": prompts_like(SUMS, 30)}, {})
    engine = create_engine(target, wrong_draft)
    engine.swap_draft(engine.load_draft(with_routing(target, tmp_path / "sql", routing), "v1", lineage="model/sql"))

    def routed():
        pairs = product(("ann", "bob", "eve", ""), (SQL, SUMS, CHAT))
        return [(tenant, kind) for tenant, kind in pairs if routed_to(engine, tenant, kind) == "v1"]

    assert routed() == [("ann", SQL), ("bob", SUMS)]
    engine.forget("ann")
    assert routed() == [("bob", SUMS)]


def test_no_other_tenants_prompts_shape_a_signature():
    alone = learn_routing({"ann": prompts_like(SQL, 30)}, {})
    crowded = learn_routing(
        {"ann": prompts_like(SQL, 30), "bob": prompts_like(SUMS, 30)}, {"bob": prompts_like(SQL, 30)}
    )
    assert crowded["tenants"]["ann"] == alone["tenants"]["ann"]


@pytest.mark.parametrize(
    ("options", "routed"),
    [({"tenants": ["bob"]}, ["bob"]), ({"tenants": ["ann", "bob"]}, []), ({"tenants": []}, []), ({}, [""])],
)
def test_format_1_routes_only_for_a_versions_sole_tenant(tmp_path, target, wrong_draft, options, routed):
    folder = with_routing(
        target, tmp_path / "sql", {"format": 1} | Signature.learn(prompts_like(SQL, 30), []).describe()
    )
    engine = create_engine(target, wrong_draft)
    engine.swap_draft(engine.load_draft(folder, "v1", lineage="model/sql", **options))

    assert [tenant for tenant in ("ann", "bob", "") if routed_to(engine, tenant, SQL) == "v1"] == routed
    assert routed_to(engine, "ann", CHAT, domain="sql") == "v1"


@pytest.mark.parametrize("damage", [{"threshold": 0.0}, {"pairs": [[1, 2]]}, {"pairs": [[1, 2, "3"]]}])
def test_damaged_routing_is_refused(tmp_path, damage):
    good = Signature.learn(prompts_like(SQL, 30), []).describe()
    for stored in (
        {"format": 1} | good | damage,
        {"format": 2, "tenants": {"ann": good | damage}},
        {"format": 2} | good,
        {"format": 3, "tenants": {"ann": good}},
    ):
        (tmp_path / "config.json").write_text(json.dumps({CONFIG_KEY: stored}))
        with pytest.raises(StartupError, match=CONFIG_KEY):
            read_routing(tmp_path, ["ann", "bob"])


def test_unseen_prompts_go_to_their_own_domain_or_to_none():
    sql, sums = prompts_like(SQL, 40), prompts_like(SUMS, 40)
    signatures = {"sql": Signature.learn(sql, sums), "sums": Signature.learn(sums, sql)}

    for kind, domain in ((SQL, "sql"), (SUMS, "sums"), (CHAT, None)):
        assert {route(prompt, signatures) for prompt in prompts_like(kind, 50, seed=1)} == {domain}
    assert not read_pairs(b"You help") & signatures["sql"].weights.keys()


def test_a_domain_with_no_wording_of_its_own_captures_nothing():
    assert Signature.learn(prompts_like(b"%s", 40), prompts_like(SQL, 40)) is None


@pytest.mark.parametrize("domain", ["", "a/b", "x" * 41, 7, "sql\n"])
def test_a_bad_domain_is_refused(domain):
    with pytest.raises(RequestError, match="domain must be"):
        in_domain(domain)


def test_a_domain_needs_a_draft(target):
    with pytest.raises(RequestError, match="domain needs"):
        reply(create_engine(target), speculation={"domain": "sql"})
