"""Environment variables under which no AWS client can reach a real account."""

import contextlib
import os
from collections.abc import Iterator
from unittest import mock

from joiner.model.config.cluster import DEFAULT_REGION

LOOPBACK = "127.0.0.1"
ACCOUNT = "123456789012"
SECRET_KEY = "sandbox"
_NOWHERE = f"http://{LOOPBACK}:9"


def variables(endpoint: str = _NOWHERE, region: str = DEFAULT_REGION) -> dict[str, str]:
    return {
        "AWS_ACCESS_KEY_ID": "sandbox",
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_REGION": region,
        "AWS_DEFAULT_REGION": region,
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


def overriding_names() -> list[str]:
    """The caller's own AWS settings, any of which could win over ours."""
    return sorted(name for name in os.environ if name.startswith("AWS_"))


@contextlib.contextmanager
def isolated(endpoint: str = _NOWHERE) -> Iterator[None]:
    own = {"no_proxy": "*", "NO_PROXY": "*", "MOTO_EC2_LOAD_DEFAULT_AMIS": "false", "MOTO_ACCOUNT_ID": ACCOUNT}
    with mock.patch.dict(os.environ):
        for name in [*overriding_names(), *(name for name in os.environ if name.lower().endswith("_proxy"))]:
            del os.environ[name]
        os.environ.update(variables(endpoint) | own)
        yield
