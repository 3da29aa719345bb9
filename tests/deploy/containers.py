"""Runs a container's command as a plain process.

Only its paths, its model, its host names and its ports are changed, wherever they appear.
"""

import base64
import itertools
import re
import subprocess
from pathlib import Path

from tests.deploy.files import ENTRYPOINT, IMAGE_ENV
from tests.processes import WARMLANE, Service, free_address, health, tool


class Container(Service):
    def __init__(self, folder, model_path, ports):
        """`ports` has the stand-in of each port that it or its peers listen on."""
        folder.mkdir(parents=True)
        self.folder = folder
        self._model_path, self._ports = model_path, ports
        self._versions = itertools.count()

    def localize(self, text):
        # A pod's containers share /tmp, and a socket's path must be short.
        text = text.replace("unix:/tmp/", "unix:../")
        text = re.sub(r"(?<![\w/])/(etc|var|tmp)/", lambda m: f"{self.folder}{m[0]}", text)
        text = re.sub(r"HuggingFaceTB/[\w.@-]+", str(self._model_path), text)
        text = re.sub(r"\b[a-z]+(?=:\d{4})", "localhost", text).replace("0.0.0.0", "127.0.0.1")
        return re.sub(r"(?<![\w/-])\d+\b", lambda m: str(self._ports.get(int(m[0]), m[0])), text)

    def at(self, port):
        return f"127.0.0.1:{self._ports[port]}"

    def mount(self, path, files):
        """Like a kubelet, it replaces all files at once, by swapping a symlink."""
        folder = self.folder / path.lstrip("/")
        version = folder / f"..{next(self._versions)}"
        version.mkdir(parents=True)
        for name, text in files.items():
            (version / name).write_text(text if "-----BEGIN" in text else self.localize(text))
            if not (folder / name).is_symlink():
                (folder / name).symlink_to(f"..data/{name}")
        (folder / "..next").symlink_to(version.name)
        (folder / "..next").replace(folder / "..data")

    def start(self, command, arguments, env):
        program, *rest = [*(command or ENTRYPOINT), *arguments]
        program = Path(WARMLANE) if program == "warmlane" else tool(program)
        self.env = {name: self.localize(value) for name, value in (IMAGE_ENV | env).items()}
        with (self.folder / "stdout").open("w") as out, (self.folder / "stderr").open("w") as err:
            self.process = subprocess.Popen(
                [program, *map(self.localize, rest)],
                stdout=out,
                stderr=err,
                cwd=self.folder,
                env=self.env,
            )
        return self


class Pod(Container):
    def __init__(self, folder, model_path, ports, objects, template, index=0):
        """One container of a pod. `objects` has the ConfigMaps and Secrets, by kind and name."""
        self.spec = template["spec"]["containers"][index]
        own = stand_ins(p["containerPort"] for p in self.spec["ports"])
        super().__init__(folder, model_path, own | ports)
        self._objects = objects
        volumes = {volume["name"]: volume for volume in template["spec"]["volumes"]}
        for mount in self.spec["volumeMounts"]:
            volume = volumes.get(mount["name"], {})  # Or else it is a StatefulSet's claim.
            files = self._data(volume.get("configMap"), volume.get("secret"))
            self.mount(mount["mountPath"], files)
        env = {}
        for source in self.spec.get("envFrom", []):
            env |= self._data(source.get("configMapRef"), source.get("secretRef"))
        env |= {each["name"]: each["value"] for each in self.spec.get("env", [])}
        self.start(self.spec.get("command"), self.spec.get("args", []), env)

    def passes(self, probe_name):
        probe = self.spec[f"{probe_name}Probe"]["grpc"]
        return health(self.at(probe["port"]), probe["service"]) == "SERVING"

    def _data(self, config_map, secret):
        if config_map:
            return self._objects["ConfigMap", config_map["name"]].get("data", {})
        if not secret or secret.get("optional"):
            return {}
        data = self._objects["Secret", secret.get("name") or secret["secretName"]]["data"]
        return {name: base64.b64decode(value).decode() for name, value in data.items()}


def stand_ins(ports):
    return {port: int(free_address().partition(":")[2]) for port in ports}
