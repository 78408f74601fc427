"""The step door's OpenAPI document, made from the types that do the decoding."""

from typing import Any

import msgspec

from gateway import __version__
from gateway.step.descriptor import Parameters, Step
from gateway.step.flows import Validity
from gateway.step.result import Problem, Result


def openapi_document() -> dict[str, Any]:
    (step, result, validity, problem, _), schemas = msgspec.json.schema_components(
        (Step, Result, Validity, Problem, Parameters), ref_template="#/components/schemas/{name}"
    )
    flow = {"anyOf": [step, {"type": ["object", "array"]}]}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Stepguard", "version": __version__},
        "paths": {
            "/v1/steps": _post("Run one step", step, result, problem),
            "/v1/validate": _post("Check a step or a whole flow without running it", flow, validity, problem),
        },
        "security": [{}, {"caller": []}],
        "components": {
            "schemas": schemas,
            "securitySchemes": {"caller": {"type": "http", "scheme": "bearer"}},
        },
    }


def _post(summary: str, request: Any, answer: Any, problem: Any) -> dict[str, Any]:
    return {
        "post": {
            "summary": summary,
            "requestBody": {"required": True, "content": {"application/json": {"schema": request}}},
            "responses": {
                "200": {"description": "Taken.", "content": {"application/json": {"schema": answer}}},
                "default": {
                    "description": "Turned away. Nothing was sent.",
                    "content": {"application/problem+json": {"schema": problem}},
                },
            },
        }
    }
