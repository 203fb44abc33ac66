"""The KV store and the roles of compose.yaml and the kustomizations. Valkey runs as a process."""

import os
import subprocess

import pytest
import yaml

from tests.deploy.containers import parse_settings
from tests.deploy.manifests import PATH, compose_services, of_kind, tool
from tests.support.stack import ROOT, eventually, free_port
from worker_svc.kv.stores import open_store
from worker_svc.kv.stores.base import StoreError

PASSWORD = 'a "pass" $word'
KEY = "a" * 64
KUBERNETES = ROOT / "deploy/kubernetes"


def pod_of(overlay, name):
    return of_kind(overlay, "Deployment")[name]["spec"]["template"]


def compose_store(password):
    service = compose_services("kv-store", STEEPLE_KV_STORE_PASSWORD=password)["kv-store"]
    # `config` writes each $ twice.
    command = [word.replace("$$", "$") for word in (*service["entrypoint"], *service["command"])]
    env = {name: value.replace("$$", "$") for name, value in service["environment"].items()}
    return command, env, service["healthcheck"]["test"][1:]


def kubernetes_store(password):
    (container,) = pod_of("disaggregated", "steeple-kv-store")["spec"]["containers"]
    (variable,) = container["env"]
    command = [*container["command"], *container["args"]]
    return command, {variable["name"]: password}, container["readinessProbe"]["exec"]["command"]


@pytest.mark.parametrize("manifest", [compose_store, kubernetes_store])
def test_the_store_runs_and_needs_its_password(manifest, tmp_path):
    tool("valkey-server")
    port = str(free_port())
    loopback = ["--bind", "127.0.0.1", "--port", port]
    command, env, _ = manifest("")
    refused = subprocess.run([*command, *loopback], env=env | {"PATH": PATH}, capture_output=True, timeout=10)
    assert refused.returncode and b"password" in refused.stderr.lower()

    command, env, (client, *check) = manifest(PASSWORD)
    env["PATH"] = PATH
    server = subprocess.Popen([*command, *loopback], env=env, cwd=tmp_path, stdout=subprocess.DEVNULL)
    try:
        eventually(lambda: not subprocess.run([client, "-p", port, *check], env=env, capture_output=True).returncode)
        url = f"valkey://127.0.0.1:{port}"
        open_store(url, None, PASSWORD).put(KEY, memoryview(b"value"))
        with pytest.raises(StoreError, match=r"(?i)authentication"):
            open_store(url, None, None).get(KEY)
        server.terminate()
        assert server.wait(10) == 0 and not list(tmp_path.iterdir())
    finally:
        server.kill()
        server.wait()


def test_compose_gives_the_store_to_the_workers_that_can_use_it():
    services = compose_services("*", STEEPLE_KV_STORE="/cache/kv")
    users = {name for name, service in services.items() if service.get("environment", {}).get("STEEPLE_KV_STORE")}
    assert users == {"worker", "worker-cuda", "worker-multi-gpu", "worker-prefill", "worker-decode"}


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_compose_role_has_the_store_by_default(role, monkeypatch):
    service = compose_services("roles", STEEPLE_KV_STORE_PASSWORD="secret", STEEPLE_MODEL="chat")[f"worker-{role}"]
    settings = parse_settings(service["command"], service["environment"], monkeypatch)
    assert (settings["role"], settings["model"]) == (role, "chat")
    assert (settings["kv_store"], settings["kv_store_password"]) == ("valkey://kv-store:6379", "secret")


@pytest.mark.parametrize(("device", "order"), [("base", ("kv-store", "roles")), ("cuda", ("roles", "kv-store"))])
def test_kubernetes_roles_differ_only_in_their_role_and_autoscaler(device, order, tmp_path, monkeypatch):
    folder = os.path.relpath(KUBERNETES, tmp_path)
    mine = {
        "resources": [f"{folder}/{device}"],
        "components": [f"{folder}/{component}" for component in order],
        "images": [{"name": name, "newName": "mine"} for name in ("steeple-worker", "steeple-worker-cuda")],
        "configMapGenerator": [
            {"name": "steeple-worker-settings", "behavior": "merge", "literals": ["STEEPLE_MODEL=chat"]}
        ],
    }
    (tmp_path / "kustomization.yaml").write_text(yaml.safe_dump(mine))
    overlay = os.path.relpath(tmp_path, KUBERNETES)
    pods = {"decode": pod_of(overlay, "steeple-worker"), "prefill": pod_of(overlay, "steeple-worker-prefill")}
    assert pods["prefill"]["spec"] == pods["decode"]["spec"]
    assert pods["prefill"]["metadata"]["annotations"] == pods["decode"]["metadata"]["annotations"]
    assert all(pod["metadata"]["labels"]["steeple-role"] == role for role, pod in pods.items())

    (container,) = pods["prefill"]["spec"]["containers"]
    env = {}
    for source in container["envFrom"]:
        env |= of_kind(overlay, "ConfigMap")[source["configMapRef"]["name"]]["data"]
    settings = parse_settings(container["args"], env, monkeypatch)
    (port,) = of_kind(overlay, "Service")["steeple-kv-store"]["spec"]["ports"]
    assert (container["image"], settings["model"]) == ("mine", "chat")
    assert settings["kv_store"] == f"valkey://steeple-kv-store:{port['port']}"
    sources = {variable["name"]: variable["valueFrom"] for variable in container["env"]}
    (store,) = pod_of(overlay, "steeple-kv-store")["spec"]["containers"]
    assert sources["STEEPLE_KV_STORE_PASSWORD"] == store["env"][0]["valueFrom"]
    assert sources["STEEPLE_ROLE"] == {"fieldRef": {"fieldPath": "metadata.labels['steeple-role']"}}

    scaled_on = {}
    for autoscaler in of_kind(overlay, "HorizontalPodAutoscaler").values():
        (metric,) = (entry["external"]["metric"] for entry in autoscaler["spec"]["metrics"])
        assert metric["selector"]["matchExpressions"]
        scaled_on[autoscaler["spec"]["scaleTargetRef"]["name"]] = metric["name"]
    assert scaled_on == {
        "steeple-worker": "steeple_running_requests",
        "steeple-worker-prefill": "steeple_waiting_tokens",
    }


def test_each_kubernetes_selector_takes_one_kind_of_pod():
    deployments = of_kind("disaggregated", "Deployment")
    labels = {name: pod_of("disaggregated", name)["metadata"]["labels"] for name in deployments}
    for kind in ("Deployment", "PodDisruptionBudget", "Service"):
        for name, item in of_kind("disaggregated", kind).items():
            selector = item["spec"]["selector"].get("matchLabels", item["spec"]["selector"])
            assert [pod for pod in labels if selector.items() <= labels[pod].items()] == [name]
