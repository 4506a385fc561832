"""Runs the manifests' own commands, each with a pod's network, mounts, variables and capabilities.

This machine's programs stand in for the images, and /etc/hosts for the Services.
"""

import contextlib
import os
import pathlib
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time

import pytest

from tests.cluster.rig import SERVER
from tests.deploy import manifests
from tests.environment import python_path
from tests.hosts import switched
from tests.support import can_run, eventually

needs_pods = pytest.mark.skipif(
    not (SERVER and can_run("unshare", "-nm", "ip", "link", "add", "type", "veth")),
    reason="needs root and iproute2 for namespaces, and valkey-server or redis-server",
)
# Each has a pod's mounts made in it, so that none is made on this machine.
_COVERED = "/run", "/var/lib"
# Bash is here for its speed: a probe in Python would take longer than the rest of a test.
_REQUEST = """exec 3<>/dev/tcp/$0/$1
printf '%s %s HTTP/1.0\\r\\nContent-Type: application/json\\r\\nContent-Length: %s\\r\\n\\r\\n%s' \
    "$2" "$3" "${#4}" "$4" >&3
cat <&3"""


class Pod:
    """`machine` is the folder that stands for its Kubernetes node's files."""

    def __init__(self, cluster, name, machine, overrides):
        self.cluster, self.name, self.spec = cluster, name, cluster.specs[name]
        self.machine, self._overrides = cluster.folder / machine, overrides
        self.host = cluster.free_hosts.pop(0)
        self.address = self.host.address
        [self.container] = self.spec["containers"]
        self._hosts_file = cluster.folder / f"{self.address}.hosts"
        self._hosts_file.touch()
        self.process = None

    def start(self, *more_arguments):
        self.process = self.launch(self.container, more=more_arguments)
        return self

    def launch(self, container, command=None, more=(), **options):
        """With `command`, it is like `kubectl exec`."""
        variables = self._variables(container)
        command = command or [*container["command"], *container.get("args", ()), *more]
        command = [_expanded(word, variables) for word in command]
        if container.get("securityContext", {}).get("capabilities", {}).get("drop") == ["ALL"]:
            command = ["setpriv", "--bounding-set=-all", "--inh-caps=-all", *command]
        script = f'{" && ".join(map(shlex.join, self._mounts(container)))} && exec "$@"'
        process = subprocess.Popen(
            [*self.host.enter, "unshare", "-m", "sh", "-c", script, "sh", *command],
            env=self.cluster.image_variables | variables,
            cwd=self.cluster.folder,
            **options,
        )
        self.cluster.stack.enter_context(process)
        self.cluster.stack.callback(process.kill)
        return process

    def run_python(self, code):
        options = {"stdout": subprocess.PIPE, "text": True}
        process = self.launch(self.container, ["python3", "-c", code], **options)
        output, _ = process.communicate(timeout=60)
        assert process.returncode == 0
        return output

    def terminate(self):
        self.process.terminate()
        return self.process.wait(60)

    def request(self, port_name, path, body=""):
        """The status and the text of the reply, or 0 if there is none."""
        [port] = (p["containerPort"] for p in self.container["ports"] if p["name"] == port_name)
        words = self.address, str(port), "POST" if body else "GET", path, body
        command = [*self.cluster.switch.enter, "bash", "-c", _REQUEST, *words]
        reply = subprocess.run(command, capture_output=True, text=True, timeout=300).stdout
        head, _, text = reply.partition("\n\n")
        return int(head.split()[1]) if head else 0, text

    def passes(self, probe):
        assert self.process.poll() is None
        if get := self.container[probe].get("httpGet"):
            return 200 <= self.request(get["port"], get["path"])[0] < 400
        name = self.container[probe]["tcpSocket"]["port"]
        [port] = (p["containerPort"] for p in self.container["ports"] if p["name"] == name)
        connect = ["bash", "-c", f"exec 3<>/dev/tcp/{self.address}/{port}"]
        return can_run(*self.cluster.switch.enter, *connect)

    def await_probe(self, probe, passing=True, seconds=60):
        def agrees():
            time.sleep(0.1)
            return self.passes(probe) == passing

        eventually(agrees, seconds)

    def write_hosts_file(self):
        lines = ["127.0.0.1 localhost", f"{self.address} {os.uname().nodename}"]
        for (kind, name), service in self.cluster.objects.items():
            is_local = kind == "Service" and service["spec"].get("internalTrafficPolicy") == "Local"
            for pod in reversed(self.cluster.pods) if kind == "Service" else ():
                if pod.name == name and (pod.machine == self.machine or not is_local):
                    lines.append(f"{pod.address} {name}")
                    break
        self._hosts_file.write_text("\n".join(lines) + "\n")

    def _variables(self, container):
        variables = {}
        for entry in container.get("env", ()):
            match entry.get("valueFrom"):
                case None:
                    value = _expanded(self._overrides.get(entry["name"], entry["value"]), variables)
                case {"fieldRef": {"fieldPath": "status.podIP"}}:
                    value = self.address
                case {"secretKeyRef": {"name": name, "key": key}}:
                    value = (self.cluster.secret(name) / key).read_text()
                case {"configMapKeyRef": {"name": name, "key": key}}:
                    value = self.cluster.objects["ConfigMap", name]["data"][key]
                case other:
                    raise AssertionError(f"No pod here can have {other}.")
            variables[entry["name"]] = value
        return variables

    def _mounts(self, container):
        yield "mount", "--bind", str(self._hosts_file), "/etc/hosts"
        for folder in _COVERED:
            yield "mount", "-t", "tmpfs", "tmpfs", folder
        volumes = {volume["name"]: volume for volume in self.spec.get("volumes", ())}
        for mount in container.get("volumeMounts", ()):
            volume, target = volumes[mount["name"]], mount["mountPath"]
            assert target.startswith((*_COVERED, "/dev/shm"))
            yield "mkdir", "-p", target
            if "emptyDir" in volume:
                yield "mount", "-t", "tmpfs", "tmpfs", target
                continue
            if "secret" in volume:
                source = self.cluster.secret(volume["secret"]["secretName"])
            else:
                source = self.machine / volume["hostPath"]["path"].lstrip("/")
                source.mkdir(parents=True, exist_ok=True)
            access = "ro" if mount.get("readOnly") else "rw"
            yield "mount", "--bind", "-o", access, str(source), target


class Cluster:
    """Room for `count` pods, and the Secrets that docs/kubernetes.md says to make."""

    def __init__(self, stack, count, *patches):
        self.stack, self.objects = stack, manifests.load(*patches)
        self.specs, self.pods = manifests.pod_specs(self.objects), []
        self.folder = pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.switch, self.free_hosts = stack.enter_context(switched(count))
        (self.folder / "valkey-server").symlink_to(SERVER)
        path = os.pathsep.join(
            [os.path.dirname(sys.executable), os.environ["PATH"], str(self.folder)]
        )
        inherited = {n: v for n, v in os.environ.items() if not n.startswith("TENSORFERRY_")}
        own = {"PATH": path, "PYTHONPATH": python_path(), "OPENBLAS_NUM_THREADS": "1"}
        self.image_variables = inherited | own
        (self.secret("tokens") / "token").write_text("the pods' token\n")
        (self.secret("directory") / "password").write_text("0123abcd")

    def secret(self, name):
        (folder := self.folder / "secrets" / name).mkdir(parents=True, exist_ok=True)
        return folder

    def add_tls(self, cert, key, ca):
        for source, name in ((cert, "tls.crt"), (key, "tls.key"), (ca, "ca.crt")):
            shutil.copy(source, self.secret("tls") / name)

    def pod(self, name, machine="machine", **overrides):
        """`overrides` replace the values of variables."""
        self.pods.append(Pod(self, name, machine, overrides))
        for pod in self.pods:
            pod.write_hosts_file()
        return self.pods[-1]

    def start_directory(self):
        directory = self.pod("directory").start()
        directory.await_probe("readinessProbe")
        return directory

    def start_node(self, machine):
        return self.pod("node", machine, CAPACITY="32Mi").start()


def _expanded(text, variables):
    """Kubernetes would leave an unknown name as it is, which no manifest here means."""
    return re.sub(r"\$\((\w+)\)", lambda found: variables[found[1]], text)


@contextlib.contextmanager
def cluster_of(count, *patches):
    with contextlib.ExitStack() as stack:
        yield Cluster(stack, count, *patches)
