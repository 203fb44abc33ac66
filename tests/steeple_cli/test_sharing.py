"""Which flags, cores and memory each model of one `steeple serve` gets."""

import json
import shlex

import click
import pytest

from steeple.common.settings import StartupError
from steeple_cli.commands import serve
from steeple_cli.flags import command_line
from steeple_cli.serve import sharing

CLASSES = {
    "chat": "LlamaForCausalLM",
    "code": "LlamaForCausalLM",
    "embed": "BertModel",
    "rank": "BertForSequenceClassification",
}


@pytest.fixture
def share(tmp_path, monkeypatch):
    """Gives each model's workers, in starting order, on a host with 8 cores."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sharing, "usable_cores", lambda: 8)
    for model, name in CLASSES.items():
        (tmp_path / model).mkdir()
        config = {"architectures": [name], "model_type": "bert" if "Bert" in name else "llama"}
        (tmp_path / model / "config.json").write_text(json.dumps(config))

    def share(line):
        values = serve.make_context("serve", shlex.split(line)).params
        groups = sharing.share_out([values["model"], *values["more_models"]], values, values["own_flags"])
        return {group[0].model: group for group in groups}

    return share


def each(groups, *names):
    return {model: [tuple(getattr(w, name) for name in names) for w in workers] for model, workers in groups.items()}


def test_every_model_gets_all_the_cores_and_only_generators_split_the_memory(share):
    assert each(share("chat --workers 2"), "threads", "host_share") == {"chat": [(4, 0.5)] * 2}
    assert each(share("chat embed"), "threads", "host_share") == {"embed": [(8, 1)], "chat": [(8, 1)]}
    groups = share("chat code embed --for code --workers 2 --for embed --threads 3")
    assert list(each(groups, "threads", "host_share").items()) == [
        ("embed", [(3, 1)]),
        ("chat", [(8, 0.5)]),
        ("code", [(4, 0.25)] * 2),
    ]


def test_workers_overlap_only_once_the_cores_run_out(share):
    assert each(share("chat embed --for embed --threads 2 --for chat --workers 2"), "first_core")["chat"] == [
        (0,),
        (4,),
    ]
    assert each(share("chat embed --workers 2"), "first_core") == {"embed": [(0,), (4,)], "chat": [(0,), (4,)]}
    assert each(share("chat embed --threads 6 --for embed --threads 2"), "first_core") == {
        "embed": [(0,)],
        "chat": [(2,)],
    }


def test_flags_go_to_every_model_that_they_suit_and_those_after_for_to_one(share, monkeypatch):
    monkeypatch.setenv("STEEPLE_MAX_MODEL_LEN", "900")
    groups = share(
        "embed chat rank --dtype half --max-model-len 4k --draft-model d "
        "--for rank --max-model-len 128 --dtype float --for=chat --served-model-name a b"
    )
    assert each(groups, "dtype", "max_model_len", "draft_model", "served_model_name", "served_model_aliases") == {
        "embed": [("float16", None, None, None, None)],
        "rank": [("float32", 128, None, None, None)],
        "chat": [("float16", 4000, "d", "a", "b")],
    }
    assert each(share("embed rank"), "max_model_len") == {"embed": [(900,)], "rank": [(900,)]}


def test_the_servers_flags_may_follow_for():
    values = serve.make_context("serve", shlex.split("a b --for b --port 1 --no-speculate --no-interleave")).params
    assert (values["port"], values["interleave"], values["speculate"]) == (1, False, True)
    assert values["own_flags"] == {"b": {"speculate": False}}


def test_a_generators_variable_does_not_reach_an_encoder(share, monkeypatch):
    monkeypatch.setenv("VLLM_DT_MAX_BATCH_TKV_LIMIT", "4096")
    groups = share("chat embed")
    assert groups["chat"][0].max_batch_tkv == 4096
    assert "VLLM_DT_MAX_BATCH_TKV_LIMIT" not in command_line(groups["embed"][0])[1]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("chat chat", "named twice"),
        ("chat embed --served-model-name a", "--served-model-name must come after --for"),
        ("chat --for embed --threads 1", "must repeat one of the models: chat"),
        ("chat embed --for embed --thread 1", "No such option"),
        ("chat embed --for embed --threads 0", "0 is not in the range"),
        ("chat ./missing", "./missing is not a folder"),
    ],
)
def test_a_mistake_is_named_before_anything_starts(share, line, words):
    with pytest.raises((StartupError, click.UsageError), match=words):
        share(line)


def test_adapters_are_one_models_and_their_folder_is_every_generators(share):
    groups = share("chat code embed --lora-dir d --for code --lora-modules a=x b=y --max-loras 2")
    assert each(groups, "lora_modules", "max_loras", "serves_adapters") == {
        "chat": [((), None, True)],
        "code": [(("a=x", "b=y"), 2, True)],
        "embed": [((), None, False)],
    }
    with pytest.raises(StartupError, match="--lora-modules must come after --for MODEL"):
        share("chat code --lora-modules a=x")
