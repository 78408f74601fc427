"""What planning may cost in time and memory."""

import gc
import tracemalloc

import pytest

from stepguard.errors import InvalidStepError, ProblemError
from stepguard.steps.decode import HEAVY_COST, MAX_VALUES, planning_cost, split_body
from stepguard.steps.flows import validate_flow
from stepguard.steps.planner import Planner
from tests.steps.helpers import URL, as_json, faults, plan, plan_document, policy, refusal
from tests.support.process import make_step

TOO_MANY = [0] * (MAX_VALUES + 1)


def step(**given):
    return as_json(make_step(URL, **{"profile": "flowrunner", **given}))


@pytest.mark.parametrize(
    ("given", "field"),
    [
        ({"context": {"a": TOO_MANY}}, ""),
        ({"query": {"a": TOO_MANY}}, ""),
        ({"body": {"a": TOO_MANY}, "body_format": "form"}, "body"),
        ({"body": {"a": {"b": TOO_MANY}}, "body_format": "xml"}, "body"),
        ({"body": ["{{a}}", TOO_MANY], "context": {"a": 1}}, "body"),
    ],
    ids=["context", "query", "form", "xml", "templated"],
)
def test_decoded_values_have_a_limit(given, field):
    assert faults(profile="flowrunner", **given) == [(field, "too_many_values")]


def test_a_body_that_is_passed_through_has_none_and_nor_do_commas_in_text():
    assert plan(profile="flowrunner", body=TOO_MANY, context={"a": "," * 2 * MAX_VALUES}).body
    assert plan_document(b"\xef\xbb\xbf" + step(body=TOO_MANY)).body
    assert validate_flow(step(body=TOO_MANY), policy(), "anonymous").valid


def test_a_flow_has_the_limit():
    with pytest.raises(InvalidStepError) as caught:
        validate_flow(as_json({"steps": [], "data": TOO_MANY}), policy(), "anonymous")
    assert caught.value.faults[0].code == "too_many_values"


def test_a_syntax_error_after_a_large_body_is_named():
    with pytest.raises(ProblemError, match="not JSON"):
        plan_document(step(body=TOO_MANY)[:-1])


def test_neither_plan_nor_planner_keeps_the_input():
    policy()
    tracemalloc.start()
    planner = Planner(policy(), "anonymous")
    made = planner.plan(step(context={"a": "x" * 2**22}, body="1", step_id="s"))
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert made.ids.label == planner.ids.label == "s"
    assert held < 2**20


@pytest.mark.parametrize(
    ("given", "is_heavy"),
    [
        ({"query": {"a": 1}}, False),
        ({"context": {"a": 1}, "body": {"b": "{{a}}"}}, False),
        ({"body": [1234] * 20_000}, False),
        ({"body": {"a": [1234] * 20_000}, "body_format": "form"}, True),
        ({"body": "x" * 2**22, "body_format": "raw"}, True),
        ({"context": {"a": [{"b": n} for n in range(40_000)]}}, True),
        ({"context": {"a": "é" * 600}, "body": "{{a}}" * 700, "body_format": "raw"}, True),
    ],
    ids=["small", "templated", "passed through", "form", "text", "context", "growing"],
)
def test_the_estimate_is_near_what_planning_takes(given, is_heavy):
    data = step(**given)
    planner = Planner(policy(), "anonymous")
    cost = planning_cost(*split_body(data))
    tracemalloc.start()
    planner.plan(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (cost > HEAVY_COST) == is_heavy
    assert peak < 2 * cost + 2**16


def test_a_header_name_that_is_too_long_is_told_the_limit():
    assert plan(headers={"a" * 256: "x"}).headers
    (fault,) = refusal(make_step(URL, headers={"a" * 257: "x"})).faults
    assert "256 characters" in fault.message
