"""LoRA adapters through the APIs' own clients."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from tests.adapters import edit_adapter
from tests.engine.rig import oracle_logits
from tests.services.gateway.test_failover import add_target, die_after
from tests.services.rig import MODEL, serving, wait_until

HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def rig(target, adapters):
    with serving(target, names=(MODEL, "alias"), lora_modules=adapters) as rig:
        yield rig


def complete(rig, model):
    body = GREEDY | {"return_token_ids": True}
    return rig.client.completions.create(model=model, prompt=[1, 2, 3], max_tokens=12, extra_body=body)


def test_the_model_picks_the_adapter_and_the_reply_names_it(rig, target, adapters):
    with ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(lambda model: complete(rig, model), [*adapters, "alias"]))
    assert [reply.model for reply in replies] == [*adapters, MODEL]
    for reply, folder in zip(replies, [*(each / "merged" for each in adapters.values()), target], strict=True):
        tokens = reply.choices[0].token_ids
        assert tokens == oracle_logits(folder, [1, 2, 3, *tokens])[2:-1].argmax(1).tolist()


def test_every_api_takes_an_adapter(rig):
    def create_message():
        with anthropic.Anthropic(base_url=rig.url, api_key="unused", max_retries=0) as client:
            return client.messages.create(model="sql", messages=HELLO, max_tokens=2)

    for create in (
        lambda: rig.client.chat.completions.create(model="sql", messages=HELLO, max_tokens=2),
        lambda: [*rig.client.chat.completions.create(model="sql", messages=HELLO, max_tokens=2, stream=True)][-1],
        lambda: rig.client.responses.retrieve(
            rig.client.responses.create(model="sql", input="a", max_output_tokens=2).id
        ),
        create_message,
    ):
        rig.engine.requests.clear()
        assert (create().model, [params.lora for _, params, _ in rig.engine.requests]) == ("sql", ["sql"])
    assert rig.http.post("/tokenize", json={"model": "team/chat", "prompt": "ab"}).json()["tokens"] == [97, 98]


def test_adapters_are_listed_and_only_the_model_field_picks_one(rig):
    listed = [(model.id, model.parent) for model in rig.client.models.list()]
    assert listed == [(MODEL, None), ("alias", None), ("sql", MODEL), ("team/chat", MODEL)]
    assert rig.client.models.retrieve("team/chat").parent == MODEL
    with pytest.raises(openai.NotFoundError, match=r"there is no model .*math.*team/chat"):
        complete(rig, "math")
    assert rig.http.post("/v1/completions", json={"prompt": "a", "lora": "sql"}).status_code == 400
    assert rig.complete(max_tokens=1, lora=[]).model == MODEL


@pytest.mark.full
def test_a_reply_resumes_only_under_the_same_weights(target, adapters, tmp_path):
    folder = shutil.copytree(adapters["sql"], tmp_path / "sql")
    with serving(target, failover=60, lora_modules={"sql": folder}) as rig, ThreadPoolExecutor(1) as pool:
        expected = complete(rig, "sql").choices[0].token_ids
        rig.engine.forget_replies()
        die_after(rig.engine, 3)
        reply = pool.submit(complete, rig, "sql")
        wait_until(lambda: rig.http.get("/health").status_code == 503)
        for alpha in (80, 8):
            edit_adapter(folder, lora_alpha=alpha)
            add_target(rig)
        assert reply.result().choices[0].token_ids == expected
        assert [len(engine.requests) for engine in rig.replicas.engines] == [2, 0, 1]
