"""vLLM's command lines, files and variables, up to the settings that they give."""

import os
import re
import shlex
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from outrider import StartupError
from outrider_cluster.cli.app import build_app
from outrider_cluster.config.loading import load_arguments, load_settings
from outrider_cluster.config.settings import Settings
from outrider_cluster.config.vllm.table import RULES, Kind
from outrider_cluster.config.vllm.translation import find_kind
from tests.cluster.model_cards import LINES, arguments

COMMAND = typer.main.get_command(build_app()).commands["serve"]


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("OUTRIDER_", "VLLM_"))]:
        monkeypatch.delenv(name)


def parse(line):
    """Returns the settings that differ from the defaults, and the notices."""
    given = COMMAND.make_context("serve", shlex.split(line) if isinstance(line, str) else line).params
    notices = []
    settings = load_settings({name: value for name, value in given.items() if value not in (None, ())}, notices.append)
    changed = {name: value for name, value in settings if value != getattr(DEFAULTS, name)}
    if settings.api_key:
        changed["api_key"] = [key.get_secret_value() for key in settings.api_key]
    return changed, notices


DEFAULTS = Settings()
CARDS = {
    "qwen3": {"tool_call_parser": "hermes", "reasoning_parser": "deepseek_r1"},
    "llama3": {"tool_call_parser": "llama3_json"},
    "mistral": {"served_model_name": ("mistral-nemo",), "tool_call_parser": "mistral", "max_model_len": 32768}
    | {"gpu_memory_utilization": 0.92},
    "smollm3": {"tool_call_parser": "hermes"},
    "granite": {"tool_call_parser": "granite4", "gpu_memory_utilization": 0.85, "max_model_len": 16384},
    "awq": {"quantization": "awq", "max_model_len": 8192},
    "deepseek": {"tensor_parallel": 2, "max_model_len": 32768, "enforce_eager": True},
    "eagle3": {"max_model_len": 16384, "max_num_seqs": 32, "draft": ("a/head",)},
}


@pytest.mark.parametrize("card", LINES)
def test_a_model_cards_line(card):
    assert parse(arguments(card, "a/model", "a/head"))[0] == {"target": "a/model"} | CARDS[card]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-tp 2 -q=gptq_marlin", {"tensor_parallel": 2, "quantization": "gptq_marlin"}),
        ("--model m --target m --tensor_parallel_size=2 --tensor-parallel 2", {"tensor_parallel": 2}),
        ("--dtype half --max_model_len 32k", {"dtype": "float16", "max_model_len": 32000}),
        ("--dtype=float --max-num-batched-tokens 8K", {"dtype": "float32", "max_num_batched_tokens": 8192}),
        ("--max-model-len -1 --no-enforce-eager --quantization None", {}),
        ("--max-model-len auto --no-async-scheduling", {"overlap": False}),
        ("--served-model-name a b --served_model_name=c_d", {"served_model_name": ("a", "b", "c_d")}),
        ("--api-key a b=c --api-key d --no_learn", {"api_key": ["a", "b=c", "d"], "learn": False}),
        ("--api-key --Zx_9", {"api_key": ["--Zx_9"]}),
        ("--kv-cache-memory-bytes 2G --kv-cache-gb 2", {"kv_cache_gb": 2}),
        ("--revision v1", {"target": "m@v1", "revision": "v1"}),
        ("--tokenizer t --tokenizer-revision v2", {"tokenizer": "t@v2"}),
        ("--tokenizer-revision v2", {"tokenizer": "m@v2"}),
        ("--download-dir /models --kv-cache-memory-bytes 512M", {"download_dir": Path("/models"), "kv_cache_gb": 0.5}),
        ("""--allowed-origins '["https://a.example", "*"]'""", {"cors_origins": "https://a.example,*"}),
        ("--override-generation-config.top_k 20", {"override_generation_config": {"top_k": 20}}),
        ("""--override-generation-config '{"top_p": 0.9}'""", {"override_generation_config": {"top_p": 0.9}}),
        ("""--speculative-config '{"model": "d", "revision": "v3"}' --draft d@v3""", {"draft": ("d@v3",)}),
        ("--speculative-config.method draft_model --speculative_config.model=d", {"draft": ("d",)}),
        ("""-sc '{"method": "eagle3"}' -sc.model d -sc.num_speculative_tokens 3""", {"draft": ("d",)}),
        ("--speculative-model d --num-speculative-tokens 5", {"draft": ("d",)}),
        ("--speculative-model [ngram] --ngram-prompt-lookup-max 4", {}),
        ("""-sc '{"method": "ngram", "prompt_lookup_max": 4, "model": null}'""", {}),
        ("--spec-method qwen3_next_mtp", {"draft": ("mtp",)}),
        ("-sc.method qwen3_5_mtp -sc.model m", {"draft": ("mtp",)}),
        ("-sc.method medusa", {"draft": ("medusa",)}),
        ("-sc.method eagle -sc.model a/EAGLE3-8B", {"draft": ("a/EAGLE3-8B",)}),
    ],
)
def test_spellings(line, expected):
    assert parse(f"m {line}")[0] == {"target": "m"} | expected


def test_the_flags_of_hybrid_models_and_mixtures_of_experts_are_needless():
    changed, notices = parse("--enable-expert-parallel --mamba-cache-mode align --mamba-ssm-cache-dtype bfloat16")
    assert (changed, len(notices)) == ({}, 3)


def test_each_needless_flag_gets_one_line():
    words = ["--trust-remote-code", "--no-enable-lora", "--swap-space 4", "--kv-cache-dtype auto", "-pp 1", "-O3"]
    words += ["--limit-mm-per-prompt.image 0", "--ignore-patterns *.pth original/*", "--disable-log-requests"]
    changed, notices = parse(" ".join(["m", *words]))
    assert changed == {"target": "m"} and len(notices) == len(words)
    assert all(re.fullmatch(r"--[a-z-]+ changes nothing here: .+", notice) for notice in notices)
    assert "--no-learn" in next(notice for notice in notices if notice.startswith("--disable-log-requests"))


@pytest.mark.full
def test_every_row_of_the_table_gets_a_notice_or_a_refusal():
    assert not any(map(find_kind, Settings.model_fields))
    for name, rule in RULES.items():
        flag = name.replace("_", "-")
        lines = {"true": f"--{flag}", "false": f"--no-{flag}"}
        if rule.kind is not Kind.SWITCH:
            lines = {value: f"--{flag} '{value}'" for value in ("other", *(rule.accepted or ())[:1])}
        for value, line in lines.items():
            if rule.accepted is None or value in rule.accepted:
                assert parse(line) == ({}, [f"{line.split()[0]} changes nothing here: {rule.reason}"])
            else:
                with pytest.raises(StartupError, match=f"^{line.split()[0]} .*is not supported"):
                    parse(line)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--no-enable-prefix-caching", "--no-enable-prefix-caching is not supported: .*cache_salt"),
        ("--lora-target-modules a b", "--lora-target-modules is not supported: .*loaded whole"),
        ("-pp 2", "--pipeline-parallel-size '2' is not supported: .*--tensor-parallel-size"),
        ("--kv-cache-dtype fp8\x1b[2J", r"--kv-cache-dtype 'fp8\\x1b"),
        ("--hf-token 987654", "--hf-token is not supported: set HF_TOKEN"),
        ("--tool-call-parser pythonic", "--tool-call-parser 'pythonic' is not supported, only hermes"),
        ("--reasoning-parser granite", "--reasoning-parser 'granite' is not supported"),
        ("-q bitsandbytes", "--quantization 'bitsandbytes' is not supported.* use --quantize"),
        ("--model other", "MODEL and --model are one option, but their values differ"),
        ("--target other", "--target and MODEL are one option"),
        ("-tp 2 --tensor-parallel 4", "--tensor-parallel and --tensor-parallel-size are one option"),
        ("--draft a -sc.model b", "--draft and --speculative-config are one option"),
        ("--spec-model a -sc.model b", "--spec-model and --speculative-config are one option"),
        ("--overlap --no-async-scheduling", "are one option"),
        ("-tp 0", "--tensor-parallel-size should be greater"),
        ("--gpu-memory-utilization 90", "--gpu-memory-utilization should be less than or equal to 1"),
        ("--max-num-seqs 64 --max-num-batched-tokens 32", "must be at least --max-num-seqs"),
        ("--max-model-len 32kb", "--max-model-len should be a valid integer"),
        ("--kv-cache-memory-bytes lots", "must be a number of bytes"),
        ("--allowed-origins *", "--allowed-origins must be JSON"),
        ("--tokenizer t@v1 --tokenizer-revision v2", "t@v1 names a revision, which differs from v2"),
        ("--override-generation-config.num_beams 2", "cannot set 'num_beams'"),
        ("--override-generation-config.top_p 2", "has a bad value: top_p"),
        ("-sc {method:ngram}", "--speculative-config must be JSON"),
        ("-sc " + "[" * 5000, "--speculative-config must be JSON"),
        ("-sc " + "[" * 70_000, "limit of 65,536 characters"),
        ("-sc []", "must be a JSON object"),
        ("-sc.model 7", "must have a name as its model"),
        ("--spec-tokens 3", "--spec-tokens needs a model or a method"),
        ("-sc.method mlp_speculator", "the method 'mlp_speculator', which is not supported"),
        ("-sc.method ngram -sc.rejection_sample_method synthetic", "the key 'rejection_sample_method'"),
        ("-sc.method medusa -sc.model a/medusa-7b", "published medusa head.* leave out the model"),
    ],
    ids=lambda text: text[:40],
)
def test_what_cannot_be_honoured_is_refused_by_name(line, message):
    with pytest.raises(StartupError, match=message) as refusal:
        parse(f"m {line}")
    assert str(refusal.value).isprintable() and "987654" not in str(refusal.value)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--api-key 987654 a/model", "--api-key takes all the words after it"),
        ("--config c.yaml --api-key 987654 a/model", "--api-key takes all the words after it"),
        ("m --api-key --host 0.0.0.0", "--api-key needs a value"),
        ("m --seed --no-learn", "--seed needs a value"),
        ("--host --api-key 987654", "--host needs a value"),
        ("m --state-dir --api_key=987654", "--state-dir needs a value"),
        ("m --download-dir --no-learn", "--download-dir needs a value"),
        ("--revision -tp 2", "--revision needs a value"),
        ("--ignore-patterns *.pth a/model", "--ignore-patterns takes all the words after it"),
        ("m --model-tag other", "No such option"),
        ("m -tp", "--tensor-parallel-size needs a value"),
        ("m -tp 2 --tensor_parallel_size 4", "--tensor-parallel-size is given more than once"),
        ("m -q awq --quantization gptq", "--quantization is given more than once"),
        ("m -sc.model a -sc.model b", "--speculative-config.model is given more than once"),
        ("""m -sc '{"model": "a"}' -sc.model b""", "give that key different values"),
        ("m --trust-remote-code=false", "does not take a value"),
        ("m --enable-dbo", "No such option"),
        ("m --port.x 1", "No such option"),
    ],
)
def test_bad_usage(line, message):
    with pytest.raises(Exception, match=message) as refusal:
        parse(line)
    assert refusal.value.exit_code == 2 and "987654" not in str(refusal.value)


def test_a_revision_may_not_contradict_the_models_name(tmp_path):
    assert parse("m@v1 --revision v1")[0]["target"] == "m@v1"
    with pytest.raises(StartupError, match="m@v1 names a revision, which differs from v2"):
        parse("m@v1 --revision v2")
    assert load_settings({"target": "m", "revision": "v1"}).model_names == ("m",)
    changed, [notice] = parse(f"{tmp_path} --revision v1")
    assert changed["target"] == str(tmp_path) and notice.startswith("--revision changes nothing")


def test_vllms_yaml_file(tmp_path):
    lines = ["model: m", "tensor-parallel-size: 2", "served-model-name: [a, b]", "max-model-len: 8K", "swap_space: 4"]
    lines += ["enable-lora: false", "no-async-scheduling: true", "speculative-config: {method: draft_model, model: d}"]
    (config := tmp_path / "c.yaml").write_text("\n".join(lines))
    changed, notices = parse(f"--config {config} --served-model-name x y --tensor-parallel 4 --max-model-len auto")
    expected = {"target": "m", "tensor_parallel": 4, "served_model_name": ("x", "y"), "overlap": False, "draft": ("d",)}
    assert changed == expected | {"config": config}
    assert [notice.split()[1] for notice in notices] == ["swap_space", "enable_lora"]
    for content, message in ("enable-prefix-caching: false", "is not supported"), ("enable-lora:", "must be true or"):
        config.write_text(content)
        with pytest.raises(StartupError, match=f"^{config}: enable_.* {message}"):
            parse(f"--config {config}")
    assert load_arguments({"model": "m", "max-num-seqs": 512}).request_limit == 512
    assert load_arguments({"max_requests": 8, "max-num-seqs": 512}).request_limit == 8


def test_vllms_key_variable_closes_the_server(monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_API_KEY", "987654")
    monkeypatch.setenv("VLLM_USE_V1", "1")
    monkeypatch.setenv("VLLM_PORT", "tcp://10.0.0.1:8000")
    changed, [notice] = parse("")
    assert changed == {"api_key": ["987654"]} and notice.endswith("not VLLM_USE_V1")
    assert parse("--api-key other")[0] == {"api_key": ["other"]}
    with pytest.raises(StartupError, match="--keyless cannot be used with VLLM_API_KEY"):
        parse("--keyless")
    monkeypatch.setenv("OUTRIDER_API_KEY", "0987654")
    changed, notices = parse("")
    assert changed == {"api_key": ["0987654"]} and notices[0].startswith("VLLM_API_KEY is not read")
    monkeypatch.delenv("OUTRIDER_API_KEY")
    (keys := tmp_path / "keys.yaml").write_text("team: sk-one")
    assert parse(f"--keys-file {keys}") == ({"keys_file": keys}, notices)
    monkeypatch.setenv("VLLM_API_KEY", "")
    with pytest.raises(StartupError, match=r"^VLLM_API_KEY must not be empty"):
        parse("")


def test_the_command_prints_notices_and_refusals(monkeypatch):
    launched = []
    monkeypatch.setattr("outrider_cluster.launch.local.launcher.launch", launched.append)
    monkeypatch.setattr("outrider_cluster.cli.app.protect_standard_streams", lambda: None)
    monkeypatch.setenv("VLLM_API_KEY", "key")
    result = CliRunner().invoke(build_app(), ["serve", "m", "--trust-remote-code"])
    assert result.output == "Note: --trust-remote-code changes nothing here: a model's code is never run\n"
    assert launched[0].target == "m" and launched[0].api_key and "VLLM_API_KEY" not in os.environ
    result = CliRunner().invoke(build_app(), ["serve", "m", "--enable-sleep-mode"])
    assert (result.exit_code, len(launched)) == (1, 1) and result.output.startswith("error: --enable-sleep-mode is not")
