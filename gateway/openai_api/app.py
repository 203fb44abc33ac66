"""Earlier names."""

from gateway.http_front.app import build_app as build_app
from gateway.http_front.exchange import MAX_BODY_BYTES as MAX_BODY_BYTES
