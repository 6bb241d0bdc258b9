"""Who a certificate says that its holder is, and what that lets it do."""

import enum
import hashlib
import re
from dataclasses import dataclass

from cryptography import x509
from cryptography.x509.oid import NameOID

from fedexec.language._errors import DataError
from fedexec.rpc._errors import Refused

ANY_PARTY = "party.fedexec.invalid"
"""A server name that every certificate has, for health probes."""


class Role(enum.StrEnum):
    COORDINATOR = "coordinator"
    RELAY = "relay"
    WORKER = "worker"
    LOCAL = "local"
    """Serves as any of the others, under any name, on loopback alone."""


COMMANDERS = (Role.COORDINATOR, Role.RELAY)
SERVERS = (Role.WORKER, Role.RELAY)


@dataclass(frozen=True)
class Identity:
    name: str
    role: Role

    @classmethod
    def of(cls, certificate: x509.Certificate) -> "Identity":
        try:
            (name,), (role,) = map(certificate.subject.get_attributes_for_oid, _FIELDS)
            return cls(str(name.value), Role(str(role.value)))
        except ValueError:
            raise Refused("wrong role: the certificate names none. Make it with `fedexec certs`") from None

    @property
    def subject(self) -> x509.Name:
        return x509.Name(map(x509.NameAttribute, _FIELDS, (self.name, self.role.value)))

    @property
    def server_name(self) -> str:
        """What TLS verifies. It is a hash, since DNS names ignore case and allow few characters."""
        return f"{hashlib.sha256(self.name.encode()).hexdigest()[:40]}.{self.role}.fedexec.invalid"

    def require(self, roles: tuple[Role, ...], name: str | None = None) -> None:
        if self.role is Role.LOCAL:
            return
        if self.role not in roles:
            raise Refused(f"wrong role: the certificate is that of {self}, but this needs a {' or a '.join(roles)}")
        if name not in (None, self.name):
            raise Refused(f"wrong name: expected {name!r}, but the certificate is that of {self}")

    def __str__(self) -> str:
        return "a local user" if self.role is Role.LOCAL else f"{self.role} {self.name!r}"


_FIELDS = (NameOID.COMMON_NAME, NameOID.ORGANIZATIONAL_UNIT_NAME)


def require_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*", name) or len(name.encode()) > 64:
        raise DataError(f"{name!r} is not a valid name. Use up to 64 letters, digits, dots, dashes and underscores.")
    return name
