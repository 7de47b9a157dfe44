"""No tenant meets what is cached of another's text, and a purge leaves none of its own."""

import gc
import time
from functools import partial
from operator import is_not
from types import FunctionType, ModuleType

import numpy as np
import pytest
import tokenizers
from transformers import PreTrainedTokenizerFast

from outrider.core.scope import name_scope
from outrider.outputs import join_outputs
from outrider.speculative.drafters.base import DraftJob
from outrider.speculative.drafters.ngram_index import as_text
from outrider.text.tokenizer import Tokenizer
from tests.engine.rig import assert_idle, assert_same_reply, create_engine, params, run_to_end, shared_engine
from tests.engine.speculative.simulator import H100_8B, Simulation
from tests.heads import write_eagle

SECRET = list(b"The account number of this customer is 1234-5678, and it is overdrawn.")
CACHED = len(SECRET) // 16 * 16
LOOKUP = {"drafter": "lookup", "length": 4}


def send(engine, tenant, prompt=SECRET, **options):
    request_id = engine.add_request(prompt, params(**options), tenant=tenant)
    return join_outputs(run_to_end(engine)[request_id])


def cached_by_draft(drafter, tenant):
    """How much of SECRET a new request would not have to prefill."""
    job = DraftJob("probe", SECRET, (), name_scope(tenant, None), None, None, (1,))
    job.min_length = job.max_length = len(SECRET)
    [num_uncomputed] = drafter.prepare([job])
    drafter.release("probe")
    return (len(SECRET) - num_uncomputed) // 16 * 16


def holds(root, tokens):
    """Whether any list, array or string that can be reached from the root has this run of tokens."""
    needle, seen, queue = as_text(tokens), set(), [root]
    while queue:
        item = queue.pop()
        if id(item) in seen or isinstance(item, type | ModuleType | FunctionType):
            continue
        seen.add(id(item))
        if (
            isinstance(item, np.ndarray)
            and item.dtype.kind == "i"
            and np.array(tokens, item.dtype).tobytes() in item.tobytes()
        ):
            return True
        if isinstance(item, list | tuple) and item and all(type(token) is int and 0 <= token < 1024 for token in item):
            item = as_text(item)
        if isinstance(item, str) and needle in item:
            return True
        queue += filter(partial(is_not, None), gc.get_referents(item))
    return False


@pytest.fixture
def trials(monkeypatch):
    """The grammars that were tried. Plain Lark needs no rewriting, so no process is started."""
    tried = []
    monkeypatch.setattr(
        "outrider.sampling.grammar.trial_cache.prepare_grammar", lambda grammar: tried.append(grammar) or grammar
    )
    return tried


@pytest.mark.parametrize("steps_before", [None, 0, 1, 3], ids=["finished", "waiting", "prefilled", "decoding"])
def test_a_tenant_leaves_nothing_and_the_others_lose_nothing(tmp_path, deep_target, trials, steps_before):
    engine = create_engine(deep_target, [deep_target, write_eagle(tmp_path), "self", "lookahead"], kv_cache_gb=0.01)
    names = ("model", "eagle", "self", "lookahead", "lookup")
    each = [params(max_tokens=16, speculation={"drafter": name, "length": 2}) for name in names]
    each += [params(cache_salt="pepper", stop=[as_text(SECRET)])]
    each += [params(grammar=f'start: "{as_text(SECRET)}"', ignore_eos=False)]
    ids = [engine.add_request(SECRET, options, tenant="ann") for options in each]
    outputs = [output for _ in range(100 if steps_before is None else steps_before) for output in engine.step()]
    assert holds(engine, SECRET[:24])
    engine.forget("ann")
    outputs += [output for parts in run_to_end(engine).values() for output in parts]
    replies = [join_outputs([output for output in outputs if output.request_id == key]) for key in ids]

    assert not holds(engine, SECRET[:24]) and not holds(engine, replies[0].token_ids[:8])
    assert engine.stats()["drafters"]["lookup"]["remembered_tokens"] == 0
    assert engine.stats()["error"] is None
    assert_idle(engine)
    drafts = [engine._speculator._drafters[name] for name in names[:2]]
    assert [cached_by_draft(draft, "ann") for draft in drafts] == [0, 0]
    assert send(engine, "ann", cache_salt="pepper", max_tokens=1).usage.cached_tokens == 0
    again = [send(engine, "ann", max_tokens=16, speculation=options.speculation) for options in each[:2]]
    assert again[0].usage.cached_tokens == 0
    for reply in replies[: len(names)]:
        assert_same_reply(engine, reply, again[0])

    engine.forget("bob")
    assert [cached_by_draft(draft, "ann") for draft in drafts] == [CACHED, CACHED]
    kept = send(engine, "ann", max_tokens=16, speculation=LOOKUP)
    assert (kept.usage.cached_tokens, kept.speculation.accepted) == (CACHED, 12)


@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_later_request_shares_no_prefill_with_a_forgotten_one(target, steps_before):
    engine = create_engine(target)
    for _ in range(2):
        engine.add_request(SECRET, params(), tenant="ann")
    for _ in range(steps_before):
        engine.step()
    engine.forget("ann")
    later = engine.add_request(SECRET, params(), tenant="ann")
    assert run_to_end(engine)[later][-1].usage.cached_tokens == 0
    assert send(engine, "ann").usage.cached_tokens == CACHED
    assert_idle(engine)


def test_a_request_that_was_on_its_way_is_forgotten_too(target, trials):
    engine, arrived = create_engine(target), time.time()
    engine.forget("ann")
    options = params(grammar=f'start: "{as_text(SECRET)}"', ignore_eos=False)
    engine.add_request(SECRET, options, tenant="ann", arrived=arrived)
    run_to_end(engine)
    assert not holds(engine, SECRET[:16])
    assert send(engine, "ann").usage.cached_tokens == 0


@pytest.mark.parametrize("when", ["finished", "running", "disconnected"])
def test_a_split_draft_forgets(when):
    simulation = Simulation(H100_8B, split=True)
    engine, channel = simulation.engine, simulation.bind(0.003)
    for tenant in ("ann", "bob"):
        engine.add_request(SECRET, params(speculation=2, logprobs=None, max_tokens=64), tenant=tenant)
    for _ in range(3 if when == "running" else 100):
        engine.step()
    draft = channel.service._drafter
    assert cached_by_draft(draft, "ann") == CACHED
    channel.is_broken = when == "disconnected"
    engine.forget("ann")
    run_to_end(engine)
    assert cached_by_draft(draft, "ann") == 0
    assert cached_by_draft(draft, "bob") == (0 if when == "disconnected" else CACHED)
    channel.calls.clear()
    assert not holds(channel.service, SECRET[:24])


@pytest.mark.parametrize("padding", [0, 20_000], ids=["small", "large"])
def test_a_grammar_is_tried_once_for_each_tenant_until_its_purge(target, trials, padding):
    engine = create_engine(target)

    def count_trials(*tenants):
        trials.clear()
        for tenant in tenants:
            send(engine, tenant, grammar='start: "yes"' + " " * padding, ignore_eos=False)
        return len(trials)

    assert [count_trials("ann", "ann"), count_trials("bob"), count_trials("ann", "bob")] == [1, 1, 0]
    engine.forget("ann")
    assert [count_trials("bob"), count_trials("ann")] == [0, 1]


def test_a_grammar_whose_trial_spans_a_purge_is_not_kept(target, monkeypatch):
    engine = create_engine(target)
    monkeypatch.setattr(
        "outrider.sampling.grammar.trial_cache.prepare_grammar", lambda grammar: engine.forget("ann") or grammar
    )
    engine.compile_grammar(f'start: "{as_text(SECRET)}"', "ann", time.time())
    assert not holds(engine, SECRET)


def test_only_one_requests_choices_share_the_search_of_their_stop_strings(target, monkeypatch):
    tokenizer, searched = shared_engine(target).tokenizer, []
    monkeypatch.setattr(tokenizer, "_control_pattern", type("Spy", (), {"search": staticmethod(searched.append)}))
    stops = ["The end"]
    for options in [params(stop=stops, seed=0), params(stop=stops, seed=1), params(stop=list(stops))]:
        tokenizer.stops_with_control_tokens(options)
    assert len(searched) == 2


def test_the_tokenizer_keeps_no_words(tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1, "b$": 2}, []))
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(tmp_path)
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.encode("ab") == [0, 1]
    tokenizer._backend.model.end_of_word_suffix = "$"  # a word that was kept would still be spelled the old way
    assert tokenizer.encode("ab") == [0, 2]
