import os
import re

import pulsar
import pytest

from support import QUIET


@pytest.fixture
def client():
    client = pulsar.Client(os.environ["GEMINGA_URL"], logger=QUIET)
    yield client
    client.close()


@pytest.fixture
def topic(request):
    return f"persistent://{os.environ['NAMESPACE']}/" + re.sub(r"\W", "-", request.node.name)
