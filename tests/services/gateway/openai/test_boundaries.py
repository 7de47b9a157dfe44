"""Where a reply ends, streamed equals unstreamed equals speculation off, wherever that falls in an accepted run."""

import re

import openai
import pytest

from tests import tiny

RUN = 4  # a chain of 3, and the target's own token
LETTERS = dict.fromkeys(range(ord("a"), ord("z") + 1), 100)
SAMPLED = {"temperature": 2, "seed": 1}


def summarise(replies):
    choices = [choice for reply in replies for choice in reply.choices]
    facts = {
        "text": "".join(choice.text for choice in choices),
        "finish_reason": choices[-1].finish_reason,
        "tokens": [token for choice in choices for token in choice.logprobs.tokens],
        "offsets": [offset for choice in choices for offset in choice.logprobs.text_offset],
        "usage": (replies[-1].usage.prompt_tokens, replies[-1].usage.completion_tokens),
    }
    return facts, [logprob for choice in choices for logprob in choice.logprobs.token_logprobs]


@pytest.fixture
def agreed(rig, wrong_rig):
    """Asks with no draft, the perfect one and the wrong one, streamed and not, and returns the one answer."""

    def ask(**options):
        options |= {"logprobs": 1}
        expected, expected_logprobs = summarise([rig.complete(**options, speculation="off")])
        for server, speculation in ((rig, "off"), (rig, RUN - 1), (wrong_rig, RUN - 1)):
            options["speculation"] = speculation
            stream = server.complete(**options, stream=True, stream_options={"include_usage": True})
            for facts, logprobs in (summarise(list(stream)), summarise([server.complete(**options)])):
                assert facts == expected
                assert logprobs == pytest.approx(expected_logprobs, abs=1e-4)
        assert len(expected_logprobs) == expected["usage"][1]
        return expected

    return ask


def test_the_two_drafts_are_perfect_and_always_wrong(rig, wrong_rig):
    perfect, wrong = (server.complete(max_tokens=13, speculation=RUN - 1).speculation for server in (rig, wrong_rig))
    assert perfect["accepted"] == perfect["drafted"] >= 9
    assert wrong["accepted"] == 0 < wrong["drafted"]


@pytest.mark.parametrize("max_tokens", range(1, 13))
def test_token_limit(agreed, max_tokens):
    reply = agreed(max_tokens=max_tokens)
    assert (len(reply["tokens"]), reply["finish_reason"]) == (max_tokens, "length")


@pytest.mark.parametrize("length", range(2 * RUN + 1))
@pytest.mark.parametrize("end", [tiny.END, tiny.SECOND_END])
def test_end_token(agreed, length, end):
    reply = agreed(logit_bias={end: 100}, min_tokens=length, ignore_eos=False)
    assert (len(reply["tokens"]), reply["finish_reason"]) == (length + 1, "stop")


@pytest.mark.parametrize("start", range(2 * RUN + 1))
def test_stop_string(rig, agreed, start):
    text = rig.complete(logit_bias=LETTERS, **SAMPLED).choices[0].text
    stop = text[start : start + 3]
    assert text.index(stop) == start
    reply = agreed(logit_bias=LETTERS, stop=stop, **SAMPLED)
    assert (reply["text"], reply["finish_reason"], len(reply["tokens"])) == (text[:start], "stop", start + 3)


def test_stop_string_inside_one_token(agreed):
    reply = agreed(logit_bias={258: 100}, stop=["TO"])
    assert (reply["text"], reply["tokens"], reply["finish_reason"]) == ("S", ["STOP"], "stop")


@pytest.mark.parametrize("prompt", ["한", [*"한".encode()][:2]], ids=["whole", "ends mid-character"])
@pytest.mark.parametrize("max_tokens", range(60, 60 + RUN))
def test_unicode_split_across_tokens(agreed, prompt, max_tokens):
    korean_bytes = dict.fromkeys([0xEB, 0xEC, 0x95, 0x9C, 0xA0], 100)
    reply = agreed(prompt=prompt, logit_bias=korean_bytes, max_tokens=max_tokens, **SAMPLED)
    content = bytes.fromhex("".join(token.removeprefix("bytes:\\x") for token in reply["tokens"]))
    assert re.search("[가-힣]", reply["text"])
    assert reply["text"] == content.decode(errors="replace")


@pytest.mark.parametrize("room", range(1, RUN + 2))
def test_a_reply_fills_the_context(agreed, room):
    reply = agreed(prompt="x" * (512 - room), max_tokens=None)
    assert (reply["usage"], reply["finish_reason"]) == ((512 - room, room), "length")


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_leaves_no_room_is_refused(rig, stream):
    with pytest.raises(openai.BadRequestError) as raised:
        rig.complete("x" * 512, max_tokens=None, stream=stream)
    assert raised.value.code == "context_length_exceeded"
