"""Certificates in files that may be replaced while a process runs."""

import codecs
import logging
import os
import ssl
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import grpc

from foredraft.errors import SetupError

POD_TLS_VARIABLE = "FOREDRAFT_POD_TLS"
# Pods call each other by address, so they all go by this one name.
POD_NAME = "foredraft-pod"
_RELOAD_SECONDS = 1.0
_HANDSHAKE_ROUNDS = 3
# cert-manager offers these and ssl takes them, but gRPC does not. Each with the DER that starts such a key.
_UNUSABLE_KEYS = {"Ed25519": "302a300506032b6570", "P-521": "06072a8648ce3d020106052b81040023"}
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pem:
    """The contents of a certificate's files at one time."""

    chain: bytes
    key: bytes = field(repr=False)
    authorities: bytes | None = None


class Certificate:
    """Reads its files again when it is used, and keeps the last ones that worked. Any thread may use it.

    With `authorities` it is a pod's: both ends of a connection must then have one that they have signed.
    """

    def __init__(self, chain: Path, key: Path, authorities: Path | None = None) -> None:
        self._chain, self._key, self._authorities = chain, key, authorities
        self._paths = [path for path in (chain, key, authorities) if path]
        self._lock = threading.Lock()
        self._read_at = time.monotonic()
        self._complaint = ""
        self._pem = self._read()
        self._context = self._load(self._pem)

    def current(self) -> Pem:
        with self._lock:
            if time.monotonic() - self._read_at >= _RELOAD_SECONDS:
                self._read_at = time.monotonic()
                self._reload()
            return self._pem

    def grpc_credentials(self) -> grpc.ServerCredentials:
        """Keep the result for as long as its server runs: gRPC uses it without holding a reference."""
        served = self.current()

        def configuration() -> grpc.ServerCertificateConfiguration:
            return grpc.ssl_server_certificate_configuration([(served.key, served.chain)], served.authorities)

        def before_handshake() -> grpc.ServerCertificateConfiguration | None:
            nonlocal served
            before, served = served, self.current()
            return None if served is before else configuration()

        return grpc.dynamic_ssl_server_credentials(
            configuration(),
            before_handshake,  # type: ignore[arg-type]  # The stubs lack None, which means no change.
            require_client_authentication=bool(self._authorities),
        )

    def ssl_context(self) -> ssl.SSLContext:
        """For a server. Each handshake takes the certificate of that moment."""

        def choose(connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
            self.current()
            connection.context = self._context

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.sni_callback = choose
        return context

    def _reload(self) -> None:
        try:
            if (pem := self._read()) != self._pem:
                self._context, self._pem = self._load(pem), pem
                _log.info("using the new certificate in %s", self._chain)
            self._complaint = ""
        except SetupError as error:
            if str(error) != self._complaint:
                _log.error("keeping the earlier certificate: %s", error)
            self._complaint = str(error)

    def _read(self) -> Pem:
        try:
            return Pem(*(path.read_bytes().removeprefix(codecs.BOM_UTF8) for path in self._paths))
        except OSError as error:
            raise self._unusable(error) from error

    def _load(self, pem: Pem) -> ssl.SSLContext:
        try:
            context = self._new_context(ssl.PROTOCOL_TLS_SERVER)
            if self._authorities:
                _shake_hands(self._new_context(ssl.PROTOCOL_TLS_CLIENT), context)
        except OSError as error:
            raise self._unusable(error) from error
        # ssl takes only paths, so it may have checked other bytes than gRPC is about to get.
        if self._read() != pem:
            raise self._unusable("the files changed while they were being read")
        return context

    def _new_context(self, side: int) -> ssl.SSLContext:
        context = ssl.SSLContext(side)
        context.load_cert_chain(self._chain, self._key, password="")
        if self._authorities:
            context.load_verify_locations(self._authorities)
            context.verify_mode = ssl.CERT_REQUIRED
            # As in gRPC, an intermediate authority may be the one that is trusted.
            context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        return context

    def _unusable(self, cause: object) -> SetupError:
        others = " and ".join(map(str, self._paths[1:]))
        needs = f". Pods need PEM files of a certificate for {POD_NAME}, as a server and as a client"
        return SetupError(
            f"cannot use {self._chain} with {others} for TLS: {cause}{needs if self._authorities else ''}"
        )


def _shake_hands(client: ssl.SSLContext, server: ssl.SSLContext) -> None:
    """Raises if a pod would refuse its own certificate. gRPC would only report peers that do not answer."""
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = client.wrap_bio(down, up, server_hostname=POD_NAME), server.wrap_bio(up, down, server_side=True)
    for end in ends * _HANDSHAKE_ROUNDS:
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
    for kind, start in _UNUSABLE_KEYS.items():
        if bytes.fromhex(start) in (ends[0].getpeercert(binary_form=True) or b""):
            raise OSError(f"gRPC cannot use {kind} keys, only RSA, P-256 and P-384")


def pod_certificate() -> Certificate | None:
    """None if gRPC between pods is not encrypted."""
    folder = os.environ.get(POD_TLS_VARIABLE)
    if folder == "":
        raise SetupError(f"{POD_TLS_VARIABLE} is empty: name a folder with tls.crt, tls.key and ca.crt")
    return None if folder is None else _in_folder(Path(folder))


@cache
def _in_folder(folder: Path) -> Certificate:
    return Certificate(folder / "tls.crt", folder / "tls.key", folder / "ca.crt")
