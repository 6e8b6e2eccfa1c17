"""A container's health check: `python -m server.healthcheck` succeeds while the server beside it is ready."""

import sys
from http.client import HTTPConnection

from configs.settings import load_settings

if __name__ == "__main__":
    settings = load_settings()
    connection = HTTPConnection({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host), settings.port)
    try:
        connection.request("GET", "/health")
        response = connection.getresponse()
    except OSError as error:
        sys.exit(f"Nothing answers on port {settings.port}: {error.strerror}")
    sys.exit(None if response.status == 200 else response.read().decode())
