"""Two replicas behind the real HAProxy, with the config that the manual gives."""

import json
import os
import shutil
import socket
import subprocess
import threading
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
from conftest import KEY, ROOT, running_server

CONFIG = ROOT / "configs/cluster/haproxy.cfg"
RECORDS = [f"Parcel {number} is {'very ' * number}late." for number in range(8)]
TIMEOUT_SECONDS = 60


@dataclass
class Answer:
    record: str
    probability: float
    replica: str | None


def post(url, body, headers=None):
    headers = {"Authorization": f"Bearer {KEY}", **(headers or {})}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    return urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS)


def ask(url, record, headers=None):
    """Sends one request and never repeats it, so any that is lost or refused raises an exception."""
    body = {"state": record, "questions": {"late": {"type": "noul", "instructions": "Is it late?"}}}
    with post(f"{url}/v1/systemone", body, headers) as response:
        return Answer(record, json.load(response)["answers"]["late"]["noul"], response.headers["x-replica"])


@pytest.fixture
def replicas():
    with running_server("--api-key", KEY) as first, running_server("--api-key", KEY) as second:
        yield {"replica-1": first, "replica-2": second}


@pytest.fixture
def balancer(replicas):
    """Yields the balancer's URL. HAProxy inherits a socket that already listens, so no caller comes too early."""
    haproxy = shutil.which("haproxy") or shutil.which("haproxy", path="/usr/sbin")
    assert haproxy, "install HAProxy, as with `apt-get install haproxy`"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        addresses = {
            "BALANCER_ADDRESS": f"fd@{listener.fileno()}",
            "REPLICA_1": replicas["replica-1"].url.removeprefix("http://"),
            "REPLICA_2": replicas["replica-2"].url.removeprefix("http://"),
        }
        process = subprocess.Popen([haproxy, "-f", CONFIG], env=os.environ | addresses, pass_fds=[listener.fileno()])
    with process:
        yield f"http://127.0.0.1:{port}"
        process.kill()


def test_no_answer_is_lost_or_wrong_when_a_replica_stops_under_load(replicas, balancer):
    expected = {record: ask(replicas["replica-2"].url, record).probability for record in RECORDS}
    # An answer that reached the wrong caller must not pass.
    assert len(set(expected.values())) == len(RECORDS)
    answers = []
    is_over = threading.Event()

    def keep_asking(record):
        while not is_over.is_set():
            answers.append(ask(balancer, record))

    def wait_for_answers(callers, replica, count):
        start = len(answers)
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while sum(answer.replica == replica for answer in answers[start:]) < count:
            for caller in callers:
                if caller.done():
                    caller.result()
            assert time.monotonic() < deadline, f"{replica} gets no requests"
            time.sleep(0.01)

    with ThreadPoolExecutor(len(RECORDS)) as pool:
        callers = [pool.submit(keep_asking, record) for record in RECORDS]
        try:
            wait_for_answers(callers, "replica-1", 50)
            stopped = replicas["replica-1"].process
            stopped.terminate()
            assert stopped.wait(TIMEOUT_SECONDS) == 0
            wait_for_answers(callers, "replica-2", 100)
        finally:
            is_over.set()
        for caller in callers:
            caller.result()

    for answer in answers:
        assert answer.probability == expected[answer.record], answer


def test_a_record_stays_with_its_replica_until_that_stops(replicas, balancer):
    def replicas_that_answer(headers):
        return {ask(balancer, record, headers).replica for record in RECORDS}

    assert replicas_that_answer({}) == set(replicas)
    [chosen] = replicas_that_answer({"x-record-id": "ticket-7"})
    replicas[chosen].process.terminate()
    replicas[chosen].process.wait(TIMEOUT_SECONDS)
    assert replicas_that_answer({"x-record-id": "ticket-7"}) == set(replicas) - {chosen}


def test_a_reload_that_would_reach_only_one_replica_is_refused(balancer):
    with pytest.raises(urllib.error.HTTPError, match="403"):
        post(f"{balancer}/v1/calibration/reload", {})
