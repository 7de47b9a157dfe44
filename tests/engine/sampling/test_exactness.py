"""Speculation never changes what the target says: by enumeration, by statistics, and reply for reply."""

from collections import defaultdict
from itertools import product

import numpy as np
import pytest
import torch

from outrider.sampling import rejection
from outrider.sampling.coupled import verify_coupled
from outrider.sampling.rejection import draw_children, verify_rejection
from outrider.tree import ROOT, TokenTree
from tests.engine.rig import PROMPT, assert_same_reply, oracle, oracle_logits, params, reply, shared_engine


class EveryChance:
    """Runs a random procedure once for each way that its choices can fall."""

    def outcomes(self, procedure):
        self.pending = [[]]
        while self.pending:
            self.script, self.made, self.probability = self.pending.pop(), [], 1.0
            yield procedure(self), self.probability

    def choose(self, weights):
        if len(self.made) < len(self.script):
            choice = self.script[len(self.made)]
        else:
            choice, *others = np.flatnonzero(weights).tolist()
            self.pending += [[*self.made, other] for other in others]
        self.made.append(choice)
        self.probability *= weights[choice] / weights.sum()
        return choice


def toy_model(seed):
    """Three tokens, a different distribution after every prefix, and now and then a token ruled out."""
    rng, table = np.random.default_rng(seed), {}
    for prefix in (prefix for length in range(4) for prefix in product(range(3), repeat=length)):
        weights = rng.random(3) + 0.05
        if prefix and rng.random() < 0.4:
            weights[rng.integers(3)] = 0
        table[prefix] = weights / weights.sum()
    return lambda prefix: table[tuple(prefix)]


def enumeration_error(rule, shape, max_nodes=99):
    target, draft = toy_model(1), toy_model(2)

    def one_step(chance):
        tree, level = TokenTree(), [ROOT]
        for width in shape:
            parents, level = level, []
            for node in parents:
                probs = tree.draft_probs[node] = draft(tree.tokens_to(node))
                children = draw_children(probs, width, rule == "with replacement", chance)
                level += [tree.add(token, node, 0) for token in children]
        del tree.tokens[max_nodes:], tree.parents[max_nodes:]
        if rule == "coupled":
            path, last = verify_coupled(tree, lambda node: chance.choose(target(tree.tokens_to(node))))
        else:
            path, last = verify_rejection(tree, lambda n: target(tree.tokens_to(n)), rule == "with replacement", chance)
        return (*(tree.tokens[node] for node in path), last)

    emitted = defaultdict(float)
    for tokens, probability in EveryChance().outcomes(one_step):
        emitted[tokens] += probability

    def plain(tokens, start):
        return np.prod([target(tokens[:index])[tokens[index]] for index in range(start, len(tokens))])

    texts = product(range(3), repeat=len(shape) + 1)
    return max(
        abs(sum(emitted[text[:cut]] * plain(text, cut) for cut in range(1, len(text) + 1)) - plain(text, 0))
        for text in texts
    )


@pytest.mark.parametrize("rule", ["coupled", "with replacement", "without replacement"])
@pytest.mark.parametrize(("shape", "max_nodes"), [((1, 1, 1), 99), ((3,), 99), ((4,), 99), ((2, 2), 99), ((2, 2), 3)])
def test_rule_is_exact_by_enumeration(rule, shape, max_nodes):
    assert enumeration_error(rule, shape, max_nodes) < 1e-12


@pytest.fixture
def biased_rule(monkeypatch):
    """The classic mistake: after a rejection, sample the target's distribution rather than the residual."""
    correct = rejection._try_children
    monkeypatch.setattr(rejection, "_try_children", lambda *args: (correct(*args)[0], args[2]))


@pytest.mark.usefixtures("biased_rule")
def test_enumeration_catches_a_biased_rule():
    assert enumeration_error("without replacement", (1, 1, 1)) > 0.01


def chi_square_score(target, draft, speculation):
    """How many standard deviations the first three tokens of 2,000 seeds lie from their exact distribution."""
    prompt, temperature, top_k = PROMPT[:5], 0.8, 3
    exact = {(): 1.0}
    for _ in range(3):
        tops = {text: torch.tensor(oracle_logits(target, [*prompt, *text])[-1]).topk(top_k) for text in exact}
        exact = {
            (*text, token): exact[text] * probability
            for text, top in tops.items()
            for token, probability in zip(
                top.indices.tolist(), (top.values / temperature).softmax(0).tolist(), strict=True
            )
        }
    options = {"temperature": temperature, "top_k": top_k, "max_tokens": 4, "logprobs": None}
    every_seed = [params(seed=seed, speculation=speculation, **options) for seed in range(2000)]
    engine = shared_engine(target, draft, dtype="float32")
    size = 4 if speculation == "auto" else 2000  # under a heavy load, auto rightly drafts nothing
    replies = [r for at in range(0, 2000, size) for r in engine.generate([prompt] * size, every_seed[at : at + size])]
    drafted, accepted = (sum(getattr(r.speculation, name) for r in replies) for name in ("drafted", "accepted"))
    assert 0 < accepted < drafted
    counts = dict.fromkeys(exact, 0)
    for output in replies:
        counts[tuple(output.token_ids[:3])] += 1
    chi_square = sum((counts[text] - 2000 * p) ** 2 / (2000 * p) for text, p in exact.items())
    return (chi_square - (len(exact) - 1)) / np.sqrt(2 * (len(exact) - 1))


@pytest.mark.parametrize(
    "speculation",
    [
        "auto",
        pytest.param({"length": 2}, marks=pytest.mark.full),
        pytest.param({"tree": [2, 2]}, marks=pytest.mark.full),
        pytest.param({"length": 2, "verifier": "rejection"}, marks=pytest.mark.full),
        {"tree": [2, 2], "verifier": "rejection"},
        pytest.param({"tree": [2, 2], "verifier": "rejection-with-replacement"}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_sampled_tokens_follow_the_target(target, noisy_draft, speculation):
    assert chi_square_score(target, noisy_draft, speculation) < 3.5


@pytest.mark.usefixtures("biased_rule")
def test_statistics_catch_a_biased_rule(target, noisy_draft):
    assert chi_square_score(target, noisy_draft, {"length": 2, "verifier": "rejection"}) > 7


def test_greedy_text_and_logprobs_match_transformers(target, noisy_draft):
    output = reply(shared_engine(target, noisy_draft, dtype="float32"), speculation=4, repetition_penalty=1.3)
    options = {"max_new_tokens": 24, "do_sample": False, "repetition_penalty": 1.3, "eos_token_id": None}
    tokens = oracle(target).generate(torch.tensor([PROMPT]), **options)[0].tolist()
    assert output.token_ids == tokens[len(PROMPT) :]
    assert 0 < output.speculation.accepted < output.speculation.drafted
    logprobs = torch.tensor(oracle_logits(target, tokens)).log_softmax(1)[len(PROMPT) - 1 : -1]
    np.testing.assert_allclose([e.logprob for e in output.logprobs], logprobs[range(24), output.token_ids], atol=1e-4)


OPTIONS = [
    {"temperature": 1.0},
    {"temperature": 0.7, "top_k": 8},
    {"temperature": 1.2, "top_p": 0.6},
    {"temperature": 1.0, "min_p": 0.3},
    {"presence_penalty": -2},
    {"frequency_penalty": -1.5},
    {"repetition_penalty": 3},
    {"logit_bias": {65: 3, 66: 2.5}},
]


@pytest.mark.parametrize("options", [{}, *OPTIONS], ids=str)
@pytest.mark.parametrize("speculation", [1, 4, 9, "auto", {"tree": [4, 2, 2]}], ids=str)
def test_reply_equals_plain_decoding(engine, speculation, options):
    plain = reply(engine, speculation="off", seed=-7, **options)
    assert plain.speculation.drafted == 0
    assert_same_reply(engine, reply(engine, speculation=speculation, seed=-7, **options), plain)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("verifier", ["coupled", "rejection"])
def test_options_apply_at_every_drafted_position(perfect, options, verifier):
    output = reply(perfect, speculation={"length": 4, "verifier": verifier}, seed=1, **options)
    assert output.speculation.accepted == output.speculation.drafted > 0
    assert output.token_ids != reply(perfect).token_ids


def test_one_seed_gives_one_text_whatever_the_draft_and_load(target, engine):
    alone = reply(shared_engine(target), temperature=1, seed=5)
    crowd = [params(temperature=1, seed=seed, speculation=seed % 7) for seed in range(16)]
    replies = engine.generate([PROMPT] * 16, crowd)
    assert_same_reply(engine, replies[5], alone)
    assert len({output.text for output in replies}) == 16


def test_unseeded_requests_differ(perfect):
    assert len({output.text for output in perfect.generate([PROMPT] * 4, params(temperature=1))}) == 4
