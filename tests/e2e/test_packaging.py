"""The built wheel, away from the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import zipfile
from email import message_from_bytes

import pytest

from steeple import Client
from tests.support.stack import ROOT, Service, eventually, free_port

PACKAGES = ["steeple", "steeple_cli", "gateway", "scheduler_svc", "worker_svc"]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    for name in PACKAGES:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=source, check=True, capture_output=True
    )
    return next(source.glob("dist/*.whl"))


def install(wheel, folder):
    """The Python of a new environment with the wheel and nothing else."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "venv"], check=True)
    python = folder / "venv/bin/python"
    subprocess.run([sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-deps", wheel], check=True)
    return python


@pytest.fixture(scope="module")
def python(wheel, tmp_path_factory):
    return install(wheel, tmp_path_factory.mktemp("bare"))


def test_the_wheel_has_every_file_and_needs_only_grpc(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
        metadata = message_from_bytes(archive.read(next(name for name in names if name.endswith("METADATA"))))
    files = (path for name in PACKAGES for path in (ROOT / name).rglob("*.*") if "__pycache__" not in path.parts)
    assert {str(path.relative_to(ROOT)) for path in files} <= names
    base = [line.partition(">")[0] for line in metadata.get_all("Requires-Dist") if "extra ==" not in line]
    assert base == ["grpcio", "protobuf"]


@pytest.mark.parametrize(
    ("command", "extra"), [("serve", "server"), ("worker", "worker"), ("chat", "cli"), ("report", "report")]
)
def test_a_command_names_its_missing_extra(python, command, extra):
    result = subprocess.run([python.with_name("steeple"), command], capture_output=True, text=True, cwd=python.parent)
    assert result.returncode == 1 and f"steeple[{extra}]" in result.stderr and len(result.stderr.splitlines()) == 1


@pytest.mark.parametrize(
    ("module", "barred"), [("steeple", "structlog"), ("gateway.main", "torch"), ("scheduler_svc.service", "numpy")]
)
def test_imports_stay_light(module, barred):
    program = f"import sys, {module}; print({{'torch', '{barred}'}} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_the_installed_wheel_serves(wheel, tiny, stack):
    python = install(wheel, stack.folder)
    # Borrows this environment's dependencies. A path in a .pth file does not bring the editable install along.
    (next(python.parents[1].glob("lib/*/site-packages")) / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    port = free_port()
    command = [python.with_name("steeple"), "serve", tiny, "--port=0", f"--grpc-port={port}", "--cpu-kernels=portable"]
    stack.services.append(service := Service(command, stack.folder / "serve.log", None, cwd=stack.folder))
    eventually(lambda: "Steeple is ready" in service.log() or service.process.poll() is not None, 300)
    with Client(f"127.0.0.1:{port}") as client:
        assert len(client.generate("hi", max_tokens=3, ignore_eos=True).token_ids) == 3
