"""The OpenAPI document is true, and nothing that it describes, or that breaks it, gets a 5xx."""

import json
import re
from collections import Counter

import jsonschema_rs
import pytest
import schemathesis
from fastapi.openapi.utils import get_openapi
from hypothesis import HealthCheck, given, settings
from hypothesis.strategies import one_of
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from tests.services.gateway.chat import templates
from tests.services.rig import serving

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 50, "logprobs": True, "top_logprobs": 1}
TOOLS = {"tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "required"}
TEXT = {"prompt": [[1, 2]], "echo": True, "logprobs": 1, "stop": "a", "best_of": 1, "seed": None, "unknown": 1}
USAGE = {"stream_options": {"include_usage": True}}
RESPONSE = {
    "input": [*CHAT["messages"], {"type": "function_call", "call_id": "a", "name": "f", "status": "completed"}],
    "tools": [{"type": "function", "name": "f"}, {"type": "web_search", "external_web_access": False}],
    "tool_choice": "required",
    "max_output_tokens": 50,
}
MESSAGE = {
    "messages": CHAT["messages"],
    "tools": [{"name": "f", "input_schema": {"type": "object"}}],
    "tool_choice": {"type": "any"},
    "max_tokens": 50,
}


@pytest.fixture(scope="module")
def rig(target):
    with serving(target, target, template=templates.HERMES) as rig:
        yield rig


@pytest.fixture(scope="module")
def document(rig):
    return rig.http.get("/openapi.json").json()


def test_it_lists_every_route_and_the_page_shows_them(rig, document):
    served = get_openapi(title="-", version="-", routes=rig.replicas.running["gateway"][0].asgi.routes)["paths"]
    routes = {path: set(methods) for path, methods in served.items() if not re.match("/$|/page|/docs|/openapi", path)}
    assert {path: set(methods) for path, methods in document["paths"].items()} == routes
    page = rig.http.get("/docs").text
    assert all(path in page for path in routes) and '<dd><a href="#WarmProgress">' in page
    assert set(re.findall(r'href="#(\w+)"', page)) <= set(re.findall(r'id="(\w+)"', page))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", CHAT | USAGE),
        ("/v1/chat/completions", CHAT | TOOLS | USAGE),
        ("/v1/completions", TEXT | USAGE),
        ("/v1/responses", RESPONSE),
        ("/v1/messages", MESSAGE),
    ],
)
def test_real_requests_and_replies_fit_it(rig, document, path, body, stream):
    def check(part, content):
        jsonschema_rs.validate(part["schema"] | {"components": document["components"]}, content)

    body = body | {"stream": stream}
    operation = document["paths"][path]["post"]
    check(operation["requestBody"]["content"]["application/json"], body)
    response = rig.http.post(path, json=body).raise_for_status()
    described = operation["responses"]["200"]["content"][response.headers["content-type"].partition(";")[0]]
    if stream:
        field = described["schema"]["properties"]["data"]
        described = {"schema": field.get("anyOf", [field])[0]["contentSchema"]}
    for data in re.findall(r"data: (\{.*)", response.text) if stream else [response.text]:
        check(described, json.loads(data))


@pytest.mark.parametrize("headers", [{}, {"anthropic-version": "2023-06-01"}])
def test_the_list_of_models_fits_it_for_either_kind_of_client(rig, document, headers):
    schema = {"$ref": "#/components/schemas/ModelList", "components": document["components"]}
    jsonschema_rs.validate(schema, rig.http.get("/v1/models", headers=headers).json())


def test_every_route_of_the_model_has_an_example_that_works(rig, document):
    for path, methods in document["paths"].items():
        if "post" in methods and not path.startswith("/admin"):
            example = methods["post"]["requestBody"]["content"]["application/json"]["example"]
            assert rig.http.post(path, json=example).status_code == 200


def test_schemathesis_finds_no_server_error(rig, document):
    """Its cases go through the rig's client, which ignores proxy variables."""
    checks = [not_a_server_error, status_code_conformance, content_type_conformance, response_schema_conformance]
    schema, statuses = schemathesis.openapi.from_dict(document), Counter()
    for operation in (result.ok() for result in schema.get_all_operations()):
        takes_body = "requestBody" in operation.definition.raw
        modes = list(schemathesis.GenerationMode) if takes_body else [schemathesis.GenerationMode.POSITIVE]

        @settings(max_examples=20, derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
        @given(one_of([operation.as_strategy(generation_mode=mode) for mode in modes]))
        def send(case):
            sent = case.as_transport_kwargs(base_url=rig.url)
            body = json.dumps(sent["json"]) if "json" in sent else sent.get("data")
            response = rig.http.request(sent["method"], sent["url"], params=sent["params"], content=body)
            statuses[response.status_code] += 1
            case.validate_response(response, checks=checks)

        send()
    assert statuses[200] and statuses[400]
