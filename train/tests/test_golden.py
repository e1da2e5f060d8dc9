"""Against what the reference implementations computed."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from support import FIXTURES, Fixture

from blockdraft_train.batch import Batch
from blockdraft_train.loss import Objective, Shortlists
from blockdraft_train.model import Drafter


def assert_close(found, expected, name):
    # Both sides are single precision, and differ only in the order of their sums.
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4, msg=lambda m: f"{name}: {m}")


class SpeculatorsWindow(Drafter):
    """In speculators' training every row has the anchor's window. Ours has the engine's."""

    def in_window(self, rows, positions):
        return (rows[..., :1, None] - positions <= self.shape.window).expand(*rows.shape, -1)


@pytest.mark.parametrize("is_one_pass", [False, True])
def test_a_step_gives_the_golden_losses_and_gradients(tmp_path, is_one_pass):
    golden = load_file(FIXTURES / "drafters/dflash2-speculators/golden.safetensors")
    fixture = Fixture("llama", tmp_path)
    model = fixture.drafter("drafters/dflash2-speculators", SpeculatorsWindow)
    target, head = fixture.target, fixture.tables.head
    whole_vocabulary = Shortlists(torch.zeros(target.vocab), target.vocab)
    objective = Objective(fixture.tables, whole_vocabulary, 1.0, "decay")

    samples = []
    for number in golden["train.document_ids"].unique():
        is_own = golden["train.document_ids"] == number
        tokens, anchors = golden["train.input_ids"][is_own], golden["train.anchors"]
        anchors = golden["train.position_ids"][anchors[is_own[anchors]]]
        prompt_len = int((golden["train.loss_mask"][is_own] == 0).sum())
        # The golden answers are not the target's own, so the labels come from its last state.
        ask = {"tokens": tokens.tolist(), "max_tokens": 1}
        [document] = fixture.record([ask], [*model.shape.taps, target.layers - 1])
        features, last = document.features.split([model.fc.in_features, target.hidden], 1)
        logits, ids = (last[prompt_len - 1 : -1] @ head.T).sort(descending=True)
        document = replace(document, tokens=tokens, prompt_len=prompt_len, features=features)
        samples.append((replace(document, label_ids=ids, label_logits=logits), anchors))

    passes = [samples] if is_one_pass else [[sample] for sample in samples]
    losses = [objective(model, Batch.of(own, head.device)) for own in passes]
    rows = sum(loss.rows for loss in losses) + 1e-5
    unary = sum(loss.unary for loss in losses) / rows
    selector = sum(loss.selector for loss in losses) / rows
    assert_close(unary, golden["train.unary_loss"][0], "unary")
    assert_close(selector, golden["train.selector_loss"][0], "selector")
    (unary + selector).backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    found = {f"train.grad.{name}": gradient for name, gradient in gradients.items()}
    norms = {f"train.grad_norm.{name}": own.norm()[None] for name, own in gradients.items()}
    expected = {key: value for key, value in golden.items() if key.startswith("train.grad")}
    assert norms.keys() <= expected.keys()
    for key, value in expected.items():
        assert_close((found | norms)[key], value, key)


@pytest.mark.parametrize(
    ("drafter", "target"),
    [
        ("dflash2", "qwen35"),
        ("dflash2/model.gguf", "qwen35/model.gguf"),
        ("dflash2-glimmer", "glimmer"),
        ("dflash2-glimmer/model.gguf", "glimmer/model.gguf"),
        ("dflash2-speculators", "llama"),
    ],
)
def test_the_engines_hidden_states_give_the_golden_block(tmp_path, drafter, target):
    golden = load_file(FIXTURES / "drafters" / drafter.split("/")[0] / "golden.safetensors")
    fixture = Fixture(target, tmp_path)
    model, tables = fixture.drafter(f"drafters/{drafter}"), fixture.tables
    ask = {"tokens": golden["cycle0.context_ids"].tolist(), "max_tokens": 6}
    [document] = fixture.record([ask], model.shape.taps)
    anchors = torch.tensor([40, 44])
    blocks = model(document.features, document.tokens, anchors, tables.embedding).hidden
    for cycle, hidden in enumerate(blocks):
        for name, found in [("hidden", hidden), ("logits", model.logits(hidden[1:], tables.head))]:
            # The tolerance that the engine is held to on the same goldens.
            torch.testing.assert_close(found, golden[f"cycle{cycle}.{name}"], rtol=0, atol=1e-3)
