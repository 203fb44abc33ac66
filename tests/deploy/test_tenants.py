"""The keys file and the adapters folder of Compose and the kustomizations."""

import os
from pathlib import PurePosixPath

import pytest
import yaml

from tests.deploy.containers import parse_settings
from tests.deploy.manifests import compose_config, compose_services, images, of_kind
from tests.support.stack import ROOT

KUBERNETES = ROOT / "deploy/kubernetes"


@pytest.fixture(scope="module")
def compose():
    files = ["deploy/compose/keys.yaml", "deploy/compose/adapters.yaml"]
    shell = {"STEEPLE_KEYS": "keys.toml", "KEYS_GROUP_ID": "1234", "STEEPLE_LORA_DIR": "./adapters"}
    return compose_config(["*"], files, shell)


@pytest.fixture(scope="module", params=[("base", "keys", "adapters", "roles"), ("cuda", "roles", "adapters", "keys")])
def overlay(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mine")
    device, *components = (os.path.relpath(KUBERNETES / name, folder) for name in request.param)
    (folder / "kustomization.yaml").write_text(yaml.safe_dump({"resources": [device], "components": components}))
    return os.path.relpath(folder, KUBERNETES)


def users_of(overlay, volume_name):
    """By Deployment that has this volume: its environment, its mount and the volume."""
    users = {}
    for name, deployment in of_kind(overlay, "Deployment").items():
        pod = deployment["spec"]["template"]["spec"]
        (container,) = pod["containers"]
        env = {variable["name"]: variable.get("value") for variable in container["env"]}
        for source in container["envFrom"]:
            env |= of_kind(overlay, "ConfigMap")[source["configMapRef"]["name"]]["data"]
        mounts = {mount["name"]: mount for mount in container["volumeMounts"]}
        for volume in pod["volumes"]:
            if volume["name"] == volume_name:
                users[name] = env, mounts[volume_name], volume
    return users


def test_compose_gives_the_keys_to_the_gateway_alone(compose):
    assert [name for name, service in compose["services"].items() if "secrets" in service] == ["gateway"]
    gateway = compose["services"]["gateway"]
    (secret,) = gateway["secrets"]
    assert compose["secrets"][secret["source"]]["file"] == str(ROOT / "keys.toml")
    assert gateway["environment"]["STEEPLE_KEYS"] == f"/run/secrets/{secret['source']}"
    assert gateway["group_add"] == ["1234"]


def test_compose_does_not_drop_the_keys_when_their_override_is_forgotten():
    assert compose_services(STEEPLE_KEYS="keys.toml")["gateway"]["environment"]["STEEPLE_KEYS"] == "keys.toml"


def test_compose_gives_the_adapters_to_the_workers_that_can_use_them(compose):
    services = compose["services"]
    users = {name for name, service in services.items() if "STEEPLE_LORA_DIR" in service.get("environment", {})}
    assert users == {"worker", "worker-cuda", "worker-multi-gpu", "worker-prefill", "worker-decode"}
    for name in users:
        mounts = {mount["target"]: mount for mount in services[name]["volumes"]}
        folder = mounts[services[name]["environment"]["STEEPLE_LORA_DIR"]]
        assert (folder["source"], folder["read_only"]) == (str(ROOT / "adapters"), True)
        assert "/cache" in mounts


@pytest.mark.parametrize(("name", "setting"), [("gateway", "keys"), ("worker", "lora_dir")])
def test_the_command_line_takes_the_variable(compose, name, setting, tmp_path, monkeypatch):
    service = compose["services"][name]
    path = tmp_path / setting
    (path.touch if setting == "keys" else path.mkdir)()
    env = images()[name].env | service["environment"] | {f"STEEPLE_{setting.upper()}": str(path)}
    assert str(parse_settings(service["command"], env, monkeypatch)[setting]) == str(path)


def test_kubernetes_mounts_the_keys_so_that_updates_arrive(overlay):
    ((name, (env, mount, volume)),) = users_of(overlay, "keys").items()
    assert (name, volume["secret"]["secretName"]) == ("steeple-gateway", "steeple-keys")
    assert PurePosixPath(env["STEEPLE_KEYS"]) == PurePosixPath(mount["mountPath"], "keys.toml")
    assert "subPath" not in mount


def test_kubernetes_gives_the_adapters_to_both_roles(overlay):
    users = users_of(overlay, "adapters")
    assert users.keys() == {"steeple-worker", "steeple-worker-prefill"}
    for env, mount, volume in users.values():
        assert (mount["mountPath"], mount["readOnly"]) == (env["STEEPLE_LORA_DIR"], True)
        assert volume["persistentVolumeClaim"]["claimName"] == "steeple-adapters"


def test_the_patched_deployments_pass_the_strict_schema(overlay):
    validator = pytest.importorskip("kubernetes_validate")
    for name in ("steeple-gateway", "steeple-worker"):
        assert validator.validate(of_kind(overlay, "Deployment")[name], "1.30", strict=True) == "1.30"
