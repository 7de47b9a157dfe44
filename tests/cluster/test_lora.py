"""LoRA adapters under `outrider serve`, from vLLM's command line to a draft that has learned one."""

import json

import pytest

from tests.cluster.server import Server
from tests.engine.rig import oracle_logits
from tests.learning.rig import LEARNING_RATE, random_prompts
from tests.services.rig import outrider


@pytest.mark.full
def test_a_server_answers_as_each_adapter_and_trains_ones_draft(target, adapters, tmp_path):
    flags = [
        target,
        "--draft",
        target,
        "--dtype",
        "float32",
        "--train-after",
        0,
        "--train-learning-rate",
        LEARNING_RATE,
    ]
    flags += [
        "--served-model-name",
        "base",
        "--enable-lora",
        "--lora-modules",
        *map("{0[0]}={0[1]}".format, adapters.items()),
    ]
    rows = (json.dumps({"prompt": bytes(prompt).decode()}) for prompt in random_prompts(120))
    (data := tmp_path / "prompts.jsonl").write_text("\n".join(rows))
    merged = {"base": target} | {name: folder / "merged" for name, folder in adapters.items()}

    def find_draft_version(model):
        body = {"temperature": 0, "ignore_eos": True, "return_token_ids": True, "speculation": 2}
        reply = server.client.completions.create(model=model, prompt=[1, 2, 3], max_tokens=12, extra_body=body)
        tokens = reply.choices[0].token_ids
        assert (reply.model, tokens) == (
            model,
            oracle_logits(merged[model], [1, 2, 3, *tokens])[2:-1].argmax(1).tolist(),
        )
        return reply.speculation["draft_version"]

    with Server(tmp_path, *flags) as server:
        server.wait_until_ready()
        assert [model.parent for model in server.client.models.list()] == [None, "base", "base"]
        assert list(map(find_draft_version, merged)) == ["base"] * 3
        assert "sql, team/chat" in outrider(server, "train", "--lora", "math", status=1)
        output = outrider(server, "train", "--lora", "sql", "--data", data, "--max-tokens", 24)
        domain = server.replicas()["target"]["adapters"]["sql"]
        assert "promoted v1" in output and f"(model/{domain})" in output
        assert list(map(find_draft_version, merged)) == ["base", "v1", "base"]
        outrider(server, "drafts", "rollback", "--domain", domain)
        assert find_draft_version("sql") == "base"
