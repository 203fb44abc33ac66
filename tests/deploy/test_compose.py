"""compose.yaml with no Docker engine: as Compose reads it, and with each service run as a process."""

import json
import re
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, Request, build_opener

import pytest
import yaml

from steeple import Client, Completion
from tests.deploy.containers import API_KEY, Compose, parse_settings
from tests.deploy.manifests import compose_services, images, output, tool
from tests.support.stack import ROOT, http_get

OURS = ["gateway", "scheduler", "worker", "worker-cuda", "worker-spyre", "embedder", "reranker"]
OURS += ["worker-prefill", "worker-decode", "worker-multi-gpu"]
MONITORING = ROOT / "deploy/monitoring"
PANELS = [panel for panel in json.loads((MONITORING / "dashboard.json").read_text())["panels"] if "targets" in panel]


@pytest.fixture(scope="module")
def services():
    return compose_services("*")


@pytest.fixture(scope="module")
def compose(tiny, tmp_path_factory):
    with Compose(tmp_path_factory.mktemp("compose"), tiny) as compose:
        for name in ("scheduler", "worker", "worker", "gateway"):
            compose.up(name)
        compose.wait_healthy(*compose.services)
        yield compose


def seconds(duration):
    return sum(int(count) * {"h": 3600, "m": 60, "s": 1}[unit] for count, unit in re.findall(r"(\d+)(\D+)", duration))


def mounted(service):
    return {mount["target"]: Path(mount["source"]) for mount in service["volumes"] if mount["type"] == "bind"}


def complete(compose, key=API_KEY, **body):
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    request = Request(f"http://{compose.published(8000)}/v1/completions", json.dumps(body).encode(), headers)
    try:
        with build_opener(ProxyHandler({})).open(request, timeout=60) as response:
            return response.status
    except HTTPError as error:
        return error.code


@pytest.mark.parametrize(
    ("profile", "added"),
    [
        ("cuda", {"worker-cuda"}),
        ("multi-gpu", {"worker-multi-gpu"}),
        ("spyre", {"worker-spyre"}),
        ("monitoring", {"prometheus", "grafana"}),
        ("retrieval", {"embedder", "reranker"}),
        ("kv-store", {"kv-store"}),
        ("roles", {"kv-store", "worker-prefill", "worker-decode"}),
    ],
)
def test_a_profile_adds_its_services(profile, added):
    assert compose_services(profile).keys() == {"gateway", "scheduler", "worker"} | added


def test_only_the_gateway_and_the_dashboard_are_published_and_on_loopback(services):
    published = {(name, port["host_ip"]) for name, service in services.items() for port in service.get("ports", [])}
    assert published == {("gateway", "127.0.0.1"), ("grafana", "127.0.0.1")}


@pytest.mark.parametrize("name", OURS)
def test_a_service_accepts_its_settings_and_has_time_to_drain(services, name, monkeypatch):
    service = services[name]
    image = images()[service["build"]["target"]]
    settings = parse_settings(service["command"], image.env | service["environment"], monkeypatch)
    assert seconds(service["stop_grace_period"]) >= settings["drain_timeout"] + 5
    assert {value for flag, value in settings.items() if flag.endswith("port")} == set(image.ports)
    if service["command"][0] == "worker":
        assert settings["device"] == image.env["STEEPLE_DEVICE"]
        (cache,) = service["volumes"]
        assert Path(image.env["HF_HOME"]).is_relative_to(cache["target"])
        assert name in services["gateway"]["depends_on"], "the gateway must drain before the workers stop"


def test_an_encoder_takes_none_of_the_chat_models_settings(monkeypatch):
    services = compose_services("retrieval", STEEPLE_MODEL="chat", STEEPLE_MAX_MODEL_LEN="4096", EMBEDDER_MODEL="mine")
    settings = parse_settings(services["embedder"]["command"], services["embedder"]["environment"], monkeypatch)
    assert (settings["model"], settings["max_model_len"], settings["quantization"]) == ("mine", None, None)


def test_a_worker_gets_a_gpu_for_each_rank_and_the_shared_memory_for_nccl(services):
    with_four = compose_services("*", STEEPLE_TENSOR_PARALLEL_SIZE="4")
    for size, service in (2, services["worker-multi-gpu"]), (4, with_four["worker-multi-gpu"]):
        (gpus,) = service["deploy"]["resources"]["reservations"]["devices"]
        assert gpus["count"] == int(service["environment"]["STEEPLE_TENSOR_PARALLEL_SIZE"]) == size
        assert int(service["shm_size"]) >= 1 << 30 and service["ulimits"] == {"memlock": -1} and service["read_only"]
    given = {name for name in OURS if with_four[name]["environment"].get("STEEPLE_TENSOR_PARALLEL_SIZE") == "4"}
    assert given == {"worker-multi-gpu", "worker-spyre"}  # A CPU worker beside them stays whole.


def test_grafana_is_given_the_dashboard_and_its_data_source(services):
    files = mounted(services["grafana"])
    (source,) = yaml.safe_load(files["/etc/grafana/provisioning/datasources/steeple.yaml"].read_text())["datasources"]
    (provider,) = yaml.safe_load(files["/etc/grafana/provisioning/dashboards/steeple.yaml"].read_text())["providers"]
    home = services["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    assert files[home] == MONITORING / "dashboard.json" and str(Path(home).parent) == provider["options"]["path"]
    assert {panel["datasource"]["uid"] for panel in PANELS} == {source["uid"]}
    assert source["url"].removeprefix("http://").partition(":")[0] in services


def test_promtool_accepts_the_configuration():
    output(tool("promtool"), "check", "config", MONITORING / "prometheus.yaml")


def test_prometheus_is_given_the_alerts(services):
    (rules,) = yaml.safe_load((MONITORING / "prometheus.yaml").read_text())["rule_files"]
    assert mounted(services["prometheus"])[f"/etc/prometheus/{rules}"] == MONITORING / rules


def test_lasting_store_errors_fire_the_alert_and_a_single_one_does_not(tmp_path):
    counts = {"failing": "0+1x30", "once": "0 1x29", "healthy": "0x30"}
    series = [
        {"series": f'steeple_store_errors_total{{model="m",worker="{worker}"}}', "values": values}
        for worker, values in counts.items()
    ]
    firing = 'count by (worker) (count_over_time(ALERTS{alertname="SteepleKVStoreErrors",alertstate="firing"}[30m]))'
    check = {"expr": firing, "eval_time": "30m", "exp_samples": [{"labels": '{worker="failing"}', "value": 1}]}
    case = {"interval": "1m", "input_series": series, "promql_expr_test": [check]}
    path = tmp_path / "cases.yaml"
    path.write_text(yaml.safe_dump({"rule_files": [str(MONITORING / "alerts.yaml")], "tests": [case]}))
    output(tool("promtool"), "test", "rules", path)


def test_both_fronts_serve_and_the_record_reaches_the_log_volume(compose):
    with Client(compose.published(50051), api_key=API_KEY, timeout=60) as client:
        assert len(client.status().workers) == 2
        assert len(client.generate("hello", max_tokens=5, ignore_eos=True, request_id="logged").token_ids) == 5
    assert complete(compose, prompt="hello", max_tokens=2) == 200
    assert complete(compose, key="wrong", prompt="hello", max_tokens=2) == 401
    compose.wait_for(lambda: "logged" in (compose.volume("logs") / "request_metrics.jsonl").read_text(), 10)
    assert not [container for container in compose.services if "WITHOUT CREDENTIALS" in container.log()]


@pytest.mark.parametrize("name", ["gateway", "scheduler", "worker"])
def test_promtool_accepts_the_metrics(compose, name):
    assert complete(compose, prompt="hello", max_tokens=4) == 200
    container = compose.replicas[name][0]
    status, metrics = http_get(container.metrics_port, "/metrics", container.address)
    assert status == 200 and "steeple_" in metrics
    output(tool("promtool"), "check", "metrics", input=metrics)


def start_prometheus(compose):
    """With its own command and configuration, except that it scrapes faster and its DNS look-ups are done for it."""
    service = compose.config["prometheus"]
    target = "/etc/prometheus/prometheus.yaml"
    source = mounted(service)[target]
    config = yaml.safe_load(source.read_text())
    config["global"]["scrape_interval"] = "500ms"
    for job in config["scrape_configs"]:
        (lookup,) = job.pop("dns_sd_configs")
        job["static_configs"] = [
            {"targets": [f"{container.address}:{lookup['port']}" for container in compose.replicas[name]]}
            for name, other in compose.config.items()
            if {name, *(other["networks"]["default"] or {}).get("aliases", ())} & set(lookup["names"])
        ]
    (compose.folder / source.name).write_text(yaml.safe_dump(config))
    mounts = {target: compose.folder / source.name, "/prometheus": compose.volume("metrics")}
    address = compose.address("prometheus")
    compose.launch(
        "prometheus", [tool("prometheus"), *service["command"], f"--web.listen-address={address}:9090"], {}, mounts
    )
    compose.wait_for(lambda: http_get(9090, "/-/ready", address)[0] == 200)

    def query(expression):
        status, body = http_get(9090, f"/api/v1/query?{urlencode({'query': expression})}", address)
        assert status == 200, body
        return [series for series in json.loads(body)["data"]["result"] if series["value"][1] != "NaN"]

    return query


def test_every_dashboard_and_autoscaler_query_returns_data(compose):
    query = start_prometheus(compose)
    pending = [target for panel in PANELS for target in panel["targets"]]
    (rule,) = yaml.safe_load((ROOT / "deploy/kubernetes/prometheus-adapter.yaml").read_text())["rules"]["external"]

    def has_data(target):
        found = query(target["expr"].replace("$__rate_interval", "1m").replace("$model", ".*"))
        labels = set(re.findall(r"{{(\w+)}}", target["legendFormat"]))
        return found and all(labels <= series["metric"].keys() for series in found)

    def all_answered():
        # A rate needs traffic between two scrapes.
        assert complete(compose, prompt="a shared start " * 20, max_tokens=8, ignore_eos=True) == 200
        assert complete(compose, prompt="hello", max_tokens=1 << 20) == 400
        pending[:] = [target for target in pending if not has_data(target)]
        return not pending

    compose.wait_for(lambda: len(query("up == 1")) == 4, 60)
    try:
        compose.wait_for(all_answered, 20)
    finally:
        print("No data:", *(target["expr"] for target in pending), sep="\n")

    # In a cluster the label is the namespace.
    offered = {series["metric"]["__name__"] for series in query(rule["seriesQuery"].replace("namespace", "job"))}
    assert offered == {"steeple_waiting_requests", "steeple_running_requests", "steeple_waiting_tokens"}
    for name in offered:
        expression = rule["metricsQuery"].replace("<<.Series>>", name).replace("<<.LabelMatchers>>", 'job="scheduler"')
        assert len(query(expression)) == 1
        assert query(f'{name}{{model="{compose.config["worker"]["environment"]["STEEPLE_MODEL"]}"}}')


def test_scaling_down_keeps_a_stream_and_the_health_checks_follow(compose):
    """Last, since it takes the stack down."""
    with Client(compose.published(50051), api_key=API_KEY, timeout=60) as client:
        stream = iter(client.stream("hello", max_tokens=1000, ignore_eos=True))
        chunks = [next(stream)]
        (busy,) = (worker.id for worker in client.status().workers if worker.num_running)
        leaving, staying = sorted(compose.replicas["worker"], key=lambda container: busy not in container.log())
        leaving.process.terminate()
        done = Completion.from_chunks([*chunks, *stream])
    assert (len(done.token_ids), done.timings.num_migrations) == (1000, 1)
    assert leaving.process.wait(30) == 0
    assert not compose.is_healthy(leaving) and compose.is_healthy(compose.gateway)

    staying.process.terminate()
    assert staying.process.wait(30) == 0
    compose.wait_for(lambda: not compose.is_healthy(compose.gateway), 10)
    for container in (compose.gateway, *compose.replicas["scheduler"]):
        container.process.terminate()
        assert container.process.wait(30) == 0
