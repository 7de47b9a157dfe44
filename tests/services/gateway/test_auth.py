"""Who gets in, on every route that the app has."""

import re
from contextlib import contextmanager, suppress

import httpx
import pytest
from fastapi.openapi.utils import get_openapi
from starlette.requests import HTTPConnection

from outrider_services.gateway.auth import Access
from outrider_services.gateway.http.sites import AllowedHosts
from tests.ports import reserve_port
from tests.services.rig import serving, wait_until
from tests.tools import running

NGINX = """
user root;  # ignored for other users; the default names a group that Debian lacks
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{}}
http {{
    access_log off;
    client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t; uwsgi_temp_path t; scgi_temp_path t;
    server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass {url}; {more} }} }}
}}
"""


def routes_of(rig, prefix="/"):
    paths = get_openapi(title="-", version="-", routes=rig.replicas.running["gateway"][0].asgi.routes)["paths"]
    found = [
        (method, re.sub("{.*?}", "x", path)) for path in paths for method in paths[path] if path.startswith(prefix)
    ]
    assert {("post", "/admin/purge"), ("get", "/admin/status"), ("get", "/admin/drafts/x/files/x")} <= set(found)
    return found


def statuses(http, routes, **headers):
    return {http.request(method, path, headers=headers).status_code for method, path in routes}


@contextmanager
def behind_nginx(rig, folder, more=""):
    port = reserve_port()
    (folder / "nginx.conf").write_text(NGINX.format(port=port, url=rig.url, more=more))

    def is_up():
        with suppress(httpx.TransportError):
            return http.get("/health").status_code == 200

    with (
        running(folder, "nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr") as nginx,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as http,
    ):
        wait_until(lambda: nginx.poll() is not None or is_up())
        assert nginx.poll() is None, (folder / "nginx.log").read_text()
        yield http


@pytest.mark.parametrize(("admin_key", "status"), [(None, 403), ("admin", 401)])
def test_behind_nginx_no_admin_route_of_a_server_with_an_api_key_answers_without_a_key(
    target, tmp_path, admin_key, status
):
    access = Access(api_keys=["one", "two"], admin_key=admin_key)
    with serving(target, access=access) as rig, behind_nginx(rig, tmp_path) as proxied:
        routes = routes_of(rig, "/admin")
        for http in (proxied, rig.http):
            assert statuses(http, routes) == statuses(http, routes, Authorization="Bearer one") == {status}
        for key in ("one", "two"):
            assert statuses(proxied, [("get", "/v1/models")], Authorization=f"Bearer {key}") == {200}
        assert statuses(rig.http, [("get", "/v1/models")], Authorization="Bearer one", Host="any.example") == {200}
        assert statuses(proxied, [("get", "/admin/status")], Authorization="Bearer admin") == {
            200 if admin_key else 403
        }


def test_behind_a_plain_nginx_a_keyless_server_changes_nothing_and_gives_no_weights_without_its_admin_key(
    rig, tmp_path
):
    with behind_nginx(rig, tmp_path) as proxied:
        answered = {route for route in routes_of(rig, "/admin") if statuses(proxied, [route]) != {401}}
        assert answered == {
            ("get", f"/admin/{name}") for name in ("status", "drafts", "jobs", "jobs/x", "gain", "warm")
        }
        assert statuses(proxied, answered, Authorization="Bearer wrong") == {401}
        assert statuses(proxied, [("post", "/admin/drafts/unpin")], Authorization=f"Bearer {rig.admin_key}") == {200}


@pytest.mark.full
def test_a_keyless_server_that_could_not_keep_a_key_only_reports(target):
    with serving(target, access=Access()) as rig:
        assert statuses(rig.http, [route for route in routes_of(rig, "/admin") if route[0] == "post"]) == {403}
        assert rig.http.get("/admin/status").status_code == 200


@pytest.mark.parametrize("more", ["proxy_http_version 1.0;", "proxy_set_header X-Forwarded-For $remote_addr;"])
def test_a_keyless_server_refuses_the_admin_requests_that_nginx_forwards(rig, tmp_path, more):
    with behind_nginx(rig, tmp_path, more) as proxied:
        assert statuses(proxied, routes_of(rig, "/admin")) == {401}
        assert proxied.get("/v1/models").status_code == 200


@pytest.mark.parametrize("header", ["Forwarded", "Via", "X-Forwarded-Proto", "X-Real-IP", "CF-Connecting-IP"])
def test_a_keyless_server_knows_other_proxies_too(rig, header):
    assert rig.http.get("/admin/status", headers={header: "x"}, auth=None).status_code == 401


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://other.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Host": "other.example"},
        {"Host": "other.example", "Origin": "http://other.example"},
    ],
    ids=str,
)
def test_a_keyless_server_answers_no_other_site_on_any_route(rig, headers):
    more = [("get", "/"), ("get", "/openapi.json"), ("head", "/health/"), ("options", "/v1/models"), ("get", "/none")]
    assert statuses(rig.http, [*routes_of(rig), *more], **headers) == {403}
    before = len(rig.engine.requests)
    sent = rig.http.post("/v1/completions", content='{"prompt": "a"}', headers=headers | {"Content-Type": "text/plain"})
    assert (sent.json()["error"]["type"], len(rig.engine.requests)) == ("permission_error", before)


@pytest.mark.parametrize(
    ("host", "on_loopback", "beyond"),
    [
        ("localhost:8000", True, True),
        ("LOCALHOST.", True, True),
        ("127.0.0.2:1", True, True),
        ("[::1]:8000", True, True),
        ("LLM.example:443", True, True),
        ("192.0.2.1:8000", False, True),
        ("0.0.0.0:8000", False, True),
        ("localhost.other.example", False, False),
        ("127.0.0.1.other.example", False, False),
        ("other.example@localhost", False, False),
        ("localhost:80.other.example", False, False),
        ("[::1", False, False),
        ("", False, False),
    ],
)
def test_own_host_names(host, on_loopback, beyond):
    request = HTTPConnection({"type": "http", "headers": [(b"host", host.encode())]})
    admitted = [
        AllowedHosts(loopback_only, frozenset({"llm.example"})).admits(request) for loopback_only in (True, False)
    ]
    assert admitted == [on_loopback, beyond]


def test_a_keyless_server_beyond_loopback_serves_its_names_but_no_admin_route(target):
    with serving(target, access=Access(own_names=AllowedHosts(False, frozenset({"*"}))), origins=["*"]) as rig:
        assert statuses(rig.http, [("get", "/v1/models")], Host="any.example", Origin="https://app.example") == {200}
        assert statuses(rig.http, routes_of(rig, "/admin")) == {403}
        assert "--admin-key" in rig.http.get("/admin/status").text
