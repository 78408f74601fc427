"""OAuth 2's client credentials grant (RFC 6749, section 4.4)."""

from collections.abc import Iterable
from urllib.parse import quote_plus

from gateway.credentials.credential import Secrets, one_line
from gateway.credentials.kinds.basic import encode_pair
from gateway.credentials.oauth import grant_request, granted_token
from gateway.credentials.tokens import Token, TokenCredential
from gateway.model.http import Send
from gateway.model.url import parse_url
from gateway.policy.credentials import ClientCredentialsSpec


class ClientCredentials(TokenCredential):
    spec: ClientCredentialsSpec

    def __init__(self, name: str, spec: ClientCredentialsSpec, secrets: Secrets) -> None:
        super().__init__(name, spec, secrets)
        self._client_id = one_line("client_id", self._text("client_id", spec.client_id))
        self._secret = one_line("client_secret", secrets["client_secret"])
        self._pair = encode_pair(quote_plus(self._client_id), quote_plus(self._secret))  # section 2.3.1

    async def fetch(self, send: Send) -> Token:
        form = {"grant_type": "client_credentials", **self.spec.params}
        headers = []
        if self.spec.scopes:
            form["scope"] = " ".join(self.spec.scopes)
        if self.spec.client_auth == "basic":
            headers.append(("Authorization", f"Basic {self._pair}"))
        else:
            form |= {"client_id": self._client_id, "client_secret": self._secret}
        return granted_token(await send(grant_request(parse_url(self.spec.token_url), form, headers)))

    def exposed(self) -> Iterable[str]:
        return [*super().exposed(), self._secret, self._pair]


build = ClientCredentials
