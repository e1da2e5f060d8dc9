import argparse

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from blockdraft_train import clock
from blockdraft_train.copying import LEAST_LEAD, MOST_LEAD, misdirection, sources
from blockdraft_train.files import write_text
from blockdraft_train.flags import byte_count
from blockdraft_train.loss import Shortlists
from blockdraft_train.model import Drafter, Pass
from blockdraft_train.optimizer import orthogonalise
from blockdraft_train.passes import divide, row_bytes
from blockdraft_train.prompts import UserPrompts, WrittenPrompts
from blockdraft_train.shape import Shape
from blockdraft_train.shards import Document

seeds = st.integers(0, 2**31)


@given(seeds, st.integers(2, 9), st.integers(1, 30), st.integers(1, 4))
def test_a_block_sees_neither_the_future_nor_other_blocks(seed, block, window, kernel):
    torch.manual_seed(seed)
    sizes = {"layers": 2, "hidden": 16, "vocab": 20, "mlp": 8, "heads": 4, "kv_heads": 2}
    sizes |= {"head_dim": 6, "taps": [0], "mask_token": 0, "rank": 2, "top_k": 3, "group": 4}
    own = {"block": block, "window": window, "kernel": kernel}
    model = Drafter(Shape(**sizes, **own, logit_scale=1.0, logit_cap=None))
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.3)
    features, tokens, table = torch.randn(40, 16), torch.randint(20, [40]), torch.randn(20, 16)
    anchors = 1 + torch.randperm(39)[:5]
    blocks = model(features, tokens, anchors, table).hidden
    for anchor, together in zip(anchors, blocks, strict=True):
        [alone] = model(features[:anchor], tokens[: anchor + 1], anchor[None], table).hidden
        torch.testing.assert_close(together, alone, rtol=0, atol=1e-4)


@given(st.lists(st.integers(0, 1), min_size=2, max_size=50), st.integers(1, 5), st.integers(1, 50))
def test_a_drafts_sources_are_the_longest_repeats_that_it_sees(text, drafts, window):
    def lead(anchor, row, source):
        pairs = zip(text[row::-1], text[source::-1], strict=False)
        length = [*(a == b for a, b in pairs), False].index(False) if row < len(text) else 0
        return min(MOST_LEAD, length - (row - anchor + 1))

    anchors, positions = torch.arange(1, len(text)), torch.arange(len(text) - 1)
    distances = (anchors[:, None] - positions)[:, None].expand(-1, drafts, -1)
    found = sources(torch.tensor(text), anchors, positions, (distances > 0) & (distances <= window))
    for anchor, block in enumerate(found, 1):
        for row, is_source in enumerate(block, anchor + 1):
            leads = {own: lead(anchor, row, own) for own in range(max(0, anchor - window), anchor)}
            best = max(LEAST_LEAD, *leads.values())
            assert is_source.nonzero()[:, 0].tolist() == [
                own for own in leads if leads[own] == best
            ]


def test_only_a_draft_that_repeats_is_blamed_for_looking_elsewhere():
    tokens, attention = torch.tensor([1, 2, 3, 4, 1, 2, 3, 9]), torch.full([2, 1, 3, 5], 0.1)
    attention[:, 0, 1, 2] = 0.5
    drafted = Pass(None, torch.arange(5), torch.ones(1, 3, 5, dtype=torch.bool), attention)
    assert misdirection(drafted, tokens, torch.tensor([5])).tolist() == [
        pytest.approx([0.693, 0], abs=1e-3)
    ]


@given(seeds, st.integers(50, 600))
def test_a_shortlist_has_what_is_needed_and_the_whole_sum_on_average(seed, size):
    torch.manual_seed(seed)
    shortlists = Shortlists(torch.randint(50, [500]), size)
    logits, needed, sums = torch.rand(500), torch.randint(500, [10]), []
    for _ in range(200):
        tokens, correction = shortlists.draw(needed)
        assert torch.isin(needed, tokens).all()
        sums.append((logits[tokens] + correction).exp().sum())
    sums = torch.stack(sums)
    # Five standard errors, and rounding where the list is the whole vocabulary.
    assert abs(sums.mean() - logits.exp().sum()) < 5 * sums.std() / 200**0.5 + 0.01


@given(st.lists(st.tuples(st.integers(1, 99), st.integers(1, 50))), st.integers(0, 10**7))
def test_every_document_is_in_one_pass_and_only_a_lone_one_exceeds_the_room(sizes, room):
    shape = argparse.Namespace(layers=2, hidden=16, mlp=8, heads=4, block=8)
    samples = [
        (Document(str(number), torch.zeros(length), 0, None, None, None), torch.zeros(anchors))
        for number, (length, anchors) in enumerate(sizes)
    ]
    passes = divide(samples, shape, 100, room)
    numbers = [int(document.kind) for own in passes for document, _ in own]
    assert sorted(numbers) == list(range(len(sizes)))
    for own in passes:
        length, anchors = map(max, zip(*(sizes[int(d.kind)] for d, _ in own), strict=True))
        assert len(own) == 1 or len(own) * anchors * 8 * row_bytes(shape, length, 100) <= room


@given(seeds, st.integers(2, 12), st.booleans())
def test_muon_keeps_directions_and_evens_their_sizes(seed, rows, is_tall):
    torch.manual_seed(seed)
    matrix = torch.randn([40, rows] if is_tall else [rows, 40])
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    sizes = left.T @ orthogonalise(matrix) @ right.T
    torch.testing.assert_close(sizes, sizes.diag().diag(), rtol=0, atol=1e-3)
    assert 0.6 < sizes.diag().min() <= sizes.diag().max() < 1.25


@given(st.lists(st.integers(0, 60), min_size=2).filter(lambda own: len(set(own)) > 1))
def test_the_users_prompts_are_each_either_held_out_or_trained_on(numbers):
    source = UserPrompts([("file", [[["user", str(own)]] for own in numbers])], 4)
    held_out, trained = source.take(None, 0, 99, True), source.take(None, 0, 200, False)
    firsts = [prompt for prompt in trained if not prompt.is_repeat]
    assert held_out and firsts
    assert sorted(int(own.messages[0][1]) for own in held_out + firsts) == sorted(set(numbers))
    assert not any(own.messages == other.messages for own in trained for other in held_out)


@given(seeds, st.text("ab {}(=.\n", max_size=30), st.booleans())
def test_every_opening_becomes_a_prompt_whatever_the_model_writes(seed, text, is_whole):
    def serve(job):
        assert not any("{" in ask["opening"] for ask in job["asks"])
        return [{"text": text, "is_whole": is_whole}] * len(job["asks"])

    prompts = WrittenPrompts(seed, 1).take(serve, 0, 50, False)
    assert len(prompts) == 50
    assert all(text.rstrip() in prompt.messages[0][1] for prompt in prompts if is_whole)


def test_the_clock_stands_still_while_the_run_is_suspended(monkeypatch):
    readings = iter([(0, 0), (10, 20), (1010, 21), (1020, 26)])
    monkeypatch.setattr(clock.Clock, "_read", staticmethod(lambda: next(readings)))
    own = clock.Clock()
    assert [own.lap(), own.lap(), own.lap()] == [10, 1, 5]


def test_a_failed_write_leaves_the_old_file(tmp_path):
    write_text(tmp_path / "file", "old")
    with pytest.raises(UnicodeError):
        write_text(tmp_path / "file", "\ud800")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_sizes_need_a_unit():
    assert [byte_count(text) for text in ["2KiB", "1.5 gb", "3M"]] == [2048, 1.5e9, 3 << 20]
    for text in ["12", "GiB", "-1G", "nanG", "1 bit"]:
        with pytest.raises(argparse.ArgumentTypeError):
            byte_count(text)
