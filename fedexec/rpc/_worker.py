"""A worker process: listens for coordinators or dials one, and serves each stream in the same way."""

import logging
import secrets
import threading
import time
from collections.abc import Callable

from fedexec.language._errors import Error, WorkerError
from fedexec.rpc import _wire_pb2 as pb
from fedexec.rpc._credentials import Address, Credentials
from fedexec.rpc._dialling import Dialler
from fedexec.rpc._errors import Unavailable
from fedexec.rpc._identity import COMMANDERS, SERVERS, Role, require_name
from fedexec.rpc._plan_writer import layout_message
from fedexec.rpc._service import Service
from fedexec.rpc._site import Site
from fedexec.rpc._stream import Stream
from fedexec.rpc._transport import Listener

log = logging.getLogger("fedexec")


class Worker:
    """Checks its credentials when built, which is before any data is loaded or any child dialled."""

    def __init__(self, address: Address, credentials: Credentials, name: str | None, is_relay: bool) -> None:
        self._roles = (Role.RELAY,) if is_relay else SERVERS
        credentials.require(self._roles, address, None if name is None else require_name(name))
        self._is_anonymous = name is None and credentials.identity.role is Role.LOCAL
        self.name = f"worker-{secrets.token_hex(4)}" if self._is_anonymous else name or credentials.identity.name
        self._address, self._credentials = address, credentials
        self._services: dict[Service, Stream] = {}
        self._listener: Listener | None = None
        self._dialler: Dialler | None = None
        self._is_stopping = False
        self._lock = threading.Lock()

    def listen(self, site: Site) -> Address:
        def serve(stream: Stream) -> None:
            try:
                self._serve(site, stream, lambda: log.info("%s connected from %s", stream.peer, stream.address))
            except Unavailable as error:
                log.info("%s at %s left: %s", stream.peer, stream.address, error)
            except Error as error:
                log.warning("%s at %s: %s", stream.peer, stream.address, error)
                stream.say_goodbye(error)
            finally:
                stream.close()

        self._listener = Listener(self._address, self._credentials, COMMANDERS, serve)
        return self._listener.address

    def connect(self, site: Site, on_joined: Callable[[], None]) -> None:
        """Runs until `stop()`. It raises only for a mistake in the set-up, found before it first joins."""
        has_joined, last_failure = False, ""

        def joined(stream: Stream) -> None:
            nonlocal has_joined, last_failure
            stream.receive()  # an empty frame, or the reason why not
            has_joined, last_failure = True, ""
            on_joined()

        def failed(error: Error) -> None:
            nonlocal last_failure
            if not has_joined and not isinstance(error, Unavailable):
                raise WorkerError(f"Cannot connect to the coordinator at {self._address}: {error}.")
            if str(error) != last_failure and not self._is_stopping:
                log.warning("coordinator at %s: %s. Trying again.", self._address, last_failure := str(error))

        self._dialler = Dialler(self._address, self._credentials, SERVERS)
        if not self._is_stopping:
            self._dialler.run(lambda stream: self._serve(site, stream, lambda: joined(stream)), failed)

    def stop(self) -> None:
        """Lets the calls that are under way finish, and takes no others."""
        with self._lock:
            self._is_stopping = True
            for service in self._services:
                service.is_stopping = True
        if self._listener:
            self._listener.report_stopping()
        if self._dialler:
            self._dialler.stop()
        while not all(service.is_idle for service in list(self._services)):
            time.sleep(0.01)
        for stream in list(self._services.values()):
            stream.close()
        if self._listener:
            self._listener.close()

    def _serve(self, site: Site, stream: Stream, on_greeted: Callable[[], None]) -> None:
        hello = pb.Hello(
            name=self.name,
            is_anonymous=self._is_anonymous,
            platforms=sorted(site.platforms),
            layout=layout_message(site.layout),
            sites=len(site.relayed.sites()) if site.relayed else 1,
            memory_limit=site.memory.limit,
        )
        service = Service(site, stream, self._services.__len__)
        with self._lock:
            if self._is_stopping:
                raise Unavailable("this worker is shutting down")
            self._services[service] = stream
        try:
            stream.greet(hello)
            on_greeted()
            service.run()
        finally:
            with self._lock:
                del self._services[service]
