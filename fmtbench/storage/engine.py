"""obstore, which does the talking to object stores: its settings, its errors and its forks."""

import configparser
import multiprocessing
import os
import random
import re
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from importlib.util import find_spec
from typing import Any, NamedTuple, TypeVar

from fmtbench.core import forks, processes
from fmtbench.core.errors import StorageError, UsageError
from fmtbench.core.urls import WRITABLE, Url

T = TypeVar("T")

# The whole of a shard may stream for long, so it is silence that counts as a timeout.
CLIENT = {"allow_http": True, "connect_timeout": "5s", "read_timeout": "30s", "timeout": "24h"}
# obstore's own retries cannot be interrupted, and leave out some answers that break off. So they
# are few, and `pauses` sees a request through a longer trouble.
RETRIES: dict[str, Any] = {
    "max_retries": 2,
    "retry_timeout": timedelta(seconds=60),
    "backoff": {
        "init_backoff": timedelta(seconds=0.05),
        "max_backoff": timedelta(seconds=5),
        "base": 2,
    },
}
# For how many seconds a request that fails is tried again. Throttling can last for minutes.
PATIENCE, PATIENCE_VARIABLE = 180.0, "FMTBENCH_RETRY_SECONDS"
# An endpoint that has never answered is more likely wrong than down.
FIRST_PATIENCE = 5.0
_PASSING_STATUSES = ("408", "429", "500", "502", "503", "504")
# Not the `random` module's own, which training code seeds, and which forks would share.
_jitter = random.SystemRandom()
_FROM_PROFILE = {
    "aws_access_key_id": "AWS_ACCESS_KEY_ID",
    "aws_secret_access_key": "AWS_SECRET_ACCESS_KEY",
    "aws_session_token": "AWS_ACCESS_KEY_ID",
    "region": "AWS_REGION AWS_DEFAULT_REGION",
    "endpoint_url": "AWS_ENDPOINT_URL_S3 AWS_ENDPOINT_URL AWS_ENDPOINT",
}


def is_unused() -> bool:
    """By its import, since the program may use obstore itself."""
    return "obstore" not in sys.modules


def require_obstore(purpose: str) -> None:
    if find_spec("obstore") is None:
        raise StorageError(f"{purpose} needs obstore. Install fmtbench with its extra: .[s3]")


def client_for(url: Url) -> Any:
    from obstore.store import HTTPStore, from_url

    if forks.inherited("obstore"):
        raise StorageError(
            f"Cannot read {url} in a fork of a process that has used obstore itself. Use "
            "fmtbench.Loader, or give torch's DataLoader multiprocessing_context='spawn'."
        )
    settings: dict[str, Any] = {"client_options": CLIENT, "retry_config": RETRIES}
    if url.scheme not in WRITABLE:
        # `from_url` would know a cloud by its host's name, look for credentials and sign.
        return HTTPStore.from_url(str(url), **settings)
    settings |= {"config": _aws_settings(url)} if url.scheme == "s3" else {}
    return from_url(str(url), **settings)


def in_subprocess(action: Callable[..., T], *arguments: Any) -> T:
    """Call it in a short-lived process, where that keeps this one free to fork workers later."""
    if not is_unused() or not processes.can_fork():
        return action(*arguments)
    forking = multiprocessing.get_context("fork")
    with (
        forks.collector_paused(),
        ProcessPoolExecutor(1, forking, processes.end_with_parent) as pool,
    ):
        return pool.submit(action, *arguments).result()


def _aws_settings(url: Url) -> dict[str, str]:
    """obstore reads the environment, but not the files that `aws configure` writes.

    Its provider for those needs boto3, and leaves out a profile's `endpoint_url`.
    """
    environment, files = os.environ, configparser.RawConfigParser(strict=False)
    name = environment.get("AWS_PROFILE", "default")
    places = {
        "AWS_CONFIG_FILE": "~/.aws/config",
        "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials",
    }
    try:
        files.read(os.path.expanduser(environment.get(*place)) for place in places.items())
    except (configparser.Error, UnicodeError):
        # The parser's own message would quote the line.
        raise StorageError("Cannot parse AWS's config or credentials file. Correct it.") from None
    sections = [files[each] for each in (f"profile {name}", name) if files.has_section(each)]
    profile = {key: value for section in sections for key, value in section.items()}
    settings = {
        key: profile[key]
        for key, variables in _FROM_PROFILE.items()
        if key in profile and not environment.keys() & variables.split()
    }
    # With no keys, obstore asks the cloud's metadata service, whether or not that is turned off.
    others = ("AWS_ACCESS_KEY_ID", "AWS_SKIP_SIGNATURE", "AWS_WEB_IDENTITY", "AWS_CONTAINER_")
    has_keys = "aws_access_key_id" in settings or any(key.startswith(others) for key in environment)
    if not has_keys and environment.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
        raise StorageError(
            f"There are no credentials for {url}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
            "or AWS_PROFILE, or for a public bucket AWS_SKIP_SIGNATURE=true."
        )
    return settings


def patience() -> float:
    given = os.environ.get(PATIENCE_VARIABLE)
    if given and not re.fullmatch(r"\d+(\.\d*)?", given):
        raise UsageError(f"{PATIENCE_VARIABLE} must be a number of seconds, not {given!r}.")
    return float(given or PATIENCE)


def pauses() -> Iterator[tuple[float, float]]:
    """For each failure of a request: how long it has been failing, and how long to wait."""
    start, backoff = time.monotonic(), RETRIES["backoff"]
    pause = backoff["init_backoff"]
    while True:
        pause = min(pause * backoff["base"], backoff["max_backoff"])
        yield time.monotonic() - start, _jitter.uniform(0.5, 1) * pause.total_seconds()


class Failure(NamedTuple):
    """In our own words, since obstore's name the endpoint and may quote the access key."""

    reason: str
    advice: str = "Check the URL, the endpoint and the credentials"
    # Whether it may pass by itself, and whether a server was there at all.
    passing: bool = False
    answered: bool = True


_LATER = f"Try again later, or wait longer with {PATIENCE_VARIABLE}"
_UNREACHED = "Check the URL, the endpoint and the network"
_REGION = "Set AWS_REGION to the bucket's region"
# By words of obstore's message. The first that matches counts.
_FAILURES = {
    "redirect without LOCATION": Failure("the bucket is in another region", _REGION),
    "too ?many ?redirects": Failure("the server redirects without end", "Check the URL"),
    "non-partial": Failure("the server ignores byte ranges", "Download the dataset first"),
    "requested .* got|content-range": Failure(
        "the server sent another range than was asked for", "Download the dataset first"
    ),
    "InvalidCertificate": Failure("the server's certificate is not trusted", _UNREACHED),
    "InvalidContentType": Failure("the server does not speak HTTPS", _UNREACHED),
    "dns error": Failure("the server's name is not known", _UNREACHED, True, False),
    "timed ?out": Failure("the server did not answer in time", _UNREACHED, True, False),
    r"\bbody\b": Failure("the server's answer was cut short", _LATER, True),
    "HTTP error|error sending": Failure("the connection failed", _UNREACHED, True, False),
    "not found": Failure("there is no such object"),
}


def lacks_conditions(error: BaseException) -> bool:
    """Whether a conditional write failed because the store has no such thing."""
    refused = re.search("status code: 501|<Code>NotImplemented</Code>", str(error))
    return isinstance(error, NotImplementedError) or refused is not None


def failure_of(error: BaseException) -> Failure:
    text = str(error)
    if answer := re.search(r"status code: ((\d{3})[A-Za-z ]*)", text):
        code, region = (re.search(rf"<{tag}>([\w-]+)</{tag}>", text) for tag in ("Code", "Region"))
        reason = f"the server answered {answer[1].strip()}" + (f" ({code[1]})" if code else "")
        if region or answer[2] == "301":
            return Failure(reason, f"{_REGION}, {region[1]}" if region else _REGION)
        if answer[2] in _PASSING_STATUSES or "(RequestTimeout)" in reason:
            return Failure(reason, _LATER, passing=True)
        return Failure(reason)
    found = (each for words, each in _FAILURES.items() if re.search(words, text, re.IGNORECASE))
    return next(found, Failure(f"the request failed ({type(error).__name__})"))
