"""docker/ and deploy/, with no container engine: the files are checked, and their commands run on loopback."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import kubernetes_validate
import pytest
import yaml

from shardplan_service.client import Client
from tests.models import MLP, ROOT
from tests.workers.fixtures import needs_redis
from tests.workers.stack import QUICK, Stack, free_port, said, until

SECRETS = {"redis-password": "swordfish", "api-keys": "ann:key"}
PATH = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


def compose():
    """For each service, its arguments, environment and health checks."""
    given = {"REDIS_PASSWORD": SECRETS["redis-password"], "SHARDPLAN_API_KEYS": SECRETS["api-keys"]}
    command = [
        "docker-compose",
        "-f",
        ROOT / "docker/compose.yaml",
        "--profile",
        "gpu",
        "config",
        "--format",
        "json",
    ]
    stages = re.findall(r"^FROM runtime AS (\S+)", (ROOT / "docker/Dockerfile").read_text(), re.MULTILINE)
    for service in json.loads(subprocess.check_output(command, env=os.environ | given))["services"].values():
        assert "build" not in service or service["build"]["target"] in stages
        how, *check = service["healthcheck"]["test"]
        yield (
            service["command"],
            service["environment"],
            [["sh", "-c", *check] if how == "CMD-SHELL" else check],
        )


def kubernetes():
    rendered = list(
        yaml.safe_load_all(subprocess.check_output(["kubectl", "kustomize", ROOT / "deploy/kubernetes/gpu"]))
    )
    maps = {each["metadata"]["name"]: each["data"] for each in rendered if each["kind"] == "ConfigMap"}
    for manifest in rendered:
        kubernetes_validate.validate(manifest, kubernetes_validate.latest_version(), strict=True)
    for pod in (each["spec"]["template"]["spec"] for each in rendered if "template" in each.get("spec", {})):
        (container,) = pod["containers"]
        assert pod["securityContext"]["runAsNonRoot"] and container["resources"]["limits"]["memory"]
        values = {}
        for source in container.get("envFrom", []):
            values |= maps[source["configMapRef"]["name"]]

        def expanded(text, values=values):
            return re.sub(r"\$\((\w+)\)", lambda name: values[name[1]], text)

        for entry in container["env"]:
            secret = entry.get("valueFrom", {}).get("secretKeyRef")
            values[entry["name"]] = (
                SECRETS[secret["key"]] if secret else expanded(entry.get("value", "127.0.0.1"))
            )
        probes = [container[key] for key in ("livenessProbe", "readinessProbe") if key in container]
        checks = [probe["exec"]["command"] for probe in probes if "exec" in probe]
        checks += [[probe["httpGet"]["path"]] for probe in probes if "httpGet" in probe]
        yield list(map(expanded, container["args"])), values, checks


@needs_redis
@pytest.mark.parametrize(
    "services",
    [pytest.param(compose, marks=needs("docker-compose")), pytest.param(kubernetes, marks=needs("kubectl"))],
)
def test_the_deployments_own_commands_serve_a_plan_and_pass_their_probes(services, tmp_path):
    port, redis_port = free_port(), free_port()
    url = f"http://127.0.0.1:{port}"

    def passes(check, environment):
        if check[0].startswith("/"):
            return httpx.get(url + check[0], trust_env=False).is_success
        return not subprocess.run(
            check, env=stack.environment() | environment, capture_output=True
        ).returncode

    with Stack(tmp_path, "sqlite", **QUICK) as stack:
        for number, (arguments, values, checks) in enumerate(sorted(services(), key=lambda each: each[0][0])):
            places = {"0.0.0.0": "127.0.0.1", "8000": port, "6379": redis_port, "/data": tmp_path}
            places |= {
                "@redis": "@127.0.0.1",
                "@shardplan-redis": "@127.0.0.1",
                "/tmp/alive": tmp_path / f"{number}",
            }

            def here(text, places=places):
                return re.sub("|".join(map(re.escape, places)), lambda found: str(places[found[0]]), text)

            environment = PATH | {name: here(value) for name, value in values.items()}
            is_redis = arguments[0] == "redis-server"
            command = (
                [*map(here, arguments), "--bind", "127.0.0.1"]
                if is_redis
                else ["shardplan", *map(here, arguments)]
            )
            process = stack.spawn(command, environment)
            assert (
                "warning" not in said(process, r"(?s).*(Ready to accept|Serving on|worker ready)")[0]
                or is_redis
            )
            assert checks and all(
                until(lambda c=c, e=environment: passes(list(map(here, c)), e)) for c in checks
            )
        with Client(url, "key", deadline=60) as client:
            assert client.plan(MLP, "h100:2").fits


@needs_redis
def test_the_slurm_examples_join_the_service_and_name_their_plan(tmp_path):
    srun = tmp_path / "srun"  # one task, here; the user's training script is only named
    srun.write_text('#!/bin/sh\nif [ "$1" = torchrun ]; then echo "$@"; else exec "$@"; fi\n')
    srun.chmod(0o755)
    with Stack(tmp_path, "redis", **QUICK) as stack:
        slurm = {"PATH": f"{tmp_path}:{PATH['PATH']}", "SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "1"}
        slurm["SHARDPLAN_SERVER"] = stack.start().url
        said(stack.spawn(["bash", ROOT / "deploy/slurm/workers.sbatch"], slurm), "worker ready")
        training = stack.spawn(["bash", ROOT / "deploy/slurm/train.sbatch", MLP, "train.py"], slurm)
        said(training, "torchrun .* train.py plan-7.json")
        assert stack.http.get("/v1/names/plans/slurm-7").json() == json.loads(
            (tmp_path / "plan-7.json").read_text()
        )
