"""The step as a runner writes it. These types do the decoding, and the OpenAPI document is made from them."""

from typing import Annotated, Any

from msgspec import UNSET, Meta, Raw, Struct, UnsetType, field

from stepguard.bodies.encode import BodyFormat
from stepguard.bodies.options import ResponseFormat
from stepguard.policy.profiles import RetrySettings
from stepguard.section import Count, Seconds

Pairs = dict[str, Any] | list[dict[str, Any]] | None
_Id = Annotated[str, Meta(min_length=1, max_length=256)]
_Name = Annotated[str, Meta(max_length=1024)]
_Columns = Annotated[tuple[_Id, ...], Meta(min_length=1, max_length=4096)]
_Delimiter = Annotated[
    str, Meta(pattern=r'^[^"\r\n]$', max_length=1, description="One character, not a quote or a line break.")
]


class _Part(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    pass


class File(_Part, kw_only=True):
    """A file to upload: `name` and `content_base64`, or a `path` under the policy's `files.root`."""

    name: Annotated[str | None, Meta(description="The file's name, as the provider sees it.")] = None
    content_base64: Annotated[str | None, Meta(description="The file's bytes, in base64.")] = None
    path: Annotated[str | None, Meta(description="A file under the policy's files.root.")] = None


class FilePart(File, kw_only=True):
    """One of several files in a multipart body. `field` names its part."""

    field: Annotated[_Name | None, Meta(description="The name of the part.")] = None
    content_type: Annotated[_Name | None, Meta(description="The Content-Type of the part.")] = None


class Placement(_Part, kw_only=True):
    """Where a request carries its page's position. Give one of the three."""

    query: Annotated[_Id | None, Meta(description="The name of a query parameter.")] = None
    header: Annotated[_Id | None, Meta(description="The name of a header.")] = None
    body: Annotated[_Id | None, Meta(description="A dotted path in the JSON body.")] = None


class Cursor(Placement, kw_only=True):
    """Each response holds a value that asks for the next page."""

    from_: Annotated[str, Meta(description="An expression that gives the next cursor.")] = field(name="from")


class Counter(Placement, kw_only=True):
    """Pages are asked for by an offset or by a number."""

    start: Annotated[
        Annotated[int, Meta(ge=0, le=2**53)] | None,
        Meta(description="The first value. By default 0 for an offset, and 1 for a page."),
    ] = None


class Paginate(_Part, kw_only=True):
    """Fetch every page of a list. Expressions are JMESPath over status, headers, links and body."""

    items: Annotated[str, Meta(description="An expression that gives one page's list of items.")]
    next_url: Annotated[str | None, Meta(description="An expression that gives the next page's URL.")] = None
    cursor: Annotated[Cursor | None, Meta(description="Page by a cursor.")] = None
    offset: Annotated[Counter | None, Meta(description="Page by the count of items so far.")] = None
    page: Annotated[Counter | None, Meta(description="Page by number.")] = None
    while_: Annotated[str | None, Meta(description="An expression that is false on the last page.")] = field(
        name="while", default=None
    )
    total: Annotated[str | None, Meta(description="An expression that gives the count of all items.")] = None
    concurrency: Annotated[
        Annotated[int, Meta(ge=1, le=32)] | None,
        Meta(description="With total, how many pages offset and page fetch at once. By default 8."),
    ] = None
    max_pages: Annotated[
        Annotated[int, Meta(ge=1, le=100_000)] | None,
        Meta(description="The step fails if there are more pages. By default 100."),
    ] = None
    max_seconds: Annotated[Seconds | None, Meta(description="The time for all pages. By default 600.")] = None

    @property
    def placement(self) -> Placement | None:
        return self.cursor or self.offset or self.page


class Poll(_Part, kw_only=True):
    """Follow a job to its end. Expressions are JMESPath over status, headers, links and body."""

    url: Annotated[
        str | None,
        Meta(
            description="An expression over the first response that gives the job's URL. By default Location."
        ),
    ] = None
    until: Annotated[
        str | None, Meta(description="An expression that is true at the end. By default, any status but 202.")
    ] = None
    fail_when: Annotated[str | None, Meta(description="An expression that is true if the job failed.")] = None
    result_url: Annotated[
        str | None,
        Meta(description="An expression over the last poll that gives the URL of the job's result."),
    ] = None
    interval_seconds: Annotated[
        Seconds | None, Meta(description="The wait before a poll, without Retry-After. By default 1.")
    ] = None
    max_seconds: Annotated[
        Seconds | None, Meta(description="After this, the step ends with still_running. By default 600.")
    ] = None


class Confirm(_Part, kw_only=True):
    """Look for a write whose response was lost. The write is never sent again."""

    url: Annotated[str, Meta(description="The URL of a GET that finds the write, on the step's origin.")]
    query: Annotated[Pairs, Meta(description="The query of the GET, written like the step's own.")] = None
    when: Annotated[
        str, Meta(description="JMESPath over status, headers, links and body: true if the write is there.")
    ]
    interval_seconds: Annotated[Seconds | None, Meta(description="The wait between GETs. By default 1.")] = (
        None
    )
    max_seconds: Annotated[Seconds | None, Meta(description="How long to look. By default 30.")] = None


class Parameters(_Part, kw_only=True):
    """One HTTP call. What is left unset comes from the profile."""

    method: Annotated[str | None, Meta(description="One of the profile's HTTP methods.")] = None
    url: Annotated[str, Meta(description="An https URL, or a path to append to the credential's base_url.")]
    page_url: Annotated[
        str | None,
        Meta(description="When not null, it replaces url and query. It must be on the same origin."),
    ] = None
    query: Annotated[
        Pairs,
        Meta(description="Query parameters: an object, or {name, value} rows. An array repeats its name."),
    ] = None
    headers: Annotated[Pairs, Meta(description="Request headers, written like query.")] = None
    credential_type: Annotated[
        str | None, Meta(description="The type that the credential must have, or none.")
    ] = None

    body: Annotated[
        Raw | UnsetType, Meta(description="Text is sent as given. Any other value is encoded.")
    ] = UNSET
    body_format: Annotated[BodyFormat | None, Meta(description="How the body or the file is encoded.")] = None
    content_type: Annotated[
        str | None, Meta(description="The body's Content-Type. By default, its format's.")
    ] = None
    file: Annotated[File | None, Meta(description="A file to upload.")] = None
    files: Annotated[
        Annotated[tuple[FilePart, ...], Meta(max_length=100)] | None,
        Meta(description="Several files to upload as multipart."),
    ] = None
    file_field: Annotated[str | None, Meta(description="The name of the file's part. By default, file.")] = (
        None
    )
    fields: Annotated[Pairs, Meta(description="Values to send beside a file, written like query.")] = None
    max_file_bytes: Annotated[Count | None, Meta(description="The limit on a file's size.")] = None

    timeout_seconds: Annotated[
        Annotated[float, Meta(gt=0)] | None,
        Meta(description="Bounds each attempt, or in strict the whole step."),
    ] = None
    retry: Annotated[
        RetrySettings | None, Meta(description="When and how often the gateway tries again.")
    ] = None
    idempotent: Annotated[
        bool | None, Meta(description="The provider drops duplicates, so a sent write may be sent again.")
    ] = None
    idempotency_key_header: Annotated[
        str | None, Meta(description="The header in which the gateway sends an idempotency key.")
    ] = None
    max_redirects: Annotated[
        Annotated[int, Meta(ge=0)] | None,
        Meta(description="Lowers the profile's limit. With 0, a 3xx is the final response."),
    ] = None

    fail_on_error_status: Annotated[
        bool | None, Meta(description="Whether a status outside 200-299 fails the step. By default true.")
    ] = None
    response_format: Annotated[
        ResponseFormat | None, Meta(description="How the response is parsed. By default auto.")
    ] = None
    response_charset: Annotated[
        _Name | None, Meta(description="The charset of a response that does not name one.")
    ] = None
    csv_delimiter: Annotated[
        _Delimiter | None, Meta(description="The CSV separator: one character, not a quote or a line break.")
    ] = None
    csv_header: Annotated[
        bool | _Columns | None,
        Meta(description="Whether the CSV has a header row, or names for its columns."),
    ] = None
    csv_skip_lines: Annotated[
        Annotated[int, Meta(ge=0, le=1_000_000)] | None,
        Meta(description="How many lines are above the CSV table."),
    ] = None
    xml_lists: Annotated[
        Annotated[tuple[_Name, ...], Meta(max_length=1024)] | None,
        Meta(description="Paths of XML elements that are always read as lists."),
    ] = None
    max_response_bytes: Annotated[Count | None, Meta(description="Lowers the limit on the decoded body.")] = (
        None
    )
    output_mapping: Annotated[
        dict[_Name, str] | None, Meta(description="For each key of mapped, JMESPath over the parsed body.")
    ] = None
    success_when: Annotated[
        str | None, Meta(description="JMESPath over the parsed body. The step fails unless it is true.")
    ] = None
    save_to: Annotated[
        str | None, Meta(description="A path under files.root to which a 2xx body is written.")
    ] = None
    error_body: Annotated[
        bool | None, Meta(description="Give the provider's parsed body as error.body when the step fails.")
    ] = None

    paginate: Annotated[Paginate | None, Meta(description="Fetch every page of a list.")] = None
    poll: Annotated[Poll | None, Meta(description="Follow the job that the request starts.")] = None
    confirm: Annotated[Confirm | None, Meta(description="Look for a write whose response was lost.")] = None


class Step(_Part, kw_only=True):
    """A call and the envelope around it."""

    parameters: Raw | UnsetType = UNSET  # decoded once the profile, and so the dialect, is known
    profile: Annotated[
        str | None, Meta(description="Sets the defaults, the limits and the output's shape.")
    ] = None
    connection_id: Annotated[_Id | None, Meta(description="The credential or connection to use.")] = None
    step_id: Annotated[_Id | None, Meta(description="Names the step in faults and the audit log.")] = None
    run_id: Annotated[_Id | None, Meta(description="Names the run in the audit log.")] = None
    operation_id: Annotated[
        _Id | None, Meta(description="Names a write, so that it is carried out once.")
    ] = None
    context: Annotated[
        dict[str, Any] | None, Meta(description="Values for templates. Without it, {{ is text.")
    ] = None

    # Workflow engines' own envelopes
    config: Raw | UnsetType = UNSET
    id: Annotated[_Id | None, Meta(description="Another name for step_id.")] = None
    task_id: Annotated[_Id | None, Meta(description="Names a task of the step, or stands for step_id.")] = (
        None
    )
    action: Annotated[
        str | None, Meta(description="An engine's name for its HTTP step. It chooses the profile.")
    ] = None
    action_id: Annotated[str | None, Meta(description="Another name for action.")] = None
    name: Annotated[str | None, Meta(description="An engine's own key. It is ignored.")] = None
    task_name: Annotated[str | None, Meta(description="An engine's own key. It is ignored.")] = None
    platform_id: Annotated[str | None, Meta(description="An engine's own key. It is ignored.")] = None
    service_id: Annotated[str | None, Meta(description="An engine's own key. It is ignored.")] = None
    type: Annotated[str | None, Meta(description="An engine's own key. It is ignored.")] = None
