"""A real etcd, kube-apiserver and kube-controller-manager, on a 127.x address of their own."""

import json
import os
import random
import secrets
import ssl
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx

from support.processes import wait_until

CHART = Path(__file__).parents[2] / "helm"
_CONTROLLERS = "deployment,replicaset,job,garbagecollector,serviceaccount"
_GROUPS = {
    "deployments": "apis/apps/v1",
    "leases": "apis/coordination.k8s.io/v1",
    "jobs": "apis/batch/v1",
    "ingresses": "apis/networking.k8s.io/v1",
    "poddisruptionbudgets": "apis/policy/v1",
    "httproutes": "apis/gateway.networking.k8s.io/v1",
    "grpcroutes": "apis/gateway.networking.k8s.io/v1",
    "backendtlspolicies": "apis/gateway.networking.k8s.io/v1",
}


def bare_environment(home):
    """Without the user's kubeconfig, proxies, Helm settings and cloud credentials."""
    return {"PATH": os.environ["PATH"], "HOME": str(home), "KUBECONFIG": os.devnull}


def write_kubeconfig(path, server, authority, token):
    content = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [
            {"name": "test", "cluster": {"server": server, "certificate-authority": str(authority)}}
        ],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    path.write_text(json.dumps(content))
    path.chmod(0o600)
    return path


class ControlPlane:
    """RBAC is on. `network` is the first three bytes of addresses that no other test uses."""

    def __init__(self, program, folder):
        self.network = f"127.{random.SystemRandom().randint(1, 254)}.{random.SystemRandom().randint(0, 255)}"
        self.host, self.port = f"{self.network}.1", 6443
        self.authority = folder / "server.crt"
        self.processes = {}
        self._program, self._folder, self._token = program, folder, secrets.token_hex(16)
        self._server = f"https://{self.host}:{self.port}"
        self._etcd = f"http://{self.host}:2379"

    def __enter__(self):
        try:
            self._start_all()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for name in list(self.processes):
            self.stop(name)

    def _start_all(self):
        folder, peer = self._folder, f"http://{self.host}:2380"
        subprocess.run(
            [
                *(self._program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2"),
                *("-subj", "/CN=test", "-addext", f"subjectAltName=IP:{self.host}"),
                *("-keyout", folder / "server.key", "-out", self.authority),
            ],
            check=True,
            capture_output=True,
            timeout=60,
        )
        (folder / "tokens.csv").write_text(f"{self._token},admin,admin,system:masters\n")
        self.kubeconfig = self.kubeconfig_for(self._token, folder / "admin.kubeconfig")
        self.http = httpx.Client(
            base_url=self._server,
            headers={"Authorization": f"Bearer {self._token}"},
            verify=ssl.create_default_context(cafile=self.authority),
            timeout=30,
            trust_env=False,
        )
        self._start(
            "etcd",
            f"--data-dir={folder}/etcd",
            f"--listen-client-urls={self._etcd}",
            f"--advertise-client-urls={self._etcd}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
            "--unsafe-no-fsync",
        )
        self.start_api_server()
        self._start(
            "kube-controller-manager",
            f"--kubeconfig={self.kubeconfig}",
            f"--controllers={_CONTROLLERS}",
            "--secure-port=0",
            "--leader-elect=false",
        )

    def start_api_server(self):
        key = self._folder / "server.key"
        server = self._start(
            "kube-apiserver",
            f"--etcd-servers={self._etcd}",
            f"--bind-address={self.host}",
            f"--advertise-address={self.host}",
            f"--secure-port={self.port}",
            f"--tls-cert-file={self.authority}",
            f"--tls-private-key-file={key}",
            f"--token-auth-file={self._folder}/tokens.csv",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            f"--service-account-issuer={self._server}",
            "--service-cluster-ip-range=10.0.0.0/16",
            "--authorization-mode=RBAC",
            "--endpoint-reconciler-type=none",
        )

        def is_ready():
            assert server.poll() is None, (self._folder / "kube-apiserver.log").read_text()[-3000:]
            with suppress(httpx.TransportError):
                return self.http.get("/readyz").is_success

        wait_until(is_ready, 120)

    def _start(self, name, *flags):
        with (self._folder / f"{name}.log").open("a") as log:
            self.processes[name] = subprocess.Popen(
                [self._program(name), *flags], stdout=log, stderr=log, env=bare_environment(self._folder)
            )
        return self.processes[name]

    def stop(self, name):
        process = self.processes.pop(name)
        process.kill()
        process.wait(30)

    def kubeconfig_for(self, token, path):
        return write_kubeconfig(path, self._server, self.authority, token)

    def token_of(self, namespace, account):
        return self.call("POST", namespace, f"serviceaccounts/{account}/token", {"spec": {}})["status"][
            "token"
        ]

    def call(self, method, namespace, path, body=None, **query):
        group = _GROUPS.get(path.partition("/")[0], "api/v1")
        scope = f"namespaces/{namespace}/" if namespace else ""
        headers = {"Content-Type": "application/merge-patch+json"} if method == "PATCH" else {}
        url = f"/{group}/{scope}{path}"
        response = self.http.request(method, url, json=body, params=query, headers=headers)
        if response.is_error:
            raise httpx.HTTPStatusError(response.text, request=response.request, response=response)
        return response.json()

    def new_namespace(self):
        """It admits only pods that meet the `restricted` level."""
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        made = self.call("POST", "", "namespaces", {"metadata": {"generateName": "test-", "labels": labels}})
        name = made["metadata"]["name"]
        wait_until(lambda: self.call("GET", name, "serviceaccounts")["items"])
        return name

    def helm(self, namespace, *arguments):
        done = subprocess.run(
            [self._program("helm"), f"--namespace={namespace}", *map(str, arguments)],
            env=bare_environment(self._folder) | {"KUBECONFIG": str(self.kubeconfig)},
            capture_output=True,
            text=True,
            timeout=280,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout
