"""Clients that hold a request open: a bare socket, and NVIDIA's gRPC client."""

import contextlib
import json
import queue
import socket
from urllib.parse import urlsplit

import numpy as np
import tritonclient.grpc as triton
from tritonclient.utils import np_to_triton_dtype

COMPLETIONS, CHAT, TRITON = "/v1/completions", "/v1/chat/completions", "/v2/models/ensemble/generate"
LONG = 20_000  # tokens: minutes of work
NUMPY_TYPES = {str: object, bytes: object, list: object, int: np.int32, float: np.float32, bool: bool}


def post_and_hold(server, body):
    address, data = urlsplit(server.url), json.dumps(body).encode()
    connection = socket.create_connection((address.hostname, address.port))
    connection.sendall(
        b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b" % (len(data), data)
    )
    return connection


def connect(server):
    return triton.InferenceServerClient(urlsplit(server.grpc_url).netloc)


def tensor(name, value):
    array = value if isinstance(value, np.ndarray) else np.array(value, NUMPY_TYPES[type(value)], ndmin=2)
    return triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)


class Stream:
    def __init__(self, client):
        self.client, self.arrivals = client, queue.Queue()
        client.start_stream(lambda result, error: self.arrivals.put(error or result))

    def send(self, request_id="", model="ensemble", outputs=None, **inputs):
        tensors = [tensor(*pair) for pair in ({"text_input": "t10", "max_tokens": 2} | inputs).items()]
        wanted = outputs and [triton.InferRequestedOutput(name) for name in outputs]
        self.client.async_stream_infer(model, tensors, request_id=request_id, outputs=wanted)

    def receive(self):
        return self.arrivals.get(timeout=30)


@contextlib.contextmanager
def open_stream(server):
    with connect(server) as client:
        try:
            yield Stream(client)
        finally:
            client.stop_stream(cancel_requests=True)
