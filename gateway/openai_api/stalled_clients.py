from gateway.http_front.stalled_clients import http_protocol as http_protocol
