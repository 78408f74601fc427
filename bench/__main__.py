import sys
from importlib import import_module

import click

from bench.profiling import PROFILERS
from bench.programs import BenchError
from bench.report import Finding, Table, Target, markdown, targets_table
from bench.rig import Rig, Settings, running_rig

SUITES = {"headline": "bench.suites.headline"}


@click.command()
@click.argument("suites", nargs=-1, type=click.Choice(list(SUITES)))
@click.option("--rounds", default=Settings.rounds, show_default=True, type=click.IntRange(1))
@click.option("--seconds", default=Settings.seconds, show_default=True, help="The length of a round.")
@click.option("--only", default="", metavar="TEXT", help="Only the scenarios with this in their names.")
@click.option("--profile", "profiler", type=click.Choice(list(PROFILERS)), help="Also profile the gateway.")
def main(suites: tuple[str, ...], **settings) -> None:
    """Measure the gateway: the suites named, or all of them."""
    with running_rig(Settings(**settings)) as rig:
        findings = [finding for name in suites or SUITES for finding in _run(rig, name)]
    print(markdown(targets_table([each for each in findings if isinstance(each, Target)])))


def _run(rig: Rig, name: str) -> list[Finding]:
    print(f"## {name}\n", flush=True)
    findings = list(import_module(SUITES[name]).run(rig))
    for finding in findings:
        if isinstance(finding, Table):
            print(markdown(finding), end="\n\n", flush=True)
    return findings


try:
    main(prog_name="python -m bench")
except BenchError as error:
    sys.exit(str(error))
