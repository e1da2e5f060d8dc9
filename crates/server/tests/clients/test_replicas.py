"""Two real replicas behind deploy/haproxy.cfg."""

import http.client
import os
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import ROOT, Endpoint, Server, wait_until

pytestmark = pytest.mark.outside

CHAT = "/v1/chat/completions"


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def cluster():
    haproxy = shutil.which("haproxy") or pytest.skip("haproxy is not on the PATH")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ["--context", "1000000"]
    with Server("llama", *flags) as one, Server("llama", *flags) as two:
        ports = {"LISTEN": port, "REPLICA_1": one.port, "REPLICA_2": two.port}
        addresses = {name: f"127.0.0.1:{port}" for name, port in ports.items()}
        command = [haproxy, "-db", "-f", ROOT / "deploy/haproxy.cfg"]
        with subprocess.Popen(command, env=os.environ | addresses) as balancer:
            try:
                wait_until(lambda: is_listening(port))
                yield Endpoint(port), [one, two]
            finally:
                balancer.kill()


def ask(balancer, name, turn, by):
    """Returns the replica that answers a turn of a conversation."""
    # Only the `by` way may tell which conversation this is.
    opening = name if by.startswith("opening") else f"{name} {turn}"
    messages = [{"role": "system", "content": "Be brief."}] * (by != "opening")
    messages += [{"role": "user", "content": text} for text in [opening, *map(str, range(turn))]]
    body = {
        "messages": messages,
        "max_tokens": 3,
        "prompt_cache_key": name if by == "key" else None,
    }
    with balancer.open(CHAT, body, {by: name} if "id" in by else {}) as response:
        assert response.status == 200 and response.read()
        return response.getheader("x-replica")


@pytest.mark.parametrize(
    "by",
    ["x-conversation-id", "x-claude-code-session-id", "key", "opening", "opening after system"],
)
def test_a_conversation_stays_on_its_replica(cluster, by):
    names = [f"talk {number}" for number in range(5)]
    turns = [[ask(cluster[0], name, turn, by) for name in names] for turn in range(3)]
    assert turns[0] == turns[1] == turns[2] and len(set(turns[0])) == 2


def test_killing_a_replica_loses_only_what_ran_on_it(cluster):
    balancer, replicas = cluster
    names = [f"talk {number}" for number in range(20)]
    assert len({ask(balancer, name, 0, "key") for name in names}) == 2
    endless = {"prompt": "x", "max_tokens": 10**6, "ignore_eos": True, "stream": True}
    streams = [balancer.open("/v1/completions", endless) for _ in range(4)]
    doomed = [stream for stream in streams if stream.getheader("x-replica") == "replica1"]
    assert len(doomed) == 2

    replicas[0].process.kill()
    replicas[0].process.wait()
    # No health check has noticed yet.
    with ThreadPoolExecutor(20) as pool:
        assert set(pool.map(lambda name: ask(balancer, name, 1, "key"), names)) == {"replica2"}
    for stream in doomed:
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            stream.read()
    survivors = [stream for stream in streams if stream not in doomed]
    assert all(len(stream.read(50_000)) == 50_000 for stream in survivors)
    replicas[1].wait_for("requests_running", 2)
