"""The trainer and the engine must compute the same things."""

import gc
from argparse import Namespace
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from support import FIXTURES, TARGETS, Fixture, chain, exported, random_asks

from blockdraft_train.batch import Batch
from blockdraft_train.export import GGUF
from blockdraft_train.loss import Objective, Shortlists
from blockdraft_train.model import Drafter
from blockdraft_train.plan import Plan
from blockdraft_train.shape import Shape
from blockdraft_train.start import inherit, initialise
from blockdraft_train.trainer import Trainer


@pytest.mark.parametrize("target", [*TARGETS, "granitemoe", "qwen35moe", "qwen4moe"])
def test_the_engine_drafts_what_the_trainer_does_with_the_same_weights(tmp_path, target):
    fixture, asks = Fixture(target, tmp_path), random_asks(3, 30)
    model = exported(fixture, tmp_path / "out")
    documents, compared = fixture.record(asks, model.shape.taps), 0
    for document, reply in zip(documents, fixture.chains(tmp_path / "out", asks, 8), strict=True):
        tokens, anchor = document.tokens.tolist(), document.prompt_len
        assert reply["tokens"] == tokens[anchor:]
        for draft in reply["drafts"]:
            # The engine drafts no further than the reply may go.
            assert chain(model, fixture.tables, document, anchor)[: len(draft)] == draft
            compared += len(draft)
            pairs = zip([*draft, None], [*tokens[anchor + 1 :], -1], strict=False)
            anchor += 1 + next(count for count, (a, b) in enumerate(pairs) if a != b)
    assert compared > 200


@pytest.mark.parametrize("target", TARGETS)
def test_both_exports_read_back_as_the_drafter(tmp_path, target):
    fixture = Fixture(target, tmp_path)
    model = exported(fixture, tmp_path / "out")
    # Q8_0 rounds to half of a step, which is a 127th of the block's largest value.
    for path, share in [(tmp_path / "out", 0), (tmp_path / "out" / GGUF, 0.6 / 127)]:
        fixture.engine.call("describe", drafter=path)
        parent = fixture.parent(path)
        assert vars(parent.shape) == {
            name: value and pytest.approx(value) for name, value in vars(model.shape).items()
        }
        for name, tensor in model.checkpoint_tensors().items():
            assert (parent.tensors[name] - tensor).abs().max() <= share * tensor.abs().max(), name


@pytest.mark.parametrize("target", ["llama", "qwen3", "qwen35", "glimmer"])
def test_a_shard_holds_the_references_states_and_logits(tmp_path, target):
    golden, fixture = load_file(FIXTURES / target / "golden.safetensors"), Fixture(target, tmp_path)
    [document] = fixture.record([{"tokens": golden["input_ids"].tolist(), "max_tokens": 8}], [0, 3])
    states = torch.cat([golden["hidden_states"][1], golden["hidden_states"][4]], 1)
    logits, ids = golden["logits"][-1].topk(16)
    assert document.tokens[48:].tolist() == golden["greedy_ids"][:8].tolist()
    assert document.label_ids[:, 0].tolist() == document.tokens[48:].tolist()
    assert document.label_ids[0].tolist() == ids.tolist()
    torch.testing.assert_close(document.label_logits[0], logits, rtol=0, atol=1e-3)
    torch.testing.assert_close(document.features[:48], states, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("target", TARGETS)
def test_a_document_has_the_same_bits_in_any_batch(tmp_path, target):
    asks = random_asks(9, 12)
    for seed, ask in enumerate(asks):
        # Shared starts are reused, and the longest prompts take several passes.
        ask["tokens"] = [7, 8, 9] * 50 * (seed % 3) + ask["tokens"]
        ask |= {"temperature": seed % 2, "seed": seed, "max_tokens": 1 + 3 * seed}
    alone = Fixture(target, tmp_path)
    expected = [alone.record([ask], [1, 2])[0] for ask in asks]
    for batch in [1, 4]:
        together = Fixture(target, tmp_path, batch).record(asks, [1, 2])
        for found, own in zip(together, expected, strict=True):
            for name in ["tokens", "features", "label_ids", "label_logits"]:
                assert torch.equal(getattr(found, name), getattr(own, name)), (batch, name)


@pytest.mark.parametrize(
    "growth", [{}, {"taps": [0, 1, 2, 3, 4]}, {"layers": 3}, {"rank": 48}, {"mlp": 512}]
)
def test_a_drafter_starts_with_its_parents_drafts_whatever_is_added(tmp_path, growth):
    fixture, path = Fixture("llama", tmp_path), "drafters/dflash2-speculators"
    old = fixture.drafter(path)
    new = Drafter(replace(old.shape, **growth))
    initialise(new, fixture.tables.embedding)
    new.feature_scale.uniform_(0.1, 10)
    inherit(new, fixture.parent(path))
    drafts = []
    for model in (old, new):
        [document] = fixture.record(random_asks(1, 10), model.shape.taps)
        anchors = range(document.prompt_len, len(document.tokens))
        drafts.append([chain(model, fixture.tables, document, anchor) for anchor in anchors])
    assert drafts[0] == drafts[1]


def test_a_cards_arithmetic_and_the_shortlist_leave_the_loss_about_the_same(tmp_path):
    fixture = Fixture("glimmer", tmp_path)
    model, tables = fixture.drafter("drafters/dflash2-glimmer"), fixture.tables
    [document] = fixture.record(random_asks(1, 30), model.shape.taps)
    anchors = torch.arange(document.prompt_len, len(document.tokens) - 1)

    def loss(tables, listed):
        objective = Objective(tables, Shortlists(torch.zeros(512), listed), 0.5, "reach")
        own = objective(model, Batch.of([(document, anchors)], anchors.device))
        (own.unary + own.selector).backward()
        return own.unary.item()

    torch.manual_seed(0)
    exact = loss(tables, 512)
    assert loss(tables, 256) == pytest.approx(exact, rel=0.03)
    with torch.autocast("cpu", torch.bfloat16):
        rounded = replace(
            tables, embedding=tables.embedding.bfloat16(), head=tables.head.bfloat16()
        )
        assert loss(rounded, 512) == pytest.approx(exact, rel=0.03)


def test_documents_side_by_side_have_the_losses_that_they_have_alone(tmp_path):
    fixture = Fixture("llama", tmp_path)
    model, cpu = exported(fixture, tmp_path / "out"), torch.device("cpu")
    asks = random_asks(5, 0)
    for number, ask in enumerate(asks):
        ask["max_tokens"] = 2 + 9 * number
    samples = [
        # Few kinds of token, so that there is something to copy.
        (
            replace(own, tokens=own.tokens % 3),
            own.prompt_len + torch.randperm(own.anchor_count)[::2],
        )
        for own in fixture.record(asks, model.shape.taps)
    ]
    objective = Objective(fixture.tables, Shortlists(torch.zeros(512), 512), 0.5, "reach")
    together = objective(model, Batch.of(samples, cpu))
    alone = [objective(model, Batch.of([sample], cpu)) for sample in samples]
    for name, found in vars(together).items():
        assert found > 0
        torch.testing.assert_close(found, sum(vars(own)[name] for own in alone), rtol=1e-4, atol=0)


def test_a_trainer_that_leaves_the_card_to_the_engine_keeps_no_batch_on_it(tmp_path):
    fixture = Fixture("llama", tmp_path)
    flags = Namespace(model="fixture", taps=None, hours=None, disk=None)
    plan = Plan.new(flags, fixture.target, Shape.usual(fixture.target), None)
    fixture.record(random_asks(2, 10), plan.shape.taps)
    trainer = Trainer(plan, fixture.tables)
    initialise(trainer.model, fixture.tables.embedding)
    trainer.use([tmp_path / "shard.safetensors"])
    trainer.step(0)
    trainer.move_to(torch.device("cpu"))
    gc.collect()
    assert not any(type(own) is Batch for own in gc.get_objects())
    assert trainer.step(0) > 0
