"""An S3 server on loopback. `python tests/s3.py COMMAND...` runs a command beside one, which has the bucket `runs`."""

import contextlib
import os
import select
import socket
import socketserver
import subprocess
import sys
import threading
import time
import uuid

import fsspec.config


class Relay(socketserver.BaseRequestHandler):
    """Passes a connection on to moto, which would lose its buckets if it were stopped itself."""

    def handle(self):
        with contextlib.suppress(OSError), socket.create_connection(self.server.moto_address) as moto:
            peers = {self.request: moto, moto: self.request}
            while True:
                source = select.select(list(peers), [], [])[0][0]
                data = source.recv(2**16)
                if not data or time.monotonic() < self.server.away_until:
                    return
                self.server.bytes_relayed += len(data)
                peers[source].sendall(data)


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 64
    away_until = 0.0
    bytes_relayed = 0

    def go_away(self, seconds):
        self.away_until = time.monotonic() + seconds

    def new_bucket(self, name=None):
        name = name or uuid.uuid4().hex
        fsspec.filesystem("s3").mkdir(name)
        return f"s3://{name}"


@contextlib.contextmanager
def serving():
    """Points this process and its children at the server, for good, so that nothing can go elsewhere afterwards."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with Server(("127.0.0.1", 0), Relay) as server:
        server.moto_address = ("127.0.0.1", port)
        url = f"http://127.0.0.1:{server.server_address[1]}"
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ.update(
            AWS_ACCESS_KEY_ID="dummy",
            AWS_SECRET_ACCESS_KEY="dummy",
            AWS_DEFAULT_REGION="us-east-1",
            AWS_EC2_METADATA_DISABLED="true",
            AWS_ENDPOINT_URL=url,
            FSSPEC_S3_ENDPOINT_URL=url,
            no_proxy="127.0.0.1",
        )
        fsspec.config.set_conf_env(fsspec.config.conf)
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
        moto = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            while not accepts(server.moto_address):
                assert moto.poll() is None
                time.sleep(0.05)
            yield server
        finally:
            moto.kill()
            moto.wait()
            server.shutdown()


def accepts(address):
    with socket.socket() as client:
        return client.connect_ex(address) == 0


if __name__ == "__main__":
    with serving() as running:
        running.new_bucket("runs")
        sys.exit(subprocess.call(sys.argv[1:]))
