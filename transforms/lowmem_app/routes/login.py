"""Mend MONAI Label's login. It names no algorithm for a token's signature, so PyJWT refuses every token."""

from functools import partial
from types import SimpleNamespace

from monailabel.endpoints.user import auth

_ALGORITHMS = ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512"]  # The key of a Keycloak realm is an RSA key.


def accept_signed_tokens() -> None:
    auth.jwt = SimpleNamespace(decode=partial(auth.jwt.decode, algorithms=_ALGORITHMS))
