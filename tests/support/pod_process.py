"""One Pod's container, run as a process.

There is no image, mount or network namespace. So a mount's path becomes a folder's, a Service's name its
proxy's address, 0.0.0.0 the pod's own address, and the service account's token a KUBECONFIG.
"""

import base64
import os
import re
import socket
import subprocess
import threading
import time
from contextlib import suppress

import grpc
import httpx

from support.health import is_serving

_TICK_SECONDS = 0.1
_RESTART_SECONDS = 1


class _Probe:
    def __init__(self, spec, host):
        self._spec, self._host, self._due, self._failures = spec, host, 0, 0
        self.has_passed = spec is None

    @property
    def has_failed(self):
        return bool(self._spec) and self._failures >= self._spec["failureThreshold"]

    def run_if_due(self):
        if self._spec and time.monotonic() >= self._due:
            self._due = time.monotonic() + self._spec["periodSeconds"]
            passed = self._passes(self._spec["timeoutSeconds"])
            self.has_passed |= passed
            self._failures = 0 if passed else self._failures + 1

    def _passes(self, seconds):
        with suppress(grpc.RpcError, OSError, httpx.HTTPError):
            if get := self._spec.get("httpGet"):
                url = f"{get['scheme'].lower()}://{self._host}:{get['port']}{get['path']}"
                # The kubelet checks no certificate either.
                return httpx.get(url, verify=False, trust_env=False, timeout=seconds).is_success
            if check := self._spec.get("grpc"):
                return is_serving(f"{self._host}:{check['port']}", check.get("service", ""), seconds)
            socket.create_connection((self._host, self._spec["tcpSocket"]["port"]), seconds).close()
            return True
        return False


class PodProcess:
    def __init__(self, kubelet, pod, host, folder):
        self.name, self.namespace = pod["metadata"]["name"], pod["metadata"]["namespace"]
        self.labels, self.host = pod["metadata"].get("labels", {}), host
        self.ready = self.deleted = self.ended = False
        self.popen, self.exit_codes, self.failure = None, [], None
        self._kubelet, self._plane, self._folder = kubelet, kubelet.plane, folder
        self._spec, self._reported = pod["spec"], None
        (self._container,) = self._spec["containers"]
        self._aborted = threading.Event()
        self._thread = threading.Thread(target=self._live, daemon=True)
        folder.mkdir()
        (folder / "log").touch()
        self._thread.start()

    @property
    def output(self):
        return (self._folder / "log").read_text(errors="replace")

    def port(self, name):
        return next(one["containerPort"] for one in self._container["ports"] if one["name"] == name)

    def abort(self):
        self._aborted.set()
        self._thread.join(60)

    def _live(self):
        try:
            while not self.deleted and not self._aborted.is_set():
                if not self.ended:
                    self._run_container()
                self._aborted.wait(_TICK_SECONDS if self.ended else _RESTART_SECONDS)
            self._report("Succeeded" if self.exit_codes[-1:] == [0] else "Failed")
            with suppress(httpx.HTTPError):
                self._call("DELETE", f"pods/{self.name}", gracePeriodSeconds=0)
        except Exception as error:
            self.failure = error
        finally:
            self.ended = True

    def _run_container(self):
        try:
            command, environment = self._command_and_environment()
        except (KeyError, httpx.HTTPError):
            # A Secret or ConfigMap lacks a key so far.
            return
        with (self._folder / "log").open("a") as log:
            self.popen = subprocess.Popen(command, env=environment, cwd=self._folder, stdout=log, stderr=log)
        try:
            self._probe_while_it_runs()
            self._terminate()
        finally:
            self.ready = False
            self.popen.kill()
            self.exit_codes.append(code := self.popen.wait(30))
        policy = self._spec["restartPolicy"]
        self.ended = policy == "Never" or (policy == "OnFailure" and code == 0)
        self._report(("Failed" if code else "Succeeded") if self.ended else "Running")

    def _runs(self):
        return not self._aborted.wait(_TICK_SECONDS) and self.popen.poll() is None

    def _probe_while_it_runs(self):
        startup, readiness, liveness = (
            _Probe(self._container.get(f"{kind}Probe"), self.host)
            for kind in ("startup", "readiness", "liveness")
        )
        while self._runs() and not (self.deleted or startup.has_failed or liveness.has_failed):
            for probe in (readiness, liveness) if startup.has_passed else (startup,):
                probe.run_if_due()
            self.ready = startup.has_passed and readiness.has_passed and not readiness.has_failed
            self._report("Running")

    def _terminate(self):
        def wait(until):
            while time.monotonic() < until and self._runs():
                pass

        now = time.monotonic()
        wait(now + self._container.get("lifecycle", {}).get("preStop", {}).get("sleep", {}).get("seconds", 0))
        self.popen.terminate()
        wait(now + self._spec["terminationGracePeriodSeconds"])

    def _report(self, phase):
        conditions = [{"type": "Ready", "status": str(self.ready)}]
        status = {"phase": phase, "podIP": self.host, "podIPs": [{"ip": self.host}], "conditions": conditions}
        if status != self._reported:
            with suppress(httpx.HTTPError):
                self._call("PATCH", f"pods/{self.name}/status", {"status": status})
                self._reported = status

    def _call(self, method, path, body=None, **query):
        return self._plane.call(method, self.namespace, path, body, **query)

    def _command_and_environment(self):
        environment, mounts = {"PATH": os.environ["PATH"]}, self._mounts()

        def localize(text):
            text = re.sub(r"\$\((\w+)\)", lambda found: environment.get(found[1], found[0]), text)
            text = re.sub(r"[-\w]+\.[-\w]+\.svc", lambda found: self._kubelet.service_hosts[found[0]], text)
            text = re.sub(
                r"(^|(?<==))/secrets/[-\w]+|^/\w+", lambda found: mounts.get(found[0], found[0]), text
            )
            return text.replace("0.0.0.0", self.host)

        for variable in self._container.get("env", ()):
            source = variable.get("valueFrom")
            environment[variable["name"]] = (
                self._read(source) if source else localize(variable.get("value", ""))
            )
        if self._spec.get("automountServiceAccountToken", True):
            token = self._plane.token_of(self.namespace, self._spec["serviceAccountName"])
            environment["KUBECONFIG"] = str(self._plane.kubeconfig_for(token, self._folder / "kubeconfig"))
        program, *arguments = self._container["args"]
        return [*self._kubelet.programs[program], *map(localize, arguments)], environment

    def _mounts(self):
        folders = {}
        for volume in self._spec.get("volumes", ()):
            if claim := volume.get("persistentVolumeClaim"):
                folders[volume["name"]] = self._kubelet.claims[claim["claimName"]]
            else:
                folders[volume["name"]] = self._folder / volume["name"]
                folders[volume["name"]].mkdir(exist_ok=True)
            if secret := volume.get("secret"):
                data = self._call("GET", f"secrets/{secret['secretName']}")["data"]
                for item in secret.get("items") or [{"key": key, "path": key} for key in data]:
                    (folders[volume["name"]] / item["path"]).write_bytes(base64.b64decode(data[item["key"]]))
        return {
            one["mountPath"]: str(folders[one["name"]]) for one in self._container.get("volumeMounts", ())
        }

    def _read(self, source):
        if secret := source.get("secretKeyRef"):
            return base64.b64decode(
                self._call("GET", f"secrets/{secret['name']}")["data"][secret["key"]]
            ).decode()
        if entry := source.get("configMapKeyRef"):
            return self._call("GET", f"configmaps/{entry['name']}")["data"][entry["key"]]
        assert source["fieldRef"]["fieldPath"] == "status.podIP"
        return self.host
