"""Certificate authorities for tests, and what they sign."""

import ipaddress
import ssl
import uuid
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

PEM = serialization.Encoding.PEM
DAY = timedelta(days=1)


def private_pem(key):
    return key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def alternative_names(certificate):
    extension = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName)
    return [name.value for name in extension.value]


class Authority:
    """Its certificate is `pem`, which is also in `file`. It keeps its files in `directory`."""

    def __init__(self, directory, name="Test CA", existing=None):
        self.directory = directory
        self.certificate, self.key = existing or _root(name)
        self.pem = self.certificate.public_bytes(PEM)
        self.file = self._write(self.pem)

    @classmethod
    def of_server(cls, server, directory):
        """The one that signs a server's own certificates, and whose client certificates it trusts."""
        certificate = x509.load_pem_x509_certificate((server.data_dir / "ca.pem").read_bytes())
        key = serialization.load_pem_private_key((server.data_dir / "ca.key").read_bytes(), None)
        return cls(directory, existing=(certificate, key))

    def issue(self, *names, expired=False, life=DAY):
        """A certificate for servers and clients alike. Each name is a host, an IP address or a URI."""
        key = ec.generate_private_key(ec.SECP256R1())
        uses = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
        certificate = (
            _unsigned(_named("Test leaf"), self.certificate.subject, key, -DAY if expired else life)
            .add_extension(x509.SubjectAlternativeName([_alternative(name) for name in names]), False)
            .add_extension(x509.ExtendedKeyUsage(uses), False)
            .sign(self.key, hashes.SHA256())
        )
        return Leaf(certificate.public_bytes(PEM), private_pem(key), self._write)

    def _write(self, pem):
        file = self.directory / f"{uuid.uuid4().hex}.pem"
        file.write_bytes(pem)
        return file


class Leaf:
    """`pem` is in `cert_file`, `key_pem` is in `key_file`, and `file` holds both."""

    def __init__(self, pem, key_pem, write):
        self.pem, self.key_pem = pem, key_pem
        self.cert_file, self.key_file, self.file = write(pem), write(key_pem), write(key_pem + pem)

    def server_context(self):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.file)
        return context


def _root(name):
    key = ec.generate_private_key(ec.SECP256R1())
    certificate = (
        _unsigned(_named(name), _named(name), key, DAY)
        .add_extension(x509.BasicConstraints(ca=True, path_length=None), True)
        .sign(key, hashes.SHA256())
    )
    return certificate, key


def _unsigned(subject, issuer, key, life):
    now = datetime.now(UTC)
    return x509.CertificateBuilder(
        issuer, subject, key.public_key(), x509.random_serial_number(), now - 2 * DAY, now + life
    )


def _named(name):
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _alternative(name):
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        return x509.UniformResourceIdentifier(name) if "://" in name else x509.DNSName(name)
