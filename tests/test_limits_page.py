"""The figures of docs/limits.md are the source's."""

import inspect
import re
from importlib import import_module

import pytest
from msgspec.json import schema

from stepguard.policy.loading import load_policy
from stepguard.policy.profiles import shipped_profiles
from stepguard.policy.schema import Limits
from stepguard.runtime.budget import capacity_for
from stepguard.steps.schema import Parameters, Step
from stepguard.workers.parser import BodyParser
from tests.support.outside import ROOT
from tests.support.process import write_policy

UNITS = {"": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
STRICT = shipped_profiles()["strict"]
SMALL = capacity_for(Limits(), 2**30)
LARGE = capacity_for(Limits(), 2**40)
TYPES = schema(tuple[Parameters, Step])["$defs"]


def source(path):
    module, _, name = path.rpartition(".")
    return getattr(import_module(f"stepguard.{module}"), name)


def bounds(field):
    """The upper bounds in the schema of a field, such as `Parameters.files`, from the outside in."""

    def find(value):
        if isinstance(value, dict):
            yield from (value[key] for key in ("maximum", "maxItems", "maxLength") if key in value)
            value = list(value.values())
        if isinstance(value, list):
            for each in value:
                yield from find(each)

    kind, name = field.split(".")
    return list(find(TYPES[kind]["properties"][name]))


def shown(limit):
    """The figures under "Default" in the one row that starts with `limit`."""
    page = (ROOT / "docs/limits.md").read_text()
    (default,) = re.findall(rf"^\| {re.escape(limit)}[^|]*\|([^|]*)\|", page, re.MULTILINE)
    figures = re.findall(r"(\d[\d,]*)(?: ([KMG]iB))?", default.replace("a day", "86400"))
    return [int(digits.replace(",", "")) * UNITS[unit] for digits, unit in figures]


# A text names a constant.
FIGURES = {
    "Timeout": [STRICT.timeout_seconds],
    "Longest timeout": [STRICT.max_timeout_seconds],
    "Request body": [STRICT.max_request_bytes],
    "Response body": [STRICT.max_response_bytes],
    "Response headers": [STRICT.max_response_header_bytes],
    "Redirects": [STRICT.max_redirects],
    "Attempts": [STRICT.retry.max_attempts, *bounds("RetrySettings.max_attempts")],
    "Parts in `files`": bounds("Parameters.files"),
    "Pages of a list": ["steps.long.next_page._MAX_PAGES", *bounds("Paginate.max_pages")],
    "Pages at once": ["steps.long.next_page._CONCURRENCY", *bounds("Paginate.concurrency")],
    "Time for all pages": ["steps.long.paginate._MAX_SECONDS", *bounds("Paginate.max_seconds")],
    "Time for a job": ["steps.long.poll._MAX_SECONDS", *bounds("Poll.max_seconds")],
    "Time to confirm": ["steps.long.confirm._MAX_SECONDS"],
    "Nesting: ": ["steps.decode.MAX_NESTING", "policy.yaml_document.MAX_DEPTH", "steps.flows.MAX_FLOW_DEPTH"],
    "JSON values": ["steps.decode.MAX_VALUES"],
    "Characters in `url`": ["url.MAX_URL_LENGTH"],
    "Characters in all `headers`": ["steps.draft.MAX_HEADER_CHARACTERS"],
    "Pairs": ["steps.draft.MAX_PAIRS", "steps.draft._MAX_NAME_CHARACTERS"],
    "Characters in an id": [*bounds("Step.step_id"), "steps.body._MAX_LABEL", "steps.planner._MAX_PATH"],
    "Characters in one text": ["steps.templates.MAX_TEMPLATED_CHARACTERS", "steps.templates._MAX_PIPES"],
    "Names in `output_mapping`": [
        "steps.reading_checks._MAX_MAPPINGS",
        *bounds("Parameters.output_mapping"),
        "bodies.mapping.MAX_EXPRESSION",
    ],
    "Names in `csv_header`": bounds("Parameters.csv_header"),
    "Paths in `xml_lists`": bounds("Parameters.xml_lists"),
    "Connections in one": ["runtime.context.MAX_CONNECTIONS_PER_REQUEST"],
    "Faults": ["validation.MAX_FAULTS"],
    "Nesting of XML": ["bodies.output.MAX_DEPTH"],
    "Stacked": ["bodies.codings._MAX_STAGES", 2 ** source("bodies.codings._ZSTD_WINDOW_LOG")],
    "Parsing a PDF": [inspect.signature(BodyParser).parameters["seconds"].default],
    "Smaller parsing": ["workers.parser._LIGHT_SECONDS", "workers.parser._LIGHT_MEMORY"],
    "Relations": ["steps.result._MAX_RELATIONS"],
    "Requests at once": [SMALL.max_in_flight, LARGE.max_in_flight],
    "Bytes of steps": [
        SMALL.max_buffered_bytes,
        capacity_for(Limits(), 2**28).max_buffered_bytes,
        LARGE.max_buffered_bytes,
    ],
    "Transfers": [SMALL.max_stalled],
    "Workers' memory": [SMALL.worker_bytes, LARGE.worker_bytes],
    "Audit records": ["telemetry.audit._BACKLOG_BYTES"],
    "PostgreSQL": ["state.postgres.records._DEFAULT_MAX_BYTES"],
    "A stored result": ["state.journal._MAX_RESULT_BYTES"],
    "A policy file": ["policy.loading.MAX_POLICY_BYTES", "policy.yaml_document.MAX_DEPTH"],
    "A tenant's file": [
        "policy.tenant_loading.MAX_TENANT_BYTES",
        "policy.tenant_loading.MAX_HOST_PATH_PAIRS",
    ],
    "A secret": ["credentials.sources.local.MAX_SECRET_BYTES"],
    "Characters in a credential's": ["credentials.responses._MAX_EXPRESSION_LENGTH"],
    "A body that `stale_when`": ["credentials.responses.MAX_SEARCHED_BYTES"],
    "A management call": ["connections.calls.MAX_BODY_BYTES"],
    "Characters in a connection's": [
        "policy.placeholders.MAX_VALUE_LENGTH",
        "connections.calls.MAX_PAGE_SIZE",
    ],
    "A body that the proxy door": ["server.proxy.forward.MAX_SIGNED_BYTES"],
    "The proxy door's request": ["http.server.MAX_HEAD_BYTES"],
    "The proxy door's wait": ["server.proxy.handler.STAGE_SECONDS", "server.proxy.handler.IDLE_SECONDS"],
    "An Argo node": ["server.argo.protocol.MAX_OUTPUT_BYTES"],
}


@pytest.mark.parametrize("limit", FIGURES)
def test_a_row_has_the_figures_of_the_source(limit):
    assert shown(limit) == [source(each) if isinstance(each, str) else each for each in FIGURES[limit]]


def test_the_defaults_are_those_of_an_empty_policy(tmp_path):
    policy = load_policy(write_policy(tmp_path, {"version": 1}))
    assert shown("A request to the step door") == [policy.max_step_bytes]
    assert shown("`save_to`") == [policy.file.files.max_bytes]
    assert shown("Time to drain") == [policy.file.drain_seconds]
    assert shown("Hours") == [policy.file.state.keep_hours]


def test_the_readme_has_the_default_profiles_limits():
    response_kib = STRICT.max_response_bytes // UNITS["KiB"]
    request_mib = STRICT.max_request_bytes // UNITS["MiB"]
    sentence = (
        f"a response of {response_kib} KiB, sends {request_mib} MiB and has {STRICT.timeout_seconds:g} s"
    )
    assert sentence in (ROOT / "README.md").read_text()
