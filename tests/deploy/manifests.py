"""What the Dockerfile, compose.yaml and the kustomizations come to, as their own tools read them."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from dataclasses import dataclass, field, replace
from functools import cache

import pytest
import yaml

from tests.support.stack import ROOT

PATH = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])


def tool(name):
    return shutil.which(name, path=PATH) or pytest.skip(f"{name} is not installed")


def output(*command, **options):
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@dataclass(frozen=True)
class Image:
    env: dict = field(default_factory=dict)
    entrypoint: tuple = ()
    user: str = "0"
    ports: tuple = ()
    steps: tuple = ()


@cache
def images():
    """Each stage of the Dockerfile, with what it inherits."""
    stages = {}
    text = re.sub(r"^#.*\n", "", (ROOT / "Dockerfile").read_text(), flags=re.M).replace("\\\n", "")
    for parent, name, body in re.findall(r"^FROM (\S+) AS (\S+)\n(.*?)(?=^FROM |\Z)", text, re.M | re.S):
        image = stages.get(parent, Image())
        for word, rest in re.findall(r"^(\w+) (.*)", body, re.M):
            if word == "ENV":
                image = replace(image, env=image.env | dict(pair.split("=", 1) for pair in shlex.split(rest)))
            elif word == "ENTRYPOINT":
                image = replace(image, entrypoint=tuple(json.loads(rest)))
            elif word == "USER":
                image = replace(image, user=rest)
            elif word == "EXPOSE":
                image = replace(image, ports=(*image.ports, *map(int, rest.split())))
            elif word == "RUN":
                image = replace(image, steps=(*image.steps, rest))
        stages[name] = image
    return stages


@cache
def compose_command():
    if shutil.which("docker") and subprocess.run(["docker", "compose", "version"], capture_output=True).returncode == 0:
        return "docker", "compose"
    return (tool("docker-compose"),)


def compose_config(profiles, overrides, variables):
    """As a shell with only these variables would get it."""
    command = [*compose_command(), "-f", "compose.yaml", f"--env-file={os.devnull}"]
    command += [f"--file={override}" for override in overrides]
    command += [f"--profile={profile}" for profile in profiles]
    env = {name: os.environ[name] for name in ("PATH", "HOME", "DOCKER_HOST") if name in os.environ} | variables
    return json.loads(output(*command, "config", "--format=json", env=env))


def compose_services(*profiles, **variables):
    return compose_config(profiles, [], variables)["services"]


@cache
def kubernetes_objects(overlay):
    only_kubectl = shutil.which("kubectl") and not shutil.which("kustomize")
    command = ("kubectl", "kustomize") if only_kubectl else (tool("kustomize"), "build")
    return list(yaml.safe_load_all(output(*command, f"deploy/kubernetes/{overlay}")))


def of_kind(overlay, kind):
    return {item["metadata"]["name"]: item for item in kubernetes_objects(overlay) if item["kind"] == kind}
