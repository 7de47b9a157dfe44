"""`--lora-modules` as a flag, a variable and a key of the file."""

import shutil

import pytest

from outrider import StartupError
from outrider_cluster.config.loading import load_arguments, load_settings
from outrider_cluster.config.resolved import resolve_for_cluster, resolve_for_this_machine
from outrider_cluster.config.vllm.lora_modules import LoraModule
from tests.adapters import edit_adapter
from tests.cluster.config.test_vllm_flags import clean_environment, parse  # noqa: F401

BOTH = (LoraModule("a", "org/x@v1"), LoraModule("b", "/runs/lr=2"))
AS_JSON = '{"name": "a", "path": "org/x@v1"}', '{"name": "b", "path": "/runs/lr=2", "is_3d_lora_weight": false}'


@pytest.mark.parametrize(
    "line",
    [
        "--lora-modules a=org/x@v1 b=/runs/lr=2",
        "--lora-modules a=org/x@v1 --lora_modules=b=/runs/lr=2",
        "--lora-modules '{}' '{}'".format(*AS_JSON),
    ],
)
def test_vllms_command_lines(line):
    others = "--enable-lora --max-loras 4 --max-lora-rank 64 --max-cpu-loras 8 --lora-dtype auto --fully-sharded-loras"
    changed, notices = parse(f"m {line} {others}")
    assert (changed, len(notices)) == ({"target": "m", "lora_modules": BOTH}, 6)


@pytest.mark.parametrize(
    "value", ["a=org/x@v1, b=/runs/lr=2", "[{}, {}]".format(*AS_JSON), '{"a": "org/x@v1", "b": "/runs/lr=2"}']
)
def test_the_variable_and_the_file(value, monkeypatch, tmp_path):
    (config := tmp_path / "c.yaml").write_text(f"lora-modules: {value}")
    assert load_settings({"config": config}).lora_modules == BOTH
    monkeypatch.setenv("OUTRIDER_LORA_MODULES", value)
    assert load_settings({}).lora_modules == BOTH


def test_the_parent_is_the_served_name_unless_one_is_given():
    modules = ["a=x", {"name": "b", "path": "y", "base_model_name": "other"}]
    settings = load_arguments({"served_model_name": "m", "lora_modules": modules})
    assert settings.adapter_parents == {"a": "m", "b": "other"}


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("./sql", "must be NAME=PATH"),
        ("''", "must"),
        ("a=", "gives no path for 'a'"),
        ("=x", "has the name ''"),
        ("'a\x1b=x'", r"has the name 'a\\x1b'"),
        ("a=x a=y", "names two adapters 'a'"),
        ("m=x", "names an adapter 'm', which is the model's own name"),
        ('\'{"name": "a", "pth": "x"}\'', "has no key 'pth'"),
        ("{name:a}", "must be JSON"),
    ],
)
def test_a_bad_value_is_named(value, message):
    with pytest.raises(StartupError, match=f"^--lora-modules {message}"):
        parse(f"m --lora-modules {value}")


def test_replicas_get_whole_paths_and_an_unsupported_option_stops_the_launcher(target, adapters, tmp_path, monkeypatch):
    folder = shutil.copytree(adapters["sql"], tmp_path / "r=4,alpha=8")
    monkeypatch.chdir(tmp_path)
    options = {"target": str(target), "state_dir": tmp_path, "lora_modules": [f"a={folder.name}"]}
    assert resolve_for_this_machine(load_settings(options), loopback_only=True).target_config.lora_modules == {
        "a": str(folder)
    }
    cluster = options | {
        "redis": "redis://host",
        "checkpoint_store": "/store",
        "keyless": True,
        "lora_modules": "a=o/x",
    }
    assert resolve_for_cluster(load_arguments(cluster)).target_config.lora_modules == {"a": "o/x"}
    edit_adapter(folder, use_dora=True)
    with pytest.raises(StartupError, match=r"^adapter a: .*use_dora"):
        resolve_for_this_machine(load_settings(options | {"target": "not/downloaded"}), loopback_only=True)
