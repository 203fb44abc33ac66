import re
from dataclasses import dataclass
from pathlib import Path

from steeple.common.settings import SchedulerClientSettings, StartupError, flag, port_flag

# A name or an address, and perhaps a port.
_DOMAIN = re.compile(r"(?:[\w.-]+|\[[0-9a-fA-F:.]+\])(?::(\d{1,5}))?")


@dataclass(frozen=True)
class GatewaySettings(SchedulerClientSettings):
    port: int = port_flag(8000, "HTTP port.")
    grpc_port: int = port_flag(50051, "gRPC port for the SDK.")
    api_key: tuple[str, ...] = flag((), "Clients' bearer token. Repeat it for several.", aliases=("VLLM_API_KEY",))
    keys: Path | None = flag(None, "The tenants' file from `steeple keys`. --api-key is then an admin's.")
    allowed_origins: str | None = flag(None, "Origins for CORS, as ORIGIN,... or *.")
    allowed_media_domains: tuple[str, ...] = flag((), "HOST,... from which image URLs are fetched. [default: none]")
    tls_internal: bool = flag(True, "Use TLS towards the scheduler too.")
    scheduler_timeout: float = flag(300.0, "Seconds to wait for a scheduler and the model.", minimum=0)
    model_timeout: float = flag(
        30.0, "Seconds until a vanished model gets 404. serve uses --scheduler-timeout.", minimum=0
    )
    metrics_from: str | None = flag(None, "NAME=HOST:PORT,... of services to include in /metrics.")
    await_model: tuple[str, ...] = flag((), "A model that `serve` is loading. May be repeated.", hidden=True)
    max_buffered_tokens: int = flag(4096, "Tokens of a choice that a client may leave unread.", minimum=1)
    max_buffered_bytes: int = flag(
        512 << 20, "Memory for requests and unread replies. Allow the gateway 1 GB more.", minimum=1 << 20
    )
    client_timeout: float = flag(
        60.0, "Seconds that an HTTP client may stall. It is cut off within twice that.", minimum=0.1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for domain in self.media_domains:
            if not (match := _DOMAIN.fullmatch(domain)) or int(match[1] or 0) > 65535:
                raise StartupError(
                    f"--allowed-media-domains takes whole host names, as HOST or HOST:PORT, not {domain}"
                )

    @property
    def media_domains(self) -> list[str]:
        return " ".join(self.allowed_media_domains).replace(",", " ").split()
