"""Callers that stop halfway, which no HTTP library will be."""

import json
import socket
from urllib.parse import urlsplit

from tests.serving import python_model

_ONES = "import numpy as np\npredict = lambda x: np.ones(x[0], np.uint8)"
LARGE = python_model("large", _ONES, {"x": "INT64 1"}, {"y": "UINT8 count"}, expose=True)


def asking_for(count):
    """A small request to LARGE, whose answer has that many bytes."""
    tensor = {"name": "x", "datatype": "INT64", "shape": [1], "data": [count]}
    return json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()


def connect(served):
    url, connection = urlsplit(served.url), socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)  # or the kernel would read for us
    connection.settimeout(60)
    connection.connect((url.hostname, url.port))
    return connection


def start_request(served, body, length=None, model=None, action="infer", headers="", connection=None):
    """Send a request, or only its start if `length` promises more than `body`, and read nothing."""
    connection = connection or connect(served)
    head = f"POST /v2/models/{model or served.name}/{action} HTTP/1.1\r\nHost: localhost\r\n{headers}"
    connection.sendall(f"{head}Content-Length: {length or len(body)}\r\n\r\n".encode() + body)
    return connection


def read_to_end(connection):
    """All that the server sends before it hangs up."""
    chunks = []
    with connection:
        try:
            while chunk := connection.recv(2**20):
                chunks.append(chunk)
        except ConnectionResetError:
            pass
    return b"".join(chunks)
