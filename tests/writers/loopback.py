"""Keeps a tracker's client from reaching anything but this machine."""

import socket


def confine(monkeypatch):
    def guarded(call, host_of):
        def checked(*arguments, **options):
            if host_of(*arguments) not in ("127.0.0.1", "::1", "localhost"):
                raise ConnectionRefusedError("Tests reach only loopback.")
            return call(*arguments, **options)

        return checked

    connect = guarded(socket.socket.connect, lambda _, to: to[0] if isinstance(to, tuple) else "localhost")
    monkeypatch.setattr(socket.socket, "connect", connect)
    monkeypatch.setattr(socket, "getaddrinfo", guarded(socket.getaddrinfo, lambda host, *_: host))
