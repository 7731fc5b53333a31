"""An HTTP client for the gateway's web server."""

import re
from http.client import HTTPConnection, HTTPSConnection
from urllib.parse import urlsplit

from support.commands import wait_until


def wait_for_page_url(gateway):
    """Return the page's URL from the log of `gateway`, which is needed when it listens on port 0."""
    return wait_until(lambda: re.findall(r"the page is at (\S+)", gateway.log.read_text()))[-1]


def fetch_url(url, headers=(), method="GET", tls=None):
    """Send one request, and return the response with its content in `body`. `tls` is an SSL context."""
    parts = urlsplit(url)
    arguments = {"host": parts.hostname, "port": parts.port, "timeout": 30}
    connection = HTTPSConnection(**arguments, context=tls) if tls else HTTPConnection(**arguments)
    connection.request(method, f"{parts.path}?{parts.query}", headers=dict(headers))
    response = connection.getresponse()
    response.body = response.read()
    connection.close()
    return response
