"""The drafter with no weights: what it finds, and whose text it may use."""

import random

import pytest

from outrider import RequestError, SamplingParams
from outrider.core.reply import count_reproduced
from outrider.outputs import join_outputs
from outrider.sampling.sampler import Sampler
from outrider.speculation_params import Speculation
from outrider.speculative.drafters.base import DraftJob
from outrider.speculative.drafters.ngram import NgramDrafter
from tests.engine.rig import PROMPT, assert_same_reply, create_engine, params, reply, run_to_end, shared_engine

LOOKUP = {"drafter": "lookup", "length": 8}
# Keeps the tiny model to letters, so that its reply survives being sent back as text.
LETTERS = {"logit_bias": dict.fromkeys(range(97, 123), 100), "temperature": 2, "seed": 1, "max_tokens": 46}


def job(prompt, generated=b"", shape=(2, 1, 1, 1), scope=b"a", prediction=b""):
    sampler = Sampler(SamplingParams(), 0, len(prompt), frozenset())
    return DraftJob("id", [*prompt, *generated], list(prediction), scope, sampler, Speculation("lookup", shape), shape)


def drafts(drafter, *args, **options):
    drafter.submit([job(*args, **options)], None)
    tree = drafter.collect().trees.get("id")
    drafter.release("id")
    return [bytes(tree.tokens_to(node)) for node in range(len(tree)) if not tree.children(node)] if tree else []


def test_longest_match_comes_first_and_a_more_recent_one_second():
    assert drafts(NgramDrafter(64), b"the cat-sat. a hat+fell. the cat") == [b"-sat", b"+fel"]
    assert drafts(NgramDrafter(64), b"the cat-sat. a hat+fell. the cat", shape=(1, 1)) == [b"-s"]


def test_no_match_gives_no_draft_tokens():
    assert drafts(NgramDrafter(64), b"abcdef") == []


def test_a_loop_is_followed_past_the_end_of_the_context():
    assert drafts(NgramDrafter(64), b"x", b"ababab", shape=(1,) * 7) == [b"abababa"]


def test_prediction_is_found_again_after_an_edit():
    assert drafts(NgramDrafter(64), b"Fix:", b"o", prediction=b"one two three") == [b"ne t", b" thr"]
    assert drafts(NgramDrafter(64), b"Fix:", b"one 2 th", prediction=b"one two three")[0] == b"ree"


def test_earlier_replies_vote():
    drafter = NgramDrafter(1 << 20)  # hashes differ in each process, and a collision would hide a vote
    for text in (b"SELECT name", b"SELECT name", b"SELECT count"):
        drafter.remember(job(b"Query:", text))
    assert drafts(drafter, b"Query:", b"SELECT ") == [b"name", b"coun"]


def test_an_earlier_prompt_is_never_proposed():
    drafter = NgramDrafter(256)
    drafter.remember(job(b"pin=1234", b"ok"))
    assert drafts(drafter, b"x", b"pin=") == []


def test_scopes_stay_apart_even_when_every_hash_collides():
    drafter = NgramDrafter(8)
    drafter.remember(job(b"Q", b"abcdefg", scope=b"owner"))
    assert all(drafts(drafter, b"Q", b"abc", scope=bytes([other])) == [] for other in range(200))


def test_forgetting_one_owner_keeps_the_others_replies_and_the_count():
    drafter = NgramDrafter(1 << 10)
    for scope in (b"bob/", b"ann/", b"ann/salt"):
        drafter.remember(job(b"Q", b"abcdefg", scope=scope))
    drafter.forget(b"ann")
    assert drafter.stats() == {"remembered_tokens": 7}
    assert [drafts(drafter, b"Q", b"abc", scope=scope) for scope in (b"ann/", b"ann/salt")] == [[], []]
    assert drafts(drafter, b"Q", b"abc", scope=b"bob/") == [b"defg"]
    drafter.remember(job(b"Q", bytes(2000)))
    assert drafter.stats() == {"remembered_tokens": 1 << 10}


def test_old_replies_expire_in_any_order_even_if_they_are_partly_overwritten():
    drafter = NgramDrafter(1 << 10)
    for created, text in ((1, b"x" * 1000), (3, b"abcdefg"), (2, b"y" * 100)):
        drafter.add_reply(b"a", [*b"Q", *text], 1, created)
    held = []
    for before in (1, 2, 3):
        drafter.expire(before)
        held.append(drafter.stats()["remembered_tokens"])
    assert held == [1024, 107, 7]
    assert drafts(drafter, b"Q", b"abc") == [b"defg"]


def test_a_chain_is_followed_through_a_forgotten_reply(monkeypatch):
    monkeypatch.setattr(
        "outrider.speculative.drafters.ngram_index.hash", lambda key: int(key[1] == "bc"), raising=False
    )
    monkeypatch.setattr("outrider.speculative.drafters.ngram_index._KEY_LENGTHS", (2,))
    drafter = NgramDrafter(1 << 20)
    for scope in (b"bob", b"ann"):
        drafter.remember(job(b"Q", b"abcdefg", scope=scope))
    drafter.forget(b"ann")
    assert drafts(drafter, b"Q", b"abc", scope=b"bob") == [b"defg"]


def test_memory_is_bounded_and_forgets_the_oldest():
    drafter, rng = NgramDrafter(4096), random.Random(0)
    replies = [rng.randbytes(100) for _ in range(100)]
    for text in replies:
        drafter.remember(job(b"Q", text))
    assert drafter.stats() == {"remembered_tokens": 4096}
    assert drafts(drafter, b"Q", replies[-1][:12])[0] == replies[-1][12:16]
    assert replies[0][12:16] not in drafts(drafter, b"Q", replies[0][:12])


def accepted_on_repeat(engine, first=None, second=None):
    for options in (first or {}, second or {}):
        tenant = options.pop("tenant", "a")
        request_id = engine.add_request(PROMPT, params(speculation=LOOKUP, **LETTERS, **options), tenant=tenant)
        output = join_outputs(run_to_end(engine)[request_id])
    return output.speculation.accepted


def test_a_reply_is_remembered(target):
    assert accepted_on_repeat(create_engine(target)) == 40
    assert accepted_on_repeat(create_engine(target), second={"store": False}) == 40


@pytest.mark.parametrize("first", [{"store": False}, {"tenant": "b"}, {"cache_salt": "pepper"}], ids=str)
def test_but_not_across_keys_or_salts_nor_with_store_false(target, first):
    assert accepted_on_repeat(create_engine(target), dict(first)) < 10


def test_nor_without_learning(target):
    engine = create_engine(target, learn=False)
    assert accepted_on_repeat(engine) < 10
    assert engine.stats()["drafters"]["lookup"]["remembered_tokens"] == 0


@pytest.mark.parametrize("speculation", ["auto", LOOKUP, {"drafter": "lookup", "tree": [2, 1, 1]}], ids=str)
def test_prediction_saves_passes_and_changes_nothing(target, speculation):
    engine = create_engine(target, learn=False)
    plain = reply(engine, speculation="off", **LETTERS)
    right = reply(engine, speculation=speculation, prediction=plain.text, **LETTERS)
    edited = reply(engine, speculation=speculation, prediction=plain.text[:20] + "123" + plain.text[22:], **LETTERS)
    wrong = reply(engine, speculation=speculation, prediction="0123456789", **LETTERS)
    for output, counters in ((right, (46, 0)), (edited, (44, 3)), (wrong, (0, 10))):
        assert_same_reply(engine, output, plain)
        assert (output.usage.accepted_prediction_tokens, output.usage.rejected_prediction_tokens) == counters
    assert min(right.speculation.accepted, edited.speculation.accepted) > 20 > wrong.speculation.accepted


def test_a_prediction_is_not_counted_twice():
    assert count_reproduced([1, 2, 3] * 5, [9, 1, 2, 3, 9, 9, 9]) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prediction": "word " * 200}, "longer than the context"),
        ({"prediction": "\ud800"}, "surrogate"),
        ({"speculation": {"verifier": "rejection"}}, "needs a draft model"),
    ],
)
def test_what_lookup_cannot_do_is_refused(target, options, message):
    with pytest.raises(RequestError, match=message):
        reply(shared_engine(target), **options)
