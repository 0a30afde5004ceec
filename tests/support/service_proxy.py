"""Stands in for kube-proxy: each new connection goes to the next ready pod, and stays there."""

import itertools
import socket
import threading
from contextlib import suppress


def _copy(source, sink):
    with suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


class ServiceProxy:
    def __init__(self, host, port, backends):
        """`backends` returns the hosts and ports that are ready."""
        self._listener, self._backends = socket.create_server((host, port)), backends
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            for turn in itertools.count():
                client, _ = self._listener.accept()
                threading.Thread(target=self._relay, args=(client, turn), daemon=True).start()

    def _relay(self, client, turn):
        with client, suppress(OSError):
            if backends := self._backends():
                with socket.create_connection(backends[turn % len(backends)], 10) as server:
                    server.settimeout(None)
                    for end in (client, server):
                        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=_copy, args=(client, server), daemon=True).start()
                    _copy(server, client)
