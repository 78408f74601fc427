"""Parse response bodies without stalling the event loop.

A *job* (`jobs`) is one stage of parsing, as a pure function. A job that is sure to be quick runs on the event
loop. Any other runs in a *worker* (`processes`, `child`): a process with limits on time and memory, which can
be killed. `parser` is the entry point and decides where a job runs. `reader` takes one body through its
stages. An *echo* is a copy of the step's secret in the response.
"""
