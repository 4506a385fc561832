"""Certificates made at run time, and the environment that turns TLS on with them."""

import subprocess

from tensorferry.net.tls import CA, CERT, CLIENT_CA, KEY


def make(folder, name, issuer=None, days=2, usage=None):
    """Returns the paths of a certificate and its key. Without an issuer it signs itself."""
    cert, key = str(folder / f"{name}.pem"), str(folder / f"{name}.key")
    request = ["req", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    request += ["-subj", f"/CN={name}", "-keyout", key]
    if issuer:
        signing = ["-CA", issuer[0], "-CAkey", issuer[1], "-set_serial", "2", "-days", str(days)]
        if usage:
            (extensions := folder / f"{name}.ext").write_text(f"extendedKeyUsage={usage}\n")
            signing += ["-extfile", str(extensions)]
        _openssl("x509", "-req", *signing, "-out", cert, given=_openssl(*request))
    else:
        _openssl(*request, "-x509", "-days", str(days), "-out", cert)
    return cert, key


def _openssl(*arguments, given=b""):
    command = ["openssl", *arguments]
    return subprocess.run(command, input=given, capture_output=True, check=True, timeout=30).stdout


def use(monkeypatch, cert=None, key=None, ca=None, client_ca=None):
    """For whatever is made from now on, in this process or a child. With none, TLS is off."""
    for name, path in ((CERT, cert), (KEY, key), (CA, ca), (CLIENT_CA, client_ca)):
        monkeypatch.setenv(name, str(path or ""))
