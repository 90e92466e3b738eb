"""The files in deploy/: against their schemas, and their arguments against real vLLM."""

import copy
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.deploy import tools
from tests.proofs.model_configs import write_config
from tests.serving.arguments import configure
from tests.stage.checkout import DEFAULT_RELEASE, VERSION

yaml = pytest.importorskip("yaml")
jsonschema = pytest.importorskip("jsonschema")

DEPLOY = Path(__file__).parents[2] / "deploy"
COMPOSE = yaml.safe_load((DEPLOY / "compose.yaml").read_text())
WORKER_SET, SERVICE = yaml.safe_load_all((DEPLOY / "leaderworkerset.yaml").read_text())
GROUP = WORKER_SET["spec"]["leaderWorkerTemplate"]
PODS = [GROUP["leaderTemplate"], GROUP["workerTemplate"]]
CONTAINERS = [pod["spec"]["containers"][0] for pod in PODS]
HALF_AN_HOUR = 1800
# What the user, the kubelet and the LeaderWorkerSet controller set on the second machine.
VARIABLES = {
    **dict.fromkeys(("HEAD_ADDRESS", "OWN_ADDRESS", "VLLM_HOST_IP"), "127.0.0.1"),
    "LWS_LEADER_ADDRESS": "localhost",
    "LWS_WORKER_INDEX": "1",
}


@pytest.fixture(scope="module")
def schemas(tmp_path_factory):
    return tools.install(tools.SCHEMAS, tmp_path_factory.mktemp("schemas"))


def misspelt(document, *path):
    """A copy in which the key at the end of the path has lost a letter."""
    parent = changed = copy.deepcopy(document)
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1][:-1]] = parent.pop(path[-1])
    return changed


@pytest.mark.network
def test_the_compose_file_fits_the_compose_specification(schemas):
    path = schemas / "check_jsonschema/builtin_schemas/vendor/compose-spec.json"
    schema = json.loads(path.read_text())
    jsonschema.validate(COMPOSE, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(misspelt(COMPOSE, "services", "head", "ulimits"), schema)


@pytest.mark.parametrize("service", COMPOSE["services"])
def test_compose_itself_reads_it(service):
    program = shutil.which("docker-compose") or pytest.skip("needs docker-compose")
    command = [program, "-f", DEPLOY / "compose.yaml", "--profile", service, "config"]
    variables = {"PATH": os.environ["PATH"]}
    read = yaml.safe_load(subprocess.check_output(command, env=variables | VARIABLES))
    assert read["services"][service]["command"] == expanded(COMPOSE["services"][service]["command"])
    unset = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert unset.returncode and "set it to the address" in unset.stderr


@pytest.mark.network
@pytest.mark.parametrize("kubernetes", ["1.30", "1.37"])
def test_the_pods_and_the_service_fit_kubernetes(schemas, kubernetes, monkeypatch):
    monkeypatch.syspath_prepend(schemas)
    from kubernetes_validate import validate

    pods = [{"apiVersion": "v1", "kind": "PodTemplate", "template": pod} for pod in PODS]
    for resource in (*pods, SERVICE):
        assert validate(resource, kubernetes, strict=True) == kubernetes
    wrong = misspelt(pods[0], "template", "spec", "containers", 0, "startupProbe")
    with pytest.raises(jsonschema.ValidationError):
        validate(wrong, kubernetes, strict=True)


def closed(schema):
    """Refuses unknown fields, as `kubectl apply` does."""
    if "properties" in schema:
        fields = {name: closed(field) for name, field in schema["properties"].items()}
        return schema | {"properties": fields, "additionalProperties": False}
    return schema | {"items": closed(schema["items"])} if "items" in schema else schema


def test_the_set_fits_its_custom_resource_definition():
    path = os.environ.get("LWS_CRD") or pytest.skip("needs LWS_CRD, a file that holds the CRD")
    found = (item["spec"] for item in yaml.safe_load_all(Path(path).read_text()) if "spec" in item)
    (crd,) = (spec for spec in found if spec.get("names", {}).get("kind") == WORKER_SET["kind"])
    versions = {f"{crd['group']}/{version['name']}": version for version in crd["versions"]}
    schema = closed(versions[WORKER_SET["apiVersion"]]["schema"]["openAPIV3Schema"])
    validator = jsonschema.Draft4Validator(schema)
    validator.validate(WORKER_SET)
    assert not validator.is_valid(misspelt(WORKER_SET, "spec", "leaderWorkerTemplate", "size"))


def test_the_service_selects_the_leader_alone():
    added = {"leaderworkerset.sigs.k8s.io/name": WORKER_SET["metadata"]["name"]}
    labels = (added | pod.get("metadata", {}).get("labels", {}) for pod in PODS)
    assert [SERVICE["spec"]["selector"].items() <= own.items() for own in labels] == [True, False]


def test_they_name_this_versions_image():
    images = expanded([node["image"] for node in (*COMPOSE["services"].values(), *CONTAINERS)])
    assert set(images) == {f"vllm-graft:{VERSION}-vllm{DEFAULT_RELEASE}-h100"}


def test_nothing_gives_up_before_the_half_hour_that_a_start_is_allowed():
    probe, limit = CONTAINERS[0]["startupProbe"], "VLLM_ENGINE_READY_TIMEOUT_S"
    assert probe["periodSeconds"] * probe["failureThreshold"] == HALF_AN_HOUR
    assert "--start-period=30m" in (DEPLOY.parent / "Dockerfile").read_text()
    for service in COMPOSE["services"].values():
        assert service["environment"][limit] == str(HALF_AN_HOUR)
    for container in CONTAINERS:
        assert {"name": limit, "value": str(HALF_AN_HOUR)} in container["env"]


def expanded(words):
    def value(found):
        return found["default"] or VARIABLES[found["name"]]

    reference = r"\$[({](?P<name>\w+)(:-(?P<default>[^}]*)|:\?[^}]*)?[)}]"
    return [re.sub(reference, value, word) for word in words]


def compose_nodes():
    for service in COMPOSE["services"].values():
        (gpus,) = service["deploy"]["resources"]["reservations"]["devices"]
        yield service["command"], gpus["count"]


def kubernetes_nodes():
    assert GROUP["size"] == len(CONTAINERS)
    for container in CONTAINERS:
        yield container["args"], int(container["resources"]["limits"]["nvidia.com/gpu"])


@pytest.mark.vllm(">0.22.1")
@pytest.mark.parametrize("nodes", [compose_nodes, kubernetes_nodes])
def test_vllm_makes_dp4_tp4_with_expert_parallelism_of_the_arguments(nodes, tmp_path):
    from vllm.config.utils import hash_config

    model, engines, hashes = write_config(tmp_path, experts=16), [], set()
    small = ("--skip-tokenizer-init", '--hf-overrides={"num_attention_heads": 16}')
    for index, (words, gpus) in enumerate(nodes()):
        _, *options = expanded(words)
        parsed, config = configure(model, *options, *small)
        parallel = config.parallel_config
        assert parsed.headless == (index > 0)
        assert (parallel.data_parallel_size, parallel.tensor_parallel_size) == (4, 4)
        assert parallel.enable_expert_parallel
        assert parallel.distributed_timeout_seconds == HALF_AN_HOUR
        assert parallel.data_parallel_size_local * parallel.world_size == gpus
        engines += [
            parallel.data_parallel_rank + i for i in range(parallel.data_parallel_size_local)
        ]
        hashes.add(hash_config(parallel))  # vLLM refuses an engine whose hash differs.
    assert engines == [0, 1, 2, 3] and len(hashes) == 1
