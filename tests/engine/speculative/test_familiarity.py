"""Which prompts a learned shared draft leaves to its base."""

import json
import random

import pytest

from outrider import StartupError
from outrider.speculative.versions.domains import CONFIG_KEY, learn_routing, read_routing
from outrider.speculative.versions.familiarity import describe_kinds, is_familiar, learn_kinds, read_kinds

START, END = [1, 2], [3, 1, 4, 5]
SYSTEM = list(range(10, 30))
# Each kind's fixed tokens before, between and after its two variable parts.
WORDING = {
    "sql": ([100, 101], list(range(110, 120)), []),
    "math": ([], [], list(range(200, 208))),
    "translate": (list(range(300, 307)), [], []),
    "chat": ([], [], []),
}


def prompts(kind, count, seed=0, system=SYSTEM, schemas=range(1000)):
    rng, (before, between, after) = random.Random(f"{kind}{seed}"), WORDING[kind]

    def words(source):
        return [source.randrange(10_000, 12_000) for _ in range(source.randrange(8, 30))]

    def message():
        first = words(random.Random(rng.choice(schemas)) if kind == "sql" else rng)
        return before + first + between + words(rng) + after

    return [system + START + message() + END for _ in range(count)]


def familiar(kinds, **options):
    """Returns the kinds whose new prompts are all familiar. Of any other, none may be."""
    found = {name: {is_familiar(each, kinds) for each in prompts(name, 20, 1, **options)} for name in WORDING}
    assert all(len(answers) == 1 for answers in found.values())
    return {name for name, answers in found.items() if True in answers}


@pytest.mark.parametrize("system", [[], SYSTEM, list(range(1000, 1150))], ids=["no system", "short", "long"])
@pytest.mark.parametrize(
    ("traffic", "expected"),
    [
        ({"sql": 56}, {"sql"}),
        ({"translate": 56}, {"translate"}),
        ({"chat": 56}, set(WORDING)),
        ({"sql": 28, "math": 28}, {"sql", "math"}),
        ({"sql": 30, "math": 20, "translate": 6}, {"sql", "math", "translate"}),
        ({"sql": 51, "chat": 5}, set(WORDING)),
        ({"sql": 120, "chat": 2}, {"sql"}),
        ({"sql": 120, "math": 3}, {"sql", "math"}),
    ],
    ids=lambda value: "+".join(sorted(value)),
)
def test_every_kind_that_was_learned_is_familiar_and_no_other(system, traffic, expected):
    learned = [prompt for kind, count in traffic.items() for prompt in prompts(kind, count, system=system)]
    assert familiar(learn_kinds(learned), system=system) == expected


@pytest.mark.parametrize("schemas", [[0], [0, 1], [0] * 6 + [1], range(20)], ids=str)
def test_a_kind_is_known_on_other_schemas_and_under_another_system_prompt(schemas):
    kinds = learn_kinds(prompts("sql", 56, schemas=schemas))
    assert familiar(kinds, schemas=range(100, 200)) == familiar(kinds, system=[7, 8, 9]) == {"sql"}


def test_a_system_prompt_makes_a_kind_but_a_date_in_it_does_not():
    kinds = learn_kinds(prompts("chat", 56))
    assert familiar(kinds, system=list(range(50, 70))) == set()
    assert familiar(kinds, system=[*SYSTEM[:-4], 98, 99, *SYSTEM[-2:]]) == set(WORDING)


def test_too_few_prompts_give_no_kinds_but_can_add_one():
    assert learn_kinds(prompts("sql", 11)) is None
    assert familiar(learn_kinds(prompts("math", 4), learn_kinds(prompts("sql", 12)))) == {"sql", "math"}


def test_traffic_with_nothing_in_common_or_too_many_kinds_leaves_nothing_out_for_good():
    assert learn_kinds([prompt[len(SYSTEM + START) : -len(END)] for prompt in prompts("chat", 56)]) == []
    kinds = None
    for first in range(1000, 1340, 20):
        kinds = learn_kinds(prompts("chat", 12, system=list(range(first, first + 20))), kinds)
    assert kinds == learn_kinds(prompts("sql", 56), kinds) == []
    assert familiar(kinds) == set(WORDING)


def store(folder, routing):
    (folder / "config.json").write_text(json.dumps({CONFIG_KEY: routing} if routing else {}))
    return folder


def test_kinds_are_read_back_and_older_versions_have_none(tmp_path):
    kinds = read_kinds(store(tmp_path, describe_kinds({"ann": learn_kinds(prompts("sql", 56)), "bob": []})))
    assert (familiar(kinds["ann"]), kinds["bob"]) == ({"sql"}, [])
    for routing in (None, learn_routing({"ann": prompts("sql", 56)}, {})):
        assert read_kinds(store(tmp_path, routing)) == {}


def test_a_shared_draft_may_serve_a_domain_and_routes_nothing_to_it(tmp_path):
    assert read_routing(store(tmp_path, describe_kinds({"ann": learn_kinds(prompts("sql", 56))})), ["ann"]) == {}


@pytest.mark.parametrize("damage", [{"format": 4}, {"kinds": []}, {"kinds": {"ann": 1}}, {"kinds": {"ann": [{}]}}])
def test_damaged_kinds_are_refused(tmp_path, damage):
    with pytest.raises(StartupError, match=CONFIG_KEY):
        read_kinds(store(tmp_path, describe_kinds({}) | damage))
