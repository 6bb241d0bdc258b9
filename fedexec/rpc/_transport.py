"""Streams over gRPC with mutual TLS, dialled or accepted. There is no other way to make one."""

import socket
import ssl
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import grpc
from cryptography import x509
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from fedexec.executors._futures import Pool
from fedexec.rpc._codec import LARGEST_FRAME
from fedexec.rpc._credentials import Address, Credentials
from fedexec.rpc._errors import Refused, Unavailable
from fedexec.rpc._identity import Identity, Role
from fedexec.rpc._stream import Stream

SERVICE = "fedexec.v1.Link"
MOST_CONNECTIONS = 2048

_HANDSHAKE_SECONDS = 3
_OPTIONS = [
    # gRPC's own threads answer pings, so a peer that computes for long stays, and a frozen one is dropped in 7 s.
    ("grpc.keepalive_time_ms", 1000),
    ("grpc.keepalive_timeout_ms", 6000),
    ("grpc.http2.ping_timeout_ms", 6000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.max_receive_message_length", LARGEST_FRAME),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.so_reuseport", 0),
]
_EXPIRED, _NOT_YET_VALID = 10, 9  # OpenSSL's verify codes


class Unreachable(Unavailable):
    """Nothing accepts connections there."""


def dial(address: Address, credentials: Credentials, expected: tuple[Role, ...]) -> Stream:
    peer, resolved = _identify(address, credentials)
    peer.require(expected, address.name)
    channel = open_channel(resolved, credentials, peer.server_name)
    stream = Stream(peer, str(address))
    method: Any = channel.stream_stream(f"/{SERVICE}/Open")
    stream.attach(method(stream.outgoing()), channel.close)
    return stream


def open_channel(address: Address, credentials: Credentials, server_name: str) -> grpc.Channel:
    tls = grpc.ssl_channel_credentials(credentials.authority, credentials.key, credentials.certificate)
    target = f"{'ipv6' if ':' in address.host else 'ipv4'}:{address}"
    return grpc.secure_channel(target, tls, [*_OPTIONS, ("grpc.ssl_target_name_override", server_name)])


def _identify(address: Address, credentials: Credentials) -> tuple[Identity, Address]:
    """Shakes hands once before gRPC does, which would show neither the certificate nor why it failed."""
    try:
        plain = socket.create_connection((address.host, address.port), _HANDSHAKE_SECONDS)
    except (OSError, UnicodeError) as error:
        raise Unreachable(f"it is unreachable: {getattr(error, 'strerror', None) or error}") from None
    try:
        with plain, credentials.context.wrap_socket(plain) as secured:
            certificate, resolved = secured.getpeercert(binary_form=True), Address(*secured.getpeername()[:2])
    except ssl.SSLCertVerificationError as error:
        if error.verify_code == _EXPIRED:
            raise Refused("its certificate has expired. Renew it with `fedexec certs`") from None
        if error.verify_code == _NOT_YET_VALID:
            raise Refused("its certificate is not valid yet. Check both clocks") from None
        raise Refused(
            f"wrong CA: its certificate is not from the authority in {credentials.folder} ({error.verify_message}). "
            "Give both sides credentials from one `fedexec certs` directory"
        ) from None
    except TimeoutError:
        raise Unavailable("it does not answer the TLS handshake: it is frozen, or speaks no TLS") from None
    except OSError as error:
        reason = getattr(error, "reason", None) or error.strerror
        if type(error) is ssl.SSLError:
            raise Refused(f"it speaks no TLS, or none that we do ({reason})") from None
        # A tunnel or a proxy does this while what is behind it is down.
        raise Unavailable(f"it broke off the handshake: it is not up yet, or speaks no TLS ({reason})") from None
    return Identity.of(x509.load_der_x509_certificate(certificate or b"")), resolved


class Listener:
    """Accepts peers of the `expected` roles, and calls `serve(stream)` for each on a thread of its own."""

    def __init__(
        self, address: Address, credentials: Credentials, expected: tuple[Role, ...], serve: Callable[[Stream], None]
    ) -> None:
        self._expected, self._serve = expected, serve
        self._threads = _Threads()
        handler = grpc.method_handlers_generic_handler(
            SERVICE, {"Open": grpc.stream_stream_rpc_method_handler(self._open)}
        )
        self._server = grpc.server(self._threads, [handler], options=_OPTIONS, maximum_concurrent_rpcs=MOST_CONNECTIONS)
        self._health = health.HealthServicer()
        self._health.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        tls = grpc.ssl_server_credentials([(credentials.key, credentials.certificate)], credentials.authority, True)
        try:
            self.address = Address(address.host, self._server.add_secure_port(str(address), tls))
        except RuntimeError:
            raise Refused(f"Cannot listen on {address}: the port is in use, or the host is not this machine.") from None
        self._server.start()

    def report_stopping(self) -> None:
        self._health.enter_graceful_shutdown()

    def close(self) -> None:
        self._server.stop(None).wait(2)
        self._threads.pool.close()

    def _open(self, incoming: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        try:
            pems: Any = context.auth_context()["x509_pem_cert"]
            peer = Identity.of(x509.load_pem_x509_certificate(pems[0]))
            peer.require(self._expected)
        except Refused as error:
            context.abort(grpc.StatusCode.PERMISSION_DENIED, str(error))
        stream = Stream(peer, context.peer().partition(":")[2])
        stream.attach(incoming, context.cancel)
        threading.Thread(target=self._serve, args=[stream], name="fedexec stream", daemon=True).start()
        return stream.outgoing()


class _Threads(ThreadPoolExecutor):
    """Daemon threads for gRPC's handlers. Its usual ones would keep the interpreter from exiting."""

    def __init__(self) -> None:
        self.pool = Pool("fedexec listener", MOST_CONNECTIONS)

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        ended: Future[Any] = Future()
        self.pool.submit(partial(fn, *args, **kwargs)).when_done(lambda _: ended.set_result(None))
        return ended
