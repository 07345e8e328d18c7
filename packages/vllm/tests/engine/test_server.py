"""`vllm serve`, as a user runs it, on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

from harness.vllm_engine import ENGINE, free_port

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The capital of Italy is Rome. The capital of France is"


def is_listening(server, port):
    """The server says that it has started a moment before it listens."""
    deadline = time.monotonic() + 60
    while server.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return True
        time.sleep(0.1)
    return False


def test_smollm_answers():
    port = free_port()
    command = [Path(sys.executable).with_name("vllm"), "serve", MODEL, "--quantization", "narrowgemm"]
    command += ["--additional-config", json.dumps({"narrowgemm": {"kernels": "any"}})]
    command += ["--host", "127.0.0.1", "--port", str(port), "--enforce-eager", "--max-model-len", "64"]
    command += ["--max-num-batched-tokens", "64", "--max-num-seqs", "1", "--kv-cache-memory-bytes", str(1 << 26)]
    command += ["--compilation-config", json.dumps(ENGINE["compilation_config"])]
    pipes, log = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}, ""
    with subprocess.Popen(command, start_new_session=True, **pipes) as server:
        try:
            for line in server.stdout:
                log += line
                if "Application startup complete" in line:
                    break
            assert "narrowgemm serves 120 of 120 layers" in log, log
            assert is_listening(server, port), log
            question = {"model": MODEL, "prompt": PROMPT, "max_tokens": 1, "temperature": 0}
            address, headers = f"http://127.0.0.1:{port}/v1/completions", {"Content-Type": "application/json"}
            request = urllib.request.Request(address, json.dumps(question).encode(), headers)
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300) as reply:
                assert "Paris" in json.load(reply)["choices"][0]["text"]
        finally:
            os.killpg(server.pid, signal.SIGKILL)
            print(server.stdout.read())  # which pytest shows after a failure
