"""A two-way stream of frames with one authenticated peer. Past the greeting, it does not matter who dialled."""

import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from typing import Any

import grpc
import jax

from fedexec._version import __version__
from fedexec.language._arrays import HostArray
from fedexec.language._errors import Error
from fedexec.rpc import _wire_pb2 as pb
from fedexec.rpc._codec import Admit, Decoder, encode
from fedexec.rpc._errors import Refused, Unavailable, as_error, as_failure
from fedexec.rpc._identity import Identity

PROTOCOL = 1

_GREETING_SECONDS = 4
_IDLE_SECONDS = 0.1


class Stream:
    def __init__(self, peer: Identity, address: str) -> None:
        self.peer, self.address = peer, address
        self.on_idle: Callable[[], None] = lambda: None
        """Called now and then while there is nothing to send."""
        self._outbox: queue.SimpleQueue[Iterator[bytes] | None] = queue.SimpleQueue()
        self._decoder = Decoder(iter(()))
        self._abort: Callable[[], object] = lambda: None

    def attach(self, incoming: Iterator[bytes], abort: Callable[[], object]) -> None:
        self._decoder, self._abort = Decoder(incoming), abort

    def outgoing(self) -> Iterator[bytes]:
        """What gRPC sends. It asks for one message at a time, so a large tensor is never copied whole."""
        while True:
            try:
                messages = self._outbox.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                self.on_idle()
                continue
            if messages is None:
                return
            yield from messages

    def send(self, frame: pb.Frame, arrays: Sequence[HostArray] = (), is_refused: Callable[[], bool] = bool) -> None:
        """Returns at once. What is left of the tensors is dropped once the peer has refused them."""
        messages = encode(frame, arrays) if arrays else [frame.SerializeToString()]
        self._outbox.put(takewhile(lambda _: not is_refused(), messages))

    def receive(self) -> pb.Frame:
        frame: pb.Frame = self._reading(self._decoder.next_frame)
        if frame.HasField("goodbye"):
            raise as_error(frame.goodbye, "it closed the connection")
        return frame

    def tensors(self, frame: pb.Frame, admit: Admit) -> list[HostArray]:
        arrays: list[HostArray] = self._reading(self._decoder.tensors, frame, admit)
        return arrays

    def greet(self, hello: pb.Hello) -> pb.Hello:
        """Sends `hello` with our versions, and returns the peer's."""
        hello.MergeFrom(pb.Hello(protocol=PROTOCOL, fedexec_version=__version__, jax_version=jax.__version__))
        self.send(pb.Frame(hello=hello))
        timer = self._close_after(_GREETING_SECONDS)
        try:
            theirs = self.receive().hello
        finally:
            timer.cancel()
        if theirs.protocol != PROTOCOL:
            raise Refused(
                f"version mismatch: it has fedexec {theirs.fedexec_version} (protocol {theirs.protocol}), and this "
                f"side has fedexec {__version__} (protocol {PROTOCOL}). Install the same version on both"
            )
        return theirs

    def say_goodbye(self, error: BaseException) -> None:
        """Tells the peer why, gives it a moment to hang up, and closes."""
        self.send(pb.Frame(goodbye=as_failure(error)))
        timer = self._close_after(1)
        try:
            while True:
                self.receive()
        except Error:
            timer.cancel()
            self.close()

    def close(self) -> None:
        self.on_idle = lambda: None
        self._outbox.put(None)
        self._abort()

    def _close_after(self, seconds: float) -> threading.Timer:
        timer = threading.Timer(seconds, self.close)
        timer.daemon = True
        timer.start()
        return timer

    def _reading(self, read: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return read(*arguments)
        except (StopIteration, grpc.RpcError) as error:
            code, details = (getattr(error, name, lambda: None)() for name in ("code", "details"))
            if code in (grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.UNIMPLEMENTED):
                raise Refused(f"it refused the connection: {details}") from None
            if details and ("ping timeout" in details or "keepalive" in details or "timed out" in details):
                raise Unavailable("it stopped answering: it is frozen, or the network is down") from None
            raise Unavailable("the connection was lost") from None
