import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from outrider import StartupError
from outrider_cluster.config.chat_template import read_chat_template
from outrider_cluster.config.keys_file import read_keys
from outrider_cluster.config.loading import load_arguments, load_settings
from outrider_cluster.config.resolved import resolve_for_cluster, resolve_for_this_machine
from outrider_cluster.config.settings import DEFAULT_DRAFT, Settings, flag_name, variable_name
from outrider_learning.storage.fingerprint import inspect_model
from outrider_services.gateway.auth import Access


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("OUTRIDER_", "VLLM_"))]:
        monkeypatch.delenv(name)


@pytest.fixture
def config(tmp_path):
    return tmp_path / "config.yaml"


def test_a_flag_beats_a_variable_which_beats_the_file(config, monkeypatch):
    config.write_text("port: 1\nthreads: 1\nmax-requests: 1\n")
    monkeypatch.setenv("OUTRIDER_CONFIG", str(config))
    monkeypatch.setenv("OUTRIDER_PORT", "2")
    monkeypatch.setenv("OUTRIDER_THREADS", "2")
    settings = load_settings({"port": "3"})
    assert (settings.port, settings.threads, settings.max_requests) == (3, 2, 1)


@pytest.mark.parametrize(
    ("flags", "draft"),
    [({}, DEFAULT_DRAFT), ({"draft": "none"}, None), ({"target": "a"}, None), ({"target": "a", "draft": "b"}, "b")],
)
def test_only_the_default_target_has_a_default_draft(flags, draft):
    assert load_settings(flags).drafts == (draft,) * bool(draft)


@pytest.mark.parametrize("draft", ["a, eagle,self", ["a", "eagle", "self"], ["a,eagle", "self"]])
def test_drafts_are_repeated_or_listed_with_commas(draft):
    assert load_settings({"draft": draft}).drafts == ("a", "eagle", "self")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(config, encoding):
    config.write_bytes("# mine\r\n\r\ntarget: modèle \r\nport: '81'\r\n".encode(encoding))
    settings = load_settings({"config": str(config)})
    assert (settings.target, settings.port) == ("modèle", 81)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"port: 1\nprot: 2", "line 2: unknown key 'prot'; did you mean port?"),
        (b"port: 1\nport: 2", "line 2: port is given twice"),
        (b"port: eighty", "port should be a valid integer"),
        (b"threads: yes", "threads must not be true or false"),
        (b"kv_cache_gb: .inf", "kv_cache_gb should be a finite number"),
        (b"api_key:", "api_key must not be empty"),
        (b"api_key: 987654", "api_key should be a valid string"),
        (b"api_key: '987654\nport: 1", "not valid YAML"),
        (b"api_key: *987654", "not valid YAML"),
        (b"api_key: a987654\nadmin_key: a987654", "must differ"),
        (b"target: mod\xe8le", "save it as UTF-8"),
        ("port: 1".encode("utf-32"), "save it as UTF-8"),
        ("port: 1".encode("utf-16-le"), "save it as UTF-8"),
        (b"api_key: !!int a987654", "line 1: not a valid date, number or boolean"),
        (b"api_key: !!bool a987654", "line 1: not a valid date, number or boolean"),
        (b"api_key: !!timestamp a987654", "line 1: not a valid date, number or boolean"),
        (b"api_key: !own a987654", "not valid YAML"),
        (b"- port", "key: value"),
        (b"", "holds no options"),
        (b"---\n# api_key: a987654\n", "holds no options"),
        (b"{}", "holds no options"),
        (b"api_key: []", "api_key must not be empty"),
        (b"api_key: [a987654, ' ']", "api_key must not be empty"),
        (b"api_key: [b, a987654]\nadmin_key: a987654", "must differ"),
        (b"api_key: a987654\nkeyless: true", "--keyless cannot be used with --api-key"),
        (b"allowed_hosts: llm.example:8000", "with no scheme or port"),
        (b"port: 1\n---\nport: 2", "not valid YAML"),
    ],
)
def test_a_bad_file_is_explained_in_one_line_without_its_keys(config, content, message):
    config.write_bytes(content)
    with pytest.raises(StartupError, match=re.escape(message)) as refusal:
        load_settings({"config": str(config)})
    assert "\n" not in str(refusal.value)
    assert "987654" not in str(refusal.value)


def nested_aliases(opening, closing):
    levels = (f"a{n + 1}: &a{n + 1} {opening}{', '.join([f'*a{n}'] * 9)}{closing}" for n in range(30))
    return "\n".join(["a0: &a0 {key: x}", *levels])


PAST_A_LIMIT = {
    "lists": ("draft: " + "[" * 1_000_000, "20 levels"),
    "blocks": ("draft:\n" + "- " * 100_000, "20 levels"),
    "a number": ("port: " + "9" * 5000, "100 digits"),
    "base sixty": ("port: 1" + ":59" * 100_000, "100 digits"),
    "aliases": (nested_aliases("[", "]"), "200,000 values"),
    "merges": (nested_aliases("{<<: [", "]}"), "200,000 values"),
    "aliases of a long text": (f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 100}]", "4 MiB"),
    "a name": (f"? {'x' * 100_000}\n: 1", "200 characters"),
    "a list as a name": ("? [a, b]\n: 1", "200 characters"),
    "3 GB": (None, "4 MiB"),
}


@pytest.mark.parametrize("case", PAST_A_LIMIT)
def test_a_file_past_a_limit_gets_a_short_line_that_names_both(config, case):
    content, limit = PAST_A_LIMIT[case]
    with config.open("w") as file:
        file.write(content) if content else file.truncate(3 << 30)
    for read in (
        lambda: load_settings({"config": config}),
        lambda: read_keys(config, Access()),
    ):
        with pytest.raises(StartupError, match=rf"^{config}.{{,60}} limit of {limit}.{{,60}}$"):
            read()


def test_the_variables_of_kubernetes_services_change_no_setting(config, monkeypatch):
    config.write_text("port: 81")
    expected = load_settings({}), load_settings({"config": config})
    for service in ("", "_REDIS", "_KAFKA", "_TARGET", "_SERVE_SVC"):
        link = {"PORT": "tcp://10.0.0.1:8000", "PORT_8000_TCP": "tcp://10.0.0.1:8000", "PORT_8000_TCP_PORT": "8000"}
        link |= {"PORT_53_UDP_PROTO": "udp", "PORT_8000_TCP_ADDR": "10.0.0.1", "SERVICE_PORT_GCS_SERVER": "6379"}
        for name, value in (link | {"SERVICE_HOST": "10.0.0.1", "SERVICE_PORT": "8000"}).items():
            monkeypatch.setenv(f"OUTRIDER{service}_{name}", value)
    assert (load_settings({}), load_settings({"config": config})) == expected
    assert load_arguments({}).port == 8000
    monkeypatch.setenv("OUTRIDER_PORT", "http://localhost:81")
    with pytest.raises(StartupError, match="OUTRIDER_PORT should be a valid integer"):
        load_settings({})


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("OUTRIDER_NO_LEARN", "did you mean OUTRIDER_LEARN=false?"),
        ("OUTRIDER_NOLEARN", "did you mean OUTRIDER_LEARN=false?"),
        ("OUTRIDER_DISABLE_LEARNING", "did you mean OUTRIDER_LEARN=false?"),
        ("OUTRIDER_NODE_GROUP", "did you mean OUTRIDER_NODE_GROUPS?"),
        ("OUTRIDER_KEY", "did you mean OUTRIDER_API_KEY?"),
        ("OUTRIDER_APIKEY", "did you mean OUTRIDER_API_KEY?"),
        ("outrider_key_file", "did you mean OUTRIDER_KEYS_FILE?"),
        ("outrider_kernels", "did you mean OUTRIDER_KERNELS?"),
        ("OUTRIDER_REDIS_PORT", "did you mean OUTRIDER_REDIS?"),
        ("OUTRIDER_XYZ", "unset it"),
    ],
)
def test_a_variable_that_nothing_reads_is_refused_with_the_right_name(monkeypatch, name, hint):
    monkeypatch.setenv(name, "987654")
    with pytest.raises(StartupError) as refusal:
        load_settings({})
    assert str(refusal.value) == f"unknown variable {name}; {hint}"


def test_every_variable_that_the_product_reads_is_known(monkeypatch):
    sources = [file for package in Path(__file__).parents[3].glob("*/outrider*") for file in package.rglob("*.py")]
    names = {name for file in sources for name in re.findall(r'"(OUTRIDER_\w+)"', file.read_text())}
    assert names >= {"OUTRIDER_KERNELS", "OUTRIDER_URL"}
    for name in names:
        monkeypatch.setenv(name, name)
    load_settings({})


def test_api_keys_may_be_several_and_a_comma_splits_none(target, tmp_path, monkeypatch):
    monkeypatch.setenv("OUTRIDER_API_KEY", "a,b")
    assert [key.get_secret_value() for key in load_settings({}).api_key] == ["a,b"]
    settings = load_settings({"target": str(target), "state_dir": tmp_path, "api_key": ["a", " b "]})
    access = resolve_for_this_machine(settings, loopback_only=True).access
    assert [access.owner_of(key) for key in ("a", "b", "a,b")] == ["default", "default", None]


@pytest.mark.parametrize("where", ["machine", "cluster"])
def test_listening_beyond_loopback_needs_an_api_key_or_the_flag(where, target, tmp_path, config):
    def resolve(**options):
        options |= {"target": str(target), "state_dir": tmp_path, "redis": "redis://host", "checkpoint_store": "/store"}
        if where == "cluster":
            return resolve_for_cluster(load_arguments(options))
        return resolve_for_this_machine(load_settings(options), loopback_only=False)

    for options in ({}, {"admin_key": "admin"}, {"allowed_hosts": "*"}):
        with pytest.raises(StartupError, match=r"needs --api-key .* --keyless"):
            resolve(**options)
    config.write_text("team: key")
    for options in ({"api_key": "key"}, {"keys_file": config}, {"keyless": True}):
        access = resolve(**options).access
        assert not access.has_open_reports and access.is_keyless == ("keyless" in options)
        assert (access.admin_digest is None) == (where == "cluster")


def test_generation_config_takes_vllms_spelling_too():
    given = [{}, {"generation_config": "none"}, {"generation_config": "vllm"}]
    assert [load_settings(flags).generation_config for flags in given] == ["auto", "none", "none"]


def test_an_error_names_where_the_value_came_from(config, monkeypatch):
    with pytest.raises(StartupError, match="cannot read"):
        load_settings({"config": str(config)})
    monkeypatch.setenv("OUTRIDER_API_KEY", "")
    with pytest.raises(StartupError, match=r"^OUTRIDER_API_KEY must not be empty"):
        load_settings({})
    with pytest.raises(StartupError, match=r"^--api-key must be printable ASCII"):
        load_settings({"api_key": "clé"})


def test_help_and_docs_list_every_option():
    command = [sys.executable, "-m", "outrider_cluster", "serve", "--help"]
    help_text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    docs = (Path(__file__).parents[3] / "docs" / "configuration.md").read_text()
    for field in Settings.model_fields:
        assert flag_name(field) in help_text
        assert variable_name(field) in help_text
        assert f"| `{flag_name(field)}" in docs


def test_learning_can_be_turned_off_in_each_way(config, monkeypatch):
    assert load_settings({}).learn
    assert not load_settings({"learn": False}).learn
    config.write_text("learn: no")
    assert not load_settings({"config": config}).learn
    monkeypatch.setenv("OUTRIDER_LEARN", "false")
    assert not load_settings({}).learn


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"kafka": "http://broker:9092"}, "--kafka must be HOST:PORT"),
        ({"kafka": "a:9092,,b:9092"}, "--kafka must be HOST:PORT"),
        ({"kafka_tls": True}, "--kafka-tls needs --kafka"),
        ({"ssl_keyfile": __file__}, "--ssl-keyfile needs --ssl-certfile"),
        ({"kafka": "a", "kafka_ca_file": __file__}, "--kafka-ca-file needs --kafka-tls"),
        ({"kafka": "a", "kafka_tls": True, "kafka_ca_file": "missing.pem"}, "missing.pem, which does not exist"),
        ({"kafka": "a", "kafka_sasl": "PLAIN", "kafka_password": "987654"}, "needs --kafka-username"),
        ({"redis": "user:987654@host:6379"}, "--redis must be a URL"),
        ({"checkpoint_store": "nowhere://bucket"}, "--checkpoint-store cannot be used"),
        ({"train_loss": "mse"}, "--train-loss should be 'forward-kl'"),
        ({"train_share": "10"}, "--train-share should be less than or equal to 1"),
    ],
)
def test_a_bad_learning_option_is_named_without_its_password(flags, message):
    with pytest.raises(StartupError, match=re.escape(message)) as refusal:
        load_settings(flags)
    assert "987654" not in str(refusal.value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"placement": "split", "draft": "none"}, "--placement split needs a draft model"),
        ({"placement": "split", "draft": "eagle"}, "--placement split needs a draft model"),
        ({"draft": "none,eagle"}, "cannot be 'none' and name a draft too"),
        ({"draft_replicas": 2}, "--draft-replicas needs --placement split"),
        ({"target-replicas": 3, "target_max_replicas": 2}, "--target-max-replicas must be at least"),
        ({"target_gpus": 2}, "--target-gpus should be less than or equal to 1"),
        ({"target_gpu": 1}, "unknown key 'target_gpu'; did you mean target_gpus"),
        ({"redis": "redis://host"}, "needs --checkpoint-store and --kafka"),
        ({"learn": False}, "needs --redis and --checkpoint-store$"),
        ({"host": "127.0.0.1"}, "host is Serve's own"),
    ],
)
def test_a_bad_layout_is_named(arguments, message):
    with pytest.raises(StartupError, match=message):
        resolve_for_cluster(load_arguments(arguments))


@pytest.mark.parametrize(
    ("arguments", "owns"),
    [
        ({}, False),
        ({"trainer_gpus": 1}, True),
        ({"learn": False}, True),
        ({"learn": False, "placement": "split"}, False),
    ],
)
def test_a_target_fills_its_gpu_only_if_no_other_replica_can_land_there(arguments, owns):
    services = {"redis": "redis://host", "kafka": "host", "checkpoint_store": "/store", "target_gpus": 1}
    services["keyless"] = True
    assert resolve_for_cluster(load_arguments(services | arguments)).target_config.owns_gpu is owns


@pytest.mark.parametrize(
    ("arguments", "devices"),
    [
        ({"target_gpus": 1}, "cuda auto auto"),
        ({"draft_gpus": 0.5}, "auto cuda auto"),
        ({"trainer_gpus": 1}, "auto auto cuda"),
        ({"target_gpus": 1, "draft_gpus": 1, "trainer_gpus": 1, "device": "cpu"}, "cpu cpu cpu"),
    ],
)
def test_a_role_that_reserves_a_gpu_never_falls_back_to_the_cpu(target, arguments, devices):
    layout = {"redis": "redis://host", "kafka": "host", "checkpoint_store": "/store", "placement": "split"}
    layout["keyless"] = True
    resolved = resolve_for_cluster(load_arguments(layout | {"target": str(target), "draft": str(target)} | arguments))
    trainer = resolved.find_learning(inspect_model(target)).training.runtime
    assert [resolved.target_config.device, resolved.draft_config.device, trainer.device] == devices.split()


def test_the_models_name_leaves_out_its_revision():
    pinned = load_settings({"target": "HuggingFaceTB/SmolLM2-1.7B-Instruct@v2"})
    assert (*pinned.model_names, pinned.drafts) == (load_settings({}).target, load_settings({}).drafts)
    assert load_settings({"served_model_name": "mine"}).model_names == ("mine",)


def test_origins_are_spelled_as_browsers_send_them():
    origins = load_settings({"cors_origins": "HTTPS://App.example/, http://localhost:3000"}).cors_origins
    assert origins == "https://app.example,http://localhost:3000"
    with pytest.raises(StartupError, match="--cors-origins must list origins"):
        load_settings({"cors_origins": "app.example"})


def test_a_chat_template_is_checked_at_start(config):
    config.write_bytes("\ufeff{% generation %}\r\n{{ messages }}{% endgeneration %}".encode())
    assert read_chat_template(config) == "{% generation %}\n{{ messages }}{% endgeneration %}"
    for content, message in (b"\n{% for %}", "line 2"), (b"", "never uses the messages"), (b"\xff", "save it as UTF-8"):
        config.write_bytes(content)
        with pytest.raises(StartupError, match=message):
            read_chat_template(config)
