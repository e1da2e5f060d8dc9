"""The dflash package and llama.cpp must load what the trainer writes, and draft as it does."""

import os
import socket
import subprocess
import time
from pathlib import Path

import pytest
import requests
import torch
from support import FIXTURES, ROOT, TARGETS, Fixture, chain, exported, random_asks

from blockdraft_train.export import GGUF

pytestmark = pytest.mark.peers
LLAMA_CPP = Path(os.environ.get("BLOCKDRAFT_LLAMA_CPP", ROOT / "target" / "llama-cpp"))


@pytest.mark.parametrize("target", TARGETS)
@torch.no_grad()
def test_the_dflash_package_loads_the_checkpoint_and_drafts_the_same(tmp_path, target):
    from dflash.model import DFlash2DraftModel

    fixture = Fixture(target, tmp_path)
    model, tables = exported(fixture, tmp_path / "out"), fixture.tables
    peer, problems = DFlash2DraftModel.from_pretrained(
        tmp_path / "out", dtype=torch.float32, output_loading_info=True
    )
    assert not any(problems.values()), problems
    assert peer.target_layer_ids == model.shape.taps
    for document in fixture.record(random_asks(4, 2), model.shape.taps):
        anchor = document.prompt_len
        block = torch.tensor(
            [[document.tokens[anchor]] + [peer.mask_token_id] * (peer.block_size - 1)]
        )
        hidden = peer(
            position_ids=torch.arange(anchor + peer.block_size)[None],
            noise_embedding=tables.embedding[block],
            target_hidden=document.features[None, :anchor],
        )
        anchors = torch.tensor([anchor])
        own = model(document.features, document.tokens, anchors, tables.embedding).hidden
        torch.testing.assert_close(hidden, own, rtol=0, atol=1e-3)
        drafts = peer.propose(hidden[:, 1:], block[:, 0], lambda h: h @ tables.head.T, 0.0)[0]
        assert drafts[0].tolist() == chain(model, tables, document, anchor)


@pytest.mark.skipif(not (LLAMA_CPP / "bin/llama-server").exists(), reason="llama.cpp is not built")
@pytest.mark.parametrize("target", TARGETS)
def test_llama_cpp_loads_the_gguf_and_drafts_with_it(tmp_path, target):
    fixture, [ask] = Fixture(target, tmp_path), random_asks(1, 24)
    exported(fixture, tmp_path / "out")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [LLAMA_CPP / "bin/llama-server", "-m", FIXTURES / target.split("/")[0] / "model.gguf"]
    command += ["-md", tmp_path / "out" / GGUF, "--spec-type", "draft-dflash2", "-t", "1"]
    command += ["--spec-draft-n-max", "7", "--host", "127.0.0.1", "--port", str(port)]
    session, url = requests.Session(), f"http://127.0.0.1:{port}"
    session.trust_env = False

    def is_ready():
        try:
            return session.get(f"{url}/health").ok
        except requests.ConnectionError:
            return False

    with subprocess.Popen(command) as server:
        try:
            while not is_ready():
                assert server.poll() is None, "llama.cpp refused the files"
                time.sleep(0.1)
            # Tokens that are whole characters, since the server refuses to send broken UTF-8.
            body = {
                "prompt": ask["tokens"],
                "n_predict": 24,
                "temperature": 0,
                "grammar": "root ::= [a-z ]{500}",
            }
            reply = session.post(f"{url}/completion", json=body).json()
        finally:
            server.kill()
    assert reply["timings"]["draft_n"] > 24
