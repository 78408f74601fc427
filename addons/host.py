"""The lean host behind `stepguard serve`: mitmproxy's core on uvloop, with none of its tools."""

import gc

import uvloop


def serve(settings: dict[str, str]) -> None:
    """Runs until the gateway has drained. `settings` are the addon's options."""
    gc.disable()  # until it is ready: importing makes many objects and no garbage
    uvloop.run(_run(settings))


async def _run(settings: dict[str, str]) -> None:
    from mitmproxy.addons.proxyserver import Proxyserver
    from mitmproxy.master import Master
    from mitmproxy.options import Options

    from addons.lifecycle import Lifecycle

    master = Master(Options())
    master.addons.add(Proxyserver(), Lifecycle())
    master.options.update(**settings)
    # Not master.run(): it installs a task factory that uvloop cannot call on Python 3.13.
    await master.running()
    await master.should_exit.wait()
    await master.done()
