"""A real nats-server on loopback, which a test can kill and start again."""

import socket
import subprocess
import time

from modelyard.system.processes import free_port


class NatsServer:
    def __init__(self, program, folder, *arguments):
        self.folder, self.port = folder, free_port()
        self.url = f"nats://127.0.0.1:{self.port}"
        listen = ["-a", "127.0.0.1", "-p", str(self.port)]
        self._command = [program, *listen, "-js", "-sd", folder, *arguments]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        self.process = subprocess.Popen(self._command, stderr=subprocess.DEVNULL)
        while self.process.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return
            time.sleep(0.01)
        raise RuntimeError(f"nats-server ended with status {self.process.returncode}")

    def kill(self):
        self.process.kill()
        self.process.wait()
