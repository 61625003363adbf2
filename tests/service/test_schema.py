"""Schemathesis, against a real server, with real ids to find."""

import json
import subprocess
import sys

from shardplan_service.app import create_app
from tests.service.asking import quick

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


def test_no_5xx_and_no_reply_outside_the_schema(stack):
    """The worker is stopped first, or it would capture a model for each request that happens to be sound."""
    http, worker = stack.start_api(), stack.start_worker()
    job = http.post("/v1/plans", json=quick()).json()
    plan_id = stack.job(job["id"], wait=60)["plan_id"]
    worker.terminate()
    worker.wait()
    validation = http.post(f"/v1/plans/{plan_id}/validations").json()
    batch = http.post("/v1/batches", json=[quick(), quick(mesh="3")]).json()
    http.put("/v1/names/plans/kept", json={"plan_id": plan_id}).raise_for_status()
    known = {"plans": plan_id, "jobs": job["id"], "validations": validation["id"], "batches": batch["id"]}
    plain = 'parameters = {"query.wait" = 0}\n[generation]\ndatabase = "none"\n'
    with_ids = plain + "".join(
        f'[[operations]]\ninclude-path-regex = "^/v1/{kind}/"\n'
        f'parameters = {{"path.id" = "{identity}", "query.wait" = 0}}\n'
        for kind, identity in known.items()
    )
    with_ids += '[[operations]]\ninclude-path-regex = "^/v1/names/"\nparameters = {"path.name" = "kept"}\n'
    # The stream of a job that never ends would not end either.
    plain += f'[[operations]]\ninclude-path-regex = "/events$"\nparameters = {{"path.id" = "{job["id"]}"}}\n'
    operations = sum(map(len, http.get("/openapi.json").json()["paths"].values()))
    fuzzing = ["--phases", "fuzzing"]
    # The other phases mostly try what is refused before the store is asked.
    runs = [(plain, [] if stack.backend == "sqlite" else fuzzing), (with_ids, fuzzing)]
    examples, seed = "6", "1" if stack.backend == "sqlite" else "2"
    for config, choice in runs:
        (stack.folder / "schemathesis.toml").write_text(config)
        command = [
            sys.executable,
            "-m",
            "schemathesis.cli",
            "run",
            f"{stack.url}/openapi.json",
            "--checks",
            CHECKS,
        ]
        command += ["--max-examples", examples, "--seed", seed, "--suppress-health-check", "all", *choice]
        done = subprocess.run(
            command, cwd=stack.folder, env=stack.environment(), capture_output=True, text=True
        )
        assert done.returncode == 0 and f"Tested: {operations}" in done.stdout, done.stdout + done.stderr
    assert not [
        line for line in stack.api.log.read_text().splitlines()[1:] if json.loads(line)["level"] == "error"
    ]


def test_the_schemas_of_rows_keep_the_names_that_generated_clients_know():
    schemas = create_app().openapi()["components"]["schemas"]
    released = {"Batch": "shardplan_workers__batches__Row", "Comparison": "shardplan__plans__comparing__Row"}
    for (parent, name), field in zip(released.items(), ("job_id", "unit"), strict=True):
        assert schemas[parent]["properties"]["rows"]["items"]["$ref"] == f"#/components/schemas/{name}"
        assert field in schemas[name]["properties"]
