"""A client for Stepguard's step door.

A *step* describes one HTTPS call. A *submission* is one request that hands a step to the gateway. The gateway
responds with a *result*, or refuses with a *problem*. A submission is *lost* if neither arrives.
"""

from stepguard_client.clients import AsyncClient, Client
from stepguard_client.results import Delivery, Result, StepguardError

__all__ = ["AsyncClient", "Client", "Delivery", "Result", "StepguardError"]
__version__ = "0.2.1"
