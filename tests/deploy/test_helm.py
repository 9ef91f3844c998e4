"""The chart: what it renders, and its head's and upgrade hook's own commands run on a stand-in machine."""

import json
import os
import re
import shutil
import subprocess
from contextlib import closing
from importlib import metadata
from pathlib import Path

import jsonschema
import machines
import psutil
import pytest
import yaml
from command import wait_for
from machines import Machine
from tiny_models import write_model

from shardline.config.loader import load_rollouts

pytestmark = pytest.mark.skipif(not shutil.which("helm"), reason="needs helm on PATH")
CHART = Path(__file__).parents[2] / "helm/shardline"
GET = "import sys, urllib.request; print(urllib.request.urlopen(sys.argv[1]).read().decode())"
EVERYTHING = {
    "tls": {"existingSecret": "certificate"},
    "keys": {"existingSecret": "keys", "huggingFaceSecret": "hub"},
    "modelCache": {"existingClaim": "models"},
    "state": {"existingClaim": "state"},
    "env": [{"name": "HF_HUB_OFFLINE", "value": "1"}],
    "workers": {"replicas": 0, "runtimeClassName": "nvidia"},
    "networkPolicy": {"clients": [{"namespaceSelector": {}}]},
    "serviceMonitor": {"enabled": True},
    "dashboard": {"enabled": True},
    "rollouts": {"no": {"model": "org/{{ model }}", "kv": {"memory": 1 << 33}}},
}
VALUES = {
    "default": {},
    "cpu": yaml.safe_load((CHART / "values-cpu.yaml").read_text()),
    "gpu": yaml.safe_load((CHART / "values-gpu.yaml").read_text()),
    "everything": EVERYTHING,
}


def helm(*arguments, values):
    command = ["helm", *arguments, CHART, "--values", "-"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def render(values):
    """The chart's objects, by kind and name."""
    result = helm("template", "llm", values=values)
    assert result.returncode == 0, result.stderr
    objects = filter(None, yaml.safe_load_all(result.stdout))
    return {(each["kind"], each["metadata"]["name"]): each for each in objects}


def closed(schema):
    """Kubernetes drops a field that a resource's schema lacks. Here it is an error."""
    if "properties" in schema:
        schema["additionalProperties"] = False
    for inner in (*schema.get("properties", {}).values(), *filter(None, [schema.get("items")])):
        closed(inner)
    return schema


@pytest.fixture(scope="module")
def ray_cluster_schema():
    if not (folder := os.environ.get("SHARDLINE_SCHEMAS")):
        pytest.skip("needs SHARDLINE_SCHEMAS, a folder with KubeRay's ray.io_rayclusters.yaml")
    definition = yaml.load((Path(folder) / "ray.io_rayclusters.yaml").read_bytes(), yaml.CSafeLoader)
    (version,) = (each for each in definition["spec"]["versions"] if each["name"] == "v1")
    return jsonschema.Draft4Validator(closed(version["schema"]["openAPIV3Schema"]))


@pytest.mark.parametrize("name", VALUES)
def test_the_chart_lints_and_its_rollouts_load(name):
    result = helm("lint", "--strict", values=VALUES[name])
    assert result.returncode == 0, result.stdout
    file = render(VALUES[name])["ConfigMap", "llm-config"]["data"]["rollouts.yaml"]
    loaded = load_rollouts("rollouts.yaml", file.encode()) if file else ()
    given = VALUES[name].get("rollouts", {})
    assert {each.name: each.model for each in loaded} == {key: each["model"] for key, each in given.items()}


@pytest.mark.parametrize("name", VALUES)
def test_the_ray_cluster_passes_kuberays_schema(name, ray_cluster_schema):
    objects = render(VALUES[name])
    cluster = objects["RayCluster", "llm"]
    ray_cluster_schema.validate(cluster)
    if job := objects.get(("Job", "llm-apply")):  # the schema covers any pod
        cluster["spec"]["headGroupSpec"]["template"] = job["spec"]["template"]
        ray_cluster_schema.validate(cluster)


def test_the_chart_names_the_versions_that_the_image_holds():
    cluster = render({})["RayCluster", "llm"]["spec"]
    assert cluster["rayVersion"].split(".")[:2] == metadata.version("ray").split(".")[:2]
    image = cluster["headGroupSpec"]["template"]["spec"]["containers"][0]["image"]
    assert image == f"shardline:{metadata.version('shardline')}"


def test_changing_a_rollout_leaves_the_ray_cluster_as_it_is():
    before, after = render(EVERYTHING), render(EVERYTHING | {"rollouts": {"chat": {"model": "org/other"}}})
    assert [key for key in after if before[key] != after[key]] == [("ConfigMap", "llm-config")]


@pytest.mark.parametrize("values", [{"wrokers": {}}, {"rollouts": {"chat": {}}}, {"state": {"size": "1 GB"}}])
def test_bad_values_are_refused(values):
    assert "schema" in helm("template", "llm", values=values).stderr


def start_pod(machine, objects, pod, log):
    """Run a pod's command as the kubelet would, with its volumes as folders of the machine's /tmp."""
    (container,) = pod["spec"]["containers"]
    mounts = [mount["mountPath"] for mount in container["volumeMounts"] if mount["mountPath"] != "/tmp"]

    def moved(text):
        return re.sub("|".join(mounts), r"/tmp/pod\g<0>", text).replace("llm-admin", machine.address)

    for mount in mounts:
        (machine.disk / f"pod{mount}").mkdir(parents=True, exist_ok=True)
    for name, content in objects["ConfigMap", "llm-config"]["data"].items():
        (machine.disk / "pod/etc/shardline" / name).write_text(content)
    env = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "from-kuberay"}
    for variable in container["env"]:
        source = variable.get("valueFrom", {})
        if "fieldRef" in source:
            env[variable["name"]] = machine.address
        else:
            env[variable["name"]] = source["secretKeyRef"]["key"] if source else moved(variable["value"])
    command = map(moved, container["command"] + container["args"])
    return machine.start(*command, env=env | machines.SHARED_ENVIRONMENT, stdout=log), env


@pytest.mark.timeout(600)
def test_the_heads_command_serves_upgrades_restarts_and_stops(tmp_path):
    machines.require()
    rollout = {"model": "/tmp/tiny", "strategy": {"steps": []}}
    installed, upgraded = (render({"rollouts": {"chat": rollout | {"kv": kv}}}) for kv in ("exact", "strict"))
    cluster, path = installed["RayCluster", "llm"]["spec"], tmp_path / "log"
    with closing(Machine(tmp_path / "pod", "192.0.2.1")) as machine, path.open("w") as log:
        machine.become_switch()
        write_model(machine.disk / "tiny")
        head, env = start_pod(machine, installed, cluster["headGroupSpec"]["template"], log)
        wait_for(lambda: "Ray runtime started" in path.read_text(), path.read_text)
        # KubeRay writes a worker's command from its group's parameters.
        options = [
            f"--{key}={value}" for key, value in cluster["workerGroupSpecs"][0]["rayStartParams"].items()
        ]
        join = [f"--address={machine.address}:6379", f"--node-ip-address={machine.address}", *options]
        machine.run("ray", "start", *join, env=env | machines.SHARED_ENVIRONMENT)

        def get(path):
            return machine.run("python", "-c", GET, f"http://{machine.address}:8000{path}", check=False)

        def revision():
            probe = cluster["headGroupSpec"]["template"]["spec"]["containers"][0]["readinessProbe"]
            if get(probe["httpGet"]["path"]) is not None:
                return json.loads(machine.run("shardline", "status", "--json", env=env))["models"][0][
                    "revision"
                ]

        assert wait_for(revision, path.read_text, 240) == 1
        plotted = re.findall(r"(shardline:\w+?)(?:_bucket)?\b", (CHART / "files/dashboard.json").read_text())
        assert set(plotted) <= set(re.findall(r"# TYPE (\S+)", get("/metrics")))

        job, _ = start_pod(machine, upgraded, upgraded["Job", "llm-apply"]["spec"]["template"], log)
        assert job.wait(120) == 0, path.read_text()
        assert revision() == 2

        machine.run("shardline", "rollback", "chat", env=env)
        (server,) = machine.servers()
        server.kill()
        wait_for(lambda: path.read_text().count("Serving gRPC") == 2, path.read_text)
        (model,) = json.loads(machine.run("shardline", "status", "--json", env=env))["models"]
        assert (model["revision"], len(model["history"])) == (1, 2), "the restart undid the rollback"

        psutil.Process(head.pid).children()[0].terminate()
        assert head.wait(60) == 0
        assert "Draining" in path.read_text()
