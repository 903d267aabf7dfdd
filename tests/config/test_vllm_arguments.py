"""Launch lines and keywords as they are written for vLLM."""

import shlex
from dataclasses import fields
from pathlib import Path

import pytest

from dsv4_jax import LLM
from dsv4_jax.config.settings import Settings
from dsv4_jax.config.vllm import translate
from dsv4_jax.config.vllm.arguments import ALIASES, ARGUMENTS, SHORT_FLAGS
from dsv4_jax.runtime.startup import open_model
from serving.cli import build_parser, flags
from serving.cli.launch_line import Parser
from serving.cli.serve import add_options, options_from
from serving.errors import ApiError
from serving.options import Options

# Of vLLM 0.36.0, by scripts/list_vllm_arguments.py: each name, its values, and any short form.
LINES = Path(__file__).with_name("vllm_arguments.txt").read_text().splitlines()
VLLM = {name: form for name, *form in map(str.split, LINES)}
REMOVED_FROM_VLLM = {  # which launch lines still have
    *("disable_log_requests", "enable_reasoning", "guided_decoding_backend", "swap_space"),
    *("max_seq_len_to_capture", "rope_scaling", "rope_theta", "task"),
}


def parse(line):
    parser = Parser(prog="dsv4")
    command = parser.add_subparsers().add_parser("serve")
    add_options(command)
    flags.add_settings(command)
    command.set_defaults(model=None)
    return parser.parse_args(["serve", *shlex.split(line)])


def read(line):
    args = parse(line)
    options = options_from(args)
    args.model = args.name or args.model or Settings.model
    return Settings(**flags.settings_from(args)), options


def test_the_table_has_each_of_vllms_arguments_that_is_not_ours_in_its_form():
    settings = {each.name for each in fields(Settings)}
    ours = {*settings, *vars(Options()), *ALIASES, "tokenizer_revision", "config"}
    assert VLLM.keys() - ours - ARGUMENTS.keys() == set()
    assert ARGUMENTS.keys() - VLLM.keys() == REMOVED_FROM_VLLM
    assert not settings & ARGUMENTS.keys()
    for name in ARGUMENTS.keys() & VLLM.keys():
        assert ARGUMENTS[name].values == VLLM[name][0], name
    assert {short: name for name, form in VLLM.items() for short in form[1:]} == SHORT_FLAGS


def test_every_flag_in_the_table_changes_nothing_or_is_refused_with_advice(capsys):
    plain = read("nano")
    for name in ARGUMENTS.keys() - vars(Options()).keys():
        values, rule = ARGUMENTS[name]
        line = f"nano {flags.flag(name)} " + {"0": "", "1": "odd", "+": "odd even"}[values]
        if rule.advice:
            with pytest.raises(SystemExit):
                read(line)
            assert rule.advice in capsys.readouterr().err
        else:
            assert read(line) == plain
        if values == "0":
            assert read(f"--no-{name} nano") == plain


@pytest.mark.parametrize(
    ("line", "keywords"),
    [
        (
            "--trust-remote-code --kv-cache-dtype fp8 --block-size 256 --tokenizer-mode deepseek_v4"
            " --tool-call-parser deepseek_v4 --reasoning-parser deepseek_v4"
            " --enable-auto-tool-choice -tp 1 -pp 1 -O3 -O 2 --dtype bfloat16",
            {"kv_cache_dtype": "fp8"},
        ),
        (
            "--attention_config.use_fp4_indexer_cache=True --moe-backend deep_gemm_mega_moe"
            """ -cc '{"mode": 0}' -cc.cudagraph_mode FULL --no-disable-hybrid-kv-cache-manager"""
            " --chat-template-content-format=string --load-format instanttensor --node-rank 0"
            " --cudagraph-capture-sizes 1 2 4 --max-model-len -1",
            {},
        ),
        (
            "-tp 2 -dp=4 -dcp 2 -ep",
            {
                "tensor_parallel_size": 2,
                "data_parallel_size": 4,
                "decode_context_parallel_size": 2,
                "enable_expert_parallel": True,
            },
        ),
        ("--max_model_len 32k", {"max_model_len": 32000}),
        ("--max-model-len=32K", {"max_model_len": 32768}),
        ("--max-model-len 32.3k", {"max_model_len": 32300}),
        ("--max-model-len auto", {}),
        ("--kv-cache-memory-bytes 2G", {"kv_cache_memory_bytes": 2 << 30}),
        ("--no_enable_prefix_caching", {"enable_prefix_caching": False}),
        ("--device-memory-utilization 0.5", {"gpu_memory_utilization": 0.5}),
        ("--revision v1.0 --tokenizer-revision v1.0 --tokenizer nano", {"revision": "v1.0"}),
        (
            "--speculative-config.method mtp --speculative_config.num_speculative_tokens=3",
            {"speculative_config": {"method": "mtp", "num_speculative_tokens": 3}},
        ),
        (
            """-sc '{"method": "deepseek_mtp", "draft_sample_method": "x"}' --spec-tokens 2""",
            {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}},
        ),
        (
            """--hf-overrides '{"a": {"b": 1}}' --hf-overrides.a.c_d False --hf-overrides.e+ 0,4""",
            {"hf_overrides": {"a": {"b": 1, "c_d": False}, "e": [0, 4]}},
        ),
    ],
)
def test_a_launch_line_gives_these_settings(line, keywords):
    assert read(f"nano {line}") == (Settings(**keywords), Options())


def test_a_switch_leaves_the_model_that_follows_it():
    assert read("--enforce-eager --block-size 1 some/model")[0].model == "some/model"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--tool-call-parser llama3_json", "What is taken: deepseek_v31,"),
        ("-pp 2", "Use tensor_parallel_size"),
        ("--hf-token hf_secret", "HF_TOKEN"),
        ("--ssl-cert-reqs 2", "reverse proxy"),
        ("--structured-outputs-config.disable_any_whitespace true", "Each request gives"),
        ("--block-size", "--block-size needs a value"),
        ("--no-such-flag", "unrecognized arguments: --no-such-flag"),
        ("--config absent.yaml", "absent.yaml cannot be read"),
    ],
)
def test_a_flag_that_is_refused_says_why(line, message, capsys):
    with pytest.raises(SystemExit):
        parse(f"nano {line}")
    said = capsys.readouterr().err
    assert message in said
    assert "hf_secret" not in said


CONFIG = """
model: from/file
port: 9000
tensor_parallel_size: 4
max-model-len: 8K
enable-prefix-caching: true
enable-expert-parallel: false
enable-lora: false
trust-remote-code: true
revision:
cudagraph-capture-sizes: [1, 2]
kv-tiers: [host:1GiB, dir:/kv]
speculative-config:
  method: mtp
allowed-origins: [https://a.example, https://b.example]
served-model-name: [a, b]
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_gives_flags_that_the_command_line_overrides(tmp_path, encoding):
    (file := tmp_path / "serve.yaml").write_text(CONFIG, encoding, newline="\r\n")
    settings, options = read(f"-tp 2 --config {file} -sc.num_speculative_tokens 2")
    assert settings == Settings(
        model="from/file",
        tensor_parallel_size=2,
        max_model_len=8192,
        kv_tiers=["host:1GiB", "dir:/kv"],
        speculative_config={"method": "mtp", "num_speculative_tokens": 2},
    )
    origins = ["https://a.example", "https://b.example"]
    assert options == Options(
        port=9000, served_model_name="a", aliases=("b",), allowed_origins=origins
    )
    for line in f"nano --config={file}", f"--config {file} nano":
        assert (parse(line).name, parse(line).model) == ("nano", None)


@pytest.mark.parametrize(
    ("text", "message"),
    [("- port", "must map"), ("port: [", "cannot be read"), ("prot: 1", "'prot', which is not")],
)
def test_a_bad_config_file_is_refused(tmp_path, capsys, text, message):
    (file := tmp_path / "serve.yaml").write_text(text)
    with pytest.raises(SystemExit):
        parse(f"--config {file}")
    assert message in capsys.readouterr().err


def test_keywords_of_a_vllm_script():
    script = {
        "trust_remote_code": True,
        "dtype": "torch.bfloat16",
        "kv_cache_dtype": "fp8",
        "block_size": 256,
        "enforce_eager": True,
        "enable_lora": False,
        "lora_dtype": "auto",
        "max_cpu_loras": 32,
        "gpu_memory_utilization": None,
        "disable_log_stats": True,
        "seed": 3,
    }
    assert Settings(**translate(script)) == Settings(seed=3, kv_cache_dtype="fp8")
    with pytest.raises(TypeError, match="no_such_keyword"):
        Settings(**translate({"no_such_keyword": None}))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"fully_sharded_loras": True}, "whole on every device"),
        ({"dtype": "half"}, "one of auto, float32"),
        ({"quantization": "awq"}, "read from the checkpoint"),
        ({"tokenizer_revision": "v2"}, "revision pins"),
    ],
)
def test_a_keyword_that_is_refused_says_why(keywords, message):
    with pytest.raises(ValueError, match=message):
        Settings(**translate(keywords))


@pytest.mark.parametrize(
    ("model", "own", "other"),
    [("deepseek-v4-flash", "fp8_ds_mla", "bfloat16"), ("qwen3-30b-a3b", "bfloat16", "fp8")],
)
def test_kv_cache_dtype_is_taken_only_if_it_is_the_model_s_own(model, own, other):
    open_model(Settings(model=model, load_format="dummy", kv_cache_dtype=own))
    with pytest.raises(ValueError, match="keeps its cache in"):
        open_model(Settings(model=model, load_format="dummy", kv_cache_dtype=other))


def test_quantization_is_taken_only_for_a_quantised_checkpoint():
    tests = Path(__file__).parents[1]
    open_model(Settings(model=tests / "goldens/deepseek-v4/mtp", quantization="fp8"))
    with pytest.raises(ValueError, match="is not quantised"):
        open_model(Settings(model=tests / "checkpoint/saved_by_transformers", quantization="fp8"))


def test_cors_and_logs():
    _, options = read(
        """nano --allowed-origins '["*"]' --allow-credentials --disable-log-stats"""
        " --disable-access-log-for-endpoints /health,/metrics --no-enable-log-requests"
    )
    assert options == Options(
        allowed_origins=["*"],
        allow_credentials=True,
        disable_log_stats=True,
        disable_access_log_for_endpoints=["/health", "/metrics"],
    )
    with pytest.raises(ValueError, match="with no path"):
        read("nano --allowed-origins https://a.example/")


@pytest.mark.parametrize("flag", ["--api-key", "--served-model-name"])
def test_a_model_is_never_taken_for_a_key_or_a_name(flag):
    with pytest.raises(ValueError, match="Put MODEL before it"):
        read(f"{flag} one some/model")


def test_each_key_is_a_tenant_with_a_cache_of_its_own(tmp_path):
    (file := tmp_path / "keys").write_text("one\n\n two \n", "utf-16", newline="\r\n")
    _, options = read(f"nano --api-key-file {file}")
    assert options == read("nano --api-key one two")[1] == read("--api-key one --api-key two")[1]
    one, two = (options.check_key({"x-api-key": key}) for key in ("one", "two"))
    assert options.check_key({"authorization": "Bearer one"}) == one
    with pytest.raises(ApiError):
        options.check_key({"x-api-key": "three"})
    requested = None, "salt", options.cache_salt(two, None)
    salts = [options.cache_salt(tenant, salt) for tenant in (one, two) for salt in requested]
    assert len(set(salts)) == len(salts)
    _, sharing = read("nano --api-key one two --share-prefix-cache")
    assert sharing.cache_salt(one, "salt") == sharing.cache_salt(two, "salt") == "salt"


def test_a_key_file_without_keys_does_not_open_the_server(tmp_path, capsys):
    (file := tmp_path / "keys").write_text("\n")
    with pytest.raises(SystemExit):
        parse(f"nano --api-key-file {file}")
    assert "holds no API key" in capsys.readouterr().err


def test_the_command_and_the_library_both_read_vllms_arguments():
    args = build_parser().parse_args(["serve", "nano", "-tp", "2", "--trust-remote-code"])
    assert args.tensor_parallel_size == 2
    with pytest.raises(ValueError, match="whole on every device"):
        LLM("nano", fully_sharded_loras=True)
