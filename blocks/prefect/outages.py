"""Names a Prefect server that still fails once its client has run out of retries."""

from collections.abc import Iterator
from contextlib import contextmanager

import httpx
from prefect.settings import get_current_settings

from rollflow.errors import Missing, Outage, RollflowError
from rollflow.secrets import redact


def refusal(error: BaseException) -> str:
    return f"HTTP {error.response.status_code}" if isinstance(error, httpx.HTTPStatusError) else type(error).__name__


def server_failure(error: BaseException | None) -> RollflowError | None:
    """None unless a request to the server is behind `error`. Prefect wraps that in errors of many kinds."""
    while error and not isinstance(error, httpx.HTTPError):
        error = error.__cause__
    api = httpx.URL(get_current_settings().api.url or "")
    try:
        if error is None or error.request.url.netloc != api.netloc:
            return None
    except RuntimeError:  # One that a plug-in made has no request.
        return None
    cause = redact(f"The Prefect server at {api.copy_with(userinfo=b'')} failed with {refusal(error)}.")
    if isinstance(error, httpx.HTTPStatusError) and error.response.status_code in (401, 403):
        return Missing(f"{cause} Check PREFECT_API_AUTH_STRING or PREFECT_API_KEY.")
    return Outage(
        f"{cause} Check the server and its log; if Rollflow started it, point PREFECT_HOME at a new folder. "
        "Then run the same command again: finished work is kept."
    )


@contextmanager
def naming_failures() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if failure := server_failure(error):
            raise failure from None
        raise
