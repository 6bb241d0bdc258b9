"""One party's credentials, and the addresses at which they may be used."""

import datetime
import ipaddress
import os
import re
import ssl
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature

from fedexec.language._errors import DataError
from fedexec.rpc._certificates import machine_folder
from fedexec.rpc._errors import Refused
from fedexec.rpc._identity import Identity, Role


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    name: str | None = None
    """Whose certificate to expect there."""

    @classmethod
    def parse(cls, text: object) -> "Address":
        found = re.fullmatch(r"(?:([^@]+)@)?(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):([0-9]{1,5})", str(text).strip())
        if not found or int(found[4]) > 65535:
            raise DataError(f"{text!r} is not an address. Write HOST:PORT, [IPV6]:PORT or NAME@HOST:PORT.")
        return cls(found[2] or found[3], int(found[4]), found[1])

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host.lower() == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Credentials:
    """A folder from `fedexec certs` or, by default, this user's credentials for loopback."""

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        try:
            self.folder = machine_folder() if folder is None else Path(folder).expanduser()
        except OSError as error:
            raise DataError(f"Cannot make credentials: {error}.\nSet XDG_CONFIG_HOME to a writable folder.") from error
        try:
            paths = [self.folder / name for name in ("ca.pem", "cert.pem", "key.pem")]
            self.authority, self.certificate, self.key = (path.read_bytes() for path in paths)
            self._own = x509.load_pem_x509_certificate(self.certificate)
            authority = x509.load_pem_x509_certificate(self.authority)
            self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            self.context.load_verify_locations(paths[0])
            self.context.load_cert_chain(paths[1], paths[2], password="")
        except (OSError, ValueError) as error:
            raise DataError(
                f"Cannot load the credentials in {self.folder}: {error}.\n"
                "Name one party's folder from `fedexec certs`, with its ca.pem, cert.pem and key.pem."
            ) from error
        try:
            self._own.verify_directly_issued_by(authority)
        except (ValueError, InvalidSignature):
            raise Refused(f"{self.folder}: wrong CA: cert.pem was not signed by the authority in ca.pem") from None
        self.context.check_hostname = False  # the name is a party's, not a host's, and is checked with the role
        self.context.set_alpn_protocols(["h2"])
        self.identity = Identity.of(self._own)

    def require(self, roles: tuple[Role, ...], address: Address, name: str | None = None) -> None:
        """Refuses unless these credentials can act in one of `roles` at `address`, now."""
        try:
            self.identity.require(roles, name)
        except Refused as error:
            raise Refused(f"{self.folder}: {error}") from None
        if self.identity.role is Role.LOCAL and not address.is_loopback:
            raise Refused(
                f"{address} is not a loopback address, and the automatic credentials serve loopback only.\n"
                "Make credentials with `fedexec certs`, and pass a party's folder as --credentials or credentials=."
            )
        if datetime.datetime.now(datetime.UTC) > self._own.not_valid_after_utc:
            raise Refused(
                f"{self.folder}: the certificate expired on {self._own.not_valid_after_utc:%Y-%m-%d %H:%M} UTC. "
                "Renew it with `fedexec certs`."
            )
