"""`poll` follows a job to its end, and a job with an `operation_id` starts once."""

import json
import socket
import time

import pytest

from tests.e2e.state.helpers import crash, fate, write
from tests.e2e.test_pagination import BY_CURSOR, BY_PAGE, TOTAL, listing, rows
from tests.support.api import CLOSE, redirect, reply
from tests.support.ports import eventually
from tests.support.process import make_step, write_policy
from tests.support.world import TOKEN

QUICK = {"interval_seconds": 0.01}
BY_STATE = QUICK | {"until": "body.state == 'done'", "fail_when": "body.state == 'failed'"}
ACCEPTED = reply(status=202, headers={"Location": "/jobs/7"})
RUNNING = reply({"state": "running"})
FAILED = reply({"state": "failed"})
ONLY_FAIL_WHEN = {"fail_when": BY_STATE["fail_when"]}
DONE = reply({"state": "done", "file": "/files/7"})


def calls(api):
    return [f"{seen.method} {seen.target}" for seen in api.requests]


def starts(api):
    return sum(seen.method == "POST" for seen in api.requests)


@pytest.mark.parametrize("profile", ["strict", "expedify", "flowrunner", "loopfour", "relay"])
def test_location_is_followed_while_the_status_is_202(gateway, api, profile):
    api.on("/jobs/7", reply(status=202), DONE)
    given = {
        "method": "POST",
        "body": "{}",
        "headers": {"X-Tenant": "a", "If-Match": "v1"},
        "profile": profile,
    }
    result = gateway.step(api.on("/jobs", ACCEPTED), **given, poll=QUICK, output_mapping={"at": "file"})
    assert (result["mapped"], result["delivery"]) == ({"at": "/files/7"}, "answered")
    assert calls(api) == ["POST /jobs", "GET /jobs/7", "GET /jobs/7"]
    assert {"x-tenant", "if-match", "content-type"} & api.requests[1].headers.keys() == {"x-tenant"}
    assert [hop["status"] for hop in gateway.record(result)["hops"]] == [202, 202, 200]


def test_a_response_that_is_not_202_needs_no_poll(gateway, api):
    url = api.on("/jobs", reply({"id": 7}, 201, {"Location": "/jobs/7"}))
    assert gateway.step(url, method="POST", poll={})["output"]["body"] == {"id": 7}
    assert calls(api) == ["POST /jobs"]


def test_a_write_that_is_itself_refused_is_not_polled(gateway, api):
    result = gateway.step(api.on("/jobs", reply(status=429)), method="POST", poll=BY_STATE)
    assert (result["error"]["status"], calls(api)) == (429, ["POST /jobs"])


def test_until_does_not_judge_the_response_that_starts_the_job(gateway, api):
    api.on("/jobs/7", reply(status=404), DONE)
    poll = QUICK | {"url": "join('', ['/jobs/', to_string(body.id)])", "until": "status == `200`"}
    result = gateway.step(
        api.on("/jobs", reply({"id": 7})), method="POST", poll=poll, fail_on_error_status=False
    )
    assert result["output"]["body"]["state"] == "done"


def test_a_get_without_location_polls_itself_and_obeys_retry_after(gateway, api):
    url = api.on("/stats", reply(status=202, headers={"Retry-After": "1"}), DONE)
    began = time.monotonic()
    assert gateway.step(url, poll={"interval_seconds": 3600})["output"]["status"] == 200
    assert time.monotonic() - began >= 0.99


@pytest.mark.parametrize(
    ("first", "later", "poll", "code"),
    [
        (reply(status=202), DONE, QUICK, "bad_response"),
        (reply({"url": "/jobs/7"}), DONE, {"url": "body.ulr"}, "bad_response"),
        (reply(status=202, headers={"Location": "https://other.test/"}), DONE, QUICK, "redirect_refused"),
        (reply(status=202, headers={"Location": f"/jobs/7?t={TOKEN}"}), DONE, QUICK, "secret_in_response"),
        (ACCEPTED, FAILED, BY_STATE, "error_body"),
        (ACCEPTED, reply({"error": {"code": 3}}), QUICK | {"fail_when": "body.error"}, "error_body"),
        (
            ACCEPTED,
            reply("<p>Back soon"),
            QUICK | {"until": "body.state != 'running'"},
            "response_not_parsed",
        ),
        (ACCEPTED, FAILED, QUICK | {"fail_when": "body.stat == 'failed'"}, "response_not_parsed"),
        (ACCEPTED, reply({"job": {"state": "failed"}}), QUICK | ONLY_FAIL_WHEN, "response_not_parsed"),
        (ACCEPTED, reply({"error": {"code": 3}}), QUICK | {"fail_when": "body.eror"}, "response_not_parsed"),
        (ACCEPTED, RUNNING, QUICK | {"until": "body.state"}, "response_not_parsed"),
        (ACCEPTED, RUNNING, BY_STATE | {"max_seconds": 0.1}, "still_running"),
        (ACCEPTED, None, BY_STATE | {"max_seconds": 0.1}, "still_running"),
        (ACCEPTED, CLOSE, QUICK, "connection_lost"),
        (ACCEPTED, reply(status=429), QUICK, "error_status"),
    ],
)
def test_a_failure_leaves_the_write_answered_and_not_retryable(gateway, api, first, later, poll, code):
    api.on("/jobs/7", later)
    result = gateway.step(api.on("/jobs", first), method="POST", poll=poll, connection_id="crm")
    assert (fate(result), starts(api)) == ((code, "answered", False), 1)


@pytest.mark.parametrize(
    ("poll", "last", "saved"),
    [
        (QUICK, redirect("/files/7", 303), "x" * 200_000),
        (BY_STATE | {"result_url": "body.file"}, DONE, "x" * 200_000),
        (BY_STATE, DONE, json.dumps({"state": "done", "file": "/files/7"})),
    ],
    ids=["redirect", "result_url", "last poll"],
)
def test_the_result_is_saved(gateway, api, volume, poll, last, saved):
    api.on("/jobs/7", reply({"state": "queued"}, 202), last)
    api.on("/files/7", reply("x" * 200_000))
    assert gateway.step(api.on("/jobs", ACCEPTED), method="POST", poll=poll, save_to="job.out")["ok"]
    assert (volume / "job.out").read_text() == saved


@pytest.mark.parametrize("style", [BY_CURSOR, BY_PAGE | TOTAL])
@pytest.mark.parametrize(
    ("poll", "last"),
    [
        (QUICK, listing(rows(10))),
        (QUICK, redirect("/files/7", 303)),
        (BY_STATE | {"result_url": "body.file"}, DONE),
    ],
    ids=["last poll", "redirect", "result_url"],
)
def test_the_result_is_paged_through(gateway, api, poll, last, style):
    api.on("/jobs/7", reply(status=202), last)
    api.on("/files/7", listing(rows(10)))
    result = gateway.step(api.on("/jobs", ACCEPTED), method="POST", poll=poll, paginate=style)
    assert (result["items"], result["pages"], starts(api)) == (rows(10), 4, 1)


def test_a_long_poll_hands_on_every_hop(gateway, api):
    api.on("/jobs/7", *[RUNNING] * 45, DONE)
    result = gateway.step(api.on("/jobs", ACCEPTED), method="POST", poll=BY_STATE)

    def records():
        return [each for each in gateway.audit() if each["request_id"] == result["request_id"]]

    eventually(lambda: [each["outcome"] for each in records()] == ["running", "running", "ok"])
    assert sum(len(each["hops"]) for each in records()) == len(api.requests)


@pytest.mark.parametrize("idempotent", [False, True])
def test_each_submission_goes_on_polling_and_the_end_is_replayed(world, state, idempotent):
    first, second = (world.gateway(world.policy(state=state)) for _ in range(2))
    url = world.api.on("/jobs", ACCEPTED)
    step = write(poll=BY_STATE, paginate=BY_CURSOR, idempotent=idempotent, retry={"max_attempts": 1})
    world.api.on("/jobs/7", RUNNING)
    short = step | {"poll": BY_STATE | {"max_seconds": 0.1}}
    assert fate(first.step(url, **short)) == ("still_running", "answered", True)
    world.api.on("/jobs/7", reply(status=429))
    assert fate(second.step(url, **step)) == ("error_status", "answered", True)
    world.api.on("/jobs/7", reply('{"state": "done", "data": [1.10]}'))
    done, again = second.step(url, **step), first.step(url, **step)
    assert (done["items"], "replayed" in done, again) == ([1.1], False, done | {"replayed": True})
    assert starts(world.api) == 1
    assert first.faults(url, **write()) == [("operation_id", "operation_reused")]


def test_a_failed_job_is_replayed(gateway, api):
    api.on("/jobs/7", reply({"state": "failed"}), DONE)
    step = write(poll=BY_STATE, operation_id="failing-job")
    results = [gateway.step(api.on("/jobs", ACCEPTED), **step) for _ in range(2)]
    assert ([fate(each) for each in results], len(api.requests)) == (
        [("error_body", "answered", False)] * 2,
        2,
    )


@pytest.mark.parametrize("ending", ["crash", "drain", "hang-up"])
def test_a_waiting_poll_ends_at_once_and_is_taken_up_again(world, state, ending):
    gateway = world.gateway(world.policy(state=state))
    url = world.api.on("/jobs", ACCEPTED)
    step = write(poll={"interval_seconds": 500})
    body = json.dumps(make_step(url, **step))
    with socket.create_connection(("127.0.0.1", gateway.port), timeout=20) as runner:
        runner.sendall(
            f"POST /v1/steps HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        eventually(lambda: gateway.metric("running_polls") == 1)
        if ending == "crash":
            crash(gateway)
        elif ending == "drain":
            gateway.process.terminate()
            result = json.loads(runner.makefile("rb").read().partition(b"\r\n\r\n")[2])
            assert fate(result) == ("shutting_down", "answered", True)
    if ending == "hang-up":
        eventually(lambda: gateway.metric("in_flight") == gateway.metric("running_polls") == 0)
    assert world.gateway(world.policy(state=state)).step(url, **step)["ok"]
    assert calls(world.api) == ["POST /jobs", "GET /jobs/7"]


@pytest.mark.parametrize("change", ["credentials", "rules"])
def test_a_reload_reaches_a_running_poll(world, background, change):
    gateway = world.gateway()
    world.api.on("/jobs/7", RUNNING)
    url = world.api.on("/jobs", ACCEPTED)
    pending = background.submit(gateway.step, url, method="POST", poll=BY_STATE, connection_id="crm")
    eventually(lambda: gateway.metric("running_polls") == 1)
    stricter = {"credentials": {}} if change == "credentials" else {"default_action": "deny"}
    write_policy(world.folder, world.policy(**stricter))
    code = {"credentials": "credential_unavailable", "rules": "policy_denied"}[change]
    assert fate(pending.result(30)) == (code, "answered", False)


@pytest.mark.parametrize(
    ("until", "response"),
    [
        ("body.sate != 'running'", RUNNING),
        ("body.status != 'running'", RUNNING),
        ("!contains(['queued', 'running'], body.status)", RUNNING),
        ("body.state != 'running'", reply({"ok": False, "error": "busy"})),
        ("body.state != 'running'", reply({"message": "busy"})),
    ],
)
def test_a_missing_name_does_not_end_the_job(gateway, api, until, response):
    api.on("/jobs/7", response)
    result = gateway.step(api.on("/jobs", ACCEPTED), method="POST", poll=QUICK | {"until": until})
    assert fate(result) == ("response_not_parsed", "answered", False)


def test_a_missing_name_does_not_end_a_job_that_gave_no_url(gateway, api):
    url = api.on("/jobs", reply({"id": 7}, 202, {"Operation-Location": "/jobs/7"}))
    result = gateway.step(url, method="POST", poll={"until": "body.state != 'running'"})
    assert fate(result) == ("response_not_parsed", "answered", False)


@pytest.mark.parametrize("until", ["!(body.progress)", "body.progress == `null` || body.progress != `50`"])
def test_a_job_may_end_by_dropping_a_name(gateway, api, until):
    api.on("/jobs/7", reply({"progress": 50}), reply({"rows": 3}))
    result = gateway.step(api.on("/jobs", ACCEPTED), method="POST", poll=QUICK | {"until": until})
    assert result["output"]["body"] == {"rows": 3}


@pytest.mark.parametrize("style", [BY_PAGE, BY_CURSOR])
def test_a_job_with_no_url_does_not_get_pages_where_it_was_posted(gateway, api, style):
    url = api.on("/jobs", listing(rows(5)), reply({"data": ["another job"]}), reply({"data": []}))
    result = gateway.step(url, method="POST", poll={}, paginate=style)
    assert (fate(result), calls(api)) == (("bad_response", "answered", False), ["POST /jobs"])
    url = api.on("/jobs", listing(rows(2)))
    assert gateway.step(url, method="POST", poll={}, paginate=BY_CURSOR)["items"] == rows(2)


def test_a_result_that_is_not_ready_is_not_saved(gateway, api, volume):
    api.on("/jobs/7", DONE)
    api.on("/files/7", reply("preparing", 202), reply("a,b"))
    url = api.on("/jobs", ACCEPTED)
    poll = BY_STATE | {"result_url": "body.file"}
    step = {"method": "POST", "poll": poll, "save_to": "late.csv", "operation_id": "late-result"}
    assert fate(gateway.step(url, **step)) == ("bad_response", "answered", True)
    assert not (volume / "late.csv").exists()
    assert gateway.step(url, **step)["ok"]
    assert ((volume / "late.csv").read_text(), starts(api)) == ("a,b", 1)


@pytest.mark.parametrize(
    ("poll", "advice"),
    [({"url": "join('', ['/jobs/', body.id])"}, "to_string"), ({"result_url": "body.file"}, "gave no URL")],
)
def test_an_expression_that_gives_no_url_says_so(gateway, api, poll, advice):
    result = gateway.step(api.on("/jobs", reply({"id": 7})), method="POST", poll=poll)
    assert advice in result["error"]["message"]


@pytest.mark.parametrize(
    ("fail_when", "last"),
    [
        ("body.stat == 'failed'", {"state": "done"}),
        ("body.error", {"rows": {"error": 3}}),
        ("body.error", {"errors": []}),
    ],
)
def test_a_similar_key_that_shows_no_failure_ends_the_job(gateway, api, fail_when, last):
    api.on("/jobs/7", reply({"errors": ["row 3"]}, 202), reply(last))
    result = gateway.step(api.on("/jobs", ACCEPTED), method="POST", poll=QUICK | {"fail_when": fail_when})
    assert result["output"]["body"] == last


@pytest.mark.parametrize("first", [RUNNING, reply(status=429), reply(status=503)])
def test_a_write_that_redirects_to_its_job_is_polled_there(gateway, api, first):
    api.on("/jobs/7", first, RUNNING, DONE)
    result = gateway.step(api.on("/jobs", redirect("/jobs/7", 303)), method="POST", poll=BY_STATE)
    assert (result["output"]["body"]["state"], starts(api)) == ("done", 1)


@pytest.mark.parametrize("poll", [QUICK, QUICK | {"fail_when": "body.error"}])
def test_an_allowed_error_status_is_not_stored_as_the_jobs_end(gateway, api, poll):
    api.on("/jobs/7", reply({"error": "busy"}, 503), DONE)
    step = write(poll=poll, fail_on_error_status=False, operation_id=f"busy-{len(poll)}")
    _, again = (gateway.step(api.on("/jobs", ACCEPTED), **step) for _ in range(2))
    assert (again["output"]["status"], starts(api)) == (200, 1)


def test_the_write_is_in_the_audit_log_before_a_long_wait(world, background):
    gateway = world.gateway()
    background.submit(
        gateway.step, world.api.on("/jobs", ACCEPTED), method="POST", poll={"interval_seconds": 60}
    )
    (record,) = eventually(gateway.audit)
    crash(gateway)
    assert (record["outcome"], [hop["method"] for hop in record["hops"]]) == ("running", ["POST"])


@pytest.mark.parametrize(("text", "ok"), [("false", True), ("0", True), ("true", False), ("2", False)])
def test_fail_when_reads_xml_text_as_it_reads_json(gateway, api, text, ok):
    api.on("/jobs/7", reply(f"<job><failed>{text}</failed></job>", content_type="text/xml"))
    poll = QUICK | {"fail_when": "body.job.failed"}
    assert gateway.step(api.on("/jobs", ACCEPTED), method="POST", poll=poll)["ok"] is ok
