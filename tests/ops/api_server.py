"""A real Kubernetes API server and its etcd, on loopback. It has no controllers, so nothing ever runs."""

import contextlib
import datetime
import ipaddress
import json
import os
import secrets
import subprocess

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.ops.support import free_ports, program, run
from tests.support.jobs import wait_for


class ApiServer:
    def __init__(self, folder, port):
        self.folder, self.port, self.token = folder, port, secrets.token_hex()
        self.certificate = folder / "ca.crt"

    def kubectl(self, *arguments, objects=()):
        server = ["--server", f"https://127.0.0.1:{self.port}", "--certificate-authority", self.certificate]
        text = "\n".join(map(json.dumps, objects))
        environ = {"HOME": str(self.folder), "PATH": os.defpath}
        return run(program("kubectl"), *server, "--token", self.token, *arguments, input=text, env=environ)

    def must(self, *arguments, objects=()):
        result = self.kubectl(*arguments, objects=objects)
        assert result.returncode == 0, result.stderr
        return result.stdout


def write_key(path):
    key = ec.generate_private_key(ec.SECP256R1())
    formats = (serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption())
    path.write_bytes(key.private_bytes(*formats))
    return key


def write_certificates(folder):
    """With no key identifiers, like an older cluster's. Kubernetes' own clients take them."""
    extensions = {
        "ca": x509.BasicConstraints(ca=True, path_length=None),
        "server": x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]),
    }
    keys = {name: write_key(folder / f"{name}.key") for name in extensions}
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    for name, extension in extensions.items():
        names = (x509.Name.from_rfc4514_string(f"CN={common}") for common in ("ca", name))
        builder = x509.CertificateBuilder(
            *names, keys[name].public_key(), x509.random_serial_number(), now - day, now + day
        )
        signed = builder.add_extension(extension, critical=name == "ca").sign(keys["ca"], hashes.SHA256())
        (folder / f"{name}.crt").write_bytes(signed.public_bytes(serialization.Encoding.PEM))


@contextlib.contextmanager
def api_server(folder):
    port, clients, peers = free_ports(3)
    server = ApiServer(folder, port)
    (folder / "tokens.csv").write_text(f"{server.token},admin,1,system:masters\n")
    write_key(folder / "accounts.key")
    write_certificates(folder)
    programs = {
        "etcd": {
            "data-dir": folder / "etcd",
            "listen-client-urls": f"http://127.0.0.1:{clients}",
            "advertise-client-urls": f"http://127.0.0.1:{clients}",
            "listen-peer-urls": f"http://127.0.0.1:{peers}",
            "initial-advertise-peer-urls": f"http://127.0.0.1:{peers}",
            "initial-cluster": f"default=http://127.0.0.1:{peers}",
        },
        "kube-apiserver": {
            "etcd-servers": f"http://127.0.0.1:{clients}",
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",  # the others refuse a loopback address
            "secure-port": port,
            "tls-cert-file": folder / "server.crt",
            "tls-private-key-file": folder / "server.key",
            "token-auth-file": folder / "tokens.csv",
            "authorization-mode": "RBAC",
            "service-account-issuer": f"https://127.0.0.1:{port}",
            "service-account-key-file": folder / "accounts.key",
            "service-account-signing-key-file": folder / "accounts.key",
            "service-cluster-ip-range": "10.0.0.0/24",  # only ever written into objects
        },
    }
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(open(folder / "log", "wb"))
        processes = []
        for name, options in programs.items():
            command = [program(name), *(f"--{option}={value}" for option, value in options.items())]
            processes.append(subprocess.Popen(command, env={"PATH": os.defpath}, stdout=log, stderr=log))
            stack.callback(processes[-1].wait)
            stack.callback(processes[-1].kill)

        def ready():
            assert all(process.poll() is None for process in processes), (folder / "log").read_text()[-3000:]
            return server.kubectl("get", "--raw", "/readyz").returncode == 0

        wait_for(ready)
        server.must("create", "serviceaccount", "default")  # a controller's job
        yield server
