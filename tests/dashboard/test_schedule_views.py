"""A DualPipeV plan on a mixed cluster, in Chromium: from the form to its charts, its trace and a what-if."""

import json
import re
from collections import defaultdict
from itertools import pairwise
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from tests.dashboard.staged import offloading
from tests.dashboard.test_browser import (  # noqa: F401
    button,
    check_figures,
    context,
    downloaded,
    page,
    plan_shown,
    pytestmark,
    server,
)
from tests.models import llama

ASKED = {"recipe": "pp=2,shard=2,zero=1", "batch": 12, "micro_batch": 1, "seq": 2048, "recompute": "none"}
GAINS = '[data-figure^="gains."][data-figure$="step_seconds"]'


def check_the_trace(shown, plan):
    """Each stage's lanes add up to the plan's figures, and no thread has two slices at once."""
    lanes, threads, names = defaultdict(float), defaultdict(list), {}
    for event in json.loads(downloaded(shown, "Download the trace for Perfetto"))["traceEvents"]:
        if event["ph"] == "X":
            lane = "bubble" if event["name"] == "bubble" else event.get("cat")
            lanes[event["pid"], f"{lane}_seconds"] += event["dur"] / 1e6
            threads[event["pid"], event["tid"]].append((event["ts"], event["ts"] + event["dur"]))
        elif event["name"] == "thread_name":
            names[event["pid"], event["args"]["name"]] = event["tid"]
    for number, stage in enumerate(plan["pipeline"]["stages"]):
        assert {key: lanes[number, key] for key in stage["time"]} == pytest.approx(stage["time"], abs=2e-6)
        assert len(threads[number, names[number, f"From stage {1 - number}"]]) == 2 * plan["passes"]
        assert threads[number, names[number, "Network, once a step"]]
    assert all(a[1] <= b[0] + 0.003 for slices in threads.values() for a, b in pairwise(sorted(slices)))


def test_a_dualpipe_plan_from_the_form_to_its_views_and_a_what_if(server, page, tmp_path):  # noqa: F811
    llama(8).save(tmp_path / "model.json")
    page.goto("/?pools=h200:2+l40s:2")
    expect(page.get_by_label("Further pools")).to_have_value("h200:2+l40s:2")
    page.goto(
        f"/?model=file&nodes=1&per_node=2&pools=a100-40gb:2&{urlencode(ASKED)}&schedule=gpipe&host_memory=512GiB"
    )
    page.get_by_label("A config.json").set_input_files(tmp_path / "model.json")
    button(page, "Find the plan").click()
    expect(page.locator("label", has_text="Schedule").get_by_role("alert")).to_contain_text("zero-bubble")
    page.get_by_label("Schedule").select_option("dualpipe-v")
    button(page, "Find the plan").click()
    plan = plan_shown(server, page)
    assert (plan["options"]["schedule"], plan["options"]["host_memory"]) == ("dualpipe-v", 512 << 30)
    assert "fused_loss" not in plan["options"]
    check_figures(page, plan)
    expect(page.locator("h1")).to_contain_text("on 2 × h100 + 2 × a100-40gb")
    expect(page.locator("#fit .stages button")).to_contain_text(["h100", "a100-40gb"])
    expect(page.locator("#fit .answer")).to_contain_text("in stage 1,")
    expect(page.locator(GAINS)).to_have_count(0)  # the baselines are no answer to a recipe

    expect(page.locator("#time .answer")).to_contain_text("2 chunks each, in the DualPipeV schedule")
    chunks = page.get_by_label("Stage and chunk").locator("option")
    expect(chunks).to_have_text([re.compile(f"Stage {s}, chunk {c}:") for s, c in ("00", "03", "11", "12")])
    expect(page.locator("#time .legend").nth(1)).to_contain_text("Weight gradients")
    drawn = page.locator("#time .chart").first.evaluate("({layout}) => layout.xaxis.range[1]")
    assert drawn == pytest.approx(1000 * plan["step_seconds"], rel=1e-5)
    check_the_trace(page, plan)

    page.get_by_label("Schedule", exact=False).and_(page.locator("select")).select_option("zero-bubble")
    page.get_by_label("Fused loss").select_option("never")
    button(page, "Plan again and compare").click()
    schedules = page.locator("#what-if tr", has_text=re.compile("^Schedule")).locator("td")
    expect(schedules).to_have_text(["Schedule", "dualpipe-v", "zero-bubble", ""])
    other = page.get_by_role("link", name="Open the what-if plan").get_attribute("href").rpartition("/")[2]
    options = server.http.get(f"/v1/plans/{other}").json()["options"]
    assert (options["fused_loss"], options["host_memory"]) == (False, 512 << 30)

    for name, schedule in (("PP", "dualpipe-v"), ("DDP", "auto")):
        with page.expect_request(re.compile("/variants")) as asked:
            page.locator("#speed tr", has_text=re.compile(f"^{name}")).get_by_role("button").click()
        assert asked.value.post_data_json["schedule"] == schedule
        expect(page.locator("#what-if .comparison")).to_contain_text("Peak tensors")


def test_an_unhinted_plan_shows_what_each_technique_gained(server, page):  # noqa: F811
    body = {"model": {"graph": llama().to_dict()}, "cluster": "l40s:2", "batch": 4, "seq": 1024}
    plan = server.http.post("/v1/plans?wait=120", json=body).raise_for_status().json()
    page.goto(f"/plans/{plan['id']}")
    check_figures(page, plan_shown(server, page))
    assert len(plan["gains"]) > 1
    expect(page.locator(GAINS)).to_have_count(len(plan["gains"]))


def test_a_plan_that_offloads_shows_what_its_host_holds_and_the_copies(server, page):  # noqa: F811
    model, asked = offloading()
    body = asked | {"model": {"graph": model.to_dict()}}
    plan = server.http.post("/v1/estimates?wait=120", json=body).raise_for_status().json()
    page.goto(f"/plans/{plan['id']}")
    check_figures(page, plan_shown(server, page))
    expect(page.locator('[data-figure="memory.host_bytes"]')).to_be_visible()
    expect(page.locator("#fit table")).to_contain_text("Offloaded")
    expect(page.locator("#time .chart")).to_contain_text("Host link")
    expect(page.get_by_label("Offload")).to_have_value("activations")
