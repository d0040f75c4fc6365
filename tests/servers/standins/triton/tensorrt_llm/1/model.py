"""In-flight batching that sleeps: a step takes STANDIN_STEP_MS, and STANDIN_TOKEN_MS for each token."""

import os
import queue
import threading
import time
from dataclasses import dataclass

import numpy as np
import triton_python_backend_utils as pb

BATCH = 64
STEP_MS = float(os.environ.get("STANDIN_STEP_MS", 20))
TOKEN_MS = float(os.environ.get("STANDIN_TOKEN_MS", 0.1))
SENDING_S = 0.015  # of a step, during which the last one's tokens go out


@dataclass
class Job:
    sender: object
    prompt: int
    wanted: int
    stream: bool
    made: int = 0


def value(request, name):
    tensor = pb.get_input_tensor_by_name(request, name)
    return None if tensor is None else tensor.as_numpy()


class TritonPythonModel:
    def initialize(self, args):
        self.waiting = queue.Queue()
        threading.Thread(target=self.loop, daemon=True).start()

    def execute(self, requests):
        for r in requests:
            prompt, wanted = value(r, "input_ids").size, value(r, "request_output_len").item()
            self.waiting.put(Job(r.get_response_sender(), prompt, wanted, bool(value(r, "streaming"))))

    def loop(self):
        running, ends = [], 0.0
        while True:
            while len(running) < BATCH and not (running and self.waiting.empty()):
                running.append(self.waiting.get())
            tokens = sum(1 if job.made else job.prompt for job in running)
            ends = max(ends, time.monotonic() - SENDING_S) + (STEP_MS + TOKEN_MS * tokens) / 1000
            time.sleep(max(0, ends - time.monotonic()))
            running = [job for job in running if self.advance(job)]

    def advance(self, job):
        job.made += 1
        done = job.made >= job.wanted
        if job.stream or done:
            ids = pb.Tensor("output_ids", np.ones((1, 1 if job.stream else job.made), np.int32))
            job.sender.send(pb.InferenceResponse([ids]), flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL * done)
        return not done
