import json
import re
import tomllib
from fnmatch import fnmatch
from importlib.metadata import requires

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.deploy.manifests import images, of_kind, output, tool
from tests.support.stack import ROOT

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
TARGETS = ["gateway", "scheduler", "worker", "worker-cuda", "worker-spyre"]


def installed_with(requirement, seen):
    """Adds every (distribution, extra) that pip would bring along."""
    name, project = canonicalize_name(requirement.name), PYPROJECT["project"]
    for extra in ("", *requirement.extras):
        if (name, extra) not in seen:
            seen.add((name, extra))
            own = project["optional-dependencies"].get(extra, project["dependencies"])
            for needed in map(Requirement, own if name == "steeple" else requires(name) or ()):
                if not needed.marker or needed.marker.evaluate({"extra": extra}):
                    installed_with(needed, seen)
    return seen


def test_hadolint_finds_nothing():
    output(tool("hadolint"), "--failure-threshold=style", "Dockerfile")


@pytest.mark.parametrize("target", TARGETS)
def test_an_image_is_not_root(target):
    # A number, since Kubernetes cannot check runAsNonRoot against a name.
    assert int(images()[target].user.partition(":")[0]) > 0


@pytest.mark.parametrize("target", TARGETS)
def test_only_workers_have_torch(target):
    steps, role = " ".join(images()[target].steps), target.partition("-")[0]
    (extras,) = re.findall(r"\.whl\)(\[.*?\])", steps)
    installed = installed_with(Requirement(f"steeple{extras}"), set())
    assert ("steeple", role) in installed
    assert (("torch", "") in installed or "torch" in steps) == (role == "worker")


def test_the_build_context_has_every_package():
    allowed = {line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")}
    patterns = PYPROJECT["tool"]["setuptools"]["packages"]["find"]["include"]
    packages = {path.parent.name for path in ROOT.glob("*/__init__.py")}
    packages = {name for name in packages if any(fnmatch(name, pattern) for pattern in patterns)}
    assert allowed == packages | {"pyproject.toml", "constraints.txt", "LICENSE", PYPROJECT["project"]["readme"]}


def test_the_spyre_image_keeps_what_the_set_up_script_exports_whatever_it_returns(tmp_path):
    script = tmp_path / "setup.sh"
    script.write_text("export CARD=7; return 3")
    shell, flag, line, name = images()["worker-spyre"].entrypoint
    line = line.replace("/etc/profile.d/ibm-aiu-setup.sh", str(script)).replace("/opt/steeple/bin/steeple", "printenv")
    assert output(shell, flag, line, name, "CARD") == "7\n"


def test_the_spyre_image_has_the_runtimes_settings_in_its_home(tmp_path):
    image = images()["worker-spyre"]
    (write,) = [part for step in image.steps for part in step.split("&&") if part.strip().startswith("echo")]
    output("sh", "-c", write.replace(image.env["HOME"], str(tmp_path)))
    settings = json.loads((tmp_path / ".senlib.json").read_text())
    assert settings["RISCV"]["DOOM"]["enable"] is False
    assert settings["SNT_MCI"]["DCR"]["MCI_CTRL"]["ENABLE_RISCV"] == "0x0"


def test_the_spyre_overlay_asks_for_a_card_and_a_configuration_that_ibm_lists():
    (container,) = of_kind("spyre", "Deployment")["steeple-worker"]["spec"]["template"]["spec"]["containers"]
    env = of_kind("spyre", "ConfigMap")[container["envFrom"][-1]["configMapRef"]["name"]]["data"]
    known = tomllib.loads((ROOT / "worker_svc/devices/spyre/known_models.toml").read_text())["model"]
    (model,) = [model for model in known if env["STEEPLE_MODEL"] == f"ibm-granite/{model['name']}"]
    sizes = {"context": int(env["STEEPLE_MAX_MODEL_LEN"]), "sequences": int(env["STEEPLE_MAX_NUM_SEQS"])}
    assert {"ranks": container["resources"]["limits"]["ibm.com/spyre_pf"], **sizes} in model["configurations"]
