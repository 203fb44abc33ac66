"""Settings are frozen dataclasses. Each field is one flag, and `STEEPLE_<NAME>` in the environment."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

from steeple.connection import Tls

CANNOT_START = 2  # A service's exit status after a StartupError.


class StartupError(Exception):
    """A service cannot start. The message is the one line that the user sees."""


class ByteSize(int):
    """A number of bytes that is written like 500M or 20G, in powers of 1,024."""

    UNITS = ("", "K", "M", "G", "T")

    @classmethod
    def parse(cls, text: str) -> "ByteSize":
        if not (match := re.fullmatch(r"(\d{1,20}(?:\.\d+)?)([KMGT]?)(?:I?B?)", text.upper())):
            raise ValueError(f"{text!r} is not a size such as 500M or 20G")
        return cls(Decimal(match[1]) * 1024 ** cls.UNITS.index(match[2]))

    def __str__(self) -> str:
        power = max(power for power in range(len(self.UNITS)) if self % 1024**power == 0) if self else 0
        return f"{self // 1024**power}{self.UNITS[power]}"


def flag(
    default: Any,
    help: str,
    *,
    minimum: float | None = None,
    maximum: float | None = None,
    choices: Sequence[str] = (),
    aliases: Sequence[str] = (),
    hidden: bool = False,
) -> Any:
    """`aliases` are further environment variables that set it."""
    metadata = {"help": help, "minimum": minimum, "maximum": maximum, "choices": choices, "aliases": aliases}
    return field(default=default, metadata=metadata | {"hidden": hidden})


def port_flag(default: int | None, help: str) -> Any:
    return flag(default, help, minimum=0, maximum=65535)


def upstream_names(name: str) -> tuple[str, str]:
    """How vllm-spyre and its successor spell a setting."""
    return f"SENDNN_INFERENCE_{name}", f"VLLM_SPYRE_{name}"


@dataclass(frozen=True)
class ServiceSettings:
    """What every service takes."""

    host: str = flag("127.0.0.1", "Address to listen on.")
    metrics_port: int | None = port_flag(None, "Plain HTTP port for /metrics, /health and /ready.")
    metrics_host: str | None = flag(None, "Address for --metrics-port. [default: --host]")
    log_level: str = flag("info", "Least severe level to log.", choices=("debug", "info", "warning", "error"))
    drain_timeout: float = flag(30.0, "Seconds that running requests get after SIGTERM.", minimum=0)
    internal_token: str | None = flag(None, "Shared secret between the services.")
    tls_cert: Path | None = flag(None, "PEM certificate. Enables TLS everywhere.")
    tls_key: Path | None = flag(None, "PEM private key of --tls-cert.")
    tls_ca: Path | None = flag(None, "PEM authority of the peers' certificates.")
    tls_mutual: bool = flag(False, "Require certificates from callers.")
    tls_server_name: str | None = flag(None, "Name to expect in other services' certificates.")

    def __post_init__(self) -> None:
        if (self.tls_cert is None) != (self.tls_key is None):
            raise StartupError("--tls-cert and --tls-key go together")
        if (self.tls_ca or self.tls_server_name) and not self.tls_cert:
            raise StartupError("--tls-ca and --tls-server-name need --tls-cert")
        if self.tls_mutual and not self.tls_ca:
            raise StartupError("--tls-mutual needs --tls-ca")
        for path in (self.tls_cert, self.tls_key, self.tls_ca):
            if path and not path.is_file():
                raise StartupError(f"the TLS file {path} does not exist")

    @property
    def client_tls(self) -> Tls | None:
        return Tls(self.tls_ca, self.tls_cert, self.tls_key, self.tls_server_name) if self.tls_cert else None


@dataclass(frozen=True)
class SchedulerClientSettings(ServiceSettings):
    """What gateways and workers take."""

    scheduler: str = flag("127.0.0.1:50052", "HOST:PORT, for gateways and workers.")
