"""Makes certificates: a federation's authority and its parties, or the credentials of one machine."""

import datetime
import ipaddress
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedexec.language._errors import DataError
from fedexec.rpc._identity import ANY_PARTY, Identity, Role, require_name

AUTHORITY = "authority"
_AUTHORITY_DAYS = 30 * 365
_CLOCK_SKEW = datetime.timedelta(days=1)

Signer = tuple[x509.Certificate, ec.EllipticCurvePrivateKey]


def issue(directory: Path, name: str, role: Role, days: float) -> Path:
    """Adds or renews the party `name` in `directory`, and returns its folder. The first call makes the authority."""
    if require_name(name).lower() == AUTHORITY:
        raise DataError(f"The name {name!r} is that of the authority's folder. Choose another.")
    directory.mkdir(0o700, parents=True, exist_ok=True)
    if not (directory / AUTHORITY).exists():
        if other := next(directory.glob("*/ca.pem"), None):
            raise DataError(
                f"{other.parent} is from an authority that is no longer in {directory}.\n"
                f"Put the `{AUTHORITY}` folder back, or start a new federation in an empty directory."
            )
        _create(directory / AUTHORITY, _files(*_authority(), "ca.pem"))
    authority = x509.load_pem_x509_certificate((directory / AUTHORITY / "ca.pem").read_bytes())
    key = serialization.load_pem_private_key((directory / AUTHORITY / "key.pem").read_bytes(), None)
    assert isinstance(key, ec.EllipticCurvePrivateKey)
    folder, identity = directory / name, Identity(name, role)
    existing = folder / "cert.pem"
    if existing.exists() and (old := Identity.of(x509.load_pem_x509_certificate(existing.read_bytes()))) != identity:
        raise DataError(f"{folder} belongs to {old}, so it cannot be renewed for {identity}. Choose another name.")
    folder.mkdir(0o700, exist_ok=True)
    _write(folder, _party(identity, (authority, key), days))
    return folder


def machine_folder() -> Path:
    """This user's credentials for loopback, which are made on first use."""
    folder = platformdirs.user_config_path("fedexec", appauthor=False) / "local"
    if not folder.exists():
        folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        # The authority's key is never stored, so nothing else can be signed with it.
        _create(folder, _party(Identity("local", Role.LOCAL), _authority(), _AUTHORITY_DAYS))
    return folder


def _create(folder: Path, files: dict[str, bytes]) -> None:
    """Of several processes that make `folder` at once, one wins whole."""
    draft = Path(tempfile.mkdtemp(dir=folder.parent, prefix=".draft-"))
    try:
        _write(draft, files)
        draft.rename(folder)
    except OSError:
        shutil.rmtree(draft)
        if not folder.exists():
            raise


def _write(folder: Path, files: dict[str, bytes]) -> None:
    for name, content in files.items():
        with suppress(FileNotFoundError):
            (folder / name).unlink()
        with open(folder / name, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(content)


def _authority() -> Signer:
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"fedexec authority {os.urandom(6).hex()}")])
    usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)  # signs certificates and CRLs
    builder = _builder(name, name, key, _AUTHORITY_DAYS).add_extension(x509.BasicConstraints(True, 0), True)
    return builder.add_extension(usage, True).sign(key, hashes.SHA256()), key


def _party(identity: Identity, signer: Signer, days: float) -> dict[str, bytes]:
    authority, authority_key = signer
    key = ec.generate_private_key(ec.SECP256R1())
    names: list[x509.GeneralName] = [x509.DNSName(identity.server_name), x509.DNSName(ANY_PARTY)]
    if identity.role is Role.LOCAL:
        names += [x509.DNSName("localhost"), *[x509.IPAddress(ipaddress.ip_address(ip)) for ip in ("127.0.0.1", "::1")]]
    certificate = (
        _builder(identity.subject, authority.subject, key, days)
        .add_extension(x509.BasicConstraints(False, None), True)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]), False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key()), False)
        .add_extension(x509.SubjectAlternativeName(names), False)
        .sign(authority_key, hashes.SHA256())
    )
    return _files(certificate, key, "cert.pem") | {"ca.pem": authority.public_bytes(serialization.Encoding.PEM)}


def _builder(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey, days: float
) -> x509.CertificateBuilder:
    now, public = datetime.datetime.now(datetime.UTC), key.public_key()
    validity = now - _CLOCK_SKEW, now + datetime.timedelta(days)
    builder = x509.CertificateBuilder(issuer, subject, public, x509.random_serial_number())
    builder = builder.not_valid_before(validity[0]).not_valid_after(validity[1])
    return builder.add_extension(x509.SubjectKeyIdentifier.from_public_key(public), False)


def _files(certificate: x509.Certificate, key: ec.EllipticCurvePrivateKey, name: str) -> dict[str, bytes]:
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return {name: certificate.public_bytes(pem), "key.pem": secret}
