import subprocess


def self_signed(openssl, folder, address):
    """Returns the files of a certificate for an IP address, and of its key."""
    chain, key = folder / "tls.crt", folder / "tls.key"
    request = f"req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=test -addext subjectAltName=IP:{address}"
    subprocess.run([openssl, *request.split(), "-out", chain, "-keyout", key], check=True, timeout=60)
    return chain, key
