"""How a step wants its answer read."""

from msgspec.structs import replace

from gateway.content.mapping import check_expression
from gateway.content.reading import Reading
from gateway.policy.schema import Files
from gateway.step.draft import Draft
from gateway.step.faults import member
from gateway.step.limits import lowered
from gateway.step.places import render_file_path

_MOST_MAPPINGS = 256


def reading_of(draft: Draft, files: Files) -> Reading:
    given, usual = draft.parameters, draft.profile.reading
    is_parsed_specially = (
        given.response_format not in (None, "auto")
        or given.output_mapping is not None
        or given.success_when is not None
    )
    if not (is_parsed_specially or given.max_response_bytes or given.csv_delimiter or given.xml_lists):
        return usual
    if is_parsed_specially and given.save_to is not None:
        message = "A saved body is not parsed. Remove response_format, output_mapping and success_when."
        draft.faults.add("save_to", "conflict", message)
    _check_expressions(draft)
    most = usual.max_bytes if given.save_to is None else files.max_bytes
    asked = lowered(draft, "max_response_bytes", given.max_response_bytes, most)
    return replace(
        usual,
        max_bytes=min(asked or most, usual.max_bytes),
        format=given.response_format or "auto",
        csv_delimiter=given.csv_delimiter,
        xml_lists=given.xml_lists or (),
        output_mapping=given.output_mapping,
        success_when=given.success_when,
    )


def destination_of(draft: Draft, path: str) -> str | None:
    return draft.faults.attempt(draft.render, render_file_path, path, "save_to")


def _check_expressions(draft: Draft) -> None:
    mapping = draft.parameters.output_mapping or {}
    if len(mapping) > _MOST_MAPPINGS:
        draft.faults.add("output_mapping", "too_long", f"There may be {_MOST_MAPPINGS} names at most.")
        return
    expressions = [(member("output_mapping", name), text) for name, text in mapping.items()]
    if draft.parameters.success_when is not None:
        expressions.append(("success_when", draft.parameters.success_when))
    for field, text in expressions:
        try:
            check_expression(text)
        except ValueError as error:
            draft.faults.add(field, "bad_expression", str(error))
