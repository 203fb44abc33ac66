"""Command lines that were written for `vllm serve`."""

import re
import shlex
from pathlib import Path

import click
import pytest

from steeple.common.settings import StartupError
from steeple_cli.commands import cli
from steeple_cli.flags import build, command_line
from steeple_cli.serve.sharing import share_out
from steeple_cli.vllm_flags import DROPPED, RULES
from worker_svc.settings import WorkerSettings
from worker_svc.settings.image_limit import image_limit


def parse(line, command="serve"):
    return cli.commands[command].make_context(command, shlex.split(line))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--model m -tp 2 --dtype half", "m --tensor-parallel-size 2 --dtype float16"),
        ("--model=m --max_model_len 4k --dtype=float", "m --max-model-len 4000 --dtype float32"),
        ("m --max-model-len=4K --max-num-batched-tokens 1.1k", "m --max-model-len 4096 --max-num-batched-tokens 1100"),
        ("m --max-model-len -1 -q awq --load-format safetensors -dp 1 --generation-config vllm", "m"),
        ("m -q fp8 --kv-cache-dtype fp8_e4m3 --calculate-kv-scales", "m --quantization fp8 --kv-cache-dtype fp8"),
        ("-ep m -tp 4 --distributed-executor-backend mp --disable-custom-all-reduce", "m --tensor-parallel-size 4"),
        ("m -q int8 --speculative-model small", "m --quantization int8 --draft-model small"),
        ("m --served-model-name a b_c d --port 1", "m --served-model-name=a --served-model-aliases=b_c,d --port 1"),
        ("--served-model-name a b --model m", "m --served-model-name=a --served-model-aliases=b"),
        ("--served-model-name a m", "m --served-model-name=a"),
        ("m --allowed-media-domains a b c", "m --allowed-media-domains=a --allowed-media-domains=b,c"),
        ("m --enable-lora --lora-modules a=x b=y,z --max-cpu-loras 9", "m --lora-modules=a=x --lora-modules=b=y,z"),
        ("--lora-modules a=x '{}' m --lora-dtype auto --fully-sharded-loras", "m --lora-modules=a=x --lora-modules={}"),
        ("--api-key k m", "m --api-key=k"),
        ("--api-key --seed -- --model", "--api-key=--seed -- --model"),
        ("""m --allowed-origins '["http://a", "http://b"]'""", "m --allowed-origins http://a,http://b"),
        ("m --ssl-certfile c --ssl-keyfile k --ssl-cert-reqs 2", "m --tls-cert c --tls-key k --tls-mutual"),
        ("--enable-auto-tool-choice --trust-remote-code m --seed 0 -O3 --compilation-config.level 3", "m"),
    ],
)
def test_a_vllm_command_line_means_the_same(theirs, ours):
    assert parse(theirs).params == parse(ours).params != parse("").params


def test_a_worker_takes_them_too_and_dropped_flags_are_kept_for_the_log():
    ctx = parse("m --served-model-name a b --trust_remote_code --swap-space 4 --enable-expert-parallel", "worker")
    assert (ctx.params["model"], ctx.params["served_model_name"], ctx.params["served_model_aliases"]) == ("m", "a", "b")
    assert ctx.meta[DROPPED] == ["--trust-remote-code", "--swap-space", "--enable-expert-parallel"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--lora-dtype float16", "--lora-dtype float16 is not supported: an adapter is exact"),
        ("""--kv-transfer-config '{"password": "secret"}'""", "--role prefill or decode"),
        ("--kv-offloading-size 8", "--kv-store FOLDER with --kv-store-size"),
        ("-pp 2", "-pp 2 is not supported"),
        ("--nnodes 2", "in one machine"),
        ("--quantization bitsandbytes", "--quantization bitsandbytes is not supported"),
        ("--kv-cache-dtype fp8_e5m2", "--kv-cache-dtype fp8_e5m2 is not supported: choose auto"),
        ("--generation-config some/folder", "with each request"),
        ("--hf-overrides.rope_theta=1", "config.json"),
        ("--hf-token=secret", "set HF_TOKEN"),
        ("--api-key one secret", "takes one key"),
        ("--max-model-len 4x", "--max-model-len"),
        ("--allowed-origins [x]", "--allowed-origins"),
        ("--seed", "--seed needs a value"),
    ],
)
def test_the_rest_is_refused_with_what_to_do(line, words):
    with pytest.raises(click.UsageError) as caught:
        parse(f"m {line}")
    assert words in caught.value.format_message() and "secret" not in caught.value.format_message()


def limit_of(line, command="worker"):
    return image_limit(build(WorkerSettings, parse(line, command).params))


@pytest.mark.parametrize(
    ("flags", "limit"),
    [
        ("", 100),
        ("--language-model-only --limit-mm-per-prompt image=2", 0),
        ("""--limit-mm-per-prompt '{"image": 0, "video": 1}'""", 0),
        ("""--limit-mm-per-prompt '{"image": {"count": 5, "width": 512}, "video": {"num_frames": 32}}'""", 5),
        ("""--limit-mm-per-prompt '{"image": {"width": 512}, "audio": 0}'""", 100),
        ("--limit_mm_per_prompt=image=2,video=0", 2),
        ("--limit-mm-per-prompt.image 3 --limit-mm-per-prompt.video 0", 3),
        ("--limit-mm-per-prompt.image.count=4 --limit-mm-per-prompt.image.width 512", 4),
        ("""--limit-mm-per-prompt.image '{"count": 999, "height": 8}'""", 999),
    ],
)
def test_every_form_of_the_image_limit_reaches_a_worker(flags, limit):
    assert limit_of(f"{flags} m", "compile") == limit
    arguments, _ = command_line(build(WorkerSettings, parse(f"{flags} m").params))
    assert limit_of(shlex.join(arguments)) == limit
    assert parse(flags, "gateway").params == parse("", "gateway").params


def test_each_model_has_its_own_image_limit_and_encoders_accept_one(monkeypatch, tmp_path):
    monkeypatch.setenv("STEEPLE_LIMIT_MM_PER_PROMPT", '{\n  "image": 7\n}\n')
    encoder = tmp_path / "encoder"
    encoder.mkdir()
    (encoder / "config.json").write_text('{"model_type": "bert"}')
    values = parse(f"--for a.gguf --limit-mm-per-prompt.image 1 --for {encoder} --language-model-only").params
    groups = share_out([str(encoder), "a.gguf", "b.gguf"], values, values["own_flags"])
    assert [image_limit(workers[0]) for workers in groups] == [0, 1, 7]


@pytest.mark.parametrize("value", ["3", "image=-1", "image", '{"image": 1.5}', '{"image": {"count": -1}}', "{"])
def test_a_bad_image_limit_is_refused(value):
    with pytest.raises(StartupError, match="--limit-mm-per-prompt takes"):
        limit_of(f"--limit-mm-per-prompt '{value}'")


def test_no_rule_hides_one_of_our_own_choices():
    for option in cli.commands["serve"].params:
        for choice in getattr(option.type, "choices", ()):
            assert parse(f"{option.opts[0]} {choice}").params[option.name] == choice


def test_the_manual_and_the_advice_name_only_flags_that_exist():
    ours = {flag for option in cli.commands["serve"].params for flag in (*option.opts, *option.secondary_opts)}
    manual = (Path(__file__).parents[2] / "docs/vllm.md").read_text()
    assert set(re.findall(r"`(--?[a-z][a-z-]+)", manual)) <= ours | RULES.keys()
    assert {flag for rule in RULES.values() for flag in re.findall(r"--[a-z-]+", rule.advice)} <= ours
