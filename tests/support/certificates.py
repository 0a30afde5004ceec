import shutil
import subprocess
import tempfile
from pathlib import Path

SECRET_FILES = ("ca.crt", "tls.key", "tls.crt")
_CURVE = "ec -pkeyopt ec_paramgen_curve:P-256"


def self_signed(openssl, folder, address):
    """Returns the files of a certificate for an IP address, and of its key."""
    chain, key = folder / "tls.crt", folder / "tls.key"
    request = f"req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=test -addext subjectAltName=IP:{address}"
    subprocess.run([openssl, *request.split(), "-out", chain, "-keyout", key], check=True, timeout=60)
    return chain, key


class Authority:
    """Fills folders as the kubelet mounts a Secret from cert-manager."""

    def __init__(self, openssl, folder):
        self._openssl, self._chain, self._key = openssl, folder / "ca.crt", folder / "ca.key"
        self._make(self._chain, self._key, f"-newkey {_CURVE} -subj /CN={folder.name}")

    def _make(self, chain, key, request, *more):
        common = "req -x509 -nodes -days 1"
        command = [self._openssl, *common.split(), *request.split(), *more, "-out", chain, "-keyout", key]
        subprocess.run(command, check=True, timeout=60, capture_output=True)

    def issue(self, folder, name="DNS:foredraft-pod", usages="serverAuth,clientAuth", key=_CURVE):
        """Replaces all three files at once, by a symlink. Returns the folder."""
        folder.mkdir(exist_ok=True)
        version = Path(tempfile.mkdtemp(prefix="..", dir=folder))
        extensions = (f"subjectAltName={name}", f"extendedKeyUsage={usages}", "basicConstraints=CA:FALSE")
        request = " -addext ".join((f"-newkey {key} -subj /CN=pod", *extensions))
        self._make(version / "tls.crt", version / "tls.key", request, "-CA", self._chain, "-CAkey", self._key)
        shutil.copy(self._chain, version)
        (folder / "..next").symlink_to(version.name)
        (folder / "..next").replace(folder / "..data")
        for file in SECRET_FILES:
            if not (folder / file).exists():
                (folder / file).symlink_to(f"..data/{file}")
        return folder
