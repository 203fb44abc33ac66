"""The manifests with no cluster: against the API's schemas, against each other, and run as processes."""

import re

import pytest
import yaml

from steeple import Client
from tests.deploy.containers import API_KEY, TOKEN, Containers, parse_settings
from tests.deploy.manifests import images, kubernetes_objects, of_kind
from tests.support.stack import ROOT, http_get

SECRETS = {"steeple-credentials": {"api-key": API_KEY, "internal-token": TOKEN}}
OVERLAYS, ENCODERS = ["base", "cuda", "multi-gpu", "spyre"], ["embedder", "reranker"]
DEVICES = {"base": "cpu", "multi-gpu": "cuda"}
each_overlay = pytest.mark.parametrize("overlay", OVERLAYS)


class Pod:
    def __init__(self, overlay, name, address="127.0.0.1"):
        template = of_kind(overlay, "Deployment")[name]["spec"]["template"]
        self.metadata, self.spec = template["metadata"], template["spec"]
        (self.container,) = self.spec["containers"]
        self.image = images()[self.container["image"].removeprefix("steeple-")]
        self.ports = {port["name"]: port["containerPort"] for port in self.container["ports"]}
        self.env = dict(self.image.env)
        for source in self.container["envFrom"]:
            self.env |= of_kind(overlay, "ConfigMap")[source["configMapRef"]["name"]]["data"]
        for variable in self.container["env"]:
            if secret := variable["valueFrom"].get("secretKeyRef"):
                keys = SECRETS[secret["name"]]
                self.env[variable["name"]] = keys.get(secret["key"]) if secret.get("optional") else keys[secret["key"]]
            else:
                self.env[variable["name"]] = {"status.podIP": address}[variable["valueFrom"]["fieldRef"]["fieldPath"]]

    def probe(self, address, kind):
        request = self.container[kind]["httpGet"]
        return http_get(self.ports[request["port"]], request["path"], address)[0] == 200


def selected(overlay, labels):
    pods = (Pod(overlay, name) for name in of_kind(overlay, "Deployment"))
    (pod,) = (pod for pod in pods if labels.items() <= pod.metadata["labels"].items())
    return pod


@pytest.mark.parametrize("version", ["1.30", "1.37"])
def test_every_object_passes_the_strict_schema(version):
    validator = pytest.importorskip("kubernetes_validate")
    overlays = (*OVERLAYS, *ENCODERS, "disaggregated")
    distinct = {repr(item): item for overlay in overlays for item in kubernetes_objects(overlay)}
    for item in distinct.values():
        assert validator.validate(item, version, strict=True) == version


@each_overlay
@pytest.mark.parametrize("role", ["gateway", "scheduler", "worker"])
def test_a_pod_accepts_its_settings_and_has_time_to_drain(overlay, role, monkeypatch):
    pod = Pod(overlay, f"steeple-{role}")
    settings = parse_settings(pod.container["args"], pod.env, monkeypatch)
    pause = pod.container["lifecycle"]["preStop"]["sleep"]["seconds"] if role == "gateway" else 0
    assert pod.spec["terminationGracePeriodSeconds"] >= pause + settings["drain_timeout"] + 5
    assert {value for flag, value in settings.items() if flag.endswith("port")} == set(pod.ports.values())
    assert int(pod.metadata["annotations"]["prometheus.io/port"]) == settings["metrics_port"]
    assert settings["internal_token"] == TOKEN and pod.spec["enableServiceLinks"] is False
    if role == "worker":
        assert settings["device"] == pod.image.env["STEEPLE_DEVICE"] == DEVICES.get(overlay, overlay)
        limits = pod.container["resources"]["limits"]
        assert int(limits.get("ibm.com/spyre_pf", limits.get("nvidia.com/gpu", 1))) == settings["tensor_parallel_size"]


def test_a_worker_with_several_gpus_has_shared_memory_beside_a_read_only_root():
    pod = Pod("multi-gpu", "steeple-worker")
    mounts = {mount["mountPath"]: mount["name"] for mount in pod.container["volumeMounts"]}
    volumes = {volume["name"]: volume["emptyDir"] for volume in pod.spec["volumes"]}
    assert int(pod.container["resources"]["limits"]["nvidia.com/gpu"]) > 1
    assert volumes[mounts["/dev/shm"]]["medium"] == "Memory" and mounts.keys() == {"/dev/shm", "/cache", "/tmp"}
    assert pod.container["securityContext"]["readOnlyRootFilesystem"]


@each_overlay
def test_each_service_and_budget_selects_one_kind_of_pod(overlay):
    for service in of_kind(overlay, "Service").values():
        pod = selected(overlay, service["spec"]["selector"])
        assert all(pod.ports[port["targetPort"]] == port["port"] for port in service["spec"]["ports"])
    budgets = of_kind(overlay, "PodDisruptionBudget").values()
    guarded = [selected(overlay, budget["spec"]["selector"]["matchLabels"]).container["args"][0] for budget in budgets]
    assert sorted(guarded) == ["gateway", "worker"]


@each_overlay
def test_the_autoscaler_owns_the_workers_and_its_metrics_are_offered(overlay):
    (autoscaler,) = (item["spec"] for item in of_kind(overlay, "HorizontalPodAutoscaler").values())
    name = autoscaler["scaleTargetRef"]["name"]
    assert "replicas" not in of_kind(overlay, "Deployment")[name]["spec"]
    targets = {metric["external"]["metric"]["name"]: metric["external"]["target"] for metric in autoscaler["metrics"]}
    (rule,) = yaml.safe_load((ROOT / "deploy/kubernetes/prometheus-adapter.yaml").read_text())["rules"]["external"]
    offered = re.search(r'__name__=~"(.*?)"', rule["seriesQuery"])[1]
    assert "steeple_waiting_requests" in targets and all(re.fullmatch(offered, metric) for metric in targets)
    # A target that full workers do not reach would shrink a fleet that is just keeping up.
    assert int(targets["steeple_running_requests"]["averageValue"]) < int(
        Pod(overlay, name).env["STEEPLE_MAX_NUM_SEQS"]
    )


@pytest.mark.parametrize("overlay", ENCODERS)
def test_a_further_model_has_its_own_workers_and_autoscaler(overlay, monkeypatch):
    def names(overlay):
        return {item["metadata"]["name"] for item in kubernetes_objects(overlay)}

    assert not names(overlay) & names("base") and not of_kind(overlay, "Service")
    (deployment,) = of_kind(overlay, "Deployment")
    pod = Pod(overlay, deployment)
    settings = parse_settings(pod.container["args"], pod.env, monkeypatch)
    assert settings["scheduler"] == Pod("base", "steeple-worker").env["STEEPLE_SCHEDULER"]
    for other in of_kind("base", "Deployment").values():
        assert not other["spec"]["selector"]["matchLabels"].items() <= pod.metadata["labels"].items()

    (own,) = (item["spec"] for item in of_kind(overlay, "HorizontalPodAutoscaler").values())
    (metric,) = (entry["external"]["metric"] for entry in own["metrics"])
    assert own["scaleTargetRef"]["name"] == deployment
    assert metric["selector"] == {"matchLabels": {"model": settings["served_model_name"]}}
    for entry in of_kind("base", "HorizontalPodAutoscaler")["steeple-worker"]["spec"]["metrics"]:
        (rule,) = entry["external"]["metric"]["selector"]["matchExpressions"]
        assert (rule["key"], rule["operator"]) == ("model", "NotIn") and settings["served_model_name"] in rule["values"]


def test_the_pods_serve_as_processes_and_their_probes_tell_the_truth(tiny, tmp_path):
    with Containers(tmp_path) as cluster:

        def start(name, **env):
            address = cluster.address(name)
            pod = Pod("base", name, address)
            mounts = {m["mountPath"]: cluster.volume(f"{name}-{m['name']}") for m in pod.container["volumeMounts"]}
            del mounts["/tmp"]  # The model is there.
            cluster.launch(name, [*pod.image.entrypoint, *pod.container["args"]], pod.env | env, mounts)
            return lambda kind: pod.probe(address, kind)

        scheduler, gateway = start("steeple-scheduler"), start("steeple-gateway")
        cluster.wait_for(lambda: scheduler("readinessProbe") and gateway("livenessProbe"))
        assert not gateway("readinessProbe")
        worker = start("steeple-worker", STEEPLE_MODEL=str(tiny), STEEPLE_CPU_KERNELS="portable")
        cluster.wait_for(lambda: worker("startupProbe") and worker("readinessProbe") and gateway("readinessProbe"))

        ports = {port["name"]: port["port"] for port in of_kind("base", "Service")["steeple-gateway"]["spec"]["ports"]}
        with Client(f"{cluster.address('steeple-gateway')}:{ports['grpc']}", api_key=API_KEY, timeout=60) as client:
            assert len(client.generate("hello", max_tokens=5, ignore_eos=True).token_ids) == 5

        # Losing the scheduler must not make the kubelet restart every worker.
        cluster.services[0].process.terminate()
        cluster.wait_for(lambda: not worker("readinessProbe") and not gateway("readinessProbe"), 10)
        assert worker("livenessProbe") and gateway("livenessProbe")
